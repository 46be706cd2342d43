"""Reports torch's operations to the loss analysis, through a `TorchFunctionMode`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional
from torch.nn.parameter import is_lazy

from unistep.backends._capabilities.loss_ops import MEAN, OPAQUE, SUM, LossAnalyzer
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import op_roles as roles

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.kl_div,
)
# A mode sees each of these as one call, and not the operations inside it.
_LOSSES = frozenset(
    function
    for function in vars(functional).values()
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters
)
_MATTER_FOR_ITEMS = frozenset(
    {MEAN, SUM, roles.SUBTRACT, roles.MULTIPLY, roles.DIVIDE, roles.INDEX, roles.SELECT, roles.CONSTANT}
)
_signature = functools.cache(inspect.signature)


class TorchLossAnalyzer(LossAnalyzer):
    def intercepting(self) -> AbstractContextManager[object]:
        return _InterceptingMode(self)

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor) and not (is_lazy(thing) or thing.is_nested)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def has_gradient(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def snapshot(self, scalar: Tensor) -> Tensor:
        return scalar.detach().clone()

    @classmethod
    def uncompiled(cls) -> AbstractContextManager[object]:
        has_compiled = "torch._dynamo" in sys.modules
        return torch.compiler.set_stance("force_eager") if has_compiled else contextlib.nullcontext()

    def has_custom_gradient(self, tensor: Tensor) -> bool:
        # A fused cross-entropy divides inside its kernel, and then sums.
        node = tensor.grad_fn
        return isinstance(node, torch.autograd.function.BackwardCFunction) and "Checkpoint" not in node.name()

    def on_operation(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        name = getattr(function, "__name__", "")
        if not self.is_tensor(result):
            if name == "__setitem__" and self.is_tensor(args[0]):
                self.record_assignment(args[0], args[2])
        elif name == "nanmean" and not result.ndim:
            self.record_loss(result, MEAN, args[0].shape, (~args[0].isnan()).sum())
        elif function in _LOSSES and not result.ndim and self.is_weight_penalty(args[:2]):
            self.record(roles.SAME, args[:1], result)
        elif function in _LOSSES and not result.ndim:
            self._record_native_loss(function, args, kwargs, result)
        elif name == "__get__":  # A property, such as `T` or `data`.
            self.record(roles.SAME, args, result)
        elif name in ("max", "min", "where") and any(map(self.is_tensor, args[1:2])):
            is_method = function is torch.Tensor.where  # Which takes the condition second.
            args = (args[1], args[0], *args[2:]) if is_method else args
            self.record_call(roles.ELEMENTWISE.get(name, name), args, kwargs, result)
        elif not (result.ndim and args and self._stays_per_item(name, args[0])):
            self.record_call(name, args, kwargs, result)

    def _stays_per_item(self, name: str, first: Any) -> bool:
        """Most operations map per-item values to per-item values, which is what an unrecorded tensor counts as."""
        return roles.of(name)[0] not in _MATTER_FOR_ITEMS and self.is_tensor(first) and self.is_per_item(first)

    def _record_native_loss(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
    ) -> None:
        given = dict(zip(_signature(function).parameters, args, strict=False)) | dict(kwargs)
        reduction, first = given.get("reduction", MEAN), next(iter(given.values()))
        if given.get("size_average") is not None:
            reduction = MEAN if given["size_average"] else SUM
        kind, weight, target = SUM if reduction == SUM else MEAN, given.get("weight"), given.get("target")
        if reduction == "none":
            self.record_loss(result, OPAQUE, ())
        elif "ignore_index" in given and target is not None and not target.is_floating_point():
            ignored = -100 if given["ignore_index"] is None else given["ignore_index"]
            counts = target != ignored
            items = counts.sum()
            total = items if weight is None else (weight[target.long() * counts] * counts).sum(dtype=torch.float32)
            self.record_loss(result, kind, target.shape, total if kind == MEAN else None, items)
        elif function in _BY_CLASS:
            self.record_loss(result, kind, first.shape[:1] + first.shape[2:] if first.ndim > 1 else ())
        elif function in (functional.mse_loss, functional.l1_loss) and weight is not None and kind == MEAN:
            self.record_loss(result, kind, first.shape, weight.detach().sum())
        elif function in _BY_ELEMENT and target is not None:
            shape = first.shape if first.shape == target.shape else torch.broadcast_shapes(first.shape, target.shape)
            self.record_loss(result, kind, shape[:1] if reduction == "batchmean" else shape)
        else:
            plain = {name: value for name, value in given.items() if name not in ("size_average", "reduce")}
            with torch.no_grad():
                self.record_loss(result, kind, function(**plain | {"reduction": "none"}).shape)


class _InterceptingMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, analyzer: TorchLossAnalyzer) -> None:
        super().__init__()
        self._analyzer = analyzer

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        # A compiled graph calls overloads such as `aten.sum.default`, which no longer show which loss they belong to.
        if not (torch.compiler.is_compiling() or type(function).__module__ == "torch._ops"):
            self._analyzer.on_operation(function, args, kwargs, result)
        return result
