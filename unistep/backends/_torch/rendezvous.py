"""How the ranks of a new group find each other through one of torch's key-value stores."""

from __future__ import annotations

import datetime
import socket
import time
import uuid
from typing import Any

from torch import distributed

from unistep.backends._torch import internals

_LATEST = "unistep/latest"
_ROUNDS = 2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25  # Seconds.


def store_of(group: Any) -> Any:
    """A store that the ranks of a ProcessGroup share. All of them must call this."""
    if distributed.get_backend(group) != "mpi":
        return internals.group_store(group)
    # Such a group's store is a placeholder, which raises.
    host, first = socket.gethostname(), distributed.get_global_rank(group, 0)
    server = distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False) if group.rank() == 0 else None
    address = [(host, server and server.port)]
    distributed.broadcast_object_list(address, first, group)
    return server or distributed.TCPStore(*address[0])


def new_name(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A prefix for keys, the same on all ranks, under which the store holds no address yet.

    torchrun's store outlives the workers that it restarts, with their keys, and the workers have no number for the
    attempt in common: each agent counts only its own failures. So rank 0 posts a random name, and the others answer
    to whichever name is the latest until rank 0 has heard from all. It asks twice, since a rank that answered early
    may have been replaced while it waited for the last.
    """
    if rank == 0:
        name = f"unistep/{uuid.uuid4().hex}"
        store.set(_LATEST, name)
        for turn in range(_ROUNDS):
            store.wait([f"{name}/{turn}/{other}" for other in range(1, size)], timeout)
            store.add(f"{name}/rounds", 1)
        return name
    store.wait([_LATEST], timeout)
    answered, start = "", time.monotonic()
    while True:
        name = store.get(_LATEST).decode()
        if answered and store.add(f"{answered}/rounds", 0) == _ROUNDS:
            return answered
        if (turn := store.add(f"{name}/rounds", 0)) < _ROUNDS:
            store.set(f"{name}/{turn}/{rank}", "")
            answered = name
        time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - start) / 10, _LONGEST_PAUSE))
