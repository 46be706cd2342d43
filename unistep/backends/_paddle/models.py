"""Paddle's models outside of a training step: their copies and random state."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import Copier
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor

_Parameter = paddle.base.framework.EagerParamBase


class PaddleCopier(Copier):
    def parse_device(self, device: object) -> str:
        return self.device_of(paddle.to_tensor(0.0, place=device))

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        # deepcopy refuses a tensor that is not a leaf, such as the weight that weight_norm computes.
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


def random_sources() -> dict[str, RandomSource]:
    """The default generators. Only the pickle protocol exposes their state, which is stored as JSON."""
    found = {}
    kind, _, number = (device := paddle.get_device()).partition(":")
    if kind != "cpu":
        found[f"paddle.{kind}"] = _source(device, slice(None))
        # The current device is listed again, later, so that a run resumed on another device number gets its state.
        found[f"paddle.{kind}.current"] = _source(device, slice(int(number), int(number) + 1))
    return found | {"paddle.cpu": _source("cpu", slice(None))}


def _source(device: str, numbers: slice) -> RandomSource:
    """Paddle reads and writes the generators of all visible devices of a kind at once."""

    def read() -> Array:
        states = [state.__getstate__() for state in paddle.get_rng_state(device)[numbers]]
        return np.frombuffer(json.dumps(states, separators=(",", ":")).encode(), np.uint8)

    def write(text: Array) -> None:
        states: list[Any] = paddle.get_rng_state(device)
        kind: Any = type(states[0])
        # The saved run may have seen more devices, or fewer. A state's first field is its device's number.
        for number, (_, *saved) in zip(range(len(states))[numbers], json.loads(text.tobytes()), strict=False):
            own = states[number].__getstate__()[0]
            states[number] = kind.__new__(kind)
            states[number].__setstate__((own, *saved))
        paddle.set_rng_state(states, device)

    return RandomSource(read, write)
