"""Schedules that warm up and then decay."""

from __future__ import annotations

import math
from typing import Literal

from unistep._configurable import choice, count, hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.schedules._arguments import require_at_most
from unistep.schedules._base import Schedule
from unistep.schedules._curves import cosine, linear, root, saturated

_DECAYS = {"linear": linear, "cosine": cosine, "sqrt": root}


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
