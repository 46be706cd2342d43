"""Keras's layers, for a checkpoint that goes to or comes from another framework."""

from __future__ import annotations

import re
from collections.abc import Iterator

import keras
from keras import layers

from unistep.backends import _layers
from unistep.backends._backend import Module
from unistep.backends._layers import Facts, Link, Piece, gate_parts
from unistep.backends._tensorflow import structure

_CELLS = {layers.LSTMCell: ("LSTM", "ifgo"), layers.GRUCell: ("GRU", "zrn"), layers.SimpleRNNCell: ("RNN", "h")}
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_ELEMENTWISE_MERGES = (layers.Add, layers.Subtract, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply)


def named(module: Module) -> dict[str, Module]:
    return {prefix.removesuffix("."): layer for prefix, layer in structure.layers(module)}


def piece(layer: Module, name: str) -> Piece | None:
    first, _, rest = name.partition(".")
    if isinstance(layer, layers.Bidirectional) and first in ("forward_layer", "backward_layer"):
        inner = piece(getattr(layer, first), rest)
        return inner and inner._replace(suffix=inner.suffix + ".reverse" * (first == "backward_layer"))
    if isinstance(layer, layers.RNN) and first == "cell":
        return piece(layer.cell, rest)
    if isinstance(layer, layers.StackedRNNCells) and (found := re.fullmatch(r"cells\.(\d+)\.(.+)", name)):
        inner = piece(layer.cells[int(found[1])], found[2])
        return inner and inner._replace(suffix=f".l{found[1]}" * (found[1] != "0"))
    if isinstance(layer, tuple(_CELLS)):
        return _of_cell(layer, name)
    if isinstance(layer, layers.MultiHeadAttention) and first.endswith("_dense") and rest in ("kernel", "bias"):
        part = f"{first.removesuffix('_dense')}.{_layers.torch_spelling(rest)}"
        return Piece(_layers.attention_kind(layer.num_heads), (part,))
    if isinstance(layer, _SEPARABLE) and name in ("depthwise_kernel", "pointwise_kernel", "bias"):
        suffix = ".depthwise" if name == "depthwise_kernel" else ".pointwise"
        return Piece("convolution", ("bias" if name == "bias" else "weight",), suffix)
    return _layers.simple_piece(layer, name, "keras")


def _of_cell(cell: Module, name: str) -> Piece | None:
    kind, gates = next(found for base, found in _CELLS.items() if isinstance(cell, base))
    has_two_biases = kind == "GRU" and cell.reset_after
    roles = {
        "kernel": ["input_weight"],
        "recurrent_kernel": ["hidden_weight"],
        "bias": ["input_bias", "hidden_bias"] if has_two_biases else ["bias"],
    }
    if name not in roles:
        return None
    parts = tuple(part for role in roles[name] for part in gate_parts(role, gates))
    return Piece("GRU with reset_after=False" if kind == "GRU" and not has_two_biases else kind, parts)


def facts(layer: Module) -> Facts:
    if isinstance(layer, _SEPARABLE) or _layers.simple_kind(layer, "keras").endswith("convolution"):
        (inputs,) = layer.input_spec.axes.values() or (0,)
        outputs = getattr(layer, "filters", None) or inputs * layer.depth_multiplier
        return Facts("convolves", layer.data_format == "channels_last", inputs, outputs)
    if type(layer) is layers.Flatten:
        return Facts("flattens", channels_last=layer.data_format == "channels_first")
    if type(layer) is layers.Reshape:
        return Facts("flattens" if len(layer.target_shape) == 1 else "unflattens")
    if type(layer) in _ELEMENTWISE_MERGES:
        return Facts("keeps")
    return _layers.common_facts(layer, "keras")


def links(module: Module) -> Iterator[Link]:
    everything = list(named(module).values())
    yield from _layers.sequence_links(everything, _members)
    for model in everything:
        if isinstance(model, keras.Function):
            yield from _graph_links(model, is_root=model is module)


def _members(layer: Module) -> list[Module] | None:
    is_sequence = isinstance(layer, keras.Sequential) and type(layer).call is keras.Sequential.call
    return list(layer.layers) if is_sequence else None


def _graph_links(model: Module, is_root: bool) -> Iterator[Link]:
    """A functional model's graph is private. A merge is followed along its first input."""
    for nodes in model._nodes_by_depth.values():
        for node in nodes:
            for index, tensor in enumerate(node.input_tensors):
                source = tensor._keras_history.operation
                if not isinstance(source, layers.InputLayer):
                    yield source, node.operation if index == 0 else model
                elif is_root and index == 0:
                    yield None, node.operation
    if is_root:
        yield from ((tensor._keras_history.operation, None) for tensor in model.outputs)
