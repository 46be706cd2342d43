"""Finds the layers whose features must be permuted between a channels-first and a channels-last model.

A dense layer after a flattened feature map has the same shape in both models, but its features come in another order.
"""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from unistep._checkpoint.structure import FeatureOrder, Layer, ModelSpec
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError
from unistep.backends._capabilities.layers import COUNTER
from unistep.backends._interface.tensors import Array

NORMALISATION = "normalisation"
PER_FEATURE = (NORMALISATION, "PReLU")  # Their inputs are their outputs.


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """In a `mapping`, says that a layer's features are a flattened map whose channels must change place.

    Args:
        channels: The number of channels in the map. With 1, the features keep their order.
        to: Where this model has the channels: "first" or "last". The saved one has them at the other end.
        side: Whether they are the layer's "input" or its "output", which is reshaped into a map.
        span: Where the map starts and stops among the features, if it is joined to others.
    """

    channels: int
    to: Literal["first", "last"] | None = None
    side: Literal["input", "output"] = "input"
    span: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        is_plain = checks.integer("FeatureMap: channels", self.channels, at_least=1) == 1
        checks.one_of("FeatureMap: to", self.to, ("first", "last", *[None] * is_plain))
        checks.one_of("FeatureMap: side", self.side, ("input", "output"))
        if self.span is not None:
            if not (isinstance(self.span, tuple) and len(self.span) == 2):
                raise InvalidTypeError(f"FeatureMap: span must be a tuple (start, stop), not {self.span!r}.")
            start, stop = (checks.integer("FeatureMap: span", end, at_least=0) for end in self.span)
            if stop <= start or (stop - start) % self.channels:
                raise InvalidValueError(f"FeatureMap: span={self.span} holds no map of {self.channels} channels.")

    def __repr__(self) -> str:
        given = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"FeatureMap({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


class Ambiguous(NamedTuple):
    """The models do not show whether to permute. `guess` is the likeliest permutation, for the error message."""

    guess: FeatureMap


def axis_of(layer: Layer, name: str, side: str, shape: tuple[int, ...]) -> int | None:
    """The axis of a tensor, in torch's layout, along which the layer's inputs or outputs lie."""
    part = layer.parts[name][0]
    if layer.convolution or part == COUNTER or not shape:
        return None
    if layer.kind in PER_FEATURE:
        return 0 if len(shape) == 1 else None
    if side == "input":
        is_matrix = len(shape) == 2 and layer.kind != "embedding"
        return 1 if is_matrix and (part == "weight" or part.startswith("input_weight.")) else None
    return {"dense": 0, "": 0, "embedding": 1}.get(layer.kind)


def width(model: ModelSpec, path: str, side: str) -> int:
    """The number of a layer's input or output features, or 0 if it has none that could be a map."""
    layer = model.layers[path]
    for name in layer.parts:
        shape = model.layouts[name].shape
        if (axis := axis_of(layer, name, side, shape)) is not None:
            return shape[axis]
    return 0


def fits(features: int, change: FeatureMap) -> bool:
    return change.span[1] <= features if change.span else not features % change.channels


def permutation(features: int, change: FeatureMap) -> Array:
    """For each of this model's features, the saved one's index."""
    shape = (change.channels, -1) if change.to == "last" else (-1, change.channels)
    indices, span = np.arange(features), slice(*change.span or (None,))
    indices[span] = indices[span].reshape(shape).T.flatten()
    return indices


def infer(saved: ModelSpec, here: ModelSpec, paths: tuple[str, str], side: str) -> FeatureMap | Ambiguous | None:
    """The permutation for the inputs or the outputs of a pair of layers.

    Both models must show that there is a map. Either one can show that there is none.
    """
    features, sides = width(saved, paths[0], side), list(zip((saved, here), paths, strict=True))
    if not features or here.layers[paths[1]].convolution:
        return None
    before, after = (_known_order(model.layers[path], side, features) for model, path in sides)
    if before and after and before.channels == after.channels:
        return None if before.channels == 1 or before.last == after.last else _change(after.channels, after.last, side)
    ends = [
        {before.last} if before else _possible_orders(saved, here, paths[0], side),
        {after.last} if after else _possible_orders(here, saved, paths[1], side),
    ]
    to_last = True in ends[1] and False in ends[0]
    shown = [order.channels for order in (before, after) if order]
    if shown == [1] or (len(shown) < 2 and len(ends[0] | ends[1]) < 2):
        return None
    guesses = (_guess_channels(*each, side, features) for each in sides)
    channels = max(shown, default=0) or next(filter(None, guesses), 0)
    if not channels:
        return None
    span = (0, features - features % channels) if features % channels else None
    return Ambiguous(_change(channels, to_last, side, span))


