"""Communicators over the groups that a framework has made itself."""

from __future__ import annotations

from collections.abc import Hashable

from unistep._communication.communicator import Communicator
from unistep._communication.connect import _START_UP, _connected
from unistep._communication.job import JOB
from unistep._communication.single import Single
from unistep.backends._transport import DEFAULT_TIMEOUT, Transport
from unistep.backends._wrapping import Processes

# One a group, so that a rank in one step's flush() can stand by for the group's other steps.
_known: dict[Hashable, Communicator] = {}


def communicator_of(processes: Processes) -> Communicator:
    """All of the processes must make the first call."""
    # The program may have said how long a rank may work alone.
    timeout = max((each._wire.transport.timeout for each in _connected.values()), default=DEFAULT_TIMEOUT)
    if processes.key not in _known:
        _known[processes.key] = Communicator(_joined(processes, timeout))
    _known[processes.key]._wire.transport.timeout = timeout
    return _known[processes.key]


def _joined(processes: Processes, timeout: float) -> Transport:
    if processes.size == 1:
        return Single()
    with JOB.connecting(max(timeout, _START_UP), "joining the group of a wrapped model"):
        return processes.connect() or Single()
