"""Checks of a backend's models: weights and their layouts, gradients, modes and running statistics."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from unistep._model.model import Model
from unistep._networks import named_weights, trainable_weights
from unistep._steps.objective import WithGrad
from unistep._utils.errors import NonFiniteWarning
from unistep.backends import _registry
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.clipping import AdaptiveClip
from unistep.optimizers import SGD
from unistep.testing import _formulas
from unistep.testing._check import (
    START,
    TOLERANCE,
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


def _unused(model: Module) -> Any:
    raise NotImplementedError


@check("Backend.is_module")
def models_are_recognised(subject: Subject) -> None:
    """A model is the backend's, and no other object is taken for one."""
    model = Regression(subject).model
    require(subject.backend.is_module(model), "is_module() rejects a model")
    equal("the backend found for a model", _registry.name_of(model), subject.backend.name)
    for other in (None, [1.0], {}, object(), _unused, subject.weight([1.0])):
        require(not subject.backend.is_module(other), f"is_module() accepts {other!r}")


@check("Backend.weights")
def weights_are_listed_once(subject: Subject) -> None:
    """The model's own weight objects come once each, even if tied, and in the same order on every call."""
    first, second = subject.weight([1.0]), subject.weight([2.0, 3.0])
    model, identity = subject.adapter.model(_unused, first=first, second=second, tied=first), subject.tensors.identity
    listed = [identity(info.weight) for info in subject.backend.weights(model)]
    equal("the number of weights", len(listed), 2)
    require(set(listed) == {identity(model.first), identity(model.second)}, "they are not the model's own objects")
    for what, again in (("Backend.trainable", subject.backend.trainable), ("trainable_weights", trainable_weights)):
        require(list(map(identity, again(model))) == listed, f"{what} gives other weights, or another order")


@check("Backend.weights")
def names_follow_from_the_structure(subject: Subject) -> None:
    """Two models that are built alike have the same names, no two weights share one, and dots join the levels."""

    def names() -> list[str]:
        if subject.has("autodiff"):
            members = {"left": Regression(subject).model, "right": Regression(subject).model}
        else:
            members = {"left": subject.weight([1.0]), "right": subject.weight([1.0])}
        return [info.name for info in subject.backend.weights(subject.adapter.model(_unused, **members))]

    found = names()
    equal("the number of different names", len(set(found)), 4 if subject.has("autodiff") else 2)
    equal("the list of a second model's names", names(), found)
    equal(f"the set of first words of {found}", {name.partition(".")[0] for name in found}, {"left", "right"})


def _no_weight_has_a_layout(subject: Subject) -> None:
    """With no layers, every weight must count as being in torch's layout."""
    equal("the layouts", [info.layout for info in subject.backend.weights(Regression(subject).model)], [None, None])


@check("Backend.weights, WeightInfo.layout", autodiff=_no_weight_has_a_layout)
def a_dense_layer_has_torchs_layout(subject: Subject) -> None:
    """Its layout turns a dense layer's matrix into (outputs, inputs), even when that is square."""
    for matrix in (START[0], numbers(3, 4, 4)):
        infos = subject.backend.weights(subject.adapter.dense(matrix, START[1]))
        for info, expected in zip(sorted(infos, key=lambda i: -len(i.weight.shape)), (matrix, START[1]), strict=True):
            require(info.from_layer, f"{info.name!r} lacks from_layer=True, without which no layout counts")
            values = subject.adapter.array(info.weight)
            if info.layout is not None:
                equal(f"the native shape in the layout of {info.name!r}", info.layout.native, values.shape)
                values = values.transpose(info.layout.axes).reshape(info.layout.shape)
            same(f"{info.name!r} in torch's layout", values, expected)


@check("Backend.weights, WeightInfo.layout")
def rules_see_torchs_layout(subject: Subject) -> None:
    """A clip that works on each output of a layer finds the outputs along the first axis."""
    problem = Regression(subject)
    problem.step(SGD(1.0, grad_clip=AdaptiveClip(0.25)))(*batch(0))
    grads = _formulas.regression(START, *batch(0))[1]
    problem.expect("after a step", [w - _formulas.unit_clipped(w, g, 0.25) for w, g in zip(START, grads, strict=True)])
    equal("the number of named weights", len(named_weights(problem.model)), 2)


