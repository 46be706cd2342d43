"""Checks of training and evaluation modes, and of the statistics that a forward pass moves."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from unistep._model.model import Model
from unistep._steps.with_grad import WithGrad
from unistep._utils.errors import NonFiniteWarning
from unistep.backends._tensors import Array
from unistep.optimizers import SGD
from unistep.testing._check import Check, Subject, check, equal, numbers, require, same
from unistep.testing._regression import TOLERANCE, Regression, batch


def no_model_has_buffers(subject: Subject) -> None:
    """The backend must report none."""
    model = Regression(subject).model
    equal("Backend.buffers", subject.backend.buffers(model), {})
    equal("the statistics", subject.backend.snapshot_buffers(model).values, {})


def expect_statistics(subject: Subject, problem: Regression, when: str, expected: Sequence[Array]) -> None:
    for index, pair in enumerate(zip(subject.adapter.statistics(problem.model.norm), expected, strict=True)):
        same(f"running statistic {index} {when}", *pair)


def _needs_statistics(suspects: str) -> Callable[[Callable[[Subject], None]], Check]:
    return check(suspects, statistics=no_model_has_buffers)


@_needs_statistics("Backend.training")
def a_step_trains_and_restores_the_mode(subject: Subject) -> None:
    """A model in evaluation mode trains during a step, and is in evaluation mode again after it."""
    adapter, (data, label) = subject.adapter, batch(0)
    problem = Regression(subject, norm=adapter.batch_norm(3))
    adapter.set_evaluating(problem.model)
    WithGrad(problem.model)(data, label)
    moved = adapter.statistics(problem.model.norm)
    same("the running mean after one training pass", moved[0], data.mean(0) / 10, TOLERANCE)
    problem.model(subject.tensor(data), subject.tensor(label))
    expect_statistics(subject, problem, "after a plain call that follows", moved)
    WithGrad(problem.model, training=False)(data, label)
    expect_statistics(subject, problem, "after a pass with training=False", moved)


@_needs_statistics("Backend.predicting")
def prediction_moves_no_statistics(subject: Subject) -> None:
    """A model evaluates in `Model.predict`, whichever mode it is in."""
    adapter = subject.adapter
    network = adapter.model(lambda model, x: model.norm(x), norm=adapter.batch_norm(3))
    before = adapter.statistics(network.norm)
    Model(network).predict([batch(0)[0]])
    for index, pair in enumerate(zip(adapter.statistics(network.norm), before, strict=True)):
        same(f"running statistic {index} after predict", *pair)


@_needs_statistics("Backend.buffers, Tensors.copy, Tensors.assign")
def a_skipped_step_puts_the_statistics_back(subject: Subject) -> None:
    """A batch with a NaN leaves no trace in the running statistics, with or without sync."""
    problem, optimizer = Regression(subject, norm=subject.adapter.batch_norm(3)), SGD(0.01)
    data, label = batch(0)
    for sync in (True, False):
        step = problem.step(optimizer, sync=sync)
        step(data, label)
        before, weights = subject.adapter.statistics(problem.model.norm), problem.arrays()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NonFiniteWarning)
            step(np.where(data > 1, np.nan, data), label)
            require(step.last and step.last.skipped, f"with sync={sync}, the update was not skipped")
        expect_statistics(subject, problem, f"after the skipped step with sync={sync}", before)
        problem.expect(f"after the skipped step with sync={sync}", weights, 0)


def no_model_has_generators(subject: Subject) -> None:
    """The backend must report no random generator."""
    equal("Backend.random_sources", subject.backend.random_sources({"": Regression(subject).model}), {})


@check("Backend.training, Backend.predicting", dropout=no_model_has_generators)
def dropout_acts_in_training_only(subject: Subject) -> None:
    """Each training pass draws a new mask, and prediction draws none."""
    adapter, data = subject.adapter, numbers(0, 2, 32)
    members = {"scale": subject.weight(np.ones((2, 32))), "drop": adapter.dropout(0.5)}
    network = adapter.model(lambda model, x: model.drop(x * model.scale), **members)
    same("the prediction", Model(network).predict([data]), data)
    adapter.set_evaluating(network)
    with_grad = WithGrad(network, lambda output, _: adapter.sum(output))
    masks = [adapter.array(with_grad(data, data)[0]) / data for _ in range(2)]
    equal("the set of factors in a mask at a rate of 0.5", set(np.ravel(masks).tolist()), {0.0, 2.0})
    require((masks[0] != masks[1]).any(), "two passes drew the same mask")
