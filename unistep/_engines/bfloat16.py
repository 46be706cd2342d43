"""Optimizer state in bfloat16: conversions on the host, and the stochastic rounding that all engines share.

The state is stored as its bits, in int16, which every framework has. A bfloat16 is the upper half of a float32. Adding
16 random bits to the lower half carries into the upper one with just the probability that makes the rounding unbiased.

The random bits are a hash of two numbers, so no generator has state. The *counter* comes from the weight's position
and the element's index in torch's layout. The *key* comes from the seed, the entry and the weight's count of updates.
For a fixed counter the hash is a bijection, so over time an element's bits are as uniform as the keys are.

A resumed run must draw the same bits as an uninterrupted one, so none of the constants here may change.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from unistep._tracing.program import Program
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._interface.tensor_info import Array, Block, block_shape

HELD_AS = "int16"
_LARGEST_VALUE = np.array(0x7F7F0000, np.uint32).view(np.float32)
# The step between neighbouring elements' counters: 2³² over the golden ratio, whose multiples spread most evenly.
SPACING = 0x9E3779B9
# The shifts and multipliers of Wellons's lowbias32. With one round, the noise of some elements is correlated.
_ROUNDS, _LAST_SHIFT = ((16, 0x7FEB352D), (15, 0x846CA68B)), 16
_MAGNITUDE, _LARGEST, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F7F0000, 0x7F800000, 0x7FC00000


def widened(held: Array) -> Array:
    """The float32 values of bfloat16 bits."""
    return np.asarray(held.astype(np.int32) << np.int32(16)).view(np.float32)


def nearest(values: Array) -> Array:
    """The bits of the nearest bfloat16, with ties to even. A finite value stays finite."""
    with np.errstate(all="ignore"):
        limited = np.where(np.isinf(values), values, np.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE))
        bits = np.array(limited, np.float32, ndmin=1).view(np.int32)
        bits += 0x7FFF + ((bits >> 16) & 1)
    return np.where(np.isnan(values), 0x7FC0, (bits >> 16).reshape(values.shape)).astype(HELD_AS)


def converted(stored: Array, dtype: str) -> Array:
    """Converts floats or bfloat16 bits to the way in which `dtype` is stored. It may return the same array."""
    if stored.dtype == HELD_AS:
        return stored if dtype == "bfloat16" else widened(stored).astype(dtype, copy=False)
    return nearest(stored) if dtype == "bfloat16" else stored.astype(dtype, copy=False)


class Integers(Protocol):
    """An engine's wrapping arithmetic on 32-bit integers. The last operand may be a signed Python number."""

    def apply(self, operation: str, a: Any, b: Any, /) -> Any:
        """`operation` is "add", "multiply", "and", "xor", or "shift", which is a logical right shift."""

    def where_below(self, value: Any, limit: int, a: Any, b: Any, /) -> Any:
        """`a` where `value`, which is not negative, is below `limit`; elsewhere `b`."""


def signed(number: int) -> int:
    """The int32 with the same lowest 32 bits."""
    return (number + 2**31) % 2**32 - 2**31


def keys(integers: Integers, program: Program, count: Any) -> list[Any]:
    """One key for every two of the program's bfloat16 entries. `count` includes the present update."""
    found, spaced = [], integers.apply("multiply", count, signed(SPACING))
    for pair in range((len(program.rounded) + 1) // 2):
        salt = hashlib.sha256(f"{program.rounding_seed} {pair}".encode()).digest()
        salted = integers.apply("add", spaced, int.from_bytes(salt[:4], "little", signed=True))
        found.append(_hashed(integers, salted))
    return found


def rounded(integers: Integers, values: Sequence[Any], counters: Any, keys: Sequence[Any]) -> list[Any]:
    """Rounds the entries' float32 bits stochastically. The upper half of each result is a bfloat16."""
    found = []
    for pair, key in enumerate(keys):
        noise = _hashed(integers, integers.apply("add", counters, key))  # Each half of it serves one entry.
        for bits, half in zip(values[2 * pair :], (("shift", 16), ("and", 0xFFFF)), strict=False):
            raised = integers.apply("add", bits, integers.apply(half[0], noise, half[1]))
            size = integers.apply("and", bits, _MAGNITUDE)
            # Beyond the largest bfloat16 a carry would give infinity, and from a NaN it can give anything.
            limited = integers.where_below(size, _LARGEST, raised, bits)
            found.append(integers.where_below(size, _INFINITY + 1, limited, _NAN))
    return found


def _hashed(integers: Integers, value: Any) -> Any:
    def folded(value: Any, shift: int) -> Any:
        return integers.apply("xor", value, integers.apply("shift", value, shift))

    for shift, multiplier in _ROUNDS:
        value = integers.apply("multiply", folded(value, shift), signed(multiplier))
    return folded(value, _LAST_SHIFT)


class Counters(NamedTuple):
    """The counters of a block of a weight. An element's is `first`, plus its index times the step on each axis."""

    first: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, position: int, layout: Layout, block: Block = ()) -> Counters:
        strides = [math.prod(layout.transposed[axis + 1 :]) for axis in inverse(layout.axes)]
        start = sum(each.start * stride for each, stride in zip(block, strides, strict=False))
        steps = tuple(signed(stride * SPACING) for stride in strides)
        return cls(signed((position * SPACING + start) * SPACING), block_shape(layout.native, block), steps)

    def flattened(self, order: Sequence[int] | None = None) -> tuple[int, list[tuple[int, int]]]:
        """The counters by position in memory, where the axes lie in `order`.

        Returns `step` and the pairs `(span, jump)` with which element i has `first + i·step + Σ (i // span)·jump`.
        """
        axes = [axis for axis in order or range(len(self.shape)) if self.shape[axis] > 1]
        if not axes or 0 in self.shape:
            return signed(SPACING), []
        span, jumps = 1, []
        for inner, outer in itertools.pairwise(reversed(axes)):
            span *= self.shape[inner]
            if jump := signed(self.steps[outer] - self.shape[inner] * self.steps[inner]):
                jumps.append((span, jump))
        return self.steps[axes[-1]], jumps