def _change(channels: int, to_last: bool, side: str, span: tuple[int, int] | None = None) -> FeatureMap:
    return FeatureMap(channels, "last" if to_last else "first", "input" if side == "input" else "output", span)


def _known_order(layer: Layer, side: str, features: int) -> FeatureOrder | None:
    order = layer.input if side == "input" else layer.output
    if order is None or not order.channels or features % order.channels:
        return None
    return FeatureOrder() if order.channels in (1, features) else order


def _possible_orders(model: ModelSpec, other: ModelSpec, path: str, side: str) -> set[bool]:
    """Whether a map that the model does not show would have its channels last."""
    if side == "input" and model.layers[path].input == FeatureOrder(0, True):
        return {True}
    if model.convolutions:
        return model.channel_orders
    if other.convolutions and other.backend != model.backend:
        return {False, True}  # Its convolutions are custom layers, which could have either order.
    return other.channel_orders or {False}


def _guess_channels(model: ModelSpec, path: str, side: str, features: int) -> int:
    """The channels of a map that these features could hold, going by the order in which the layers were made; or 0."""
    if not (model.layers[path].kind or any(len(model.layouts[name].shape) == 2 for name in model.layers[path].parts)):
        return 0  # Such as a class token.
    paths = list(model.layers)
    index = paths.index(path)
    earlier, later = (
        [each for each in beyond if model.layers[each].kind not in (*PER_FEATURE, "")]
        for beyond in (paths[:index][::-1], paths[index + 1 :])
    )
    if model.layers[path].kind in PER_FEATURE:  # It shares its features with the layer on its other side.
        partners = (later if side == "input" else earlier)[:1]
        shared = [each for each in partners if width(model, each, side) == features]
        return _guess_channels(model, shared[0], side, features) if shared else 0
    if side == "input":
        return _guess_input_channels(model, earlier, features)
    return _guess_output_channels(model, path, later, features)


def _guess_input_channels(model: ModelSpec, earlier: list[str], features: int) -> int:
    """`earlier` has the nearest layer first. Those that read as many features are other heads on the same ones."""
    for path in earlier:
        if features in _output_widths(model, path):  # After a convolution, this means global pooling.
            return 0
        if width(model, path, "input") != features:
            break
    decoders_last = sorted((model.layers[path] for path in earlier), key=lambda layer: layer.kind != "convolution")
    before = [layer.convolution[1] for layer in decoders_last if layer.convolution]
    counts = [count for count in (*before, *(each[1] for each in model.convolutions[::-1])) if 1 < count < features]
    joined = [count for count in before[:1] if 1 < count < features / 2]  # To other features, such as an action.
    return next((count for count in counts if not features % count), max(joined, default=0))


def _guess_output_channels(model: ModelSpec, path: str, later: list[str], features: int) -> int:
    counts = []
    if later and (convolution := model.layers[later[0]].convolution):
        if convolution[0] == features:
            return 0
        counts.append(convolution[0])
    is_read = any(width(model, each, "input") == features for each in later)
    widens = features > width(model, path, "input")
    if widens and not is_read and all(features not in each[:2] for each in model.convolutions):
        # A decoder's dense layer may be made apart from its convolutions. It mirrors the encoder's, if there is one.
        for other, layer in model.layers.items():
            if layer.kind == "dense" and width(model, other, "input") == features:
                counts.append(_guess_channels(model, other, "input", features))
            elif layer.kind == "transposed convolution" and layer.convolution:
                counts.append(layer.convolution[0])
    return next((count for count in counts if 1 < count < features and not features % count), 0)


def _output_widths(model: ModelSpec, path: str) -> set[int]:
    layer = model.layers[path]
    if layer.convolution:
        return {layer.convolution[1]}
    for name, (part, *_) in layer.parts.items():
        if part.startswith("hidden_weight."):
            return {model.layouts[name].shape[-1] * directions for directions in (1, 2)}
        if part in ("weight", "output.weight"):
            return {model.layouts[name].shape[layer.kind == "embedding"]}
    return set()
