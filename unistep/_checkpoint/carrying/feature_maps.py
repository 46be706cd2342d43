"""A layer beside a flattened feature map has equal shapes, but permuted features, between channel orders."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from unistep._checkpoint.carrying.mapping import FeatureMap
from unistep._checkpoint.carrying.sides import Side
from unistep._checkpoint.structure import Layer, Order
from unistep.backends._layers import COUNTER
from unistep.backends._tensors import Array

NORMALISATION = "normalisation"


class Unclear(NamedTuple):
    """The models do not show whether to permute. This is the likeliest answer, if they do."""

    guess: FeatureMap


def axis_of(layer: Layer, name: str, side: str, shape: tuple[int, ...]) -> int | None:
    """The axis of a tensor, in torch's layout, along which the layer's inputs or outputs lie."""
    part = layer.parts[name][0]
    if layer.convolution or part == COUNTER or not shape:
        return None
    if layer.kind == NORMALISATION:
        return 0 if len(shape) == 1 else None
    if side == "input":
        is_matrix = len(shape) == 2 and layer.kind != "embedding"
        return 1 if is_matrix and (part == "weight" or part.startswith("input_weight.")) else None
    return 0 if layer.kind in ("dense", "") else None


def width(model: Side, path: str, side: str) -> int:
    """The number of a layer's input or output features, or 0 if it has none that could be a map."""
    layer = model.layers[path]
    for name in layer.parts:
        shape = model.layouts[name].shape
        if (axis := axis_of(layer, name, side, shape)) is not None:
            return shape[axis]
    return 0


def permutation(features: int, change: FeatureMap) -> Array:
    """For each of this model's features, the saved one's index."""
    shape = (change.channels, -1) if change.to == "last" else (-1, change.channels)
    return np.arange(features).reshape(shape).T.ravel()


def needed(saved: Side, here: Side, paths: tuple[str, str], side: str) -> FeatureMap | Unclear | None:
    """For one side of a pair of layers. Both models must show a map; either can show that there is none."""
    features = width(saved, paths[0], side)
    if not features:
        return None
    before, after = (
        _shown(model.layers[path], side, features) for model, path in zip((saved, here), paths, strict=True)
    )
    if before and after and before.channels == after.channels:
        return None if before.channels == 1 or before.last == after.last else _change(after.channels, after.last, side)
    ends = [{order.last} if order else model.channel_orders for order, model in ((before, saved), (after, here))]
    to_last = True in ends[1] and False in ends[0]
    shown = [order.channels for order in (before, after) if order]
    if shown == [1] or (len(shown) < 2 and len(ends[0] | ends[1]) < 2):
        return None
    channels = max(shown, default=0) or _suspected(saved, paths[0], side, features)
    return Unclear(_change(channels, to_last, side)) if channels else None


def _change(channels: int, to_last: bool, side: str) -> FeatureMap:
    return FeatureMap(channels, "last" if to_last else "first", "input" if side == "input" else "output")


def _shown(layer: Layer, side: str, features: int) -> Order | None:
    order = layer.input if side == "input" else layer.output
    if order is None or not order.channels or features % order.channels:
        return None
    return Order() if order.channels in (1, features) else order


def _suspected(model: Side, path: str, side: str, features: int) -> int:
    """The channels of a map that these features could be, going by the order in which the layers were made; or 0."""
    paths, toward = list(model.layers), -1 if side == "input" else 1
    index = paths.index(path)

    def nearest(direction: int) -> str | None:
        beyond = paths[index + 1 :] if direction > 0 else paths[:index][::-1]
        return next((each for each in beyond if model.layers[each].kind not in (NORMALISATION, "")), None)

    other_side, neighbour = "output" if side == "input" else "input", nearest(toward)
    if model.layers[path].kind == NORMALISATION:  # It shares its features with the layer on its other side.
        partner = nearest(-toward)
        shares = partner is not None and width(model, partner, side) == features
        return _suspected(model, partner, side, features) if partner is not None and shares else 0
    counts = [each[toward < 0] for each in model.convolutions]
    if neighbour is not None and (convolution := model.layers[neighbour].convolution):
        if convolution[toward < 0] == features:  # As after global pooling.
            return 0
        counts = [convolution[toward < 0], *counts * (side == "input")]
    elif side == "output" or (neighbour is not None and width(model, neighbour, other_side) in (0, features)):
        return 0
    return next((count for count in counts if 1 < count < features and features % count == 0), 0)
