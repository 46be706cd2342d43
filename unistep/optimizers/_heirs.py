"""Tells which of a model's new weights are its old ones, moved or resized, and so inherit their state."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from unistep.backends._interface.backend import WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Block, Tensor, Tensors


def overlap(first: tuple[int, ...], second: tuple[int, ...]) -> Block:
    """The indices that two shapes of one rank have in common."""
    return tuple(slice(0, min(sizes)) for sizes in zip(first, second, strict=True))


def overlaid(new: Array, old: Array) -> Array:
    """A copy of `new` with the elements of `old` at the indices that both have."""
    result = np.array(new)
    if new.ndim == old.ndim:
        common = overlap(new.shape, old.shape)
        result[common] = old[common]
    return result


def find_heirs(
    tensors: Tensors, gone: Mapping[int, WeightInfo], new: Mapping[int, WeightInfo], renamed: Mapping[int, WeightInfo]
) -> dict[int, int]:
    """By identity. An heir has the old weight's name and another type or device, or its values and another shape.

    The `renamed` come under their old names. Keras keeps the weights of a layer that has been replaced among those.
    """
    heirs, by_name = {}, {info.name: key for key, info in new.items() if info.name}
    for key, old in {**renamed, **gone}.items():
        if (heir := by_name.get(old.name)) is not None:
            weight = new[heir].weight
            is_moved = key in gone and tensors.describe(weight).is_moved(tensors.describe(old.weight))
            if is_moved or _kept_values(tensors, old.weight, weight) is not None:
                heirs[key] = heir
    # The layer may have been renamed as well. Then the values must prove more, for many weights start as all zeros.
    taken = set(heirs.values())
    if gone.keys() - heirs.keys() and len(new) > len(heirs):
        by_start = {_start(tensors, info.weight): key for key, info in new.items() if key not in taken}
        for key, old in gone.items():
            if key not in heirs and (heir := by_start.pop(_start(tensors, old.weight), None)) is not None:
                values = _kept_values(tensors, old.weight, new[heir].weight)
                if values is not None and (values != values.flat[0]).any():
                    heirs[key] = heir
    return heirs


def _has_values(tensors: Tensors, weight: Tensor) -> bool:
    info = tensors.describe(weight)
    is_plain = info.dtype in ITEM_SIZE and not (info.defect or info.sparse)
    return is_plain and bool(info.shape and info.size) and tensors.shard(weight) is None


def _read(tensors: Tensors, weight: Tensor, block: Block) -> Array:
    with tensors.evaluating(tensors.describe(weight).device):
        return tensors.to_numpy(tensors.read_block(weight, block))


def _start(tensors: Tensors, weight: Tensor) -> object:
    """Its rank and its first element."""
    rank = len(tensors.describe(weight).shape)
    return (rank, _read(tensors, weight, (slice(0, 1),) * rank).item()) if _has_values(tensors, weight) else None


def _kept_values(tensors: Tensors, old: Tensor, new: Tensor) -> Array | None:
    """The elements that they have in common, if `new` is `old` at another size."""
    before, after = tensors.describe(old).shape, tensors.describe(new).shape
    if before == after or len(before) != len(after) or not (_has_values(tensors, old) and _has_values(tensors, new)):
        return None
    theirs, ours = (_read(tensors, weight, overlap(before, after)) for weight in (old, new))
    return ours if np.array_equal(theirs, ours) else None
