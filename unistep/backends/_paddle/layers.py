"""Paddle's layers, for a checkpoint that goes to or comes from another framework."""

from __future__ import annotations

from collections.abc import Iterator

from paddle import nn

from unistep.backends import _layers, _registry
from unistep.backends._backend import Module
from unistep.backends._layer_tree import LayerTreeBackend
from unistep.backends._layers import Facts, Link, Piece


def named(module: Module) -> dict[str, Module]:
    backend = _registry.load("paddle")
    assert isinstance(backend, LayerTreeBackend)
    return dict(backend.layers(module))


def piece(layer: Module, name: str) -> Piece | None:
    return _layers.piece_as_in_torch(layer, name, "paddle")


def facts(layer: Module) -> Facts:
    if _layers.simple_kind(layer, "paddle").endswith("convolution"):
        return Facts("convolves", layer._data_format.endswith("C"), layer._in_channels, layer._out_channels)
    return _layers.common_facts(layer, "paddle")


def links(module: Module) -> Iterator[Link]:
    return _layers.sequence_links(named(module).values(), lambda layer: list(layer) if _is_sequence(layer) else None)


def _is_sequence(layer: Module) -> bool:
    return isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward
