"""The lock that keeps a save or a load, from a thread or a signal handler, out of the middle of a change."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unistep._utils.errors import UnsupportedError
from unistep._utils.signals import DeferSignals, signal_atomic

PATIENCE = 60.0  # Seconds that a thread waits on one callback or loader, which may itself be waiting for that thread.
_FIRST_TIMEOUT = 0.05


class _Waiter(NamedTuple):
    thread: int
    saves: bool  # Or loads.


class StateLock:
    """A fair re-entrant lock on a run's state. The training loop would win a plain lock back every time.

    | To keep out | Use |
    |---|---|
    | Other threads | `with lock:` |
    | Signal handlers too | `with lock.critical():` |
    | A save or a load by this thread too | `with lock.changing(activity):` |
    """

    __slots__ = (
        "_changed",
        "_depth",
        "_mutex",
        "_owner",
        "_queue",
        "_user_code",
        "activity",
        "reserved_for",
        "scanned_by",
    )

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._owner: int | None = None
        self._depth = 0
        self._queue: list[_Waiter] = []
        # Only the holder writes the rest.
        self._user_code: list[str] | None = None  # Its name while it runs, in a new list for each call.
        self.activity = ""  # What has left the state half changed.
        # The thread in a critical section, unless user code may have set a signal handler since that began.
        self.scanned_by: int | None = None
        self.reserved_for: int | None = None  # A thread that lets go of the lock only for saves and loads.

    def __reduce__(self) -> tuple[Any, ...]:
        return StateLock, ()

    @signal_atomic
    def acquire(self, saves: bool = False, timeout: float = math.inf) -> bool:
        if self._owner != (thread := threading.get_ident()):
            with self._mutex:
                is_free = self._owner is None and self.reserved_for is None and not self._queue
                if not (is_free or self._wait(_Waiter(thread, saves), time.monotonic() + timeout)):
                    return False
                self._owner = thread
        self._depth += 1
        return True

    @signal_atomic
    def release(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            with self._mutex:
                self._owner = None
                if self._queue:
                    self._changed.notify_all()

    __enter__, __exit__ = acquire, release

    def critical(self) -> CriticalSection:
        """A block that holds the lock and defers all signals but a second Ctrl-C."""
        return CriticalSection(self, "")

    def changing(self, activity: str) -> CriticalSection:
        """A critical section inside which a save or a load raises, naming `activity`."""
        return CriticalSection(self, activity)

    @contextlib.contextmanager
    def running(self, user_code: str) -> Iterator[None]:
        """The holder runs a callback or a loader, which may set a handler or wait for another thread."""
        outer = self._user_code
        try:
            self._user_code, self.scanned_by = outer or [user_code], None
            yield
        finally:
            self._user_code, self.scanned_by = outer, None

    @property
    def is_wanted_for_a_save(self) -> bool:
        """Whether a save or a load would go ahead if the holder left one block."""
        return self._depth == 1 and any(waiter.saves for waiter in self._queue.copy())

    def _wait(self, waiter: _Waiter, deadline: float) -> bool:
        def is_next() -> bool:
            allowed = (each for each in self._queue if each.saves or self.reserved_for in (None, each.thread))
            return self._owner is None and next(allowed, None) is waiter

        self._queue.append(waiter)
        try:
            while (left := deadline - time.monotonic()) > 0:
                seen = self._user_code
                if self._changed.wait_for(is_next, min(left, PATIENCE)):
                    return True
                if left > PATIENCE and seen is not None and seen is self._user_code:
                    raise UnsupportedError(
                        f"This thread has waited {PATIENCE:g} s for the run, which is still in {seen[0]}. That must "
                        "not wait for another thread to save or to use the model. Do so on its own thread."
                    )
            return False
        finally:
            self._queue.remove(waiter)
            self._changed.notify_all()


class CriticalSection:
    """Holds a `StateLock` with signals deferred. One instance can be reused, and nested in itself."""

    __slots__ = ("_activity", "_lock", "_outer", "_signals")

    def __init__(self, lock: StateLock, activity: str) -> None:
        self._lock, self._activity, self._signals = lock, activity, DeferSignals(allow_second_ctrl_c=True)
        self._outer: list[tuple[str, int | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CriticalSection, (self._lock, self._activity)

    @signal_atomic
    def __enter__(self) -> None:
        lock, thread = self._lock, threading.get_ident()
        self._signals.__enter__(lock.scanned_by != thread)
        try:
            lock.acquire()
        except BaseException:
            self._signals.__exit__()
            raise
        self._outer.append((lock.activity, lock.scanned_by))
        lock.activity, lock.scanned_by = self._activity or lock.activity, thread

    @signal_atomic
    def __exit__(self, *_: object) -> None:
        lock = self._lock
        lock.activity, scanned_by = self._outer.pop()
        lock.scanned_by = lock.scanned_by and scanned_by
        lock.release()
        self._signals.__exit__()


@contextlib.contextmanager
def at_rest(what: str, own: StateLock, others: Callable[[], Sequence[StateLock]] = tuple) -> Iterator[None]:
    """For a save or a load: hold `own`, and then the locks that `others` returns, or raise if one is mid-change.

    The holder of one of those may be waiting for `own`, so this backs off: it releases all and tries again.
    """
    with DeferSignals(allow_second_ctrl_c=True), contextlib.ExitStack() as held:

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
            locks, timeout = others(), _FIRST_TIMEOUT * 2**attempt
            if (busy := next((lock for lock in locks if not take(lock, timeout)), None)) is None:
                break
            held.close()
            if timeout > PATIENCE and not busy.activity:
                raise UnsupportedError(f"The run could not {what}: another thread that trains its model did not pause.")
        for lock in (own, *locks):
            held.enter_context(lock.changing("a save or a load"))
        yield
