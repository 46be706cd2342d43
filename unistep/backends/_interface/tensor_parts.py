"""The optional parts of `Tensors`, one small interface for each concern. Only built-in backends implement them.

| Interface | Reached as | For |
|---|---|---|
| `Validators` | `tensors.validators` | Checking that a cached plan still fits its tensors |
| `SparseGradients` | `tensors.sparse` | Sparse gradients, and updates of some rows |
| `TensorSharding` | `tensors.sharding` | Tensors that lie on several processes or devices |
| `KernelSupport`, `Accelerator` | `tensors.kernels` | The threads and GPUs on which generated kernels run |
| `UpdateCompiler` | `tensors.compiler` | Running the ops engine under the framework's compiler |
| `MultiTensorOps`, `Segments` | `tensors.multi_tensor(device)` | Updating many small tensors as one |
| `Bitwise` | `tensors.bitwise(device)` | Stochastic rounding in the ops engine |
"""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unistep._llvm.thread_pool import default_thread_count
from unistep._llvm.validator import NativeValidator
from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.transport import Processes
from unistep.backends._interface.tensor_info import Array, Block, Tensor, TensorInfo

_Item = TypeVar("_Item")
# Tells whether a list of objects, of any type, are tensors like those that it was made from.
Validator: TypeAlias = Callable[[Sequence[Tensor]], bool]
# Reads some property of a tensor.
Trait: TypeAlias = Callable[[Tensor], object]


def same_traits(tensors: Sequence[Tensor], traits: Sequence[Trait]) -> Validator:
    """A validator that compares traits. It reads each trait only if those before it agree."""
    columns, count = [(trait, list(map(trait, tensors))) for trait in traits], len(tensors)

    def validate(others: Sequence[Tensor]) -> bool:
        # This runs on every update. It builds no lists, which would trigger the garbage collector.
        return len(others) == count and all(all(map(operator.eq, map(t, others), seen)) for t, seen in columns)

    return validate


