"""Defers signal handlers while state is half written. No other module sets a handler.

Python runs a handler on the main thread between any two bytecodes, and the handler may raise or save the run. So while
one of the blocks below is open, each Python handler is replaced by a proxy. The proxy keeps its signal pending until
every open block admits it, and then calls the handler. On other threads the blocks do nothing.

| Block | What runs inside it |
|---|---|
| `DeferSignals` | Nothing, or only a second Ctrl-C |
| `DeferUserHandlers` | Ctrl-C and a trapped SIGTERM, which only raise |
| `DeferAcrossRanks` | A job's signals, but only when the ranks have agreed to run them |
| `GracefulStop` | Everything. It turns SIGTERM into an exception, and notices if that or Ctrl-C's is swallowed. |
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import compress
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

Handler = Callable[[int, FrameType | None], object]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _numbers(*names: str) -> list[int]:
    return [int(getattr(signal, name)) for name in names if hasattr(signal, name)]


SIGINT, SIGTERM = _numbers("SIGINT", "SIGTERM")
# A profiler's handler must see the line that is running, so it is never deferred.
_DEFERRABLE = sorted(set(map(int, signal.valid_signals())) - set(_numbers("SIGPROF", "SIGVTALRM")))
# What people and schedulers send to a whole job, unlike a signal such as SIGCHLD that concerns one process.
_JOB_SIGNALS = _numbers("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGURG")
_SAME_PRESS_SECONDS = 1.0  # A terminal and a launcher can both forward one press of Ctrl-C.


class Terminated(BaseException):
    """SIGTERM has arrived inside `GracefulStop`, which ends the process when this exception reaches it."""


@dataclasses.dataclass
class _Pending:
    """A signal whose handler has not run yet."""

    number: int
    handler: Handler
    count: int = 0
    at: float = 0.0  # When it last arrived.

    @property
    def is_second_ctrl_c(self) -> bool:
        return self.number == SIGINT and self.count > 1

    @property
    def only_raises(self) -> bool:
        return self.handler in (signal.default_int_handler, _raise_terminated)


_main_thread = threading.main_thread().ident
_blocks: list[DeferSignals] = []  # Those open on the main thread, outermost first.
_pending: dict[int, _Pending] = {}
_proxied: set[int] = set()
_removals = 0  # How often the proxies have been removed.
_raised: set[int] = set()  # The signals whose exception has been raised inside a `GracefulStop`.
_atomic_code: set[CodeType] = set()


def signal_atomic(function: _Function) -> _Function:
    """Mark an `__enter__` or `__exit__` in which no handler may run: an exception would leave its block half open."""
    _atomic_code.add(function.__code__)
    return function


class DeferSignals:
    """A block at whose end the handlers of all signals that arrived inside it run. One instance can be reused.

    A block that can take long should `allow_second_ctrl_c`, which is then handled at once.
    """

    __slots__ = ("allow_second_ctrl_c",)

    def __init__(self, *, allow_second_ctrl_c: bool = False) -> None:
        self.allow_second_ctrl_c = allow_second_ctrl_c

    @signal_atomic
    def __enter__(self, scan: bool = True) -> None:
        if threading.get_ident() != _main_thread:
            return
        # User code may have set a handler since an outer block opened. Looking takes microseconds, so only a long
        # block does it, unless its caller knows that no user code has run.
        must_scan = not _blocks or (scan and self.allow_second_ctrl_c)
        while must_scan:
            removals = _removals
            for number in compress(_DEFERRABLE, map(callable, map(_get_handler, _DEFERRABLE))):
                if type(handler := _get_handler(number)) is not _Proxy:
                    try:
                        _swap_handler(number, _USUAL_CTRL_C if handler is _USUAL_CTRL_C.handler else _Proxy(handler))
                    finally:
                        _proxied.add(number)
                elif _overruled_folders:
                    _swap_handler(number, handler)
            # A handler that had no proxy yet may have run, and the end of a block of its own removes all proxies.
            must_scan = removals != _removals
        _blocks.append(self)

    @signal_atomic
    def __exit__(self, *_: object) -> None:
        global _removals
        if threading.get_ident() != _main_thread or self not in _blocks:  # A fork closes all blocks.
            return
        while _blocks.pop() is not self:  # A second Ctrl-C can make Python skip an inner block's `__exit__`.
            pass
        try:
            if not _blocks:
                _removals += 1
                for number in tuple(_proxied):  # A restored handler can run in this loop, and remove the others.
                    _proxied.discard(number)
                    if type(proxy := _get_handler(number)) is _Proxy:
                        _swap_handler(number, proxy.handler)
        finally:
            if _pending:
                _run_admitted(_callers_frame())

    @property
    def is_open(self) -> bool:
        """Whether the caller is inside this block, on the main thread."""
        return threading.get_ident() == _main_thread and self in _blocks

    def admits(self, pending: _Pending) -> bool:
        return self.allow_second_ctrl_c and pending.is_second_ctrl_c

    def before_handler(self, pending: _Pending, after: contextlib.ExitStack) -> None:
        """A handler is about to run inside this block. `after` closes when it has."""


class DeferUserHandlers(DeferSignals):
    """For code that an exception leaves tidily, but during which the run cannot be saved, such as an evaluation.

    Ctrl-C and a trapped SIGTERM raise at once. The program's own handlers wait.
    """

    __slots__ = ("_pause",)

    def __init__(self) -> None:
        super().__init__(allow_second_ctrl_c=True)
        self._pause: Callable[[], AbstractContextManager[None]] | None = None

    def admits(self, pending: _Pending) -> bool:
        return self._pause is not None or pending.only_raises or pending.is_second_ctrl_c

    @contextlib.contextmanager
    def admitting(self, pause: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Let the program's handlers run too, each inside `pause()`, which must make the run fit to be saved."""
        try:
            self._pause = pause
            if _pending and self.is_open:
                _run_admitted(_callers_frame())
            yield
        finally:
            self._pause = None

    def before_handler(self, pending: _Pending, after: contextlib.ExitStack) -> None:
        if (pause := self._pause) is not None and not pending.only_raises:
            self._pause = None
            after.callback(setattr, self, "_pause", pause)
            after.enter_context(pause())


