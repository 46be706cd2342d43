"""Tensors as runs of bytes, a few megabytes at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends._tensors import Array

BLOCK_BYTES = 1 << 22

# Each type that a file can hold: its name in safetensors, and the little-endian NumPy type of its bytes.
TYPES = {
    "bool": ("BOOL", "?"),
    **{f"int{8 * size}": (f"I{8 * size}", f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (f"U{8 * size}", f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (f"F{8 * size}", f"<f{size}") for size in (2, 4, 8)},
    "bfloat16": ("BF16", "<u2"),
}


class Source(NamedTuple):
    """A tensor to write. `read` gives its rows in order, with bfloat16 as float32."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Iterable[Array]]
    collective: bool = False  # Whether all ranks must read it together.

    @classmethod
    def of(cls, array: Array | LazyArray) -> Source:
        shape, dtype = tuple(array.shape), str(array.dtype)

        def read() -> Iterator[Array]:
            whole = fetched(array)
            return (whole if rows is None else whole[rows] for rows in row_blocks(shape, dtype))

        return cls(dtype, shape, read, isinstance(array, LazyArray) and array.collective)


def item_size(dtype: str) -> int:
    return np.dtype(TYPES[dtype][1]).itemsize


def byte_count(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * item_size(dtype)


def row_blocks(shape: tuple[int, ...], dtype: str) -> list[slice | None]:
    """The ranges of the first axis in which to move a tensor. None stands for all of it."""
    size = byte_count(shape, dtype)
    if size <= BLOCK_BYTES or not shape:
        return [None] if size else []
    height = max(1, BLOCK_BYTES * shape[0] // size)
    return [slice(start, min(start + height, shape[0])) for start in range(0, shape[0], height)]


def encoded(block: Array, dtype: str) -> Array:
    if dtype == "bfloat16":  # The upper half of a float32.
        block = np.asarray(block, np.float32).view(np.uint32) >> 16
    return np.ascontiguousarray(block, TYPES[dtype][1]).reshape(-1).view(np.uint8)


def decoded(raw: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(raw.astype(np.uint32) << 16).view(np.float32)
    return raw.astype(dtype, copy=False)
