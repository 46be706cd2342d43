"""NumPy's arrays, and CuPy's."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import numpy as np

from unistep.backends._bitwise import Bitwise
from unistep.backends._buckets import Bucket, HostBucket
from unistep.backends._memory import OUTSIDE_STORAGE
from unistep.backends._numpy import devices, owners
from unistep.backends._numpy.devices import HOST, is_cupy
from unistep.backends._tensors import Array, Axes, Tensor, TensorInfo, Tensors, same_traits

# Slower than `traits`, and for arrays of both kinds. CuPy's have no read-only flag, and NumPy's no GPU.
_MIXED_TRAITS = (
    attrgetter("shape", "strides", "dtype"),
    lambda array: array.device.id if is_cupy(array) else array.flags.writeable,
)


class NumpyTensors(Tensors):
    # NumPy's functions hand CuPy's arrays over to CuPy's. `concat` came with NumPy 2.
    library = types.SimpleNamespace(**vars(np) | {"concat": np.concatenate})
    traits = (attrgetter("shape", "strides", "dtype", "flags.writeable"),)
    reads_out_of_turn = True

    def owns(self, thing: object) -> bool:
        return isinstance(thing, np.ndarray | np.generic) or is_cupy(thing)

    def describe(self, tensor: Tensor) -> TensorInfo:
        info = TensorInfo(tensor.shape, tensor.dtype.name, devices.name_of(tensor))
        if isinstance(tensor, np.generic):
            return info._replace(obstacle="it is a scalar, not an array")
        if isinstance(tensor, np.ma.MaskedArray):
            return info._replace(defect="is a masked array; use its filled() form")
        if tensor.base is not None and not owners.are_within([tensor], [owners.reach(tensor)]):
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

    def watch_gradients(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool]:
        if all(info.device == "cpu" for info in infos):
            return super().watch_gradients(tensors, infos)
        same, within = same_traits(tensors, (type, *_MIXED_TRAITS)), self.watch_storage(tensors, infos)
        return lambda others: same(others) and within(others)

    def watch_storage(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool]:
        return functools.partial(owners.are_within, reaches=list(map(owners.reach, tensors)))

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        # CUDA gives the host and all GPUs one address space, so ranges on different devices never seem to overlap.
        return [owners.address(tensor) if isinstance(tensor, np.ndarray) else tensor.data.ptr for tensor in tensors]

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

        @functools.cache
        def read() -> Any:
            return self.to_numpy(download())[()]

        return read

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

    def bucket(self, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, direct: bool) -> Bucket:
        if direct or device in HOST:
            return super().bucket(shapes, dtype, device, direct)
        return _StagedBucket(self, shapes, dtype, device)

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


class _StagedBucket(HostBucket):
    """CuPy's arrays are summed across ranks on the host, and then go back to their GPU."""

    def read(self, buffer: Array) -> list[Tensor]:
        return [self.tensors.from_numpy(array, self.device) for array in super().read(buffer)]
