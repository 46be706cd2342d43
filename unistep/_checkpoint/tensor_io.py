"""Moves tensors between a framework and a checkpoint file, a few megabytes at a time.

A complex tensor is stored as pairs of reals. One of a type that NumPy lacks, such as float8, is stored as unsigned
integers that hold its bits. bfloat16 is stored as itself, and passes through the host as float32.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unistep._utils.errors import CheckpointError, InvalidValueError, UnsupportedError
from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends._interface.tensors import PART_TYPE, Array, Block, Tensor, TensorInfo, Tensors, block_shape

BLOCK_BYTES = 1 << 22

# Each type that a file can hold: its name in safetensors, and the little-endian NumPy type of its bytes.
TYPES = {
    "bool": ("BOOL", "?"),
    **{f"int{8 * size}": (f"I{8 * size}", f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (f"U{8 * size}", f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (f"F{8 * size}", f"<f{size}") for size in (2, 4, 8)},
    "bfloat16": ("BF16", "<u2"),
}
# The types that are stored as their bits.
_ONE_BYTE = re.compile(r"float[468]_\w+|u?int[1-7]|bits(8|\dx\d)")
_WIDER = {"bits16": "uint16", "complex32": "uint32"}


class Source(NamedTuple):
    """A tensor to write. `read` yields it in blocks of rows."""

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


class Stored(NamedTuple):
    """A tensor in an open file."""

    dtype: str
    shape: tuple[int, ...]
    reader: Callable[[slice | None], Array]

    def read(self, rows: slice | None = None) -> Array:
        return self.reader(rows)

    def deferred(self) -> LazyArray:
        ranges = [rows for rows in row_blocks(self.shape, self.dtype) if rows is not None]
        by_blocks = (lambda: ((rows, self.read(rows)) for rows in ranges)) if ranges else None
        return LazyArray(self.shape, self.dtype, self.read, by_blocks)


def item_size(dtype: str) -> int:
    return np.dtype(TYPES[dtype][1]).itemsize


def byte_count(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * item_size(dtype)


def row_blocks(shape: tuple[int, ...], dtype: str) -> list[slice | None]:
    """The slices of the first axis in which to move a tensor. None stands for the whole tensor."""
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


def bits_type(dtype: str) -> str | None:
    return "uint8" if _ONE_BYTE.fullmatch(dtype) else _WIDER.get(dtype)


def as_stored(info: TensorInfo) -> tuple[str, tuple[int, ...]]:
    """The type and shape that a tensor has in a file."""
    if info.dtype in PART_TYPE:
        return PART_TYPE[info.dtype], (*info.shape, 2)
    return bits_type(info.dtype) or info.dtype, info.shape


def to_host(tensors: Tensors, tensor: Tensor) -> Array:
    info = tensors.describe(tensor).require_readable("A weight or buffer of the model")
    return tensors.to_bits(tensor) if bits_type(info.dtype) else tensors.to_numpy(tensor)


def from_host(tensors: Tensors, array: Array, like: TensorInfo) -> Tensor:
    """The inverse of `to_host`."""
    if bits_type(like.dtype):
        return tensors.from_bits(array, like.device, like.dtype)
    return tensors.restored(array, like.device, like.dtype)


def _row_blocks(info: TensorInfo) -> list[slice | None]:
    dtype, shape = as_stored(info)
    return row_blocks(shape, dtype) if info.shape else [None]


def source(tensors: Tensors, name: str, tensor: Tensor) -> Source:
    info = tensors.describe(tensor)
    dtype, shape = as_stored(info)
    if info.defect:
        raise InvalidValueError(f"{name!r} cannot be saved: it {info.defect}.")
    if dtype not in TYPES or info.sparse:
        kind = "sparse" if info.sparse else dtype
        raise UnsupportedError(f"{name!r} cannot be saved: a checkpoint holds no {kind} tensor.")
    is_collective = tensors.sharding.shard(tensor) is not None

    def read() -> Iterator[Array]:
        for rows in [None] if is_collective else _row_blocks(info):
            with tensors.evaluating(info.device):
                block = to_host(tensors, tensor if rows is None else tensors.read_block(tensor, (rows,)))
            yield np.stack([block.real, block.imag], -1) if info.dtype in PART_TYPE else block

    return Source(dtype, shape, read, is_collective)


def check_fit(name: str, stored: Stored, info: TensorInfo, saved_type: str | None = None) -> None:
    """Raise unless a tensor has the stored shape and type.

    `saved_type` comes from the manifest. It tells apart the types that are stored as the same unsigned integers.
    """
    dtype, shape = as_stored(info)
    if stored.shape != shape:
        raise CheckpointError(f"It is for another model: {name!r} has shape {stored.shape} there and {shape} here.")
    there, here = (stored.dtype, dtype) if saved_type in (None, info.dtype) else (saved_type, info.dtype)
    if there != here:
        raise CheckpointError(
            f"{name!r} is {there} there and {here} here. Give the model the saved type, load, and cast it after."
        )


def fill(tensors: Tensors, target: Tensor, stored: Stored) -> None:
    """Overwrite a tensor that `check_fit` has passed."""
    if (shard := tensors.sharding.shard(target)) is not None:
        target, stored = shard.local, _block_of(stored, shard.block)
    info = tensors.describe(target)
    for rows in _row_blocks(info):
        with tensors.evaluating(info.device):
            value = as_tensor(tensors, stored.read(rows), info)
            tensors.put(target, () if rows is None else (rows,), value)


def _block_of(stored: Stored, block: Block) -> Stored:
    def read(rows: slice | None) -> Array:
        own, *others = block
        rows = own if rows is None else slice(own.start + rows.start, own.start + rows.stop)
        return stored.read(rows)[(slice(None), *others)]

    return Stored(stored.dtype, block_shape(stored.shape, block), read) if block else stored


def as_tensor(tensors: Tensors, array: Array, like: TensorInfo) -> Tensor:
    if like.dtype in PART_TYPE:
        array = array.view(like.dtype)[..., 0]
    return from_host(tensors, array, like)
