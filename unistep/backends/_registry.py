"""Finds the backend for a name or for an object, and loads it on first use.

A backend is built in, or is a plug-in that another package declares as an entry point. No framework is imported until
its backend is loaded.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unistep._utils.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFrameworkError,
    UnistepError,
    type_name,
    warn,
)
from unistep.backends import _libraries
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensors
from unistep.backends._shared import unsupported

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "unistep.backends"  # Of the entry points.


class _BuiltIn(NamedTuple):
    class_name: str  # In the package `unistep.backends._<name>`.
    packages: tuple[str, ...]  # Those whose classes it recognises. If the first is imported, the backend is in use.
    optional: tuple[str, ...] = ()  # It recognises their classes too, but does not need them.


_BUILT_IN = {
    "torch": _BuiltIn("TorchBackend", ("torch",)),
    "tensorflow": _BuiltIn("TensorFlowBackend", ("tensorflow", "keras")),
    "paddle": _BuiltIn("PaddleBackend", ("paddle",)),
    "mindspore": _BuiltIn("MindSporeBackend", ("mindspore",)),
    "numpy": _BuiltIn("NumpyBackend", ("numpy",), ("cupy",)),
    # Flax comes first, as the sign that JAX is in use: TensorFlow imports jax itself.
    "jax": _BuiltIn("JaxBackend", ("flax", "jax")),
}
_ALIASES = {"pytorch": "torch", "tf": "tensorflow", "paddlepaddle": "paddle", "ms": "mindspore"}


# Plug-ins


class _PlugIn(NamedTuple):
    """The entry points that have one name. More than one is an error."""

    name: str
    points: list[EntryPoint]

    def __str__(self) -> str:
        origins = (f"{point.value}, from {point.dist.name}" if point.dist else point.value for point in self.points)
        return f"The backend {self.name!r} ({'; '.join(origins)})"

    def require_one(self) -> None:
        if len(self.points) > 1:
            raise InvalidValueError(f"{self} is declared by several packages. Uninstall all but one.")

    def load(self) -> Backend:
        self.require_one()
        kind, error = _import_plug_in(self.points[0])
        if error is not None:
            raise MissingFrameworkError(
                f"{self} cannot be imported: {type(error).__name__}: {error}. Repair its package, or uninstall it."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            found = f"the class {kind.__name__}" if isinstance(kind, type) else f"an object of type {type_name(kind)}"
            raise InvalidTypeError(f"{self} must be a subclass of unistep.backends.Backend, not {found}.")
        if (own := vars(kind).get("name", self.name)) != self.name:
            raise InvalidValueError(f"{self} calls itself {own!r}. Set its `name` to {self.name!r}, or leave that out.")
        try:
            backend = kind()
        except Exception as failure:
            raise InvalidTypeError(f"{self} cannot be made: {type(failure).__name__}: {failure}.") from failure
        if not isinstance(getattr(backend, "tensors", None), Tensors):
            raise InvalidTypeError(f"{self} must have an instance of unistep.backends.Tensors as its `tensors`.")
        vars(backend)["name"] = self.name
        return backend


@functools.cache
def plug_ins() -> dict[str, _PlugIn]:
    """By name. Scanning the installed packages is slow, so it waits for a name or object that is not built in."""
    from importlib.metadata import entry_points

    points: dict[str, dict[str, EntryPoint]] = defaultdict(dict)
    for point in entry_points(group=GROUP):
        points[point.name.lower()].setdefault(point.value, point)
    return {name: _PlugIn(name, list(points[name].values())) for name in sorted(points)}


@functools.cache
def _import_plug_in(point: EntryPoint) -> tuple[object, Exception | None]:
    """A failure is cached too. Otherwise the broken module would run again for every object that is looked up."""
    try:
        return point.load(), None
    except Exception as error:
        return None, error


# By name


def names() -> list[str]:
    """Those of all backends. A plug-in cannot take the name of a built-in one."""
    return [*_BUILT_IN, *(name for name in plug_ins() if name not in _BUILT_IN and name not in _ALIASES)]


def canonical_name(given: str, label: str = "") -> str:
    """The backend that a user's spelling means. `label` is the variable or the argument that had it."""
    spelling = given.strip().lower()
    name = _ALIASES.get(spelling, spelling)
    if name not in _BUILT_IN and name not in names():
        prefix = f"{label}=" if label else ""
        raise InvalidValueError(f"{prefix}{given!r} is not a backend. Choose from: {', '.join(names())}.")
    return name


