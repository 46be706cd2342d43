"""The parts of a TensorLayerX model on TensorFlow: its layers, and the Keras models and `tf.Module`s among them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from tensorlayerx import nn

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._tensorflow.structure import WALKER
from unistep.backends._tensorlayerx import stock

NATIVE = (keras.Layer, tf.Module)
_CONTAINERS = (list, tuple, Mapping)
# Where a layer lists its members, or lists them again.
_BOOKKEEPING = frozenset(
    {
        "_params",
        "_params_status",
        "_layers",
        "layer_list",
        "_all_weights",
        "_trainable_weights",
        "_nontrainable_weights",
    }
)


def parts(module: Module) -> list[tuple[str, Module]]:
    """Each once, parents first, with a prefix for its members' names. A native model counts as one part."""
    found: dict[int, tuple[str, Module]] = {}
    pending = [("", module)]
    while pending:
        prefix, part = pending.pop()
        if id(part) not in found:
            found[id(part)] = prefix, part
            pending.extend(reversed([(f"{prefix}{name}.", child) for name, child in children(part)]))
    return list(found.values())


def layers(module: Module) -> list[Module]:
    """Those of `parts` that are TensorLayerX's."""
    return [part for _, part in parts(module) if stock.is_layer(part)]


def children(part: Module) -> Iterator[tuple[str, Module]]:
    if not stock.is_layer(part):
        for prefix, layer in WALKER.layers(part):
            yield from ((prefix + name, child) for name, child in WALKER.members(layer, (nn.Module,)))
        return
    own = vars(part)
    yield from ((name, child) for name, child in own["_layers"].items() if child is not None)
    for name, value in own.items():
        if _may_be_native(value.__class__) and name not in _BOOKKEEPING:
            yield from _native(name, value)


def own_weights(layer: Module) -> list[tuple[str, Tensor, bool]]:
    """With whether each is among the layer's `trainable_weights`, a list that it makes once and never renews."""
    status = vars(layer)["_params_status"]
    named = [*vars(layer)["_params"].items(), *stock.function_weights(layer)]
    return [(name, each, bool(each.trainable and status.get(name, True))) for name, each in named if each is not None]


@functools.lru_cache(maxsize=256)
def _may_be_native(kind: type) -> bool:
    return issubclass(kind, (*NATIVE, *_CONTAINERS))


def _native(name: str, value: Any) -> Iterator[tuple[str, Module]]:
    if isinstance(value, NATIVE):
        yield name, value
    elif isinstance(value, _CONTAINERS):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not _may_be_native(item.__class__):
                return  # This runs on every step, so a container of plain data is judged by its first.
            yield from _native(f"{name}.{key}", item)
