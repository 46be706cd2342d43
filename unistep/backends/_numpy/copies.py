"""Copies of NumPy and CuPy models."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager

from unistep.backends._capabilities import copies
from unistep.backends._interface.backend import Module
from unistep.backends._numpy import devices


class Copier(copies.Copier):
    def device_named(self, device: object) -> str:
        return devices.named(device)

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if device in devices.HOST else devices.current(device)

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        """Only the weights move to `device`: nothing says what a model's other arrays are for."""
        backend = self.backend
        weights = [info.weight for module in modules for info in backend.weights(module)] if device else []
        moved = {
            id(weight): backend.tensors.through_host(weight, device, weight.dtype.name)
            for weight in weights
            if devices.name_of(weight) != device
        }
        return copy.deepcopy(list(modules), moved)
