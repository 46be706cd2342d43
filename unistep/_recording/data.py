"""Compares the batches of one step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from unistep._recording import hints, noise
from unistep._recording.entries import Input
from unistep._recording.findings import Finding
from unistep._recording.sketch import Summary, distance


class DataVerdict(NamedTuple):
    finding: Finding | None
    unchecked: str  # What could not be compared, if anything.
    moves_channels: bool


def judge(a: Sequence[Input], b: Sequence[Input], tolerance: float) -> DataVerdict:
    """Inputs are paired by their values, since two models need not take them in one order."""
    left, right, moves_channels = dict(enumerate(a, start=1)), list(b), False
    for number, x in list(left.items()):
        for index, y in enumerate(right):
            if x.size == y.size and _are_equal(x, y, tolerance):
                moves_channels |= not _is_close(x.values, y.values, _limit(x, y, tolerance))
                del left[number], right[index]
                break
    for number, x in left.items():
        if (other := next((y for y in right if y.size == x.size), None)) is not None:
            return DataVerdict(_other_values(number, x, other), "", moves_channels)
    for (number, x), y in zip(left.items(), right, strict=False):
        if x.shape[0] != y.shape[0]:
            return DataVerdict(
                Finding("data", f"Input {number} has shape {x.shape} in A and {y.shape} in B."), "", False
            )
    # Such as labels that are one-hot on one side. If that matters, the loss will show it.
    sides = [
        f"{side}'s of shape {', '.join(str(each.shape) for each in rest)}"
        for side, rest in (("A", list(left.values())), ("B", right))
        if rest
    ]
    unchecked = f"Some inputs have no like in the other log, and were not compared: {'; '.join(sides)}."
    return DataVerdict(None, unchecked if sides else "", moves_channels)


def _limit(x: Input, y: Input, tolerance: float) -> float:
    are_whole = not any("float" in each.dtype or "complex" in each.dtype for each in (x, y))
    return tolerance * (1e-6 if are_whole else noise.rounding(x.dtype, y.dtype)) * noise.larger((x.values, y.values))


def _is_close(a: Summary, b: Summary, limit: float) -> bool:
    return a.nonfinite == b.nonfinite and distance(a, b) <= limit


def _is_channels_last(x: Input, y: Input) -> bool:
    """Whether the shapes allow that `x` is `y` with its channels last."""
    return len(x.shape) > 2 and (x.shape[0], x.shape[-1], *x.shape[1:-1]) == y.shape


def _readings(x: Input, y: Input) -> list[tuple[Summary, Summary]]:
    """The ways in which they may be meant to agree. A reshape from NCHW to NHWC is not one of them."""
    found = []
    if _is_channels_last(x, y):
        found.append((x.values._replace(sketch=x.values.views["channels_first"]), y.values))
    if _is_channels_last(y, x):
        found.append((x.values, y.values._replace(sketch=y.values.views["channels_first"])))
    return [(x.values, y.values), *found] if x.shape == y.shape or not found else found


def _are_equal(x: Input, y: Input, tolerance: float) -> bool:
    return any(_is_close(*both, _limit(x, y, tolerance)) for both in _readings(x, y))


def _other_values(number: int, x: Input, y: Input) -> Finding:
    readings = _readings(x, y)
    message = f"Input {number}, of shape {x.shape}, differs by {min(noise.relative([r]) for r in readings):.1e}"
    message += f" of its norm. A has {_moments(x)}, and B has {_moments(y)}."
    if x.shape != y.shape and _is_close(x.values, y.values, _limit(x, y, 1)):
        return Finding("data", message, (), (f"It was reshaped to {y.shape}, where it must be transposed.",))
    found = next(filter(None, (hints.values(*both, x.size) for both in readings)), None)
    return Finding("data", message, (), (found or "It may be another batch: check the shuffling and augmentation.",))


def _moments(each: Input) -> str:
    mean, deviation = hints.moments(each.values, each.size)
    wild = f" and {each.values.nonfinite:,} values that are not finite" * bool(each.values.nonfinite)
    return f"mean {0 if math.isclose(mean + deviation, deviation) else mean:.4g}, deviation {deviation:.4g}{wild}"
