"""The arguments of a rule while it is traced: symbolic values, and the state that holds them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from enum import IntEnum
from typing import NoReturn, Protocol, TypeAlias

import numpy as np

from unistep._utils.errors import InvalidAttributeError, TracingError, type_name

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Value | float"
Reducer: TypeAlias = Callable[[str, Operand], "Value"]


class Level(IntEnum):
    """When a value is known. An operation's level is the highest among its operands."""

    FIXED = 0  # Constants and hyperparameters: known while tracing.
    HOST = 1  # The rate, the count and scalar state: known before any tensor is read.
    REDUCED = 2  # Scalars that come from tensors, such as norms.
    TENSOR = 3


class TraceRecorder(Protocol):
    """The trace in progress."""

    dtype: str

    def decide(self, value: Value) -> float:
        """The present value of a FIXED expression. The trace holds only while it stays the same."""

    def total(self, reduction: Value) -> Value:
        """The global reduction, over all the weights of an update, to which `reduction` is this one's part."""


RECORDER: ContextVar[TraceRecorder] = ContextVar("unistep_recorder")


def recorder() -> TraceRecorder:
    try:
        return RECORDER.get()
    except LookupError:
        raise TracingError(
            "A traced value exists only while unistep runs init(), update() or transform(). "
            "Call apply_gradients(), or the clip or transform itself, on real tensors."
        ) from None


