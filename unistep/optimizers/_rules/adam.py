"""Adam, AdamW, and the rules that vary them."""

from __future__ import annotations

from unistep._configurable import choice, count, hyperparameter
from unistep._utils.errors import InvalidValueError
from unistep.maths import (
    Operand,
    State,
    Value,
    clamp,
    exp,
    log,
    maximum,
    minimum,
    moving_average,
    sqrt,
    where,
    zeros_like,
)
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Optimizer
from unistep.optimizers._rule import Rate, lazy_flag
from unistep.optimizers._rules import decayed, penalized, with_decay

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

    lazy: bool = lazy_flag()
    bias_correction: str = choice(*_CORRECTIONS)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = penalized(grad, weight, self.weight_decay)
        step = adam_step(grad, state, self.lr, self.beta_1, self.beta_2, self.eps, self.amsgrad, self.bias_correction)
        return weight - step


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
        step = adam_step(grad, state, self.lr, self.beta_1, self.beta_2, self.eps, self.amsgrad, self.bias_correction)
        return weight - step


class _EitherDecay(AdamBase):
    decoupled_weight_decay: bool = False

    def _with_decay(self, weight: Value, grad: Value) -> tuple[Value, Value]:
        return with_decay(weight, grad, self.lr, self.weight_decay, self.decoupled_weight_decay)


class Adamax(_EitherDecay):
    """Adam with the infinity norm (Kingma and Ba, 2015), as in `torch.optim.Adamax`.

        g ← g + weight_decay·w
        m ← beta_1·m + (1 − beta_1)·g
        u ← max(beta_2·u, |g| + eps)
        w ← w − lr·m / ((1 − beta_1ᵗ)·u)

    `eps_placement="peak"` adds eps to beta_2·u instead, as Paddle does, and "denominator" divides by u + eps, as
    Keras and MindSpore do. The decay is Adam's, or AdamW's with `decoupled_weight_decay`.

    >>> import numpy as np
    >>> weight = np.zeros(2)
    >>> _ = Adamax(lr=0.1).apply_gradients([(np.array([5.0, -0.5]), weight)])
    >>> weight.round(6)
    array([-0.1,  0.1])
    """

    lr: Rate = 2e-3
    eps_placement: str = choice("gradient", "peak", "denominator")

    def init(self, weight: Value, state: State) -> None:
        state.mean = zeros_like(weight)
        state.peak = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = self._with_decay(weight, grad)
        state.mean = moving_average(state.mean, grad, self.beta_1)
        state.peak = maximum(self._padded("peak", self.beta_2 * state.peak), self._padded("gradient", abs(grad)))
        return weight - self.lr / (1 - self.beta_1**state.step) * state.mean / self._padded("denominator", state.peak)

    def _padded(self, place: str, value: Value) -> Value:
        return value + self.eps if place == self.eps_placement else value


class Nadam(_EitherDecay):
    """Adam with Nesterov momentum (Dozat, 2016), as in `torch.optim.NAdam`. m and v are Adam's.

        μₜ = beta_1·(1 − 0.96^(t·momentum_decay) / 2)
        P ← P·μₜ                                        (P starts at 1)
        n = μₜ₊₁·m / (1 − P·μₜ₊₁) + (1 − μₜ)·g / (1 − P)
        w ← w − lr·n / (√(v / (1 − beta_2ᵗ)) + eps)

    The decay is Adam's, or AdamW's with `decoupled_weight_decay`. Keras's rule is `momentum_decay=1`.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = Nadam(lr=0.1).apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.105645])
    """

    _order = ("lr", "beta_1", "beta_2", "eps", "weight_decay", "momentum_decay")

    lr: Rate = 2e-3
    beta_1: float = hyperparameter(0.9, above=0, below=1)
    momentum_decay: float = hyperparameter(4e-3, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        super().init(weight, state)
        state.momentum_product = 1.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = self._with_decay(weight, grad)
        variance = move_moments(grad, state, self.beta_1, self.beta_2)
        momentum, following = (
            self.beta_1 * (1 - 0.5 * 0.96 ** (step * self.momentum_decay)) for step in (state.step, state.step + 1)
        )
        state.momentum_product = product = state.momentum_product * momentum
        root = sqrt(1 - self.beta_2**state.step)
        of_mean = self.lr * root * following / (1 - product * following)
        of_grad = self.lr * root * (1 - momentum) / (1 - product)
        return weight - (of_mean * state.mean + of_grad * grad) / (sqrt(variance) + self.eps * root)


class RAdam(_EitherDecay):
    """Rectified Adam (Liu et al., 2020), as in `torch.optim.RAdam`. m and v are Adam's.

        ρ∞ = 2 / (1 − beta_2) − 1
        ρ = ρ∞ − 2t·beta_2ᵗ / (1 − beta_2ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        w ← w − lr·m / (1 − beta_1ᵗ) · (r·√(1 − beta_2ᵗ) / (√v + eps) if ρ > 5, else 1)

    The decay is Adam's, or AdamW's with `decoupled_weight_decay`. The paper rectifies from ρ > 4.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = RAdam(lr=0.1).apply_gradients([(np.array([5.0]), weight)])  # The first steps are momentum's.
    >>> weight
    array([-0.5])
    """

    def validate(self) -> None:
        if self.beta_2 <= 2 / 3:
            raise InvalidValueError(
                f"{type(self).__name__}: beta_2 must be above 2/3, not {self.beta_2}, or the variance is never used."
            )

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        weight, grad = self._with_decay(weight, grad)
        variance = move_moments(grad, state, self.beta_1, self.beta_2)
        power = self.beta_2**state.step
        limit = 2 / (1 - self.beta_2) - 1
        length = limit - 2 * state.step * power / (1 - power)
        rectifier = sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length) * (1 - power))
        rate = self.lr / (1 - self.beta_1**state.step) * where(length > 5, rectifier, 1)
        return weight - rate * state.mean / where(length > 5, sqrt(variance) + self.eps, 1)


