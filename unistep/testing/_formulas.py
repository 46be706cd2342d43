"""The expected values: the published formulas in float64. They share no code with the rules or the engines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep.backends._interface.tensors import Array

# Gives the next weight from (weight, gradient, state, count from 1). The state starts empty.
Rule: TypeAlias = Callable[[Array, Array, dict[str, Any], int], Any]
RATE = 0.05


class Reference:
    """Weights under a rule."""

    def __init__(self, rule: Rule, weights: Sequence[Array]) -> None:
        self.weights, self._rule, self._count = list(weights), rule, 0
        self.states: list[dict[str, Any]] = [{} for _ in weights]

    def update(self, grads: Sequence[Array]) -> None:
        self._count += 1
        self.weights = [self._rule(*each, self._count) for each in zip(self.weights, grads, self.states, strict=True)]


def norm(*arrays: Array) -> float:
    return float(np.sqrt(sum(np.sum(np.abs(array) ** 2) for array in arrays)))


def clipped(grads: Sequence[Array], limit: float) -> list[Array]:
    return [grad * min(1, limit / norm(*grads)) for grad in grads]


def unit_clipped(weight: Array, grad: Array, ratio: float) -> Any:
    """Adaptive clipping of a matrix's rows, or of all of a vector."""
    if weight.ndim < 2:
        return clipped([grad], ratio * norm(weight))[0]
    return np.stack([unit_clipped(*rows, ratio) for rows in zip(weight, grad, strict=True)])


def descent(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    return w - RATE * g


def nesterov(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    """With a momentum of 0.9."""
    state["b"] = 0.9 * state.get("b", 0) + g
    return w - RATE * (g + 0.9 * state["b"])


def adagrad(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    """With a weight decay of 0.5."""
    g = g + 0.5 * w
    state["sum"] = state.get("sum", 0) + g * g
    return w - RATE * g / (np.sqrt(state["sum"]) + 1e-10)


def adamw(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    """With a weight decay of 0.1."""
    state["mean"] = m = 0.9 * state.get("mean", 0) + 0.1 * g
    state["variance"] = v = 0.999 * state.get("variance", 0) + 0.001 * g * g
    return (1 - RATE * 0.1) * w - RATE * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


def adafactor(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    def average(name: str, new: Array) -> Any:
        state[name] = state.get(name, 0) * (1 - t**-0.8) + new * t**-0.8
        return state[name]

    if w.ndim == 2:
        rows, columns = average("rows", np.mean(g * g, 1)), average("columns", np.mean(g * g, 0))
        u = g / np.sqrt(np.outer(rows, columns) / rows.mean())
    else:
        u = g / np.sqrt(average("all", g * g))
    root = w.size**0.5
    return w - min(RATE, t**-0.5) * max(1e-3, norm(w) / root) * u / max(1, norm(u) / root)


def muon(w: Array, g: Array, state: dict[str, Any], t: int) -> Any:
    """With two Newton-Schulz steps, taken on the singular values."""
    if w.ndim != 2:
        return adamw(w, g, state, t)
    state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
    left, values, right = np.linalg.svd(0.95 * state["m"] + 0.05 * g, full_matrices=False)
    values = values / norm(values)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (1 - RATE * 0.1) * w - RATE * max(1, w.shape[0] / w.shape[1]) ** 0.5 * (left * values) @ right


def regression(weights: Sequence[Array], data: Array, label: Array) -> tuple[float, list[Array]]:
    """The mean over the rows of a dense layer's squared error, and its gradients."""
    matrix, bias = weights
    error = data @ matrix.T + bias - label
    return float(np.sum(error**2)) / len(data), [2 * error.T @ data / len(data), 2 * error.sum(0) / len(data)]
