"""Keeps the ranks of a run in step, through errors and Ctrl-C. One process is a team too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

from unistep._distributed.communicator import Communicator, check_communicator
from unistep._distributed.process_group import digest, format_ranks
from unistep._utils.errors import InvalidValueError
from unistep._utils.signals import SIGINT, in_place_of_default
from unistep.backends._interface.tensors import Array

_LABEL = "minimize()"
_Value = TypeVar("_Value")


class Stop(Exception):  # noqa: N818
    """Ends a run, which then returns its best point. It is raised on all ranks at once, or on the leader alone."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message


def interruption() -> Stop:
    return Stop("interrupted", "Ctrl-C stopped the run.")


class Team:
    def __init__(self, comm: Communicator | None) -> None:
        wire = None if comm is None else check_communicator("comm", comm)._wire
        self.rank, self.size = (wire.rank, wire.size) if wire else (0, 1)
        self._wire = wire if self.size > 1 else None
        self.interrupted = self.asked_to_stop = False

    def noting_ctrl_c(self) -> contextlib.AbstractContextManager[None]:
        """Ctrl-C only sets `interrupted`, so that no framework or exchange is cut short. A second one is raised."""
        return in_place_of_default(SIGINT, self._note)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For a block that does not communicate. An error, a Ctrl-C or a wish to stop on any rank reaches all."""
        with self._wire.together(_LABEL) if self._wire else contextlib.nullcontext():
            try:
                yield
            except KeyboardInterrupt:
                self.interrupted = True
        interrupted, asked = self.interrupted, self.asked_to_stop
        if self._wire:
            interrupted, asked = map(any, self._wire.all_gather_numbers(_LABEL, interrupted, asked).T)
        if interrupted:
            raise interruption()
        if asked:
            raise Stop("callback", "The callback stopped the run.")

    def gather(self, value: _Value) -> list[_Value]:
        return self._wire.gather(_LABEL, value) if self._wire else [value]

    def from_leader(self, value: _Value) -> _Value:
        found: _Value = self._wire.broadcast(_LABEL, value) if self._wire else value
        return found

    def sum(self, array: Array) -> Array:
        """It may be in place, and must come straight after `together`."""
        total: Array = self._wire.all_reduce_buffer(array) if self._wire else array
        return total

    def require_equal(self, arguments: dict[str, Any]) -> None:
        everyone = self.gather({name: digest(value) for name, value in arguments.items()})
        for name in arguments:
            if odd := [rank for rank, each in enumerate(everyone) if each[name] != everyone[0][name]]:
                raise InvalidValueError(f"{name} must be the same on every rank, but differs on {format_ranks(odd)}.")

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True
