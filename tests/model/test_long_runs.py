"""A save does the same work after any number of epochs."""

import itertools
import json
import sys

import pytest
from safetensors import safe_open

from tests.model import models
from unistep.callbacks import Checkpoint, CSVLog
from unistep.metrics import MeanAbsoluteError


def test_a_late_epoch_makes_no_more_calls_than_an_early_one(tmp_path):
    calls, by_epoch, path = itertools.count(), [], tmp_path / "run"
    callbacks = [
        Checkpoint(path),
        CSVLog(tmp_path / "csv"),
        models.On(epoch_begin=lambda _: by_epoch.append(next(calls))),
    ]
    sys.setprofile(lambda *_: next(calls))
    try:
        models.mlp().train(30, models.batches((4,)), callbacks=callbacks, verbose=False)
    finally:
        sys.setprofile(None)
    costs = [after - before for before, after in itertools.pairwise(by_epoch)]
    assert min(costs[-5:]) <= min(costs[2:7])


def test_rows_of_other_names_and_types_come_back_as_they_were(tmp_path):
    path, data = tmp_path / "run", models.batches((4,))
    spoilt = [(data[0][0] * float("nan"), data[0][1])]
    first = models.mlp().train(2, data, spoilt, callbacks=Checkpoint(path), verbose=False)
    measuring = models.mlp(metrics=MeanAbsoluteError())
    second = measuring.train(3, data, callbacks=Checkpoint(path), resume=path, verbose=False)
    third = models.mlp().train(3, data, resume=path, verbose=False)
    assert repr(third.rows) == repr(first.rows + second.rows[2:])
    with safe_open(path, "numpy") as file:  # As the manual says.
        rows = [json.loads(line) for line in file.get_tensor("run/history").tobytes().splitlines()]
    assert repr(rows) == repr(third.rows)


def test_the_fingerprints_come_back_too(tmp_path):
    models.mlp().train(2, models.batches((4,)), callbacks=Checkpoint(tmp_path / "run"), verbose=False)
    with pytest.warns(UserWarning, match="does not give the batches that it gave in epoch 2"):
        models.mlp().train(3, models.batches((4,), seed=1), resume=tmp_path / "run", verbose=False)
