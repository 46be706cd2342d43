"""Finds the backend for a name or for an object, and loads it on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from unistep._errors import InvalidTypeError, InvalidValueError, MissingFrameworkError, type_name
from unistep.backends._backend import Backend

ENTRY_POINT_GROUP = "unistep.backends"


class _BuiltIn(NamedTuple):
    class_name: str
    packages: tuple[str, ...]  # Whose classes it recognises. It needs all of them.


_BUILT_IN = {
    "torch": _BuiltIn("TorchBackend", ("torch",)),
    "tensorflow": _BuiltIn("TensorFlowBackend", ("tensorflow", "keras")),
    "paddle": _BuiltIn("PaddleBackend", ("paddle",)),
    "mindspore": _BuiltIn("MindSporeBackend", ("mindspore",)),
    "numpy": _BuiltIn("NumpyBackend", ("numpy",)),
    # Flax comes first, as the sign that JAX is in use: TensorFlow imports jax itself.
    "jax": _BuiltIn("JaxBackend", ("flax", "jax")),
}
_ALIASES = {"pytorch": "torch", "tf": "tensorflow", "paddlepaddle": "paddle", "ms": "mindspore"}


@functools.cache
def _plug_ins() -> dict[str, str]:
    # Scanning the installed packages is slow, so it waits until a name or an object is not one of ours.
    from importlib.metadata import entry_points

    found = {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return {name: target for name, target in found.items() if name not in _BUILT_IN}


def _from_environment() -> tuple[str, str | None]:
    """The variable that chose a backend, and that backend's name."""
    for variable in ("UNISTEP_BACKEND", "TL_BACKEND"):
        if given := os.environ.get(variable, "").strip():
            break
    else:
        return "", None
    name = _ALIASES.get(given.lower(), given.lower())
    if name in _BUILT_IN:
        # Only look for the framework. Importing Keras or Paddle writes files and sets thread counts.
        for package in _BUILT_IN[name].packages:
            if importlib.util.find_spec(package) is None:
                raise MissingFrameworkError(
                    f"{variable}={given} needs the package {package!r}, which is not installed. "
                    f"Install it with: pip install 'unistep[{name}]'"
                )
    elif name not in _plug_ins():
        raise InvalidValueError(
            f"{variable}={given!r} is not a backend. Choose from: {', '.join([*_BUILT_IN, *_plug_ins()])}."
        )
    return variable, name


_VARIABLE, SELECTED = _from_environment()


@functools.cache
def load(name: str) -> Backend:
    target = f"unistep.backends._{name}:{_BUILT_IN[name].class_name}" if name in _BUILT_IN else _plug_ins()[name]
    module, _, attribute = target.partition(":")
    backend: Backend = getattr(importlib.import_module(module), attribute)()
    return backend


def imported() -> list[Backend]:
    """The built-in backends whose frameworks the program has imported, among those that it can use."""
    names = [name for name, built_in in _BUILT_IN.items() if built_in.packages[0] in sys.modules]
    names = [name for name in names if all(map(importlib.util.find_spec, _BUILT_IN[name].packages))]
    return [load(name) for name in ([SELECTED] if SELECTED else names)]


def name_of(thing: object) -> str | None:
    """The backend whose framework made a model or tensor, or None for a plain Python object."""
    packages = {str(kind.__module__).partition(".")[0] for kind in type(thing).__mro__}
    for name, built_in in _BUILT_IN.items():
        if packages.intersection(built_in.packages):
            return name
    if packages <= {"builtins", "functools", "unistep"}:
        return None
    for name in _plug_ins():
        backend = load(name)
        if backend.is_module(thing) or backend.tensors.owns(thing):
            return name
    return "numpy" if load("numpy").is_module(thing) and load("numpy").weights(thing) else None


def resolve(things: Iterable[tuple[str, object]]) -> Backend | None:
    """The one backend that `(label, object)` pairs and the environment agree on, if any of them says."""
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
    """The backend of a tensor, which must be one."""
    backend = resolve([(label, tensor)])
    if backend is None or not backend.tensors.owns(tensor):
        raise InvalidTypeError(f"{label} must be a tensor, not {type_name(tensor)}.")
    return backend


def require_tensor(backend: Backend, label: str, tensor: object) -> None:
    if not backend.tensors.owns(tensor):
        origin = name_of(tensor)
        found = type_name(tensor) if origin in (None, backend.name) else f"a {origin} object ({type_name(tensor)})"
        raise InvalidTypeError(f"{label} must be a {backend.name} tensor, not {found}.")
