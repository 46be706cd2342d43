"""MindSpore's models outside of a training step: their copies and random state."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import mindspore
from mindspore import nn

from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities.copies import Copier
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor

_SERIAL = itertools.count(time.time_ns())
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class MindSporeCopier(Copier):
    def parse_device(self, device: object) -> str:
        target = mindspore.get_context("device_target")
        if str(device).lower() != target.lower():
            raise InvalidValueError(f"MindSpore has one device a process, here {target!r}. Use comm for more.")
        return "cpu" if target == "CPU" else "accelerator"

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        copied = super().copy_modules(modules)
        for _, cell in (each for module in copied for each in module.cells_and_names()):
            # Compiled graphs are cached by a cell's address and creation time. A copy that reuses the address of a
            # freed one would otherwise run that cell's graph, with that cell's weights.
            vars(cell).update(_create_time=next(_SERIAL), _compile_cache=None)
        return copied

    def make_distinct(self, weights: Sequence[Tensor]) -> None:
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


def set_rng_state(state: Array) -> None:
    if state.shape != mindspore.get_rng_state().shape or state.dtype != "uint8":
        raise ValueError("it has another size or type")
    mindspore.set_rng_state(mindspore.Tensor(state))


def has_hidden_generator(layer: Module) -> bool:
    """Whether it is a dropout whose generator cannot be read."""
    return isinstance(layer, _DROPOUTS) and keep_probability(layer) < 1


def keep_probability(dropout: Module) -> float:
    """Each kind keeps it under another name."""
    if isinstance(dropout, nn.Dropout1d):
        return float(1 - dropout.prob)
    return float((dropout.dropout if isinstance(dropout, nn.Dropout) else dropout).keep_prob)
