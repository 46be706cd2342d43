"""Rules that scale each element by its squared gradients, in the line of Adagrad and RMSprop."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import State, Value, clamp, full_like, minimum, moving_average, sqrt, where, zeros_like
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rule import Rate, lazy_flag
from unistep.optimizers._rules import decayed, move_centered_moments, penalized, root, with_decay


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
    lazy: bool = lazy_flag()
    decoupled_weight_decay: bool = False
    eps_in_root: bool = False

    def init(self, weight: Value, state: State) -> None:
        state.sum_of_squares = full_like(weight, self.initial_accumulator_value)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        state.sum_of_squares = state.sum_of_squares + grad**2
        rate = self.lr / (1 + (state.step - 1) * self.lr_decay)
        return weight - rate * grad / root(state.sum_of_squares, self.eps, self.eps_in_root)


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


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012), as in `torch.optim.RMSprop`, which calls rho `alpha`.

        g ← g + weight_decay·w
        v ← rho·v + (1 − rho)·g²
        m ← rho·m + (1 − rho)·g                         (if centered; else m = 0)
        b ← momentum·b + g / (√(v − m²) + eps)
        w ← w − lr·b

    The state holds v − m² itself, so rounding cannot make it negative.

    The last four arguments give other frameworks' rules. `decoupled_weight_decay` takes AdamW's decay, `eps_in_root`
    divides by √(v − m² + eps), `lr_in_momentum` multiplies g by the rate rather than b, and v starts at
    `initial_variance`.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = RMSprop(lr=0.01).apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.1])
    """

    lr: Rate = 1e-2
    rho: float = hyperparameter(0.99, at_least=0, below=1)
    momentum: float = hyperparameter(0.0, at_least=0, at_most=1)
    eps: float = hyperparameter(1e-8, above=0)
    centered: bool = False
    weight_decay: float = hyperparameter(0.0, at_least=0)
    decoupled_weight_decay: bool = False
    eps_in_root: bool = False
    lr_in_momentum: bool = False
    initial_variance: float = hyperparameter(0.0, at_least=0)

    def validate(self) -> None:
        if self.lr_in_momentum and not self.momentum:
            raise InvalidValueError(f"{type(self).__name__}: lr_in_momentum needs a momentum above 0.")
        if self.initial_variance and not self.rho:
            raise InvalidValueError(f"{type(self).__name__}: initial_variance needs a rho above 0.")
        if self.centered and not self.rho:
            raise InvalidValueError(f"{type(self).__name__}: centered needs a rho above 0, or the variance is 0.")

    def init(self, weight: Value, state: State) -> None:
        state.variance = full_like(weight, self.initial_variance) if self.initial_variance else zeros_like(weight)
        if self.centered:
            state.mean = zeros_like(weight)
        if self.momentum:
            state.velocity = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        if self.centered:
            move_centered_moments(grad, state, self.rho)
        else:
            state.variance = moving_average(state.variance, grad**2, self.rho)
        step = (self.lr * grad if self.lr_in_momentum else grad) / root(state.variance, self.eps, self.eps_in_root)
        if self.momentum:
            state.velocity = step = self.momentum * state.velocity + step
        return weight - (step if self.lr_in_momentum else self.lr * step)


class RMSpropGraves(Optimizer):
    """The centered RMSprop of Graves (2013), as in Chainer, which calls rho `alpha`.

        g ← g + weight_decay·w
        v ← rho·v + (1 − rho)·g²
        m ← rho·m + (1 − rho)·g
        b ← momentum·b − lr·g / √(v − m² + eps)
        w ← w + b

    Unlike `RMSprop(centered=True)`, it has eps inside the root and the rate inside b. The state holds v − m².

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = RMSpropGraves(lr=0.1, rho=0.5, eps=0.75).apply_gradients([(np.ones(1), weight)])
    >>> weight
    array([-0.1])
    """

    lr: Rate = 1e-4
    rho: float = hyperparameter(0.95, above=0, below=1)
    momentum: float = hyperparameter(0.9, at_least=0, at_most=1)
    eps: float = hyperparameter(1e-4, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        state.variance = zeros_like(weight)
        state.velocity = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = penalized(grad, weight, self.weight_decay)
        move_centered_moments(grad, state, self.rho)
        state.velocity = self.momentum * state.velocity - self.lr * grad / sqrt(state.variance + self.eps)
        return weight + state.velocity


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012), as in `torch.optim.Adadelta`.

        g ← g + weight_decay·w
        v ← rho·v + (1 − rho)·g²
        d = g·√((u + eps) / (v + eps))
        u ← rho·u + (1 − rho)·d²
        w ← w − lr·d

    The paper has no rate, which is lr=1. TensorLayerX defaults to a rate of 0.001. `decoupled_weight_decay` takes
    AdamW's decay, as Keras does.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = Adadelta().apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.003162])
    """

    lr: Rate = 1.0
    rho: float = hyperparameter(0.9, at_least=0, below=1)
    eps: float = hyperparameter(1e-6, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    decoupled_weight_decay: bool = False

    def init(self, weight: Value, state: State) -> None:
        state.variance = zeros_like(weight)
        state.step_variance = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        state.variance = moving_average(state.variance, grad**2, self.rho)
        step = grad * sqrt((state.step_variance + self.eps) / (state.variance + self.eps))
        state.step_variance = moving_average(state.step_variance, step**2, self.rho)
        return weight - self.lr * step


class SMORMS3(Optimizer):
    """RMSprop in which each element adapts the length n of its own averages (Funk, 2015), as in Chainer.

        g ← g + weight_decay·w
        m ← (n·m + g) / (n + 1)                         (n starts at 1)
        v ← (n·v + g²) / (n + 1)
        x = m² / (v + eps)
        w ← w − g·min(x, lr) / (√v + eps)
        n ← 1 + n·(1 − x)

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = SMORMS3(lr=0.1).apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.141421])
    """

    eps: float = hyperparameter(1e-16, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        state.variance = zeros_like(weight)
        state.memory = full_like(weight, 1)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = penalized(grad, weight, self.weight_decay)
        share = 1 / (state.memory + 1)
        state.mean = state.mean + share * (grad - state.mean)
        state.variance = state.variance + share * (grad**2 - state.variance)
        signal = state.mean**2 / (state.variance + self.eps)
        state.memory = 1 + state.memory * (1 - signal)
        return weight - grad * minimum(signal, self.lr) / (sqrt(state.variance) + self.eps)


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