class DeferAcrossRanks(DeferSignals):
    """Keeps a job's signals until `run`, so that all ranks can run their handlers at the same point.

    A second Ctrl-C, more than a second after the first, is the way out of a hang.
    """

    __slots__ = ("_first_press", "is_breaking_away")

    def __init__(self) -> None:
        super().__init__(allow_second_ctrl_c=True)
        self._first_press: float | None = None
        self.is_breaking_away = False  # After that second Ctrl-C, this rank waits for no other.

    def admits(self, pending: _Pending) -> bool:
        if pending.number == SIGINT:
            self._first_press = self._first_press or pending.at
            self.is_breaking_away |= pending.at - self._first_press > _SAME_PRESS_SECONDS
            return self.is_breaking_away
        return pending.number not in _JOB_SIGNALS

    def waiting(self) -> int:
        """A bit mask of the job's signals that are pending in this process."""
        if not (_pending and self.is_open):
            return 0
        return sum(1 << bit for bit, number in enumerate(_JOB_SIGNALS) if number in _pending)

    def run(self, mask: int) -> None:
        """Run the handlers for the union of all ranks' `waiting()`. A repeat that arrives meanwhile is dropped."""
        is_open = self.is_open
        for number in (number for bit, number in enumerate(_JOB_SIGNALS) if mask >> bit & 1):
            handler = _unwrapped(_get_handler(number)) if is_open else None
            if number == SIGINT:
                self._first_press = self._first_press or time.monotonic()
            try:
                if callable(handler):
                    handler(number, _callers_frame())
            finally:
                if is_open:
                    _pending.pop(number, None)
        self._first_press = None  # The run goes on, so the next press is a first one.