class AdaBelief(AdamBase):
    """Adam that divides by the gradient's spread about m (Zhuang et al., 2020), as in `optax.adabelief`.

        m ← beta_1·m + (1 − beta_1)·g
        v ← beta_2·v + (1 − beta_2)·(g − m)² + eps_root
        w ← (1 − lr·weight_decay)·w − lr·(m / (1 − beta_1ᵗ)) / (√(v / (1 − beta_2ᵗ)) + eps)

    The paper has one epsilon in both places.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = AdaBelief(lr=0.09).apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.1])
    """

    eps: float = 1e-16
    eps_root: float = hyperparameter(1e-16, at_least=0)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        state.mean = moving_average(state.mean, grad, self.beta_1)
        state.variance = moving_average(state.variance, (grad - state.mean) ** 2, self.beta_2) + self.eps_root
        root = sqrt(1 - self.beta_2**state.step)
        step = self.lr * root / (1 - self.beta_1**state.step) * state.mean / (sqrt(state.variance) + self.eps * root)
        return decayed(weight, self.lr, self.weight_decay) - step


class AdEMAMix(AdamBase):
    """AdamW with a second, slow average (Pagliardini et al., 2024), as in `optax.contrib.ademamix`.

        s ← beta_3·s + (1 − beta_3)·g                   (m and v are Adam's)
        w ← (1 − lr·weight_decay)·w − lr·(m / (1 − beta_1ᵗ) + alpha·s) / (√(v / (1 − beta_2ᵗ)) + eps)

    `warmup_steps` turns on the paper's two schedules: over that many updates alpha grows linearly from 0, and
    the half-life of s grows linearly from beta_1's to beta_3's. optax takes these as functions.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = AdEMAMix(lr=0.1, beta_3=0.99).apply_gradients([(np.ones(1), weight)])
    >>> weight.round(6)
    array([-0.105])
    """

    _order = ("lr", "beta_1", "beta_2", "beta_3", "alpha")

    beta_3: float = hyperparameter(0.9999, at_least=0, below=1)
    alpha: float = hyperparameter(5.0, above=0)
    warmup_steps: int = count(0)

    def validate(self) -> None:
        if self.warmup_steps and not 0 < self.beta_1 <= self.beta_3:
            raise InvalidValueError(
                f"{type(self).__name__}: warmup_steps needs 0 < beta_1 <= beta_3, not {self.beta_1} and {self.beta_3}."
            )

    def init(self, weight: Value, state: State) -> None:
        super().init(weight, state)
        state.slow_mean = zeros_like(weight)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        alpha: Value | float = self.alpha
        beta_3: Value | float = self.beta_3
        if self.warmup_steps:
            progress = minimum(state.step / self.warmup_steps, 1)
            alpha = progress * self.alpha
            beta_3 = exp(1 / ((1 - progress) / log(self.beta_1) + progress / log(self.beta_3)))
        variance = move_moments(grad, state, self.beta_1, self.beta_2)
        state.slow_mean = moving_average(state.slow_mean, grad, beta_3)
        root = sqrt(1 - self.beta_2**state.step)
        rate = self.lr * root
        mixed = rate / (1 - self.beta_1**state.step) * state.mean + rate * alpha * state.slow_mean
        return decayed(weight, self.lr, self.weight_decay) - mixed / (sqrt(variance) + self.eps * root)


