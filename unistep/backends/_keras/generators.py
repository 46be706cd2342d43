"""Keras's random generators, which keep their state in variables."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array
from unistep.backends._keras.structure import Walker


def sources(
    walker: Walker, modules: Mapping[str, Module], kinds: tuple[type, ...] = (keras.random.SeedGenerator,)
) -> dict[str, RandomSource]:
    found = {"keras": source(keras_global)}
    for name, generator in of_layers(walker, modules, kinds).items():
        found[name] = source(lambda make, generator=generator: generator)
    return found


def of_layers(walker: Walker, modules: Mapping[str, Module], kinds: tuple[type, ...]) -> dict[str, Any]:
    return {
        f"layers.{prefix}{path}{name}": generator
        for prefix, module in modules.items()
        for path, layer in walker.layers(module)
        for name, generator in walker.members(layer, kinds)
    }


def source(generator: Callable[..., Any]) -> RandomSource:
    def read() -> Array | None:
        found = generator(make=False)
        return None if found is None else np.array(found.state.numpy())

    return RandomSource(read, lambda state: generator(make=True).state.assign(np.array(state)))


def keras_global(make: bool) -> Any:
    """There is no public way to see the global generator without making it, which would change the run."""
    module = importlib.import_module(keras.random.SeedGenerator.__module__)
    return module.global_seed_generator() if make else module.global_state.get_global_attribute("global_seed_generator")
