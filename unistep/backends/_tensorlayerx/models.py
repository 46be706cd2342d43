"""TensorLayerX's layers on either framework: recognising them, their layouts and their modes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorlayerx as tlx
from tensorlayerx import nn
from tensorlayerx.model import WithLoss

from unistep.backends._capabilities.layers import is_stock, stock_name
from unistep.backends._interface.backend import BufferSnapshot, Module
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor, Tensors

PACKAGE = "tensorlayerx"
ON_TENSORFLOW: bool = tlx.BACKEND == "tensorflow"
AVERAGES = ("moving_mean", "moving_var", "moving_variance")
_INITIALIZERS = {"moving_mean": "moving_mean_init", "moving_var": "moving_var_init"}
_KERNELS = ("filters", "kernel", "point_filter", "depthwise_filters", "pointwise_filters")
_PROJECTIONS = ("q_weight", "k_weight", "v_weight", "out_weight")
# The attributes in which a layer holds a `tlx.ops` object, and those in which that object holds the mode.
_OPERATIONS = frozenset({"batchnorm", "rnn", "multiheadattention", "quan_dense_bn", "quan_conv_bn"})
_FLAGS = ("is_train", "train", "training")


def is_layer(thing: object) -> bool:
    return isinstance(thing, nn.Module)


def is_operation(thing: object) -> bool:
    """Whether it is one of the `tlx.ops` objects to which a layer leaves its arithmetic."""
    return str(type(thing).__module__).startswith("tensorlayerx.backend.")


def function_weights(layer: Module) -> list[tuple[str, Tensor]]:
    """The `fn_weights` of a `Lambda`, which it registers nowhere."""
    given = vars(layer)["_trainable_weights"] if isinstance(layer, nn.Lambda | nn.ElementwiseLambda) else None
    return [(f"fn_weights.{index}", weight) for index, weight in enumerate(given or ())]


def will_build(layer: Module) -> bool:
    """Whether its first call may make weights. Some layers make them at once, and never set `_built`."""
    own = vars(layer)
    if own["_built"] or own["_forward_state"] or type(layer).build is nn.Module.build:
        return False
    return not (is_stock(layer, PACKAGE) and any(map(own.get, ("_params", "_layers", "_parameters", "_modules"))))


def layout(layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    """A linear layer holds (inputs, outputs) on torch too. A convolution follows its framework."""
    kind = stock_name(layer, PACKAGE)
    if name == "weights" and len(shape) == 2 and kind != "Module":
        return Layout.of(shape, (1, 0))
    if not ON_TENSORFLOW:
        return None
    if name in _PROJECTIONS and kind == "MultiheadAttention":
        return Layout.of(shape, (1, 0))
    if name not in _KERNELS or "Conv" not in kind:
        return None
    window = range(len(shape) - 2)
    if name == "depthwise_filters":
        return Layout.of(shape, (-2, -1, *window), (math.prod(shape[-2:]), 1, *shape[:-2]))
    return Layout.of(shape, (-1, -2, *window))


def with_initial_averages(snapshot: BufferSnapshot, tensors: Tensors, layers: Iterable[Module]) -> BufferSnapshot:
    """`snapshot`, extended so that undoing the pass that builds a BatchNorm resets its averages."""
    unbuilt = [layer for layer in layers if isinstance(layer, nn.BatchNorm) and will_build(layer)]

    def undo() -> None:
        snapshot.undo()
        for layer in (layer for layer in unbuilt if not will_build(layer)):
            for name, initializer in _INITIALIZERS.items():
                average = getattr(layer, name)
                with tensors.evaluating(tensors.describe(average).device):
                    tensors.assign(average, getattr(layer, initializer)(list(average.shape)))

    return BufferSnapshot(snapshot.values, undo, lambda: None) if unbuilt else snapshot


def is_evaluating(module: Module) -> bool:
    """Whether the user has called `set_eval` on the whole of a model."""
    if isinstance(module, WithLoss) and is_evaluating(module.backbone_network):
        return True
    return is_layer(module) and not module.is_train


@contextlib.contextmanager
def in_mode(layers: Sequence[Module], training: bool | None) -> Iterator[None]:
    """A context in which these layers have this mode. With None each keeps its `is_train`, and obeys it.

    `set_train` and `set_eval` are not enough. On torch they reach only a module's direct children. And the `tlx.ops`
    object inside a BatchNorm, a recurrent layer or an attention keeps a copy of the mode, which they do not update: a
    BatchNorm that was once evaluated would never train again, and an LSTM's dropout would never stop.
    """
    flags: list[tuple[Any, bool]] = [(vars(layer), layer.is_train) for layer in layers]
    operations = {(id(table), name): table[name] for layer in layers for table, name in _operation_slots(layer)}
    kept = {id(each): _operation_state(each) for each in operations.values()}
    try:
        for layer in layers:
            if training is not None:
                layer.__dict__["is_train"] = training
            for table, name in _operation_slots(layer):
                _sync_operation(layer, table[name])
        yield
    finally:
        for attributes, flag in flags:
            attributes["is_train"] = flag
        for layer in layers:
            for table, name in _operation_slots(layer):
                # An evaluation gives a BatchNorm a new object. One that the pass has built has no earlier state.
                operation = table[name] = operations.get((id(table), name), table[name])
                _sync_operation(layer, operation)
                vars(operation).update(kept.get(id(operation), ()))


def _operation_slots(layer: Module) -> list[tuple[dict[str, Any], str]]:
    """On torch, some of the objects are submodules."""
    own: Any = vars(layer)
    tables = (own, own["_modules"]) if own.get("_modules") else (own,)
    return [(table, name) for table in tables for name in table.keys() & _OPERATIONS if is_operation(table[name])]


def _operation_state(operation: object) -> dict[str, Any]:
    own = vars(operation)
    return {name: own[name] for name in (*_FLAGS, *AVERAGES) if name in own}


def _sync_operation(layer: Module, operation: object) -> None:
    own = vars(operation)
    for name in own.keys() & _FLAGS:
        own[name] = layer.is_train
    # On TensorFlow it keeps the result of assigning to an average, which must not outlive the graph that made it.
    for name in own.keys() & AVERAGES:
        own[name] = getattr(layer, name, own[name])