def installed_name(label: str, given: str) -> str:
    """Like `canonical_name`, but it also raises if the backend is not installed. It imports nothing."""
    name = canonical_name(given, label)
    if name not in _BUILT_IN:
        plug_ins()[name].require_one()  # Its module imports unistep, and may be the one that is doing so now.
        return name
    # Importing Keras or Paddle would write files and set thread counts.
    for package in _BUILT_IN[name].packages:
        if package != "flax" and importlib.util.find_spec(package) is None:  # Keras on JAX does without Flax.
            raise MissingFrameworkError(
                f"{label}={given} needs the package {package!r}, which is not installed. "
                f"Install it with: pip install 'unistep[{name}]'"
            )
    return name


def is_installed(name: str) -> bool:
    """Whether the backend's main package is. TensorFlow without Keras counts as installed, and broken."""
    return name not in _BUILT_IN or importlib.util.find_spec(_BUILT_IN[name].packages[0]) is not None


def versions(name: str) -> dict[str, str]:
    """By distribution. If two provide one package, as paddlepaddle and paddlepaddle-gpu do, both are listed."""
    import importlib.metadata  # It is slow to import, and only reports need it.

    packages = _BUILT_IN[name].packages if name in _BUILT_IN else [plug_ins()[name].points[0].module.split(".")[0]]
    found = {}
    for package in packages:
        for distribution in _distributions().get(package, [package]):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[distribution] = importlib.metadata.version(distribution)
    return found


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    import importlib.metadata

    return importlib.metadata.packages_distributions()


def _from_environment() -> tuple[str, str | None]:
    """The variable that selects a backend, and that backend's name."""
    for variable in ("UNISTEP_BACKEND", "TL_BACKEND"):
        if given := os.environ.get(variable, "").strip():
            return variable, installed_name(variable, given)
    return "", None


_VARIABLE, SELECTED = _from_environment()


def load(name: str) -> Backend:
    """The one instance of a backend. It also serves the libraries, such as Keras, that have been imported by now."""
    backend = _instance(name)
    _libraries.attach(backend)
    return backend


@functools.cache
def _instance(name: str) -> Backend:
    if name in _BUILT_IN:
        backend: Backend = getattr(importlib.import_module(f"unistep.backends._{name}"), _BUILT_IN[name].class_name)()
    else:
        backend = plug_ins()[name].load()
    copyreg.pickle(type(backend), _reduce)
    return backend


def _reduce(backend: Backend) -> tuple[Any, ...]:
    """A backend is pickled and copied by name, so that each process has one instance."""
    return _load_with_libraries, (backend.name, list(_libraries.attached_to(backend)))


def _load_with_libraries(name: str, libraries: Sequence[str]) -> Backend:
    """They are imported first, because the pickle may reach their models only after the backend."""
    for package in libraries:
        importlib.import_module(package)
    return load(name)


def imported() -> list[Backend]:
    """The built-in backends whose frameworks the program has imported, among those that it can use."""
    in_use = [name for name, built_in in _BUILT_IN.items() if built_in.packages[0] in sys.modules]
    usable = [name for name in in_use if all(map(importlib.util.find_spec, _BUILT_IN[name].packages))]
    return [load(name) for name in ([SELECTED] if SELECTED else usable)]


# By object


