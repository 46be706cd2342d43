"""The state of every random generator that a run can draw from, at one moment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from unistep import _networks
from unistep._checkpoint import random_state
from unistep._interrupts import Uninterrupted
from unistep.backends._backend import Backend, RandomSource
from unistep.backends._tensors import Array

RandomState: TypeAlias = dict[str, Array]


class Generators:
    def __init__(self, backend: Backend, function: object, others: Mapping[str, RandomSource] | None = None) -> None:
        self._backend, self._function, self._others = backend, function, dict(others or {})
        self.find()

    def find(self) -> None:
        """Look again, since a layer can make a generator in its first call."""
        modules = _networks.modules_of(self._backend, self._function)
        self._sources = self._others | random_state._generators(self._backend, modules)

    def read(self) -> RandomState:
        return {name: state for name, source in self._sources.items() if (state := source.read()) is not None}

    def write(self, states: RandomState) -> None:
        with Uninterrupted():
            for name, source in self._sources.items():
                if name in states:
                    source.write(states[name])

    @contextlib.contextmanager
    def set_to(self, states: RandomState) -> Iterator[None]:
        before = self.read()
        try:
            self.write(states)
            yield
        finally:
            self.write(before)


def of_loader(label: str, loader: object) -> dict[str, RandomSource]:
    """What torch's loaders and samplers take as `generator=`."""
    found = {}
    for part, holder in parts_of(loader).items():
        generator = getattr(holder, "generator", None)
        if hasattr(generator, "get_state") and hasattr(generator, "initial_seed"):
            found[f"loader.{label}{part}"] = _source(generator)
    return found


def parts_of(loader: object) -> dict[str, Any]:
    """A loader, and the objects in it that decide the order of its items."""
    parts = {"": loader} | {f".{name}": getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")}
    parts[".batch_sampler.sampler"] = getattr(parts[".batch_sampler"], "sampler", None)
    return {name: part for name, part in parts.items() if part is not None}


def _source(generator: Any) -> RandomSource:
    def write(state: Array) -> None:
        tensor = generator.get_state()
        tensor.numpy()[...] = state
        generator.set_state(tensor)

    return RandomSource(lambda: generator.get_state().numpy(), write)
