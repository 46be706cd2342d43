"""The `state` argument of a rule."""

from __future__ import annotations

from unistep._tracing.value import Level, Operand, Value, broadcast, lift
from unistep._utils.errors import InvalidAttributeError, TracingError


class State:
    """What a rule remembers about one weight. `init` declares each entry by assigning its first value.

    An entry that starts as a number stays one number, kept in float64. An entry that starts as a tensor
    keeps that shape. `state.step` counts this weight's updates, the present one included, so it starts at 1.
    """

    _values: dict[str, Value]
    _declaring: bool

    def __init__(self) -> None:
        vars(self).update(_values={}, _declaring=True)

    def __getattr__(self, name: str) -> Value:
        if name == "step":
            return Value("step", (), Level.HOST)
        if name not in self._values:
            raise InvalidAttributeError(self._undeclared(name))
        return self._values[name]

    def __setattr__(self, name: str, operand: Operand) -> None:
        if name == "step" or name.startswith("_"):
            raise TracingError(f"state.{name} cannot be assigned: the name is reserved.")
        value = lift(operand)
        if self._declaring:
            self._values[name] = value if value._level <= Level.HOST else broadcast(value, value.shape)
        elif name not in self._values:
            raise TracingError(self._undeclared(name))
        elif self._values[name]._level is Level.TENSOR:
            self._values[name] = broadcast(value, self._values[name].shape)
        elif value._level <= Level.HOST:
            self._values[name] = value
        else:
            raise TracingError(
                f"state.{name} starts as a number but is given a value that comes from a tensor. "
                "Start it as zeros_like(weight), or as zeros(()) for one number a weight."
            )

    def _undeclared(self, name: str) -> str:
        return f"state.{name} is not declared. Give it a first value in init(): state.{name} = zeros_like(weight)."
