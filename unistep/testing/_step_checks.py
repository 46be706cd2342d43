"""Checks of whole training steps, of resuming them, and of the options that only some frameworks have."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load_file

from unistep._checkpoint import file
from unistep._steps.objective import WithGrad
from unistep._steps.train_one_step import TrainOneStep
from unistep._utils.errors import UnistepWarning
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adagrad, AdamW
from unistep.testing import _formulas
from unistep.testing._check import (
    START,
    TOLERANCE,
    Body,
    Regression,
    Subject,
    batch,
    check,
    equal,
    numbers,
    refusal,
    require,
    same,
)
from unistep.testing._formulas import RATE
from unistep.testing._model_checks import expect_statistics, no_model_has_buffers, no_model_has_generators


@check("Tensors.from_numpy")
def numpy_arguments_become_tensors(subject: Subject) -> None:
    """They go to the weights' device. float64 takes the weights' type, and integers stay integers."""
    seen: list[Tensor] = []

    def forward(model: Module, real: Tensor, whole: Tensor) -> object:
        seen.extend((real, whole))
        return subject.adapter.sum(real * model.a) if subject.has("autodiff") else (subject.tensor(0.0), [real])

    WithGrad(subject.adapter.model(forward, a=subject.weight([1.0])))(np.ones(1), np.ones(1, "int32"))
    require(all(map(subject.tensors.owns, seen)), f"the model got {seen!r}")
    infos = [subject.tensors.describe(tensor) for tensor in seen]
    equal("the list of their types", [info.dtype for info in infos], ["float32", "int32"])
    require(all(info.device in ("", subject.device) for info in infos), f"they are not on {subject.device!r}: {infos}")


@check("Backend.differentiate, Tensors.assign")
def a_step_follows_the_formulas(subject: Subject) -> None:
    """With its default options, a step gives the float64 formulas' losses, norms and weights."""
    problem, run = Regression(subject), _formulas.Reference(_formulas.adamw, START)
    step = problem.step(AdamW(RATE, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0)), compile="auto")
    for count in range(1, 4):
        found = step(*batch(count))
        loss, grads = _formulas.regression(run.weights, *batch(count))
        run.update(_formulas.clipped(grads, 1.0))
        require(isinstance(found, np.floating), f"the loss is {found!r}, which is not a NumPy scalar")
        same(f"the loss of step {count}", found, loss, TOLERANCE)
        same(f"the norm of step {count}", step.last and step.last.grad_norm, _formulas.norm(*grads), TOLERANCE)
        problem.expect(f"after step {count}", run.weights)


@check("Backend.differentiate, Tensors.copy, Tensors.assign")
def micro_batches_equal_one_batch(subject: Subject) -> None:
    """Accumulating unequal micro-batches gives the update of all their rows together."""
    problem, run = Regression(subject), _formulas.Reference(_formulas.descent, START)
    step = problem.step(SGD(RATE), accumulate=2)
    for count in range(1, 3):
        data, label = batch(count, rows=5)
        step(data[:2], label[:2])
        problem.expect(f"in the middle of window {count}", run.weights)
        step(data[2:], label[2:])
        run.update(_formulas.regression(run.weights, data, label)[1])
        problem.expect(f"after window {count}", run.weights)


@check("Tensors.copy, Tensors.assign")
def the_average_is_swapped_in_and_out(subject: Subject) -> None:
    """The moving average follows its formula, and the weights come back bit for bit."""
    problem, run, average = Regression(subject), _formulas.Reference(_formulas.descent, START), list(START)
    step = problem.step(SGD(RATE), ema=0.75)
    for count in range(3):
        step(*batch(count))
        run.update(_formulas.regression(run.weights, *batch(count))[1])
        average = [0.75 * old + 0.25 * new for old, new in zip(average, run.weights, strict=True)]
    before = problem.arrays()
    with step.averaged_weights():
        problem.expect("inside averaged_weights()", average)
    problem.expect("after averaged_weights()", before, 0)


_OTHER_START = [-values for values in START]


@contextlib.contextmanager
def _saved(step: TrainOneStep) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "run.safetensors"))
        yield path


@check("Backend.weights, WeightInfo.layout, Tensors.to_numpy")
def a_checkpoint_is_in_torchs_layout(subject: Subject) -> None:
    """The optimizer's state is saved in torch's layout, and each weight says how to get there."""
    step, run = Regression(subject).step(AdamW(RATE, weight_decay=0.1)), _formulas.Reference(_formulas.adamw, START)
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
    expect_statistics(subject, second.model, "after the load", subject.adapter.statistics(first.model.norm))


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


