"""One backward pass that leaves every `.grad` as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from unistep.backends._backend import Gradients
from unistep.backends._tensors import Tensor


def gradients(loss: Tensor, targets: Sequence[Tensor]) -> Gradients:
    live = [target for target in targets if target.requires_grad]
    if not (live and loss.requires_grad):
        return [None] * len(targets)
    if _needs_backward(loss):
        found = _through_backward(loss, live)
    else:
        found = list(torch.autograd.grad(loss, live, allow_unused=True))
    if len(live) == len(targets):
        return found
    by_target = dict(zip(map(id, live), found, strict=True))
    return [by_target.get(id(target)) for target in targets]


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _needs_backward(loss: Tensor) -> bool:
    """Whether `autograd.grad` would go wrong.

    It does not run DDP's hooks, and it cannot see the weights inside a reentrant checkpoint.
    """
    if is_distributed():
        return True
    return any(type(node).__name__ == "CheckpointFunctionBackward" for node in _graph(loss))


def _graph(loss: Tensor) -> Iterator[Any]:
    pending, seen = [loss.grad_fn], {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            for child, _ in node.next_functions:
                pending.append(child)


def _through_backward(loss: Tensor, targets: Sequence[Tensor]) -> Gradients:
    leaves = [*targets, *(node.variable for node in _graph(loss) if hasattr(node, "variable"))]
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        loss.backward()
        return [target.grad for target in targets]
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad
