"""torch's implementation of `BridgeSupport`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.bridge import (
    FIRST_ORDER,
    BridgedLayerMixin,
    ModuleMirror,
    Pullback,
    attached_forward,
    first_order_only,
)
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._torch import internals
from unistep.backends._torch.autodiff import ACCUMULATION_HOOKS, grads_set_aside


def view(tensor: Tensor) -> Array:
    if not internals.has_memory(tensor):
        raise UnsupportedError("A bridge needs tensors with memory. It cannot run under torch.func or torch.export.")
    return np.from_dlpack(tensor.detach().cpu().resolve_conj().resolve_neg())


def borrow(array: Array, device: str) -> Tensor | None:
    # torch has no read-only tensors, and a negative stride ends the process.
    safe = device == "cpu" and array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_dlpack(array) if safe else None


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    if tensor.is_inference():
        return None
    alias = tensor.detach()  # It shares the version counter, and holds no graph.
    version = _version(alias)
    return lambda: _version(alias) == version


def _version(tensor: Tensor) -> int:
    return int(tensor._version)  # noqa: SLF001


def wants_gradient(tensor: Tensor) -> bool:
    if torch.jit.is_tracing():
        raise UnsupportedError("torch.jit.trace would take a bridged function's result for a constant.")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(FIRST_ORDER)
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def uncompiled(function: Callable[[], Any]) -> Any:
    # torch.compiler.disable imports Dynamo, which is slow, so an eager program avoids it.
    return torch.compiler.disable(function)() if torch.compiler.is_compiling() else function()


class _Bridged(torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(attached_forward)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> Any:
        if context.pullback is None:
            raise UnsupportedError("A backward pass has freed this bridged call. Give the first one retain_graph=True.")
        with torch.no_grad():
            found = context.pullback(list(grads))
        if torch.is_grad_enabled():
            found = first_order_only(attach, found, [*context.saved_tensors, *grads])
        if not _keeps_graph():
            context.pullback = None  # It holds the other framework's activations, and the loss may live on.
        return None, None, *found


def _keeps_graph() -> bool:
    """The `retain_graph` of the backward pass that is running."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # noqa: SLF001


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    return list(_Bridged.apply(lambda: tuple(outputs), pullback, *inputs))


def record(
    function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor], is_last: bool = True
) -> Pullback:
    """`is_last` says that these are the weights' final gradients, so that their accumulation hooks must run."""
    targets = [*(tensor.requires_grad_() for tensor in inputs), *weights]
    with torch.set_grad_enabled(bool(targets)):
        outputs = function()

    def pullback(grads: Gradients, of_weights: bool = True) -> Gradients:
        wanted = targets if of_weights else targets[: len(inputs)]
        pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None and y.requires_grad]
        if not pairs:
            return [None] * len(wanted)
        used, given = zip(*pairs, strict=True)
        if is_last and of_weights and ACCUMULATION_HOOKS.on_any(weights):
            with grads_set_aside(wanted):
                torch.autograd.backward(used, given, retain_graph=True, inputs=wanted)
                return [target.grad for target in wanted]
        return list(torch.autograd.grad(used, wanted, given, retain_graph=True, allow_unused=True))

    return pullback


class BridgedLayer(BridgedLayerMixin, torch.nn.Module):  # type: ignore[misc]
    """A torch module that wraps another framework's module."""

    def __init__(self, mirror: ModuleMirror) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.copies():
            if trainable:
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._mirror.call(self._copies(), self.training, args, kwargs)


as_layer = BridgedLayer
