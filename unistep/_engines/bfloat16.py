"""State in bfloat16, on the host. It is held as its bits, in int16, which every framework has."""

from __future__ import annotations

import numpy as np

from unistep.backends._interface.tensors import Array

HELD_AS = "int16"
_LARGEST = np.array(0x7F7F0000, np.uint32).view(np.float32)


def widened(held: Array) -> Array:
    """The same numbers in float32."""
    return np.asarray(held.astype(np.int32) << np.int32(16)).view(np.float32)


def nearest(values: Array) -> Array:
    """Rounded once, with ties to even, as state is when it starts or changes its type. A finite value stays finite."""
    with np.errstate(all="ignore"):
        limited = np.where(np.isinf(values), values, np.clip(values, -_LARGEST, _LARGEST))
        bits = np.array(limited, np.float32, ndmin=1).view(np.int32)
        bits += 0x7FFF + ((bits >> 16) & 1)
    return np.where(np.isnan(values), 0x7FC0, (bits >> 16).reshape(values.shape)).astype(HELD_AS)


def converted(stored: Array, dtype: str) -> Array:
    """An entry as it is held in that type, from floats or held bits. It may be the same array."""
    if stored.dtype == HELD_AS:
        return stored if dtype == "bfloat16" else widened(stored).astype(dtype, copy=False)
    return nearest(stored) if dtype == "bfloat16" else stored.astype(dtype, copy=False)
