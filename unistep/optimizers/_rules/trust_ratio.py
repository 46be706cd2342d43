"""Rules for large batches, which size each tensor's step by that tensor's norm."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import Operand, State, Value, norm, where, zeros_like
from unistep.optimizers._base import Optimizer, Rate
from unistep.optimizers._rules.adam import AdamBase, adam_step
from unistep.optimizers._rules.terms import penalized, with_decay


def _trust_ratio(weight: Value, step: Value, coefficient: Operand = 1, eps: Operand = 0) -> Value:
    """1 where either norm is zero, so that a weight that starts at zero can leave it."""
    weight_norm, step_norm = norm(weight), norm(step)
    return where((weight_norm > 0) & (step_norm > 0), coefficient * weight_norm / (step_norm + eps), 1)


class Lamb(AdamBase):
    """Layer-wise adaptive Adam (You et al., 2020), as in `optax.lamb`. m and v are Adam's.

        u = (m / (1 − beta_1ᵗ)) / (√(v / (1 − beta_2ᵗ)) + eps) + weight_decay·w
        w ← w − lr·u·‖w‖ / ‖u‖                          (the ratio is 1 if either norm is 0)

    `decoupled_weight_decay` shrinks w first and keeps the decay out of u, as Keras does. `trust_ratio=False` leaves
    the ratio out, as Paddle does where there is no decay.

    >>> import numpy as np
    >>> weight = np.array([3.0, 4.0])
    >>> _ = Lamb(lr=0.1).apply_gradients([(np.array([7.0, 0.0]), weight)])
    >>> weight
    array([2.5, 4. ])
    """

    eps: float = 1e-6
    decoupled_weight_decay: bool = False
    trust_ratio: bool = True

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        step = adam_step(grad, state, 1, self.beta_1, self.beta_2, self.eps)
        weight, step = with_decay(weight, step, self.lr, self.weight_decay, self.decoupled_weight_decay)
        return weight - (self.lr * _trust_ratio(weight, step) if self.trust_ratio else self.lr) * step


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling (You et al., 2017), as in `optax.lars`.

        g ← g + weight_decay·w
        u = lr·g·trust_coefficient·‖w‖ / (‖g‖ + eps)    (the ratio is 1 if either norm is 0)
        b ← momentum·b + u
        w ← w − b                                       (with nesterov: w − u − momentum·b)

    `trust_ratio=False` leaves the ratio out, as is usual for biases and norms:
    `groups=[Group.no_decay(trust_ratio=False)]`. The paper divides by ‖g‖ + weight_decay·‖w‖, with the undecayed g.

    >>> import numpy as np
    >>> weight = np.array([3.0, 4.0])
    >>> _ = LARS(trust_coefficient=0.1).apply_gradients([(np.array([7.0, 0.0]), weight)])
    >>> weight
    array([2.5, 4. ])
    """

    lr: Rate = 1.0
    momentum: float = hyperparameter(0.9, at_least=0, at_most=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    trust_coefficient: float = hyperparameter(1e-3, above=0)
    eps: float = hyperparameter(0.0, at_least=0)
    nesterov: bool = False
    trust_ratio: bool = True

    def validate(self) -> None:
        if self.nesterov and not self.momentum:
            raise InvalidValueError(f"{type(self).__name__}: nesterov needs a momentum above 0.")

    def init(self, weight: Value, state: State) -> None:
        if self.momentum:
            state.velocity = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = penalized(grad, weight, self.weight_decay)
        ratio = _trust_ratio(weight, grad, self.trust_coefficient, self.eps) if self.trust_ratio else 1
        step = self.lr * ratio * grad
        if self.momentum:
            state.velocity = self.momentum * state.velocity + step
            step = step + self.momentum * state.velocity if self.nesterov else state.velocity
        return weight - step
