"""`Communicator`, the public face of a process group, and its `sum` over a tree of values."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from unistep._distributed.process_group import ProcessGroup, Traffic, digest
from unistep._distributed.serialization import backend_of, require_unsharded
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._interface.tensors import Array

_SUM = "comm.sum()"
_SAFE_INTEGER = 2.0**62  # A sum whose terms' magnitudes add up to less cannot overflow int64.
# Libraries differ in the narrow types that they add, and in how they round or overflow in them.
_SUMMED_AS = {
    **{dtype: dtype for dtype in ("float32", "float64", "complex64", "complex128")},
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **{f"{kind}{bits}": "int64" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_Value = TypeVar("_Value")


class Communicator:
    """The processes of a job, or some of them. Get one from `connect()` or `split()`.

    Every rank must call `sum`, `broadcast`, `gather`, `barrier` and `split` in the same order, from one thread.
    Ranks that make different calls get a `CommunicationError`. Results are new objects: no argument is written to.
    """

    def __init__(self, group: ProcessGroup) -> None:
        if not isinstance(group, ProcessGroup):
            raise InvalidTypeError("Get a Communicator from unistep.parallel.connect().")
        self._group = group

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of processes: the world size, for the communicator that `connect()` returns."""
        return self._group.size

    @property
    def local_rank(self) -> int:
        """This process's number among the job's processes on its machine. Use it to choose a GPU."""
        return self._group.transport.local_rank

    @property
    def engine(self) -> str:
        """The communication library: "mpi", the name of a framework, or "single" for one process."""
        return self._group.transport.engine

    @property
    def traffic(self) -> Traffic:
        """The calls and bytes that this rank has handed to the engine so far."""
        return self._group.traffic

    def sum(self, value: _Value) -> _Value:
        """All-reduce a number, an array, a tensor, or tuples, lists and dicts of them.

        The sum has the same bits on every rank, and keeps its type. Half precision is added in float32 and integers in
        int64. A total that does not fit its integer type raises.
        """
        result: _Value = _sum_tree(self._group, value)
        return result

    def broadcast(self, value: Any, root: int = 0) -> Any:
        """The value of rank `root`: tensors, or anything that can be pickled. The other ranks may pass None."""
        return self._group.broadcast_object("comm.broadcast()", value, self._checked_rank("root", root), copy=True)

    def gather(self, value: _Value) -> list[_Value]:
        """All-gather: every rank's value, in rank order, on every rank. Shapes may differ."""
        return self._group.all_gather_object("comm.gather()", value, copy=True)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._group.barrier("comm.barrier()")

    def send(self, value: object, to: int) -> None:
        """Send a value to rank `to`. It may block until that rank calls `receive`."""
        self._group.send(value, self._checked_peer("to", to))

    def receive(self, source: int) -> Any:
        """The next value that rank `source` sends to this rank."""
        return self._group.receive(self._checked_peer("source", source))

    def split(self, group: Hashable, key: int | None = None) -> Communicator:
        """A communicator of the ranks that pass the same `group`, ordered by `key` and then by rank."""
        if not _equals_its_copies(group):
            raise InvalidTypeError(f"group must be a number, a string or a tuple of them, not {type_name(group)}.")
        order = self.rank if key is None else checks.integer("key", key, at_least=-(2**63))
        return Communicator(self._group.split("comm.split()", group, order))

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}, over {self.engine}>"

    def __deepcopy__(self, memo: object) -> Communicator:
        return self

    def __copy__(self) -> Communicator:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A communicator belongs to its process, and cannot be pickled. Call connect() there.")

    def _checked_rank(self, name: str, value: object) -> int:
        if (rank := checks.integer(name, value)) >= self.size:
            raise InvalidValueError(f"{name} is {rank}, but the ranks are 0 to {self.size - 1}.")
        return rank

    def _checked_peer(self, name: str, value: object) -> int:
        if (rank := self._checked_rank(name, value)) == self.rank:
            raise InvalidValueError(f"{name} is {rank}, this rank itself, which would wait for ever.")
        return rank


def group_of(comm: Communicator) -> ProcessGroup:
    """The process group behind a communicator."""
    return comm._group  # noqa: SLF001


def single_process() -> Communicator:
    """A communicator of this process alone."""
    return Communicator(ProcessGroup())


def check_communicator(name: str, value: object) -> Communicator:
    if not isinstance(value, Communicator):
        raise InvalidTypeError(f"{name} must come from unistep.parallel.connect(), not be a {type_name(value)}.")
    return value


def _equals_its_copies(group: object) -> bool:
    """A tensor can be hashed too, but by identity, so each rank would form a group of its own."""
    if isinstance(group, tuple):
        return all(map(_equals_its_copies, group))
    return group is None or (isinstance(group, numbers.Number | str | bytes | np.bool_ | enum.Enum) and group == group)


