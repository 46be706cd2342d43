"""The schedule that watches a metric."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from unistep._configurable import choice, count, hyperparameter
from unistep._utils import checks
from unistep._utils.errors import warn
from unistep.schedules._arguments import require_at_most
from unistep.schedules._base import Schedule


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

    def validate(self) -> None:
        require_at_most(self, "min_lr", "learning_rate")

    def rate(self, t: int) -> float:
        return self._lr

    def _start(self) -> None:
        self._lr = self.learning_rate
        self._best: float | None = None
        self._bad_steps = self._cooldown_left = 0

    def _moving(self, t: int | None) -> list[Schedule]:
        return [self]

    def _takes_metric(self) -> bool:
        return True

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
