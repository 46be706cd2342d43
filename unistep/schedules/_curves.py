"""Arithmetic that schedules share. Each curve goes from `start` to `end` as `progress` goes from 0 to 1."""

from __future__ import annotations

import math

_LARGEST = 10**308


def linear(start: float, end: float, progress: float) -> float:
    return blend(start, end, 1 - progress)


def cosine(start: float, end: float, progress: float) -> float:
    return blend(start, end, (1 + math.cos(math.pi * progress)) / 2)


def root(start: float, end: float, progress: float) -> float:
    return blend(start, end, 1 - math.sqrt(progress))


def blend(start: float, end: float, share_of_start: float) -> float:
    """Exact at both ends, which `end + (start - end) * share` is not, and never rounded to beyond them."""
    value = start * share_of_start + end * (1 - share_of_start)
    return min(max(value, min(start, end)), max(start, end))


def saturated(count: int) -> float:
    """A count as a float, where Python would raise for one beyond the range of floats."""
    return float(min(count, _LARGEST))
