"""NumPy's arrays, and CuPy's."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import numpy as np

from unistep.backends._interface.tensor_info import extent
from unistep.backends._interface.tensor_parts import Bitwise, Validator, Validators, same_traits
from unistep.backends._interface.tensors import Array, Axes, Tensor, TensorInfo, Tensors
from unistep.backends._numpy import devices
from unistep.backends._numpy.devices import HOST, is_cupy
from unistep.backends._shared.storage import OUTSIDE_STORAGE

_BASE, _POINTER_AT = attrgetter("base"), ctypes.c_ssize_t.from_address
_ANYWHERE = (0, 2**64)
# Slower than `traits`, and for arrays of both kinds. CuPy's have no read-only flag, and NumPy's no GPU.
_MIXED_TRAITS = (
    attrgetter("shape", "strides", "dtype"),
    lambda array: array.device.id if is_cupy(array) else array.flags.writeable,
)


class _NumpyValidators(Validators):
    traits = (attrgetter("shape", "strides", "dtype", "flags.writeable"),)

    def for_gradients(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        if all(info.device == "cpu" for info in infos):
            return super().for_gradients(tensors, infos)
        same, within = same_traits(tensors, (type, *_MIXED_TRAITS)), self.for_storage(tensors, infos)
        return lambda others: same(others) and within(others)

    def for_storage(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        return functools.partial(_are_within, reaches=list(map(_reach, tensors)))


class NumpyTensors(Tensors):
    # NumPy's functions dispatch CuPy's arrays to CuPy. `concat` came with NumPy 2.
    library = types.SimpleNamespace(**vars(np) | {"concat": np.concatenate})
    validators_class = _NumpyValidators
    reads_out_of_order = True

    def owns(self, thing: object) -> bool:
        return isinstance(thing, np.ndarray | np.generic) or is_cupy(thing)

    def describe(self, tensor: Tensor) -> TensorInfo:
        info = TensorInfo(tensor.shape, tensor.dtype.name, devices.name_of(tensor))
        if isinstance(tensor, np.generic):
            return info._replace(obstacle="it is a scalar, not an array")
        if isinstance(tensor, np.ma.MaskedArray):
            return info._replace(defect="is a masked array; use its filled() form")
        if tensor.base is not None and not _are_within([tensor], [_reach(tensor)]):
            return info._replace(defect=OUTSIDE_STORAGE)
        size = max(tensor.itemsize, 1)
        # A field of a structured array can have strides that are not whole elements. Rounding them away
        # from zero keeps its extent an upper bound.
        strides = tuple(-(-s // size) if s > 0 else s // size for s in tensor.strides)
        if not tensor.dtype.isnative:
            return info._replace(strides=strides, obstacle="its bytes are in a foreign order")
        if any(stride % size for stride in tensor.strides):
            return info._replace(strides=strides, obstacle="its elements have gaps between them")
        return info._replace(strides=strides)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        # CUDA gives the host and all GPUs one address space, so ranges on different devices never seem to overlap.
        return [_address(tensor) if isinstance(tensor, np.ndarray) else tensor.data.ptr for tensor in tensors]

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        if isinstance(weight, np.generic):
            return "is a NumPy scalar, which cannot change; use np.array(value)"
        return "" if is_cupy(weight) or weight.flags.writeable else "is read-only; train a copy of it"

    def to_numpy(self, tensor: Tensor) -> Array:
        dtype = np.float32 if tensor.dtype.name == "bfloat16" else None
        # Where the host and the GPU share memory, `get` can give a view.
        return np.require(tensor.get(), dtype, "O") if is_cupy(tensor) else np.array(tensor, dtype)

    def read_on_host(self, tensor: Tensor) -> Array:
        return self.to_numpy(tensor) if is_cupy(tensor) or tensor.dtype.name == "bfloat16" else np.asarray(tensor)

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        if not is_cupy(scalar):
            return super().read_later(scalar)
        download = devices.download_later(scalar)
        return functools.cache(lambda: self.item(download()))

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return np.array(array) if device in HOST else devices.uploaded(np.asarray(array), device)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if not is_cupy(tensor):
            return np.asarray(tensor, dtype)
        with tensor.device:
            return tensor.astype(dtype, copy=False)

    def copy(self, tensor: Tensor) -> Tensor:
        if not is_cupy(tensor):
            return np.array(tensor, tensor.dtype.newbyteorder("="), order="C")
        with tensor.device:
            return tensor.copy(order="C")

    def assign(self, target: Tensor, value: Tensor) -> None:
        np.copyto(target, value)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return np.stack([tensor.real, tensor.imag], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        pairs = self.copy(tensor) if is_cupy(tensor) else np.ascontiguousarray(tensor)
        return pairs.view(np.result_type(tensor.dtype, np.complex64))[..., 0]

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        return np.sum(tensor, axes, keepdims=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        return np.max(tensor, axes, keepdims=True)

    def bitwise(self, device: str) -> Bitwise:
        def arange(size: int) -> Tensor:
            with contextlib.nullcontext(np) if device in HOST else devices.current(device) as library:
                return library.arange(size, dtype=np.int32)

        return Bitwise(lambda tensor, dtype: tensor.view(dtype), arange, np.int32)

    def detach(self, tensor: Tensor) -> Tensor:
        # asarray sheds subclasses: * on np.matrix is not elementwise.
        return tensor if is_cupy(tensor) else np.asarray(tensor)

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        return np.errstate(all="ignore") if device in HOST else devices.current(device)


def _address(array: Array) -> int:
    """`array.ctypes.data` in a fraction of its time. In NumPy's C ABI it is the object's first field."""
    return _POINTER_AT(id(array) + object.__basicsize__).value


def _are_within(arrays: Sequence[Any], reaches: Sequence[tuple[int, int]]) -> bool:
    """Whether each view still lies in its base's memory, which NumPy does not check. CuPy's arrays pass.

    `reaches` has each array's extent in bytes.
    """
    known: dict[int, tuple[int, int]] = {}
    for array, base, (low, high) in zip(arrays, map(_BASE, arrays), reaches, strict=True):
        if base is not None and high and isinstance(array, np.ndarray):
            start, end = known.get(id(base)) or known.setdefault(id(base), _owned(base))
            if not start - low <= _address(array) <= end - high:
                return False
    return True


def _reach(array: Any) -> tuple[int, int]:
    return extent(array.shape, array.strides, array.itemsize)


def _owned(owner: Any) -> tuple[int, int]:
    """The range of addresses that the last object in a chain of bases has now."""
    # `as_strided` puts an object in the chain that is not an array, but has an array's interface.
    while getattr(owner, "base", None) is not None and (
        isinstance(owner, np.ndarray) or hasattr(owner, "__array_interface__")
    ):
        owner = owner.base
    if isinstance(owner, np.ndarray):
        return (start := _address(owner), start + owner.nbytes) if owner.flags.owndata else _ANYWHERE
    if not isinstance(owner, mmap.mmap | bytearray):
        return _ANYWHERE
    # An `np.memmap`, or an array over `SharedMemory`, does not keep its map from being closed.
    if getattr(owner, "closed", False):
        return 0, 0
    return (start := _address(np.frombuffer(owner, np.uint8))), start + len(owner)