class Validators:
    """Makes the checks that run on every update. By default they describe each tensor again, which is slow."""

    # Cheap properties that, together with `for_storage`, change whenever a dense tensor's description does.
    traits: tuple[Trait, ...] = ()

    def __init__(self, describe: Callable[[Tensor], TensorInfo]) -> None:
        self._describe = describe

    def for_gradients(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        """Checks that other tensors have the descriptions `infos`, as these have."""
        if not self.traits or any(info.sparse or info.defect for info in infos):
            return same_traits(tensors, (type, self._describe))
        same, in_bounds = same_traits(tensors, (type, *self.traits)), self.for_storage(tensors, infos)
        return same if in_bounds is None else lambda others: same(others) and in_bounds(others)

    def for_weights(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Callable[[], bool]:
        """Checks that these same tensors still have the descriptions `infos`."""
        return functools.partial(self.for_gradients(tensors, infos), list(tensors))

    def for_storage(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator | None:
        """Checks that tensors with the same `traits` lie within their storage. None if that cannot fail."""
        return None

    def native(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> NativeValidator | None:
        """`for_gradients` and `Tensors.addresses` in one compiled loop. None if these tensors do not allow it."""
        return None


class SparseGradients:
    """Sparse gradients, as of an embedding. This default is for a framework that has none."""

    is_supported = False

    def is_sparse(self, thing: object) -> bool:
        return False

    def to_dense(self, tensor: Tensor) -> Tensor:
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


class Shard(NamedTuple):
    """This rank's part of a tensor that is sharded over several."""

    local: Tensor
    block: Block  # Its place in the whole tensor. It can be empty.
    owners: dict[int, Block]  # For each block that has elements, the first rank that has it.
    processes: Processes
    like: Callable[[Tensor], Tensor]  # Makes a tensor that is sharded in the same way, from a local part.


class TensorSharding:
    """Tensors that are *sharded* across processes, as by FSDP2, or *spread* over one process's devices, as in JAX.

    This default is for a framework that has neither.
    """

    def shard(self, tensor: Tensor) -> Shard | None:
        """None unless the tensor is sharded. If it is, `Tensors.to_numpy` is a collective call."""
        return None

    def local(self, tensor: Tensor) -> Tensor:
        """A cheaper way to `shard(tensor).local`. A tensor that is not sharded is returned as it is."""
        return tensor

    def is_spread(self, weight: Tensor) -> bool:
        return False

    def spread_like(self, weight: Tensor, value: Tensor | Array) -> Tensor:
        """Puts `value` on a spread weight's devices, partitioned like the weight if it has the weight's shape.

        The result may share memory with `value`.
        """
        raise NotImplementedError

    def lies_like(self, weight: Tensor, tensor: Tensor) -> bool:
        """Whether `spread_like` would leave the tensor where it is."""
        raise NotImplementedError


class Accelerator(abc.ABC):
    """One CUDA device's memory and streams. There is one object for each device, and no method synchronizes."""

    capability: int  # The compute capability, such as 90.

    @abc.abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """A context in which this is the thread's current device."""

    @abc.abstractmethod
    def stream(self) -> int:
        """The handle of the framework's current stream on this device."""

    @abc.abstractmethod
    def buffer(self, size: int) -> Tensor:
        """Allocates uninitialised bytes."""

    @abc.abstractmethod
    def scalar(self) -> Tensor:
        """Allocates an uninitialised float64."""

    @abc.abstractmethod
    def send(self, data: bytes, buffer: Tensor) -> None:
        """Queues a copy from the host that fills a buffer."""

    @abc.abstractmethod
    def record_stream(self, tensors: Sequence[Tensor]) -> None:
        """Marks tensors as used by the current stream, so that their memory is not reused before its work is done."""


class KernelSupport:
    """What generated kernels need of a framework, beyond `Tensors.addresses`."""

    def thread_count(self) -> int:
        """How many threads the framework's settings allow one operation."""
        return default_thread_count()

    def thread_launcher(self) -> int:
        """The address of a C function that runs work on the framework's own threads, or 0 to use unistep's pool.

        Its signature is that of OpenMP's `GOMP_parallel(function, argument, threads, flags)`: it calls
        `function(argument)` on the caller's thread and on up to `threads - 1` others, and returns when all are done.
        """
        return 0

    def accelerator(self, device: str) -> Accelerator | None:
        """None unless generated GPU kernels can run on the device."""
        return None

    def prepare_addresses(self, tensors: Sequence[Tensor]) -> object:
        """A hint that, while the result lives, `Tensors.addresses` will often be called with these tensors."""
        return None


class UpdateCompiler(abc.ABC):
    """A framework's compiler, for functions that take and return nests of tensors with fixed shapes."""

    name: str

    @abc.abstractmethod
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles a function that reads and assigns the weights and state that it closes over."""

    @abc.abstractmethod
    def compile_for_any(self, function: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
        """Compiles a function that gets its weights and state as a list, in its first argument.

        One compilation serves all lists with the same shapes and types. `writes` says whether it assigns to them.
        """

    @abc.abstractmethod
    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Inside a compiled function, makes the assignments of `action` only if a scalar is true."""


class Segments(NamedTuple):
    """The consecutive ranges of a flat tensor that came from each of several tensors. None is empty."""

    reduce: Callable[[str, Tensor], Tensor]  # The "sum" or "max" of each segment, as a vector. NaNs propagate.
    expand: Callable[[Tensor], Tensor]  # A flat tensor in which each segment repeats its element of a vector.


class MultiTensorOps(abc.ABC):
    """Flattens tensors on one device into a bucket, so that an operation on all is one launch. Nothing synchronizes."""

    bucket_size: int  # In elements. An update's temporaries are this large.
    has_segments: bool

    @abc.abstractmethod
    def accepts(self, tensor: Tensor) -> bool:
        """Whether `unflatten_into` can write to it."""

    @abc.abstractmethod
    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """Concatenates the elements of two or more tensors, in new memory."""

    @abc.abstractmethod
    def unflatten_into(self, flat: Tensor, targets: Sequence[Tensor]) -> None:
        """Overwrites tensors from a flat one of the same type."""

    @abc.abstractmethod
    def segments(self, sizes: Sequence[int]) -> Segments:
        """The segments of a bucket of tensors with these sizes, if `has_segments`."""

    def buckets(self, sized: Iterable[tuple[_Item, int]]) -> list[list[_Item]]:
        """Groups `(item, size)` pairs into buckets. An empty item, or one too large to be worth copying, is alone."""
        buckets: list[list[_Item]] = []
        filling: list[_Item] = []
        room = 0
        for item, size in sized:
            if not 0 < size <= self.bucket_size // 2:
                buckets.append([item])
                continue
            if size > room:
                filling, room = [], self.bucket_size
                buckets.append(filling)
            filling.append(item)
            room -= size
        return buckets


class Bitwise(NamedTuple):
    """What stochastic rounding needs on one device, beyond `+ * & ^ <` and `where` on int32. Nothing synchronizes."""

    view: Callable[[Tensor, str], Tensor]  # Reinterprets the bits as "int32" or as "float32".
    arange: Callable[[int], Tensor]  # In int32.
    constant: Callable[[int], Tensor] = int  # Makes an operand that does not promote an int32 tensor's type.
    shift: Callable[[Tensor, Tensor], Tensor] = operator.rshift  # An arithmetic right shift by a constant.
