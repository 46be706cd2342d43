"""Blue's method for a float64 norm: squares that would overflow or underflow are summed apart, and scaled.

It is written in a graph's operations, so that each kernel's writer can spell it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

RANGES = 3
_SMALL, _LARGE, _SCALE = 1e-150, 1e150, 2.0**600


class Apply(Protocol):
    def __call__(self, operation: str, /, *operands: str | float) -> str:
        """Write a float64 operation on named values and numbers, and give the name of its result."""


def by_range(apply: Apply, value: str) -> list[str]:
    """What to square and add to each sum. All but one are zero."""
    magnitude = apply("abs", value)
    small, large = apply("less", magnitude, _SMALL), apply("less", _LARGE, magnitude)
    return [
        apply("multiply", apply("where", small, value, 0.0), _SCALE),
        apply("where", small, 0.0, apply("where", large, 0.0, value)),
        apply("multiply", apply("where", large, value, 0.0), 1 / _SCALE),
    ]


def norm(apply: Apply, sums: Sequence[str]) -> str:
    """From the sums of the squares of `by_range`."""
    small, middle, large = sums
    result = apply("multiply", apply("sqrt", small), 1 / _SCALE)
    for upper, lower, unit in ((middle, small, 1.0), (large, middle, _SCALE)):
        lowered = apply("multiply", apply("multiply", lower, 1 / _SCALE), 1 / _SCALE)
        result = apply("where", upper, apply("multiply", apply("sqrt", apply("add", upper, lowered)), unit), result)
    return result
