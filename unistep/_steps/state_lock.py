"""Keeps a save or a load from finding a run in the middle of a change."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from unistep._errors import UnsupportedError
from unistep._interrupts import Uninterrupted, edge

PATIENCE = 60.0  # Seconds for which a thread waits on one callback or loader, which may be waiting for that thread.


class StateLock:
    """A re-entrant lock that goes to a waiting thread next. A plain one would go back to the training loop."""

    __slots__ = ("_depth", "_lock", "_owner", "_turnstile", "activity", "users_code")

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._owner: int | None = None
        self._depth = 0
        # The holder sets these: what has left the state half changed, and which of the user's code it is running.
        self.activity = ""
        self.users_code: list[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StateLock, ()

    @edge
    def __enter__(self) -> None:
        if self._owner != (thread := threading.get_ident()):
            with self._turnstile:
                seen = self.users_code
                while not self._lock.acquire(timeout=PATIENCE):
                    if seen is not None and seen is self.users_code:
                        raise UnsupportedError(
                            f"This thread has waited {PATIENCE:g} s for the run, which is still in {seen[0]}. That "
                            "must not wait for another thread to save or to use the model. Do so on its own thread."
                        )
                    seen = self.users_code
            self._owner = thread
        self._depth += 1

    @edge
    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()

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
    def at_rest(self, what: str) -> Iterator[None]:
        """For a save or a load."""
        with self:
            if self.activity:
                raise UnsupportedError(
                    f"A run cannot {what} in the middle of {self.activity}, which has had only some of its effects. "
                    "Do so once it has returned, or in a callback."
                )
            with self.changing("a save or a load"):
                yield

    @property
    def is_wanted(self) -> bool:
        """Whether another thread would get it if the holder left one block."""
        return self._depth == 1 and self._turnstile.locked()
