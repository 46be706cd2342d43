"""Reads all the code that a forward pass can reach, before any of it runs.

Code gets values from its globals, its closure, its arguments, and the attributes and items of those. The reading
does not work out which value flows where. It takes every attribute name in the user's code to be read from every
object that it has found (or, after `self.`, from every instance of the method's class), and every callable that it
finds to be called. So it errs by finding too much.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unistep._steps.compiling import known
from unistep._steps.compiling.bytecode import Reference, scan
from unistep._steps.compiling.guard import Guard
from unistep._steps.with_loss import WithLoss
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import GraphCompiler
from unistep.backends._tensors import Tensor

_MISSING = object()
_OF_WITH_LOSS = ("_backbone", "_given_loss", "forward")
_CONTAINERS = (list, tuple, set, frozenset, dict)
# Past these sizes, watching a container would cost more than compiling saves.
_MOST_ITEMS, _MOST_BYTES = 10_000, 1 << 20


class _Found(NamedTuple):
    value: Any
    label: str
    is_users: bool


class Reading:
    """`doubts` says why the code may not be pure, and `guard` watches every value that it can read."""

    def __init__(self, compiler: GraphCompiler, is_tensor: Callable[[object], bool], roots: Mapping[str, Any]) -> None:
        self.doubts: list[str] = []
        self.guard = Guard()
        self.names: set[str] = set()  # Of the attributes and the built-ins in the user's code.
        self.functions: list[types.FunctionType] = []
        self.tensors: list[Tensor] = []
        self._compiler, self._is_tensor = compiler, is_tensor
        self._seen: dict[int, Any] = {}
        self._looked_up: set[tuple[int, str, bool]] = set()
        self._objects: list[_Found] = []
        self._wanted: dict[tuple[type, str], None] = {}  # Names, each with the class of objects to look them up on.
        self._classes: dict[int, type] = {}  # Of methods.
        self._pending = collections.deque(_Found(value, label, True) for label, value in roots.items())
        while self._pending:
            found = self._pending.popleft()
            if not isinstance(found.value, known.IMMUTABLE) and id(found.value) not in self._seen:
                self._seen[id(found.value)] = found.value
                self._visit(*found)

    @property
    def objects(self) -> list[Any]:
        return [found.value for found in self._objects]

    def _add(self, value: Any, label: str, is_users: bool = True) -> None:
        if value is not _MISSING:
            self._pending.append(_Found(value, label, is_users))

    def _visit(self, value: Any, label: str, is_users: bool) -> None:
        if known.is_pure(value):
            return
        if isinstance(value, types.FunctionType):
            self._visit_function(value, label)
        elif isinstance(value, enum.Enum):
            self._add(tuple(known.behind_member(value)), label)
        elif known.is_named_tuple(value):
            self._add(tuple.__new__(value), label)  # It stands for those that the code makes, to find their methods.
        elif isinstance(value, types.MethodType) and known.is_standard(getattr(value, "__module__", None)):
            self._require_pure(value, label)
        elif isinstance(value, types.MethodType):
            for kind in type(value.__self__).__mro__:
                self._note_method(value.__func__, kind)
            self._add(value.__self__, type(value.__self__).__name__)
            if not self._compiler.owns_module(getattr(value.__func__, "__module__", None)):
                self._add(value.__func__, label)
            elif self._compiler.is_impure(value.__name__):
                self.doubts.append(f"{label} is {known.name_of(value)}, which is not known to be pure")
        elif isinstance(value, functools.partial):
            self._add((value.func, *value.args, value.keywords), label)
        elif isinstance(value, property | staticmethod | classmethod):
            self._add(value.fget if isinstance(value, property) else value.__func__, label)
        elif isinstance(value, type | types.BuiltinFunctionType):
            self._require_pure(value, label)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_BYTES or value.dtype.hasobject:
                self.doubts.append(f"{label} is an array too large to watch for changes")
            else:
                self.guard.watch_array(label, value)
        else:
            self._visit_object(value, label, is_users)

    def _visit_object(self, value: Any, label: str, is_users: bool) -> None:
        compiler = self._compiler
        attributes = _OF_WITH_LOSS if isinstance(value, WithLoss) else compiler.attributes(value)
        is_stock = compiler.owns_module(type(value).__module__)
        if obstacle := compiler.obstacle(value):
            self.doubts.append(f"{label} {obstacle}")
        if self._is_tensor(value):
            self.tensors.append(value)
            if read := compiler.state_reader(value):
                self.guard.watch_equality(label, read)
        elif attributes is None and isinstance(value, _CONTAINERS):
            self._visit_items(value, label, is_users)
            if type(value).__module__ in ("builtins", "collections"):
                self._add(getattr(value, "default_factory", None), label)
                return
        elif attributes is None and (_is_ours(value) or not (is_stock or known.shows_its_state(value))):
            self.doubts.append(f"{label} is a {type_name(value)}, whose state cannot be watched")
            return
        for inner in compiler.wrapped(value):
            self._add(inner, label)
        found = _Found(value, label, is_users)
        for name in attributes or ():
            self._look_up(found, name, is_users=False)
        self._keep(found, () if is_stock else known.IMPLICIT_METHODS)

    def _keep(self, found: _Found, implicit: Iterable[str] = ()) -> None:
        """Look up on an object the names that the code uses, both those found so far and those to come."""
        self._objects.append(found)
        wanted = [name for kind, name in self._wanted if kind in type(found.value).__mro__]
        for name in (*wanted, *implicit):
            self._look_up(found, name)

    def _visit_items(self, container: Any, label: str, is_users: bool) -> None:
        if len(container) > _MOST_ITEMS:
            self.doubts.append(f"{label} has too many items to watch for changes")
            return
        if not isinstance(container, tuple | frozenset):
            self.guard.watch_items(label, container, is_users)
        for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
            self._add(item, f"{label}[{key!r}]", is_users)
            if not isinstance(key, known.IMMUTABLE):
                self._add(key, f"a key of {label}", is_users)

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        home, owns = function.__globals__.get("__name__"), self._compiler.owns_module
        if owns(home) and (not owns(function.__module__) or "<locals>" in function.__qualname__):
            # A wrapper, such as those for gradient checkpointing.
            cells = [_contents(cell) for cell in function.__closure__ or ()]
            for inner in (*cells, getattr(function, "__wrapped__", None)):
                is_stock = isinstance(inner, types.FunctionType) and owns(inner.__module__)
                if callable(inner) and not isinstance(inner, type) and (not is_stock or "<locals>" in repr(inner)):
                    self._add(inner, label)
        elif owns(home) or known.is_standard(home):
            self._require_pure(function, label)
        else:
            self._read(function)

    def _require_pure(self, thing: Any, label: str) -> None:
        compiler, module = self._compiler, str(getattr(thing, "__module__", ""))
        is_stateful = isinstance(thing, type) and compiler.makes_state(thing)
        if not module.startswith(compiler.pure_modules) or is_stateful or compiler.is_impure(thing.__name__):
            named = "" if label.endswith(thing.__name__) else f" ({known.name_of(thing)})"
            self.doubts.append(f"{label}{named} is not known to be pure")

    def _read(self, function: types.FunctionType) -> None:
        name, found = known.name_of(function), scan(function.__code__)
        if name == "<lambda>":
            name = f"the lambda on line {function.__code__.co_firstlineno}"
        self.functions.append(function)
        self.guard.watch(f"the code of {name}", functools.partial(getattr, function, "__code__"), is_users=True)
        self.doubts.extend(f"{name} {effect}" for effect in found.effects)
        for kind in ("__defaults__", "__kwdefaults__"):
            if getattr(function, kind):
                label = f"{name}'s defaults"
                self._add(self.guard.watch(label, functools.partial(getattr, function, kind), is_users=True), label)
        if vars(function):
            self._keep(_Found(function, name, is_users=True))
        for reference in found.references:
            self._follow(function, name, reference)
        self._use_names(found.own_attributes, name, self._classes.get(id(function), object))
        self._use_names(found.attributes, name)

    def _follow(self, function: types.FunctionType, user: str, reference: Reference) -> None:
        name, attributes = reference.name, list(reference.attributes)
        label = f"{user}'s {name}"
        if not reference.is_global:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            value = self.guard.watch(label, functools.partial(_contents, cell), is_users=True)
        elif name in function.__globals__:
            value = self.guard.watch(label, functools.partial(function.__globals__.get, name), is_users=True)
        else:
            value = getattr(builtins, name, _MISSING)
            self._use_names([name] if name == "len" else [], user)
        # Here it is known whose attribute this is, so `np.pi` does not bring in the rest of NumPy.
        while attributes and isinstance(value, types.ModuleType | type):
            owner, name = value, attributes.pop(0)
            label, read = f"{label}.{name}", functools.partial(getattr, owner, name, _MISSING)
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            is_fixed = self._compiler.owns_module(home) or known.is_standard(home)
            value = read() if is_fixed or inspect.ismethod(read()) else self.guard.watch(label, read, is_users=True)
        self._add(value, label)
        self._use_names(attributes, user)

    def _use_names(self, names: Iterable[str], user: str, kind: type = object) -> None:
        for name in names:
            if name in known.IMPURE_ATTRIBUTES or self._compiler.is_impure(name):
                self.doubts.append(f"{user} uses .{name}")
            elif (kind, name) not in self._wanted:
                self.names.add(name)
                self._wanted[kind, name] = None
                for found in self._objects:
                    if kind in type(found.value).__mro__:
                        self._look_up(found, name)

    def _note_method(self, function: object, kind: type) -> None:
        """Only if it was written in that class: a function that is merely assigned may serve others too."""
        if isinstance(function, types.FunctionType) and function.__qualname__.rpartition(".")[0] == kind.__qualname__:
            self._classes[id(function)] = kind

    def _look_up(self, found: _Found, name: str, is_users: bool = True) -> None:
        """Add what `name` can mean on an object, without running any of the object's code."""
        thing, compiler = found.value, self._compiler
        if (id(thing), name, is_users) in self._looked_up:
            return
        self._looked_up.add((id(thing), name, is_users))
        is_named = isinstance(thing, types.ModuleType | types.FunctionType)
        label = f"{found.label if is_named else type(thing).__name__}.{name}"
        if isinstance(thing, types.ModuleType) and compiler.owns_module(thing.__name__):
            self._add(_MISSING if name.startswith("__") else getattr(thing, name, _MISSING), label)
            return
        own, classes = getattr(thing, "__dict__", {}), [kind for kind in type(thing).__mro__ if name in vars(kind)]
        # super() can reach any of them.
        readable = [kind for kind in classes if not (compiler.owns_module(kind.__module__) or kind in _BUILT_IN)]
        if readable:  # A subclass may come to hide the value that it inherits.
            for kind in type(thing).__mro__[: type(thing).__mro__.index(classes[0])]:
                self.guard.watch(label, functools.partial(vars(kind).get, name), True)
        for kind in readable:
            self._note_method(vars(kind)[name], kind)
            if isinstance(vars(kind)[name], types.MemberDescriptorType):
                self._add(self.guard.watch(label, functools.partial(getattr, thing, name, _MISSING), True), label)
            elif not (issubclass(kind, tuple) and name in getattr(kind, "_fields", ())):
                self._add(self.guard.watch(label, functools.partial(vars(kind).get, name), True), label)
        if name in own or readable or (classes and name in ("call", "construct", "forward")):
            self._add(self.guard.watch(label, functools.partial(own.get, name, _MISSING), is_users), label, is_users)


_BUILT_IN = (object, types.ModuleType, types.FunctionType, types.SimpleNamespace, collections.OrderedDict, *_CONTAINERS)


def _is_ours(thing: object) -> bool:
    """Such as an optimizer, whose count or rate a loss may read."""
    return any(kind.__module__.partition(".")[0] == "unistep" for kind in type(thing).__mro__)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