class GracefulStop(DeferSignals):
    """Surrounds a training loop, which should call `raise_if_swallowed` between batches.

    With `trap_sigterm`, SIGTERM raises `Terminated` unless the program handles or ignores it, so that the loop can
    save. Leaving the block then ends the process, as the signal would have.
    """

    __slots__ = ("_restore", "traps_sigterm")

    def __init__(self, *, trap_sigterm: bool = True) -> None:
        super().__init__(allow_second_ctrl_c=True)
        self.traps_sigterm, self._restore = trap_sigterm, contextlib.ExitStack()

    @signal_atomic
    def __enter__(self, scan: bool = True) -> None:
        if self.traps_sigterm:
            with DeferSignals():
                self._restore.enter_context(in_place_of_default(SIGTERM, _Proxy(_raise_terminated)))
        super().__enter__(scan)

    @signal_atomic
    def __exit__(self, *raised: Any) -> None:
        with DeferSignals():
            self._restore.close()
            if self.is_open:
                _raised.discard(SIGINT)
            is_outermost = self.is_open and _outermost_trap() is self
            if (self.traps_sigterm and isinstance(raised[1], Terminated)) or (is_outermost and is_terminating()):
                _end_process(raised[1])
        super().__exit__()

    def admits(self, pending: _Pending) -> bool:
        # A scheduler ends a loader's workers too, and the SIGCHLD handler that hears of it would raise in the save.
        if SIGTERM in _raised:
            return pending.is_second_ctrl_c
        return pending.handler is _raise_terminated or not is_terminating()

    def before_handler(self, pending: _Pending, after: contextlib.ExitStack) -> None:
        if pending.handler is signal.default_int_handler:
            _raised.add(SIGINT)


def raise_if_swallowed() -> None:
    """Inside `GracefulStop`, raise the exception of an earlier SIGTERM or Ctrl-C again.

    Python drops an exception that is raised in a finalizer, and a loader may have a bare `except`.
    """
    if SIGTERM in _raised:
        raise Terminated
    if SIGINT in _raised and threading.get_ident() == _main_thread:
        raise KeyboardInterrupt


def is_terminating() -> bool:
    """Whether a trapped SIGTERM has arrived, even if it is still pending."""
    return SIGTERM in _raised or getattr(_pending.get(SIGTERM), "handler", None) is _raise_terminated


def is_in_a_handler() -> bool:
    """Whether the caller runs in a signal handler: a function that was passed the frame that called it."""
    frame = _callers_frame()
    while (interrupted := frame.f_back) is not None:
        given = inspect.getargvalues(frame)
        rest = given.locals.get(given.varargs or "")
        arguments = [*map(given.locals.get, given.args), *(rest if isinstance(rest, tuple) else ())]
        if any(argument is interrupted for argument in arguments):
            return True
        frame = interrupted
    return False


@contextlib.contextmanager
def in_place_of_default(number: int, handler: Handler) -> Iterator[None]:
    """Set a handler for the block, unless the program has one of its own or ignores the signal."""
    default = signal.default_int_handler if number == SIGINT else signal.SIG_DFL
    if threading.get_ident() != _main_thread or _get_handler(number) != default:
        yield
        return
    action = _Sigaction()
    has_action = _LIBC and not _LIBC.sigaction(number, None, action)
    try:
        # A C handler cannot forward a signal to a Python handler that was not there before it, so only SIGINT's stays.
        (_swap_handler if number == SIGINT else signal.signal)(number, handler)
        yield
    finally:
        if _unwrapped(_get_handler(number)) == _unwrapped(handler):
            signal.signal(number, default)
            if has_action:
                _LIBC.sigaction(number, action, None)


def overrule_c_handlers(folders: Iterable[str]) -> None:
    """Remove the C handlers that libraries in these folders set, which end the process without telling Python."""
    _overruled_folders.extend(os.path.join(os.path.realpath(folder), "") for folder in folders)
    _is_overruled.cache_clear()


