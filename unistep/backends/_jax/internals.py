"""All that this backend uses of Flax's private parts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from flax.nnx import tracers

BOOKKEEPING = "_pytree__"  # The prefix of the attributes that Flax keeps on a module for itself.

# A variable's value without hooks or checks. The public accessors take microseconds, and a step reads hundreds.
held: Callable[[Any], Any] = operator.attrgetter("_raw_value")


def hold(variable: Any, value: Any) -> None:
    object.__setattr__(variable, "_raw_value", value)


def is_variable(thing: object) -> bool:
    return issubclass(type(thing), nnx.Variable)  # isinstance would run Python code of the metaclass.


def is_frozen(variable: Any) -> bool:
    return not variable._var_metadata.get("trainable", True)


def declared_order(node: Any) -> Iterable[str]:
    """The attributes in the order in which they were first set. Flax's copies and transforms sort `vars()`."""
    return map(str, vars(node).get("_pytree__nodes", ()))


def present_level() -> Any:
    """The JAX transformation that is running. Flax lets a variable or a module change only at its own level."""
    return tracers.TraceState()


def move_to_level(thing: Any, level: Any) -> Any:
    """Gives the level that it had."""
    owner = thing if is_variable(thing) else thing._pytree__state
    before = owner._trace_state
    object.__setattr__(owner, "_trace_state", level)
    return before


with jax.ensure_compile_time_eval():  # This module may be imported under a transformation.
    _TOP_LEVEL = present_level()


def is_tracing() -> bool:
    return not _TOP_LEVEL.is_valid()