def name_of(thing: object) -> str | None:
    """The backend whose framework made a model or tensor, or None for a plain Python object."""
    if SELECTED is not None and SELECTED not in _BUILT_IN and _recognises(load(SELECTED), thing):
        return SELECTED  # Even if the object derives from a class of a built-in backend's framework.
    packages = _packages_of(thing)
    unsupported.refuse(thing)
    if under_library := _libraries.backend_name(packages):
        return under_library
    for name, built_in in _BUILT_IN.items():
        if packages.intersection(built_in.packages + built_in.optional):
            return name
    if packages <= {"builtins", "functools", "unistep"}:
        return None
    claims, faults = _ask_plug_ins(thing)
    if len(claims) > 1:
        raise InvalidValueError(
            f"The backends {' and '.join(claims)} each take {type_name(thing)} for their own. "
            "Choose one with UNISTEP_BACKEND."
        )
    if claims:
        return claims[0]
    if load("numpy").is_module(thing) and load("numpy").weights(thing):
        return "numpy"
    for fault in faults:  # The object may belong to a plug-in that could not say so.
        _warn_once(fault)
    return None


def _packages_of(thing: object) -> set[str]:
    return {str(kind.__module__).partition(".")[0] for kind in type(thing).__mro__}


def _recognises(backend: Backend, thing: object) -> bool:
    return backend.is_module(thing) or backend.tensors.owns(thing)


def _ask_plug_ins(thing: object) -> tuple[list[str], list[str]]:
    """The plug-ins that recognise an object, and an error message for each that cannot be asked."""
    claims, faults = [], []
    for name, plug_in in plug_ins().items():
        if name in _BUILT_IN or name in _ALIASES:
            faults.append(f"{plug_in} has the name of a built-in backend. Give its entry point another.")
            continue
        try:
            backend = load(name)
        except UnistepError as error:
            faults.append(str(error))
            continue
        try:
            claims += [name] if _recognises(backend, thing) else []
        except UnistepError:
            raise  # It knows the object, and refuses it.
        except Exception as error:
            faults.append(f"{plug_in} raised {error!r} when asked whether a {type_name(thing)} is its own.")
    return claims, faults


@functools.cache
def _warn_once(fault: str) -> None:
    warn(f"{fault} Until that is fixed, unistep may not recognise that backend's models and tensors.")


def resolve(things: Iterable[tuple[str, object]]) -> Backend | None:
    """The backend that the environment and these `(label, object)` pairs agree on. None if none of them has one."""
    chosen, because = SELECTED, f"{_VARIABLE} selects {SELECTED}"
    for label, thing in things:
        name = name_of(thing)
        if chosen is None and name is not None:
            chosen, because = name, f"{label} comes from {name}"
        elif name not in (None, chosen):
            advice = f"Set {_VARIABLE}={name}, or leave it unset." if SELECTED else "Use one framework for all."
            raise InvalidTypeError(f"{label} is a {name} object ({type_name(thing)}), but {because}. {advice}")
    return None if chosen is None else load(chosen)


def backend_of(label: str, tensor: object) -> Backend:
    """The backend of a tensor. Raises if it is not a tensor."""
    backend = resolve([(label, tensor)])
    if backend is None or not backend.tensors.owns(tensor):
        raise InvalidTypeError(f"{label} must be a tensor, not {type_name(tensor)}.")
    return backend


def as_weights(things: Sequence[object]) -> list[object]:
    """A library's variables as `Tensors.as_weight` gives them, and the rest as they are."""
    kinds = {type(thing): thing for thing in things}
    names = {kind: _libraries.backend_name(_packages_of(thing)) for kind, thing in kinds.items()}
    return [load(name).tensors.as_weight(thing) if (name := names[type(thing)]) else thing for thing in things]


def require_tensor(backend: Backend, label: str, tensor: object) -> None:
    if not backend.tensors.owns(tensor):
        origin = name_of(tensor)
        found = type_name(tensor) if origin in (None, backend.name) else f"a {origin} object ({type_name(tensor)})"
        raise InvalidTypeError(f"{label} must be a {backend.name} tensor, not {found}.")


def to_host(value: Any) -> Any:
    """A tensor of any framework as a NumPy array. Anything else is returned as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "shape") or (name := name_of(value)) is None:
        return value
    tensors = load(name).tensors
    return tensors.to_numpy(value) if tensors.owns(value) else value
