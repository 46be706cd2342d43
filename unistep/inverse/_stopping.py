"""Why a run of `minimize` ends, and how a request to stop on one rank reaches all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from unistep._distributed.process_group import ProcessGroup
from unistep._utils.signals import SIGINT, in_place_of_default

LABEL = "minimize()"  # Of all its collectives.


class StoppingCriteria(NamedTuple):
    """The arguments of `minimize` that end a round."""

    iterations: int
    rounds: int
    ftol: float | None
    gtol: float | None


class Stop(Exception):  # noqa: N818
    """The end of a run, which then returns its best point. A search returns it, or all ranks raise it at once."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message


def interruption() -> Stop:
    return Stop("interrupted", "Ctrl-C stopped the run.")


class StopRequests:
    """Ctrl-C and the callback's answer. Each sets a flag on its own rank, and takes effect on all at the same point."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.interrupted = self.by_callback = False

    def catching_ctrl_c(self) -> contextlib.AbstractContextManager[None]:
        """Ctrl-C only sets `interrupted`, so that it cuts no framework call or collective short. A second raises."""
        return in_place_of_default(SIGINT, self._on_ctrl_c)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Like the process group's `together`, and it also raises `Stop` on every rank if any has a request."""
        with self.group.sharing_errors(LABEL):
            try:
                yield
            except KeyboardInterrupt:
                self.interrupted = True
        interrupted, by_callback = self.interrupted, self.by_callback
        if self.group.size > 1:
            interrupted, by_callback = map(any, self.group.all_gather_numbers(LABEL, interrupted, by_callback).T)
        if interrupted:
            raise interruption()
        if by_callback:
            raise Stop("callback", "The callback stopped the run.")

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True
