"""Adam and AdamW, and what the rules that keep their two moving averages share."""

from __future__ import annotations

from unistep._configurable import choice, hyperparameter
from unistep.maths import Operand, State, Value, maximum, moving_average, sqrt, zeros_like
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rules.terms import decayed, penalized

_CORRECTIONS = ("moments", "rate", "none")


def move_moments(grad: Value, state: State, beta_1: float, beta_2: float, amsgrad: bool = False) -> Value:
    """Move `state.mean` and `state.variance`, and give the variance to divide by."""
    state.mean = moving_average(state.mean, grad, beta_1)
    state.variance = variance = moving_average(state.variance, grad**2, beta_2)
    if amsgrad:
        state.max_variance = variance = maximum(state.max_variance, variance)
    return variance


def adam_step(
    grad: Value,
    state: State,
    lr: Operand,
    beta_1: float,
    beta_2: float,
    eps: float,
    amsgrad: bool = False,
    bias_correction: str = "moments",
) -> Value:
    """Move `state.mean` and `state.variance`, and give lr·(m/c1) / (√(v/c2) + eps), or one of its variants."""
    variance = move_moments(grad, state, beta_1, beta_2, amsgrad)
    if bias_correction == "none":
        return lr * state.mean / (sqrt(variance) + eps)
    # Both bias corrections are folded into scalars, which leaves one root and one division an element.
    root = sqrt(1 - beta_2**state.step)
    numerator = lr * root / (1 - beta_1**state.step) * state.mean
    return numerator / (sqrt(variance) + (eps * root if bias_correction == "moments" else eps))


class AdamBase(Optimizer):
    """Adam's hyperparameters and its two moving averages."""

    beta_1: float = hyperparameter(0.9, at_least=0, below=1)
    beta_2: float = hyperparameter(0.999, at_least=0, below=1)
    eps: float = hyperparameter(1e-8, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        state.variance = zeros_like(weight)


class AmsgradBase(AdamBase):
    """Adds the largest variance so far, if `amsgrad` asks for it."""

    amsgrad: bool = False

    def init(self, weight: Value, state: State) -> None:
        super().init(weight, state)
        if self.amsgrad:
            state.max_variance = zeros_like(weight)


class Adam(AmsgradBase):
    """Adam (Kingma and Ba, 2015), as in `torch.optim.Adam`.

        g ← g + weight_decay·w
        m ← beta_1·m + (1 − beta_1)·g
        v ← beta_2·v + (1 − beta_2)·g²
        w ← w − lr·(m / (1 − beta_1ᵗ)) / (√(v / (1 − beta_2ᵗ)) + eps)

    `amsgrad` divides by the largest v so far (Reddi et al., 2018).

    `bias_correction="rate"` corrects the rate and adds eps to the uncorrected √v, as Keras and MindSpore do. That
    takes smaller early steps on small gradients. "none" corrects nothing.

    With `lazy`, a sparse gradient moves only its own rows of w, m and v. t still counts every update.

    >>> import numpy as np
    >>> weight = np.zeros(2)
    >>> _ = Adam(lr=0.1).apply_gradients([(np.array([5.0, -0.5]), weight)])
    >>> weight.round(6)
    array([-0.1,  0.1])
    """

    lazy: bool = False
    bias_correction: str = choice(*_CORRECTIONS)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = penalized(grad, weight, self.weight_decay)
        return weight - adam_step(
            grad, state, self.lr, self.beta_1, self.beta_2, self.eps, self.amsgrad, self.bias_correction
        )

    def _updates_rows_only(self) -> bool:
        return self.lazy


class AdamW(AmsgradBase):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in `torch.optim.AdamW`.

        w ← (1 − lr·weight_decay)·w, then Adam's step on the undecayed gradient

    `bias_correction` is as in `Adam`: Keras's AdamW has "rate", and MindSpore's `AdamWeightDecay` has "none".

    >>> import numpy as np
    >>> weight = np.ones(1)
    >>> _ = AdamW(lr=0.1, weight_decay=0.1).apply_gradients([(np.zeros(1), weight)])
    >>> weight
    array([0.99])
    """

    weight_decay: float = 0.01
    bias_correction: str = choice(*_CORRECTIONS)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight = decayed(weight, self.lr, self.weight_decay)
        return weight - adam_step(
            grad, state, self.lr, self.beta_1, self.beta_2, self.eps, self.amsgrad, self.bias_correction
        )
