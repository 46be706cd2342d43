"""Rules that treat a weight as a whole, through its norm or as a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unistep._configurable import checked, choice, count, hyperparameter
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError
from unistep.maths import (
    Operand,
    State,
    Value,
    maximum,
    mean,
    minimum,
    moving_average,
    norm,
    sqrt,
    where,
    zeros,
    zeros_like,
)
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rule import Rate
from unistep.optimizers._rules import decayed, penalized, with_decay
from unistep.optimizers._rules.adam import AdamBase, adam_step

_MACHINE_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}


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


def _three_numbers(name: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list):
        raise InvalidTypeError(f"{name} must be a tuple of three numbers, not {value!r}.")
    if len(value) != 3:
        raise InvalidValueError(f"{name} must hold three numbers, not {len(value)}.")
    return tuple(checks.number(name, each) for each in value)


class Muon(Optimizer):
    """Momentum, orthogonalized by Newton-Schulz iteration (Jordan et al., 2024), as in `torch.optim.Muon`.

        m ← momentum·m + (1 − momentum)·g
        X = momentum·m + (1 − momentum)·g               (without nesterov: m)
        X ← X / max(‖X‖, eps)
        X ← a·X + (b·XXᵀ + c·(XXᵀ)²)·X                  (ns_steps times; a, b, c are ns_coefficients)
        w ← (1 − lr·weight_decay)·w − lr·k·X

    In torch's layout, k is √max(1, rows / columns), or 0.2·√max(rows, columns) with
    `adjust_lr_fn="match_rms_adamw"`. A weight that is not a matrix gets AdamW, with the same rate and decay and
    with `beta_1`, `beta_2` and `adamw_eps`. So does a matrix in a `Group(..., adamw=True)`, which is usual for
    embeddings and the output layer.

    torch refuses weights that are not matrices, and iterates in bfloat16 where this uses float32 or float64.

    >>> import numpy as np
    >>> weight = np.zeros((2, 2))
    >>> _ = Muon(lr=1.0).apply_gradients([(np.diag([100.0, 1.0]), weight)])
    >>> weight.diagonal().round(1)  # Both directions move about as far.
    array([-0.7, -0.7])
    """

    weight_decay: float = hyperparameter(0.1, at_least=0)
    momentum: float = hyperparameter(0.95, at_least=0, below=1)
    nesterov: bool = True
    ns_coefficients: Sequence[float] = checked((3.4445, -4.775, 2.0315), _three_numbers)
    eps: float = hyperparameter(1e-7, above=0)
    ns_steps: int = count(5, at_least=1)
    adjust_lr_fn: str = choice("original", "match_rms_adamw")
    adamw: bool = False
    beta_1: float = hyperparameter(0.9, at_least=0, below=1)
    beta_2: float = hyperparameter(0.999, at_least=0, below=1)
    adamw_eps: float = hyperparameter(1e-8, above=0)

    def validate(self) -> None:
        if self.nesterov and not self.momentum:
            raise InvalidValueError(f"{type(self).__name__}: nesterov needs a momentum above 0. Pass nesterov=False.")

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        if self._takes_adamw(weight):
            state.variance = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight = decayed(weight, self.lr, self.weight_decay)
        if self._takes_adamw(weight):
            return weight - adam_step(grad, state, self.lr, self.beta_1, self.beta_2, self.adamw_eps)
        state.mean = moving_average(state.mean, grad, self.momentum)
        step = moving_average(state.mean, grad, self.momentum) if self.nesterov else state.mean
        rows, columns = weight.shape
        # The products are as large as the number of rows squared, so a tall matrix is turned on its side.
        step = self._orthogonalized(step.T).T if rows > columns else self._orthogonalized(step)
        scale = max(1, rows / columns) if self.adjust_lr_fn == "original" else 0.2**2 * max(rows, columns)
        return weight - self.lr * math.sqrt(scale) * step

    def _takes_adamw(self, weight: Value) -> bool:
        return self.adamw or weight.ndim != 2 or not weight.size

    def _orthogonalized(self, matrix: Value) -> Value:
        a, b, c = self.ns_coefficients
        matrix = matrix / maximum(norm(matrix), self.eps)
        for _ in range(self.ns_steps):
            gram = matrix @ matrix.T
            matrix = a * matrix + (b * gram + c * (gram @ gram)) @ matrix
        return matrix