def _operator(operation: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    if swapped:
        return lambda value, other: elementwise(operation, other, value)
    return lambda value, other: elementwise(operation, value, other)


class Value:
    """A tensor or a scalar inside a rule. Arithmetic on it is recorded, and an engine runs the record.

    It has `+ - * / // % ** @`, `abs`, comparisons (which give 0 or 1), `& | ~` on those, and NumPy's
    broadcasting. `unistep.maths` has the functions.
    """

    __slots__ = ("_shape",)
    _shape: Shape
    __array_ufunc__ = None  # Makes NumPy's scalars use the reflected operators below.

    @property
    def shape(self) -> Shape:
        """The shape, in torch's layout."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def dtype(self) -> str:
        """The type of the arithmetic: "float32" or "float64". Scalars are always "float64"."""
        return recorder().dtype if lift(self).level is Level.TENSOR else "float64"

    @property
    def T(self) -> Value:  # noqa: N802
        """The value with its axes reversed."""
        if self.ndim < 2:
            return self
        return TracedValue("transpose", (self,), Level.TENSOR, self._shape[::-1], tuple(range(self.ndim))[::-1])

    def reshape(self, *shape: int | Shape) -> Value:
        """The same elements in another shape."""
        sizes = tuple(n for part in shape for n in (part if isinstance(part, tuple) else (part,)))
        try:
            result = np.broadcast_to(False, self._shape).reshape(sizes).shape
        except ValueError as error:
            raise TracingError(f"Cannot reshape {self._shape} to {sizes}.") from error
        if result == self._shape:
            return self
        return TracedValue("reshape", (broadcast(self, self._shape),), Level.TENSOR, result, result)

    def __matmul__(self, other: Value) -> Value:
        other = lift(other)
        if self.ndim != 2 or other.ndim != 2 or self._shape[1] != other.shape[0]:
            raise TracingError(f"@ multiplies two matrices that fit, not {self._shape} and {other.shape}.")
        return TracedValue("matmul", (self, other), Level.TENSOR, (self._shape[0], other.shape[1]))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __rpow__ = _operator("power", swapped=True)

    def __floordiv__(self, other: Operand) -> Value:
        return elementwise("floor", self / other)

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other

    def __pow__(self, exponent: Operand) -> Value:
        # A general power is a library call for each element; these are one or two instructions.
        if not isinstance(exponent, Value):
            if exponent == 1:
                return self
            if exponent == 2:
                return self * self
            if exponent == 0.5:
                return elementwise("sqrt", self)
            if exponent == -0.5:
                return 1 / elementwise("sqrt", self)
        return elementwise("power", self, exponent)

    def __neg__(self) -> Value:
        return elementwise("negative", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return elementwise("abs", self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        if not isinstance(other, Value | numbers.Real):
            return NotImplemented
        return elementwise("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        if not isinstance(other, Value | numbers.Real):
            return NotImplemented
        return 1 - (self == other)

    def __and__(self, other: Operand) -> Value:
        return (self != 0) * (lift(other) != 0)

    def __or__(self, other: Operand) -> Value:
        return elementwise("maximum", self != 0, lift(other) != 0)

    def __invert__(self) -> Value:
        return self == 0

    __rand__ = __and__
    __ror__ = __or__

    def __bool__(self) -> bool:
        if lift(self).level is not Level.FIXED:
            self._refuse(
                "Python cannot branch on it (if, while, and, or, not, min, max). Write "
                "unistep.maths.where(condition, a, b), maximum(a, b) or minimum(a, b), and combine "
                "conditions with & | ~"
            )
        return bool(recorder().decide(self != 0))

    def __float__(self) -> float:
        if lift(self).level is not Level.FIXED:
            self._refuse("it cannot become a Python number. Use the functions of unistep.maths, not of math")
        return recorder().decide(self)

    def __int__(self) -> int:
        return int(float(self))

    def _refuse(self, advice: str) -> NoReturn:
        raise TracingError(
            f"This value depends on the weight, gradient, state, count or rate, so it changes from one update "
            f"to the next and {advice}. Branching on a hyperparameter or a shape is fine."
        )


class TracedValue(Value):
    """The class of every `Value`, with what the tracer reads: the operation that gave it, and its arguments."""

    __slots__ = ("arguments", "attribute", "level", "operation")

    def __init__(
        self,
        operation: str,
        arguments: tuple[Value, ...],
        level: Level,
        shape: Shape = (),
        attribute: Hashable = None,
    ) -> None:
        self.operation, self.arguments, self.level, self.attribute = operation, arguments, level, attribute
        self._shape = shape

    def __repr__(self) -> str:
        return f"<traced {self.operation}, shape {self._shape}>"


class State:
    """What a rule remembers about one weight. `init` declares each entry by assigning its first value.

    An entry that starts as a number stays one number, kept in float64. An entry that starts as a tensor
    keeps that shape. `state.step` counts this weight's updates, the present one included, so it starts at 1.
    """

    _values: dict[str, TracedValue]
    _declaring: bool

    def __init__(self, entries: dict[str, TracedValue], *, declaring: bool) -> None:
        vars(self).update(_values=entries, _declaring=declaring)

    def __getattr__(self, name: str) -> Value:
        if name == "step":
            return TracedValue("step", (), Level.HOST)
        if name not in self._values:
            raise InvalidAttributeError(self._undeclared(name))
        return self._values[name]

    def __setattr__(self, name: str, operand: Operand) -> None:
        if name == "step" or name.startswith("_"):
            raise TracingError(f"state.{name} cannot be assigned: the name is reserved.")
        value = lift(operand)
        if self._declaring:
            self._values[name] = value if value.level <= Level.HOST else broadcast(value, value.shape)
        elif name not in self._values:
            raise TracingError(self._undeclared(name))
        elif self._values[name].level is Level.TENSOR:
            self._values[name] = broadcast(value, self._values[name].shape)
        elif value.level <= Level.HOST:
            self._values[name] = value
        else:
            raise TracingError(
                f"state.{name} starts as a number but is given a value that comes from a tensor. "
                "Start it as zeros_like(weight), or as zeros(()) for one number a weight."
            )

    def _undeclared(self, name: str) -> str:
        return f"state.{name} is not declared. Give it a first value in init(): state.{name} = zeros_like(weight)."


def lift(operand: object) -> TracedValue:
    """A value as it is, and a number as a constant."""
    if isinstance(operand, TracedValue):
        return operand
    if isinstance(operand, numbers.Real):
        return TracedValue("constant", (), Level.FIXED, attribute=float(operand))
    raise TracingError(
        f"A rule computes with traced values and Python numbers, not {type_name(operand)}. Keep tensors in its state."
    )


def elementwise(operation: str, *operands: Operand) -> Value:
    values = tuple(map(lift, operands))
    shapes = {value.shape for value in values} - {()}
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    except ValueError as error:
        raise TracingError(f"{operation}: the shapes {sorted(shapes)} do not broadcast.") from error
    return TracedValue(operation, values, max(value.level for value in values), shape)


def broadcast(operand: Operand, shape: Shape) -> TracedValue:
    value = lift(operand)
    if value.level is Level.TENSOR and value.shape == shape:
        return value
    last_axes = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in last_axes):
        raise TracingError(f"A value of shape {value.shape} was given where {shape} is needed.")
    return TracedValue("broadcast", (value,), Level.TENSOR, shape, shape)


def reduce(operation: str, operand: Operand, axis: int | Shape | None) -> Value:
    """Reduce to a scalar, or along some axes, which stay with a length of one."""
    value = lift(operand)
    if axis is None:
        return TracedValue(operation, (broadcast(value, value.shape),), Level.REDUCED)
    given = (axis,) if isinstance(axis, int) else axis
    if any(not -value.ndim <= each < value.ndim for each in given):
        raise TracingError(f"{operation}: axis {axis} is out of range for the shape {value.shape}.")
    axes = tuple(sorted({each % value.ndim for each in given}))
    if not axes:
        return abs(value) if operation == "norm" else value
    shape = tuple(1 if index in axes else size for index, size in enumerate(value.shape))
    return TracedValue(operation, (value,), Level.TENSOR, shape, axes)
