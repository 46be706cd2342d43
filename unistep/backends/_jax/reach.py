"""Finds the variables and the modules that a function can get at.

A JAX transformation sees only what it is passed, and a loss function reaches its model through attributes, closures
and globals.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from unistep.backends._compilers import nested_code
from unistep.backends._jax.internals import is_variable, nnx

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CLOSED = frozenset({*sys.stdlib_module_names, "numpy", "jax", "jaxlib"}) - {"types"}
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


class Reach(NamedTuple):
    variables: list[Any]
    modules: list[Any]  # Random streams too.


def reach_of(*roots: object) -> Reach:
    found, pending = Reach([], []), list(roots)
    seen: dict[int, object] = {}
    while pending:
        thing = pending.pop()
        if type(thing) in _PLAIN or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if is_variable(thing):
            found.variables.append(thing)
            continue
        if isinstance(thing, nnx.Pytree):
            found.modules.append(thing)
        pending.extend(_behind(thing))
    return found


def _behind(thing: Any) -> Iterable[object]:
    if isinstance(thing, types.FunctionType):
        return _used_by(thing)
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, property):
        return (thing.fget,)
    if isinstance(thing, type):
        return [each for kind in thing.__mro__ if _is_users(kind.__module__) for each in vars(kind).values()]
    if isinstance(thing, types.ModuleType):
        return ()
    items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, _SEQUENCES) else ()
    if type(thing).__module__.partition(".")[0] in _CLOSED:
        return (*items, getattr(thing, "__wrapped__", None)) if callable(thing) else items
    slots = (getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ()))
    return *items, *getattr(thing, "__dict__", {}).values(), *slots, type(thing)


def _used_by(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    if _is_users(function.__globals__.get("__name__", "")):
        names = dict.fromkeys(name for code in nested_code(function.__code__) for name in code.co_names)
        for value in map(function.__globals__.get, names):
            yield value
            if isinstance(value, types.ModuleType) and _is_users(value.__name__):
                yield from map(vars(value).get, names)


@functools.lru_cache(maxsize=1024)
def _is_users(module: str) -> bool:
    """The globals of a library are not followed: they would lead through all of it."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in (*_CLOSED, "unistep") and not path.startswith(_LIBRARIES)
