"""A static analysis of whether a forward pass is pure, so that tracing it once is safe. It runs none of the code.

Code gets values from its globals, its closure, its arguments, and the attributes and items of those. The analysis does
not work out which value flows where. It assumes that every attribute name in the user's code is read from every object
that it has found (after `self.`, from every instance of the method's class), and that every callable is called. So it
is conservative: it finds too much rather than too little.

The framework's own code is not analysed. Its `GraphCompiler` says which of that is pure, and what a layer reads.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from unistep._steps.compile.bytecode import OuterName, summarize
from unistep._steps.compile.frozen import SCALARS, FrozenValues
from unistep._steps.with_loss import WithLoss
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import GraphCompiler
from unistep.backends._interface.tensors import Tensor

_MISSING = object()
_OF_WITH_LOSS = ("_backbone", "_given_loss", "forward")  # The attributes that a `WithLoss` reads in a forward pass.
_CONTAINERS = (list, tuple, set, frozenset, dict)
_BUILT_IN = (object, types.ModuleType, types.FunctionType, types.SimpleNamespace, collections.OrderedDict, *_CONTAINERS)
# Past these sizes, checking a container on every step would cost more than compiling saves.
_MOST_ITEMS, _MOST_BYTES = 10_000, 1 << 20

_IMMUTABLE = (*SCALARS, range, slice, type(...), type(NotImplemented), np.dtype)
# These read a tensor's value, or reach state in a way that the analysis cannot follow.
_IMPURE_ATTRIBUTES = frozenset(
    "numpy item tolist __dict__ __setattr__ __delattr__ __setitem__ __getattribute__ __globals__ __class__".split()  # noqa: SIM905
)
# Python calls these implicitly, so the bytecode never names them.
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_PROTOCOLS = (
    "call getattr getattribute get getitem missing iter next len enter exit bool int float index neg array lt gt le ge "
    "contains reversed abs pos invert round"
)
_IMPLICIT_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _PROTOCOLS.split()),
)

_PURE_NAMES = {
    builtins: "abs all any bool callable dict divmod enumerate filter float frozenset int isinstance len list map max "
    "min pow range reversed round set slice sorted str sum super tuple zip",
    np: "arange array asarray ceil clip concatenate cumprod cumsum expand_dims eye full linspace max mean min ndarray "
    "ones outer prod repeat reshape stack sum tile transpose tril triu where zeros",
    functools: "partial reduce",
    itertools: "accumulate chain combinations islice pairwise product zip_longest",
    operator: "add itemgetter matmul mul neg sub truediv",
    math: " ".join(name for name in vars(math) if not name.startswith("_")),
}
_PURE = {id(getattr(module, name)) for module, names in _PURE_NAMES.items() for name in names.split()}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class _Reached(NamedTuple):
    value: Any
    label: str
    is_user_value: bool


class PurityAnalysis:
    """Analyses all that can be reached from `roots`, whose keys are labels for messages.

    `impurities` lists, in words, why a graph might not do what the code does. `frozen` has every Python value that the
    code can read.
    """

    def __init__(self, compiler: GraphCompiler, is_tensor: Callable[[object], bool], roots: Mapping[str, Any]) -> None:
        self.impurities: list[str] = []
        self.frozen = FrozenValues()
        self.names: set[str] = set()  # The attributes and built-ins that the user's code reads.
        self.functions: list[types.FunctionType] = []
        self.tensors: list[Tensor] = []
        self._compiler, self._is_tensor = compiler, is_tensor
        self._seen: dict[int, Any] = {}
        self._looked_up: set[tuple[int, str, bool]] = set()
        self._objects: list[_Reached] = []
        self._used_names: dict[tuple[type, str], None] = {}  # (class of the objects, attribute), in order.
        self._method_classes: dict[int, type] = {}  # By a method's identity, its class.
        self._pending = collections.deque(_Reached(value, label, True) for label, value in roots.items())
        while self._pending:
            found = self._pending.popleft()
            if not isinstance(found.value, _IMMUTABLE) and id(found.value) not in self._seen:
                self._seen[id(found.value)] = found.value
                self._visit(*found)

    @property
    def objects(self) -> list[Any]:
        return [found.value for found in self._objects]

    def _enqueue(self, value: Any, label: str, is_user_value: bool = True) -> None:
        if value is not _MISSING:
            self._pending.append(_Reached(value, label, is_user_value))

    def _watch(self, label: str, read: Callable[[], Any], is_user_value: bool = True) -> None:
        self._enqueue(self.frozen.add(label, read, is_user_value), label, is_user_value)

    def _visit(self, value: Any, label: str, is_user_value: bool) -> None:
        if _is_known_pure(value):
            return
        if isinstance(value, types.FunctionType):
            self._visit_function(value, label)
        elif isinstance(value, enum.Enum):
            self._enqueue(tuple(_parts_of_enum_member(value)), label)
        elif _is_named_tuple(value):
            self._enqueue(tuple.__new__(value), label)  # An empty instance, to find the class's methods.
        elif isinstance(value, types.MethodType) and _is_standard(getattr(value, "__module__", None)):
            self._require_pure(value, label)
        elif isinstance(value, types.MethodType):
            for kind in type(value.__self__).__mro__:
                self._record_method_class(value.__func__, kind)
            self._enqueue(value.__self__, type(value.__self__).__name__)
            if not self._compiler.owns_module(getattr(value.__func__, "__module__", None)):
                self._enqueue(value.__func__, label)
            elif self._compiler.is_impure(value.__name__):
                self.impurities.append(f"{label} is {_name_of(value)}, which is not known to be pure")
        elif isinstance(value, functools.partial):
            self._enqueue((value.func, *value.args, value.keywords), label)
        elif isinstance(value, property | staticmethod | classmethod):
            self._enqueue(value.fget if isinstance(value, property) else value.__func__, label)
        elif isinstance(value, type | types.BuiltinFunctionType):
            self._require_pure(value, label)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_BYTES or value.dtype.hasobject:
                self.impurities.append(f"{label} is an array too large to watch for changes")
            else:
                self.frozen.add_array(label, value)
        else:
            self._visit_object(value, label, is_user_value)

    def _visit_object(self, value: Any, label: str, is_user_value: bool) -> None:
        compiler = self._compiler
        attributes = _OF_WITH_LOSS if isinstance(value, WithLoss) else compiler.attributes(value)
        is_native = compiler.owns_module(type(value).__module__)
        if obstacle := compiler.obstacle(value):
            self.impurities.append(f"{label} {obstacle}")
        if self._is_tensor(value):
            self.tensors.append(value)
            if read := compiler.state_reader(value):
                self.frozen.add_by_equality(label, read)
        elif attributes is None and isinstance(value, _CONTAINERS):
            self._visit_items(value, label, is_user_value)
            if type(value).__module__ in ("builtins", "collections"):
                self._enqueue(getattr(value, "default_factory", None), label)
                return
        elif attributes is None and (_is_unistep_object(value) or not (is_native or _has_visible_state(value))):
            self.impurities.append(f"{label} is a {type_name(value)}, whose state cannot be watched")
            return
        for inner in compiler.wrapped(value):
            self._enqueue(inner, label)
        found = _Reached(value, label, is_user_value)
        for name in attributes or ():
            self._look_up(found, name, is_user_value=False)
        self._add_object(found, () if is_native else _IMPLICIT_METHODS)

    def _add_object(self, found: _Reached, implicit: Iterable[str] = ()) -> None:
        """Look up on an object every attribute name that the code uses. Names found later are looked up then."""
        self._objects.append(found)
        wanted = [name for kind, name in self._used_names if kind in type(found.value).__mro__]
        for name in (*wanted, *implicit):
            self._look_up(found, name)

    def _visit_items(self, container: Any, label: str, is_user_value: bool) -> None:
        if len(container) > _MOST_ITEMS:
            self.impurities.append(f"{label} has too many items to watch for changes")
            return
        if not isinstance(container, tuple | frozenset):
            self.frozen.add_items(label, container, is_user_value)
        for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
            self._enqueue(item, f"{label}[{key!r}]", is_user_value)
            if not isinstance(key, _IMMUTABLE):
                self._enqueue(key, f"a key of {label}", is_user_value)

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        home, owns = function.__globals__.get("__name__"), self._compiler.owns_module
        if owns(home) and (not owns(function.__module__) or "<locals>" in function.__qualname__):
            # The framework's wrapper around a user's function, as for gradient checkpointing.
            cells = [_contents(cell) for cell in function.__closure__ or ()]
            for inner in (*cells, getattr(function, "__wrapped__", None)):
                is_native = isinstance(inner, types.FunctionType) and owns(inner.__module__)
                if callable(inner) and not isinstance(inner, type) and (not is_native or "<locals>" in repr(inner)):
                    self._enqueue(inner, label)
        elif owns(home) or _is_standard(home):
            self._require_pure(function, label)
        else:
            self._visit_user_function(function)

    def _require_pure(self, thing: Any, label: str) -> None:
        compiler, module = self._compiler, str(getattr(thing, "__module__", ""))
        is_stateful = isinstance(thing, type) and compiler.makes_state(thing)
        if not module.startswith(compiler.pure_modules) or is_stateful or compiler.is_impure(thing.__name__):
            named = "" if label.endswith(thing.__name__) else f" ({_name_of(thing)})"
            self.impurities.append(f"{label}{named} is not known to be pure")

    def _visit_user_function(self, function: types.FunctionType) -> None:
        name, found = _name_of(function), summarize(function.__code__)
        if name == "<lambda>":
            name = f"the lambda on line {function.__code__.co_firstlineno}"
        self.functions.append(function)
        self.frozen.add(f"the code of {name}", functools.partial(getattr, function, "__code__"))
        self.impurities.extend(f"{name} {effect}" for effect in found.effects)
        for kind in ("__defaults__", "__kwdefaults__"):
            if getattr(function, kind):
                self._watch(f"{name}'s defaults", functools.partial(getattr, function, kind))
        if vars(function):
            self._add_object(_Reached(function, name, is_user_value=True))
        for reference in found.references:
            self._follow(function, name, reference)
        self._use_names(found.own_attributes, name, self._method_classes.get(id(function), object))
        self._use_names(found.attributes, name)

    def _follow(self, function: types.FunctionType, user: str, reference: OuterName) -> None:
        """Resolve a global or a closure variable of `function`, whose name for messages is `user`."""
        name, attributes = reference.name, list(reference.attributes)
        label = f"{user}'s {name}"
        if not reference.is_global:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            value = self.frozen.add(label, functools.partial(_contents, cell))
        elif name in function.__globals__:
            value = self.frozen.add(label, functools.partial(function.__globals__.get, name))
        else:
            value = getattr(builtins, name, _MISSING)
            self._use_names([name] if name == "len" else [], user)
        # Here it is known whose attribute this is, so `np.pi` does not bring in the rest of NumPy.
        while attributes and isinstance(value, types.ModuleType | type):
            owner, name = value, attributes.pop(0)
            label, read = f"{label}.{name}", functools.partial(getattr, owner, name, _MISSING)
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            is_fixed = self._compiler.owns_module(home) or _is_standard(home)
            value = read() if is_fixed or inspect.ismethod(read()) else self.frozen.add(label, read)
        self._enqueue(value, label)
        self._use_names(attributes, user)

    def _use_names(self, names: Iterable[str], user: str, kind: type = object) -> None:
        """Record that the code reads these attributes from some instance of `kind`."""
        for name in names:
            if name in _IMPURE_ATTRIBUTES or self._compiler.is_impure(name):
                self.impurities.append(f"{user} uses .{name}")
            elif (kind, name) not in self._used_names:
                self.names.add(name)
                self._used_names[kind, name] = None
                for found in self._objects:
                    if kind in type(found.value).__mro__:
                        self._look_up(found, name)

    def _record_method_class(self, function: object, kind: type) -> None:
        """Only for a function defined in that class. One that is merely assigned to it may have another `self`."""
        if isinstance(function, types.FunctionType) and function.__qualname__.rpartition(".")[0] == kind.__qualname__:
            self._method_classes[id(function)] = kind

    def _look_up(self, found: _Reached, name: str, is_user_value: bool = True) -> None:
        """Enqueue all that `name` can resolve to on an object, without running any of the object's code."""
        thing, compiler = found.value, self._compiler
        if (id(thing), name, is_user_value) in self._looked_up:
            return
        self._looked_up.add((id(thing), name, is_user_value))
        is_named = isinstance(thing, types.ModuleType | types.FunctionType)
        label = f"{found.label if is_named else type(thing).__name__}.{name}"
        if isinstance(thing, types.ModuleType) and compiler.owns_module(thing.__name__):
            self._enqueue(_MISSING if name.startswith("__") else getattr(thing, name, _MISSING), label)
            return
        own, classes = getattr(thing, "__dict__", {}), [kind for kind in type(thing).__mro__ if name in vars(kind)]
        # super() can reach any of them.
        readable = [kind for kind in classes if not (compiler.owns_module(kind.__module__) or kind in _BUILT_IN)]
        if readable:  # A subclass may later shadow the value that it inherits.
            for kind in type(thing).__mro__[: type(thing).__mro__.index(classes[0])]:
                self.frozen.add(label, functools.partial(vars(kind).get, name))
        for kind in readable:
            self._record_method_class(vars(kind)[name], kind)
            if isinstance(vars(kind)[name], types.MemberDescriptorType):
                self._watch(label, functools.partial(getattr, thing, name, _MISSING))
            elif not (issubclass(kind, tuple) and name in getattr(kind, "_fields", ())):
                self._watch(label, functools.partial(vars(kind).get, name))
        if name in own or readable or (classes and name in ("call", "construct", "forward")):
            self._watch(label, functools.partial(own.get, name, _MISSING), is_user_value)


