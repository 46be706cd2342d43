"""The schedules that are formulas of the count alone: decays, cycles and warm-ups."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from unistep._configurable import choice, count, hyperparameter
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError
from unistep.schedules._base import Schedule, increasing_counts, list_of, require_at_most, require_one_more

_LARGEST = 10**308


# Each curve goes from `start` to `end` as `progress` goes from 0 to 1.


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


_DECAYS = {"linear": linear, "cosine": cosine, "sqrt": root}


class StepDecay(Schedule):
    """learning_rate · gamma^⌊t / step_size⌋

    >>> [StepDecay(1.0, step_size=2, gamma=0.5)(t) for t in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    learning_rate: float = hyperparameter(at_least=0)
    step_size: int = count(at_least=1)
    gamma: float = hyperparameter(0.1, at_least=0, at_most=1)

    def rate(self, t: int) -> float:
        return self.learning_rate * math.pow(self.gamma, saturated(t // self.step_size))


class MultiStepDecay(Schedule):
    """learning_rate · gamma^n, where n is the number of milestones that are at most t.

    >>> [MultiStepDecay(1.0, milestones=[1, 4], gamma=0.5)(t) for t in range(5)]
    [1.0, 0.5, 0.5, 0.5, 0.25]
    """

    learning_rate: float = hyperparameter(at_least=0)
    milestones: Sequence[int] = increasing_counts(at_least=0)
    gamma: float = hyperparameter(0.1, at_least=0, at_most=1)

    def rate(self, t: int) -> float:
        return self.learning_rate * self.gamma ** bisect.bisect_right(self.milestones, t)


class PiecewiseDecay(Schedule):
    """`values[n]`, where n is the number of boundaries that are at most t.

    >>> [PiecewiseDecay(boundaries=[1, 3], values=[0.3, 0.2, 0.1])(t) for t in range(5)]
    [0.3, 0.2, 0.2, 0.1, 0.1]
    """

    boundaries: Sequence[int] = increasing_counts(at_least=1)
    values: Sequence[float] = list_of(partial(checks.number, at_least=0))

    def validate(self) -> None:
        require_one_more(self, "values", self.values, self.boundaries)

    def rate(self, t: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, t)]


class ExponentialDecay(Schedule):
    """learning_rate · gamma^t

    >>> [ExponentialDecay(1.0, gamma=0.5)(t) for t in range(4)]
    [1.0, 0.5, 0.25, 0.125]
    """

    learning_rate: float = hyperparameter(at_least=0)
    gamma: float = hyperparameter(at_least=0, at_most=1)

    def rate(self, t: int) -> float:
        return self.learning_rate * math.pow(self.gamma, saturated(t))


class NaturalExpDecay(Schedule):
    """learning_rate · exp(−gamma · t)

    >>> round(NaturalExpDecay(1.0, gamma=0.5)(2), 6)
    0.367879
    """

    learning_rate: float = hyperparameter(at_least=0)
    gamma: float = hyperparameter(at_least=0)

    def rate(self, t: int) -> float:
        return self.learning_rate * math.exp(-self.gamma * saturated(t))


class InverseTimeDecay(Schedule):
    """learning_rate / (1 + gamma · t)

    >>> [InverseTimeDecay(1.0, gamma=0.5)(t) for t in (0, 2, 6)]
    [1.0, 0.5, 0.25]
    """

    learning_rate: float = hyperparameter(at_least=0)
    gamma: float = hyperparameter(at_least=0)

    def rate(self, t: int) -> float:
        return self.learning_rate / (1 + self.gamma * saturated(t))


class PolynomialDecay(Schedule):
    """end_lr + (learning_rate − end_lr) · (1 − min(t, D) / D)^power, where D is `decay_steps`.

    With `cycle`, D is the first positive multiple of `decay_steps` that is at least t, so the rate climbs again
    after each of them.

    >>> [PolynomialDecay(1.0, decay_steps=2, end_lr=0, power=2)(t) for t in range(5)]
    [1.0, 0.25, 0.0, 0.0, 0.0]
    >>> [PolynomialDecay(1.0, decay_steps=2, end_lr=0, cycle=True)(t) for t in range(5)]
    [1.0, 0.5, 0.0, 0.25, 0.0]
    """

    learning_rate: float = hyperparameter(at_least=0)
    decay_steps: int = count(at_least=1)
    end_lr: float = hyperparameter(1e-4, at_least=0)
    power: float = hyperparameter(1.0, above=0)
    cycle: bool = False

    def rate(self, t: int) -> float:
        length = self.decay_steps
        if self.cycle:
            length *= max(1, -(-t // length))  # Rounds up in integers: a float quotient is inexact at large t.
        return blend(self.learning_rate, self.end_lr, math.pow(max(length - t, 0) / length, self.power))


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


class NoamDecay(Schedule):
    """learning_rate · min(1 / √t, t / warmup_steps^1.5) / √d_model, which is 0 at t = 0 (Vaswani et al., 2017).

    >>> [NoamDecay(d_model=4, warmup_steps=4)(t) for t in (0, 2, 4, 16)]
    [0.0, 0.125, 0.25, 0.125]
    """

    d_model: int = count(at_least=1)
    warmup_steps: int = count(at_least=1)
    learning_rate: float = hyperparameter(1.0, at_least=0)

    def rate(self, t: int) -> float:
        rise = min(t, self.warmup_steps) / self.warmup_steps
        return self.learning_rate * rise / math.sqrt(self.d_model) / math.sqrt(saturated(max(t, self.warmup_steps)))


class WarmupCosine(Schedule):
    """A line from `start_lr` to `learning_rate` at t = warmup_steps, then half a cosine to `end_lr`, where it stays.

    After the warm-up it is end_lr + (learning_rate − end_lr) · (1 + cos(π · p)) / 2, with
    p = min(1, (t − warmup_steps) / (total_steps − warmup_steps)). So `total_steps` includes the warm-up.

    >>> [round(WarmupCosine(1.0, warmup_steps=2, total_steps=5)(t), 6) for t in range(7)]
    [0.0, 0.5, 1.0, 0.75, 0.25, 0.0, 0.0]
    """

    learning_rate: float = hyperparameter(at_least=0)
    warmup_steps: int = count()
    total_steps: int = count(at_least=1)
    end_lr: float = hyperparameter(0.0, at_least=0)
    start_lr: float = hyperparameter(0.0, at_least=0)

    def validate(self) -> None:
        _check_rates(self)
        if self.total_steps <= self.warmup_steps:
            raise InvalidValueError(
                f"WarmupCosine: total_steps includes the warm-up, so it must be above warmup_steps "
                f"({self.warmup_steps}), not {self.total_steps}."
            )

    def rate(self, t: int) -> float:
        if t < self.warmup_steps:
            return linear(self.start_lr, self.learning_rate, t / self.warmup_steps)
        return cosine(self.learning_rate, self.end_lr, _progress(t, self.warmup_steps, self.total_steps))


class WarmupStableDecay(Schedule):
    """A line from `start_lr` to `learning_rate`, which holds until a decay to `end_lr` in the last `decay_steps`.

    After the warm-up it is end_lr + (learning_rate − end_lr) · f(p), where p goes from 0 at t = total_steps −
    decay_steps to 1 at t = total_steps. f is 1 − p for "linear", (1 + cos(π · p)) / 2 for "cosine" and 1 − √p
    for "sqrt".

    >>> [WarmupStableDecay(1.0, warmup_steps=2, total_steps=6, decay_steps=2)(t) for t in range(8)]
    [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0, 0.0]
    """

    learning_rate: float = hyperparameter(at_least=0)
    warmup_steps: int = count()
    total_steps: int = count(at_least=1)
    decay_steps: int = count(at_least=1)
    end_lr: float = hyperparameter(0.0, at_least=0)
    start_lr: float = hyperparameter(0.0, at_least=0)
    decay: Literal["linear", "cosine", "sqrt"] = choice(*_DECAYS)

    def validate(self) -> None:
        _check_rates(self)
        if self.total_steps < self.warmup_steps + self.decay_steps:
            raise InvalidValueError(
                f"WarmupStableDecay: total_steps must be at least warmup_steps + decay_steps "
                f"({self.warmup_steps + self.decay_steps}), not {self.total_steps}."
            )

    def rate(self, t: int) -> float:
        if t < self.warmup_steps:
            return linear(self.start_lr, self.learning_rate, t / self.warmup_steps)
        progress = _progress(t, self.total_steps - self.decay_steps, self.total_steps)
        return _DECAYS[self.decay](self.learning_rate, self.end_lr, progress)


def _progress(t: int, begin: int, end: int) -> float:
    return (min(max(t, begin), end) - begin) / (end - begin)


def _check_rates(schedule: WarmupCosine | WarmupStableDecay) -> None:
    require_at_most(schedule, "start_lr", "learning_rate")
    require_at_most(schedule, "end_lr", "learning_rate")
    if schedule.start_lr and not schedule.warmup_steps:
        raise InvalidValueError(
            f"{type(schedule).__name__}: start_lr has no effect with warmup_steps=0. Leave it out, or add a warm-up."
        )
