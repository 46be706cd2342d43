"""Describes TensorLayerX's layers in framework-neutral terms, to convert checkpoints to and from other frameworks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from tensorlayerx import nn

from unistep.backends._capabilities import layers as neutral
from unistep.backends._capabilities.layers import GATES, LayerInfo, LayerInspector, Link, TensorRole
from unistep.backends._interface.backend import Module, normalizes
from unistep.backends._tensorlayerx import models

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
# Of the layers that are two convolutions: each tensor's part, and its convolution.
_SEPARABLE = {
    **dict.fromkeys(("filters", "depthwise_filters"), ("weight", ".depthwise")),
    **dict.fromkeys(("point_filter", "pointwise_filters"), ("weight", ".pointwise")),
    "b": ("bias", ".pointwise"),
}
_ROLES = {"q": "query", "k": "key", "v": "value", "out": "output"}
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(?:\.(\d+))?")
_KEEPS = re.compile(r"PRelu|Hardswish|HardSigmoid|HardTanh|ZeroPad\dd|(Up|Down)Sampling2d")
# On TensorFlow, a bidirectional layer reverses the batch instead of time, and attention has another scale.
_AS_ON_TENSORFLOW = " as TensorLayerX computes it on TensorFlow" * models.ON_TENSORFLOW


class TensorLayerXLayers:
    """The `LayerInspector` for TensorLayerX. `native` describes the framework's own layers among its."""

    def __init__(self, native: LayerInspector, named: Callable[[Module], dict[str, Module]]) -> None:
        self._native, self._named = native, named

    def named_layers(self, module: Module) -> dict[str, Module]:
        return self._named(module)

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        if not models.is_layer(layer):
            return self._native.tensor_role(layer, name)
        kind = neutral.stock_name(layer, models.PACKAGE)
        if (cell := kind.removesuffix("Cell")) in GATES and (match := _RECURRENT.fullmatch(name)):
            return _of_recurrent(layer, cell, *match.groups())
        if kind == "MultiheadAttention" and (match := re.fullmatch(r"(q|k|v|out)_(weight|bias)", name)):
            return TensorRole(
                neutral.attention_kind(layer.num_heads) + _AS_ON_TENSORFLOW, (f"{_ROLES[match[1]]}.{match[2]}",)
            )
        if _is_separable(layer) and name in _SEPARABLE:
            return TensorRole("convolution", _SEPARABLE[name][:1], _SEPARABLE[name][1])
        return TensorRole(_kind(layer), (_PARTS[name],)) if _kind(layer) and name in _PARTS else None

    def layer_info(self, layer: Module) -> LayerInfo:
        if not models.is_layer(layer):
            return self._native.layer_info(layer)
        if _is_separable(layer) or _kind(layer).endswith("convolution"):
            inputs = layer.in_channels or 0
            outputs = getattr(layer, "out_channels", None) or inputs * layer.depth_multiplier
            return LayerInfo("convolves", layer.data_format == "channels_last", inputs, outputs)
        name = type(layer).__name__ if neutral.is_stock(layer, models.PACKAGE) else ""
        if name == "Reshape":
            return LayerInfo("flattens" if len(layer.shape) == 2 else "unflattens")
        return LayerInfo("keeps") if _KEEPS.fullmatch(name) else neutral.common_layer_info(layer, models.PACKAGE)

    def links(self, module: Module) -> Iterator[Link]:
        def members(layer: Module) -> list[Module] | None:
            is_sequence = isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward
            return list(layer.layer_list) if is_sequence else None

        return neutral.sequence_links(self.named_layers(module).values(), members)


def _kind(layer: Module) -> str:
    name = neutral.stock_name(layer, models.PACKAGE)
    found = (kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, name))
    return "normalisation" if normalizes(layer) else next(found, "")


def _is_separable(layer: Module) -> bool:
    return isinstance(layer, nn.DepthwiseConv2d | nn.SeparableConv1d | nn.SeparableConv2d)


def _of_recurrent(layer: Module, cell: str, role: str, side: str, index: str | None) -> TensorRole:
    """A list holds one tensor for each direction of each layer."""
    is_bidirectional = getattr(layer, "bidirectional", False)
    depth, is_reverse = divmod(int(index or 0), 1 + is_bidirectional)
    parts = neutral.gate_parts(f"{'input' if side == 'ih' else 'hidden'}_{role}", GATES[cell])
    return TensorRole(
        cell + _AS_ON_TENSORFLOW * is_bidirectional, parts, f".l{depth}" * bool(depth) + ".reverse" * is_reverse
    )
