"""A rule that treats a weight as a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unistep._configurable import checked, choice, count, hyperparameter
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError
from unistep.maths import State, Value, maximum, moving_average, norm, zeros_like
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rules.adam import adam_step
from unistep.optimizers._rules.terms import decayed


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
