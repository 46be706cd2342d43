"""Keeps a save or a load from finding a run in the middle of a change."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unistep._interrupts import Uninterrupted, edge
from unistep._utils.errors import UnsupportedError

PATIENCE = 60.0  # Seconds for which a thread waits on one callback or loader, which may be waiting for that thread.
_FIRST_WAIT = 0.05


class _Waiter(NamedTuple):
    thread: int
    saves: bool  # Or loads.


class StateLock:
    """A re-entrant lock that threads get in the order of asking. A plain one would go back to the training loop."""

    __slots__ = ("_changed", "_depth", "_mutex", "_owner", "_queue", "activity", "reserved_for", "users_code")

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._owner: int | None = None
        self._depth = 0
        self._queue: list[_Waiter] = []
        # The holder sets these three.
        self.activity = ""  # What has left the state half changed.
        self.users_code: list[str] | None = None  # Which of it is running. Each call has a new list.
        self.reserved_for: int | None = None  # A thread that lets go of the lock only for saves and loads.

    def __reduce__(self) -> tuple[Any, ...]:
        return StateLock, ()

    @edge
    def acquire(self, saves: bool = False, timeout: float = math.inf) -> bool:
        if self._owner != (thread := threading.get_ident()):
            with self._mutex:
                is_free = self._owner is None and self.reserved_for is None and not self._queue
                if not (is_free or self._wait(_Waiter(thread, saves), time.monotonic() + timeout)):
                    return False
                self._owner = thread
        self._depth += 1
        return True

    __enter__ = acquire

    @edge
    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            with self._mutex:
                self._owner = None
                if self._queue:
                    self._changed.notify_all()

    def _wait(self, waiter: _Waiter, deadline: float) -> bool:
        def is_next() -> bool:
            allowed = (each for each in self._queue if each.saves or self.reserved_for in (None, each.thread))
            return self._owner is None and next(allowed, None) is waiter

        self._queue.append(waiter)
        try:
            while (left := deadline - time.monotonic()) > 0:
                seen = self.users_code
                if self._changed.wait_for(is_next, min(left, PATIENCE)):
                    return True
                if left > PATIENCE and seen is not None and seen is self.users_code:
                    raise UnsupportedError(
                        f"This thread has waited {PATIENCE:g} s for the run, which is still in {seen[0]}. That must "
                        "not wait for another thread to save or to use the model. Do so on its own thread."
                    )
            return False
        finally:
            self._queue.remove(waiter)
            self._changed.notify_all()

    @contextlib.contextmanager
    def changing(self, activity: str) -> Iterator[None]:
        """Signals and other threads wait for the end of this block, and `at_rest` raises inside it."""
        with Uninterrupted(insistent=True), self:
            outer = self.activity
            try:
                self.activity = activity
                yield
            finally:
                self.activity = outer

    @contextlib.contextmanager
    def running(self, users_code: str) -> Iterator[None]:
        """The holder is in code that may itself wait for another thread."""
        outer = self.users_code
        try:
            self.users_code = outer or [users_code]
            yield
        finally:
            self.users_code = outer

    @property
    def is_wanted_for_a_save(self) -> bool:
        """Whether one would go ahead if the holder left one block."""
        return self._depth == 1 and any(waiter.saves for waiter in self._queue.copy())


@contextlib.contextmanager
def at_rest(what: str, own: StateLock, others: Callable[[], Sequence[StateLock]] = tuple) -> Iterator[None]:
    """For a save or a load: it holds `own`, and the locks that `others` then gives.

    The holder of one of those may be waiting for `own`. So this lets go of all from time to time, and tries again.
    """
    with Uninterrupted(insistent=True), contextlib.ExitStack() as held:

        def take(lock: StateLock, timeout: float) -> bool:
            if not lock.acquire(saves=True, timeout=timeout):
                return False
            held.push(lock)
            if lock.activity:
                raise UnsupportedError(
                    f"A run cannot {what} in the middle of {lock.activity}, which has had only some of its effects. "
                    "Do so once it has returned, or in a callback."
                )
            return True

        for attempt in itertools.count():
            take(own, math.inf)
            locks, timeout = others(), _FIRST_WAIT * 2**attempt
            if (busy := next((lock for lock in locks if not take(lock, timeout)), None)) is None:
                break
            held.close()
            if timeout > PATIENCE and not busy.activity:
                raise UnsupportedError(f"The run could not {what}: another thread that trains its model did not pause.")
        for lock in (own, *locks):
            held.enter_context(lock.changing("a save or a load"))
        yield
