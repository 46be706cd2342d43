"""How a framework's weight maps onto the same layer's weight in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from unistep._utils.errors import InvalidValueError


class Layout(NamedTuple):
    """How a weight maps onto the same layer's weight in torch. Make one with `Layout.of`.

    Attributes:
        native: The weight's own shape.
        axes: The transposition to apply first.
        shape: What to reshape the result to, which is the shape in torch.
    """

    native: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, native: Sequence[int], axes: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> Layout:
        """A checked layout. Without `axes` nothing is transposed, and without `shape` nothing is reshaped."""
        rank = len(native)
        if axes is not None and sorted(axis + rank * (axis < 0) for axis in axes) != list(range(rank)):
            raise InvalidValueError(f"Layout: axes={tuple(axes)} must name each axis of {tuple(native)} once.")
        if shape is not None and math.prod(shape) != math.prod(native):
            raise InvalidValueError(f"Layout: {tuple(native)} cannot be reshaped to {tuple(shape)}.")
        axes = range(rank) if axes is None else [axis % rank for axis in axes]
        return cls(tuple(native), tuple(axes), tuple(native[a] for a in axes) if shape is None else tuple(shape))

    @property
    def transposed(self) -> tuple[int, ...]:
        """The shape after the transposition, and before the reshape."""
        return tuple(self.native[axis] for axis in self.axes)

    def as_pairs(self) -> Layout:
        """The layout of a complex weight viewed as real pairs. They double the last axis, so a matrix stays one."""
        doubled = (*self.shape[:-1], 2 * (self.shape[-1] if self.shape else 1))
        return Layout((*self.native, 2), (*self.axes, len(self.axes)), doubled)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    """The transposition that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))
