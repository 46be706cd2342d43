"""Schedules made of cycles."""

from __future__ import annotations

import itertools
from typing import Literal

from unistep._configurable import choice, count, hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.schedules._base import Schedule
from unistep.schedules._curves import cosine, linear


class CosineAnnealingDecay(Schedule):
    """eta_min + (learning_rate − eta_min) · (1 + cos(π · t / T_max)) / 2

    After `T_max` the rate climbs again, as Paddle's and torch's do. `WarmupCosine` stays at its end.

    >>> [round(CosineAnnealingDecay(1.0, T_max=3)(t), 6) for t in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.25]
    """

    learning_rate: float = hyperparameter(at_least=0)
    T_max: int = count(at_least=1)
    eta_min: float = hyperparameter(0.0, at_least=0)

    def rate(self, t: int) -> float:
        # The remainder is taken in integers, so that the phase is exact at any count.
        return cosine(self.learning_rate, self.eta_min, t % (2 * self.T_max) / self.T_max)


class CosineRestarts(Schedule):
    """eta_min + (learning_rate − eta_min) · (1 + cos(π · s / T)) / 2, at s updates into a cycle of length T.

    The first cycle has length `T_0`, and each is `T_mult` times as long as the one before. This is SGDR (Loshchilov
    and Hutter, 2017), and torch's and Paddle's `CosineAnnealingWarmRestarts`.

    >>> [round(CosineRestarts(1.0, T_0=2, T_mult=2)(t), 2) for t in range(7)]
    [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """

    learning_rate: float = hyperparameter(at_least=0)
    T_0: int = count(at_least=1)
    T_mult: int = count(1, at_least=1)
    eta_min: float = hyperparameter(0.0, at_least=0)

    def rate(self, t: int) -> float:
        length = self.T_0
        # A logarithm would find the cycle at once, but can round to the wrong one exactly at a restart.
        while self.T_mult > 1 and t >= length:
            t, length = t - length, length * self.T_mult
        return cosine(self.learning_rate, self.eta_min, t % length / length)


class OneCycle(Schedule):
    """Rises from max_lr / div_factor to max_lr, then falls to max_lr / (div_factor · final_div_factor).

    The peak is at t = pct_start · total_steps − 1 and the end at t = total_steps − 1, after which the rate stays.
    With `three_phase` it first falls back to its start, as fast as it rose. Each phase is half a cosine or a line.
    This is the policy of Smith and Topin (2018) and the rate of torch's `OneCycleLR`; it leaves momentum alone.

    >>> schedule = OneCycle(1.0, total_steps=6, pct_start=0.5, anneal_strategy="linear", div_factor=5)
    >>> [round(schedule(t), 2) for t in range(7)]
    [0.2, 0.6, 1.0, 0.67, 0.33, 0.0, 0.0]
    """

    max_lr: float = hyperparameter(at_least=0)
    total_steps: int = count(at_least=2)
    pct_start: float = hyperparameter(0.3, above=0, below=1)
    anneal_strategy: Literal["cos", "linear"] = choice("cos", "linear")
    div_factor: float = hyperparameter(25.0, at_least=1)
    final_div_factor: float = hyperparameter(1e4, at_least=1)
    three_phase: bool = False

    def validate(self) -> None:
        if any(begin >= end for (begin, _), (end, _) in itertools.pairwise(self._corners())):
            most = (self.total_steps + 1) / 2 if self.three_phase else self.total_steps
            raise InvalidValueError(
                f"OneCycle: pct_start * total_steps must be above 1 and below {most:g} for every phase to have an "
                f"update, not {self.pct_start * self.total_steps:g}."
            )

    def rate(self, t: int) -> float:
        corners, curve = self._corners(), cosine if self.anneal_strategy == "cos" else linear
        for (begin, first), (end, last) in itertools.pairwise(corners):
            if t <= end:
                return curve(first, last, (t - begin) / (end - begin))
        return corners[-1][1]

    def _corners(self) -> list[tuple[float, float]]:
        """The count and the rate at each end of a phase."""
        peak, first = self.pct_start * self.total_steps - 1, self.max_lr / self.div_factor
        back = [(2 * peak, first)] if self.three_phase else []
        return [(0, first), (peak, self.max_lr), *back, (self.total_steps - 1, first / self.final_div_factor)]
