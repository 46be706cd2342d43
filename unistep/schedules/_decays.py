"""Schedules that fall from their first rate, in jumps or smoothly."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from functools import partial

from unistep._configurable import count, hyperparameter
from unistep._utils import checks
from unistep.schedules._arguments import increasing_counts, list_of, require_one_more
from unistep.schedules._base import Schedule
from unistep.schedules._curves import blend, saturated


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
    """values[n], where n is the number of boundaries that are at most t.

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
