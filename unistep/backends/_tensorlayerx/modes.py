"""Sets the mode of TensorLayerX's layers, and puts it back.

`set_train` and `set_eval` do not serve. On torch they reach only a module's own children. And the `tlx.ops` object
inside a BatchNorm, a recurrent layer or an attention keeps a copy of the mode, which they leave as it is: a BatchNorm
that has once been evaluated would never train again, and an LSTM's dropout would never stop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tensorlayerx.model import WithLoss

from unistep.backends._interface.backend import Module
from unistep.backends._tensorlayerx import stock

# The attributes in which a layer holds such an object, and in which that holds the mode.
_OPERATIONS = frozenset({"batchnorm", "rnn", "multiheadattention", "quan_dense_bn", "quan_conv_bn"})
_FLAGS = ("is_train", "train", "training")


def is_evaluating(module: Module) -> bool:
    """Whether the user has called `set_eval` on the whole of a model."""
    if isinstance(module, WithLoss) and is_evaluating(module.backbone_network):
        return True
    return stock.is_layer(module) and not module.is_train


@contextlib.contextmanager
def in_mode(layers: Sequence[Module], training: bool | None) -> Iterator[None]:
    """With None, each layer keeps its `is_train`, and acts on it."""
    flags: list[tuple[Any, bool]] = [(vars(layer), layer.is_train) for layer in layers]
    operations = {(id(table), name): table[name] for layer in layers for table, name in _places(layer)}
    kept = {id(each): _state(each) for each in operations.values()}
    try:
        for layer in layers:
            if training is not None:
                layer.__dict__["is_train"] = training
            for table, name in _places(layer):
                _follow(layer, table[name])
        yield
    finally:
        for attributes, flag in flags:
            attributes["is_train"] = flag
        for layer in layers:
            for table, name in _places(layer):
                # An evaluation gives a BatchNorm a new object. One that the pass has built has no earlier state.
                operation = table[name] = operations.get((id(table), name), table[name])
                _follow(layer, operation)
                vars(operation).update(kept.get(id(operation), ()))


def _places(layer: Module) -> list[tuple[dict[str, Any], str]]:
    """On torch, some of the objects are submodules."""
    own: Any = vars(layer)
    tables = (own, own["_modules"]) if own.get("_modules") else (own,)
    return [(table, name) for table in tables for name in table.keys() & _OPERATIONS if stock.is_operation(table[name])]


def _state(operation: object) -> dict[str, Any]:
    own = vars(operation)
    return {name: own[name] for name in (*_FLAGS, *stock.AVERAGES) if name in own}


def _follow(layer: Module, operation: object) -> None:
    own = vars(operation)
    for name in own.keys() & _FLAGS:
        own[name] = layer.is_train
    # On TensorFlow it keeps the result of assigning to an average, which must not outlive the graph that made it.
    for name in own.keys() & stock.AVERAGES:
        own[name] = getattr(layer, name, own[name])
