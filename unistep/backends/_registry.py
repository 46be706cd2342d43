"""Finds the backend for a name or for an object, and loads it on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from unistep._utils.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFrameworkError,
    UnistepError,
    type_name,
    warn,
)
from unistep.backends import _entry_points, _libraries
from unistep.backends._interface.backend import Backend
from unistep.backends._shared import unsupported


class _BuiltIn(NamedTuple):
    class_name: str
    packages: tuple[str, ...]  # Whose classes it recognises. The first is the sign that it is in use.
    optional: tuple[str, ...] = ()  # Whose classes it recognises too, and does not need.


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


def _plug_ins() -> dict[str, str]:
    """Each plug-in's class, as "module:name". None can take the name of a built-in backend."""
    declared = _entry_points.declared().items()
    return {name: each.points[0].value for name, each in declared if name not in _BUILT_IN and name not in _ALIASES}


def _from_environment() -> tuple[str, str | None]:
    """The variable that chose a backend, and that backend's name."""
    for variable in ("UNISTEP_BACKEND", "TL_BACKEND"):
        if given := os.environ.get(variable, "").strip():
            break
    else:
        return "", None
    return variable, installed_name(variable, given)


def installed_name(label: str, given: str) -> str:
    """The name of the backend that a variable or an argument asks for. It raises unless that can be loaded."""
    spelling = given.strip().lower()
    name = _ALIASES.get(spelling, spelling)
    if name in _BUILT_IN:
        # Only look for the framework. Importing Keras or Paddle writes files and sets thread counts.
        for package in _BUILT_IN[name].packages:
            if package != "flax" and importlib.util.find_spec(package) is None:  # Keras on JAX does without Flax.
                raise MissingFrameworkError(
                    f"{label}={given} needs the package {package!r}, which is not installed. "
                    f"Install it with: pip install 'unistep[{name}]'"
                )
    elif name not in _plug_ins():
        raise InvalidValueError(
            f"{label}={given!r} is not a backend. Choose from: {', '.join([*_BUILT_IN, *_plug_ins()])}."
        )
    else:
        # It is not loaded yet. Its module imports unistep, and may be the one that is doing so now.
        _entry_points.declared()[name].require_one()
    return name


_VARIABLE, SELECTED = _from_environment()


def load(name: str) -> Backend:
    backend = _instance(name)
    _libraries.attach(backend)
    return backend


@functools.cache
def _instance(name: str) -> Backend:
    if name not in _BUILT_IN:
        return _entry_points.declared()[name].load()
    backend: Backend = getattr(importlib.import_module(f"unistep.backends._{name}"), _BUILT_IN[name].class_name)()
    return backend


def imported() -> list[Backend]:
    """The built-in backends whose frameworks the program has imported, among those that it can use."""
    names = [name for name, built_in in _BUILT_IN.items() if built_in.packages[0] in sys.modules]
    names = [name for name in names if all(map(importlib.util.find_spec, _BUILT_IN[name].packages))]
    return [load(name) for name in ([SELECTED] if SELECTED else names)]


def name_of(thing: object) -> str | None:
    """The backend whose framework made a model or tensor, or None for a plain Python object."""
    if SELECTED is not None and SELECTED not in _BUILT_IN and _recognises(load(SELECTED), thing):
        return SELECTED  # Even if the object derives from a class of a built-in backend's framework.
    packages = _packages_of(thing)
    unsupported.refuse(thing)
    if beneath := _libraries.backend_name(packages):
        return beneath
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
    """The plug-ins that recognise an object, and what is wrong with those that cannot be asked."""
    claims, faults = [], []
    for name, plug_in in _entry_points.declared().items():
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
    warn(f"{fault} Until that is mended, unistep may not recognise that backend's models and tensors.")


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


def as_weights(things: Iterable[object]) -> list[object]:
    """A library's variables as `Tensors.as_weight` gives them, and the rest as they are."""
    things = list(things)
    kinds = {type(thing): thing for thing in things}
    names = {kind: _libraries.backend_name(_packages_of(thing)) for kind, thing in kinds.items()}
    return [load(name).tensors.as_weight(thing) if (name := names[type(thing)]) else thing for thing in things]


def require_tensor(backend: Backend, label: str, tensor: object) -> None:
    if not backend.tensors.owns(tensor):
        origin = name_of(tensor)
        found = type_name(tensor) if origin in (None, backend.name) else f"a {origin} object ({type_name(tensor)})"
        raise InvalidTypeError(f"{label} must be a {backend.name} tensor, not {found}.")
