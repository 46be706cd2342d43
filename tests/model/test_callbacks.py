"""The events, and the built-in callbacks."""

import csv
import math

import numpy as np
import pytest

from tests.model import models
from unistep import FileError, InvalidTypeError, InvalidValueError, UnistepWarning
from unistep.callbacks import Callback, Checkpoint, CSVLog, EarlyStop, Plateau, StepSchedule
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import SGD, Group
from unistep.schedules import ExponentialDecay, Manual, ReduceOnPlateau


class Scripted:
    """A metric whose value in each epoch is given."""

    name, higher_is_better = "score", False

    def __init__(self, *values):
        self.values, self.epoch = values, 0
        self.callback = models.On(epoch_begin=lambda run: setattr(self, "epoch", run.epoch))

    def update(self, output, label):
        pass

    def reset(self):
        pass

    def result(self):
        return self.values[self.epoch]


def train(values, *callbacks, lr=0.1, framework=None, options=None, **arguments):
    score = Scripted(*values)
    model = (
        models.normalised(framework, SGD(lr=lr), score, **options) if framework else models.mlp(None, SGD(lr=lr), score)
    )
    model.train(len(values), models.batches(), models.batches(), callbacks=[score.callback, *callbacks], **arguments)
    return model


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_events_come_once_each_across_a_resume(tmp_path):
    class Recorder(Callback):
        def __init__(self):
            self.events = []

        def on_epoch_begin(self, run):
            self.events.append(("begin", run.epoch))

        def on_batch_end(self, run):
            self.events.append((run.epoch, run.batch, np.array([run.batches])))

        def on_epoch_end(self, run, logs):
            self.events.append(("end", run.epoch, logs["epoch"]))

        def state_dict(self):
            return {"events": self.events}

        def load_state_dict(self, state):
            self.events = state["events"]

    batches, recorder = models.batches((2, 2)), Recorder()
    models.mlp().train(2, batches, callbacks=[Checkpoint(tmp_path / "run"), models.stop_after(3), Recorder()])
    models.mlp().train(2, batches, callbacks=recorder, resume=tmp_path / "run")
    first = [("begin", 0), (0, 1, [1]), (0, 2, [2]), ("end", 1, 1)]
    assert recorder.events == [*first, ("begin", 1), (1, 1, [3]), (1, 2, [4]), ("end", 2, 2)]
    assert names(tmp_path) == ["run"]


def test_checkpoint_intervals(tmp_path):
    by_epoch = Checkpoint(tmp_path / "new/e{epoch:02}", every_epochs=2)
    train([0] * 3, by_epoch, Checkpoint(tmp_path / "new/b{batches}", every_batches=4))
    assert names(tmp_path / "new") == ["b4", "b8", "b9", "e02", "e03"]


def test_the_best_is_remembered_across_a_resume(tmp_path):
    values = [3, 1, 2, math.nan, 1, 0.5]

    def callbacks(folder):
        return Checkpoint(tmp_path / "last{epoch}"), Checkpoint(tmp_path / folder / "{epoch}", best="val_score")

    train(values, *callbacks("first"))
    train(values, *callbacks("second"), resume=tmp_path / "last2")
    assert (names(tmp_path / "first"), names(tmp_path / "second")) == (["1", "2", "6"], ["6"])


@pytest.mark.parametrize(
    ("options", "epochs", "best_epoch"),
    [({}, 5, 3), ({"min_delta": 0.2}, 4, 2), ({"mode": "max"}, 3, 1), ({"patience": 3}, 6, 6)],
)
def test_early_stop(options, epochs, best_epoch):
    stop = EarlyStop("score", **{"patience": 2} | options)
    for _ in range(2):  # It starts afresh in a new run.
        assert (len(train([3, 2, 1.9, math.nan, 1.9, 0], stop).history.rows), stop.best_epoch) == (epochs, best_epoch)


def test_the_best_weights_are_restored_across_a_resume(framework, tmp_path):
    seen, data = [], models.data()[0]

    def run(*more, **arguments):
        stop = EarlyStop("score", patience=2, restore_best=True)
        return train([2, 1, 3, 3, 0], *more, stop, framework=framework, options={"ema": 0.5}, **arguments)

    note = models.On(epoch_end=lambda run, logs: seen.append(run.model.predict(data)))
    model = run(Checkpoint(tmp_path / "{epoch}"), note)
    assert not np.allclose(seen[1], seen[3])
    np.testing.assert_array_equal(model.predict(data), seen[1])
    assert names(tmp_path) == ["1", "2", "3", "4"]
    for file in ("3", "4"):
        assert models.outcome(run(resume=tmp_path / file)) == models.outcome(model)


