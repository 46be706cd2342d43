"""Turns the NumPy arrays among a call's arguments into the framework's tensors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from unistep._tracing.program import arithmetic_type
from unistep.backends._tensors import ITEM_SIZE, PART_TYPE, Array, Tensor, Tensors

_COMPLEX = {part: whole for whole, part in PART_TYPE.items()}


@functools.lru_cache(maxsize=1024)
def _is_nest(kind: type) -> bool:
    return issubclass(kind, tuple | list | MutableMapping)


@functools.lru_cache(maxsize=1024)
def _may_hold_arrays(kind: type) -> bool:
    return _is_nest(kind) or issubclass(kind, np.ndarray)


def may_hold_arrays(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Quickly, whether `as_tensors` could find anything to do among a call's arguments."""
    return any(map(_may_hold_arrays, map(type, (*args, *kwargs.values()))))


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` applied to what is not a tuple, list or dict. An unchanged one is not copied."""
    kind: type = type(nest)
    if not _is_nest(kind):
        return function(nest)
    if not isinstance(nest, tuple | list):
        changed = {key: new for key, old in nest.items() if (new := map_leaves(function, old)) is not old}
        if changed:
            nest = copy.copy(nest)
            for key, new in changed.items():
                nest[key] = new
        return nest
    items = [map_leaves(function, item) for item in nest]
    if all(map(is_, items, nest)):
        return nest
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def batch_size(tensors: Tensors, nest: Any) -> int:
    """The leading dimension of the first array that has one, or else 1."""
    sizes: list[int] = []

    def note(leaf: Any) -> Any:
        if (isinstance(leaf, np.ndarray) or tensors.owns(leaf)) and len(leaf.shape):
            sizes.append(int(leaf.shape[0]))
        return leaf

    map_leaves(note, nest)
    return sizes[0] if sizes else 1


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
