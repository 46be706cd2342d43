"""Paddle's autograd and autocast. A backward pass here returns the gradients, and leaves every `.grad` as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster, Gradients, Problem
from unistep.backends._interface.tensors import Tensor


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    with paddle.enable_grad():
        inputs = [tensor.detach() for tensor in problem.inputs]
        for tensor in inputs:
            tensor.stop_gradient = False
        loss, aux = problem.split(problem.forward(*inputs))
        return loss, aux, gradients(loss, inputs or problem.weights(), are_weights=not inputs)


def gradients(loss: Tensor, targets: Sequence[Tensor], *, are_weights: bool) -> Gradients:
    live = {id(target): target for target in targets if not target.stop_gradient}
    if loss.stop_gradient or not live:
        return [None] * len(targets)
    if are_weights and any(target.is_leaf for target in live.values()):
        for target in live.values():
            if not target.is_leaf:
                target.retain_grads()
        grads = through_backward(loss.backward, list(live.values()))
    else:
        grads = paddle.grad([loss], list(live.values()), allow_unused=True)
    found = dict(zip(live, grads, strict=True))
    return [found.get(id(target)) for target in targets]


def through_backward(backward: Callable[[], object], weights: Sequence[Tensor]) -> Gradients:
    """Gradients by way of `.grad`. `paddle.grad` skips the weights' hooks, and cannot see into `recompute`."""
    before = _take_grads(weights)
    try:
        backward()
    finally:
        found = _take_grads(weights)
        for weight, grad in zip(weights, before, strict=True):
            if grad is not None:
                weight.grad = grad
    return found


def _take_grads(weights: Sequence[Tensor]) -> Gradients:
    """Remove and return each `.grad`. Clearing empties the tensor behind `.grad`, so return a view or a copy."""
    taken: Gradients = []
    with paddle.no_grad():
        for weight in weights:
            grad = kept = weight.grad
            if grad is not None:
                if grad.is_dense() and grad.is_contiguous() and 0 not in grad.shape:
                    kept = grad.view(grad.shape)
                else:
                    kept = paddle.Tensor()
                    kept.copy_(grad, True)
                kept.stop_gradient = True
                weight.clear_gradient(False)
            taken.append(kept)
    return taken


@contextlib.contextmanager
def autocast(dtype: str, device: str) -> Iterator[Caster]:
    # Where it cannot cast, Paddle warns and goes on in float32.
    supports = paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported
    if device == "cpu" or not supports(device or None):
        raise UnsupportedError(f"Paddle cannot autocast to {dtype} on {device or 'this device'}. Leave precision out.")

    def cast(forward: Callable[..., Any]) -> Callable[..., Any]:
        def casting(*arguments: Any) -> Any:
            with paddle.amp.auto_cast(dtype=dtype):
                return forward(*arguments)

        return casting

    yield cast
