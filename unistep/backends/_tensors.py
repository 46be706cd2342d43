"""What the engines need of a framework's tensors."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends import _processes
from unistep.backends._buckets import Bucket, DeviceBucket, HostBucket
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._packing import Packer

if TYPE_CHECKING:
    from unistep.backends._bitwise import Bitwise
    from unistep.backends._kernels import Accelerator
    from unistep.backends._scanning import Scan
    from unistep.backends._wrapping import Shard

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = tuple[int, ...]
# Ranges of a tensor's first axes, each with a start and a stop. With none, it is the whole tensor.
Block: TypeAlias = tuple[slice, ...]

# The floating-point types that can be updated, with their sizes in bytes.
ITEM_SIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
PART_TYPE = {"complex64": "float32", "complex128": "float64"}


class TensorInfo(NamedTuple):
    """Everything that decides how a tensor can be read or written, apart from its address."""

    shape: tuple[int, ...]
    dtype: str
    device: str  # "cpu" for the host's memory; empty if the framework moves the tensor by itself.
    strides: tuple[int, ...] | None = None  # In elements. None if `addresses` cannot give its place.
    obstacle: str = ""  # Why its memory cannot be used directly, even on the CPU.
    sparse: bool = False
    defect: str = ""  # Why it cannot be read at all.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """Its lowest element and one past its highest, counted in elements from its first."""
        return _extent(self.shape, self.strides)

    def require_readable(self, label: str) -> TensorInfo:
        """This description, unless it has a defect."""
        if self.defect:
            raise InvalidValueError(f"{label} {self.defect}.")
        return self

    def is_moved(self, before: TensorInfo) -> bool:
        """Whether it could be that tensor, taken to another device or type."""
        return self.shape == before.shape and (self.device, self.dtype) != (before.device, before.dtype)


@functools.lru_cache(maxsize=4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> tuple[int, int]:
    if strides is None or 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + 1


def block_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*(each.stop - each.start for each in block), *shape[len(block) :])


def same_traits(
    tensors: Sequence[Tensor], traits: Sequence[Callable[[Tensor], object]]
) -> Callable[[Sequence[Tensor]], bool]:
    """A test that other tensors read as these do. Each trait is read only if those before it agree."""
    columns, count = [(trait, list(map(trait, tensors))) for trait in traits], len(tensors)

    def test(others: Sequence[Tensor]) -> bool:
        # It runs on every update. Readings are dropped one by one: lists of them would wake the collector.
        return len(others) == count and all(all(map(operator.eq, map(t, others), seen)) for t, seen in columns)

    return test


class Tensors(abc.ABC):
    """A framework's tensors: their memory, for the fused engine, and their operations, for the ops engine.

    docs/writing-a-backend.md lists the members that are public.
    """

    # A module with NumPy's sqrt, exp, log, tanh, floor, abs, maximum, minimum, where, matmul, reshape,
    # concat, stack and broadcast_to. Arithmetic and comparisons go through Python's operators.
    library: Any
    has_sparse_gradients = False
    # Set if weights come to share memory only by accident: what to do about it.
    overlap_advice = ""
    # The operations of a graph that this framework lets turn a NaN into a number. The engine puts it back.
    loses_nan: frozenset[str] = frozenset()
    # Quick readings that, between them and `watch_storage`, change whenever a dense tensor's description does.
    traits: tuple[Callable[[Tensor], object], ...] = ()

    # Memory

    @abc.abstractmethod
    def owns(self, thing: object) -> bool:
        """Whether `thing` is one of this framework's tensors or weights."""

    @abc.abstractmethod
    def describe(self, tensor: Tensor) -> TensorInfo: ...

    def watch_gradients(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool]:
        """A test that other objects, of any type, are tensors described as these are now."""
        if not self.traits or any(info.sparse or info.defect for info in infos):
            return same_traits(tensors, (type, self.describe))
        same, within = same_traits(tensors, (type, *self.traits)), self.watch_storage(tensors, infos)
        return same if within is None else lambda others: same(others) and within(others)

    def watch_storage(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool] | None:
        """A test that other tensors, with the `traits` of these, lie within their storage. None if they must."""
        return None

    def watch_weights(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Callable[[], bool]:
        """A test that these tensors are still described as they are now."""
        return functools.partial(self.watch_gradients(tensors, infos), list(tensors))

    def scan(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Scan | None:
        """`watch_gradients` and `addresses` in one native loop, if there is one for tensors that are all like these."""
        return None

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Where the first element of each tensor with strides is now, once queued work on it is done."""
        return [tensor.data_ptr() for tensor in tensors]

    def prepare_addresses(self, tensors: Sequence[Tensor]) -> object:
        """While the result lives, `addresses` will be called for this very list often enough to compile for it."""
        return None

    def as_weight(self, thing: Tensor) -> Tensor:
        """The tensor to train for a variable of a library on top of the framework. Anything else, as it is."""
        return thing

    def identity(self, weight: Tensor) -> int:
        """Equal for two handles on one weight."""
        return id(weight)

    def shard(self, tensor: Tensor) -> Shard | None:
        """None unless the tensor's elements lie on several processes. Then `to_numpy` needs all of them."""
        return None

    def local(self, tensor: Tensor) -> Tensor:
        """Quickly, the `local` of its shard, or else the tensor."""
        return tensor

    def is_spread(self, weight: Tensor) -> bool:
        """Whether its elements lie on several devices of this process."""
        return False

    def spread_like(self, weight: Tensor, value: Tensor | Array) -> Tensor:
        """`value` on the devices of a weight that `is_spread`, and cut up as that is if it has its shape.

        It may share the memory of `value`.
        """
        raise NotImplementedError

    def lies_like(self, weight: Tensor, tensor: Tensor) -> bool:
        """Whether `spread_like` would leave the tensor where it is."""
        raise NotImplementedError

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        return ""

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        return self.why_not_writable(weight, info)

    def after_write(self, weights: Sequence[Tensor]) -> None:
        """Tell the framework that these weights have changed in place."""
        return

    def after_update(self, weights: Sequence[Tensor]) -> None:
        """As `after_write`, and apply any constraints that the weights carry."""
        self.after_write(weights)

    def thread_count(self) -> int:
        """How many threads the framework's settings allow an operation."""
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if limit.isdigit() and int(limit) > 0:
            return int(limit)
        return _processes.cpu_count()

    def thread_launcher(self) -> int:
        """The address of a C function that lends the framework's own threads to this process, or 0.

        `launch(function, argument, int threads, int flags)` calls `function(argument)` on the caller's thread and on up
        to `threads - 1` others, and returns when all are done.
        """
        return 0

    def accelerator(self, device: str) -> Accelerator | None:
        """The way to run a generated GPU kernel on a device's tensors, if there is one."""
        return None

    def require_eager(self) -> None:
        """Raise if the framework is recording a graph, in which Python's bookkeeping would run only once."""
        return

    def refuse_capture(self, device: str) -> None:
        """Raise if the device's work is being recorded for later, as in a CUDA graph, and not done."""
        return

    # Operations

    @abc.abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """A dense copy on the host. bfloat16, which NumPy lacks, becomes float32."""

    def is_plain_scalar(self, thing: object) -> bool:
        """Quickly, that it is a tensor with no axes and a real floating-point type. False says nothing."""
        return False

    def item(self, scalar: Tensor) -> Any:
        """As `to_numpy`, for a tensor with no axes: a NumPy scalar."""
        return self.to_numpy(scalar)[()]

    def read_on_host(self, tensor: Tensor) -> Array:
        """As `to_numpy`, for a dense tensor. It need not be a copy, and must not be written."""
        return self.to_numpy(tensor)

    @abc.abstractmethod
    def from_numpy(self, array: Array, device: str) -> Tensor:
        """A copy of `array`, of the same type, on `device`; empty means the default one."""

    @abc.abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    def restored(self, array: Array, device: str, dtype: str) -> Tensor:
        """A tensor of type `dtype` from what `to_numpy` gave for one, which is float32 for bfloat16."""
        tensor = self.from_numpy(array, device)
        return self.cast(tensor, dtype) if dtype == "bfloat16" else tensor

    def to_bits(self, tensor: Tensor) -> Array:
        """As `to_numpy`, for a type that NumPy lacks, such as float8: unsigned integers with the elements' bits."""
        array = self.to_numpy(tensor)
        return array.view(f"u{array.itemsize}")

    def from_bits(self, bits: Array, device: str, dtype: str) -> Tensor:
        return self.from_numpy(bits.view(dtype), device)  # The framework has told NumPy of its types.

    def through_host(self, tensor: Tensor, device: str, dtype: str) -> Tensor:
        """A plain copy on any device, of any type."""
        return self.cast(self.from_numpy(self.to_numpy(tensor), device), dtype)

    @abc.abstractmethod
    def copy(self, tensor: Tensor) -> Tensor:
        """The same values in new, C-contiguous memory."""

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy that no gradient flows through."""
        return self.copy(self.detach(tensor))

    @abc.abstractmethod
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Overwrite a weight, or a result of `variable`, in place."""

    def read_block(self, tensor: Tensor, block: Block) -> Tensor:
        return self.detach(tensor)[block]

    def assign_block(self, target: Tensor, block: Block, value: Tensor) -> None:
        """As `assign`, for a block that has at least one range."""
        target[block] = value

    def put(self, target: Tensor, block: Block, value: Tensor) -> None:
        self.assign_block(target, block, value) if block else self.assign(target, value)

    def put_array(self, target: Tensor, block: Block, array: Array, device: str, dtype: str) -> None:
        """As `put`, from the host, for a target on that device and of that type."""
        array = array.astype("float32" if dtype == "bfloat16" else dtype, copy=False)
        self.put(target, block, self.restored(array, device, dtype))

    def bucket(self, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, direct: bool) -> Bucket:
        """With `direct` its buffer is one of the framework's tensors, and otherwise a NumPy array."""
        return (DeviceBucket if direct else HostBucket)(self, shapes, dtype, device)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        """A complex tensor's real and imaginary parts, along a new last axis."""
        raise UnsupportedError("This backend cannot train complex weights.")

    def from_pairs(self, tensor: Tensor) -> Tensor:
        raise UnsupportedError("This backend cannot train complex weights.")

    def transpose(self, tensor: Tensor, axes: Axes) -> Tensor:
        return self.library.transpose(tensor, axes)

    def sqrt(self, tensor: Tensor) -> Tensor:
        return self.library.sqrt(tensor)

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        """The sum over at least one axis. The axes stay, with a length of one."""
        return self.library.sum(tensor, axes, keepdim=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        """As `sum`, for the largest element."""
        return self.library.amax(tensor, axes, True)

    def detach(self, tensor: Tensor) -> Tensor:
        """The tensor's value, cut off from autodiff."""
        return tensor.detach()

    def variable(self, tensor: Tensor, device: str) -> Tensor:
        """Storage for state, starting as a copy of `tensor`."""
        return self.copy(tensor)

    def new_weight(self, tensor: Tensor, device: str) -> Tensor:
        """Something that an optimizer can update, starting as a copy of `tensor`."""
        return self.variable(tensor, device)

    def widest_type(self, device: str) -> str:
        return "float64"

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        """The context for an engine's operations: no autodiff, no autocast, no floating-point warnings."""
        return contextlib.nullcontext()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` under the framework's compiler, if that pays. It takes and gives nests of tensors,
        whose structure and shapes are the same in every call.
        """
        return function

    def compile_for_any(self, function: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
        """As `compile`, for a function that reaches weights and state only through a list, its first argument.

        One compilation serves all lists with the same shapes and types. It assigns to them only if it `writes`.
        """
        return function

    @property
    def compiler(self) -> str:
        """The name of what `compile` uses, if anything."""
        return ""

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Run `action` if a scalar is true. It must work inside `compile`."""
        if condition:
            action()

    def packer(self, device: str) -> Packer | None:
        """None if the framework has no multi-tensor operations, or a compiler that makes them needless."""
        return None

    def bitwise(self, device: str) -> Bitwise | None:
        """None if the framework cannot work on bits there. bfloat16 state is then read and rounded on the host."""
        return None

    # Keeping ahead of a device

    # Whether the function from `read_later` waits only for its own scalar, and not for what was queued after it.
    reads_out_of_turn = False
    # Whether a step's passes are still running when their call returns, so that an update's checks can overlap them.
    passes_run_behind = False
    # The root of two scalars' summed squares, in one operation that does not overflow.
    hypot: Callable[[Tensor, Tensor], Tensor] | None = None

    def is_host(self, device: str) -> bool:
        return "cpu" in device.lower()

    def upload(self, array: Array, device: str) -> Tensor:
        """As `from_numpy`, without waiting for the work that the device has queued."""
        return self.from_numpy(array, device)

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        """A function that gives the value that a scalar has now. Only calling it waits."""
        held = self.snapshot(scalar)
        return functools.cache(functools.partial(self.item, held))

    def moved(self, scalar: Tensor, device: str) -> Tensor:
        """A scalar on another device."""
        return self.from_numpy(self.to_numpy(scalar), device)

    def after_queued_update(self, weights: Sequence[Tensor], norm: Tensor) -> None:
        """As `after_update`, for one that has changed nothing if `norm`, which must not be read, is not finite."""
        self.after_update(weights)

    # Sparse gradients

    def is_sparse(self, thing: object) -> bool:
        return self.has_sparse_gradients and self.owns(thing) and self.describe(thing).sparse

    def dense(self, tensor: Tensor) -> Tensor:
        """A sparse gradient's dense form."""
        raise UnsupportedError("This backend has no sparse gradients.")

    def rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows that a sparse gradient touches, and each one's summed values."""
        raise UnsupportedError("This backend has no sparse gradients.")

    def from_rows(self, parts: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> Tensor:
        """A sparse gradient that is the sum of some results of `rows`."""
        raise UnsupportedError("This backend has no sparse gradients.")

    def take_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return tensor[rows]

    def assign_rows(self, target: Tensor, rows: Tensor, values: Tensor) -> None:
        target[rows] = values

    # Built from the above

    def to_torch_layout(self, tensor: Tensor, layout: Layout) -> Tensor:
        if layout.axes != tuple(sorted(layout.axes)):
            tensor = self.transpose(tensor, layout.axes)
        return tensor if layout.transposed == layout.shape else self.library.reshape(tensor, layout.shape)

    def from_torch_layout(self, tensor: Tensor, layout: Layout) -> Tensor:
        if layout.transposed != layout.shape:
            tensor = self.library.reshape(tensor, layout.transposed)
        return tensor if layout.axes == tuple(sorted(layout.axes)) else self.transpose(tensor, inverse(layout.axes))

    def scalar(self, value: float, device: str) -> Tensor:
        return self.from_numpy(np.array(value, self.widest_type(device)), device)
