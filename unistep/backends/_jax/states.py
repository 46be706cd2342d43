"""What `nnx.state` has besides the variables that hold arrays: other values in variables, and bare arrays."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

from unistep.backends._interface.backend import ExtraState, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import structure
from unistep.backends._jax.internals import held, hold, is_variable, nnx
from unistep.backends._jax.tensors import is_array


def of_layers(module: Module, saved: Container[str]) -> dict[str, ExtraState]:
    found = {}
    for name, _, thing, owner in structure.walk(module):
        if is_variable(thing):
            if structure.is_buffer(thing) and (name in saved or not is_array(held(thing))):
                found[name] = ExtraState(owner, functools.partial(held, thing), functools.partial(_set_value, thing))
        elif isinstance(thing, nnx.Pytree | list | dict):
            for key, member in structure.members(thing):
                if is_array(member) and not _is_key(member):
                    write = functools.partial(_set_member, thing, key)
                    found[f"{name}.{key}".lstrip(".")] = ExtraState(
                        owner, functools.partial(_member, thing, key), write
                    )
    return found


def reshape_buffers(module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack) -> None:
    """`nnx.update` gives a variable an array of any shape."""
    for each in structure.walk(module):
        if each.name in saved and is_variable(each.thing) and structure.is_buffer(each.thing):
            _set_value(each.thing, saved[each.name](), undo)


def _is_key(array: Any) -> bool:
    return str(array.dtype).startswith("key<")


def _set_value(variable: Any, value: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(hold, variable, held(variable))
    hold(variable, value)


def _member(holder: Any, key: str) -> Any:
    return dict(structure.members(holder))[key]


def _set_member(holder: Any, key: str, value: Any, undo: contextlib.ExitStack) -> None:
    before = _member(holder, key)
    if isinstance(holder, dict):
        put = functools.partial(operator.setitem, holder, next(each for each in holder if str(each) == key))
    elif isinstance(holder, list | nnx.List):
        put = functools.partial(operator.setitem, holder, int(key))
    else:
        put = functools.partial(operator.setitem, vars(holder), key)
    undo.callback(put, before)
    put(value)