class _LeafSpec(NamedTuple):
    """What must be equal on all ranks for a leaf to be summed."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: str
    on_device: bool  # Whether it is summed where it is. The leaves on the host share one all-reduce for each type.

    def __str__(self) -> str:
        where = f" at {list(self.path)}" if self.path else ""
        return f"{self.dtype} of shape {self.shape}{' on a device' * self.on_device}{where}"


def _sum_tree(group: ProcessGroup, value: Any) -> Any:
    leaves, structure = trees.flatten(value)
    paths = list(trees.paths(structure))
    order = sorted(range(len(leaves)), key=lambda index: repr(paths[index]))  # Dicts may differ in their keys' order.
    with group.sharing_errors(_SUM):
        specs = {index: _leaf_spec(group, paths[index], leaves[index]) for index in order}
        wide = (leaves[index] for index, spec in specs.items() if spec.dtype in ("int64", "uint64"))
        largest = max((np.abs(_to_numpy(leaf).astype(float)).max(initial=0) for leaf in wide), default=0)
    digests, magnitudes = group.all_gather_numbers(_SUM, digest(list(specs.values())), largest).T
    if (digests != digests[0]).any():
        raise group.out_of_sync(_difference(group.all_gather_object(_SUM, list(specs.values()))))
    sums: dict[int, Any] = {}
    on_host: dict[str, list[int]] = {}
    for index, spec in specs.items():
        if spec.on_device and (backend := backend_of(leaves[index])):
            reshape = backend.tensors.library.reshape
            flat = reshape(backend.tensors.snapshot(leaves[index]), (-1,))
            sums[index] = reshape(group.all_reduce_buffer(flat), spec.shape)
        else:
            on_host.setdefault(_SUMMED_AS[spec.dtype], []).append(index)
    for dtype, indices in on_host.items():
        arrays = [_to_numpy(leaves[index]) for index in indices]
        totals = _sum_arrays(group, arrays, dtype, may_overflow=dtype == "int64" and magnitudes.sum() >= _SAFE_INTEGER)
        sums.update((index, _like(leaves[index], total)) for index, total in zip(indices, totals, strict=True))
    return trees.unflatten(structure, (sums[index] for index in range(len(leaves))))


def _sum_arrays(group: ProcessGroup, arrays: list[Array], dtype: str, *, may_overflow: bool) -> list[Array]:
    """Sum the arrays as one buffer of `dtype`, and return each sum in its array's own type."""
    flat = group.all_reduce_buffer(np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe"))
    # No integer type is wider than int64, so an approximate sum in floats shows whether it has wrapped around.
    approximate = group.all_reduce_buffer(np.concatenate(arrays, axis=None, dtype=float)) if may_overflow else flat
    cuts = np.cumsum([array.size for array in arrays])[:-1]
    totals = []
    for array, exact, near in zip(arrays, np.split(flat, cuts), np.split(approximate, cuts), strict=True):
        total = exact.astype(array.dtype)
        if array.dtype.kind in "iu":
            is_wrong = total != exact if array.itemsize < 8 else abs(total.astype(float) - near) > _SAFE_INTEGER
            if is_wrong.any():
                raise InvalidValueError(
                    f"The sum does not fit in {array.dtype}. Cast the values to a wider type, or to floats."
                )
        totals.append(total.reshape(array.shape))
    return totals


def _leaf_spec(group: ProcessGroup, path: tuple[Any, ...], leaf: Any) -> _LeafSpec:
    on_device = False
    if backend := backend_of(leaf):
        require_unsharded(backend, leaf)
        info = backend.tensors.describe(leaf).require_readable("A tensor to sum")
        shape, dtype = info.shape, info.dtype
        if info.device != "cpu" and dtype in ("float32", "float64") and not info.sparse:
            on_device = group.transport.accepts(leaf, info)
    elif isinstance(leaf, int | float | complex | np.ndarray | np.generic):
        shape, dtype = np.shape(leaf), np.asarray(leaf).dtype.name
    else:
        shape, dtype = (), type_name(leaf)
    if dtype not in _SUMMED_AS:
        raise InvalidTypeError(
            f"sum() adds numbers, arrays and tensors, and tuples, lists and dicts of them, not {dtype}."
        )
    return _LeafSpec(path, shape, dtype, on_device)


def _to_numpy(leaf: Any) -> Array:
    backend = backend_of(leaf)
    return backend.tensors.to_numpy(leaf) if backend else np.asarray(leaf)


def _like(leaf: Any, array: Array) -> Any:
    """An array as the same kind of object as `leaf`."""
    if backend := backend_of(leaf):
        info = backend.tensors.describe(leaf)
        return backend.tensors.restored(array, info.device, info.dtype)
    return array if isinstance(leaf, np.ndarray) else array[()] if isinstance(leaf, np.generic) else array.item()


def _difference(by_rank: list[list[_LeafSpec]]) -> str:
    first = by_rank[0]
    rank, other = next((rank, specs) for rank, specs in enumerate(by_rank) if specs != first)

    def shown(specs: list[_LeafSpec]) -> str:
        unmatched = [spec for spec in specs if spec not in first or spec not in other] or specs
        return ", ".join(map(str, unmatched[:3])) or "nothing"

    return f"sum() needs like values on every rank, but rank 0 has {shown(first)} and rank {rank} has {shown(other)}."
