"""MindSpore's layers, for a checkpoint that goes to or comes from another framework."""

from __future__ import annotations

from collections.abc import Iterator

from mindspore import nn

from unistep.backends import _registry
from unistep.backends._capabilities import layers as _layers
from unistep.backends._capabilities.layers import LayerInfo, Link, TensorRole
from unistep.backends._interface.backend import Module
from unistep.backends._shared.layer_tree import LayerTreeBackend


def named(module: Module) -> dict[str, Module]:
    backend = _registry.load("mindspore")
    assert isinstance(backend, LayerTreeBackend)
    return dict(backend.layers(module))


def piece(layer: Module, name: str) -> TensorRole | None:
    return _layers.piece_as_in_torch(layer, name, "mindspore")


def facts(layer: Module) -> LayerInfo:
    if _layers.simple_kind(layer, "mindspore").endswith("convolution"):
        return LayerInfo(
            "convolves", getattr(layer, "data_format", "").endswith("C"), layer.in_channels, layer.out_channels
        )
    return _layers.common_facts(layer, "mindspore")


def links(module: Module) -> Iterator[Link]:
    return _layers.sequence_links(named(module).values(), lambda layer: list(layer) if _is_sequence(layer) else None)


def _is_sequence(layer: Module) -> bool:
    return isinstance(layer, nn.SequentialCell) and type(layer).construct is nn.SequentialCell.construct
