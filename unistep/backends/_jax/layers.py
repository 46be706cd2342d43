"""Describes Flax's layers in framework-neutral terms, to convert checkpoints to and from other frameworks."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from unistep.backends._capabilities import layers as neutral
from unistep.backends._capabilities.layers import GATES, LayerInfo, Link, TensorRole, gate_parts
from unistep.backends._interface.backend import Module
from unistep.backends._jax import structure

_TORCH_NAMES = {"embedding": "weight", "negative_slope": "weight", "mean": "running_mean", "var": "running_var"}
_KINDS = {nnx.Embed: "embedding", nnx.Conv: "convolution", nnx.LinearGeneral: "dense"}
_CELLS = {nnx.LSTMCell: "LSTM", nnx.OptimizedLSTMCell: "LSTM", nnx.GRUCell: "GRU", nnx.SimpleCell: "RNN"}
_ACTIVATIONS = "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_softmax relu relu6 selu sigmoid silu"
# Flax has functions where the others have layers.
_KEEPING = (
    *(getattr(jax.nn, name) for name in f"{_ACTIVATIONS} soft_sign softmax softplus".split()),
    *(jnp.tanh, nnx.avg_pool, nnx.max_pool, nnx.min_pool),
)


class FlaxLayers:
    """The `LayerInspector` for Flax NNX."""

    def named_layers(self, module: Module) -> dict[str, Module]:
        return structure.layers(module)

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        first, _, rest = name.partition(".")
        if isinstance(layer, nnx.Bidirectional) and first in ("forward_rnn", "backward_rnn"):
            inner = self.tensor_role(getattr(layer, first), rest)
            return inner and inner._replace(suffix=".reverse" * (first == "backward_rnn"))
        if isinstance(layer, nnx.RNN) and first == "cell":
            return self.tensor_role(layer.cell, rest)
        if isinstance(layer, tuple(_CELLS)):
            return _of_cell(layer, name)
        if isinstance(layer, nnx.MultiHeadAttention) and re.fullmatch(r"(query|key|value|out)\.(kernel|bias)", name):
            part = f"{'output' if first == 'out' else first}.{neutral.torch_spelling(rest)}"
            return TensorRole(neutral.attention_kind(layer.num_heads), (part,))
        part = _TORCH_NAMES.get(name) or neutral.torch_spelling(name)
        kind = _kind(layer)
        return TensorRole(kind, (part,)) if kind and part in ("weight", "bias", "running_mean", "running_var") else None

    def layer_info(self, layer: Module) -> LayerInfo:
        if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
            return LayerInfo("convolves", True, layer.in_features, layer.out_features)
        return LayerInfo("vector") if type(layer) is nnx.Embed else neutral.common_layer_info(layer, "flax")

    def links(self, module: Module) -> Iterator[Link]:
        return neutral.sequence_links(self.named_layers(module).values(), _members)


def _kind(layer: Module) -> str:
    if isinstance(layer, nnx.ConvTranspose):
        # Otherwise its window is the mirror image of torch's, which no transposition undoes.
        return "transposed convolution" + ("" if layer.transpose_kernel else " with transpose_kernel=False")
    found = (kind for base, kind in _KINDS.items() if isinstance(layer, base))
    return next(found, None) or neutral.simple_kind(layer, "flax")


def _of_cell(cell: Module, name: str) -> TensorRole | None:
    found = re.fullmatch(r"(?:dense_)?([ih])([ifgo]?)_?\.(kernel|bias)", name)
    if found is None:
        return None
    kind, (side, gate, role) = next(kind for base, kind in _CELLS.items() if isinstance(cell, base)), found.groups()
    # A GRU's two biases are not simply added, so its one bias cannot stand for both.
    bias = "input_bias" if kind == "GRU" else "bias"
    weight = "input_weight" if side == "i" else "hidden_weight"
    parts = gate_parts(bias if role == "bias" else weight, gate or GATES[kind])
    return TensorRole(kind + " with residual=True" * getattr(cell, "residual", False), parts)


def _members(layer: Module) -> list[Module] | None:
    if not (isinstance(layer, nnx.Sequential) and type(layer).__call__ is nnx.Sequential.__call__):
        return None
    return [member for member in layer.layers if not _keeps_channels(member)]


def _keeps_channels(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return any(function is each for each in _KEEPING)
