"""Holds Ctrl-C back while something is half-written."""

from __future__ import annotations

import signal
from types import FrameType
from typing import Any

# `signal` wraps these two, and spends 10 µs a call on finding that a handler is no member of its enum.
_signals: Any = getattr(signal, "_signal", signal)
_SIGINT = int(signal.SIGINT)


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
        if callable(_signals.getsignal(_SIGINT)):
            try:
                self._handler = _signals.signal(_SIGINT, self._note)
            except ValueError:
                return

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signals.signal(_SIGINT, self._handler)
            if self._waiting:
                self._handler(signal.SIGINT, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        at_once = self._waiting and self._insistent
        self._waiting = not at_once
        if at_once:
            self._handler(number, frame)
