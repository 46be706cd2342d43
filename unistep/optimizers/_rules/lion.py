"""A rule whose steps all have one size."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep.maths import State, Value, moving_average, sign, zeros_like
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rules.terms import decayed


class Lion(Optimizer):
    """Evolved sign momentum (Chen et al., 2023), as in `keras.optimizers.Lion`.

        w ← (1 − lr·weight_decay)·w − lr·sign(beta_1·m + (1 − beta_1)·g)
        m ← beta_2·m + (1 − beta_2)·g

    The paper advises a rate 3 to 10 times smaller than AdamW's. optax defaults to a decay of 0.001.

    >>> import numpy as np
    >>> weight = np.zeros(3)
    >>> _ = Lion(lr=0.1).apply_gradients([(np.array([5.0, 0.0, -1e-9]), weight)])
    >>> weight
    array([-0.1,  0. ,  0.1])
    """

    beta_1: float = hyperparameter(0.9, above=0, below=1)
    beta_2: float = hyperparameter(0.99, at_least=0, below=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        direction = sign(moving_average(state.mean, grad, self.beta_1))
        state.mean = moving_average(state.mean, grad, self.beta_2)
        return decayed(weight, self.lr, self.weight_decay) - self.lr * direction
