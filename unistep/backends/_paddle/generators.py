"""Paddle's default random generators. Their state shows only through the pickle protocol; it is kept as JSON."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import paddle

from unistep.backends._interface.backend import RandomSource
from unistep.backends._interface.tensors import Array


def sources() -> dict[str, RandomSource]:
    found = {}
    kind, _, number = (device := paddle.get_device()).partition(":")
    if kind != "cpu":
        found[f"paddle.{kind}"] = _source(device, slice(None))
        # The current device comes again, and later, so that its state follows a run that gets other device numbers.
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
