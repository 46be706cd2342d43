"""A group of processes, and what they can do together."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Hashable
from typing import Any, NoReturn, TypeVar

import numpy as np

from unistep._communication import sums
from unistep._communication.single import Single
from unistep._communication.wire import Traffic, Wire
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._transport import Transport

_Value = TypeVar("_Value")


class Communicator:
    """The processes of a job, or some of them. Get one from `connect()` or `split()`.

    Every rank must call `sum`, `broadcast`, `gather`, `barrier` and `split` in the same order, from one thread.
    Ranks that make different calls get a `CommunicationError`. Results are new objects: no argument is written to.
    """

    def __init__(self, transport: Transport) -> None:
        if not isinstance(transport, Transport):
            raise InvalidTypeError("Get a Communicator from unistep.parallel.connect().")
        self._wire = Wire(transport)
        self._parent: Communicator | None = None  # What it was split from.

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._wire.rank

    @property
    def size(self) -> int:
        """The number of processes."""
        return self._wire.size

    @property
    def local_rank(self) -> int:
        """This process's number among the job's processes on its machine, by which to choose a GPU."""
        return self._wire.transport.local_rank

    @property
    def engine(self) -> str:
        """What carries the data: "mpi", the name of a framework, or "single" for one process."""
        return self._wire.transport.engine

    @property
    def traffic(self) -> Traffic:
        """The calls and bytes that this rank has handed to the engine so far."""
        return self._wire.traffic

    def sum(self, value: _Value) -> _Value:
        """The sum of a number, an array, a tensor or a nest of them, with the same bits on every rank."""
        result: _Value = sums.total(self._wire, value)
        return result

    def broadcast(self, value: Any, root: int = 0) -> Any:
        """The root's value: tensors, or anything that can be pickled. The other ranks may pass None."""
        return self._wire.broadcast("comm.broadcast()", value, self._checked_rank("root", root))

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, in the order of the ranks, on every rank. Shapes may differ."""
        return self._wire.gather("comm.gather()", value)

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._wire.meet("comm.barrier()")

    def send(self, value: object, to: int) -> None:
        """Send to one other rank. It may wait until that rank receives."""
        self._wire.send(value, self._other_rank("to", to))

    def receive(self, source: int) -> Any:
        """The next value that `source` sends to this rank."""
        return self._wire.receive(self._other_rank("source", source))

    def split(self, group: Hashable, key: int | None = None) -> Communicator:
        """A communicator of the ranks that name the same `group`, ordered by `key` and then by rank."""
        if not _is_plain(group):
            raise InvalidTypeError(f"group must be a number, a string or a tuple of them, not {type_name(group)}.")
        order = self.rank if key is None else checks.integer("key", key, at_least=-(2**63))
        choices = self._wire.gather("comm.split()", (group, order))
        groups: dict[Hashable, list[int]] = {}
        for rank in sorted(range(self.size), key=lambda rank: choices[rank][1]):
            groups.setdefault(choices[rank][0], []).append(rank)
        transport = self._wire.split(list(groups.values())) or Single()
        transport.local_rank, transport.timeout = self.local_rank, self._wire.transport.timeout
        part = Communicator(transport)
        part._parent = self
        return part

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

    def _other_rank(self, name: str, value: object) -> int:
        if (rank := self._checked_rank(name, value)) == self.rank:
            raise InvalidValueError(f"{name} is {rank}, this rank itself, which would wait for ever.")
        return rank


def _is_plain(group: object) -> bool:
    """Whether copies of it are equal. A tensor can be hashed too, but each rank's would be a group of its own."""
    if isinstance(group, tuple):
        return all(map(_is_plain, group))
    return group is None or (isinstance(group, numbers.Number | str | bytes | np.bool_ | enum.Enum) and group == group)


def check_communicator(name: str, value: object) -> Communicator:
    if not isinstance(value, Communicator):
        raise InvalidTypeError(f"{name} must come from unistep.parallel.connect(), not be a {type_name(value)}.")
    return value
