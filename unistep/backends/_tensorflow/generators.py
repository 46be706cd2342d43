"""The random generators that keep their state in variables. That of `tf.random.uniform` cannot be read."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Module
from unistep.backends._keras import generators
from unistep.backends._tensorflow.structure import WALKER

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)


def sources(modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    return generators.sources(WALKER, modules, _GENERATORS) | {"tensorflow": generators.source(tensorflow_global)}


def own(layer: Module) -> Iterator[tuple[str, Any]]:
    return WALKER.members(layer, _GENERATORS)


def tensorflow_global(make: bool) -> Any:
    """There is no public way to see the global generator without making it, which would change the run."""
    module = importlib.import_module(tf.random.Generator.__module__)
    if make and module.global_generator is None:
        tf.random.set_global_generator(tf.random.Generator.from_seed(0))
    return module.global_generator
