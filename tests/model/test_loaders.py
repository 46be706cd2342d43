"""Each framework's loaders: that they are read whole, and that a shuffled one resumes."""

import numpy as np
import pytest

from tests import frameworks, reference
from tests.model import models
from unistep import InvalidValueError, UnistepWarning
from unistep.callbacks import Checkpoint
from unistep.optimizers import SGD

DATA, LABEL = models.data(8)
PAIRS = list(zip(DATA, LABEL, strict=True))


def torch_loader(generator=False, **options):
    import torch

    own = torch.Generator().manual_seed(1) if generator else None
    return torch.utils.data.DataLoader(PAIRS, 3, shuffle=True, generator=own, **options)


def torch_distributed():
    from torch.utils import data

    return data.DataLoader(PAIRS, 3, sampler=data.DistributedSampler(PAIRS, num_replicas=1, rank=0))


def paddle_loader():
    import paddle

    class Pairs(paddle.io.Dataset):
        def __len__(self):
            return len(PAIRS)

        def __getitem__(self, index):
            return PAIRS[index]

    return paddle.io.DataLoader(Pairs(), batch_size=3, shuffle=True)


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices({"image": DATA, "label": LABEL}).shuffle(8, seed=1).batch(3)


def keras_dataset():
    import keras

    class Pairs(keras.utils.PyDataset):
        order, num_batches = np.arange(8), 3

        def __getitem__(self, index):
            rows = self.order[3 * index : 3 * index + 3]
            return DATA[rows], LABEL[rows]

        def on_epoch_end(self):
            self.order = np.random.permutation(8)

    return Pairs()


def mindspore_dataset():
    from mindspore import dataset

    dataset.config.set_seed(1)
    return dataset.GeneratorDataset(PAIRS, ["data", "label"], shuffle=True).batch(3)


LOADERS = {
    "numpy": {
        "function": lambda: lambda: (tuple(map(np.stack, zip(*PAIRS[at : at + 3], strict=True))) for at in (0, 3, 6)),
    },
    "torch": {
        "global": torch_loader,
        "generator": lambda: torch_loader(generator=True),
        "workers": lambda: torch_loader(num_workers=1, persistent_workers=True),
        "set_epoch": torch_distributed,
    },
    "paddle": {"global": paddle_loader},
    "tensorflow": {"tf.data": tf_data, "PyDataset": keras_dataset},
    "mindspore": {"seeded": mindspore_dataset},
}


def test_loaders_are_read_whole_and_resume_exactly(framework, tmp_path):
    whole = ((models.forward(reference.mlp_arrays(), DATA) - LABEL) ** 2).mean()
    for name, loader in LOADERS[framework.name].items():
        assert models.mlp(framework).eval(loader())["loss"] == pytest.approx(whole, rel=1e-5), name
        model = models.mlp(framework, SGD(lr=0.1))
        model.train(3, loader(), callbacks=Checkpoint(tmp_path / "{epoch}-{batches}", every_epochs=1, every_batches=1))
        for file in ("1-3", "2-7"):
            resumed = models.mlp(framework, SGD(lr=0.1), seed=1)
            resumed.train(3, loader(), resume=tmp_path / file)
            assert models.outcome(resumed) == models.outcome(model), (name, file)


@pytest.mark.on("torch")
def test_a_distributed_sampler_is_told_the_epoch(framework):
    loader, epochs = torch_distributed(), []
    models.mlp(framework).train(
        3, loader, callbacks=models.On(epoch_end=lambda *_: epochs.append(loader.sampler.epoch))
    )
    assert epochs == [0, 1, 2]


@pytest.mark.across
def test_a_loader_can_feed_another_framework():
    model = models.mlp(frameworks.load("tensorflow"))
    whole = ((models.forward(reference.mlp_arrays(), DATA) - LABEL) ** 2).mean()
    assert model.train(1, torch_loader())["loss"] == pytest.approx([whole], rel=1e-5)


@pytest.mark.parametrize("file", ["1-4", "1-6", "2-8", "2-11"])
def test_a_loader_with_its_own_seeded_generator_catches_up(tmp_path, file):
    def train(seed, **options):
        model = models.mlp(optimizer=SGD(lr=0.1))
        model.train(4, models.Shuffled(random=np.random.default_rng(seed)), **options)
        return models.outcome(model)

    unbroken = train(0, callbacks=Checkpoint(tmp_path / "{epoch}-{batches}", every_epochs=1, every_batches=1))
    assert train(0, resume=tmp_path / file) == unbroken
    with pytest.warns(UnistepWarning, match="does not give the batches that it gave"):
        assert train(1, resume=tmp_path / file) != unbroken


def used_up():
    iterator = iter(models.batches())
    list(iterator)
    return iterator


@pytest.mark.parametrize(
    ("epochs", "train", "test", "message"),
    [
        (2, iter(models.batches()), None, "train_dataset is an iterator"),
        (2, models.batches(), iter(models.batches()), "test_dataset is an iterator"),
        (1, used_up(), None, "train_dataset gave no batches"),
        (1, models.batches(), used_up(), "test_dataset gave no batches"),
        (1, [], None, "train_dataset gave no batches"),
        (1, models.batches(), [], "test_dataset gave no batches"),
        (1, *[iter(models.batches())] * 2, "are one iterator"),
    ],
)
def test_data_that_would_run_out_is_refused_before_training(epochs, train, test, message):
    model = models.mlp()
    with pytest.raises(InvalidValueError, match=message):
        model.train(epochs, train, test)
    assert model.optimizer.step_count == 0


def test_an_iterator_serves_one_epoch():
    model = models.mlp()
    history = model.train(1, iter(models.batches()), iter(models.batches()))
    assert history["loss"] == history["val_loss"] == [model.eval(models.batches())["loss"]]
    hidden = iter(models.batches())
    with pytest.raises(InvalidValueError, match="used up"):
        model.train(2, lambda: hidden)
    assert model.history["epoch"] == [1]
    with pytest.raises(InvalidValueError, match="used up"):
        model.eval(hidden)
