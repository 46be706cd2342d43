"""A resumed run equals an unbroken one, bit for bit. tests/test_tutorials.py resumes in another process."""

import json
import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model import models
from unistep import CheckpointError, InvalidValueError, MissingFileError, Model, UnistepWarning
from unistep._checkpoint import codec
from unistep.callbacks import Checkpoint, EarlyStop, StepSchedule
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import SGD, Adam
from unistep.schedules import ExponentialDecay, Manual


def test_at_an_epochs_end_in_mid_epoch_and_in_mid_window(framework, tmp_path):
    def train(seed, **options):
        optimizer = Adam(lr=Manual(ExponentialDecay(0.05, 0.5)))
        model = models.normalised(framework, optimizer, MeanAbsoluteError(), seed, accumulate=3, ema=0.5)
        files = Checkpoint(tmp_path / str(seed) / "{epoch}-{batches}", every_epochs=1, every_batches=1)
        model.train(2, models.Shuffled(), models.batches(), callbacks=[files, StepSchedule()], **options)
        return models.outcome(model)

    unbroken = train(0)
    for file in ("0-2", "0-4", "1-4", "1-7"):
        assert train(1, resume=tmp_path / "0" / file) == unbroken, file


@pytest.mark.on("tensorflow", "torch")
def test_a_model_that_is_not_built_yet(framework, tmp_path):
    def train(**options):
        outputs = models.data()[1].shape[1]
        if framework.name == "torch":
            from torch import nn

            net = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Dropout(0.5), nn.LazyLinear(outputs))
        else:
            from keras import Sequential, layers

            net = Sequential([layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(outputs)])
        model = Model(net, framework.mse, Adam(), accumulate=2)
        model.train(2, models.Shuffled(), **options)
        return models.outcome(model)

    unbroken = train(callbacks=Checkpoint(tmp_path / "{epoch}-{batches}", every_epochs=1, every_batches=1))
    assert train(resume=tmp_path / "0-3") == train(resume=tmp_path / "1-4") == unbroken


@pytest.mark.on("mindspore")
def test_dropout_that_cannot_be_restored_is_reported(framework, tmp_path):
    model = Model(framework.sequential(models.mlp(framework).network, framework.dropout(0.5)), framework.mse, SGD())
    model.train(1, models.batches(), callbacks=Checkpoint(tmp_path / "run"))
    with pytest.warns(UnistepWarning, match="will not go on exactly"):
        model.train(2, models.batches(), resume=tmp_path / "run")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


class Trap:
    """A run that draws random numbers in its loader, its loss and its evaluation, and calls `spring` at each place."""

    def __init__(self, spring=lambda place: None):
        np.random.seed(0)
        net = models.mlp().network
        self.spring = spring

        def loss(output, label):
            noisy = label + np.random.normal()
            spring("loss")
            return net.loss(output, noisy)

        def rate(count):
            spring("update")
            return 0.05

        self.model = Model(net, loss, Adam(lr=rate), MeanAbsoluteError(), accumulate=3, ema=0.5)

    def batches(self):
        for batch in models.Shuffled():
            self.spring("loader")
            yield batch

    def train(self, path, epochs=3, **options):
        hooks = {event: lambda *_: self.spring("callback") for event in ("epoch_begin", "batch_end", "epoch_end")}
        callbacks = [models.On(**hooks), Checkpoint(path, every_epochs=99), EarlyStop(patience=99)]
        self.model.train(epochs, self.batches, self.batches, callbacks=callbacks, verbose=False, **options)
        return models.outcome(self.model)


@pytest.mark.parametrize(
    ("place", "presses"), [("loader", 1), ("loss", 1), ("loss", 2), ("update", 1), ("update", 2), ("callback", 1)]
)
def test_ctrl_c_at_every_turn(tmp_path, place, presses):
    path = tmp_path / "run"
    unbroken = Trap().train(path)
    for turn in range(2, 11):
        countdown = [turn + (place == "update") * 2]

        def spring(here, countdown=countdown):
            countdown[0] -= here == place
            for _ in range(presses * (here == place and countdown[0] == 0)):
                ctrl_c()

        trap = Trap(spring)
        with pytest.raises(KeyboardInterrupt):
            trap.train(path)
        np.random.seed(1)
        trap.model.eval(models.batches())
        trap.model.save_checkpoint(tmp_path / "later")
        assert Trap().train(tmp_path / "next", resume=path) == unbroken, turn
        assert Trap().train(tmp_path / "next", resume=tmp_path / "later") == unbroken, turn
        assert trap.train(path, resume=True) == unbroken, turn


