"""Rules that divide by the sum of all squared gradients so far."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import State, Value, clamp, full_like, sqrt, where, zeros_like
from unistep.optimizers._base import Optimizer, Rate
from unistep.optimizers._rules.terms import root, with_decay


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011), as in `torch.optim.Adagrad`.

        g ← g + weight_decay·w
        s ← s + g²                                      (s starts at initial_accumulator_value)
        w ← w − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    With `lazy`, a sparse gradient moves only its own rows. `eps_in_root` divides by √(s + eps), as Keras and
    MindSpore do. `decoupled_weight_decay` takes AdamW's decay, as Keras does.

    >>> import numpy as np
    >>> weight, optimizer = np.zeros(1), Adagrad(lr=1.0)
    >>> for grad in (3.0, 4.0):
    ...     _ = optimizer.apply_gradients([(np.array([grad]), weight)])
    >>> weight.round(6)
    array([-1.8])
    """

    lr: Rate = 1e-2
    initial_accumulator_value: float = hyperparameter(0.0, at_least=0)
    eps: float = hyperparameter(1e-10, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    lr_decay: float = hyperparameter(0.0, at_least=0)
    lazy: bool = False
    decoupled_weight_decay: bool = False
    eps_in_root: bool = False

    def init(self, weight: Value, state: State) -> None:
        state.sum_of_squares = full_like(weight, self.initial_accumulator_value)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        state.sum_of_squares = state.sum_of_squares + grad**2
        rate = self.lr / (1 + (state.step - 1) * self.lr_decay)
        return weight - rate * grad / root(state.sum_of_squares, self.eps, self.eps_in_root)

    def _updates_rows_only(self) -> bool:
        return self.lazy


class Ftrl(Optimizer):
    """Follow the regularized leader (McMahan et al., 2013), as in `keras.optimizers.Ftrl`.

        g ← g + weight_decay·w
        s′ = s + g²                                     (s starts at initial_accumulator_value)
        z ← z + g + 2·l2_shrinkage·w − (s′^−lr_power − s^−lr_power)·w / lr
        w ← (clamp(z, −l1, l1) − z) / ((s′^−lr_power + beta) / lr + 2·l2)

    It solves for w from z, so it forgets most of the starting weights: a zero first gradient gives w = 0.
    A rate of 0 leaves w, s and z alone, where Keras gives NaN. The decay is TensorLayerX's;
    `decoupled_weight_decay` gives Keras's.

    >>> import numpy as np
    >>> weight = np.zeros(2)
    >>> optimizer = Ftrl(lr=1.0, initial_accumulator_value=0, l1_regularization_strength=1.0)
    >>> _ = optimizer.apply_gradients([(np.array([0.5, 4.0]), weight)])
    >>> weight
    array([ 0.  , -0.75])
    """

    lr_power: float = hyperparameter(-0.5, at_most=0)
    initial_accumulator_value: float = hyperparameter(0.1, at_least=0)
    l1_regularization_strength: float = hyperparameter(0.0, at_least=0)
    l2_regularization_strength: float = hyperparameter(0.0, at_least=0)
    beta: float = hyperparameter(0.0, at_least=0)
    l2_shrinkage_regularization_strength: float = hyperparameter(0.0, at_least=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    decoupled_weight_decay: bool = False

    def validate(self) -> None:
        if not self.lr_power and self.initial_accumulator_value != Ftrl.initial_accumulator_value:
            raise InvalidValueError(
                f"{type(self).__name__}: initial_accumulator_value has no effect with lr_power=0. Leave it out."
            )
        if self.state_dtype is not None:
            raise InvalidValueError(
                f"{type(self).__name__} solves for the weights from its state, so state_dtype={self.state_dtype!r} "
                "would round the weights themselves at every update. Leave it out."
            )

    def init(self, weight: Value, state: State) -> None:
        state.sum_of_squares = full_like(weight, self.initial_accumulator_value)
        state.linear = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        moves = self.lr > 0
        inverse_lr = where(moves, 1 / self.lr, 0)
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        grad = moves * grad
        before = self._curvature(state.sum_of_squares)
        state.sum_of_squares = state.sum_of_squares + grad**2
        after = self._curvature(state.sum_of_squares)
        pull = moves * 2 * self.l2_shrinkage_regularization_strength - inverse_lr * (after - before)
        state.linear = state.linear + (grad + pull * weight)
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        quadratic = inverse_lr * after + (inverse_lr * self.beta + 2 * l2)
        solved = where(quadratic > 0, (clamp(state.linear, -l1, l1) - state.linear) / quadratic, 0)
        return where(moves, solved, weight)

    def _curvature(self, sum_of_squares: Value) -> Value:
        return sqrt(sum_of_squares) if self.lr_power == -0.5 else sum_of_squares**-self.lr_power
