"""Finds the two frameworks of a bridged call, and moves tensors between them through NumPy and DLPack."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends import _registry
from unistep.backends._capabilities.bridge import BRIDGE, BridgeSupport
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Tensor, TensorInfo

_DTYPES = {*ITEM_SIZE, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


@functools.cache
def support(backend: Backend) -> BridgeSupport:
    return backend.require(BRIDGE)


def backend_named(label: str, given: object) -> Backend:
    """The backend of that name, whichever one UNISTEP_BACKEND selects."""
    if not isinstance(given, str):
        raise InvalidTypeError(f"{label} must be a framework's name, such as 'torch', not {type_name(given)}.")
    return _registry.load(_registry.installed_name(label, given))


def backend_of(leaf: object) -> Backend | None:
    """The backend of a tensor or an array. NumPy's scalars count as plain numbers."""
    if isinstance(leaf, np.generic) or (name := _registry.name_of(leaf)) is None:
        return None
    backend = _registry.load(name)
    if backend.tensors.owns(leaf):
        return backend
    if hasattr(leaf, "dtype") and not callable(leaf):
        raise UnsupportedError(
            f"A bridge needs dense tensors with values, not {type_name(leaf)}. "
            "It runs eagerly, so it cannot be part of a symbolic or static graph."
        )
    return None


def find_caller(callee: Backend, arguments: Any) -> Backend:
    """The framework that a call comes from."""
    found = {backend for leaf in trees.leaves(arguments) if (backend := backend_of(leaf))}
    foreign = [backend for backend in found if backend.has_autodiff and backend is not callee]
    if len(foreign) > 1:
        names = " and ".join(sorted(backend.name for backend in foreign))
        raise InvalidTypeError(f"The arguments mix tensors from {names}. Call a bridge from one framework at a time.")
    if foreign or callee in found:
        return foreign[0] if foreign else callee
    return found.pop() if found else _registry.load(_registry.SELECTED or callee.name)


def require_eager(backend: Backend) -> None:
    try:
        backend.tensors.require_eager()
    except UnsupportedError:
        raise UnsupportedError(
            f"A bridge runs eagerly, but {backend.name} is tracing a graph. Call it outside the compiled function, "
            "and give a step compile=False."
        ) from None


def describe(backend: Backend, tensor: Tensor, label: str) -> TensorInfo:
    """A tensor's description. Raises if it cannot cross a bridge."""
    info = backend.tensors.describe(tensor)
    if info.defect:
        raise InvalidValueError(f"{label} {info.defect}.")
    if info.sparse:
        raise UnsupportedError(f"{label} is sparse, and cannot cross a bridge. Pass its values and indices instead.")
    if info.dtype not in _DTYPES:
        raise UnsupportedError(f"{label} has the type {info.dtype}, which cannot cross a bridge. Cast it first.")
    return info


def to_host(backend: Backend, tensor: Tensor) -> Array:
    """A NumPy view if possible, and otherwise a copy. bfloat16, which NumPy lacks, becomes float32."""
    info = backend.tensors.describe(tensor)
    if info.sparse or info.dtype == "bfloat16" or not info.size:
        return backend.tensors.to_numpy(tensor)
    array = support(backend).view(tensor)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def from_host(backend: Backend, array: Array, dtype: str, device: str) -> Tensor:
    """A tensor in memory of its own."""
    if dtype != "bfloat16":
        return backend.tensors.from_numpy(array.astype(dtype, copy=False), device)
    tensor = backend.tensors.from_numpy(array.astype("float32", copy=False), device)
    return tensor if isinstance(tensor, np.ndarray) else backend.tensors.cast(tensor, dtype)


def share(backend: Backend, array: Array, dtype: str, device: str) -> Tensor:
    """A tensor for reading only, which shares the array's memory if the framework can use that as it is."""
    can_share = array.size and array.flags.aligned and array.dtype.name == dtype
    tensor = support(backend).borrow(array, device) if can_share else None
    return from_host(backend, array, dtype, device) if tensor is None else tensor


def watch_copy(backend: Backend, tensor: Tensor, original: Array) -> Callable[[], bool]:
    """A check that `tensor` still equals `original`. Without a version counter it is a copy, so values are compared."""
    return support(backend).watch(tensor) or (lambda: equal(to_host(backend, tensor), original))


def equal(first: Array, second: Array) -> bool:
    # The first test is several times quicker, and mostly enough.
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
