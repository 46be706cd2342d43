"""Follows the best value of one figure."""

from __future__ import annotations

import math
from collections.abc import Mapping

from unistep._model.run import Run
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name


def check_name(who: str, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(f"{who}: the figure to watch must be a name such as 'val_loss', not {type_name(name)}.")
    return name


def known_mode(who: str, name: str, run: Run) -> str | None:
    """Whether a figure is best at its "min" or its "max", if it says. Raises if the run has no such figure."""
    if name not in run.names:
        advice = " It needs a test_dataset." if name.removeprefix("val_") in run.names else ""
        raise InvalidValueError(f"{who} watches {name!r}, and this run has only {', '.join(run.names)}.{advice}")
    higher = {"loss": False} | {meter.name: meter.higher_is_better for meter in run.model._tally.meters}
    is_higher = higher.get(name.removeprefix("val_"))
    return None if is_higher is None else "max" if is_higher else "min"


class Monitor:
    def __init__(self, who: str, name: object, mode: object, min_delta: object = 0.0) -> None:
        self._who, self.name = who, check_name(who, name)
        self._mode = checks.one_of("mode", mode, (None, "min", "max"))
        self._min_delta = checks.number("min_delta", min_delta, at_least=0)
        self.best: float | None = None

    def mode(self, run: Run) -> str:
        known = known_mode(self._who, self.name, run)
        if (mode := self._mode or known) is None:
            raise InvalidValueError(
                f"{self._who} cannot tell which way {self.name!r} improves. Pass mode='min' or 'max'."
            )
        return str(mode)

    def improves(self, run: Run, logs: Mapping[str, float]) -> bool:
        """Take an epoch's value. One that is not finite is never the best."""
        value, sign = logs[self.name], 1 if self.mode(run) == "max" else -1
        if not math.isfinite(value) or (self.best is not None and sign * (value - self.best) <= self._min_delta):
            return False
        self.best = value
        return True
