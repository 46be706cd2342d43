"""All that this backend uses of Flax's and JAX's private parts."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.extend


class _WithoutFlax:
    """Stands in for `flax.nnx` where Flax is not installed, as for Keras on JAX. No model is then one of Flax's."""

    class Pytree:
        pass

    class Module(Pytree):
        pass

    class Variable:
        """All that an optimizer's state needs of one."""

        __slots__ = ("_raw_value", "_var_metadata")

        def __init__(self, value: Any, **metadata: Any) -> None:
            self._raw_value, self._var_metadata = value, metadata

    class Param(Variable):
        __slots__ = ()


nnx: Any = importlib.import_module("flax.nnx") if importlib.util.find_spec("flax") else _WithoutFlax
VARIABLES: tuple[type, ...] = (nnx.Variable,)
BOOKKEEPING = "_pytree__"  # The prefix of the attributes that Flax keeps on a module for itself.
LAYOUT = "_pjrt_layout"  # The attribute of an array behind its `format`, which takes thirty times as long to read.

# A variable's value without hooks or checks. The public accessors take microseconds, and a step reads hundreds.
raw_value: Callable[[Any], Any] = operator.attrgetter("_raw_value")


def set_raw_value(variable: Any, value: Any) -> None:
    """Set a variable's value without hooks or checks."""
    object.__setattr__(variable, "_raw_value", value)


def accept_variables(kind: Any, attribute: str) -> None:
    """Make another library's variables count as variables. They keep their array in `attribute`, and have `trainable`.

    The class gets Flax's name for that attribute as an alias, so that `raw_value` stays a single look-up.
    """
    global VARIABLES
    kind._raw_value = property(operator.attrgetter(attribute), lambda self, value: setattr(self, attribute, value))
    VARIABLES = (*VARIABLES, kind)


def is_variable(thing: object) -> bool:
    return issubclass(type(thing), VARIABLES)  # isinstance would run Python code of the metaclass.


def is_row_major(array: Any) -> bool:
    """False after `device_put` with a `Format`, or after `from_dlpack` of a transposed array."""
    layout = array.format.layout if array.ndim > 1 else None
    return layout is None or tuple(layout.major_to_minor) == tuple(range(array.ndim))


def is_frozen(variable: Any) -> bool:
    if not issubclass(type(variable), nnx.Variable):
        return not variable.trainable
    return not variable._var_metadata.get("trainable", True)


def declared_order(node: Any) -> Iterable[str]:
    """The attributes in the order in which they were first set. Flax's copies and transforms sort `vars()`."""
    return map(str, vars(node).get("_pytree__nodes", ()))


def current_trace_level() -> Any:
    """The JAX transformation that is running. Flax lets a variable or a module change only at its own level."""
    return None if nnx is _WithoutFlax else nnx.tracers.TraceState()


def set_trace_level(thing: Any, level: Any) -> Any:
    """Let a variable or a module be changed at `level`. Returns the level that it had."""
    if level is None or not issubclass(type(thing), (nnx.Variable, nnx.Pytree)):
        return None
    owner = thing if is_variable(thing) else thing._pytree__state
    before = owner._trace_state
    object.__setattr__(owner, "_trace_state", level)
    return before


_current_trace = functools.partial(jax.extend.core.get_opaque_trace_state, convention="nnx")
with jax.ensure_compile_time_eval():  # This module may be imported under a transformation.
    _TOP_LEVEL = _current_trace()


def is_tracing() -> bool:
    return bool(_current_trace() != _TOP_LEVEL)
