"""The random numbers of TensorLayerX's dropout on TensorFlow.

It calls `tf.nn.dropout` with a seed, 0 by default. Eagerly, all the layers with one seed draw in turn from one
kernel, whose state cannot be saved. In a graph each has a kernel to itself, so they would all drop the same units.
In a step they draw from a generator instead, which is started as that kernel is and so gives the same numbers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorlayerx as tlx

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._tensorflow.graphs import seeding

# By a layer's seed, with the global seeding under which each was made. Seeding again starts the kernels afresh.
_GENERATORS: dict[int | None, tuple[object, Any]] = {}


@contextlib.contextmanager
def from_generators(layers: Iterable[Module]) -> Iterator[None]:
    operations: list[tuple[Any, Any]] = [(vars(layer), layer.dropout) for layer in layers if has_dropout(layer)]
    try:
        for attributes, operation in operations:
            attributes["dropout"] = functools.partial(_dropped, operation)
        yield
    finally:
        for attributes, operation in operations:
            attributes["dropout"] = operation


def has_dropout(layer: Module) -> bool:
    return type(vars(layer).get("dropout")) is tlx.ops.Dropout


def sources(layers: Iterable[Module]) -> dict[str, RandomSource]:
    seeds = dict.fromkeys(layer.dropout.seed for layer in layers if has_dropout(layer))
    return {f"tensorlayerx.dropout.{seed}": _source(seed) for seed in seeds}


def _source(seed: int | None) -> RandomSource:
    def read() -> Array | None:
        # To make the one without a seed would use up one of TensorFlow's, and so change the run.
        return None if seed is None and not _is_made(seed) else np.array(_generator(seed).state.numpy())

    return RandomSource(read, lambda state: _generator(seed).state.assign(state))


def _dropped(operation: Any, inputs: Tensor) -> Tensor:
    return tf.nn.experimental.general_dropout(inputs, operation.p, _generator(operation.seed).uniform)


def _is_made(seed: int | None) -> bool:
    return seed in _GENERATORS and _GENERATORS[seed][0] is seeding()


def _generator(seed: int | None) -> Any:
    if not _is_made(seed):
        with tf.init_scope():
            key, offset = tf.compat.v1.random.get_seed(seed)
            if key is None:
                generator = tf.random.Generator.from_non_deterministic_state("philox")
            else:
                generator = tf.random.Generator.from_key_counter(key, [0, offset], "philox")
        _GENERATORS[seed] = seeding(), generator
    return _GENERATORS[seed][1]
