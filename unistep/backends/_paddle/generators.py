"""Paddle's default random generators. Their state shows only through the pickle protocol; it is kept as JSON."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import numpy as np
import paddle

from unistep.backends._backend import RandomSource
from unistep.backends._tensors import Array


def sources() -> dict[str, RandomSource]:
    devices = {device.partition(":")[0]: device for device in (paddle.get_device(), "cpu")}
    return {f"paddle.{kind}": RandomSource(partial(_read, d), partial(_write, d)) for kind, d in devices.items()}


def _read(device: str) -> Array:
    states = [state.__getstate__() for state in paddle.get_rng_state(device)]
    return np.frombuffer(json.dumps(states, separators=(",", ":")).encode(), np.uint8)


def _write(device: str, text: Array) -> None:
    kind: Any = type(paddle.get_rng_state(device)[0])
    states = []
    for saved in json.loads(text.tobytes()):
        states.append(kind.__new__(kind))
        states[-1].__setstate__(tuple(saved))
    paddle.set_rng_state(states, device)
