"""What a communicator needs of an engine such as MPI or torch.distributed."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep.backends._tensors import Array, Tensor

# A flat, contiguous, writable NumPy array that is not empty, or a flat tensor that the transport `takes`.
Buffer: TypeAlias = Any


DEFAULT_TIMEOUT = 1800.0
# A watchdog keeps the time on every engine alike, so an engine's own limit is set to this, which is longer.
NEVER = 2_000_000


class Board(abc.ABC):
    """Where each of a job's processes leaves a note as it ends. Another thread reads it while a call waits."""

    @abc.abstractmethod
    def post(self, note: str) -> None: ...

    @abc.abstractmethod
    def read(self, process: int) -> str | None:
        """That process's note, or None if it has left none. It does not wait."""


class Transport(abc.ABC):
    """One group of processes. Every call blocks, and ranks are counted within the group.

    A method that is given a buffer may overwrite it and give it back, or give a new one of the same kind.
    """

    engine: str
    rank: int
    size: int
    local_rank: int = 0  # Among the job's processes on this machine.
    name: str = ""  # The same on all of its ranks, and unlike that of any other group of theirs.
    members: Sequence[int] = (0,)  # Each rank's process, by its rank in the whole job.
    timeout: float = DEFAULT_TIMEOUT
    # How the others learn that a process has ended, if the engine does not tell them: by its note, which they see
    # in any call, or else by a last roll call, which they see in that group's calls.
    board: Board | None = None
    meets_at_exit = False

    def takes(self, tensor: Tensor) -> bool:
        """Whether a framework's tensor can be a buffer as and where it is. Any other goes through the host."""
        return False

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        """A tensor to receive into, for one that another rank's transport `takes`."""
        raise NotImplementedError

    @abc.abstractmethod
    def sum(self, buffer: Buffer) -> Buffer:
        """The sum, with the same bits on every rank. An array is float32, float64 or int64."""

    @abc.abstractmethod
    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        """The root's buffer. An array is uint8, here and below."""

    @abc.abstractmethod
    def gather(self, array: Array) -> Array:
        """Every rank's array, as rows. All have one length."""

    @abc.abstractmethod
    def send(self, buffer: Buffer, rank: int) -> None:
        """It may wait until the other rank receives. Messages between two ranks keep their order."""

    @abc.abstractmethod
    def receive(self, buffer: Buffer, rank: int) -> Buffer: ...

    @abc.abstractmethod
    def split(self, groups: Sequence[Sequence[int]]) -> Transport | None:
        """This rank's group, in the order given, or None if it is alone in it.

        All ranks pass the same groups, which hold each rank once.
        """

    def leave(self, failed: bool) -> None:
        """Called as the interpreter exits."""
        return

    def abort(self) -> None:
        """End the other processes too, if the engine can. Called from another thread, while a call waits."""
        return


class NamedGroup(Transport):
    """For engines in which some processes can form a group by agreeing on a name, without the others."""

    def __init__(self, name: str, members: Sequence[int], process: int) -> None:
        self.name, self.members, self.rank, self.size = name, members, members.index(process), len(members)
        self._splits = 0
        self._pairs: dict[int, Transport] = {}

    @abc.abstractmethod
    def subgroup(self, name: str, members: Sequence[int]) -> Transport: ...

    def split(self, groups: Sequence[Sequence[int]]) -> Transport | None:
        self._splits += 1
        own = next(group for group in groups if self.rank in group)
        members = [self.members[rank] for rank in own]
        return self.subgroup(f"{self.name}/{self._splits}.{own[0]}", members) if own[1:] else None

    # Where an engine cannot send, a message is a broadcast within a group of two.

    def send(self, buffer: Buffer, rank: int) -> None:
        self._pair(rank).broadcast(buffer, int(self.rank > rank))

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        return self._pair(rank).broadcast(buffer, int(rank > self.rank))

    def _pair(self, rank: int) -> Transport:
        if rank not in self._pairs:
            low, high = sorted((rank, self.rank))
            self._pairs[rank] = self.subgroup(f"{self.name}/{low}+{high}", [self.members[low], self.members[high]])
        return self._pairs[rank]


def key_of(name: str) -> int:
    """A name as a 32-bit integer, far above those that frameworks count up for their own groups, with room above."""
    return 2**30 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest(), "little") % 2**29


def padded(array: Array, length: int) -> Array:
    """A copy with zeros after it, for engines that move words and not bytes."""
    result = np.zeros(length, array.dtype)
    result[: len(array)] = array
    return result
