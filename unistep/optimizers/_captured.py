"""Notices a change in what a user's rule, clip or transform reads besides its hyperparameters.

Tracing turns such values into constants. Tracing again is always right, and takes longer than a small update, so it is
done only when something that the code can reach has changed, or cannot be watched.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from unistep._configurable import Configurable, float_hyperparameters
from unistep.backends import _registry

_MOST_VALUES = 2000  # Comparing more than this is slower than tracing.
_FIXED = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc, type(Ellipsis))
_NOT_TRACED = frozenset({"__init__", "__post_init__", "__repr__", "validate"})
# What the base class keeps, which no formula depends on. The rate is a symbol.
_BOOKKEEPING = frozenset({"lr", "_optimizer_core", "_edit_history"})


class _UnwatchableError(Exception):
    """Something can change in a way that comparing identities would not show."""


class CapturedValues:
    """A snapshot of the globals, closures and attributes that the user's code can reach.

    It holds no reference to the optimizer, unless that code does.
    """

    def __init__(self, optimizer: Configurable, roots: Iterable[object]) -> None:
        self._names: set[str] = set()  # The names in the code, which can read no other attribute.
        self._readers: list[Callable[[], Iterable[object]]] = []
        self._values: list[object] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._own: list[str] = []  # The optimizer's attributes that the code reads.
        self._own_values: list[object] = []
        try:
            self._walk(optimizer, roots)
            self.is_watched = True
        except _UnwatchableError:
            self._readers, self._values, self.is_watched = [], [], False

    @classmethod
    def of(
        cls, optimizer: Configurable, transforms: Sequence[Configurable], given: Iterable[object]
    ) -> CapturedValues | None:
        """None if all the code is unistep's own. `given` are the mutable values among the groups' overrides."""
        custom = [each for each in transforms if not _is_library(type(each).__module__)]
        if not custom and _is_library(type(optimizer).__module__):
            return None
        return cls(optimizer, [*custom, type(optimizer), *given])

    def is_unchanged(self, optimizer: Configurable) -> bool:
        values = [value for read in self._readers for value in read()]
        return (
            self.is_watched
            and len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and all(map(is_, map(vars(optimizer).get, self._own), self._own_values))
            and all(array.tobytes() == seen for array, seen in self._arrays)
        )

    def _walk(self, optimizer: Configurable, roots: Iterable[object]) -> None:
        pending, seen = list(roots), {id(optimizer): optimizer}
        symbols = float_hyperparameters(optimizer)  # Tracing does not capture these.
        # Objects of which only the attributes that the code mentions count, each with the names visited so far.
        by_name: list[tuple[Mapping[str, Any], set[str]]] = [(vars(optimizer), {*_BOOKKEEPING, *symbols})]
        while pending:
            while pending:
                if not (isinstance(thing := pending.pop(), _FIXED) or id(thing) in seen):
                    seen[id(thing)] = thing  # type: ignore[assignment]
                    if isinstance(thing, Configurable | types.ModuleType):
                        # A transform's own numbers are symbols, but another part's are read as they are.
                        by_name.append((vars(thing), set(_BOOKKEEPING)))
                        pending.append(type(thing))
                    else:
                        pending += self._inside(thing)
            for attributes, taken in by_name:
                names = sorted(self._names.intersection(attributes) - taken)
                taken.update(names)
                if attributes is vars(optimizer):
                    self._own += names
                    pending += map(attributes.get, names)
                elif names:
                    pending += self._watch(functools.partial(map, attributes.get, names))
        # The optimizer may later be given a private attribute that comes from its class, or from a default, for now.
        self._own += sorted(name for name in self._names - vars(optimizer).keys() if name.startswith("_"))
        self._own_values = list(map(vars(optimizer).get, self._own))

    def _inside(self, thing: Any) -> Iterable[object]:
        """Watch the objects that `thing` holds, and return them."""
        if isinstance(thing, types.FunctionType):
            return () if _is_library(thing.__module__) else self._in_function(thing)
        if isinstance(thing, type):
            classes = (vars(kind) for kind in thing.__mro__ if not _is_library(kind.__module__))
            return [value for own in classes for value in self._watch(functools.partial(map, own.get, _traced(own)))]
        if isinstance(thing, tuple | frozenset):
            return [*thing, type(thing)]
        if isinstance(thing, types.MethodType | types.BuiltinMethodType):
            owner = None if isinstance(thing.__self__, types.ModuleType) else thing.__self__
            return owner, getattr(thing, "__func__", None)
        if isinstance(thing, staticmethod | classmethod):
            return (thing.__func__,)
        if isinstance(thing, property):
            return (thing.fget,)
        if isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        if type(thing) is np.ndarray and thing.size <= _MOST_VALUES and not thing.dtype.hasobject:
            self._arrays.append((thing, thing.tobytes()))
            return ()
        if type(thing) is dict:
            return [*self._watch(thing.keys), *self._watch(thing.values)]
        if type(thing) in (list, set):
            return self._watch(thing.__iter__)
        has_only_attributes = type(getattr(thing, "__dict__", None)) is dict and not hasattr(thing, "__slots__")
        if not has_only_attributes or isinstance(thing, Iterable) or _registry.name_of(thing):
            raise _UnwatchableError
        return vars(thing), type(thing)

    def _in_function(self, function: types.FunctionType) -> list[object]:
        names, cells = sorted(set(_mentioned(function.__code__))), function.__closure__ or ()
        self._names.update(names)
        used = [name for name in names if name in function.__globals__]
        found = self._watch(functools.partial(map, function.__globals__.get, used)) if used else []
        found += self._watch(functools.partial(map, _contents, cells)) if cells else []
        return [*found, function.__defaults__, function.__kwdefaults__]

    def _watch(self, read: Callable[[], Iterable[object]]) -> list[object]:
        values = list(read())
        self._readers.append(read)
        self._values += values
        if len(self._values) > _MOST_VALUES:
            raise _UnwatchableError
        return values


def is_fixed(value: object) -> bool:
    """Whether it cannot change in place."""
    return all(map(is_fixed, value)) if type(value) is tuple else isinstance(value, _FIXED)


def _traced(attributes: Mapping[str, Any]) -> list[str]:
    """The attributes of a class that tracing can use, without the bookkeeping of Python and `Configurable`."""
    return [
        name
        for name, value in attributes.items()
        if name not in _NOT_TRACED | {"_declared_signature", "_abc_impl"}
        and (not name.startswith("__") or isinstance(value, types.FunctionType))
    ]


def _mentioned(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # As for getattr.
            yield constant


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _is_library(module: object) -> bool:
    """Whether its code is known to read no settings of the user's."""
    package = str(module).partition(".")[0]
    return package in ("unistep", "numpy") or package in sys.stdlib_module_names
