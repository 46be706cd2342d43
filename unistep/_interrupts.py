"""Holds Ctrl-C back while something is half-written."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """A context in which Ctrl-C waits for the end of the block. Its handler then runs as it would have.

    With `insistent`, a second Ctrl-C is let through at once, for a block that can take long.
    """

    __slots__ = ("_handler", "_insistent", "_waiting")

    def __init__(self, *, insistent: bool = False) -> None:
        self._insistent, self._waiting = insistent, False
        self._handler: Any = None

    def __enter__(self) -> None:
        # Python runs handlers on the main thread only, and cannot put back one that was set from C.
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._waiting:
                self._handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        at_once = self._waiting and self._insistent
        self._waiting = not at_once
        if at_once:
            self._handler(number, frame)
