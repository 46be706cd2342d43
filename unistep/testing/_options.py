"""Checks of what only some frameworks offer. Each works, or is refused."""

from __future__ import annotations

from typing import Literal

import numpy as np

from unistep._steps.train_one_step import TrainOneStep
from unistep._steps.with_grad import WithGrad
from unistep.optimizers import SGD, Adagrad
from unistep.testing import _formulas
from unistep.testing._check import Subject, check, numbers, refusal, require, same
from unistep.testing._formulas import RATE
from unistep.testing._regression import START, TOLERANCE, Regression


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
    require(not subject.tensors.has_sparse_gradients, "Tensors.has_sparse_gradients is true")
    with refusal("Tensors.rows", naming="sparse"):
        subject.tensors.rows(subject.tensor([[1.0]]))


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


def _float16_is_refused(subject: Subject) -> None:
    """A step must refuse that precision."""
    with refusal("precision='float16'", naming="float16"):
        Regression(subject).step(SGD(), precision="float16")


def _bfloat16_is_refused(subject: Subject) -> None:
    """A step must refuse that precision."""
    with refusal("precision='bfloat16'", naming="bfloat16"):
        Regression(subject).step(SGD(), precision="bfloat16")


@check("Backend.mixed_precision", float16_autocast=_float16_is_refused)
def a_step_autocasts_to_float16(subject: Subject) -> None:
    """A dense layer computes in float16 during the step only, and the loss scale is taken out again."""
    _autocasts(subject, "float16")


@check("Backend.mixed_precision", bfloat16_autocast=_bfloat16_is_refused)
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
