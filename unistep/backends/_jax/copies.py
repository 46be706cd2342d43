"""Copies of NNX modules and of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities import copies
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import devices, structure
from unistep.backends._jax.internals import held, hold, is_variable, nnx


class Copier(copies.Copier):
    def device_named(self, device: object) -> str:
        known = [devices.name_of(each) for each in (*jax.local_devices(), *jax.local_devices(backend="cpu"))]
        given: Any = devices.name_of(device) if isinstance(device, jax.Device) else str(device).lower()
        name = {"cpu:0": "cpu", "gpu": "gpu:0", "cuda": "gpu:0"}.get(given) or str(given).replace("cuda", "gpu")
        if name not in known:
            raise InvalidValueError(f"JAX's devices are {', '.join(dict.fromkeys(known))}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        if not device:
            return super().running_on(device)
        context: AbstractContextManager[object] = jax.default_device(devices.named(device))
        return context

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        # In one call, since `deepcopy` takes each module alone and would untie what they share.
        copied: list[Module] = nnx.clone(list(modules), graph=True)
        for module in copied if device else ():
            for each in structure.variables(module):
                hold(each.thing, jax.device_put(held(each.thing), devices.named(device), may_alias=False))
        return copied

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return nnx.Param(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        return original.copy(tensor) if is_variable(original) else tensor
