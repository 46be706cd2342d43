"""Makes all ranks handle a signal at the same batch, so that they can save one checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep._utils.signals import DeferAcrossRanks, Terminated, is_terminating

_HANDLER = "a signal's handler"


class Flags(NamedTuple):
    """What a rank can ask of all the others between two batches."""

    stop: bool = False
    save: bool = False
    gather_outputs: bool = False  # Its buffer of outputs for the metrics is full.
    has_more: bool = False  # It has another batch to evaluate.


class RankSignals:
    """Inside `deferred`, a signal waits for the next `any_rank`, which tells every rank of it.

    `run_handlers` then runs its handler on all of them. In a single process, nothing is deferred or sent.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._depth = group, 0
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return RankSignals, (ProcessGroup(),)  # A model on several ranks cannot be copied.

    def _reset(self) -> None:
        self._block = DeferAcrossRanks()
        self._agreed = 0  # A bit for each signal that all ranks know of.
        self._interrupted_here = self._interrupted_anywhere = False  # By a callback's KeyboardInterrupt.

    @contextlib.contextmanager
    def deferred(self, label: str) -> Iterator[None]:
        """The block in which signals wait. It can be nested, as when a callback evaluates."""
        self._depth += 1
        try:
            if self._group.size == 1 or self._depth > 1:
                yield
                return
            self._reset()
            with self._block:
                yield
                self.any_rank(f"the end of {label}", Flags())
                self.run_handlers()
        finally:
            self._depth -= 1

    def any_rank(self, label: str, flags: Flags) -> Flags:
        """The OR of every rank's flags. The same message carries the signals that are waiting."""
        if self._group.size == 1:
            return flags
        rows = self._group.all_gather_numbers(label, self._interrupted_here, self._block.waiting(), *flags)
        interrupted, signals, *combined = np.bitwise_or.reduce(rows.astype(int)).tolist()
        self._interrupted_anywhere |= bool(interrupted)
        self._agreed |= signals
        return Flags(*map(bool, combined))

    @property
    def are_due(self) -> bool:
        """Whether `run_handlers` has work. A nested block leaves that to the outermost."""
        return bool(self._agreed or self._interrupted_anywhere) and self._depth == 1

    def run_handlers(self) -> None:
        """Run the handlers of the agreed signals. If one raises on any rank, all ranks raise."""
        if not self.are_due:
            return
        exit_: BaseException | None = KeyboardInterrupt() if self._interrupted_anywhere else None
        with self._group.together(_HANDLER):
            try:
                self._block.run(self._agreed)
            except BaseException as error:
                if isinstance(error, Exception) or self.is_aborting:
                    raise
                exit_ = error
            finally:
                self._agreed, self._interrupted_here, self._interrupted_anywhere = 0, False, False
        if exits := [each for each in self._group.all_gather_object(_HANDLER, exit_) if each is not None]:
            raise exit_ or exits[0]

    @property
    def is_aborting(self) -> bool:
        """Whether a second Ctrl-C has arrived, after which this rank waits for no other."""
        return self._block.is_breaking_away

    def defer_interrupt(self) -> bool:
        """Treat a callback's `KeyboardInterrupt` like a signal. False if the caller must raise it at once."""
        self._interrupted_here = self._group.size > 1 and not self.is_aborting
        return self._interrupted_here

    @contextlib.contextmanager
    def around_loader(self) -> Iterator[None]:
        """A loader raises if SIGTERM has killed its workers. Raise `Terminated` instead, so that the run is saved."""
        try:
            yield
        except Exception:
            if not is_terminating():
                raise
            self._group.announce_sigterm()
            raise Terminated from None