def test_ctrl_c_at_random_moments(framework, tmp_path):
    timers = []

    def press():
        os.kill(os.getpid(), signal.SIGINT)

    def arm(run):
        timers.append(threading.Timer(delay, press))
        timers[-1].start()

    model = models.normalised(framework, Adam(), MeanAbsoluteError(), accumulate=3, ema=0.5)
    loaders = models.Shuffled(), models.Shuffled(3)
    model.save_checkpoint(tmp_path / "start")
    for delay in np.random.default_rng(0).uniform(0, 0.03, 20):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            model.train(10**6, *loaders, callbacks=models.On(train_begin=arm), resume=True)
        timers[-1].join()
    epochs = len(model.history.rows) + 1
    model.train(epochs, *loaders, resume=True)
    interrupted = models.outcome(model)
    model.train(epochs, *loaders, resume=tmp_path / "start")
    assert interrupted == models.outcome(model)


def test_the_last_report_comes_back_from_an_epochs_short_window(tmp_path):
    reports, data = [], models.batches()
    note = models.On(epoch_begin=lambda run: reports.append(run.model.step.last))
    models.mlp(accumulate=len(data) + 1).train(2, data, callbacks=[note, Checkpoint(tmp_path / "run{epoch}")])
    models.mlp(accumulate=len(data) + 1).train(2, data, callbacks=note, resume=tmp_path / "run1")
    _, unbroken, resumed = reports
    assert unbroken.updated
    assert resumed == unbroken


@pytest.mark.parametrize("name", ["run", "run{epoch}"])
def test_a_new_model_does_not_start_over_a_file_when_asked_to_resume(tmp_path, name):
    """After a restart, True is an easy mistake for the file's path."""
    models.mlp().train(2, models.batches(), callbacks=Checkpoint(tmp_path / name), resume=True)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InvalidValueError, match="would overwrite"):
        models.mlp(seed=1).train(1, models.batches(), callbacks=Checkpoint(tmp_path / name), resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_swapped_arguments_do_not_print_the_dataset():
    with pytest.raises(TypeError, match="n_epoch must be an integer") as caught:
        models.mlp().train(models.batches() * 20, 2)
    assert len(str(caught.value)) < 400


def test_what_cannot_be_resumed_changes_nothing(tmp_path):
    model = models.mlp(optimizer=Adam())
    model.train(3, models.batches(), callbacks=[models.stop_after(5), Checkpoint(tmp_path / "run")])
    model.save_weights(tmp_path / "weights")
    model.step.save(tmp_path / "step")
    other = models.mlp(optimizer=SGD(), seed=1)
    before = models.outcome(other)
    for name, epochs, error, message in [
        ("absent", 3, MissingFileError, "absent"),
        ("weights", 3, CheckpointError, "Model.load_weights"),
        ("step", 3, CheckpointError, "model.step.load"),
        ("run", 3, CheckpointError, "saved by Adam"),
        ("run", 1, InvalidValueError, "past epoch 1"),
    ]:
        with pytest.raises(error, match=message):
            other.train(epochs, models.batches(), resume=tmp_path / name)
        assert models.outcome(other) == before
    with pytest.raises(InvalidValueError, match="after batch 2 of an epoch, and train_dataset has only 1"):
        model.train(3, models.batches()[:1], resume=True)


PLAIN = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(["$", "a", np.float16(2), np.ones((0, 2)), np.eye(2) * 1j]),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.sampled_from(["$", "a", 1]), inner),
    max_leaves=8,
)


@settings(max_examples=50)
@given(PLAIN)
def test_state_comes_back_from_json_as_it_was(value):
    assert repr(codec.decode(json.loads(json.dumps(codec.encode(value, "state"))))) == repr(value)
