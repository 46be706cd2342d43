"""The functions that rules, clips and transforms are written with.

They take traced values and Python numbers, and run on every backend and engine. A rule that keeps to the
elementwise functions and to whole-tensor or global reductions runs fused.
"""

from __future__ import annotations

import math as _math
import typing as _typing

from unistep._tracing import value as _value
from unistep._tracing.value import State, Value
from unistep._utils import checks

__all__ = [
    "Operand",
    "State",
    "Value",
    "abs",
    "clamp",
    "exp",
    "floor",
    "full_like",
    "global_max",
    "global_norm",
    "global_sum",
    "log",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moving_average",
    "norm",
    "normal_like",
    "sign",
    "sqrt",
    "sum",
    "tanh",
    "where",
    "zeros",
    "zeros_like",
]

Operand: _typing.TypeAlias = Value | float
"""For annotations: a `Value` or a number."""

_Axis = int | tuple[int, ...] | None


def abs(x: Operand) -> Value:
    """The magnitude of each element."""
    return _value.elementwise("abs", x)


def sqrt(x: Operand) -> Value:
    """The square root of each element."""
    return _value.elementwise("sqrt", x)


def exp(x: Operand) -> Value:
    """e to the power of each element."""
    return _value.elementwise("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm of each element."""
    return _value.elementwise("log", x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent of each element."""
    return _value.elementwise("tanh", x)


def floor(x: Operand) -> Value:
    """Each element, rounded down."""
    return _value.elementwise("floor", x)


def sign(x: Operand) -> Value:
    """−1, 0 or 1; 0 for a NaN."""
    value = _value.lift(x)
    return (value > 0) - (value < 0)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of each pair; NaN if either is."""
    return _value.elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of each pair; NaN if either is."""
    return _value.elementwise("minimum", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """Each element, brought to at least `low` and at most `high`."""
    return minimum(maximum(x, low), high)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where the condition is not zero, else `b`. A NaN on the side not taken does no harm."""
    return _value.elementwise("where", condition, a, b)


def moving_average(old: Operand, new: Operand, decay: Operand) -> Value:
    """One step of an exponential moving average: decay·old + (1 − decay)·new."""
    kept = _value.lift(decay)
    return kept * old + (1 - kept) * new


def zeros(shape: tuple[int, ...]) -> Value:
    """Zeros of any shape, for state that is not shaped as its weight is."""
    return _value.broadcast(0.0, tuple(shape))


def zeros_like(x: Value) -> Value:
    """Zeros in the shape of `x`."""
    return zeros(x.shape)


def full_like(x: Value, fill: Operand) -> Value:
    """`fill`, in the shape of `x`."""
    return _value.broadcast(fill, x.shape)


def normal_like(x: Value, seed: int) -> Value:
    """Standard normal noise, fixed by the seed, the weight's position and its count: equal on all backends.

    Two calls with one seed give the same numbers.
    """
    return _value.TracedValue("noise", (), _value.Level.TENSOR, x.shape, (checks.integer("seed", seed), x.shape))


def sum(x: Operand, axis: _Axis = None) -> Value:
    """The sum, added up in float64. Reduced axes stay, with a length of one; `axis=None` gives a scalar."""
    return _value.reduce("sum", x, axis)


def mean(x: Operand, axis: _Axis = None) -> Value:
    """The mean, with axes as in `sum`; 0 if there is no element."""
    total = sum(x, axis)
    size = _value.lift(x).size
    return total * (total.size / size if size else 0.0)


def max(x: Operand, axis: _Axis = None) -> Value:
    """The largest element; NaN if any is, and −inf if there is none."""
    return _value.reduce("max", x, axis)


def min(x: Operand, axis: _Axis = None) -> Value:
    """The smallest element; NaN if any is, and inf if there is none."""
    return -max(-_value.lift(x), axis)


def norm(x: Operand, axis: _Axis = None, *, order: Operand = 2) -> Value:
    """The vector norm of the given order. The powers inside it neither overflow nor underflow."""
    return _norm(x, order, lambda operation, value: _value.reduce(operation, value, axis))


def global_sum(x: Operand) -> Value:
    """The sum over the elements of all the weights in this update."""
    return _total("sum", x)


def global_max(x: Operand) -> Value:
    """The largest element among all the weights in this update."""
    return _total("max", x)


def global_norm(x: Operand, *, order: Operand = 2) -> Value:
    """The norm of all the weights in this update, taken as one vector."""
    return _norm(x, order, _total)


def _total(operation: str, x: Operand) -> Value:
    return _value.recorder().total(_value.reduce(operation, x, None))


def _norm(x: Operand, order: Operand, reduce: _value.Reducer) -> Value:
    if order == 2:
        return reduce("norm", x)
    magnitude = abs(x)
    if order == 1:
        return reduce("sum", magnitude)
    largest = maximum(reduce("max", magnitude), 0)
    if order == _math.inf:
        return largest
    unit = where(largest > 0, largest, 1)
    return unit * reduce("sum", (magnitude / unit) ** order) ** (1 / order)
