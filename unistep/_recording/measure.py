"""Turns a framework's weights, gradients and inputs into the records of a log, one tensor at a time on the host."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unistep._checkpoint import structure
from unistep._recording.log import InputRecord, WeightRecord, is_square
from unistep._recording.sketch import Sketcher, TensorSummary, magnitude_classes, norms_by_class, summarise
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Tensor, Tensors

# BatchNorm's averages are weights in some frameworks only, and Keras estimates the variance in another way.
_STATISTICS = (["running_mean"], ["running_var"])


class WeightBlock(NamedTuple):
    """A weight, or one of the equal parts of its first axis, such as one gate of an LSTM's kernel."""

    name: str
    place: str


class WeightListing(NamedTuple):
    """Which weights a log holds, in what order and under which names."""

    blocks: dict[str, list[WeightBlock]]  # By the name of their weight.
    order: list[str]  # The blocks' names.

    @classmethod
    def of(cls, backend: Backend, modules: Mapping[str, Module], infos: Sequence[WeightInfo]) -> WeightListing:
        by_name, listing = {info.name: info for info in infos}, cls({}, [])
        for path, layer in structure.describe(backend, modules, infos).items():
            found = []
            for name, parts in layer.parts.items():
                is_statistic = parts in _STATISTICS and not by_name[name].trainable
                if not is_statistic and backend.tensors.describe(by_name[name].weight).dtype in ITEM_SIZE:
                    listing.blocks[name] = [
                        WeightBlock(f"{name}:{part}" if len(parts) > 1 else name, f"{path}.{part}".removeprefix("."))
                        for part in parts
                    ]
                    found += listing.blocks[name]
            # Each framework has its own order of gates and projections, and pairing by order needs one.
            is_packed = any("." in part for parts in layer.parts.values() for part in parts)
            listing.order.extend(block.name for block in (sorted(found, key=lambda b: b.place) if is_packed else found))
        return listing


class WeightSnapshot(NamedTuple):
    """A weight before its update. Each list has an item for each `WeightBlock`."""

    info: WeightInfo
    entries: list[WeightRecord]
    values: list[Array]
    classes: list[Array | None]

    @classmethod
    def of(
        cls,
        tensors: Tensors,
        info: WeightInfo,
        blocks: Sequence[WeightBlock],
        grad: Tensor | None,
        factor: float | None,
    ) -> WeightSnapshot:
        count, dtype = len(blocks), tensors.describe(info.weight).dtype
        gradients: list[tuple[TensorSummary | None, Array | None]] = [(None, None)] * count
        if grad is not None:
            gradients = [_gradient(array, factor or 1.0) for array in _on_host(tensors, grad, info, count)]
        values, entries = _on_host(tensors, info.weight, info, count), []
        for block, array, (gradient, _) in zip(blocks, values, gradients, strict=True):
            start = summarise(array, with_columns=is_square(array.shape))
            entries.append(WeightRecord(*block, array.shape, dtype, not info.trainable, start, gradient, None, ()))
        return cls(info, entries, values, [classes for _, classes in gradients])

    def finish(self, tensors: Tensors) -> Iterator[WeightRecord]:
        afterwards = _on_host(tensors, self.info.weight, self.info, len(self.entries))
        for entry, before, after, classes in zip(self.entries, self.values, afterwards, self.classes, strict=True):
            update = after.astype(np.promote_types(after.dtype, np.float32), copy=False)
            update -= before  # In place, in what is already a copy.
            by_strength = () if classes is None else norms_by_class(update, classes)
            yield entry._replace(update=summarise(update), by_strength=by_strength)


def _on_host(tensors: Tensors, tensor: Tensor, info: WeightInfo, blocks: int) -> list[Array]:
    array = tensors.to_numpy(tensor)
    if info.layout is not None:
        array = _registry.load("numpy").tensors.to_torch_layout(array, info.layout)
    array = np.asarray(as_real(array), order="C")
    return [array] if blocks == 1 else np.split(array, blocks)


def _gradient(array: Array, factor: float) -> tuple[TensorSummary, Array]:
    summary = summarise(array)
    return summary.scaled(factor), magnitude_classes(array, summary.norm)


class InputSketch(NamedTuple):
    """An input's micro-batches, summarised as the one batch that they make."""

    shape: tuple[int, ...]
    dtype: str
    plain: Sketcher
    channels_first: Sketcher  # As it would be with its last axis moved to the second place.

    def entry(self) -> InputRecord:
        views = {"channels_first": self.channels_first} if len(self.shape) > 2 else {}
        return InputRecord(self.shape, self.dtype, self.plain.size, self.plain.summary(**views))


def joined(tensors: Tensors, before: Sequence[InputSketch], leaves: Sequence[object]) -> list[InputSketch]:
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
                result.append(InputSketch((0, *array.shape[1:]), dtype, Sketcher(), Sketcher()))
            found = result[index]
            found.plain.add(array)
            if array.ndim > 2:
                found.channels_first.add(np.moveaxis(array, -1, 1))
            result[index] = found._replace(shape=(found.shape[0] + len(array), *found.shape[1:]))
            index += 1
    return result


def as_real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
