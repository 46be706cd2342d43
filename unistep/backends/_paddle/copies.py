"""Copies of Paddle's layers and tensors."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import paddle

from unistep.backends._capabilities import copies
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor

_Parameter = paddle.base.framework.EagerParamBase


class Copier(copies.Copier):
    def device_named(self, device: object) -> str:
        return self.device_of(paddle.to_tensor(0.0, place=device))

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        # Such as the weight that weight_norm computes. deepcopy refuses a tensor with a graph behind it.
        memo = {
            id(value): value.detach().clone()
            for module in modules
            for layer in module.sublayers(include_self=True)
            for value in (*vars(layer).values(), *layer.buffers(include_sublayers=False))
            if isinstance(value, paddle.Tensor) and not value.is_leaf
        }
        copied = copy.deepcopy(list(modules), memo)
        for module in copied if device else ():
            module.to(device=device)
        return copied

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        tensor.stop_gradient = False
        return tensor

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(original, _Parameter):
            return tensor
        parameter = _Parameter.from_tensor(tensor)
        parameter.stop_gradient = original.stop_gradient
        return parameter
