"""MindSpore's implementation of `BridgeSupport`.

The public `vjp` reruns the function for a second backward pass, so this uses the private autograd under it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore._c_expression import run_backward
from mindspore.common._grad_function import _Function
from mindspore.common.api import _pynative_executor as executor

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.bridge import (
    BridgedLayerMixin,
    ModuleMirror,
    Pullback,
    attached_forward,
    first_order_only,
)
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Array, Tensor


def view(tensor: Tensor) -> Array:
    return np.asarray(tensor.asnumpy())  # It waits for queued work, and on the CPU shares a contiguous tensor.


def borrow(array: Array, device: str) -> Tensor | None:
    return None  # A write to it could not be seen, and a queued operation could read it after the call.


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    return None  # `_version` misses `assign` and writes by index.


def wants_gradient(tensor: Tensor) -> bool:
    return bool(executor.requires_grad() and _requires_grad(tensor))


def _requires_grad(tensor: Tensor) -> bool:
    return bool(tensor._requires_grad)  # noqa: SLF001


def uncompiled(function: Callable[[], Any]) -> Any:
    return function()


@contextlib.contextmanager
def recording(on: bool) -> Iterator[None]:
    flag, enabled = executor.grad_flag(), executor.enable_grad()
    executor.set_grad_flag(on)
    executor.set_enable_grad(True)  # A function that takes gradients itself needs it.
    try:
        yield
    finally:
        executor.set_grad_flag(flag)
        executor.set_enable_grad(enabled)


class _Bridged(_Function):  # type: ignore[misc]
    forward = staticmethod(attached_forward)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        with recording(False):
            found = context.pullback(list(grads))
        if executor.requires_grad():
            found = first_order_only(attach, found, [*context.saved_tensors, *grads])
        return None, None, *found


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    linked = _Bridged.apply(lambda: tuple(outputs), pullback, *inputs)
    return list(linked) if isinstance(linked, tuple) else [linked]


def record(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Pullback:
    targets = (*inputs, *weights)
    if targets and mindspore.get_context("mode") == mindspore.GRAPH_MODE:
        raise UnsupportedError(
            "A bridge needs MindSpore's PYNATIVE_MODE to record a cell. To compile it, put @mindspore.jit on its "
            "construct."
        )
    for tensor in inputs:
        tensor._requires_grad = True  # noqa: SLF001
    with recording(bool(targets)):
        outputs = function()

    def pullback(grads: Gradients, of_weights: bool = True) -> Gradients:
        wanted = targets if of_weights else targets[: len(inputs)]
        pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and _requires_grad(y)]
        if not pairs:
            return [None] * len(wanted)
        used, given = zip(*pairs, strict=True)
        keep_graph, create_graph, allow_unused = True, False, True
        return list(run_backward(used, given, keep_graph, create_graph, wanted, allow_unused, accumulate_grad=False))

    return pullback


class BridgedLayer(BridgedLayerMixin, mindspore.nn.Cell):  # type: ignore[misc]
    """A MindSpore cell that wraps another framework's module."""

    def __init__(self, mirror: ModuleMirror) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.copies():
            if trainable:
                self.insert_param_to_cell(name, mindspore.Parameter(value, name))
            else:
                self.register_buffer(name, value)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler stops in this call and quotes its line, so the comment there is for the user.
        return self._mirror.call(self._copies(), self.training, args, kwargs)  # A bridge runs eagerly, not under jit.


as_layer = BridgedLayer
