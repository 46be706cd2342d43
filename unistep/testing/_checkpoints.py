"""Checks of saving and resuming."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import load_file

from unistep._checkpoint import file
from unistep._steps.train_one_step import TrainOneStep
from unistep._utils.errors import UnistepWarning
from unistep.optimizers import SGD, AdamW
from unistep.testing import _formulas
from unistep.testing._check import Subject, check, equal, require, same
from unistep.testing._formulas import RATE
from unistep.testing._modes import expect_statistics, no_model_has_buffers, no_model_has_generators
from unistep.testing._regression import START, TOLERANCE, Regression, batch

_OTHER_START = [-values for values in START]


@contextlib.contextmanager
def _saved(step: TrainOneStep) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "run.safetensors"))
        yield path


@check("Backend.weights, WeightInfo.layout, Tensors.to_numpy")
def a_checkpoint_is_in_torchs_layout(subject: Subject) -> None:
    """The optimizer's state is saved in torch's layout, and each weight says how to get there."""
    step, run = Regression(subject).step(AdamW(RATE, weight_decay=0.1)), _formulas.Run(_formulas.adamw, START)
    step(*batch(0))
    run.update(_formulas.regression(START, *batch(0))[1])
    with _saved(step) as path, file.reading(path) as contents:
        arrays, described = load_file(path), contents.manifest["weights"]
    names = sorted(described, key=lambda name: -arrays[f"weights/{name}"].ndim)
    for name, expected, state in zip(names, run.weights, run.states, strict=True):
        values, layout = arrays[f"weights/{name}"], described[name]["layout"]
        values = values.transpose(layout["axes"]).reshape(layout["shape"]) if layout else values
        same(f"the saved {name!r} in torch's layout", values, expected, TOLERANCE)
        for entry in ("mean", "variance"):
            same(f"the saved {entry} of {name!r}", arrays[f"optimizer/{name}/{entry}"], state[entry], TOLERANCE)


@check("Backend.weights, Tensors.to_numpy, Tensors.from_numpy, Tensors.assign")
def a_run_resumes_exactly(subject: Subject) -> None:
    """A new model and step go on from the middle of a window, bit for bit, with the optimizer's state and average."""
    first, second = Regression(subject), Regression(subject, _OTHER_START)
    step, resumed = (problem.step(AdamW(RATE), accumulate=2, ema=0.5) for problem in (first, second))
    for count in range(3):
        step(*batch(count))
    with _saved(step) as path:
        resumed.load(path)
    same("the next loss", resumed(*batch(3)), step(*batch(3)))
    second.expect("after the next update", first.arrays(), 0)
    with step.averaged_weights(), resumed.averaged_weights():
        second.expect("on average", first.arrays(), 0)


@check("Backend.buffers, Backend.weights", statistics=no_model_has_buffers)
def a_checkpoint_holds_the_statistics(subject: Subject) -> None:
    """Running statistics are saved and loaded, as buffers or as frozen weights."""
    first, second = (Regression(subject, norm=subject.adapter.batch_norm(3)) for _ in range(2))
    step = first.step(SGD(RATE), accumulate=2)
    step(*batch(0))
    with _saved(step) as path:
        second.step(SGD(RATE), accumulate=2).load(path)
    expect_statistics(subject, second, "after the load", subject.adapter.statistics(first.model.norm))


@check("Backend.random_sources", dropout=no_model_has_generators)
def a_checkpoint_holds_the_generators(subject: Subject) -> None:
    """After a load, dropout draws the masks that it would have drawn. If the adapter lacks 'random_state', it warns."""
    problem = Regression(subject, drop=subject.adapter.dropout(0.5))
    step, (data, label) = problem.step(SGD(RATE)), batch(0, rows=16)
    step(data, label)
    with _saved(step) as path:
        expected = step(data, label)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnistepWarning)
            report = step.load(path)
    if subject.has("random_state"):
        equal("what the load did not carry", report.not_carried, ())
        same("the loss of the first step after the load", step(data, label), expected)
    else:
        require(report.not_carried and any(each.category is UnistepWarning for each in caught), "it did not warn")
