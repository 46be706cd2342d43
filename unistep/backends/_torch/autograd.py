"""One backward pass that leaves every `.grad` as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from unistep.backends._backend import Gradients
from unistep.backends._tensors import Tensor

_ON_HOOKS: ContextVar[Callable[[], None] | None] = ContextVar("on_hooks", default=None)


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


@contextlib.contextmanager
def avoiding_hooks(otherwise: Callable[[], None]) -> Iterator[None]:
    """In this block DDP's hooks do not run. Where they have to, `otherwise` is called first."""
    token = _ON_HOOKS.set(otherwise)
    try:
        yield
    finally:
        _ON_HOOKS.reset(token)


@contextlib.contextmanager
def grads_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


def _needs_backward(loss: Tensor) -> bool:
    """Whether `autograd.grad` would go wrong.

    It does not run DDP's hooks, and it cannot see the weights inside a reentrant checkpoint.
    """
    on_hooks = _ON_HOOKS.get()
    if on_hooks is None and is_distributed():
        return True
    is_reentrant = any(type(node).__name__ == "CheckpointFunctionBackward" for node in _graph(loss))
    if is_reentrant and on_hooks is not None:
        on_hooks()
    return is_reentrant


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
    with grads_set_aside([*targets, *(node.variable for node in _graph(loss) if hasattr(node, "variable"))]):
        loss.backward()
        return [_own(target.grad) for target in targets]


def _own(grad: Tensor) -> Tensor:
    """With gradient_as_bucket_view, DDP gives views of memory that its next pass overwrites."""
    return grad.clone() if type(grad) is torch.Tensor and grad._base is not None else grad
