"""Communicators over the groups that a framework has made itself."""

from __future__ import annotations

from collections.abc import Hashable

from unistep._communication.communicator import Communicator
from unistep._communication.connect import _connected
from unistep._communication.single import Single
from unistep.backends._wrapping import Processes

# One a group, so that a rank in one step's flush() can stand by for the group's other steps.
_known: dict[Hashable, Communicator] = {}


def communicator_of(processes: Processes) -> Communicator:
    """All of the processes must make the first call."""
    if processes.key not in _known:
        _known[processes.key] = Communicator((processes.size > 1 and processes.connect()) or Single())
    comm = _known[processes.key]
    if _connected:  # The program has said how long a rank may work alone.
        comm._wire.transport.timeout = max(each._wire.transport.timeout for each in _connected.values())
    return comm
