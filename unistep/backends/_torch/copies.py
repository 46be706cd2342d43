"""Copies of torch's modules and tensors."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch

from unistep.backends._capabilities import copies
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._torch import hooks


class Copier(copies.Copier):
    def device_named(self, device: object) -> str:
        return self.device_of(torch.empty(0, device=device))

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        memo: dict[int, Tensor] = {}
        for layer in (layer for module in modules for layer in module.modules()):
            # Such as the weight that spectral_norm computes. deepcopy refuses a tensor with a graph behind it.
            for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
                if isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
            # Module.to() would untie shared weights on the way to some devices.
            for weight in layer.parameters(recurse=False) if device else ():
                memo[id(weight)] = self.like(weight, weight.detach().to(device, copy=True))
        copied = copy.deepcopy(list(modules), memo)
        for layer in (layer for module in copied for layer in module.modules()) if device else ():
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(layer, name, buffer.to(device))
        return copied

    def share_hooks(self, original: Tensor, weight: Tensor) -> None:
        hooks.share(original, weight)

    def from_host(self, array: Array, dtype: str, device: str) -> Tensor:
        return torch.from_numpy(array.astype(dtype)).to(device)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.requires_grad_()

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(original, torch.nn.Parameter)
        return torch.nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
