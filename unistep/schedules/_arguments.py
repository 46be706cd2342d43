"""Checks of the kinds of argument that only schedules take."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from unistep._configurable import REQUIRED, checked
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name

Rate: TypeAlias = float | Callable[[int], float]


def scalar(name: str, value: Any) -> float:
    """A number, or any framework's tensor of one element, as a float that may be infinite or NaN."""
    if (shape := getattr(value, "shape", None)) is not None:
        if math.prod(shape) != 1:
            raise InvalidValueError(f"{name} must be one number, not of shape {tuple(shape)}. Take its mean.")
        # item() also reads a tensor that is on a GPU or in a graph. TensorFlow's lack it, and np.asarray() fails on
        # its bfloat16 scalars.
        if not hasattr(value, "item"):
            value = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number or a scalar tensor, not {type_name(value)}.")
    return float(value)


def function(name: str, value: object) -> Rate:
    if not callable(value):
        raise InvalidTypeError(f"{name} must be a schedule or another function of the count, not {type_name(value)}.")
    return checks.rate(name, value)


def list_of(check: checks.Check) -> Any:
    """Declare a list that is not empty. It is kept as a tuple."""
    return checked(REQUIRED, partial(_items, check))


def increasing_counts(*, at_least: int) -> Any:
    """Declare a list of counts, each above the one before."""

    def check(name: str, value: object) -> tuple[int, ...]:
        counts = _items(partial(checks.integer, at_least=at_least), name, value)
        if any(earlier >= later for earlier, later in itertools.pairwise(counts)):
            raise InvalidValueError(f"{name} must be strictly increasing, not {list(counts)}.")
        return counts

    return checked(REQUIRED, check)


def require_one_more(owner: object, name: str, pieces: Sized, boundaries: Sized) -> None:
    if len(pieces) != len(boundaries) + 1:
        raise InvalidValueError(
            f"{type(owner).__name__}: {name} must have one more item than boundaries, "
            f"so {len(boundaries) + 1}, not {len(pieces)}."
        )


def require_at_most(owner: object, name: str, limit: str) -> None:
    """Compare two of a schedule's arguments, by name."""
    if (value := getattr(owner, name)) > (most := getattr(owner, limit)):
        raise InvalidValueError(f"{type(owner).__name__}: {name} must be at most {limit} ({most}), not {value}.")


def _items(check: checks.Check, name: str, value: object) -> tuple[Any, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | Set):
        raise InvalidTypeError(f"{name} must be a list, not {type_name(value)}.")
    items = tuple(check(f"{name}[{index}]", item) for index, item in enumerate(value))
    if not items:
        raise InvalidValueError(f"{name} is empty. For a constant rate, give the optimizer a number.")
    return items
