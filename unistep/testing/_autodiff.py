"""Checks of the gradients that a backend gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unistep._steps.weights import named_weights
from unistep._steps.with_grad import WithGrad
from unistep.backends._interface.backend import Module
from unistep.backends._tensors import Tensor
from unistep.testing._check import Check, Subject, check, equal, numbers, refusal, require

_A, _B, _X = numbers(0, 3), numbers(1, 3), numbers(2, 3)


def _a_bare_loss_is_refused(subject: Subject) -> None:
    """A function that gives a loss and no gradients must raise."""
    require(not subject.backend.has_autodiff, "Backend.has_autodiff is true")
    with refusal("a function that gives only a loss", naming="autodiff"):
        WithGrad(_model(subject, lambda model: subject.tensor(1.0)))()


def _needs_autodiff(body: Callable[[Subject], None]) -> Check:
    return check("Backend.differentiate", autodiff=_a_bare_loss_is_refused)(body)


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
