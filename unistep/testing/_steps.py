"""Checks of whole training steps."""

from __future__ import annotations

import numpy as np

from unistep._steps.with_grad import WithGrad
from unistep.backends._interface.backend import Module
from unistep.backends._tensors import Tensor
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW
from unistep.testing import _formulas
from unistep.testing._check import Subject, check, equal, require, same
from unistep.testing._formulas import RATE
from unistep.testing._regression import START, TOLERANCE, Regression, batch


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
    problem, run = Regression(subject), _formulas.Run(_formulas.adamw, START)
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
    problem, run = Regression(subject), _formulas.Run(_formulas.descent, START)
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
    problem, run, average = Regression(subject), _formulas.Run(_formulas.descent, START), list(START)
    step = problem.step(SGD(RATE), ema=0.75)
    for count in range(3):
        step(*batch(count))
        run.update(_formulas.regression(run.weights, *batch(count))[1])
        average = [0.75 * old + 0.25 * new for old, new in zip(average, run.weights, strict=True)]
    before = problem.arrays()
    with step.averaged_weights():
        problem.expect("inside averaged_weights()", average)
    problem.expect("after averaged_weights()", before, 0)
