"""MPI, through mpi4py."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from unistep._communication.wire import digest
from unistep.backends._tensors import Array
from unistep.backends._transport import Board, Buffer, Transport

PIECE_BYTES = 2**30  # Before MPI 4, a count is a 32-bit integer.
_POLL = 0.2  # Seconds.


def connect() -> Transport | None:
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.Get_size() == 1:
        return None
    # A duplicate has messages of its own, which the program's cannot be mistaken for.
    board = Notes(MPI.COMM_WORLD.Dup()) if _allows_threads() else None
    world = Mpi(MPI.COMM_WORLD.Dup(), "mpi", range(MPI.COMM_WORLD.Get_size()), board)
    world.meets_at_exit = board is None
    if "PMI_DEBUG" in os.environ:  # gforker sets it, and Hydra does not.
        _watch_neighbour(world)
    return world


def _watch_neighbour(world: Mpi) -> None:
    """End this process with status 1 if the next rank's disappears.

    mpiexec.gforker counts a rank that a signal has killed as a success, and kills the others a second later. So its
    status shows the loss only if one of them exits first. No rank ends in good order before all have finalised MPI.
    """
    neighbour = (world.rank + 1) % world.size
    own = np.array([digest(socket.gethostname()), os.getpid()])
    host, pid = world.gather(own)[neighbour]

    def is_running() -> bool:
        try:
            os.kill(int(pid), 0)
        except OSError:
            return False
        return True

    def watch() -> None:
        while is_running():
            time.sleep(_POLL)
        if not MPI.Is_finalized():
            with contextlib.suppress(OSError):
                os.write(2, f"unistep.CommunicationError: Rank {neighbour} has gone. Ending the job.\n".encode())
            os._exit(1)

    if os.name == "posix" and host == own[0] and is_running():
        threading.Thread(target=watch, name="unistep", daemon=True).start()


class Notes(Board):
    def __init__(self, group: Any) -> None:
        self._group = group
        self._notes: dict[int, str] = {}
        self._sends: list[Any] = []

    def post(self, note: str) -> None:
        _require_running()
        self._sends += [self._group.isend(note, rank) for rank in range(self._group.Get_size())]

    def read(self, process: int) -> str | None:
        _require_running()
        self._sends = [send for send in self._sends if not send.Test()]
        if process not in self._notes and (message := self._group.improbe(process)):
            self._notes[process] = message.recv()
        return self._notes.get(process)


class Mpi(Transport):
    engine = "mpi"

    def __init__(self, group: Any, name: str, members: Sequence[int], board: Board | None) -> None:
        self._group, self.rank, self.size = group, group.Get_rank(), group.Get_size()
        self.name, self.members, self.board, self._splits = name, members, board, itertools.count()
        group.Set_errhandler(MPI.ERRORS_RETURN)
        if _allows_threads():  # Any thread may drop it. MPICH has room for only 2,048 groups.
            weakref.finalize(self, group.free).atexit = False

    def sum(self, buffer: Buffer) -> Buffer:
        for piece in _pieces(buffer):
            self._group.Allreduce(MPI.IN_PLACE, buffer[piece])
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        for piece in _pieces(buffer):
            self._group.Bcast(buffer[piece], root)
        return buffer

    def gather(self, array: Array) -> Array:
        parts = []
        for piece in _pieces(array, self.size):
            parts.append(np.empty((self.size, len(array[piece])), array.dtype))
            self._group.Allgather(array[piece], parts[-1])
        return np.hstack(parts) if parts[1:] else parts[0]

    def send(self, buffer: Buffer, rank: int) -> None:
        for piece in _pieces(buffer):
            self._group.Send(buffer[piece], rank)

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        for piece in _pieces(buffer):
            self._group.Recv(buffer[piece], rank)
        return buffer

    def split(self, groups: Sequence[Sequence[int]]) -> Transport | None:
        own, name = next(group for group in groups if self.rank in group), f"{self.name}/{next(self._splits)}"
        group = self._group.Split(own[0] if own[1:] else MPI.UNDEFINED, own.index(self.rank))
        return Mpi(group, f"{name}.{own[0]}", [self.members[rank] for rank in own], self.board) if own[1:] else None

    def leave(self, failed: bool) -> None:
        if failed:
            set_abort_status(1)  # Otherwise mpi4py finalises MPI, which waits for all the other ranks.

    def abort(self) -> None:
        if _allows_threads():
            MPI.COMM_WORLD.Abort(1)


def _pieces(array: Array, copies: int = 1) -> Iterator[slice]:
    _require_running()
    length = max(PIECE_BYTES // (array.itemsize * copies), 1)
    return (slice(start, start + length) for start in range(0, len(array), length))


def _allows_threads() -> bool:
    return bool(MPI.Query_thread() == MPI.THREAD_MULTIPLE)


def _require_running() -> None:
    if MPI.Is_finalized():  # MPI would abort the process.
        raise RuntimeError("The program has finalised MPI.")
