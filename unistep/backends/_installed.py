"""Which frameworks are there, found without importing any."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Mapping

from unistep._utils.errors import InvalidValueError
from unistep.backends._registry import _ALIASES, _BUILT_IN, _plug_ins


def names() -> list[str]:
    return [*_BUILT_IN, *_plug_ins()]


def resolved(given: str) -> str:
    name = given.strip().lower()
    if (name := _ALIASES.get(name, name)) not in names():
        raise InvalidValueError(f"{given!r} is not a backend. Choose from: {', '.join(names())}.")
    return name


def is_installed(name: str) -> bool:
    """Whether its main package is. TensorFlow without Keras is installed and broken."""
    return name not in _BUILT_IN or importlib.util.find_spec(_BUILT_IN[name].packages[0]) is not None


def versions(name: str) -> dict[str, str]:
    """By distribution, so that two which claim one package both show, as paddlepaddle and paddlepaddle-gpu can."""
    import importlib.metadata  # It is slow to import, and only reports need it.

    packages = _BUILT_IN[name].packages if name in _BUILT_IN else [_plug_ins()[name].partition(":")[0].split(".")[0]]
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
