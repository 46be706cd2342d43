"""Reads and rounds bfloat16 state with a framework's operations, for the ops engine."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._engines import bfloat16, rounding
from unistep._engines.rounding import Counters
from unistep._tracing.program import Program
from unistep.backends import _registry
from unistep.backends._interface.tensor_parts import Segments
from unistep.backends._interface.tensors import Tensor, Tensors

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "and": operator.and_,
    "xor": operator.xor,
}


class Rounder:
    """For one update of the weights that share a program and a count.

    Where a backend has no operations on bits, NumPy does their part on the host, with the same result.
    """

    def __init__(self, tensors: Tensors, device: str, program: Program, count: Tensor) -> None:
        self._owner, self._device, self._program, self._count = tensors, device, program, count
        bitwise = tensors.bitwise(device)
        self._by_host = bitwise is None
        self._tensors: Tensors = _registry.load("numpy").tensors if self._by_host else tensors
        bitwise = bitwise or self._tensors.bitwise("cpu")
        assert bitwise is not None
        self._bitwise, self._constant = bitwise, functools.cache(bitwise.constant)

    def widened(self, held: Tensor) -> Tensor:
        """An entry in float32."""
        bits = self.apply("multiply", self._integers(held), 1 << 16)
        return self._given(self._bitwise.view(bits, "float32"))

    def rounded(self, values: Sequence[Tensor], counters: Tensor) -> list[Tensor]:
        """The program's rounded entries as they are held, from float32."""
        bits = [self._bitwise.view(self._taken(value), "int32") for value in values]
        with np.errstate(over="ignore"):  # NumPy's scalars warn when they wrap around.
            words = rounding.rounded(self, bits, counters, self._keys)
        uppers = (self._bitwise.shift(word, self._constant(16)) for word in words)
        return [self._given(self._tensors.cast(upper, bfloat16.HELD_AS)) for upper in uppers]

    def counters(self, counters: Counters, rows: Tensor | None = None, first: Tensor | None = None) -> Tensor:
        """Of a block, or of some of its rows. They are made anew each time, for they are twice the size of an entry."""
        found = self._constant(counters.first) if first is None else first
        for axis, (size, step) in enumerate(zip(counters.shape, counters.steps, strict=True)):
            indices = self._bitwise.arange(size) if axis or rows is None else self._integers(rows)
            along = self._tensors.library.reshape(
                indices, tuple(indices.shape) + (1,) * (len(counters.shape) - axis - 1)
            )
            found = self.apply("add", self.apply("multiply", along, step), found)
        return found

    def counters_of_pack(self, segments: Segments, offsets: Tensor, size: int) -> Tensor:
        """`offsets` has, for each weight, what to add to the counters of one flat weight that starts at 0."""
        flat = self.counters(Counters(0, (size,), (rounding.signed(rounding.SPACING),)))
        return self.apply("add", flat, segments.expand(offsets))

    def apply(self, operation: str, a: Tensor, b: Any, /) -> Tensor:
        if operation == "shift":
            return self.apply("and", self._bitwise.shift(a, self._constant(b)), (1 << 32 - b) - 1)
        return _OPERATORS[operation](a, self._operand(b))

    def where_below(self, value: Tensor, limit: int, a: Tensor, b: Any, /) -> Tensor:
        return self._tensors.library.where(value < self._constant(limit), a, self._operand(b))

    @functools.cached_property
    def _keys(self) -> list[Tensor]:
        return rounding.keys(self, self._program, self._integers(self._count))

    def _operand(self, value: Any) -> Tensor:
        return self._constant(value) if type(value) is int else value

    def _integers(self, tensor: Tensor) -> Tensor:
        return self._tensors.cast(self._taken(self._owner.detach(tensor)), "int32")

    def _taken(self, tensor: Tensor) -> Tensor:
        return self._owner.to_numpy(tensor) if self._by_host else tensor

    def _given(self, tensor: Tensor) -> Tensor:
        return self._owner.from_numpy(tensor, self._device) if self._by_host else tensor
