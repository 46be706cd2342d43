"""Rules that keep at most a momentum: gradient descent and its variants, and Lion."""

from __future__ import annotations

from unistep._configurable import hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import State, Value, moving_average, sign, where, zeros_like
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rule import Rate
from unistep.optimizers._rules import decayed, penalized, with_decay


class SGD(Optimizer):
    """Stochastic gradient descent, as in `torch.optim.SGD`.

        g ← g + weight_decay·w
        b ← momentum·b + (1 − dampening)·g      (b ← g the first time)
        w ← w − lr·b                            (with nesterov: w − lr·(g + momentum·b))

    For Keras's rule, `decoupled_weight_decay` takes AdamW's decay, and `lr_in_momentum` multiplies g by the rate
    rather than b, which differs once the rate changes.

    >>> import numpy as np
    >>> weight = np.array([1.0, 2.0])
    >>> _ = SGD(lr=0.1).apply_gradients([(np.ones(2), weight)])
    >>> weight
    array([0.9, 1.9])
    """

    momentum: float = hyperparameter(0.0, at_least=0, at_most=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    nesterov: bool = False
    dampening: float = hyperparameter(0.0, at_least=0, at_most=1)
    decoupled_weight_decay: bool = False
    lr_in_momentum: bool = False

    def validate(self) -> None:
        name = type(self).__name__
        if not self.momentum and (self.nesterov or self.dampening or self.lr_in_momentum):
            raise InvalidValueError(f"{name}: nesterov, dampening and lr_in_momentum need a momentum above 0.")
        if self.nesterov and self.dampening:
            raise InvalidValueError(f"{name}: nesterov needs dampening=0.")

    def init(self, weight: Value, state: State) -> None:
        if self.momentum:
            state.velocity = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)
        grad = self.lr * grad if self.lr_in_momentum else grad
        if self.momentum:
            push = where(state.step > 1, 1 - self.dampening, 1) * grad if self.dampening else grad
            state.velocity = self.momentum * state.velocity + push
            grad = grad + self.momentum * state.velocity if self.nesterov else state.velocity
        return weight - (grad if self.lr_in_momentum else self.lr * grad)


class Momentum(SGD):
    """`SGD` with a momentum of 0.9, and its arguments in TensorLayerX's order.

    >>> import numpy as np
    >>> weight, optimizer = np.zeros(1), Momentum(lr=0.1)
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(np.ones(1), weight)])
    >>> weight
    array([-0.29])
    """

    _order = ("lr", "momentum", "nesterov", "weight_decay")

    momentum: float = 0.9


class NesterovAG(Optimizer):
    """Nesterov's accelerated gradient in the form of Bengio et al. (2013), as in Chainer.

        g ← g + weight_decay·w
        b ← momentum·b − lr·g
        w ← w + momentum²·b − (1 + momentum)·lr·g

    The last line takes the new b, as Chainer does, so this is not `SGD(nesterov=True)`, which is torch's.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = NesterovAG(lr=0.1).apply_gradients([(np.ones(1), weight)])
    >>> weight
    array([-0.271])
    """

    lr: Rate = 0.01
    momentum: float = hyperparameter(0.9, at_least=0, at_most=1)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.velocity = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        push = self.lr * penalized(grad, weight, self.weight_decay)
        state.velocity = self.momentum * state.velocity - push
        return weight + (self.momentum**2 * state.velocity - (1 + self.momentum) * push)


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
