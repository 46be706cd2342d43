"""Summarises a framework's tensors, one at a time, on the host."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unistep._recording import strength
from unistep._recording.entries import Input, Weight, is_square
from unistep._recording.sketch import Sketcher, Summary, summarise
from unistep.backends import _registry
from unistep.backends._interface.backend import WeightInfo
from unistep.backends._tensors import Array, Tensor, Tensors


def as_real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _on_host(tensors: Tensors, tensor: Tensor, info: WeightInfo, blocks: int) -> list[Array]:
    array = tensors.to_numpy(tensor)
    if info.layout is not None:
        array = _registry.load("numpy").tensors.to_torch_layout(array, info.layout)
    array = np.asarray(as_real(array), order="C")
    return [array] if blocks == 1 else np.split(array, blocks)


class Block(NamedTuple):
    name: str
    place: str


class Started(NamedTuple):
    """A weight whose update is to come. Each list has an item for each of the equal blocks of its first axis."""

    info: WeightInfo
    entries: list[Weight]
    values: list[Array]
    classes: list[Array | None]

    @classmethod
    def of(
        cls, tensors: Tensors, info: WeightInfo, blocks: Sequence[Block], grad: Tensor | None, factor: float | None
    ) -> Started:
        count, dtype = len(blocks), tensors.describe(info.weight).dtype
        gradients: list[tuple[Summary | None, Array | None]] = [(None, None)] * count
        if grad is not None:
            gradients = [_gradient(array, factor or 1.0) for array in _on_host(tensors, grad, info, count)]
        values, entries = _on_host(tensors, info.weight, info, count), []
        for block, array, (gradient, _) in zip(blocks, values, gradients, strict=True):
            start = summarise(array, with_columns=is_square(array.shape))
            entries.append(Weight(*block, array.shape, dtype, not info.trainable, start, gradient, None, ()))
        return cls(info, entries, values, [classes for _, classes in gradients])

    def finish(self, tensors: Tensors) -> Iterator[Weight]:
        afterwards = _on_host(tensors, self.info.weight, self.info, len(self.entries))
        for entry, before, after, classes in zip(self.entries, self.values, afterwards, self.classes, strict=True):
            update = after.astype(np.promote_types(after.dtype, np.float32), copy=False)
            update -= before  # In place, in what is already a copy.
            by_strength = () if classes is None else strength.norms_by_class(update, classes)
            yield entry._replace(update=summarise(update), by_strength=by_strength)


def _gradient(array: Array, factor: float) -> tuple[Summary, Array]:
    summary = summarise(array)
    return summary.scaled(factor), strength.classify(array, summary.norm)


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