def _gradient_is_refused(subject: Subject) -> None:
    """optimizer.gradient() must raise, and point to WithGrad."""
    with refusal("optimizer.gradient()", naming="WithGrad"):
        SGD().gradient(subject.tensor(1.0), [subject.weight([1.0])])


@check("Backend.gradient", recorded_graph=_gradient_is_refused)
def a_computed_loss_has_gradients(subject: Subject) -> None:
    """optimizer.gradient() differentiates a loss that was computed outside any step."""
    weight = subject.weight(START[1])
    (grad,) = SGD().gradient(subject.adapter.sum(weight * weight), [weight])
    subject.expect("the gradient", grad, 2 * START[1])


def _no_gradient_is_sparse(subject: Subject) -> None:
    """The backend must say so, and raise if it is asked for a gradient's rows."""
    require(not subject.tensors.sparse.is_supported, "Tensors.sparse.is_supported is true")
    with refusal("Tensors.sparse.rows", naming="sparse"):
        subject.tensors.sparse.rows(subject.tensor([[1.0]]))


@check("Tensors.describe, dense, rows, take_rows and assign_rows", sparse_gradients=_no_gradient_is_sparse)
def sparse_gradients_add_their_repeats(subject: Subject) -> None:
    """A sparse gradient gives the update of its dense form. With lazy=True, only its own rows move."""
    adapter, table = subject.adapter, numbers(0, 4, 2)
    for lazy in (False, True):
        model = adapter.model(lambda model, rows: adapter.sum(model.table(rows)), table=adapter.embedding(table))
        optimizer, with_grad = Adagrad(RATE, weight_decay=0.5, lazy=lazy), WithGrad(model)
        (weight,), expected, sums = with_grad.train_weights, table.copy(), np.zeros_like(table)
        for rows in ([2, 0, 2], [1, 2, 1]):
            (grad,) = with_grad(np.array(rows, "int32"))
            require(subject.tensors.describe(grad).sparse, "the gradient is not described as sparse")
            optimizer.apply_gradients([(grad, weight)])
            dense = np.bincount(rows, minlength=4)[:, None] * np.ones(2)
            moved = np.unique(rows) if lazy else slice(None)
            state = {"sum": sums[moved]}
            expected[moved] = _formulas.adagrad(expected[moved], dense[moved], state, 0)
            sums[moved] = state["sum"]
            subject.expect(f"with lazy={lazy}, the table after the rows {rows}", weight, expected, TOLERANCE)


def _autocasts(subject: Subject, dtype: Literal["float16", "bfloat16"]) -> None:
    adapter, data = subject.adapter, np.array([[1 + 2.0**-14]])  # Either half type rounds it to 1.
    model = adapter.model(
        lambda model, x: adapter.sum(subject.tensors.cast(model.layer(x), "float32")),
        layer=adapter.dense(np.ones((1, 1)), np.zeros(1)),
    )
    step = TrainOneStep(model, SGD(0.5), precision=dtype, loss_scale=4.0, compile=False)
    same(f"the product of 1 and {data.item()} in a step", step(data), 1.0)
    subject.expect("the layer's output after the step", model(subject.tensor(data)), data.item() / 2 - 0.5)


def _refuses(precision: str) -> Body:
    def body(subject: Subject) -> None:
        """A step must refuse that precision."""
        with refusal(f"precision={precision!r}", naming=precision):
            Regression(subject).step(SGD(), precision=precision)

    return body


@check("Backend.mixed_precision", float16_autocast=_refuses("float16"))
def a_step_autocasts_to_float16(subject: Subject) -> None:
    """A dense layer computes in float16 during the step only, and the loss scale is taken out again."""
    _autocasts(subject, "float16")


@check("Backend.mixed_precision", bfloat16_autocast=_refuses("bfloat16"))
def a_step_autocasts_to_bfloat16(subject: Subject) -> None:
    """A dense layer computes in bfloat16 during the step only, and the loss scale is taken out again."""
    _autocasts(subject, "bfloat16")


def _compiling_is_refused(subject: Subject) -> None:
    """A step must refuse compile=True."""
    with refusal("compile=True", naming="compile=True"):
        Regression(subject).step(SGD(), compile=True)


@check("Backend.compiler", compiler=_compiling_is_refused)
def a_step_says_whether_it_compiles(subject: Subject) -> None:
    """The backend has a compiler, and compile=False leaves it unused."""
    require(subject.backend.compiler() is not None, "it has none")
    require(not Regression(subject).step(SGD(), compile=False).compilation.compiled, "compile=False compiles")
