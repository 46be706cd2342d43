"""Copies of Keras models, `tf.Module`s and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities import copies as _copies
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import copies
from unistep.backends._tensorflow.tensors import unwrap

_COMPILED = tf.types.experimental.PolymorphicFunction
_SHARED = (tf.Tensor, tf.distribute.Strategy, _COMPILED)


class Copier(_copies.Copier):
    holders: tuple[type, ...] = (tf.Module,)  # The kinds of module besides Keras's.

    def device_of(self, tensor: Tensor) -> str:
        return _short(unwrap(tensor).device)

    def device_named(self, device: object) -> str:
        # TensorFlow would fall back on another device without a word.
        known = [_short(each.name) for each in tf.config.list_logical_devices()]
        if (name := _short(str(getattr(device, "name", device)))) not in known:
            raise InvalidValueError(f"TensorFlow's devices are {', '.join(known)}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return self.backend.tensors.evaluating(device)

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        found = list(copies.reachable(modules, (*_SHARED, tf.Variable)))
        memo: dict[int, Any] = {id(each): each for each in found if isinstance(each, _SHARED)}
        for each in found:
            if isinstance(each, tf.Variable):
                with tf.device(device or each.device):
                    memo[id(each)] = self.like(each, tf.identity(each))

        def recompile() -> None:
            for each in found:
                if isinstance(each, _COMPILED):  # Its graphs hold the original's variables.
                    memo[id(each)] = each._clone(copies.rebound(each.python_function, memo))

        return copies.copied(modules, found, memo, self.holders, recompile)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        with self.running_on(device):
            return tf.Variable(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        with tf.device(tensor.device):
            if isinstance(original, keras.Variable):
                return copies.variable_like(original, tensor)
            if isinstance(original, tf.Variable):
                name = original.name.partition(":")[0]
                return tf.Variable(tensor, trainable=original.trainable, name=name, constraint=original.constraint)
        return tensor


def _short(device: str) -> str:
    """Such as "CPU:0", from any of TensorFlow's spellings."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else device