_A, _B, _X = numbers(0, 3), numbers(1, 3), numbers(2, 3)


def _a_bare_loss_is_refused(subject: Subject) -> None:
    """A function that gives a loss and no gradients must raise."""
    require(not subject.backend.has_autodiff, "Backend.has_autodiff is true")
    with refusal("a function that gives only a loss", naming="autodiff"):
        WithGrad(_model(subject, lambda model: subject.tensor(1.0)))()


_needs_autodiff = check("Backend.differentiate", autodiff=_a_bare_loss_is_refused)


def _model(subject: Subject, forward: Callable[..., Any]) -> Module:
    return subject.adapter.model(forward, a=subject.weight(_A), b=subject.weight(_B))


def _product(subject: Subject) -> Module:
    return _model(subject, lambda model, x: subject.adapter.sum(x * model.a * model.b))


def _by_name(model: Module, grads: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(named_weights(model), grads, strict=True))


@_needs_autodiff
def gradients_are_right(subject: Subject) -> None:
    """One forward pass gives the loss and each weight's gradient. Nothing is left over for the next, or changed."""
    require(subject.backend.has_autodiff, "Backend.has_autodiff is false")
    passes = []

    def forward(model: Module, x: Tensor) -> Tensor:
        passes.append(x)
        return subject.adapter.sum(x * model.a * model.b)

    model = _model(subject, forward)
    with_grad = WithGrad(model)
    results = [(x, with_grad.value_and_grad(x)) for x in (_X, 2 * _X)]
    equal("the number of forward passes in two calls", len(passes), 2)
    for number, (x, (loss, grads)) in enumerate(results, start=1):
        subject.expect(f"the loss of call {number}", loss, np.sum(x * _A * _B), 1e-6)
        subject.expect(f"the gradient of 'a' in call {number}", _by_name(model, grads)["a"], x * _B)
        subject.expect(f"the gradient of 'b' in call {number}", _by_name(model, grads)["b"], x * _A)
    subject.expect("a weight after WithGrad", model.a, _A)


@_needs_autodiff
def gradients_come_in_the_order_asked_for(subject: Subject) -> None:
    """They are those of `problem.weights()`, which may be any of the model's, in any order."""
    model = _product(subject)
    for weights, expected in (([model.b, model.a], [_X * _A, _X * _B]), ([model.b], [_X * _A])):
        grads = WithGrad(model, train_weights=weights)(_X)
        equal("the number of gradients", len(grads), len(expected))
        for index, (grad, wanted) in enumerate(zip(grads, expected, strict=True)):
            subject.expect(f"gradient {index}", grad, wanted)


@_needs_autodiff
def aux_passes_through(subject: Subject) -> None:
    """What `problem.split` gives beside the loss comes back whole, and adds nothing to the gradients."""

    def forward(model: Module, x: Tensor) -> Any:
        return subject.adapter.sum(x * model.a * model.b), {"hidden": x * model.a, "count": 3, "none": None}

    model = _model(subject, forward)
    (_, aux), grads = WithGrad(model, has_aux=True).value_and_grad(_X)
    subject.expect("the tensor in aux", aux["hidden"], _X * _A)
    equal("the rest of aux", (aux["count"], aux["none"]), (3, None))
    subject.expect("the gradient of 'a'", _by_name(model, grads)["a"], _X * _B)


@check("Backend.is_trainable, Tensors.copy", autodiff=_a_bare_loss_is_refused)
def a_weight_in_aux_is_a_copy(subject: Subject) -> None:
    """It keeps the value that it had in the forward pass."""
    model = _model(subject, lambda model, x: (subject.adapter.sum(x * model.a * model.b), model.a))
    (_, aux), _ = WithGrad(model, has_aux=True).value_and_grad(_X)
    with subject.tensors.evaluating(subject.device):
        subject.tensors.assign(model.a, subject.tensor(_B))
    subject.expect("aux after a write to the weight", aux, _A)


