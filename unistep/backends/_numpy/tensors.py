"""NumPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter

import numpy as np

from unistep.backends._tensors import Array, Axes, Tensor, TensorInfo, Tensors


class NumpyTensors(Tensors):
    library = np
    traits = (attrgetter("shape", "strides", "dtype", "flags.writeable"),)

    def owns(self, thing: object) -> bool:
        return isinstance(thing, np.ndarray | np.generic)

    def describe(self, tensor: Tensor) -> TensorInfo:
        info = TensorInfo(tensor.shape, tensor.dtype.name, "cpu")
        if isinstance(tensor, np.generic):
            return info._replace(obstacle="it is a scalar, not an array")
        if isinstance(tensor, np.ma.MaskedArray):
            return info._replace(defect="is a masked array; use its filled() form")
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
        return [tensor.ctypes.data for tensor in tensors]

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        if isinstance(weight, np.generic):
            return "is a NumPy scalar, which cannot change; use np.array(value)"
        return "" if weight.flags.writeable else "is read-only; train a copy of it"

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(tensor, np.float32 if tensor.dtype.name == "bfloat16" else None)

    def read_on_host(self, tensor: Tensor) -> Array:
        return self.to_numpy(tensor) if tensor.dtype.name == "bfloat16" else np.asarray(tensor)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return np.array(array)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return np.asarray(tensor, dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return np.array(tensor, tensor.dtype.newbyteorder("="), order="C")

    def assign(self, target: Tensor, value: Tensor) -> None:
        np.copyto(target, value)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return np.stack([tensor.real, tensor.imag], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return np.ascontiguousarray(tensor).view(np.result_type(tensor, np.complex64))[..., 0]

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        return np.sum(tensor, axes, keepdims=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        return np.max(tensor, axes, keepdims=True)

    def detach(self, tensor: Tensor) -> Tensor:
        return np.asarray(tensor)  # Sheds subclasses: * on np.matrix is not elementwise.

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")
