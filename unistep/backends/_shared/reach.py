"""Finds the models, or the variables, that a function can reach, without running any of its code.

A loss function may call a model that it holds in a closure, a global or an attribute. A step must know of it, to
restore its buffers after a skipped update and to save it. The search reads the names that the function's bytecode
uses, and follows those. It only samples large containers, so a dataset within reach costs nothing.
"""

from __future__ import annotations

import builtins
import collections
import dis
import enum
import functools
import itertools
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from unistep.backends._interface.compilers import nested_code

FRAMEWORKS = frozenset(
    {"torch", "tensorflow", "keras", "tf_keras", "tensorlayerx", "paddle", "mindspore", "jax", "jaxlib", "flax"}
)
_SKIPPED_PACKAGES = FRAMEWORKS | sys.stdlib_module_names | {"numpy", "unistep"}  # Their code is not searched.
# Even a thorough search does not follow every attribute of these packages' objects.
_OPAQUE_PACKAGES = frozenset({*sys.stdlib_module_names, "numpy", "jax", "jaxlib"}) - {"types"}
_INSTALL_PATHS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

_MAPPINGS = (dict, types.MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, tuple, set, frozenset, collections.deque)
_CODE = (types.FunctionType, types.MethodType, functools.partial, functools.partialmethod)
_DESCRIPTORS = (property, functools.cached_property, staticmethod, classmethod)
_OPAQUE_TYPES = (str, enum.Enum, types.BuiltinFunctionType, *weakref.ProxyTypes)
_NAME_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST", "IMPORT_FROM")
# What Python or a framework calls, though no code names it.
_IMPLICIT_METHODS = ("__call__", "__getitem__", "__getattr__", "__iter__", "__enter__", "forward", "call", "construct")


class _Category(enum.Enum):
    LEAF = enum.auto()  # A number, a tensor, or anything else that leads nowhere.
    GOAL = enum.auto()
    CONTAINER = enum.auto()
    OBJECT = enum.auto()
    CALLABLE = enum.auto()
    NAMESPACE = enum.auto()  # A class or a Python module.


class _Limits(NamedTuple):
    """How much of a value is inspected to decide that it is only data. No limit grows with its size."""

    whole: int  # A sequence of up to this many items is inspected in full. For dicts, a search's limit always applies.
    sampled: int  # A longer one is judged by its last item, and by one of each type among this many.
    visits: int  # The most containers and objects to open.


_SEARCHING, _CHECKING = _Limits(128, 2048, 2048), _Limits(16, 0, 32)  # In a search, and in the check on every step.
_MAX_WATCHED_DATA = 256  # The most variables that hold only data and are checked on every step.


