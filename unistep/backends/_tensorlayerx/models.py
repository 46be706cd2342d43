"""TensorLayerX's layers on either framework: recognising them, their layouts, their modes and their tensors' roles."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorlayerx as tlx
from tensorlayerx import nn
from tensorlayerx.model import WithLoss

from unistep.backends._capabilities import layers as neutral
from unistep.backends._capabilities.layers import GATES, LayerInfo, LayerInspector, Link, TensorRole
from unistep.backends._interface.backend import BufferSnapshot, Module, normalizes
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

_KINDS = {
    r"Linear": "dense",
    r"(Group)?Conv\dd": "convolution",
    r"ConvTranspose\dd": "transposed convolution",
    r"Embedding": "embedding",
    r"PRelu": "PReLU",
}
_PARTS = {
    **dict.fromkeys(("weights", "filters", "embeddings", "gamma", "alpha"), "weight"),
    **dict.fromkeys(("biases", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_var": "running_var",
}
_SEPARABLE = (nn.DepthwiseConv2d, nn.SeparableConv1d, nn.SeparableConv2d)  # Each is two convolutions.
_SEPARABLE_PARTS = {
    **dict.fromkeys(("filters", "depthwise_filters"), ("weight", ".depthwise")),
    **dict.fromkeys(("point_filter", "pointwise_filters"), ("weight", ".pointwise")),
    "b": ("bias", ".pointwise"),
}
_ROLES = {"q": "query", "k": "key", "v": "value", "out": "output"}
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(?:\.(\d+))?")
_KEEPS = re.compile(r"PRelu|Hardswish|HardSigmoid|HardTanh|ZeroPad\dd|(Up|Down)Sampling2d")
# On TensorFlow, a bidirectional layer reverses the batch instead of time, and attention has another scale.
_AS_ON_TENSORFLOW = " as TensorLayerX computes it on TensorFlow" * ON_TENSORFLOW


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
    has_members = any(map(own.get, ("_params", "_layers", "_parameters", "_modules")))
    return not (has_members and neutral.is_stock(layer, PACKAGE))


def layout(layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    """A linear layer holds (inputs, outputs) on torch too. A convolution follows its framework."""
    kind = neutral.stock_name(layer, PACKAGE)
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


class TensorLayerXLayers:
    """The `LayerInspector` for TensorLayerX. `native` describes the framework's own layers among its."""

    def __init__(self, native: LayerInspector, named: Callable[[Module], dict[str, Module]]) -> None:
        self._native, self._named = native, named

    def named_layers(self, module: Module) -> dict[str, Module]:
        return self._named(module)

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        if not is_layer(layer):
            return self._native.tensor_role(layer, name)
        kind = neutral.stock_name(layer, PACKAGE)
        if (cell := kind.removesuffix("Cell")) in GATES and (match := _RECURRENT.fullmatch(name)):
            return _of_recurrent(layer, cell, *match.groups())
        if kind == "MultiheadAttention" and (match := re.fullmatch(r"(q|k|v|out)_(weight|bias)", name)):
            part = f"{_ROLES[match[1]]}.{match[2]}"
            return TensorRole(neutral.attention_kind(layer.num_heads) + _AS_ON_TENSORFLOW, (part,))
        if isinstance(layer, _SEPARABLE) and name in _SEPARABLE_PARTS:
            return TensorRole("convolution", _SEPARABLE_PARTS[name][:1], _SEPARABLE_PARTS[name][1])
        return TensorRole(_kind(layer), (_PARTS[name],)) if _kind(layer) and name in _PARTS else None

    def layer_info(self, layer: Module) -> LayerInfo:
        if not is_layer(layer):
            return self._native.layer_info(layer)
        if isinstance(layer, _SEPARABLE) or _kind(layer).endswith("convolution"):
            inputs = layer.in_channels or 0
            outputs = getattr(layer, "out_channels", None) or inputs * layer.depth_multiplier
            return LayerInfo("convolves", layer.data_format == "channels_last", inputs, outputs)
        name = type(layer).__name__ if neutral.is_stock(layer, PACKAGE) else ""
        if name == "Reshape":
            return LayerInfo("flattens" if len(layer.shape) == 2 else "unflattens")
        return LayerInfo("keeps") if _KEEPS.fullmatch(name) else neutral.common_layer_info(layer, PACKAGE)

    def links(self, module: Module) -> Iterator[Link]:
        def members(layer: Module) -> list[Module] | None:
            is_sequence = isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward
            return list(layer.layer_list) if is_sequence else None

        return neutral.sequence_links(self.named_layers(module).values(), members)


def _kind(layer: Module) -> str:
    name = neutral.stock_name(layer, PACKAGE)
    found = (kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, name))
    return "normalisation" if normalizes(layer) else next(found, "")


def _of_recurrent(layer: Module, cell: str, role: str, side: str, index: str | None) -> TensorRole:
    """A list holds one tensor for each direction of each layer."""
    is_bidirectional = getattr(layer, "bidirectional", False)
    depth, is_reverse = divmod(int(index or 0), 1 + is_bidirectional)
    parts = neutral.gate_parts(f"{'input' if side == 'ih' else 'hidden'}_{role}", GATES[cell])
    suffix = f".l{depth}" * bool(depth) + ".reverse" * is_reverse
    return TensorRole(cell + _AS_ON_TENSORFLOW * is_bidirectional, parts, suffix)
