"""What a process group needs of a communication library, such as MPI or torch.distributed.

The manual calls such a library an *engine*. Unlike the other capabilities, it is not reached through a `Backend`:
making one runs operations, which some frameworks forbid until their engine has started. `_launchers.load` finds it.
"""

from __future__ import annotations

import abc
import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensor_info import Array, Tensor, TensorInfo

# A flat, contiguous, writable NumPy array that is not empty, or a flat tensor that the transport `accepts`.
Buffer: TypeAlias = Any

DEFAULT_TIMEOUT = 1800.0
# Seconds. The watchdog applies the timeout for every library, so a library's own timeout is set to this.
NO_TIMEOUT = 2_000_000


class Launch(NamedTuple):
    """What a launcher's environment variables say about this process."""

    engine: str
    evidence: str  # The variables, as an error message shows them.
    rank: int | None = None  # None if only the engine can tell.
    size: int | None = None
    local_rank: int | None = None
    # Whether a framework's launcher is this process's parent. That launcher may itself run under srun or in a pod,
    # whose variables it then passes on.
    is_direct: bool = False
    fault: str = ""  # What is wrong with the variables. That matters only if nothing else says which job to join.

    def is_copy_of(self, outer: Launch) -> bool:
        """Whether a job script has copied its numbers from those of mpiexec or srun."""
        return outer.engine == "mpi" and outer.rank == self.rank and outer.size in (None, self.size)

    def require(self, *variables: str) -> None:
        """Raise unless these environment variables are set too."""
        if missing := [name for name in variables if not os.environ.get(name, "").strip()]:
            raise InvalidValueError(
                f"The environment has {self.evidence}, but the {self.engine} engine also needs {' and '.join(missing)}."
            )


class ExitStore(abc.ABC):
    """Where each process of a job posts a record as it exits. The watchdog reads it from another thread."""

    @abc.abstractmethod
    def post(self, process: int, record: str) -> None:
        """`process` is the caller's global rank."""

    @abc.abstractmethod
    def read(self, process: int) -> str | None:
        """The record of the process with this global rank, or None if it has posted none. It does not block."""


class Transport(abc.ABC):
    """The collectives of one group of processes. Every call blocks, and ranks are counted within the group.

    A method that is given a buffer may overwrite and return it, or return a new one of the same kind.
    By default `split` is built on `subgroup`, and a send is a broadcast within a subgroup of two.
    """

    engine: str
    local_rank: int = 0  # Among the job's processes on this machine.
    timeout: float = DEFAULT_TIMEOUT
    # If the library does not report that a process has exited, the others learn it in one of two ways: from the
    # store, during any call; or from a barrier at exit, during this group's collectives.
    store: ExitStore | None = None
    needs_exit_barrier = False

    def __init__(self, name: str, members: Sequence[int], process: int) -> None:
        """`name` is the same on all ranks, and unique among their groups. The others are global ranks."""
        self.name, self.members, self.process = name, members, process
        self.rank, self.size = members.index(process), len(members)
        self._splits = 0
        self._pairs: dict[int, Transport] = {}

    def accepts(self, tensor: Tensor, info: TensorInfo) -> bool:
        """Whether a framework's tensor can be a buffer on its own device. Any other is copied through the host."""
        return False

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        """A tensor to receive into, for one that the sender's transport `accepts`."""
        raise NotImplementedError

    @abc.abstractmethod
    def all_reduce(self, buffer: Buffer) -> Buffer:
        """The sum, with the same bits on every rank. An array is float32, float64 or int64."""

    @abc.abstractmethod
    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        """The root's buffer. An array is uint8, here and below."""

    @abc.abstractmethod
    def all_gather(self, array: Array) -> Array:
        """Every rank's array, as rows. All have one length."""

    def send(self, buffer: Buffer, rank: int) -> None:
        """It may block until the other rank receives. Messages between two ranks keep their order."""
        self._pair(rank).broadcast(buffer, int(self.rank > rank))

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        return self._pair(rank).broadcast(buffer, int(rank > self.rank))

    def split(self, groups: Sequence[Sequence[int]]) -> Transport | None:
        """This rank's subgroup, in the order given, or None if it is alone in it. All ranks pass the same groups."""
        self._splits += 1
        own = next(group for group in groups if self.rank in group)
        members = [self.members[rank] for rank in own]
        return self.subgroup(f"{self.name}/{self._splits}.{own[0]}", members) if own[1:] else None

    def subgroup(self, name: str, members: Sequence[int]) -> Transport:
        """Form a group of these global ranks. Only they call this."""
        raise NotImplementedError

    def shutdown(self, failed: bool) -> None:
        """Called on the world group as the interpreter exits."""
        return

    def abort(self) -> None:
        """End the other processes too, if the library can. Called from another thread, while a call waits."""
        return

    def _pair(self, rank: int) -> Transport:
        if rank not in self._pairs:
            low, high = sorted((rank, self.rank))
            self._pairs[rank] = self.subgroup(f"{self.name}/{low}+{high}", [self.members[low], self.members[high]])
        return self._pairs[rank]


class Connector(Protocol):
    """A framework's `transport` module."""

    def is_started(self) -> bool:
        """Whether the program has initialized the framework's distributed runtime itself."""

    def connect(self, launch: Launch, timeout: float) -> Transport | None:
        """Start the runtime if need be, and return the world group. None if the job has one process."""


class Processes(NamedTuple):
    """A process group that the framework has made, such as that of a DDP wrapper."""

    key: Hashable  # Equal for one group.
    size: int
    connect: Callable[[], Transport | None]  # Makes a transport over the same ranks, all of which must call it.
    # This process's rank in the group, and the members' global ranks. None if the group is always the whole job.
    place: Callable[[], tuple[int, Sequence[int]]] | None = None


ALONE = Processes(None, 1, lambda: None)


def group_key(name: str) -> int:
    """A group's name as a 32-bit integer in [2**30, 2**30 + 2**29), far above the ids that frameworks count up."""
    return 2**30 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest(), "little") % 2**29


def padded(array: Array, length: int) -> Array:
    """A copy of a flat array, extended with zeros to `length`."""
    result = np.zeros(length, array.dtype)
    result[: len(array)] = array
    return result
