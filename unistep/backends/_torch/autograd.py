"""One backward pass that leaves every `.grad` as it was."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.backends._torch import internals
from unistep.backends._torch.hooks import ACCUMULATION_HOOKS

_WORTH_A_HOOK = 1 << 17  # In elements.
# glibc gives the free end of its heap back to the system, and the next pass would fault every page of it in again.
# So the last gradient of a pass is kept until the next has ended. A larger one than this is not in the heap.
_TOP_OF_HEAP: list[Tensor] = []
_IN_HEAP = 1 << 25
_CAN_DISTRIBUTE = torch.distributed.is_available()
_REENTRANT = "CheckpointFunctionBackward"  # torch's, and those of the libraries that have copied it.
_NAME = operator.attrgetter("__name__")
_ON_HOOKS: ContextVar[Callable[[], None] | None] = ContextVar("on_hooks", default=None)


def gradients(loss: Tensor, targets: Sequence[Tensor], places: Mapping[int, Tensor] | None = None) -> Gradients:
    """With `places`, as in `Problem`, the caller sums the gradients across ranks itself."""
    live = [target for target in targets if target.requires_grad]
    if not (live and loss.requires_grad):
        return [None] * len(targets)
    if _needs_backward(loss, bool(places)):
        found = _through_backward(loss, live)
    elif ACCUMULATION_HOOKS.on_any(live):
        found = _through_accumulation(loss, live)
    elif places and (moves := [(w, places[id(w)]) for w in live if w.numel() >= _WORTH_A_HOOK and id(w) in places]):
        with _moving_gradients(loss, moves):
            found = internals.gradients(loss, live)
    else:
        found = internals.gradients(loss, live)
    if len(live) == len(targets):
        return found
    by_target = dict(zip(map(id, live), found, strict=True))
    return [by_target.get(id(target)) for target in targets]


def is_distributed() -> bool:
    return bool(_CAN_DISTRIBUTE and torch.distributed.is_initialized())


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


@contextlib.contextmanager
def _moving_gradients(loss: Tensor, moves: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each weight's gradient goes to its place as it is made, and its memory, still in the cache, serves the next."""
    own_pass: list[int] = []
    last: list[Tensor] = []

    def move(place: Tensor, grad: Tensor) -> Tensor | None:
        # A layer's backward method can differentiate too, as an adjoint solver does, and keep what it gets.
        if own_pass[:1] != [internals.backward_pass_number()]:
            return None
        if type(grad) is not torch.Tensor or grad.layout != torch.strided:
            return None
        if grad.is_cpu and grad.nbytes < _IN_HEAP:
            last[:] = [grad]
        fits = (grad.shape, grad.dtype, grad.device) == (place.shape, place.dtype, place.device)
        return place.copy_(grad) if fits else None

    with contextlib.ExitStack() as hooks:
        with ACCUMULATION_HOOKS.ignoring():
            for weight, place in moves:
                hooks.enter_context(weight.register_hook(functools.partial(move, place)))
            hooks.enter_context(loss.register_hook(lambda _: own_pass.append(internals.backward_pass_number())))
        yield
    _TOP_OF_HEAP[:] = last


def _needs_backward(loss: Tensor, caller_sums: bool) -> bool:
    """Whether `autograd.grad` would go wrong.

    It does not run DDP's hooks, and it cannot see the weights inside a reentrant checkpoint.
    """
    on_hooks = _ON_HOOKS.get()
    if on_hooks is None and not caller_sums and is_distributed():
        return True
    # Walking a graph takes a tenth as long as a small model's backward pass.
    is_reentrant = internals.may_have_nodes(_REENTRANT) and _REENTRANT in map(_NAME, set(map(type, _graph(loss))))
    if is_reentrant and on_hooks is not None:
        on_hooks()
    return is_reentrant


def _graph(loss: Tensor) -> list[Any]:
    nodes, seen = [] if loss.grad_fn is None else [loss.grad_fn], {None}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _through_backward(loss: Tensor, targets: Sequence[Tensor]) -> Gradients:
    with grads_set_aside([*targets, *(node.variable for node in _graph(loss) if hasattr(node, "variable"))]):
        loss.backward()
        return [_own(target.grad) for target in targets]


def _through_accumulation(loss: Tensor, targets: Sequence[Tensor]) -> Gradients:
    """The gradients pass through `.grad`, where the hooks expect them."""
    if (on_hooks := _ON_HOOKS.get()) is not None:
        on_hooks()
    for target in targets:
        target.retain_grad()  # It does nothing to a leaf.
    with grads_set_aside(targets):
        loss.backward(inputs=list(targets))
        return [_own(target.grad) for target in targets]


def _own(grad: Tensor) -> Tensor:
    """With gradient_as_bucket_view, DDP gives views of memory that its next pass overwrites."""
    return grad.clone() if type(grad) is torch.Tensor and grad._base is not None else grad
