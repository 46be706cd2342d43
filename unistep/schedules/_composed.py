"""The schedules that are built from others, and those that `step()` moves."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from unistep._configurable import REQUIRED, checked, choice, count, hyperparameter
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, warn
from unistep.schedules._base import (
    Rate,
    Schedule,
    function,
    increasing_counts,
    list_of,
    require_at_most,
    require_one_more,
    scalar,
    stepped_parts,
)
from unistep.schedules._formulas import linear


class LambdaDecay(Schedule):
    """learning_rate · lr_lambda(t)

    It pickles if `lr_lambda` does: a function defined in a module does, and a lambda does not.

    >>> [LambdaDecay(1.0, lambda t: 0.5**t)(t) for t in range(3)]
    [1.0, 0.5, 0.25]
    """

    learning_rate: float = hyperparameter(at_least=0)
    lr_lambda: Callable[[int], float] = checked(REQUIRED, function)

    def rate(self, t: int) -> float:
        return self.learning_rate * scalar("LambdaDecay: the result of lr_lambda", self.lr_lambda(t))

    def _parts(self) -> dict[str, Any]:
        return {"lr_lambda": self.lr_lambda}

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        return stepped_parts(self.lr_lambda, t)


class LinearWarmup(Schedule):
    """start_lr + (end_lr − start_lr) · t / warmup_steps while t < warmup_steps, then `learning_rate`.

    `learning_rate` is a number, or a schedule that is counted from the end of the warm-up.

    >>> from unistep.schedules import ExponentialDecay
    >>> schedule = LinearWarmup(ExponentialDecay(1.0, 0.5), warmup_steps=2, start_lr=0, end_lr=1.0)
    >>> [schedule(t) for t in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """

    learning_rate: Rate = checked(REQUIRED, checks.rate)
    warmup_steps: int = count(at_least=1)
    start_lr: float = hyperparameter(at_least=0)
    end_lr: float = hyperparameter(at_least=0)

    def validate(self) -> None:
        require_at_most(self, "start_lr", "end_lr")

    def rate(self, t: int) -> float:
        if t < self.warmup_steps:
            return linear(self.start_lr, self.end_lr, t / self.warmup_steps)
        return _value(self.learning_rate, t - self.warmup_steps)

    def _parts(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate}

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        if t is None:
            return stepped_parts(self.learning_rate)
        return stepped_parts(self.learning_rate, t - self.warmup_steps) if t >= self.warmup_steps else []


class Join(Schedule):
    """`schedules[n](t − b)`, where n boundaries are at most t and b is the last of them, or 0.

    So each piece is counted from its own start. A piece is a number, a schedule or any function of the count.

    >>> from unistep.schedules import ExponentialDecay
    >>> [Join([2.0, ExponentialDecay(1.0, 0.5)], boundaries=[2])(t) for t in range(5)]
    [2.0, 2.0, 1.0, 0.5, 0.25]
    """

    schedules: Sequence[Rate] = list_of(checks.rate)
    boundaries: Sequence[int] = increasing_counts(at_least=1)

    def validate(self) -> None:
        require_one_more(self, "schedules", self.schedules, self.boundaries)

    def rate(self, t: int) -> float:
        return _value(*self._piece_at(t))

    def _piece_at(self, t: int) -> tuple[Rate, int]:
        index = bisect.bisect_right(self.boundaries, t)
        return self.schedules[index], t - self.boundaries[index - 1] if index else t

    def _parts(self) -> dict[str, Any]:
        return {f"schedules.{index}": piece for index, piece in enumerate(self.schedules)}

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        if t is not None:
            return stepped_parts(*self._piece_at(t))
        # Keyed by the outermost, since one schedule can serve in several pieces and must move only once.
        found = {id(moving[-1]): moving for piece in self.schedules if (moving := stepped_parts(piece))}
        if len(found) > 1:
            raise InvalidTypeError(
                "This Join has several pieces that step() moves, and only the optimizer knows which is in use. "
                "Step that piece itself, or use Manual(Join(...)), whose boundaries count calls of step()."
            )
        return next(iter(found.values()), [])


class Manual(Schedule):
    """schedule(n), where n is the number of calls of `step()`, whatever the optimizer's count.

    Call `step()` once an epoch to have a schedule count epochs. If a `ReduceOnPlateau` is inside, call
    `step(metric)`: it gets the metric while it is the piece in use.

    >>> from unistep.schedules import ExponentialDecay
    >>> schedule = Manual(ExponentialDecay(1.0, 0.5))
    >>> schedule(0), schedule(1000)
    (1.0, 1.0)
    >>> schedule.step()
    >>> schedule(1000), schedule.state_dict()
    (0.5, {'count': 1})
    """

    schedule: Callable[[int], float] = checked(REQUIRED, function)

    @property
    def step_count(self) -> int:
        """The number of calls of `step()`."""
        return self._count

    def rate(self, t: int) -> float:
        return self.schedule(self._count)

    def _start(self) -> None:
        self._count = 0

    def _parts(self) -> dict[str, Any]:
        return {"schedule": self.schedule}

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        return [*stepped_parts(self.schedule, self._count), self]

    def _move(self, metric: float) -> None:
        self._count += 1

    def _own_state(self) -> dict[str, Any]:
        return {"count": self._count}

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        self._count = checks.integer("Manual: the saved count", state["count"])


class ReduceOnPlateau(Schedule):
    """lr ← max(lr · factor, min_lr) after more than `patience` calls of `step(metric)` in a row with no improvement.

    A metric improves if it is below the best so far (above, for `mode="max"`) by more than threshold · |best|, or
    by more than `threshold` for `threshold_mode="abs"`. The `cooldown` metrics after a reduction are not looked at.
    A reduction of `epsilon` or less is left out. An infinite or NaN metric warns and counts as no improvement.

    >>> schedule = ReduceOnPlateau(1.0, factor=0.5, patience=1)
    >>> for loss in [2.0, 2.0, 2.5]:
    ...     schedule.step(loss)
    ...     print(schedule(0))
    1.0
    1.0
    0.5
    """

    learning_rate: float = hyperparameter(at_least=0)
    mode: Literal["min", "max"] = choice("min", "max")
    factor: float = hyperparameter(0.1, at_least=0, below=1)
    patience: int = count(10)
    threshold: float = hyperparameter(1e-4, at_least=0)
    threshold_mode: Literal["rel", "abs"] = choice("rel", "abs")
    cooldown: int = count(0)
    min_lr: float = hyperparameter(0.0, at_least=0)
    epsilon: float = hyperparameter(1e-8, at_least=0)

    __takes_metric__ = True

    def validate(self) -> None:
        require_at_most(self, "min_lr", "learning_rate")

    def rate(self, t: int) -> float:
        return self._lr

    def _start(self) -> None:
        self._lr = self.learning_rate
        self._best: float | None = None
        self._bad_steps = self._cooldown_left = 0

    def _stepped_parts(self, t: int | None) -> list[Schedule]:
        return [self]

    def _move(self, metric: float) -> None:
        if not math.isfinite(metric):
            # Raising would end a long run for one bad evaluation. This comes first so that nothing has changed
            # where warnings are errors.
            warn(f"ReduceOnPlateau: the metric is {metric}, which counts as no improvement.")
        if self._cooldown_left:
            self._cooldown_left -= 1
        elif self._improves(metric):
            self._best, self._bad_steps = metric, 0
        elif self._bad_steps < self.patience:
            self._bad_steps += 1
        else:
            self._bad_steps, self._cooldown_left = 0, self.cooldown
            reduced = max(self._lr * self.factor, self.min_lr)
            if self._lr - reduced > self.epsilon:
                self._lr = reduced

    def _improves(self, metric: float) -> bool:
        if not math.isfinite(metric):
            return False
        if self._best is None:
            return True
        # Paddle and torch keep the sign of the best, so there a flat negative metric improves for ever.
        margin = self.threshold * abs(self._best) if self.threshold_mode == "rel" else self.threshold
        return metric < self._best - margin if self.mode == "min" else metric > self._best + margin

    def _own_state(self) -> dict[str, Any]:
        return {"lr": self._lr, "best": self._best, "bad_steps": self._bad_steps, "cooldown_left": self._cooldown_left}

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        label = "ReduceOnPlateau: the saved"
        self._lr, self._best, self._bad_steps, self._cooldown_left = (
            checks.number(f"{label} lr", state["lr"], at_least=0),
            None if state["best"] is None else checks.number(f"{label} best", state["best"]),
            checks.integer(f"{label} bad_steps", state["bad_steps"]),
            checks.integer(f"{label} cooldown_left", state["cooldown_left"]),
        )


def _value(part: Rate, t: int) -> float:
    return part(t) if callable(part) else part
