"""Summarises a framework's tensors, one at a time, on the host."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unistep._recording import strength
from unistep._recording.entries import Input, Weight, is_square
from unistep._recording.sketch import Sketcher, summarise
from unistep.backends import _registry
from unistep.backends._backend import WeightInfo
from unistep.backends._tensors import Array, Tensor, Tensors


def as_real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _on_host(tensors: Tensors, tensor: Tensor, info: WeightInfo) -> Array:
    array = tensors.to_numpy(tensor)
    if info.layout is not None:
        array = _registry.load("numpy").tensors.to_torch_layout(array, info.layout)
    return np.asarray(as_real(array), order="C")


class Started(NamedTuple):
    """A weight whose update is to come."""

    info: WeightInfo
    entry: Weight
    values: Array
    classes: Array | None

    @classmethod
    def of(cls, tensors: Tensors, info: WeightInfo, grad: Tensor | None, factor: float | None) -> Started:
        gradient = classes = None
        if grad is not None:
            array = _on_host(tensors, grad, info)
            gradient = summarise(array)
            gradient, classes = gradient.scaled(factor or 1.0), strength.classify(array, gradient.norm)
            del array
        values, dtype = _on_host(tensors, info.weight, info), tensors.describe(info.weight).dtype
        start = summarise(values, with_columns=is_square(values.shape))
        entry = Weight(info.name, values.shape, dtype, not info.trainable, start, gradient, None, ())
        return cls(info, entry, values, classes)

    def finish(self, tensors: Tensors) -> Weight:
        wide = np.promote_types(self.values.dtype, np.float32)
        update = np.asarray(np.subtract(_on_host(tensors, self.info.weight, self.info), self.values, dtype=wide))
        by_strength = () if self.classes is None else strength.norms_by_class(update, self.classes)
        return self.entry._replace(update=summarise(update), by_strength=by_strength)


class Joined(NamedTuple):
    """An input's micro-batches, summarised as the one batch that they make."""

    shape: tuple[int, ...]
    dtype: str
    plain: Sketcher
    channels_first: Sketcher  # As it would be with its last axis moved to the second place.

    def entry(self) -> Input:
        views = {"channels_first": self.channels_first} if len(self.shape) > 2 else {}
        return Input(self.shape, self.dtype, self.plain.size, self.plain.summary(**views))


def joined(tensors: Tensors, before: Sequence[Joined], leaves: Sequence[object]) -> list[Joined]:
    """`before` with one more micro-batch. Of its arguments, the dense arrays of numbers count."""
    result = list(copy.deepcopy(before))
    index = 0
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            array, dtype = np.asarray(leaf), leaf.dtype.name
        elif tensors.owns(leaf) and not (info := tensors.describe(leaf)).sparse:
            array, dtype = tensors.to_numpy(leaf), info.dtype
        else:
            continue
        if array.ndim and array.dtype.kind in "biufc":
            array = as_real(array)
            if index == len(result):
                result.append(Joined((0, *array.shape[1:]), dtype, Sketcher(), Sketcher()))
            found = result[index]
            found.plain.add(array)
            if array.ndim > 2:
                found.channels_first.add(np.moveaxis(array, -1, 1))
            result[index] = found._replace(shape=(found.shape[0] + len(array), *found.shape[1:]))
            index += 1
    return result
