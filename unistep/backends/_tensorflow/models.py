"""`tf.Module`s together with Keras's layers: walking them, their random and extra state, and copying them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unistep._utils.errors import InvalidValueError
from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import ExtraState, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import copies, states
from unistep.backends._keras.variables import LayerWalker
from unistep.backends._shared.patching import undoable_state
from unistep.backends._tensorflow import internals
from unistep.backends._tensorflow.tensors import unwrap

_GENERATORS = (keras.random.SeedGenerator, tf.random.Generator)
_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)  # Their tables are empty but during `adapt`.
_COMPILED = tf.types.experimental.PolymorphicFunction
_SHARED = (tf.Tensor, tf.distribute.Strategy, _COMPILED)


class _TensorFlowLayerWalker(LayerWalker):
    variable_types = (keras.Variable, tf.Variable)
    layer_types = (keras.Layer, tf.Module)

    def identity(self, variable: Tensor) -> int:
        return id(unwrap(variable))


WALKER = _TensorFlowLayerWalker()


def random_sources(modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    """The generators that keep their state in variables. That of `tf.random.uniform` cannot be read."""
    found = states.random_sources(WALKER, modules, _GENERATORS)
    return found | {"tensorflow": states.generator_source(internals.tensorflow_global_generator)}


def own_generators(layer: Module) -> Iterator[tuple[str, Any]]:
    return WALKER.members(layer, _GENERATORS)


def extra_states(module: Module) -> dict[str, ExtraState]:
    """What `tf.train.Checkpoint` saves of a model besides numbers: string variables and mutable hash tables."""
    found = {}
    for path, variable, owner, _ in WALKER.variables(module):
        if (inner := unwrap(variable)).dtype == tf.string:
            found[path] = undoable_state(owner, inner, _as_data, _set_text)
    for prefix, layer in WALKER.layers(module):
        for name, table in () if isinstance(layer, _LOOKUPS) else WALKER.members(layer, _TABLES):
            found[prefix + name] = undoable_state(layer, table, _items, _set_items)
    return found


def _as_data(tensor: Tensor) -> Any:
    if tensor.dtype != tf.string:
        return np.asarray(tensor.numpy())
    array = np.asarray(tensor.numpy(), object)
    return {"bytes": b"".join(array.flat), "lengths": np.vectorize(len, [np.int64])(array)}


def _from_data(data: Any) -> Tensor:
    if not isinstance(data, Mapping):
        return tf.constant(data)
    lengths = np.asarray(data["lengths"])
    ends = np.cumsum(lengths).tolist()
    texts = [data["bytes"][end - length : end] for end, length in zip(ends, lengths.flat, strict=True)]
    return tf.reshape(tf.constant(texts, tf.string), lengths.shape)


def _set_text(variable: Tensor, data: Any) -> None:
    variable.assign(_from_data(data))


def _items(table: Any) -> list[Any]:
    return list(map(_as_data, internals.table_contents(table)))


def _set_items(table: Any, items: list[Any]) -> None:
    keys, values = map(_from_data, items)
    table.remove(internals.table_contents(table)[0])
    table.insert(keys, values)


class TensorFlowCopier(copies.KerasCopier):
    holders: tuple[type, ...] = (tf.Module,)  # The kinds of module besides Keras's.

    def device_of(self, tensor: Tensor) -> str:
        return _short(unwrap(tensor).device)

    def parse_device(self, device: object) -> str:
        # TensorFlow would fall back on another device silently.
        known = [_short(each.name) for each in tf.config.list_logical_devices()]
        if (name := _short(str(getattr(device, "name", device)))) not in known:
            raise InvalidValueError(f"TensorFlow's devices are {', '.join(known)}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return self.backend.tensors.evaluating(device)

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        found = list(copies.reachable(modules, (*_SHARED, tf.Variable)))
        memo: dict[int, Any] = {id(each): each for each in found if isinstance(each, _SHARED)}
        for each in found:
            if isinstance(each, tf.Variable):
                with tf.device(device or each.device):
                    memo[id(each)] = self.like(each, tf.identity(each))

        def recompile() -> None:
            for each in found:
                if isinstance(each, _COMPILED):  # Its graphs hold the original's variables.
                    memo[id(each)] = internals.clone_function(each, copies.rebound(each.python_function, memo))

        return copies.copy_models(modules, found, memo, self.holders, recompile)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        with self.running_on(device):
            return tf.Variable(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        with tf.device(tensor.device):
            if isinstance(original, tf.Variable):
                name = original.name.partition(":")[0]
                return tf.Variable(tensor, trainable=original.trainable, name=name, constraint=original.constraint)
            return super().like(original, tensor)


def _short(device: str) -> str:
    """Such as "CPU:0", from any of TensorFlow's spellings."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else device
