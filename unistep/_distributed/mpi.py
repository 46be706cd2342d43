"""The MPI transport, through mpi4py. Importing this module initializes MPI."""

from __future__ import annotations

import contextlib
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

from unistep._distributed.process_group import digest
from unistep.backends._capabilities.transport import Buffer, ExitStore, Transport
from unistep.backends._interface.tensors import Array

PIECE_BYTES = 2**30  # Before MPI 4, a count is a 32-bit integer.
_POLL_SECONDS = 0.2


def connect() -> Transport | None:
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.Get_size() == 1:
        return None
    # Messages in a duplicate communicator cannot be confused with the program's own.
    store = MpiStore(MPI.COMM_WORLD.Dup()) if _allows_threads() else None
    world = MpiTransport(MPI.COMM_WORLD.Dup(), "mpi", range(MPI.COMM_WORLD.Get_size()), store)
    world.needs_exit_barrier = store is None
    if "PMI_DEBUG" in os.environ:  # gforker sets it, and Hydra does not.
        _watch_neighbour(world)
    return world


def _watch_neighbour(world: MpiTransport) -> None:
    """End this process with status 1 if the next rank's disappears.

    mpiexec.gforker counts a rank that a signal has killed as a success, and kills the others a second later. So its
    status shows the loss only if one of them exits first. No rank ends in good order before all have finalised MPI.
    """
    neighbour = (world.rank + 1) % world.size
    own = np.array([digest(socket.gethostname()), os.getpid()])
    host, pid = world.all_gather(own)[neighbour]

    def is_running() -> bool:
        try:
            os.kill(int(pid), 0)
        except OSError:
            return False
        return True

    def watch() -> None:
        while is_running():
            time.sleep(_POLL_SECONDS)
        if not MPI.Is_finalized():
            with contextlib.suppress(OSError):
                os.write(2, f"unistep.CommunicationError: Rank {neighbour} has gone. Ending the job.\n".encode())
            os._exit(1)

    if os.name == "posix" and host == own[0] and is_running():
        threading.Thread(target=watch, name="unistep", daemon=True).start()


class MpiStore(ExitStore):
    """MPI has no key-value store, so a process sends its record to every rank."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._records: dict[int, str] = {}
        self._sends: list[Any] = []

    def post(self, process: int, record: str) -> None:
        _require_running()
        self._sends += [self._group.isend(record, rank) for rank in range(self._group.Get_size())]

    def read(self, process: int) -> str | None:
        _require_running()
        self._sends = [send for send in self._sends if not send.Test()]
        if process not in self._records and (message := self._group.improbe(process)):
            self._records[process] = message.recv()
        return self._records.get(process)


class MpiTransport(Transport):
    engine = "mpi"

    def __init__(self, group: Any, name: str, members: Sequence[int], store: ExitStore | None) -> None:
        super().__init__(name, members, members[group.Get_rank()])
        self._group, self.store = group, store
        group.Set_errhandler(MPI.ERRORS_RETURN)
        if _allows_threads():  # Any thread may drop it. MPICH has room for only 2,048 groups.
            weakref.finalize(self, group.free).atexit = False

    def all_reduce(self, buffer: Buffer) -> Buffer:
        for piece in _pieces(buffer):
            self._group.Allreduce(MPI.IN_PLACE, buffer[piece])
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        for piece in _pieces(buffer):
            self._group.Bcast(buffer[piece], root)
        return buffer

    def all_gather(self, array: Array) -> Array:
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
        self._splits += 1
        own = next(group for group in groups if self.rank in group)
        group = self._group.Split(own[0] if own[1:] else MPI.UNDEFINED, own.index(self.rank))
        name, members = f"{self.name}/{self._splits}.{own[0]}", [self.members[rank] for rank in own]
        return MpiTransport(group, name, members, self.store) if own[1:] else None

    def shutdown(self, failed: bool) -> None:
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