def _is_known_pure(thing: object) -> bool:
    """Whether a function or a class gives a result that depends on its arguments alone, and changes nothing."""
    if isinstance(thing, type) and issubclass(thing, BaseException | np.generic | enum.Enum):
        return True
    return id(thing) in _PURE or isinstance(thing, np.ufunc)


def _is_named_tuple(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, tuple) and hasattr(thing, "_fields")


def _parts_of_enum_member(member: enum.Enum) -> list[object]:
    """The value of an enum's member, and the methods that were written for it."""
    written = (kind for kind in type(member).__mro__ if not _is_standard(kind.__module__))
    methods = (each for kind in written for name, each in vars(kind).items() if name[0] != "_" or name == "__call__")
    return [member._value_, *(each for each in methods if isinstance(each, types.FunctionType | property))]


def _is_standard(module: object) -> bool:
    """Whether a module, by name, is Python's or NumPy's. Their callables count as impure unless they are listed."""
    return isinstance(module, str) and module.partition(".")[0] in (*sys.stdlib_module_names, "numpy")


def _has_visible_state(thing: object) -> bool:
    """False for what keeps state outside its attributes and items, such as an iterator, a file or a generator."""
    plain = (object, types.ModuleType, types.SimpleNamespace, tuple, list, dict)
    return all(
        kind in plain or kind.__module__ == "typing" or kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        for kind in type(thing).__mro__
    )


def _name_of(thing: Any) -> str:
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or type(thing).__name__
    return str(name).rpartition("<locals>.")[2]


def _is_unistep_object(thing: object) -> bool:
    """Such as an optimizer, whose step count or learning rate a loss may read."""
    return any(kind.__module__.partition(".")[0] == "unistep" for kind in type(thing).__mro__)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
