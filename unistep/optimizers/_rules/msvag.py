"""Adam's adaptation to the variance, without its taking of the sign."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep.maths import State, Value, minimum, where, zeros_like
from unistep.optimizers._base import Optimizer, Rate
from unistep.optimizers._rules.terms import decayed, move_centered_moments


class MSVAG(Optimizer):
    """Momentum, shortened where the gradient is noisy (Balles and Hennig, 2018), as in Chainer.

        M, V = the moving averages of g and g² with decay beta, each divided by 1 − betaᵗ
        ρ = min((1 − beta)(1 + betaᵗ) / ((1 + beta)(1 − betaᵗ)), 0.9999)
        w ← (1 − lr·weight_decay)·w − lr·M·M² / (M² + ρ·(V − M²) / (1 − ρ))         (0/0 is 0)

    The state holds M and V − M². Chainer subtracts the two averages, and its first step multiplies their
    rounding error by 10⁴. Its decay is not scaled by the rate.

    >>> import numpy as np
    >>> weight, optimizer = np.zeros(2), MSVAG(lr=0.1)
    >>> for grad in ([1.0, 1.0], [1.0, 0.0]):
    ...     _ = optimizer.apply_gradients([(np.array(grad), weight)])
    >>> weight.round(4)
    array([-0.2   , -0.1224])
    """

    lr: Rate = 0.1
    beta: float = hyperparameter(0.9, at_least=0, below=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        state.variance = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        power = self.beta**state.step
        newest = (1 - self.beta) / (1 - power)  # This gradient's share of an average that is already corrected.
        move_centered_moments(grad, state, 1 - newest)
        rho = minimum(newest * (1 + power) / (1 + self.beta), 0.9999)
        signal = state.mean**2
        factor = where(signal > 0, signal / (signal + rho / (1 - rho) * state.variance), 0)
        return decayed(weight, self.lr, self.weight_decay) - self.lr * state.mean * factor
