"""Rules that divide by a moving average of squared gradients, without correcting its bias."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import State, Value, full_like, minimum, moving_average, sqrt, zeros_like
from unistep.optimizers._base import Optimizer, Rate
from unistep.optimizers._rules.terms import move_centered_moments, penalized, root, with_decay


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