class _Proxy:
    """Stands in for a handler. A program may keep it as its "previous handler", and safely call or set it later."""

    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _get_handler(number) is not self:  # The program's new handler is forwarding the signal.
            self.handler(number, frame)
            return
        pending = _pending.setdefault(number, _Pending(number, self.handler))
        # Repeats inside a short block count as one, since little is left to give up.
        pending.count += not pending.count or not _blocks or _blocks[-1].allow_second_ctrl_c
        pending.at = time.monotonic()
        if not _is_in_atomic_code(frame):
            _run_admitted(frame)


_USUAL_CTRL_C = _Proxy(signal.default_int_handler)


def _is_in_atomic_code(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _run_admitted.__code__:
        if frame.f_code in _atomic_code:
            return True
        frame = frame.f_back
    return False


def _run_admitted(frame: FrameType | None) -> None:
    for pending in list(_pending.values()):
        answers = [block.admits(pending) for block in _blocks]  # All are asked, since one may be timing presses.
        if all(answers) and _pending.pop(pending.number, None) is not None:
            try:
                with contextlib.ExitStack() as after:
                    for block in _blocks[::-1]:
                        block.before_handler(pending, after)
                    pending.handler(pending.number, frame)
            finally:
                _run_admitted(frame)


def _callers_frame() -> FrameType:
    """The frame of whatever called the function that calls this."""
    return sys._getframe(2)  # noqa: SLF001, RUF100


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Proxy else handler


def _outermost_trap() -> GracefulStop | None:
    return next((block for block in _blocks if isinstance(block, GracefulStop) and block.traps_sigterm), None)


def _raise_terminated(number: int, frame: FrameType | None) -> NoReturn:
    if _outermost_trap() is None:
        _end_process(None)  # The program kept this as its previous handler, and has set it again.
    _raised.add(SIGTERM)
    raise Terminated


def _end_process(error: BaseException | None) -> NoReturn:
    with contextlib.suppress(Exception):
        if isinstance(error, Exception):  # The save may have failed.
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(ValueError):  # Not on the main thread.
        if callable(_get_handler(SIGTERM)):
            signal.signal(SIGTERM, signal.SIG_DFL)
    signal.raise_signal(SIGTERM)
    os._exit(128 + SIGTERM)  # A container's first process is not ended by a signal that it does not handle.


# `signal` wraps these two, and spends 10 µs a call on finding that a handler is no member of its enum.
_c_signal: Any = getattr(signal, "_signal", signal)
_get_handler, _set_handler = _c_signal.getsignal, _c_signal.signal
_LIBC: Any = ctypes.PyDLL(None) if os.name == "posix" else None
_Sigaction = ctypes.c_void_p * 32  # Room for a `struct sigaction`, which starts with the handler's address.
_overruled_folders: list[str] = []


def _swap_handler(number: int, handler: Any) -> None:
    """Replace a Python handler, and keep any C handler that is in front of it, such as faulthandler's."""
    action = _Sigaction()
    has_action = _LIBC and not _LIBC.sigaction(number, None, action)
    try:
        _set_handler(number, handler)
    finally:
        if has_action and not (_overruled_folders and _is_overruled(action[0])):
            _LIBC.sigaction(number, action, None)


@functools.cache
def _is_overruled(address: int | None) -> bool:
    place = (ctypes.c_char_p * 4)()  # A `Dl_info`, which starts with the library's path.
    found = _LIBC.dladdr(ctypes.c_void_p(address), place)
    return bool(found) and os.path.realpath(os.fsdecode(place[0] or b"")).startswith(tuple(_overruled_folders))


def _after_fork() -> None:
    """A child, such as a loader's worker, is inside no block, and SIGTERM must end it."""
    global _main_thread
    _main_thread = threading.get_ident()
    _blocks.clear()
    _pending.clear()
    _raised.clear()
    if _proxied:
        with DeferSignals():
            pass  # The end of an outermost block removes all proxies.
    if _unwrapped(_get_handler(SIGTERM)) is _raise_terminated:
        signal.signal(SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
