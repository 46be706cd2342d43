"""Moves a framework's tensors to and from a file. A complex one is stored as pairs of reals."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unistep._checkpoint import blocks
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Stored
from unistep._errors import CheckpointError, InvalidValueError, UnsupportedError
from unistep.backends._tensors import PART_TYPE, Array, Block, Tensor, TensorInfo, Tensors, block_shape


def as_stored(info: TensorInfo) -> tuple[str, tuple[int, ...]]:
    return (PART_TYPE[info.dtype], (*info.shape, 2)) if info.dtype in PART_TYPE else (info.dtype, info.shape)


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
                block = tensors.to_numpy(tensor if rows is None else tensors.read_block(tensor, (rows,)))
            yield np.stack([block.real, block.imag], -1) if info.dtype in PART_TYPE else block

    return Source(dtype, shape, read, is_collective)


def check_fit(name: str, stored: Stored, info: TensorInfo) -> None:
    dtype, shape = as_stored(info)
    if stored.shape != shape:
        raise CheckpointError(f"It is for another model: {name!r} has shape {stored.shape} there and {shape} here.")
    if stored.dtype != dtype:
        raise CheckpointError(f"{name!r} is {stored.dtype} there and {dtype} here. Load it first, and cast it after.")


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
    return tensors.restored(array, like.device, like.dtype)
