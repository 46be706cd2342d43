"""Checks of single arguments. Each returns the value in its plain Python form, or raises."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name

Check = Callable[[str, Any], Any]

_FRAMEWORKS = ("torch", "keras", "tf_keras", "tensorflow", "paddle", "mindspore", "tensorlayerx")
_NATIVE_SCHEDULES = ("LRScheduler", "LearningRateSchedule", "ReduceLROnPlateau")  # Their schedulers' base classes.


def number(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    infinite: bool = False,
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {type_name(value)} ({_shown(value)}).")
    result = float(value)
    if math.isnan(result) or (math.isinf(result) and not infinite):
        raise InvalidValueError(f"{name} must be {'a number' if infinite else 'finite'}, not {result}.")
    if (
        (at_least is not None and result < at_least)
        or (above is not None and result <= above)
        or (at_most is not None and result > at_most)
        or (below is not None and result >= below)
    ):
        limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
        wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
        raise InvalidValueError(f"{name} must be {wanted}, not {value}.")
    return result


def integer(name: str, value: object, *, at_least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {type_name(value)} ({_shown(value)}).")
    if int(value) < at_least:
        raise InvalidValueError(f"{name} must be at least {at_least}, not {value}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{name} must be True or False, not {_shown(value)}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[object]) -> Any:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise InvalidValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {_shown(value)}.")
    return value


def refuse_native_schedule(name: str, value: object) -> None:
    for kind in type(value).__mro__:
        if kind.__name__ in _NATIVE_SCHEDULES and str(kind.__module__).partition(".")[0] in _FRAMEWORKS:
            raise InvalidTypeError(
                f"{name} is a {type_name(value)}, which belongs to that framework's own optimizers. Use one from "
                "unistep.schedules, or convert it along with its optimizer: unistep.porting.from_native(optimizer)."
            )


def rate(name: str, value: Any) -> float | Callable[[int], float]:
    """A learning rate: a number, or a function of the count of applied updates."""
    refuse_native_schedule(name, value)
    if isinstance(value, type):
        raise InvalidTypeError(f"{name} is the class {value.__name__}. Call it to make a schedule.")
    if callable(value):
        schedule: Callable[[int], float] = value
        return schedule
    return number(name, value, at_least=0)


def _shown(value: object) -> str:
    """A short repr, since a misplaced argument can be a whole dataset."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