class ReferenceSearch:
    """Follows closures, globals, defaults, partials, methods, containers, and the attributes that the code names.

    Args:
        is_goal: Whether to list a thing in `found`. It is asked once for each type.
        is_leaf: Whether a thing is not worth looking into. It too is asked once for each type.
        thorough: Follow every attribute, also those of the goals. Such a search cannot tell when it is out of date.
    """

    def __init__(self, is_goal: Callable[[Any], bool], is_leaf: Callable[[Any], bool], thorough: bool = False) -> None:
        self.found: list[Any] = []  # In an order that follows from the code, and not from its variables' names.
        self._is_goal, self._is_leaf, self._thorough = is_goal, is_leaf, thorough
        self._categories: dict[type, _Category] = {}
        self._leaves: set[type] = set()
        # The state of the breadth-first search.
        self._seen: dict[int, Any] = {}
        self._pending: collections.deque[Any] = collections.deque()
        self._unordered: list[Any] = []  # The items of sets. They come last, so that another route gives their order.
        self._classes: set[type] = set()
        self._holders: list[tuple[Any, set[str]]] = []  # Objects, each with the attributes that have been followed.
        self._names = dict.fromkeys(_IMPLICIT_METHODS)  # The attribute names that the user's code uses.
        self._library_names: dict[str, None] = {}  # Those that installed packages' code uses.
        self._computes_names = False  # Whether the user's code uses `getattr`, `vars` or `__dict__`.
        self._home = ""  # The package of the first function, which is the user's even if it is installed.
        # What `is_current` checks.
        self._references: list[tuple[Callable[[], Any], Any]] = []  # A variable's getter, and its value at the time.
        self._containers: list[Any] = []
        self._sizes: list[int] = []
        self._data: list[Callable[[], Any]] = []  # The getters of variables that held only data.

    def follow(self, *roots: object) -> None:
        self._pending.extend(roots)
        while self._pending or self._follow_attributes() or self._follow_sets():
            self._visit(self._pending.popleft())

    def follow_layers(self, layers: Iterable[Any]) -> None:
        """Search from the methods of a model's layers, and from the functions that they hold."""
        for layer in layers:
            if self._is_user_module(type(layer).__module__):
                self._add_class(type(layer))
            self._pending.extend(value for value in _attributes(layer).values() if type(value) in _CODE)
        self.follow()

    def is_current(self) -> bool:
        """Whether a new search would find the same. This runs on every step, and mostly compares identities."""
        if list(map(len, self._containers)) != self._sizes:
            return False
        for read, value in self._references:
            if read() is not value:
                return False
        for read in self._data:
            if type(read()) not in self._leaves:
                return not self.not_plain_data([read() for read in self._data], strictly=True)
        return True

    def not_plain_data(self, values: Collection[Any], *, strictly: bool = False) -> list[Any]:
        """Those of `values` that a quick look cannot show to be only data.

        A function or a user's object nested inside a value counts only if `strictly` is true.
        """
        if self._leaves.issuperset(map(type, values)):
            return []
        budget = iter(range(_CHECKING.visits))
        return [each for each in values if not self._looks_like_data(each, budget, strictly)]

    def _looks_like_data(self, value: Any, budget: Iterator[int], strictly: bool) -> bool:
        for thing, kind in self._contents(value, _CHECKING, budget):
            matters = strictly or thing is value
            is_new_class = type(thing) not in self._classes and self._is_user_module(type(thing).__module__)
            if kind is _Category.GOAL or (matters and (kind is _Category.CALLABLE or is_new_class)):
                return False
        return True

    def _category(self, thing: Any) -> _Category:
        if (kind := self._categories.get(type(thing))) is None:
            kind = self._categories[type(thing)] = self._classify(thing, type(thing))
            if kind is _Category.LEAF:
                self._leaves.add(type(thing))
        return kind

    def _classify(self, thing: Any, kind: type) -> _Category:
        if issubclass(kind, (*_OPAQUE_TYPES, ReferenceSearch)):
            return _Category.LEAF
        if kind is weakref.ref:
            return _Category.OBJECT
        if issubclass(kind, type | types.ModuleType):
            return _Category.NAMESPACE
        if issubclass(kind, (*_CODE, *_DESCRIPTORS)):
            return _Category.CALLABLE
        if self._is_goal(thing):
            return _Category.GOAL
        if self._is_leaf(thing):
            return _Category.LEAF
        if callable(thing):
            return _Category.CALLABLE
        if issubclass(kind, _CONTAINERS):
            return _Category.CONTAINER
        has_attributes = any("__dict__" in vars(base) or "__slots__" in vars(base) for base in kind.__mro__)
        return _Category.OBJECT if has_attributes else _Category.LEAF

    def _contents(self, value: Any, limits: _Limits, budget: Iterator[int]) -> Iterator[tuple[Any, _Category]]:
        """`value` and a sample of what it holds, nearest first and without the leaves, while `budget` lasts."""
        queue, seen, leaves = [value], {id(value)}, self._leaves
        for thing in queue:
            if (kind := self._category(thing)) is _Category.LEAF or kind is _Category.NAMESPACE:
                continue
            yield thing, kind
            if kind is not _Category.GOAL and next(budget, None) is not None:
                items = _sample(thing if issubclass(type(thing), _CONTAINERS) else _attributes(thing), limits)
                if not leaves.issuperset(map(type, items)):
                    new = {id(item): item for item in items if type(item) not in leaves and id(item) not in seen}
                    queue += new.values()
                    seen.update(new)

    def _is_data(self, value: Any) -> bool:
        """Whether it holds no goal and nothing to call. The methods of what it holds can still use a global."""
        budget = iter(range(_SEARCHING.visits))
        for thing, kind in self._contents(value, _SEARCHING, budget):
            if kind is _Category.GOAL or kind is _Category.CALLABLE:
                return False
            self._add_class(type(thing))
        return next(budget, None) is not None

    def _add(self, read: Callable[[], Any]) -> None:
        """Follow and watch a variable. No reference to data is kept, so it can be replaced and freed at no cost."""
        value = read()
        if self._thorough or self._category(value) is _Category.NAMESPACE:
            self._pending.append(value)
        elif not self._is_data(value):
            self._pending.append(value)
            self._references.append((read, value))
        elif len(self._data) < _MAX_WATCHED_DATA:
            self._data.append(read)

    def _watch_size(self, container: Any) -> None:
        self._containers.append(container)
        self._sizes.append(len(container))

    def _visit(self, thing: Any) -> None:
        if (kind := self._category(thing)) is _Category.LEAF or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if kind is _Category.GOAL:
            self.found.append(thing)
            if not self._thorough or self._is_leaf(thing):
                return
        if kind is _Category.NAMESPACE:
            self._visit_namespace(thing)
        elif type(thing) is types.FunctionType:
            self._visit_function(thing)
        elif issubclass(type(thing), (*_CODE, *_DESCRIPTORS)):
            self._pending.extend(_wrapped_by(thing))
        else:
            self._visit_object(thing)

    def _visit_namespace(self, thing: Any) -> None:
        if isinstance(thing, type):
            self._add_class(thing)
            if self._is_user_module(thing.__module__):
                self._pending.append(vars(thing).get("__init__"))
        elif self._is_user_module(vars(thing).get("__name__", "")):
            self._holders.append((thing, set()))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes:
                self._classes.add(base)
                if _package(base.__module__) not in _SKIPPED_PACKAGES:
                    self._holders.append((base, set()))

    def _visit_object(self, thing: Any) -> None:
        if type(thing) is weakref.ref:
            self._pending.append(thing())
            return
        if issubclass(type(thing), _CONTAINERS):
            self._visit_items(thing)
        elif issubclass(type(thing), collections.UserDict | collections.UserList):
            self._add(functools.partial(vars(thing).get, "data"))
        package = _package(type(thing).__module__)
        if callable(thing) and package in _SKIPPED_PACKAGES and self._category(thing) is not _Category.GOAL:
            self._pending.append(getattr(thing, "__wrapped__", None))  # As from `jit`, or from `lru_cache`.
        self._add_class(type(thing))
        if type(thing) not in _CONTAINERS:
            if is_ours(thing) and not self._thorough:  # unistep's code is not searched, and may use any attribute.
                self._visit_items(_attributes(thing))
            self._holders.append((thing, set()))
            self._watch_size(_own_dict(thing))

    def _visit_items(self, container: Any) -> None:
        if len(container) > _SEARCHING.whole:
            sample = _sample(container, _SEARCHING)
            if not any(map(self._is_more_than_data, sample)):
                self._pending.extend(sample)
                return
        self._watch_size(container)
        if isinstance(container, set | frozenset):
            self._unordered.extend(container)
            return
        base = _base(container)
        is_mapping = base in _MAPPINGS
        for key in list(base.keys(container)) if is_mapping else range(len(container)):
            self._add(functools.partial(base.get if is_mapping else base.__getitem__, container, key))

    def _is_more_than_data(self, item: Any) -> bool:
        """Whether an item shows that its container is not a dataset."""
        kinds = (kind for _, kind in self._contents(item, _SEARCHING, iter(range(_CHECKING.visits))))
        return self._category(item) is _Category.CALLABLE or _Category.GOAL in kinds

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if _package(module) in _SKIPPED_PACKAGES:
            self._pending.extend((*map(_cell_contents, cells.values()), *defaults, *vars(function).values()))
            return
        self._home = self._home or _package(module)
        uses, is_user_code = _uses(function.__code__), self._is_user_module(module)
        for name, is_global in uses.variables:
            if not is_global and name in cells:
                self._add(functools.partial(_cell_contents, cells.pop(name)))
            # A library's globals would lead through all of it.
            elif is_global and is_user_code and (name in function.__globals__ or not hasattr(builtins, name)):
                self._add(functools.partial(function.__globals__.get, name))
        for value in (*map(_cell_contents, cells.values()), *defaults, *vars(function).values()):
            self._add_constant(value)
        for name in uses.imports if is_user_code else ():
            self._pending.extend(map(sys.modules.get, (name, f"{function.__globals__.get('__package__')}.{name}")))
        (self._names if is_user_code else self._library_names).update(dict.fromkeys(uses.attributes))
        self._computes_names |= is_user_code and uses.computes_names

    def _add_constant(self, value: Any) -> None:
        if self._category(value) is not _Category.LEAF:
            self._add(lambda: value)

    def _follow_attributes(self) -> bool:
        """Try each attribute name that the code uses on each object. Returns whether that found anything new."""
        for holder, followed in self._holders:
            attributes = _attributes(holder)
            for name in self._wanted(holder, attributes):
                if name in attributes and name not in followed:
                    followed.add(name)
                    if isinstance(holder, type) and self._category(attributes[name]) is _Category.CALLABLE:
                        self._pending.append(attributes[name])  # A method, which is not worth watching.
                    elif name in _own_dict(holder):
                        self._add(functools.partial(vars(holder).get, name))
                    else:
                        self._add(functools.partial(_read_slot, holder, name))
        return bool(self._pending)

    def _wanted(self, holder: Any, attributes: dict[str, Any]) -> list[str]:
        if isinstance(holder, types.ModuleType):
            return list(self._names)
        is_class = isinstance(holder, type)
        modules = [holder.__module__] if is_class else [base.__module__ for base in type(holder).__mro__]
        is_user_code = self._is_user_module(modules[0])
        if self._thorough and (is_user_code or not (is_class or _package(modules[0]) in _OPAQUE_PACKAGES)):
            return list(attributes)
        has_library = not all(_package(each) in _SKIPPED_PACKAGES or self._is_user_module(each) for each in modules)
        others = attributes if self._computes_names and not is_class else ()
        return [*self._names, *(self._library_names if has_library or is_class else ()), *others]

    def _follow_sets(self) -> bool:
        self._pending.extend(self._unordered)
        self._unordered.clear()
        return bool(self._pending)

    def _is_user_module(self, module: str) -> bool:
        package = _package(module)
        return package not in _SKIPPED_PACKAGES and (package == self._home or not _is_installed(module))


