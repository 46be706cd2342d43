"""Paddle's implementation of `BridgeSupport`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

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
from unistep.backends._paddle import autodiff


def view(tensor: Tensor) -> Array:
    return np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() else np.asarray(tensor.numpy())


def borrow(array: Array, device: str) -> Tensor | None:
    # Paddle has no read-only tensors, and no kernels for the wider unsigned types.
    known = array.dtype.kind != "u" or array.itemsize == 1
    safe = device == "cpu" and array.flags.writeable and min(array.strides, default=1) > 0
    return paddle.from_dlpack(array) if known and safe else None


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    alias = tensor.detach()  # It shares the version counter, and holds no graph.
    version = alias.inplace_version
    return lambda: bool(alias.inplace_version == version)


def wants_gradient(tensor: Tensor) -> bool:
    return bool(paddle.is_grad_enabled() and not tensor.stop_gradient)


def uncompiled(function: Callable[[], Any]) -> Any:
    return function()


class _Bridged(paddle.autograd.PyLayer):  # type: ignore[misc]
    forward = staticmethod(attached_forward)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        inputs = context.saved_tensor()
        with paddle.no_grad():
            # Paddle crashes if an operation before this one is given None.
            found = [
                paddle.zeros_like(tensor) if grad is None and not tensor.is_leaf else grad
                for tensor, grad in zip(inputs, context.pullback(list(grads)), strict=True)
            ]
        if paddle.is_grad_enabled():
            sources = [*inputs, *(grad for grad in grads if grad is not None and not grad.stop_gradient)]
            found = first_order_only(attach, found, sources)
        return tuple(found)


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    """A PyLayer must give None for each input that `paddle.grad` has not asked about, but is not told which.

    So each input gets a PyLayer of its own. One joint PyLayer computes all the gradients, and these pass them on.
    """
    if len(inputs) == 1:
        return _attach(inputs, outputs, pullback)
    found: dict[int, Tensor | None] = {}

    def joint(grads: Gradients) -> Gradients:
        found.update(enumerate(pullback(grads)))
        return [paddle.zeros([])]

    def token(place: int, tensor: Tensor) -> Tensor:
        return _attach([tensor], [paddle.zeros([])], lambda _: [found.pop(place)])[0]

    return _attach([paddle.add_n(list(itertools.starmap(token, enumerate(inputs))))], outputs, joint)


def _attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    pending = [pullback]

    def once(grads: Gradients) -> Gradients:
        found = pending[0](grads)
        pending.clear()
        return found

    def check(grad: Tensor) -> None:
        # Paddle frees a PyLayer in its first backward pass, even with retain_graph, and crashes in a second.
        if not pending:
            raise UnsupportedError(
                "Paddle cannot go back through a bridged call twice, or through that of a LayerParallel. Add up the "
                "losses, or make the call again."
            )

    returned = _Bridged.apply(lambda: tuple(outputs), once, *inputs)
    linked = [returned] if isinstance(returned, paddle.Tensor) else list(returned)
    for tensor in linked:
        tensor.register_hook(check)
    return linked


def record(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Pullback:
    for tensor in inputs:
        tensor.stop_gradient = False
    targets = [*inputs, *weights]
    with paddle.set_grad_enabled(bool(targets)):
        # paddle.grad goes wrong on an output that is listed twice, is an input, or leads to another output.
        outputs = [y.clone() if targets else y for y in function()]

    def pullback(grads: Gradients) -> Gradients:
        pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and not y.stop_gradient]
        if not pairs:
            return [None] * len(targets)
        used, given = map(list, zip(*pairs, strict=True))
        if weights:
            return autodiff.through_backward(lambda: paddle.autograd.backward(used, given, True), targets)
        return list(paddle.grad(used, targets, given, retain_graph=True, allow_unused=True))

    return pullback


class BridgedLayer(BridgedLayerMixin, paddle.nn.Layer):  # type: ignore[misc]
    """A Paddle layer that wraps another framework's module."""

    def __init__(self, mirror: ModuleMirror) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.copies():
            if trainable:
                self.add_parameter(name, paddle.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._mirror.call(self._copies(), self.training, args, kwargs)


as_layer = BridgedLayer
