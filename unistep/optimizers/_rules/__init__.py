"""The update rules, one family a file, and here the terms that several of them share. Maths only."""

from __future__ import annotations

from unistep.maths import Operand, State, Value, sqrt


def penalized(grad: Value, weight: Value, weight_decay: float) -> Value:
    """Coupled weight decay: the gradient with that of an L2 penalty added."""
    return grad + weight_decay * weight if weight_decay else grad


def decayed(weight: Value, lr: Operand, weight_decay: float) -> Value:
    """Decoupled weight decay: the weight, shrunk."""
    return (1 - lr * weight_decay) * weight if weight_decay else weight


def with_decay(weight: Value, grad: Value, lr: Operand, weight_decay: float, decoupled: bool) -> tuple[Value, Value]:
    """The weight and the gradient, with the decay in one or the other."""
    if decoupled:
        return decayed(weight, lr, weight_decay), grad
    return weight, penalized(grad, weight, weight_decay)


def root(squares: Value, eps: float, eps_in_root: bool) -> Value:
    """√squares, kept away from zero."""
    return sqrt(squares + eps) if eps_in_root else sqrt(squares) + eps


def move_centered_moments(grad: Value, state: State, decay: Operand) -> None:
    """Move `state.mean`, the moving average of g, and `state.variance`, that of g² less the squared mean.

    Taking the difference of the two averages would cancel on a steady gradient and can come out negative.
    Welford's recurrence gives the same number as a sum of squares.
    """
    deviation = grad - state.mean
    state.mean = state.mean + (1 - decay) * deviation
    state.variance = decay * state.variance + decay * (1 - decay) * deviation**2
