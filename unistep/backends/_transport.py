"""What a communicator needs of an engine such as MPI or torch.distributed."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

from unistep.backends._tensors import Array, Tensor

# A flat, contiguous, writable NumPy array that is not empty, or a flat tensor that the transport `takes`.
Buffer: TypeAlias = Any


class Transport(abc.ABC):
    """One group of processes. Every call blocks, and ranks are counted within the group.

    A method that is given a buffer may overwrite it and give it back, or give a new one of the same kind.
    """

    engine: str
    rank: int
    size: int
    local_rank: int = 0  # Among the job's processes on this machine.

    def takes(self, tensor: Tensor) -> bool:
        """Whether a framework's tensor can be a buffer as and where it is. Any other goes through the host."""
        return False

    def empty(self, length: int, dtype: str) -> Tensor:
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
    def split(self, groups: Sequence[Sequence[int]]) -> Transport:
        """This rank's group, in the order given. All ranks pass the same groups, which hold each rank once."""