class _Uses(NamedTuple):
    """The names that some code reads, in order."""

    variables: tuple[tuple[str, bool], ...]  # Each with whether it is a global.
    attributes: tuple[str, ...]  # String constants too, since `getattr` may be given one.
    imports: tuple[str, ...]
    computes_names: bool


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> _Uses:
    variables: dict[tuple[str, bool], None] = {}
    attributes: dict[str, None] = {}
    imports: list[str] = []
    for instruction in itertools.chain.from_iterable(map(dis.get_instructions, nested_code(code))):
        operation, value = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            variables[value, operation != "LOAD_DEREF"] = None
        elif operation == "IMPORT_NAME":
            imports.append(value)
        elif operation in _NAME_OPCODES and isinstance(value, str):
            attributes[value] = None
    attributes.pop("__init__", None)  # Through `super()`, it would bring in the constructor of every object.
    computes_names = "__dict__" in attributes or not variables.keys().isdisjoint({("getattr", True), ("vars", True)})
    return _Uses(tuple(variables), tuple(attributes), tuple(imports), computes_names)


def is_ours(thing: object) -> bool:
    return any(_package(base.__module__) == "unistep" for base in type(thing).__mro__)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_installed(module: str) -> bool:
    return str(getattr(sys.modules.get(module), "__file__", None)).startswith(_INSTALL_PATHS)


