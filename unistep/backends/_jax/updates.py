"""An update that reads and assigns variables, as one jitted function that consumes what it overwrites."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from unistep.backends._jax import devices, ownership
from unistep.backends._jax.internals import held, is_variable, nnx
from unistep.backends._tensors import Tensor


class Recording:
    """The variables' values while an update is traced, by identity. The variables themselves stay as they are."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        self._values = values
        self._condition: Tensor | None = None
        self.read: dict[int, Any] = {}
        self.written: dict[int, Any] = {}

    def get(self, variable: Any) -> Tensor:
        self.read[id(variable)] = variable
        if id(variable) not in self._values:
            self._values[id(variable)] = jnp.zeros_like(held(variable))  # Only while finding the variables.
        return self._values[id(variable)]

    def set(self, variable: Any, value: Tensor) -> None:
        before = self.get(variable)
        self.written[id(variable)], value = variable, devices.cut_like(before, value)
        self._values[id(variable)] = value if self._condition is None else jnp.where(self._condition, value, before)

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """A selection joins the loops that are there anyway. `lax.cond` would make a GPU wait for the host."""
        outer = self._condition
        self._condition = condition if outer is None else outer & condition
        try:
            action()
        finally:
            self._condition = outer


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def _recorded(function: Callable[..., Any], recording: Recording, arguments: Any) -> Any:
    token = RECORDING.set(recording)
    try:
        return function(*arguments)
    finally:
        RECORDING.reset(token)


def _values(arguments: Any) -> Any:
    # As leaves, for a variable is a tree whose every flattening runs Python code.
    leaves, structure = jax.tree.flatten(arguments, is_leaf=is_variable)
    return structure.unflatten([held(leaf) if is_variable(leaf) else leaf for leaf in leaves])


class CompiledForAny:
    """For a function whose first argument lists its variables. It is traced with others that stand for them."""

    def __init__(self, function: Callable[..., Any], writes: bool) -> None:
        def update(arrays: list[Tensor], arguments: Any) -> Any:
            variables = [nnx.Variable(None, hijax=False, ref=False) for _ in arrays]
            recording = Recording(dict(zip(map(id, variables), arrays, strict=True)))
            result = _recorded(function, recording, (variables, *arguments))
            return (list(map(recording.get, variables)), result) if writes else result

        self._writes = writes
        self._jitted = jax.jit(update, donate_argnums=0, keep_unused=True) if writes else jax.jit(update)

    def __call__(self, variables: list[Any], *arguments: Any) -> Any:
        if self._writes:
            return ownership.replace(variables, self._jitted, _values(arguments))
        return self._jitted(list(map(held, variables)), _values(arguments))


class CompiledUpdate:
    """JAX's caches get no reference to the variables, so dropping this frees them at once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._written: list[Any] = []
        self._read: list[Any] = []
        self._jitted: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        arguments = _values(arguments)
        if self._jitted is None:
            self._jitted = self._compiled(arguments)
        return ownership.replace(self._written, self._jitted, list(map(held, self._read)), arguments)

    def _compiled(self, arguments: Any) -> Callable[..., Any]:
        this, found = weakref.proxy(self), Recording({})
        rehearsal = weakref.proxy(found)
        jax.eval_shape(lambda arguments: _recorded(this._function, rehearsal, arguments), arguments)
        self._written = list(found.written.values())
        self._read = [variable for key, variable in found.read.items() if key not in found.written]

        def update(written: list[Tensor], read: list[Tensor], arguments: Any) -> Any:
            recording = Recording(dict(zip(map(id, this._written + this._read), written + read, strict=True)))
            result = _recorded(this._function, recording, arguments)
            return list(map(recording.get, this._written)), result

        # An old value that the update does not read still lends its memory.
        jitted: Callable[..., Any] = jax.jit(update, donate_argnums=0, keep_unused=True)
        return jitted
