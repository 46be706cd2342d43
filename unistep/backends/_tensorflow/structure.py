"""Walks `tf.Module`s together with Keras's layers."""

from __future__ import annotations

import keras
import tensorflow as tf

from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.structure import Walker
from unistep.backends._tensorflow.tensors import unwrap


class _Walker(Walker):
    variable_types = (keras.Variable, tf.Variable)
    layer_types = (keras.Layer, tf.Module)

    def identity(self, variable: Tensor) -> int:
        return id(unwrap(variable))


WALKER = _Walker()
