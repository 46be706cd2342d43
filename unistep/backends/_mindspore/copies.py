"""Copies of MindSpore's cells and tensors."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import mindspore

from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities import copies
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor

_SERIAL = itertools.count(time.time_ns())


class Copier(copies.Copier):
    def device_named(self, device: object) -> str:
        target = mindspore.get_context("device_target")
        if str(device).lower() != target.lower():
            raise InvalidValueError(f"MindSpore has one device a process, here {target!r}. Use comm for more.")
        return "cpu" if target == "CPU" else "accelerator"

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        copied = super().of_modules(modules)
        for _, cell in (each for module in copied for each in module.cells_and_names()):
            # Compiled graphs are filed under a cell's address and this time. A copy at the address of one that has
            # been dropped would run that one's graph, with that one's weights.
            vars(cell).update(_create_time=next(_SERIAL), _compile_cache=None)
        return copied

    def set_apart(self, weights: Sequence[Tensor]) -> None:
        # A compiled graph tells parameters apart by name.
        for weight in weights:
            weight.name = f"{weight.name}.copy_{next(_SERIAL)}"

    def share_hooks(self, original: Tensor, weight: Tensor) -> None:
        for hook in original.hooks():
            weight.register_hook(hook)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return mindspore.Parameter(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(original, mindspore.Parameter):
            return tensor
        return mindspore.Parameter(tensor, name=original.name, requires_grad=original.requires_grad)
