"""A rule whose state is much smaller than its weights."""

from __future__ import annotations

import math

from unistep._configurable import hyperparameter
from unistep.maths import State, Value, maximum, mean, minimum, moving_average, norm, sqrt, zeros, zeros_like
from unistep.optimizers._base import Optimizer, Rate
from unistep.optimizers._rules.terms import decayed

_MACHINE_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}


def _root_mean_square(x: Value) -> Value:
    return norm(x) / math.sqrt(x.size or 1)


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), as in `torch.optim.Adafactor`. Averages decay by 1 − t^beta_2_decay.

        R, C = moving averages of g²'s means along its last axis and along the one before
        v = R·C / max(mean(R), eps)                     (with fewer than two axes: the moving average of g²)
        u = g / √max(v, eps²)
        a = min(lr, 1/√t)·max(min_scale, rms(w))
        w ← (1 − lr·weight_decay)·w − a·u / max(1, rms(u) / clip_threshold)

    The axes are those of torch's layout. `eps=None` is the machine epsilon of the arithmetic type. torch spells
    the arguments `beta2_decay`, `eps=(eps, min_scale)` and `d`. The paper adds eps to g² instead.

    >>> import numpy as np
    >>> weight, optimizer = np.full((100, 200), 2.0), Adafactor()
    >>> _ = optimizer.apply_gradients([(np.ones((100, 200)), weight)])
    >>> weight[0, :2]
    array([1.98, 1.98])
    >>> [entry.shape for entry in optimizer.state_dict()["weights"]["weight_0"]["state"].values()]
    [(100, 1), (1, 200)]
    """

    lr: Rate = 1e-2
    beta_2_decay: float = hyperparameter(-0.8, at_most=0)
    eps: float | None = hyperparameter(None, above=0)
    min_scale: float = hyperparameter(1e-3, at_least=0)
    clip_threshold: float = hyperparameter(1.0, at_least=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        if weight.ndim < 2:
            state.variance = zeros_like(weight)
        else:
            *batch, rows, columns = weight.shape
            state.row_variance = zeros((*batch, rows, 1))
            state.column_variance = zeros((*batch, 1, columns))

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        eps = _MACHINE_EPSILON[weight.dtype] if self.eps is None else self.eps
        decay, squares = 1 - state.step**self.beta_2_decay, grad**2
        if weight.ndim < 2:
            state.variance = variance = moving_average(state.variance, squares, decay)
        else:
            state.row_variance = moving_average(state.row_variance, mean(squares, -1), decay)
            state.column_variance = moving_average(state.column_variance, mean(squares, -2), decay)
            variance = state.row_variance / maximum(mean(state.row_variance, -2), eps) * state.column_variance
        # The floor comes after the root, because the paper's eps of 1e-30 has no square in float32.
        step = grad / maximum(sqrt(variance), eps)
        rate = minimum(self.lr, 1 / sqrt(state.step)) * maximum(_root_mean_square(weight), self.min_scale)
        clipping = maximum(_root_mean_square(step) / self.clip_threshold, 1)
        return decayed(weight, self.lr, self.weight_decay) - rate / clipping * step
