"""What unistep needs of a framework's tensors.

`TensorPrimitives` is the public contract, and all that a plug-in implements. The other classes here build on it, with
defaults that a built-in backend overrides for speed. Features that a framework may lack are in `tensor_parts.py`.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._interface.tensor_info import (
    ITEM_SIZE,
    PART_TYPE,
    Array,
    Axes,
    Block,
    Tensor,
    TensorInfo,
    block_shape,
)
from unistep.backends._interface.tensor_parts import (
    Bitwise,
    KernelSupport,
    MultiTensorOps,
    SparseGradients,
    TensorSharding,
    UpdateCompiler,
    Validators,
)

__all__ = ["ITEM_SIZE", "PART_TYPE", "Array", "Axes", "Block", "Tensor", "TensorInfo", "Tensors", "block_shape"]


class TensorPrimitives(abc.ABC):
    """The members of `Tensors` that a plug-in may implement.

    Attributes:
        library: An object with NumPy's `sqrt`, `exp`, `log`, `tanh`, `floor`, `abs`, `maximum`, `minimum`, `where`,
            `matmul`, `reshape`, `transpose`, `broadcast_to`, `stack` and `concat`. Arithmetic and comparisons use
            Python's operators.
        loses_nan: The operations that this framework lets turn a NaN into a number. The ops engine restores it.
    """

    library: Any
    loses_nan: frozenset[str] = frozenset()

    @abc.abstractmethod
    def owns(self, thing: object) -> bool:
        """Whether `thing` is one of this framework's tensors or weights."""

    @abc.abstractmethod
    def describe(self, tensor: Tensor) -> TensorInfo:
        """The tensor's shape, type, device and layout in memory."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """A dense copy on the host. bfloat16, which NumPy lacks, becomes float32."""

    @abc.abstractmethod
    def from_numpy(self, array: Array, device: str) -> Tensor:
        """A copy of `array`, of the same type, on `device`. An empty name means the default device."""

    @abc.abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """The tensor in a type such as `"float32"`. It need not be a copy."""

    @abc.abstractmethod
    def copy(self, tensor: Tensor) -> Tensor:
        """The same values in new, row-major memory."""

    @abc.abstractmethod
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Overwrites a weight, or a result of `variable`, in place."""

    def as_pairs(self, tensor: Tensor) -> Tensor:
        """A complex tensor's real and imaginary parts, along a new last axis."""
        raise UnsupportedError("This backend cannot train complex weights.")

    def from_pairs(self, tensor: Tensor) -> Tensor:
        """The inverse of `as_pairs`."""
        raise UnsupportedError("This backend cannot train complex weights.")

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        """The sum over at least one axis. The axes stay, with a length of one."""
        return self.library.sum(tensor, axes, keepdim=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        """The maximum over at least one axis. The axes stay, with a length of one."""
        return self.library.amax(tensor, axes, True)

    def detach(self, tensor: Tensor) -> Tensor:
        """The tensor's value, cut off from autodiff."""
        return tensor.detach()

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """The address of each tensor's first element, once queued work is done. Only tensors with strides are given."""
        return [tensor.data_ptr() for tensor in tensors]

    def variable(self, tensor: Tensor, device: str) -> Tensor:
        """Writable storage for state, which starts as a copy of `tensor`."""
        return self.copy(tensor)

    def new_weight(self, tensor: Tensor, device: str) -> Tensor:
        """Something that an optimizer can update, which starts as a copy of `tensor`."""
        return self.variable(tensor, device)

    def after_write(self, weights: Sequence[Tensor]) -> None:
        """Tells the framework that these weights have changed in place."""
        return

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        """The context for an engine's operations: no autodiff, no autocast, no floating-point warnings."""
        return contextlib.nullcontext()

    def widest_type(self, device: str) -> str:
        """The type of norms and other scalars on a device."""
        return "float64"


class TensorOperations(TensorPrimitives):
    """Operations that are derived from the primitives."""

    # sqrt(a² + b²) of two scalars without overflow, if the framework has that as one operation.
    hypot: Callable[[Tensor, Tensor], Tensor] | None = None

    def scalar(self, value: float, device: str) -> Tensor:
        """A number as a tensor of the device's widest type."""
        return self.from_numpy(np.array(value, self.widest_type(device)), device)

    def sqrt(self, tensor: Tensor) -> Tensor:
        return self.library.sqrt(tensor)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A detached copy."""
        return self.copy(self.detach(tensor))

    def read_block(self, tensor: Tensor, block: Block) -> Tensor:
        return self.detach(tensor)[block]

    def assign_block(self, target: Tensor, block: Block, value: Tensor) -> None:
        """Overwrites a block that has at least one slice."""
        target[block] = value

    def put(self, target: Tensor, block: Block, value: Tensor) -> None:
        """Overwrites a block, which may be the whole tensor."""
        self.assign_block(target, block, value) if block else self.assign(target, value)

    def transpose(self, tensor: Tensor, axes: Axes) -> Tensor:
        return self.library.transpose(tensor, axes)

    def to_torch_layout(self, tensor: Tensor, layout: Layout) -> Tensor:
        if layout.axes != tuple(sorted(layout.axes)):
            tensor = self.transpose(tensor, layout.axes)
        return tensor if layout.transposed == layout.shape else self.library.reshape(tensor, layout.shape)

    def from_torch_layout(self, tensor: Tensor, layout: Layout) -> Tensor:
        if layout.transposed != layout.shape:
            tensor = self.library.reshape(tensor, layout.transposed)
        return tensor if layout.axes == tuple(sorted(layout.axes)) else self.transpose(tensor, inverse(layout.axes))


class HostTransfers(TensorOperations):
    """Ways between the host and a device that copy less, or wait less, than `to_numpy` and `from_numpy`."""

    # Whether the result of `read_later` waits only for its own scalar, and not for work that was queued after it.
    reads_out_of_order = False
    # Whether a step's forward and backward passes return before they finish, so that the update's checks overlap them.
    dispatches_asynchronously = False

    def is_host(self, device: str) -> bool:
        return "cpu" in device.lower()

    def read_on_host(self, tensor: Tensor) -> Array:
        """As `to_numpy`, for a dense tensor. The result may be a view, and must not be written."""
        return self.to_numpy(tensor)

    def is_plain_scalar(self, thing: object) -> bool:
        """A fast path: True only for a tensor with no axes and a real floating-point type, but not for all such."""
        return False

    def item(self, scalar: Tensor) -> Any:
        """The value of a tensor with no axes, as a NumPy scalar."""
        return self.to_numpy(scalar)[()]

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        """A future for a scalar's present value. Only calling it waits for the device."""
        return functools.cache(functools.partial(self.item, self.snapshot(scalar)))

    def upload(self, array: Array, device: str) -> Tensor:
        """As `from_numpy`, without waiting for the work that the device has queued."""
        return self.from_numpy(array, device)

    def restored(self, array: Array, device: str, dtype: str) -> Tensor:
        """The inverse of `to_numpy` for a tensor of type `dtype`: bfloat16 comes back from float32."""
        tensor = self.from_numpy(array, device)
        return self.cast(tensor, dtype) if dtype == "bfloat16" else tensor

    def put_array(self, target: Tensor, block: Block, array: Array, device: str, dtype: str) -> None:
        """As `put`, from an array. `device` and `dtype` are the target's."""
        array = array.astype("float32" if dtype == "bfloat16" else dtype, copy=False)
        self.put(target, block, self.restored(array, device, dtype))

    def to_bits(self, tensor: Tensor) -> Array:
        """The elements' bits as unsigned integers, for a type that NumPy lacks, such as float8."""
        array = self.to_numpy(tensor)
        return array.view(f"u{array.itemsize}")

    def from_bits(self, bits: Array, device: str, dtype: str) -> Tensor:
        """The inverse of `to_bits`. This default needs the framework to have registered its types with NumPy."""
        return self.from_numpy(bits.view(dtype), device)

    def moved(self, scalar: Tensor, device: str) -> Tensor:
        """A scalar on another device."""
        return self.from_numpy(self.to_numpy(scalar), device)

    def through_host(self, tensor: Tensor, device: str, dtype: str) -> Tensor:
        """A plain copy on any device and of any type, made by way of NumPy."""
        return self.cast(self.from_numpy(self.to_numpy(tensor), device), dtype)


class WeightHooks(TensorPrimitives):
    """Which objects are weights, when they may be updated, and what must follow an update."""

    # If weights share memory only by a user's mistake on this framework: how to mend it. Such weights are refused.
    overlap_advice = ""

    def as_weight(self, thing: Tensor) -> Tensor:
        """Unwraps the variable of a library such as Keras to the tensor that is trained. Anything else is unchanged."""
        return thing

    def identity(self, weight: Tensor) -> int:
        """A number that is equal for two handles on the same weight."""
        return id(weight)

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        """The end of a sentence that starts with the weight's name, or "" if `assign` can overwrite it."""
        return ""

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        """As `why_not_writable`, for an optimizer's update."""
        return self.why_not_writable(weight, info)

    def require_eager(self) -> None:
        """Raises if the framework is tracing a graph, in which the Python side of an update would run only once."""
        return

    def refuse_capture(self, device: str) -> None:
        """Raises if the device's work is being recorded and not run, as in the capture of a CUDA graph."""
        return

    def after_update(self, weights: Sequence[Tensor]) -> None:
        """Calls `after_write`, and applies any constraints that the weights carry."""
        self.after_write(weights)

    def after_queued_update(self, weights: Sequence[Tensor], norm: Tensor) -> None:
        """As `after_update`, while the update is pending. It is skipped if `norm` is not finite. Do not read `norm`."""
        self.after_update(weights)


class Tensors(HostTransfers, WeightHooks):
    """A framework's tensors: their memory, for the fused engine, and their operations, for the ops engine.

    A plug-in subclasses it, and implements the members that the guide to writing a backend lists. The other members
    are internal, and have defaults that work.
    """

    sparse = SparseGradients()
    sharding = TensorSharding()
    kernels = KernelSupport()
    compiler: UpdateCompiler | None = None
    validators_class = Validators

    @property
    def validators(self) -> Validators:
        return self.validators_class(self.describe)

    def multi_tensor(self, device: str) -> MultiTensorOps | None:
        """None if the framework has no multi-tensor operations, or a compiler that makes them needless."""
        return None

    def bitwise(self, device: str) -> Bitwise | None:
        """None if the framework has no bitwise operations there. bfloat16 state is then rounded on the host."""
        return None
