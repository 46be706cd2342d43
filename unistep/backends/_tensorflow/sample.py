"""A layer on which `unistep doctor` tries a step."""

from __future__ import annotations

import keras

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array


def dense(weight: Array, bias: Array) -> Module:
    """`weight` is in torch's layout."""
    layer = keras.layers.Dense(len(bias), dtype="float32")
    layer.build((None, weight.shape[1]))
    layer.set_weights([weight.T, bias])
    return layer
