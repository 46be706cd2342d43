"""Moves a framework's tensors to and from a file. A complex one is stored as pairs of reals.

One of a type that NumPy lacks, such as float8, is stored as unsigned integers with its bits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from unistep._checkpoint import blocks
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Stored
from unistep._utils.errors import CheckpointError, InvalidValueError, UnsupportedError
from unistep.backends._tensors import PART_TYPE, Array, Block, Tensor, TensorInfo, Tensors, block_shape

_ONE_BYTE = re.compile(r"float[468]_\w+|u?int[1-7]|bits(8|\dx\d)")
_WIDER = {"bits16": "uint16", "complex32": "uint32"}


def bits_type(dtype: str) -> str | None:
    return "uint8" if _ONE_BYTE.fullmatch(dtype) else _WIDER.get(dtype)


def as_stored(info: TensorInfo) -> tuple[str, tuple[int, ...]]:
    if info.dtype in PART_TYPE:
        return PART_TYPE[info.dtype], (*info.shape, 2)
    return bits_type(info.dtype) or info.dtype, info.shape


def to_host(tensors: Tensors, tensor: Tensor) -> Array:
    info = tensors.describe(tensor).require_readable("A weight or buffer of the model")
    return tensors.to_bits(tensor) if bits_type(info.dtype) else tensors.to_numpy(tensor)


def from_host(tensors: Tensors, array: Array, like: TensorInfo) -> Tensor:
    """The way back from `to_host`."""
    if bits_type(like.dtype):
        return tensors.from_bits(array, like.device, like.dtype)
    return tensors.restored(array, like.device, like.dtype)


def _row_blocks(info: TensorInfo) -> list[slice | None]:
    dtype, shape = as_stored(info)
    return blocks.row_blocks(shape, dtype) if info.shape else [None]


def source(tensors: Tensors, name: str, tensor: Tensor) -> Source:
    info = tensors.describe(tensor)
    dtype, shape = as_stored(info)
    if info.defect:
        raise InvalidValueError(f"{name!r} cannot be saved: it {info.defect}.")
    if dtype not in blocks.TYPES or info.sparse:
        raise UnsupportedError(
            f"{name!r} cannot be saved: a checkpoint holds no {'sparse' * info.sparse or dtype} tensor."
        )

    is_collective = tensors.shard(tensor) is not None

    def read() -> Iterator[Array]:
        for rows in [None] if is_collective else _row_blocks(info):
            with tensors.evaluating(info.device):
                block = to_host(tensors, tensor if rows is None else tensors.read_block(tensor, (rows,)))
            yield np.stack([block.real, block.imag], -1) if info.dtype in PART_TYPE else block

    return Source(dtype, shape, read, is_collective)


def check_fit(name: str, stored: Stored, info: TensorInfo, saved_type: str | None = None) -> None:
    """`saved_type` is what the manifest says, which tells the types that are stored as bits apart."""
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
    if (shard := tensors.shard(target)) is not None:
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
