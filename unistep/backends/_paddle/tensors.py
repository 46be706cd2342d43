"""Paddle's tensors."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import paddle

from unistep._llvm import validator
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.tensor_parts import Bitwise, KernelSupport, SparseGradients, Validator, Validators
from unistep.backends._interface.tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors
from unistep.backends._shared.storage import NOT_A_LEAF, storage_validator, why_read_only, within_storage

# Private interfaces, for which Paddle has no public form.
_has_memory = paddle.Tensor._is_initialized  # noqa: SLF001
# Makes a graph recorded before a write refuse to run.
_bump_version = paddle.Tensor._bump_inplace_version  # noqa: SLF001
_row_values = paddle.Tensor._get_tensor_from_selected_rows  # noqa: SLF001
# Both are in bytes.
_offset, _storage_size = paddle.Tensor._offset, paddle.Tensor._holder_size  # noqa: SLF001

_is_dense = paddle.Tensor.is_dense


class _PaddleValidators(Validators):
    traits = (_is_dense, _has_memory, attrgetter("shape", "strides", "dtype", "place"))

    def for_storage(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        chosen = list(map(_has_known_size, infos))
        first = list(compress(tensors, chosen))
        ends = [info.extent[1] * each.element_size() for each, info in zip(first, compress(infos, chosen), strict=True)]
        within = storage_validator(first, ends, [1] * len(first), _offset, functools.partial(map, _storage_size))
        return within if all(chosen) else lambda others: within(list(compress(others, chosen)))

    def native(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> validator.NativeValidator | None:
        if not tensors or not all(_has_known_size(info) and not info.defect for info in infos):
            return None
        kinds, within = list(map(type, tensors)), self.for_storage(tensors, infos)

        def is_safe(*others: Tensor) -> bool:
            # A tensor without memory has a storage of size zero, or raises.
            return list(map(type, others)) == kinds and all(map(_is_dense, others)) and within(others)

        return validator.by_dlpack(tensors, [tensor.data_ptr() for tensor in tensors], is_safe, paddle.Tensor)


class _PaddleSparse(SparseGradients):
    is_supported = True

    def is_sparse(self, thing: Any) -> bool:
        is_tensor = isinstance(thing, paddle.Tensor)
        return is_tensor and bool(thing.is_selected_rows() or thing.is_sparse()) and _is_readable(thing)

    def to_dense(self, tensor: Tensor) -> Tensor:
        if (found := _by_rows(tensor)) is None:
            return tensor.to_dense()
        return self._add_rows(found[1], found[0], _height(tensor))

    def rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        if (found := _by_rows(tensor)) is None:
            rows = paddle.unique(tensor.to_sparse_coo(tensor.ndim).indices()[0])
            return rows, tensor.to_dense()[rows]
        rows, places = np.unique(found[0], return_inverse=True)
        return _from_numpy(rows, _device(tensor)), self._add_rows(found[1], places, len(rows))

    def from_rows(self, parts: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> Tensor:
        rows, values = map(paddle.concat, zip(*parts, strict=True))
        return paddle.sparse.sparse_coo_tensor(rows[None], values, list(shape))

    def take_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return paddle.gather(tensor, rows)

    def assign_rows(self, target: Tensor, rows: Tensor, values: Tensor) -> None:
        paddle.index_put_(target, (rows,), values)

    def _add_rows(self, values: Tensor, rows: Array, height: int) -> Tensor:
        total = paddle.zeros([height, *values.shape[1:]], values.dtype, device=values.place)
        return paddle.index_add_(total, _from_numpy(rows, _device(values)), 0, values) if rows.size else total


class _PaddleKernels(KernelSupport):
    def thread_count(self) -> int:
        # Paddle reads this variable and sets it to 1 if it is unset. It has no function that gives the count.
        return super().thread_count() if "OMP_NUM_THREADS" in os.environ else 1


class PaddleTensors(Tensors):
    library = paddle
    validators_class = _PaddleValidators
    sparse, kernels = _PaddleSparse(), _PaddleKernels()

    def owns(self, thing: object) -> bool:
        return isinstance(thing, paddle.Tensor)

    def describe(self, tensor: Tensor) -> TensorInfo:
        dtype = str(tensor.dtype).removeprefix("paddle.")
        if not _is_readable(tensor):
            return TensorInfo(tuple(tensor.shape), dtype, "", defect="has no memory: it is uninitialised or freed")
        info = TensorInfo(tuple(tensor.shape), dtype, _device(tensor))
        if tensor.is_selected_rows():
            # Its own shape is that of the rows that it holds.
            shape = (_height(tensor), *info.shape[1:])
            return info._replace(shape=shape, sparse=True, obstacle="it is sparse")
        if tensor.is_sparse():
            return info._replace(sparse=True, obstacle="it is sparse")
        if not tensor.is_dense():
            return info._replace(obstacle="it is distributed")
        info = info._replace(strides=tuple(tensor.strides))
        if not _has_known_size(info):
            return info
        # `as_strided` and `set_` make tensors that are larger than their memory, silently.
        return within_storage(info, tensor.element_size(), _offset(tensor), _storage_size(tensor))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        has_bytes = info.device == "cpu" and info.strides is not None and info.size and not info.defect
        return why_read_only(weight, info, weight.element_size()) if has_bytes else ""

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        return self.why_not_writable(weight, info) if weight.is_leaf or weight.stop_gradient else NOT_A_LEAF

    def after_write(self, weights: Sequence[Tensor]) -> None:
        any(map(_bump_version, weights))  # A loop in C: each call returns None.

    def require_eager(self) -> None:
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("unistep needs Paddle's dynamic mode. Call it outside to_static functions.")

    def to_numpy(self, tensor: Tensor) -> Array:
        if tensor.is_selected_rows() or tensor.is_sparse():
            tensor = self.sparse.to_dense(tensor)
        return np.asarray((tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy())

    def is_plain_scalar(self, thing: Any) -> bool:
        return type(thing) is paddle.Tensor and thing.dtype in (paddle.float32, paddle.float64) and not thing.ndim

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return _from_numpy(array, device)

    def from_bits(self, bits: Array, device: str, dtype: str) -> Tensor:
        return self.from_numpy(bits.reshape(-1), device).view(getattr(paddle, dtype)).reshape(bits.shape)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()  # Always contiguous. contiguous() would rewrite the tensor that it is called on.

    def assign(self, target: Tensor, value: Tensor) -> None:
        paddle.assign(value, target)

    def read_block(self, tensor: Tensor, block: Block) -> Tensor:
        return self.copy(tensor.detach()[block])  # numpy() on a view copies all of the tensor behind it.

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return paddle.stack([paddle.real(tensor), paddle.imag(tensor)], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return paddle.complex(tensor[..., 0], tensor[..., 1])

    def sqrt(self, tensor: Tensor) -> Tensor:
        # The CPU's float32 root of infinity is NaN, which would reach a weight whose variance has overflowed.
        return paddle.where(tensor == math.inf, tensor, paddle.sqrt(tensor))

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        return paddle.max(tensor, axis=axes, keepdim=True)

    def bitwise(self, device: str) -> Bitwise:
        return Bitwise(
            lambda tensor, dtype: tensor.view(getattr(paddle, dtype)),
            lambda size: paddle.arange(size, dtype="int32", device=device),
            lambda number: paddle.full([], number, "int32", device=device),
        )

    @contextlib.contextmanager
    def evaluating(self, device: str) -> Iterator[None]:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            yield


def _from_numpy(array: Array, device: str) -> Tensor:
    # Paddle reads uint16 arrays as bfloat16, and has no kernels for the wider unsigned types.
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    array = np.asarray(array, order="C")
    if (device or paddle.device.get_device()) != "cpu":
        return paddle.to_tensor(array, place=device or None)
    # Each call of to_tensor leaks about 100 bytes in Paddle 3.3, which a long run would add up.
    tensor = paddle.empty([0], device="cpu")
    tensor.get_tensor().set(array, paddle.CPUPlace())  # A copy, with the array's shape and type.
    return tensor


def _is_readable(tensor: Tensor) -> bool:
    return _has_memory(tensor) or 0 in tensor.shape


def _has_known_size(info: TensorInfo) -> bool:
    """Paddle miscounts the size of borrowed memory that has a negative stride. No kernel takes such a tensor."""
    return info.strides is not None and info.size > 0 and min(info.strides, default=0) >= 0


def _height(tensor: Tensor) -> int:
    """The number of rows in a sparse tensor's dense form."""
    return int(tensor.get_selected_rows().height() if tensor.is_selected_rows() else tensor.shape[0])


def _device(tensor: Tensor) -> str:
    place = tensor.place
    return "cpu" if place.is_cpu_place() else str(place).removeprefix("Place(").removesuffix(")")


def _by_rows(tensor: Tensor) -> tuple[Array, Tensor] | None:
    """A sparse tensor's rows, with repeats, and their values. None if it is not stored by rows."""
    if tensor.is_selected_rows():
        return np.array(tensor.rows(), np.int64), _row_values(tensor)
    if tensor.is_sparse_coo() and tensor.indices().shape[0] == 1:
        return tensor.indices().numpy()[0].astype(np.int64), tensor.values()
    return None
