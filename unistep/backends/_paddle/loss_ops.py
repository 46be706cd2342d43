"""Reports Paddle's operations to the loss analysis, by patching the private `_C_ops` that all its functions call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import _C_ops

from unistep.backends._capabilities.loss_ops import MEAN, SUM, LossAnalyzer
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import op_roles as roles
from unistep.backends._shared.patching import CallInterceptor

_OPERATIONS = CallInterceptor(
    [
        *((_C_ops, name) for name in dir(_C_ops) if roles.is_listed(name) or name == "nll_loss"),
        (paddle.Tensor, "__setitem__"),
        *((paddle.Tensor, name) for name in vars(paddle.Tensor) if name.startswith("__") and roles.is_listed(name)),
    ]
)


class PaddleLossAnalyzer(LossAnalyzer):
    def intercepting(self) -> AbstractContextManager[object]:
        return _OPERATIONS.reporting_to(self._on_operation)

    def is_tensor(self, thing: object) -> bool:
        return type(thing) is paddle.Tensor or self.is_weight(thing)

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, paddle.base.framework.EagerParamBase)

    def has_gradient(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def snapshot(self, scalar: Tensor) -> Tensor:
        return scalar.detach().clone()

    @classmethod
    @contextlib.contextmanager
    def uncompiled(cls) -> Iterator[None]:
        was_on = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(was_on)

    def _on_operation(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if name != "nll_loss":
            self.record_call(name, args, kwargs, result)
        elif self.is_tensor(result[0]) and (reduction := args[-1]) in (MEAN, SUM):
            self.record_loss(result[0], reduction, args[1].shape, result[1].detach() if reduction == MEAN else None)
