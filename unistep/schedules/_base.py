"""What every schedule shares: checked, immutable arguments, stepping, and saved state."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unistep._configurable import REQUIRED, Configurable, as_code, checked, fields_of
from unistep._utils import checks
from unistep._utils.errors import InvalidAttributeError, InvalidTypeError, InvalidValueError, type_name

Rate: TypeAlias = float | Callable[[int], float]
_Self = TypeVar("_Self", bound="Schedule")

_REMOVED = {
    "last_epoch": "To resume, load the optimizer's state_dict(), which holds the count. "
    "To start at count n, use lr=lambda t: schedule(t + n).",
    "verbose": "Print optimizer.current_lr to see the rate.",
}


class Schedule(Configurable, abc.ABC):
    """The base of all schedules. `schedule(t)` is the rate of the update that follows `t` applied ones.

    A subclass declares its arguments as annotated attributes and writes `rate`. It gets a constructor, a repr and
    checks of `t` and of its result. One that keeps state also writes `state_dict` and `load_state_dict`.

    >>> class Harmonic(Schedule):
    ...     learning_rate: float = 1.0
    ...
    ...     def rate(self, t):
    ...         return self.learning_rate / (1 + t)
    >>> Harmonic(0.5), Harmonic(0.5)(3)
    (Harmonic(learning_rate=0.5), 0.125)
    """

    __takes_metric__ = False  # Whether `_move` reads its metric.

    def __new__(cls: type[_Self], *args: Any, **kwargs: Any) -> _Self:
        # Ported code may pass TensorLayerX's last two arguments by position.
        if cls.__init__ is Configurable.__init__ and len(args) > len(names := cls.__hyperparameters__):
            raise InvalidTypeError(
                f"{cls.__name__} takes at most {len(names)} arguments ({', '.join(names)}), "
                f"not {len(args)}. It has no last_epoch or verbose. {' '.join(_REMOVED.values())}"
            )
        return super().__new__(cls)

    @abc.abstractmethod
    def rate(self, t: int) -> float:
        """The formula. It must change nothing: an optimizer may ask for one `t` many times."""

    def __call__(self, t: int) -> float:
        if type(t) is not int or t < 0:
            t = checks.integer(f"{type(self).__name__}: the count t", t)
        value = self.rate(t)
        if type(value) is float and 0 <= value < math.inf:
            return value
        label = f"The rate that {self!r} gives for update {t}"
        return checks.number(label, scalar(label, value), at_least=0)

    def step(self, metric: Any = None, **unknown: Any) -> None:
        """Move the `Manual` or `ReduceOnPlateau` that this schedule is or holds. Any other schedule raises.

        Args:
            metric: A number or a scalar tensor, if and only if there is a `ReduceOnPlateau` to take it.
        """
        name, needs_metric = type(self).__name__, takes_metric(self)
        if not self._stepped_parts(None):
            raise InvalidTypeError(
                f"{name} follows the optimizer's count of updates, so it cannot be stepped. Remove the call to "
                f"step(), or use Manual({name}(...)) to move it yourself, such as once an epoch."
            )
        if unknown or (metric is not None) != needs_metric:
            usage = "step(metric), such as the validation loss" if needs_metric else "step(), with no argument"
            found = next(iter(unknown), "no metric" if metric is None else repr(metric))
            raise InvalidTypeError(
                f"{name} is moved by {usage}; got {found}. Each call moves it by one; load_state_dict() makes it jump."
            )
        step_together([self], math.nan if metric is None else scalar(f"{name}: metric", metric))

    def state_dict(self) -> dict[str, Any]:
        """What `step` has changed, here and in the schedules inside, as JSON can hold it. Empty if nothing can."""
        return self._own_state() | {key: part.state_dict() for key, part in self._stateful_parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict()`, whole or not at all."""
        name, parts = type(self).__name__, self._stateful_parts()
        if not isinstance(state, Mapping):
            raise InvalidTypeError(f"{name}: the state must be a dict from state_dict(), not {type_name(state)}.")
        if set(state) != (keys := self._own_state().keys() | parts.keys()):
            raise InvalidValueError(
                f"{name}: the state has the keys {sorted(map(str, state))}, where this schedule's has {sorted(keys)}. "
                "Build the schedule as it was when the state was saved."
            )
        with contextlib.ExitStack() as undo:
            for key, part in parts.items():
                undo.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
                part.load_state_dict(state[key])
            self._load_own_state(state)
            undo.pop_all()

    def _parts(self) -> dict[str, Any]:
        """The numbers and functions that this schedule is built from, by their key in its state."""
        return {}

    def _stateful_parts(self) -> dict[str, Any]:
        # The same test as the optimizer's, so that a function with state is saved inside a schedule too.
        return {key: p for key, p in self._parts().items() if hasattr(p, "load_state_dict") and p.state_dict()}

    def _own_state(self) -> dict[str, Any]:
        return {}

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        """Check all of this schedule's own entries, then take them."""

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        """The schedules that a `step` moves, innermost first. Only a `Manual` around this one knows its count `t`."""
        return []

    def _move(self, metric: float) -> None:
        """Advance this schedule itself, without those inside it."""

    def _unknown(self, kind: str, name: str) -> str:
        advice = _REMOVED.get(name)
        if name in ("lr", "max_lr", "learning_rate"):
            advice = next((f"Did you mean {f}?" for f in ("learning_rate", "max_lr") if f in fields_of(self)), None)
        return f"{type(self).__name__} has no {kind} {name!r}. {advice}" if advice else super()._unknown(kind, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_writable(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._require_writable(name)
        object.__delattr__(self, name)

    def _require_writable(self, name: str) -> None:
        # A subclass with its own constructor keeps the attributes that it has not declared as it likes.
        declared = name in fields_of(self) or type(self).__init__ is Configurable.__init__
        if declared and not name.startswith("_"):
            raise InvalidAttributeError(
                f"{type(self).__name__}.{name} cannot be changed: a schedule is immutable. "
                "Make a new one and assign it to optimizer.lr."
            )

    def __repr__(self) -> str:
        arguments = (f"{name}={_as_code(getattr(self, name))}" for name in fields_of(self))
        return f"{type(self).__name__}({', '.join(arguments)})"


def _as_code(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_as_code, value))}]"
    return as_code(value)


def stepped_parts(rate: object, t: int | None = None) -> list[Schedule]:
    """The `Manual` and `ReduceOnPlateau` schedules that `rate.step()` moves, innermost first. A number has none."""
    return rate._stepped_parts(t) if isinstance(rate, Schedule) else []  # noqa: SLF001


def nested_schedules(rate: object) -> Iterator[Schedule]:
    """`rate`, if it is a schedule, and all the schedules that it is built from."""
    if isinstance(rate, Schedule):
        yield rate
        for part in rate._parts().values():  # noqa: SLF001
            yield from nested_schedules(part)


def takes_metric(schedule: Schedule) -> bool:
    """Whether `schedule.step()` needs a metric."""
    return any(each.__takes_metric__ for each in nested_schedules(schedule))


def step_together(schedules: Iterable[Schedule], metric: float) -> None:
    """Step several schedules. A part that they share moves once."""
    for part in {id(part): part for schedule in schedules for part in stepped_parts(schedule)}.values():
        part._move(metric)  # noqa: SLF001


# Checks of the kinds of argument that only schedules take.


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
