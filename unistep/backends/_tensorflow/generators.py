"""The random generators that keep their state in variables. That of `tf.random.uniform` cannot be read."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unistep.backends._backend import Module, RandomSource
from unistep.backends._tensorflow import structure
from unistep.backends._tensors import Array

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)


def sources(modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    found = {"keras": _source(keras_global), "tensorflow": _source(tensorflow_global)}
    for prefix, module in modules.items():
        for path, layer in structure.layers(module):
            for name, generator in own(layer):
                found[f"layers.{prefix}{path}{name}"] = _source(lambda make, generator=generator: generator)
    return found


def own(layer: Module) -> Iterator[tuple[str, Any]]:
    return structure.members(layer, _GENERATORS)


def _source(generator: Callable[..., Any]) -> RandomSource:
    def read() -> Array | None:
        found = generator(make=False)
        return None if found is None else np.array(found.state.numpy())

    return RandomSource(read, lambda state: generator(make=True).state.assign(state))


# Neither library has a public way to see its global generator without making it, which would change the run.


def keras_global(make: bool) -> Any:
    module = importlib.import_module(keras.random.SeedGenerator.__module__)
    return module.global_seed_generator() if make else module.global_state.get_global_attribute("global_seed_generator")


def tensorflow_global(make: bool) -> Any:
    module = importlib.import_module(tf.random.Generator.__module__)
    if make and module.global_generator is None:
        tf.random.set_global_generator(tf.random.Generator.from_seed(0))
    return module.global_generator
