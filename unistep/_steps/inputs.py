"""Turns the NumPy arrays among a call's arguments into the framework's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._tracing.program import arithmetic_type
from unistep._utils.trees import is_container, leaves, map_leaves
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Array, Tensor, Tensors

_COMPLEX = {part: whole for whole, part in PART_TYPE.items()}


@functools.lru_cache(maxsize=1024)
def _may_hold_arrays(kind: type) -> bool:
    return is_container(kind) or issubclass(kind, np.ndarray)


def may_hold_arrays(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Quickly, whether `as_tensors` could find anything to do among a call's arguments."""
    return any(map(_may_hold_arrays, map(type, (*args, *kwargs.values()))))


def batch_size(tensors: Tensors, nest: Any) -> int:
    """The leading dimension of the first array that has one, or else 1."""
    return next((int(array.shape[0]) for array in arrays_in(tensors, nest)), 1)


def arrays_in(tensors: Tensors, nest: Any) -> list[Tensor]:
    """The tensors and NumPy arrays that have an axis."""
    return [leaf for leaf in leaves(nest) if (isinstance(leaf, np.ndarray) or tensors.owns(leaf)) and len(leaf.shape)]


def as_tensors(tensors: Tensors, nest: Any, weights: Callable[[], Sequence[Tensor]]) -> Any:
    """Arrays go to the first weight's device, and float64 ones take its type. `weights` is called if needed."""
    found: list[str] = []

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
            return leaf
        if not found:
            found.extend(_home(tensors, weights()))
        return _converted(tensors, leaf, *found)

    return map_leaves(convert, nest)


def _home(tensors: Tensors, weights: Sequence[Tensor]) -> tuple[str, str]:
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