class AdaBound(AmsgradBase):
    """Adam whose rates are squeezed towards SGD's (Luo et al., 2019), as in Chainer. m and v are Adam's.

        s = lr·√(1 − beta_2ᵗ) / ((1 − beta_1ᵗ)·(√v + eps))
        F = final_lr·lr / base_lr
        w ← (1 − lr·weight_decay)·w − clamp(s, F·(1 − 1/(gamma·t + 1)), F·(1 + 1/(gamma·t)))·m

    `base_lr=None` takes the first rate above zero that the weight sees; after a warm-up, give the peak instead.
    `amsgrad` makes it AMSBound. Chainer's decay is not scaled by the rate.

    >>> import numpy as np
    >>> weight = np.zeros(1)
    >>> _ = AdaBound(gamma=1e9).apply_gradients([(np.ones(1), weight)])  # Tight bounds: final_lr times m.
    >>> weight.round(6)
    array([-0.01])
    """

    _order = ("lr", "beta_1", "beta_2", "final_lr", "gamma")

    final_lr: float = hyperparameter(0.1, above=0)
    gamma: float = hyperparameter(1e-3, above=0)
    base_lr: float | None = hyperparameter(None, above=0)

    def init(self, weight: Value, state: State) -> None:
        super().init(weight, state)
        state.first_lr = 0.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        variance = move_moments(grad, state, self.beta_1, self.beta_2, self.amsgrad)
        state.first_lr = where(state.first_lr > 0, state.first_lr, self.lr)
        base_lr = state.first_lr if self.base_lr is None else self.base_lr
        final = where(self.lr > 0, self.final_lr * self.lr / base_lr, 0)
        elapsed = self.gamma * state.step
        rate = self.lr * sqrt(1 - self.beta_2**state.step) / (1 - self.beta_1**state.step) / (sqrt(variance) + self.eps)
        bounded = clamp(rate, final * elapsed / (elapsed + 1), final * (1 + 1 / elapsed))
        return decayed(weight, self.lr, self.weight_decay) - bounded * state.mean


class ScheduleFreeAdamW(AveragingOptimizer):
    """Schedule-free AdamW (Defazio et al., 2024), as in `schedulefree.AdamWScheduleFree`.

        γ = lr·min(1, t / warmup_steps)
        v ← beta_2·v + (1 − beta_2)·g²
        z ← z − γ·(g / (√(v / (1 − beta_2ᵗ)) + eps) + weight_decay·w)       (z starts at w)
        x = the average of every z so far, weighted by t^r·(the largest γ so far)^weight_lr_power
        w ← beta_1·x + (1 − beta_1)·z

    Training takes gradients at w, but the result is x: evaluate and export inside `averaged_weights()`. The
    package's `eval()` and `train()` convert back and forth, which rounds the weights each time.

    >>> import numpy as np
    >>> weight, optimizer = np.zeros(1), ScheduleFreeAdamW(lr=1.0)
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(np.ones(1), weight)])
    >>> with optimizer.averaged_weights():
    ...     weight.round(6)
    array([-1.5])
    >>> weight.round(6)
    array([-1.55])
    """

    lr: Rate = 2.5e-3
    beta_1: float = hyperparameter(0.9, above=0, below=1)
    beta_2: float = hyperparameter(0.999, at_least=0, below=1)
    eps: float = hyperparameter(1e-8, above=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    warmup_steps: int = count(0)
    r: float = hyperparameter(0.0, at_least=0)
    weight_lr_power: float = hyperparameter(2.0, at_least=0)

    def init(self, weight: Value, state: State) -> None:
        state.iterate = weight
        state.variance = zeros_like(weight)
        state.max_lr = 0.0
        state.total_share = 0.0
        # x is not stored but recovered from w and z, which takes the beta_1 that mixed them, even after a change.
        state.mixture = self.beta_1

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        lr = self.lr * minimum(state.step / self.warmup_steps, 1) if self.warmup_steps else self.lr
        state.max_lr = maximum(state.max_lr, lr)
        share = state.step**self.r * state.max_lr**self.weight_lr_power
        state.total_share = state.total_share + share
        of_old_average = self.beta_1 * (1 - where(state.total_share > 0, share / state.total_share, 0))

        state.variance = moving_average(state.variance, grad**2, self.beta_2)
        root = sqrt(1 - self.beta_2**state.step)
        step = penalized(root * grad / (sqrt(state.variance) + self.eps * root), weight, self.weight_decay)
        move = (1 - of_old_average / state.mixture) * (state.iterate - weight) - (1 - of_old_average) * lr * step
        state.iterate = state.iterate - lr * step
        state.mixture = self.beta_1
        return weight + move

    def average(self, weight: Value, state: State) -> Value:
        return weight + (1 - 1 / state.mixture) * (state.iterate - weight)

    def _averaging_rate(self, step: int) -> float:
        # z's share in x, with the sum of the shares taken as an integral.
        warm, power = min(step, self.warmup_steps), self.weight_lr_power
        share = min(1, (self.r + 1) / (step - warm * (warm / step) ** self.r * power / (self.r + power + 1)))
        return float(share / (1 - self.beta_1 + self.beta_1 * share))
