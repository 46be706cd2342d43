"""Describes Keras's layers in framework-neutral terms, to convert checkpoints to and from other frameworks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import keras
from keras import layers

from unistep.backends._capabilities import layers as neutral
from unistep.backends._capabilities.layers import LayerInfo, Link, TensorRole, gate_parts
from unistep.backends._interface.backend import Module
from unistep.backends._keras import internals
from unistep.backends._keras.variables import SEPARABLE, LayerWalker

_CELLS = {layers.LSTMCell: ("LSTM", "ifgo"), layers.GRUCell: ("GRU", "zrn"), layers.SimpleRNNCell: ("RNN", "h")}
_ELEMENTWISE_OPERATIONS = re.compile("Add|Subtract|Multiply|(True)?Divide|(Leaky)?Relu6?|[GS]?[eE]lu|Silu|Tanh|Sigmoid")
_ELEMENTWISE_MERGES = (layers.Add, layers.Subtract, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply)
_OTHER_INPUT = object()  # Of a layer that has several.


class KerasLayers:
    """The `LayerInspector` for Keras."""

    def __init__(self, walker: LayerWalker) -> None:
        self._walker = walker

    def named_layers(self, module: Module) -> dict[str, Module]:
        found = dict(self._walker.named_layers(module))
        paths = list(found)
        for above, model in found.items():
            if isinstance(model, keras.Function) and (calls := _call_order(model)):
                prefix = above + "." * bool(above)
                children = {path: found.get(prefix + path.removeprefix(prefix).partition(".")[0]) for path in paths}
                places = [i for i, path in enumerate(paths) if path.startswith(prefix) and id(children[path]) in calls]
                as_called = sorted((paths[place] for place in places), key=lambda path: calls[id(children[path])])
                for place, path in zip(places, as_called, strict=True):
                    paths[place] = path
        return {path: found[path] for path in paths}

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        first, _, rest = name.partition(".")
        if isinstance(layer, layers.Bidirectional) and first in ("forward_layer", "backward_layer"):
            inner = self.tensor_role(getattr(layer, first), rest)
            return inner and inner._replace(suffix=inner.suffix + ".reverse" * (first == "backward_layer"))
        if isinstance(layer, layers.RNN) and first == "cell":
            return self.tensor_role(layer.cell, rest)
        if isinstance(layer, layers.StackedRNNCells) and (found := re.fullmatch(r"cells\.(\d+)\.(.+)", name)):
            inner = self.tensor_role(layer.cells[int(found[1])], found[2])
            return inner and inner._replace(suffix=f".l{found[1]}" * (found[1] != "0"))
        if isinstance(layer, tuple(_CELLS)):
            return _of_cell(layer, name)
        if isinstance(layer, layers.MultiHeadAttention) and first.endswith("_dense") and rest in ("kernel", "bias"):
            part = f"{first.removesuffix('_dense')}.{neutral.torch_spelling(rest)}"
            return TensorRole(neutral.attention_kind(layer.num_heads), (part,))
        if isinstance(layer, SEPARABLE) and name in ("depthwise_kernel", "pointwise_kernel", "bias"):
            suffix = ".depthwise" if name == "depthwise_kernel" else ".pointwise"
            return TensorRole("convolution", ("bias" if name == "bias" else "weight",), suffix)
        return neutral.simple_role(layer, name, "keras")

    def layer_info(self, layer: Module) -> LayerInfo:
        if isinstance(layer, SEPARABLE) or neutral.simple_kind(layer, "keras").endswith("convolution"):
            inputs = next(iter(getattr(layer.input_spec, "axes", {}).values()), 0) or 0
            outputs = getattr(layer, "filters", None) or inputs * layer.depth_multiplier
            return LayerInfo("convolves", layer.data_format == "channels_last", inputs, outputs)
        if type(layer) is layers.Flatten:
            moves = layer.data_format == "channels_first"
            return LayerInfo("flattens", moves, _channels(_input_shape(layer), 0 if moves else -1))
        if type(layer) is layers.Reshape and len(layer.target_shape) == 1:
            return LayerInfo("flattens", inputs=_channels(_input_shape(layer)))
        if type(layer) is layers.Reshape:
            return LayerInfo("unflattens", inputs=_channels(layer.target_shape))
        is_operation = neutral.is_stock(layer, "keras") and _ELEMENTWISE_OPERATIONS.fullmatch(type(layer).__name__)
        if is_operation or type(layer) in _ELEMENTWISE_MERGES:
            return LayerInfo("keeps")
        return neutral.common_layer_info(layer, "keras")

    def links(self, module: Module) -> Iterator[Link]:
        everything = list(self.named_layers(module).values())
        found = list(neutral.sequence_links(everything, _members))
        for model in everything:
            if isinstance(model, keras.Function):
                found += _graph_links(model, is_root=model is module)
        return ((_end(first, -1), _end(second, 0)) for first, second in found)


def _call_order(model: Module) -> dict[int, int]:
    """A functional model lists its layers by depth, which shuffles its branches. Its tensors are numbered as made."""
    calls: dict[int, int] = {}
    for node in internals.nodes(model):
        if node.input_tensors and node.output_tensors:
            if not (numbered := re.fullmatch(r"keras_tensor_?(\d*)", node.output_tensors[0].name)):
                return {}
            number = int(numbered[1] or 0)
            calls[id(node.operation)] = min(number, calls.get(id(node.operation), number))
    return calls


def _of_cell(cell: Module, name: str) -> TensorRole | None:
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
    return TensorRole("GRU with reset_after=False" if kind == "GRU" and not has_two_biases else kind, parts)


def _input_shape(layer: Module) -> Sequence[int | None]:
    """Without the batch. Only a layer in a sequential or functional model knows it."""
    return tuple(getattr(getattr(layer, "input", None), "shape", ()))[1:]


def _channels(shape: Sequence[int | None], axis: int = -1) -> int:
    """With fewer than three axes it is a grey image or a sequence, which every framework holds alike."""
    return max(int(shape[axis] or 0), 0) if len(shape) > 2 else min(len(shape), 1)


def _end(layer: Module, index: int) -> Module:
    """The first (0) or last (-1) layer of a nested model, if it has just one."""
    inner = _members(layer)
    if isinstance(layer, keras.Function) and type(layer).call.__module__.startswith("keras."):
        nodes = internals.nodes(layer)
        readers = [node.operation for node in nodes if any(each is layer.inputs[0] for each in node.input_tensors)]
        inner = [internals.producer(tensor) for tensor in layer.outputs] if index else readers
        inner = inner if len(inner) == 1 == len(layer.outputs if index else layer.inputs) else None
    return _end(inner[index], index) if inner else layer


def _members(layer: Module) -> list[Module] | None:
    is_sequence = isinstance(layer, keras.Sequential) and type(layer).call is keras.Sequential.call
    return list(layer.layers) if is_sequence else None


def _graph_links(model: Module, is_root: bool) -> Iterator[Link]:
    """A merge is followed along its first input."""
    for node in internals.nodes(model):
        for index, tensor in enumerate(node.input_tensors):
            source = internals.producer(tensor)
            if not isinstance(source, layers.InputLayer):
                yield source, node.operation if index == 0 else _OTHER_INPUT
            elif is_root and index == 0:
                yield None, node.operation
    if is_root:
        yield from ((internals.producer(tensor), None) for tensor in model.outputs)
