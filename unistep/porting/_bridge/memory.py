"""Moves one tensor from a framework to another. NumPy is the meeting point, and DLPack the way to and from it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Backend
from unistep.backends._tensors import ITEM_SIZE, Array, Tensor, TensorInfo
from unistep.porting._bridge.sides import side

_DTYPES = {*ITEM_SIZE, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def checked(backend: Backend, tensor: Tensor, label: str) -> TensorInfo:
    """The description of a tensor that can cross."""
    info = backend.tensors.describe(tensor)
    if info.defect:
        raise InvalidValueError(f"{label} {info.defect}.")
    if info.sparse:
        raise UnsupportedError(f"{label} is sparse, and cannot cross a bridge. Pass its values and indices instead.")
    if info.dtype not in _DTYPES:
        raise UnsupportedError(f"{label} has the type {info.dtype}, which cannot cross a bridge. Cast it first.")
    return info


def on_host(backend: Backend, tensor: Tensor) -> Array:
    """A view if there can be one. bfloat16, which NumPy lacks, becomes float32."""
    info = backend.tensors.describe(tensor)
    if info.sparse or info.dtype == "bfloat16" or not info.size:
        return backend.tensors.to_numpy(tensor)
    array = side(backend).view(tensor)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_host(backend: Backend, array: Array, dtype: str, device: str) -> Tensor:
    """A tensor in memory of its own."""
    if dtype != "bfloat16":
        return backend.tensors.from_numpy(array.astype(dtype, copy=False), device)
    tensor = backend.tensors.from_numpy(array.astype("float32", copy=False), device)
    return tensor if isinstance(tensor, np.ndarray) else backend.tensors.cast(tensor, dtype)


def lend(backend: Backend, array: Array, dtype: str, device: str) -> Tensor:
    """A tensor to be read only, in the array's own memory if the framework can take it as it is."""
    if array.size and array.flags.aligned and array.dtype.name == dtype:
        tensor = side(backend).borrow(array, device)
        if tensor is not None:
            return tensor
    return from_host(backend, array, dtype, device)


def watch_copy(backend: Backend, tensor: Tensor, original: Array) -> Callable[[], bool]:
    """As a side's `watch`. A framework that counts no writes never borrows, so its values can be compared."""
    return side(backend).watch(tensor) or (lambda: same(on_host(backend, tensor), original))


def same(first: Array, second: Array) -> bool:
    # The first test is several times quicker, and mostly enough.
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