def _wrapped_by(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial | functools.partialmethod):
        return thing.func, *thing.args, *thing.keywords.values()
    if isinstance(thing, property):
        return (thing.fget,)
    return (thing.func if isinstance(thing, functools.cached_property) else thing.__func__,)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _own_dict(thing: Any) -> dict[str, Any]:
    kind: Any = type(thing)
    return getattr(thing, "__dict__", {}) if _has_dict(kind) else {}


def _attributes(thing: Any) -> dict[str, Any]:
    kind: Any = type(thing)
    if kind is weakref.ref:
        return {"": thing()}
    own, slots = _own_dict(thing), _slots(kind)
    return {**own, **{name: _read_slot(thing, name) for name in slots}} if slots else own


@functools.lru_cache(maxsize=1024)
def _has_dict(kind: type) -> bool:
    return any("__dict__" in vars(base) for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for items in members for name, value in items if isinstance(value, types.MemberDescriptorType))


def _read_slot(thing: Any, name: str) -> Any:
    try:
        return object.__getattribute__(thing, name)
    except AttributeError:
        return None


def _base(container: Any) -> Any:
    """The built-in class of a container. It is read through that, since a subclass's methods could run any code."""
    kind = type(container)
    return kind if kind in _CONTAINERS else next(each for each in _CONTAINERS if issubclass(kind, each))


def _sample(container: Any, limits: _Limits) -> list[Any]:
    base = _base(container)
    is_mapping = base in _MAPPINGS
    values = base.values(container) if is_mapping else base.__iter__(container)
    if base.__len__(container) <= (_SEARCHING.whole if is_mapping else limits.whole):
        return list(values)
    first = list(itertools.islice(values, limits.sampled))
    last = []
    if base not in (set, frozenset):
        last.append(next(reversed(values)) if is_mapping else base.__getitem__(container, -1))
    return [*first[:1], *dict(zip(map(type, first), first, strict=True)).values(), *last]
