"""Stochastic rounding of state to bfloat16, defined once for all engines, in arithmetic on 32-bit integers.

A bfloat16 is the upper half of a float32. Adding 16 random bits to the lower half carries into it with the probability
that makes the result right on average. The bits are a hash of two numbers: a *counter*, from the weight's position and
the element's index in torch's layout, and a *key*, from the seed, the entry and the weight's count of updates. For a
fixed counter the hash is a bijection, so over time an element's bits are as uniform as the keys are.

A resumed run must draw what the first would have drawn, so none of the constants here can change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from unistep._engines.slots import Task
from unistep._tracing.program import Program
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._interface.tensors import Block, block_shape

SPACING = (
    0x9E3779B9  # Between the counters of neighbours. It is 2³² over the golden ratio, whose multiples spread best.
)
# The shifts and multipliers of Wellons's lowbias32. With one round, the noise of some elements is correlated.
_ROUNDS, _LAST_SHIFT = ((16, 0x7FEB352D), (15, 0x846CA68B)), 16
_MAGNITUDE, _LARGEST, _INFINITY, _NAN = 0x7FFFFFFF, 0x7F7F0000, 0x7F800000, 0x7FC00000


class Integers(Protocol):
    """An engine's arithmetic on 32-bit integers, which wraps around. A last operand may be a signed Python number."""

    def apply(self, operation: str, a: Any, b: Any, /) -> Any:
        """One of "add", "multiply", "and", "xor", and "shift", which is to the right and brings in zeros."""

    def where_below(self, value: Any, limit: int, a: Any, b: Any, /) -> Any:
        """`a` where `value`, which is not negative, is below `limit`; elsewhere `b`."""


def signed(number: int) -> int:
    """The int32 with the same lowest 32 bits."""
    return (number + 2**31) % 2**32 - 2**31


def keys(integers: Integers, program: Program, count: Any) -> list[Any]:
    """One for every two of the program's rounded entries. `count` includes the present update."""
    found, spaced = [], integers.apply("multiply", count, signed(SPACING))
    for pair in range((len(program.rounded) + 1) // 2):
        salt = hashlib.sha256(f"{program.rounding_seed} {pair}".encode()).digest()
        salted = integers.apply("add", spaced, int.from_bytes(salt[:4], "little", signed=True))
        found.append(_hashed(integers, salted))
    return found


def _rounded_pair(integers: Integers, values: Sequence[Any], counters: Any, key: Any) -> list[Any]:
    """One hash serves two entries."""
    noise, found = _hashed(integers, integers.apply("add", counters, key)), []
    for bits, half in zip(values, (("shift", 16), ("and", 0xFFFF)), strict=False):
        raised = integers.apply("add", bits, integers.apply(half[0], noise, half[1]))
        size = integers.apply("and", bits, _MAGNITUDE)
        # Beyond the largest bfloat16 a carry would give infinity, and from a NaN it can give anything.
        found.append(
            integers.where_below(size, _INFINITY + 1, integers.where_below(size, _LARGEST, raised, bits), _NAN)
        )
    return found


def rounded(integers: Integers, values: Sequence[Any], counters: Any, keys: Sequence[Any]) -> list[Any]:
    """From the rounded entries' bits in float32, integers whose upper halves are their bits in bfloat16."""
    pairs = (_rounded_pair(integers, values[2 * pair : 2 * pair + 2], counters, key) for pair, key in enumerate(keys))
    return [each for pair in pairs for each in pair]


def _hashed(integers: Integers, value: Any) -> Any:
    def folded(value: Any, shift: int) -> Any:
        return integers.apply("xor", value, integers.apply("shift", value, shift))

    for shift, multiplier in _ROUNDS:
        value = integers.apply("multiply", folded(value, shift), signed(multiplier))
    return folded(value, _LAST_SHIFT)


class Counters(NamedTuple):
    """Those of a block of a weight: an element's is `first`, plus its index along each axis times that axis's step."""

    first: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, position: int, layout: Layout, block: Block = ()) -> Counters:
        strides = [math.prod(layout.transposed[axis + 1 :]) for axis in inverse(layout.axes)]
        start = sum(each.start * stride for each, stride in zip(block, strides, strict=False))
        steps = tuple(signed(stride * SPACING) for stride in strides)
        return cls(signed((position * SPACING + start) * SPACING), block_shape(layout.native, block), steps)

    @classmethod
    def of_task(cls, task: Task) -> Counters:
        return cls.of(task.slot.position, *(task.part_of or (task.layout, task.block)))

    def flattened(self, order: Sequence[int] | None = None) -> tuple[int, list[tuple[int, int]]]:
        """With the axes in `order`, element i has `first + i·step + Σ (i // span)·jump`. Gives step and those pairs."""
        axes = [axis for axis in order or range(len(self.shape)) if self.shape[axis] > 1]
        if not axes or 0 in self.shape:
            return signed(SPACING), []
        span, jumps = 1, []
        for inner, outer in zip(axes[::-1], axes[-2::-1] if len(axes) > 1 else (), strict=False):
            span *= self.shape[inner]
            if jump := signed(self.steps[outer] - self.shape[inner] * self.steps[inner]):
                jumps.append((span, jump))
        return self.steps[axes[-1]], jumps
