"""A rule that averages its iterates instead of decaying its rate."""

from __future__ import annotations

from unistep._configurable import count, hyperparameter
from unistep.maths import State, Value, maximum, minimum, moving_average, sqrt, where, zeros_like
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Rate
from unistep.optimizers._rules.terms import penalized


class ScheduleFreeAdamW(AveragingOptimizer):
    """Schedule-free AdamW (Defazio et al., 2024), as in `schedulefree.AdamWScheduleFree`.

        γ = lr·min(1, t / warmup_steps)
        v ← beta_2·v + (1 − beta_2)·g²
        z ← z − γ·(g / (√(v / (1 − beta_2ᵗ)) + eps) + weight_decay·w)       (z starts at w)
        x = the average of every z so far, weighted by t^r·(the largest γ so far)^weight_lr_power
        w ← beta_1·x + (1 − beta_1)·z

    Training takes gradients at w, but the result is x: evaluate and export inside `averaged_weights()`. The
    package's `eval()` and `train()` convert back and forth, which rounds the weights each time.

    >>> import numpy as np
    >>> weight, optimizer = np.zeros(1), ScheduleFreeAdamW(lr=1.0)
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(np.ones(1), weight)])
    >>> with optimizer.averaged_weights():
    ...     weight.round(6)
    array([-1.5])
    >>> weight.round(6)
    array([-1.55])
    """

    lr: Rate = 2.5e-3
    beta_1: float = hyperparameter(0.9, above=0, below=1)
    beta_2: float = hyperparameter(0.999, at_least=0, below=1)
    eps: float = hyperparameter(1e-8, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    warmup_steps: int = count(0)
    r: float = hyperparameter(0.0, at_least=0)
    weight_lr_power: float = hyperparameter(2.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.iterate = weight
        state.variance = zeros_like(weight)
        state.max_lr = 0.0
        state.total_share = 0.0
        # x is not stored but recovered from w and z, which takes the beta_1 that mixed them, even after a change.
        state.mixture = self.beta_1

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        lr = self.lr * minimum(state.step / self.warmup_steps, 1) if self.warmup_steps else self.lr
        state.max_lr = maximum(state.max_lr, lr)
        share = state.step**self.r * state.max_lr**self.weight_lr_power
        state.total_share = state.total_share + share
        of_old_average = self.beta_1 * (1 - where(state.total_share > 0, share / state.total_share, 0))

        state.variance = moving_average(state.variance, grad**2, self.beta_2)
        root = sqrt(1 - self.beta_2**state.step)
        step = penalized(root * grad / (sqrt(state.variance) + self.eps * root), weight, self.weight_decay)
        move = (1 - of_old_average / state.mixture) * (state.iterate - weight) - (1 - of_old_average) * lr * step
        state.iterate = state.iterate - lr * step
        state.mixture = self.beta_1
        return weight + move

    def average(self, weight: Value, state: State) -> Value:
        return weight + (1 - 1 / state.mixture) * (state.iterate - weight)

    def _averaging_rate(self, step: int) -> float:
        # z's share in x, with the sum of the shares taken as an integral.
        warm, power = min(step, self.warmup_steps), self.weight_lr_power
        share = min(1, (self.r + 1) / (step - warm * (warm / step) ** self.r * power / (self.r + power + 1)))
        return float(share / (1 - self.beta_1 + self.beta_1 * share))