@_needs_autodiff
def inputs_can_be_differentiated(subject: Subject) -> None:
    """With `problem.inputs`, the gradients are theirs. One tensor in two places counts as two inputs."""
    model = _model(subject, lambda model, x, y: subject.adapter.sum(x * x * model.a + y * model.b))
    x = subject.tensor(_X)
    by_y, by_x = WithGrad(model, wrt=(1, 0))(x, x)
    subject.expect("the gradient of the first input", by_x, 2 * _X * _A)
    subject.expect("the gradient of the second input", by_y, _B)


@_needs_autodiff
def an_unused_weight_has_no_gradient(subject: Subject) -> None:
    """Its gradient is None, or zeros if the adapter lacks 'unused_weights'. A gradient of zeros is never None."""
    model = _model(subject, lambda model, x: subject.adapter.sum(x * model.a))
    grads = _by_name(model, WithGrad(model)(0 * _X))
    subject.expect("the gradient of a weight that is multiplied by zeros", grads["a"], np.zeros(3))
    if subject.has("unused_weights"):
        require(grads["b"] is None, f"the unused weight's gradient is {grads['b']!r}")
    else:
        subject.expect("the unused weight's gradient", grads["b"], np.zeros(3))


@check("Backend.weights, Backend.differentiate", autodiff=_a_bare_loss_is_refused)
def a_frozen_weight_has_no_gradient(subject: Subject) -> None:
    """It is listed as not trainable, and its gradient is None even if that is asked for."""
    model = _product(subject)
    subject.adapter.freeze(model.a)
    found = {info.name: info.trainable for info in subject.backend.weights(model)}
    equal("which weights are trainable", found, {"a": False, "b": True})
    equal("the number of gradients", len(WithGrad(model)(_X)), 1)
    of_frozen, of_other = WithGrad(model, train_weights=[model.a, model.b])(_X)
    require(of_frozen is None, f"the frozen weight's gradient is {of_frozen!r}")
    subject.expect("the other weight's gradient", of_other, _X * _A)


@_needs_autodiff
def a_tied_weight_has_one_gradient(subject: Subject) -> None:
    """It is the sum over the weight's uses."""
    weight, total = subject.weight(_A), subject.adapter.sum
    model = subject.adapter.model(lambda model, x: total(x * model.a * model.b), a=weight, b=weight)
    grads = WithGrad(model)(_X)
    equal("the number of gradients", len(grads), 1)
    subject.expect("the gradient", grads[0], 2 * _X * _A)


@_needs_autodiff
def an_error_in_the_model_comes_through(subject: Subject) -> None:
    """The model's own exception reaches the caller, and the next call works."""
    failures = [ZeroDivisionError("planted")]

    def forward(model: Module, x: Tensor) -> Tensor:
        loss = subject.adapter.sum(x * model.a * model.b)
        if failures:
            raise failures.pop()
        return loss

    model = _model(subject, forward)
    with_grad = WithGrad(model)
    try:
        with_grad(_X)
    except ZeroDivisionError:
        subject.expect("a gradient after the error", _by_name(model, with_grad(_X))["a"], _X * _B)
    else:
        require(False, "the call raised nothing")


def no_model_has_buffers(subject: Subject) -> None:
    """The backend must report none."""
    model = Regression(subject).model
    equal("Backend.buffers", subject.backend.buffers(model), {})
    equal("the statistics", subject.backend.snapshot_buffers(model).values, {})


def expect_statistics(subject: Subject, model: Module, when: str, expected: Sequence[Array]) -> None:
    for index, pair in enumerate(zip(subject.adapter.statistics(model.norm), expected, strict=True)):
        same(f"running statistic {index} {when}", *pair)


_needs_statistics = partial(check, statistics=no_model_has_buffers)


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
    expect_statistics(subject, problem.model, "after a plain call that follows", moved)
    WithGrad(problem.model, training=False)(data, label)
    expect_statistics(subject, problem.model, "after a pass with training=False", moved)


@_needs_statistics("Backend.predicting")
def prediction_moves_no_statistics(subject: Subject) -> None:
    """A model evaluates in `Model.predict`, whichever mode it is in."""
    adapter = subject.adapter
    network = adapter.model(lambda model, x: model.norm(x), norm=adapter.batch_norm(3))
    before = adapter.statistics(network.norm)
    Model(network).predict([batch(0)[0]])
    expect_statistics(subject, network, "after predict", before)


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
        expect_statistics(subject, problem.model, f"after the skipped step with sync={sync}", before)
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
