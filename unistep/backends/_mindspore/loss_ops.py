"""Reports MindSpore's operations to the loss analysis, by patching its tensor methods and private primitives."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
from mindspore import ops
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import gen_ops_prim

from unistep.backends._capabilities.loss_ops import MEAN, SUM, LossAnalyzer
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import op_roles as roles
from unistep.backends._shared.patching import CallInterceptor

_BY_CLASS = ("NLLLoss", "NLLLoss2d")  # They give the total weight too.
_BY_ROW = ("CosineEmbeddingLoss", "MultiMarginLoss", "MultilabelMarginLoss", "TripletMarginLoss")
_ALWAYS_A_MEAN = "SparseSoftmaxCrossEntropyWithLogits"
_LOSSES = (
    *(*_BY_CLASS, *_BY_ROW, _ALWAYS_A_MEAN, "BCEWithLogitsLoss", "BinaryCrossEntropy", "KLDiv", "KLDivLoss"),
    *("L1LossExt", "MSELossExt", "SmoothL1Loss", "SoftMarginLoss"),
)
_PRIMITIVES = {
    kind
    for module in (ops, gen_ops_prim)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, ops.Primitive) and (name in _LOSSES or roles.is_listed(name))
}
_OPERATIONS = CallInterceptor(
    [
        (mindspore.Tensor, "__setitem__"),
        *((kind, "__call__") for kind in _PRIMITIVES),
        *(
            (mindspore.Tensor, name)
            for name in dir(mindspore.Tensor)
            if roles.is_listed(name)
            and name.startswith("_") == name.startswith("__")
            and inspect.isroutine(getattr(mindspore.Tensor, name))
        ),
        *(
            (functional_overload, name)
            for name in vars(functional_overload)
            if name.endswith("_instance") and roles.is_listed(name.removesuffix("_instance"))
        ),
    ]
)


class MindSporeLossAnalyzer(LossAnalyzer):
    _last_casts: tuple[Tensor, ...] = (None, None)  # The results of the two latest `Cast` primitives.

    def intercepting(self) -> AbstractContextManager[object]:
        return _OPERATIONS.reporting_to(self._on_operation)

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, mindspore.Parameter)

    def has_gradient(self, tensor: Tensor) -> bool:
        """Its cross-entropy counts items with `ones_like(losses)`, which is in the graph and has no gradient."""
        pending, seen = [tensor._grad_node], set()  # noqa: SLF001
        while pending:
            if (node := pending.pop()) is not None and node.is_leaf():
                return True
            if node is not None and not node.name().startswith("OnesLike") and str(node) not in seen:
                seen.add(str(node))
                pending.extend(child for child, _ in node.next_functions)
        return False

    def snapshot(self, scalar: Tensor) -> Tensor:
        return ops.stop_gradient(scalar).copy()

    @classmethod
    @contextlib.contextmanager
    def uncompiled(cls) -> Iterator[None]:
        before, os.environ["MS_JIT"] = os.environ.get("MS_JIT"), "0"
        try:
            yield
        finally:
            os.environ.pop("MS_JIT") if before is None else os.environ.update(MS_JIT=before)

    def _on_operation(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if name != "__call__":
            self.record_call(name.removesuffix("_instance"), args, kwargs, result)
        elif (kind := type(args[0]).__name__) in _LOSSES:
            self._record_native_loss(kind, args, kwargs, result)
        elif kind == "Mul" and self._is_default_weighting(*args[1:]):
            self.record_call("identity", args[2:], kwargs, result)
        else:
            if kind == "Cast":
                self._last_casts = (self._last_casts[1], result)
            self.record_call(kind, args[1:], kwargs, result)

    def _is_default_weighting(self, weights: Tensor = None, losses: Tensor = None) -> bool:
        """`LossBase.get_loss` casts the losses, casts their weight, by default 1, and multiplies the two.

        For a batch of one row, that factor would make a sum look like a mean that is written with `1 / len(data)`.
        """
        follows_casts = losses is self._last_casts[0] and weights is self._last_casts[1]
        return follows_casts and self.is_tensor(weights) and not weights.ndim and float(weights) == 1

    def _record_native_loss(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        primitive, first, *others = args
        loss = result[0] if isinstance(result, tuple) else result
        if not self.is_tensor(loss) or loss.ndim:
            return
        named = (each for each in (*others, *kwargs.values()) if isinstance(each, str))
        reduction = next(named, getattr(primitive, "reduction", MEAN))
        is_sum = reduction in (SUM, gen_ops_prim.str_to_enum(name, "reduction", SUM))
        is_by_row = name in (*_BY_ROW, _ALWAYS_A_MEAN) or reduction == "batchmean"
        shape = others[0].shape if name in _BY_CLASS else first.shape[:1] if is_by_row else first.shape
        count = self.snapshot(result[1]) if name in _BY_CLASS and not is_sum else None
        self.record_loss(loss, SUM if is_sum else MEAN, shape, count)
