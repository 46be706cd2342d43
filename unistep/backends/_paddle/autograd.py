"""One backward pass that leaves the weights' `.grad` as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle

from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor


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
    """`paddle.grad` would skip the weights' hooks, and would not see the weights inside `recompute`."""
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
    """Move the weights' gradients out of them. Clearing empties the very tensor that `.grad` gives."""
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
