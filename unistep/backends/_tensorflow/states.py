"""What `tf.train.Checkpoint` saves of a model besides its numbers: string variables and mutable tables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unistep.backends._interface.backend import ExtraState, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._tensorflow.structure import WALKER
from unistep.backends._tensorflow.tensors import unwrap

_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)  # Their tables are empty but during `adapt`.


def of_layers(module: Module) -> dict[str, ExtraState]:
    found = {}
    for path, variable, owner, _ in WALKER.variables(module):
        if (inner := unwrap(variable)).dtype == tf.string:
            found[path] = ExtraState(owner, functools.partial(_as_data, inner), functools.partial(_set_text, inner))
    for prefix, layer in WALKER.layers(module):
        for name, table in () if isinstance(layer, _LOOKUPS) else WALKER.members(layer, _TABLES):
            read, write = functools.partial(_items, table), functools.partial(_set_items, table)
            found[prefix + name] = ExtraState(layer, read, write)
    return found


def _as_data(tensor: Tensor) -> Any:
    array = np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    if tensor.dtype != tf.string:
        return array
    return {"bytes": b"".join(array.flat), "lengths": np.vectorize(len, [np.int64])(array)}


def _from_data(data: Any) -> Tensor:
    if not isinstance(data, Mapping):
        return tf.constant(data)
    lengths = np.asarray(data["lengths"])
    ends = np.cumsum(lengths).tolist()
    texts = [data["bytes"][end - length : end] for end, length in zip(ends, lengths.flat, strict=True)]
    return tf.reshape(tf.constant(texts, tf.string), lengths.shape)


def _set_text(variable: Tensor, data: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(variable.assign, variable.read_value())
    variable.assign(_from_data(data))


def _exported(table: Any) -> list[Tensor]:
    keys, values = table.export()
    if isinstance(table, tf.lookup.experimental.DenseHashTable):
        # It exports its vacant buckets too, with an axis more. The keys that mark them have no public names.
        marks = [tf.reshape(mark, [-1]) for mark in (table._empty_key, table._deleted_key)]
        used = ~tf.reduce_any([tf.reduce_all(keys == mark, -1) for mark in marks], 0)
        keys = tf.reshape(keys[used], [-1, *tf.shape(table._empty_key)])
        values = tf.reshape(values[used], [-1, *table._default_value.shape])
    return [keys, values]


def _items(table: Any) -> list[Any]:
    return list(map(_as_data, _exported(table)))


def _set_items(table: Any, items: list[Any], undo: contextlib.ExitStack) -> None:
    undo.callback(_refill, table, *_exported(table))
    _refill(table, *map(_from_data, items))


def _refill(table: Any, keys: Tensor, values: Tensor) -> None:
    table.remove(_exported(table)[0])
    table.insert(keys, values)
