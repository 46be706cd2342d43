"""`save_weights` and `load_weights`."""

import numpy as np
import pytest

from tests.model import models
from unistep import CheckpointError, Model, UnsupportedError
from unistep.callbacks import Checkpoint, EarlyStop
from unistep.optimizers import SGD, ScheduleFreeAdamW


def test_weights_and_statistics_come_back_from_either_kind_of_file(framework, tmp_path):
    model, (data, _) = models.normalised(framework, SGD(lr=0.1)), models.data()
    model.train(1, models.batches())
    model.save_weights(tmp_path / "weights.safetensors")
    model.save_checkpoint(tmp_path / "run.safetensors")
    for name in ("weights", "run"):
        other = Model(models.normalised(framework, SGD(), seed=1).network)
        assert not np.allclose(other.predict(data), model.predict(data))
        assert other.load_weights(tmp_path / f"{name}.safetensors").not_carried == ()
        np.testing.assert_array_equal(other.predict(data), model.predict(data))


def holding(**weights):
    return Model(type("Net", (), {"trainable_weights": weights, "__call__": print})())


def test_skip_leaves_out_names_but_not_shapes(tmp_path):
    path, body, head = tmp_path / "weights", np.zeros(2), np.zeros(1)
    holding(body=np.ones(2), old=np.ones(1)).save_weights(path)
    with pytest.raises(CheckpointError, match="another model"):
        holding(body=body, head=head).load_weights(path)
    with pytest.raises(CheckpointError, match=r"needs \(3,\)"):
        holding(body=body, old=np.zeros(3)).load_weights(path, skip=True)
    with pytest.raises(CheckpointError, match="none of this model's weights"):
        holding(head=head).load_weights(path, skip=True)
    assert not body.any()
    assert holding(body=body, head=head).load_weights(path, skip=True).not_carried == ("head", "old")
    assert (body.tolist(), head.tolist()) == ([1, 1], [0])


def test_other_formats_are_refused(tmp_path):
    model = models.mlp()
    with pytest.raises(UnsupportedError, match="only format"):
        model.save_weights(tmp_path / "weights", format="npz_dict")
    with pytest.raises(UnsupportedError, match="names another format"):
        model.save_weights(tmp_path / "weights.npz")
    assert not list(tmp_path.iterdir())


def test_in_order_ignores_names(tmp_path):
    first, second = np.zeros(1), np.zeros(1)
    holding(a=np.ones(1), b=np.full(1, 2.0)).save_weights(tmp_path / "weights")
    with pytest.raises(ValueError, match="Pass one of them"):
        holding(b=first, a=second).load_weights(tmp_path / "weights", in_order=True, match="name")
    holding(b=first, a=second).load_weights(tmp_path / "weights", in_order=True)
    assert (first, second) == (1, 2)


@pytest.mark.parametrize(
    ("kind", "options"), [(SGD, {"accumulate": 2}), (SGD, {"ema": 0.9}), (ScheduleFreeAdamW, {"accumulate": 2})]
)
def test_nothing_of_the_old_weights_outlives_a_load(framework, kind, options, tmp_path):
    fresh, used = (models.mlp(framework, kind(lr=0.1), seed=seed, **options) for seed in (0, 1))
    fresh.save_weights(tmp_path / "weights")
    used.train(2, models.batches(), callbacks=models.stop_after(4))
    used.load_weights(tmp_path / "weights")
    for model in (fresh, used):
        model.train(1, models.batches())
    assert models.weights(used) == models.weights(fresh)
    np.testing.assert_array_equal(used.predict(models.data()[0]), fresh.predict(models.data()[0]))


@pytest.mark.parametrize(("kind", "options"), [(SGD, {"ema": 0.9}), (ScheduleFreeAdamW, {})])
def test_the_averages_of_a_checkpoint_are_evaluated_after_the_best_weights_were_restored(kind, options, tmp_path):
    model, batches = models.mlp(None, kind(lr=0.1), **options), models.batches()
    history = model.train(2, batches, batches, callbacks=[Checkpoint(tmp_path / "run"), EarlyStop(restore_best=True)])
    assert model.eval(batches)["loss"] == min(history["val_loss"])
    model.step.load(tmp_path / "run")
    assert model.eval(batches)["loss"] == history["val_loss"][-1]


@pytest.mark.on("torch")
def test_best_weights_that_no_longer_fit_change_nothing(framework):
    import torch

    model, before = models.mlp(framework, SGD(lr=0.1)), []

    def resize(run):
        model.network[2].bias.data = torch.zeros(9)
        before.extend(models.weights(model))

    callbacks = [models.On(train_end=resize), EarlyStop("loss", mode="max", restore_best=True)]
    with pytest.raises(ValueError, match=r"'2\.bias' had shape"):
        model.train(2, models.batches(), callbacks=callbacks)
    assert models.weights(model) == before
