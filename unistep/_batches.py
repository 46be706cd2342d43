"""A batch and a model's outputs as trees of arrays: their size, their conversion to tensors, and Keras's masks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._tracing.program import arithmetic_type
from unistep._utils.trees import is_container, leaves, map_leaves
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Array, Tensor, Tensors
from unistep.backends._keras import mask_of, with_mask

_COMPLEX = {part: whole for whole, part in PART_TYPE.items()}


@functools.lru_cache(maxsize=1024)
def _may_hold_arrays(kind: type) -> bool:
    return is_container(kind) or issubclass(kind, np.ndarray)


def may_hold_arrays(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A quick test of whether `as_tensors` could find anything to convert among a call's arguments."""
    return any(map(_may_hold_arrays, map(type, (*args, *kwargs.values()))))


def batch_size(tensors: Tensors, tree: Any) -> int:
    """The leading dimension of the first array that has one, or else 1."""
    return next((int(array.shape[0]) for array in arrays_in(tensors, tree)), 1)


def arrays_in(tensors: Tensors, tree: Any) -> list[Tensor]:
    """The tensors and NumPy arrays that have an axis."""
    return [leaf for leaf in leaves(tree) if (isinstance(leaf, np.ndarray) or tensors.owns(leaf)) and len(leaf.shape)]


def as_tensors(tensors: Tensors, tree: Any, weights: Callable[[], Sequence[Tensor]]) -> Any:
    """Turn NumPy arrays into tensors on the first weight's device. float64 arrays take that weight's type."""
    found: list[str] = []

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
            return leaf
        if not found:
            found.extend(_device_and_type(tensors, weights()))
        return _converted(tensors, leaf, *found)

    return map_leaves(convert, tree)


def _device_and_type(tensors: Tensors, weights: Sequence[Tensor]) -> tuple[str, str]:
    """The device and the real type of the first weight. With no weight, NumPy keeps its own type."""
    if not weights:
        return "", "float64" if tensors.owns(np.zeros(0)) else "float32"
    info = tensors.describe(weights[0])
    return info.device, PART_TYPE.get(info.dtype, info.dtype) if info.dtype in ITEM_SIZE else "float32"


def _converted(tensors: Tensors, array: Array, device: str, real: str) -> Tensor:
    name = array.dtype.name
    wanted = {"float64": real, "complex128": _COMPLEX[arithmetic_type(real)]}.get(name, name)
    array = array.astype("float32" if wanted == "bfloat16" else wanted, copy=False)
    tensor = array if tensors.owns(array) and device in ("", "cpu") else tensors.upload(array, device)
    return tensors.cast(tensor, wanted) if wanted == "bfloat16" else tensor


class _Masked(NamedTuple):
    tree: Any
    masks: list[Tensor | None]  # Of its leaves, in order.


def pack_masks(tree: Any) -> Any:
    """Make a tree's Keras masks leaves of their own. As attributes, they would not survive a graph or a detach."""
    masks = list(map(mask_of, leaves(tree))) if "keras" in sys.modules else []
    return _Masked(tree, masks) if any(mask is not None for mask in masks) else tree


def unpack_masks(tree: Any) -> Any:
    """The inverse of `pack_masks`."""
    if type(tree) is not _Masked:
        return tree
    for leaf, mask in zip(leaves(tree.tree), tree.masks, strict=True):
        if mask is not None:
            with_mask(leaf, mask)
    return tree.tree