def test_plateau_and_manual_schedules_across_a_resume(tmp_path):
    for schedule, callback, rates in [
        (lambda: ReduceOnPlateau(0.1, factor=0.5, patience=1), Plateau("val_score"), [0.1, 0.1, 0.1, 0.05, 0.05]),
        (lambda: Manual(ExponentialDecay(0.1, 0.5)), StepSchedule(), [0.1, 0.05, 0.025, 0.0125, 0.00625]),
    ]:
        for resume in (None, tmp_path / "2"):
            model = train([1, 1, 1, 0, 0], Checkpoint(tmp_path / "{epoch}"), callback, lr=schedule(), resume=resume)
            assert model.history["lr"] == pytest.approx(rates)


def test_a_schedule_that_nothing_steps_is_reported():
    with pytest.warns(UnistepWarning, match=r"Add unistep.callbacks.Plateau\(\)"):
        models.mlp(optimizer=SGD(lr=ReduceOnPlateau(0.1))).train(2, models.batches())


def test_the_csv_log_has_each_epoch_once(tmp_path):
    log = tmp_path / "logs/log.csv"
    train([1, 2, 3, 4], Checkpoint(tmp_path / "{epoch}"), CSVLog(log))
    for prepare in (lambda: None, lambda: log.write_text("epoch,lo"), log.unlink):
        prepare()
        model = train([1, 2, 3, 4], CSVLog(log), resume=tmp_path / "2")
        with open(log) as file:
            assert [
                {name: float(text) for name, text in row.items()} for row in csv.DictReader(file)
            ] == model.history.rows
        assert model.history["score"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make", "lr", "message"),
    [
        (lambda: EarlyStop(), 0.1, "needs a test_dataset"),
        (lambda: EarlyStop("acuracy"), 0.1, "only epoch, loss, mae, own"),
        (lambda: EarlyStop("own"), 0.1, "Pass mode="),
        (lambda: EarlyStop(3), 0.1, "must be a name"),
        (lambda: Checkpoint("run", best="val_mae"), 0.1, "needs a test_dataset"),
        (lambda: Checkpoint("run", best="loss", every_epochs=2), 0.1, "either"),
        (lambda: Checkpoint("run", mode="max"), 0.1, "Pass best"),
        (lambda: Checkpoint("{step}"), 0.1, "can hold only"),
        (lambda: Checkpoint("."), 0.1, "is a folder"),
        (lambda: CSVLog("log.csv/log.csv"), 0.1, "Cannot write"),
        (lambda: Plateau("los"), ReduceOnPlateau(0.1), "watches 'los'"),
        (lambda: Plateau("mae"), ReduceOnPlateau(0.1, mode="max"), "needs mode='min'"),
        (lambda: Plateau("loss"), 0.1, "to be a ReduceOnPlateau"),
        (lambda: StepSchedule(), ExponentialDecay(0.1, 0.5), "Manual"),
        (lambda: StepSchedule(), ReduceOnPlateau(0.1), "Use Plateau"),
    ],
)
def test_mistakes_fail_before_anything_is_done(tmp_path, monkeypatch, make, lr, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("an earlier run")
    model = models.mlp(optimizer=SGD(lr=lr), metrics={"mae": MeanAbsoluteError(), "own": lambda output, label: 0})
    with pytest.raises((InvalidValueError, InvalidTypeError, FileError), match=message):
        model.train(2, models.batches(), callbacks=[CSVLog("log.csv"), make()])
    assert (model.optimizer.step_count, (tmp_path / "log.csv").read_text()) == (0, "an earlier run")


def test_the_schedules_of_groups_are_stepped_too_and_a_shared_one_once():
    shared, plateau = Manual(ExponentialDecay(1e-30, 0.5)), ReduceOnPlateau(1e-30, factor=0.5, patience=0, epsilon=0)
    groups = [Group("*0", lr=shared), Group("*1", lr=plateau)]
    model = models.mlp(optimizer=SGD(lr=shared, groups=groups))
    model.train(3, models.batches(), callbacks=[StepSchedule(), Plateau("loss")])
    assert [shared(0) * 1e30, plateau(0) * 1e30] == pytest.approx([0.125, 0.25])
    with pytest.warns(UnistepWarning, match="Nothing steps ReduceOnPlateau"):
        model.train(2, models.batches(), callbacks=StepSchedule())


def test_a_stop_as_an_epoch_begins_is_saved(tmp_path):
    stop = models.On(epoch_begin=lambda run: run.epoch == 2 and run.stop())
    train([1, 2, 3, 4], Checkpoint(tmp_path / "{epoch}", every_epochs=4), stop)
    assert names(tmp_path) == ["2"]
