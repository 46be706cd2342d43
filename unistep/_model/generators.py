"""The state of every random generator that a run can draw from, at one moment."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from unistep._steps.objective import Objective
from unistep._utils.random_state import RandomSource
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.tensors import Array

RandomState: TypeAlias = dict[str, Any]


class Generators:
    def __init__(self, objective: Objective, others: Mapping[str, RandomSource] | None = None) -> None:
        self._objective, self._others = objective, dict(others or {})
        self.find()

    def find(self) -> None:
        """Look again, since a layer can make a generator in its first call."""
        self._sources: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
            **self._others,
            **self._objective.backend.random_sources(self._objective.used_modules()),
            # These are read before every batch, so they stay in their own form, which is the quickest.
            "numpy": (functools.partial(np.random.get_state, legacy=False), np.random.set_state),
            "python": (random.getstate, random.setstate),  # Last: making a framework's generator can draw from it.
        }

    def read(self) -> RandomState:
        return {name: state for name, (read, _) in self._sources.items() if (state := read()) is not None}

    def write(self, states: RandomState) -> None:
        with DeferSignals():
            for name, (_, write) in self._sources.items():
                if name in states:
                    write(states[name])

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
