"""MPI, through mpi4py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from unistep.backends._tensors import Array
from unistep.backends._transport import Buffer, Transport


class Mpi(Transport):
    engine = "mpi"

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.Get_rank(), group.Get_size()

    def sum(self, buffer: Buffer) -> Buffer:
        self._group.Allreduce(MPI.IN_PLACE, buffer)
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        self._group.Bcast(buffer, root)
        return buffer

    def gather(self, array: Array) -> Array:
        rows = np.empty((self.size, len(array)), array.dtype)
        self._group.Allgather(array, rows)
        return rows

    def send(self, buffer: Buffer, rank: int) -> None:
        self._group.Send(buffer, rank)

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        self._group.Recv(buffer, rank)
        return buffer

    def split(self, groups: Sequence[Sequence[int]]) -> Transport:
        colour = next(index for index, group in enumerate(groups) if self.rank in group)
        return Mpi(self._group.Split(colour, groups[colour].index(self.rank)))
