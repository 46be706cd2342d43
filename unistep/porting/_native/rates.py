"""Turns native rates into unistep's, moved on to where they are."""

from __future__ import annotations

import math
from typing import Any

from unistep import schedules
from unistep._utils.errors import InvalidTypeError, InvalidValueError, warn
from unistep.backends._native import SCHEDULE_ADVICE, NativeOptimizer, Rate, Spec, refuse, refuse_schedule

# The arguments of schedules that are measured in rates, or hold things that are.
_RATES = frozenset(
    {"learning_rate", "start_lr", "end_lr", "min_lr", "max_lr", "eta_min", "epsilon", "values", "schedules"}
)
# Frameworks want whole numbers here too, but do not mind their type.
_COUNTS = frozenset(
    {"step_size", "decay_steps", "warmup_steps", "total_steps", "T_max", "T_0", "T_mult", "milestones", "boundaries"}
)


class Rates:
    """Makes the rates of one optimizer. `count` is the `step_count` at which they continue."""

    def __init__(self, native: NativeOptimizer, cadence: str | None) -> None:
        distinct = {id(each.rate): each for each in native.weights}.values()
        watches = any(isinstance(each.rate, Spec) and each.rate.state for each in distinct)
        _check_cadence(native, cadence, watches)
        self._position = native.position
        self._manual = cadence == "manual" and not watches
        self._stepped = cadence == "manual" or watches
        self.count = max(each.step for each in native.weights) if native.updates is None else native.updates
        if cadence == "update" and native.position is not None:
            if native.updates not in (None, native.position):
                warn(
                    f"The scheduler has been stepped {native.position} times in {native.updates} updates. It continues "
                    "from there and now moves with every update. If it counts epochs, pass cadence='manual'."
                )
            self.count = native.position
        for each in distinct:
            self._check_present_rate(each.rate, each.current_rate)

    def make(self, rate: Rate) -> Any:
        try:
            made = _made(rate)
        except (InvalidValueError, InvalidTypeError) as error:
            refuse("this schedule", f"{error} {SCHEDULE_ADVICE}")
        if self._manual:
            made = schedules.Manual(made if callable(made) else schedules.ExponentialDecay(made, 1.0))
            made.load_state_dict(made.state_dict() | {"count": self._position})
        return made

    def overrides(self, rate: Rate, base: Rate) -> dict[str, Any]:
        """What gives a group `rate`, where the optimizer has `base`. It shares the schedule if it can."""
        if rate == base:
            return {}
        if isinstance(rate, Spec) and (ratio := _ratio(rate, base)) is not None:
            return {"lr_scale": ratio}
        if self._stepped:
            warn(
                "One group's schedule is not a multiple of the optimizer's, so the group has an lr of its own. "
                "Call step() on that too, or it will stay where it is."
            )
        return {"lr": self.make(rate)}

    def _check_present_rate(self, rate: Rate, wanted: float) -> None:
        """Schedulers that change the rate by a factor keep whatever else has changed it, which a formula cannot."""
        made = self.make(rate)
        found = made(self.count) if callable(made) else made
        # Frameworks compute some schedules in float32, with errors in proportion to the largest rate.
        if not math.isclose(found, wanted, rel_tol=1e-5, abs_tol=1e-6 * max(_taken_apart(rate)[1])):
            refuse_schedule(
                f"a rate of {wanted:g} where the schedule gives {found:g}: it was set by hand or by another scheduler"
            )
        if isinstance(rate, Spec) and rate.state and (rate.state["best"] or 0) < 0 and made.threshold_mode == "rel":
            refuse_schedule("a relative threshold on a negative metric, which the framework turns the wrong way")


def _check_cadence(native: NativeOptimizer, cadence: str | None, watches: bool) -> None:
    if native.position is None and cadence is not None:
        raise InvalidValueError("cadence is for a torch or Paddle scheduler, and there is none here. Leave it out.")
    if watches and cadence == "update":
        raise InvalidValueError("A schedule that watches a metric must be stepped with it. Pass cadence='manual'.")
    if native.position is not None and cadence is None and not watches:
        raise InvalidValueError(
            "Say when the loop steps this scheduler. With cadence='update' it moves by itself after every update. "
            "With cadence='manual' it moves when you call optimizer.lr.step(), such as once an epoch."
        )


def _made(value: Any, name: str = "") -> Any:
    if isinstance(value, Spec):
        made = getattr(schedules, value.kind)(**{key: _made(each, key) for key, each in value.arguments.items()})
        if value.state:
            made.load_state_dict(value.state)
        return made
    if isinstance(value, list | tuple):
        return [_made(each, name) for each in value]
    return int(value) if name in _COUNTS and isinstance(value, float) and value.is_integer() else value


def _taken_apart(value: Any) -> tuple[object, list[float]]:
    """A schedule's shape, and the rates in it."""
    if not isinstance(value, Spec | list):
        return None, [value]
    shape: list[object] = []
    if isinstance(value, Spec):
        shape = [value.kind, {key: each for key, each in value.arguments.items() if key not in _RATES}]
        value = [each for key, each in value.arguments.items() if key in _RATES]
    parts = [_taken_apart(each) for each in value]
    return [*shape, *(part for part, _ in parts)], [rate for _, rates in parts for rate in rates]


def _ratio(rate: Rate, base: Rate) -> float | None:
    """The factor that turns one schedule into the other, if there is one."""
    (shape, rates), (base_shape, base_rates) = _taken_apart(rate), _taken_apart(base)
    if shape != base_shape or not any(base_rates):
        return None
    ratio = float(f"{max(rates) / max(base_rates):.12g}")
    return ratio if all(math.isclose(a, ratio * b) for a, b in zip(rates, base_rates, strict=True)) else None
