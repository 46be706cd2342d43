"""Sets a Python signal handler without removing one that C code has put in front of it, such as faulthandler's."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
from collections.abc import Iterable
from typing import Any

# `signal` wraps these two, and spends 10 µs a call on finding that a handler is no member of its enum.
_signals: Any = getattr(signal, "_signal", signal)
get_handler, _set_handler = _signals.getsignal, _signals.signal

_LIBC: Any = ctypes.PyDLL(None) if os.name == "posix" else None
_Action = ctypes.c_void_p * 32  # Room for a `struct sigaction`, which starts with the handler's address.
OVERRULED: list[str] = []


def overrule(folders: Iterable[str]) -> None:
    """Have `swap` remove the handlers of these folders' libraries, which end the process and pass nothing on."""
    OVERRULED.extend(os.path.join(os.path.realpath(folder), "") for folder in folders)
    _is_overruled.cache_clear()


def swap(number: int, handler: Any) -> None:
    """Put one Python handler in the place of another."""
    action = read_action(number)
    try:
        _set_handler(number, handler)
    finally:
        if action and not (OVERRULED and _is_overruled(action[0])):
            _LIBC.sigaction(number, action, None)


def read_action(number: int) -> Any:
    """What the system does on the signal. None where there is no `sigaction`."""
    return action if _LIBC and not _LIBC.sigaction(number, None, action := _Action()) else None


def write_action(number: int, action: Any) -> None:
    if action:
        _LIBC.sigaction(number, action, None)


@functools.cache
def _is_overruled(address: int | None) -> bool:
    place = (ctypes.c_char_p * 4)()  # A `Dl_info`, which starts with the library's path.
    found = _LIBC.dladdr(ctypes.c_void_p(address), place)
    return bool(found) and os.path.realpath(os.fsdecode(place[0] or b"")).startswith(tuple(OVERRULED))
