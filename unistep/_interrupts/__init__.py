"""Holds signals back while something is half-written. Nothing outside this package sets a handler.

Python runs a handler on the main thread, between any two instructions, and a handler can raise or save the run. So
inside one of these blocks each handler has a proxy, which keeps its signal until every enclosing block admits it.
On other threads the blocks do nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import compress
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from unistep._interrupts import handlers
from unistep._interrupts.handlers import get_handler

Handler = Callable[[int, FrameType | None], object]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _named(*names: str) -> list[int]:
    return [int(getattr(signal, name)) for name in names if hasattr(signal, name)]


SIGINT, SIGTERM = _named("SIGINT", "SIGTERM")
# A profiler's handler must see the line that is running.
_NUMBERS = sorted(set(map(int, signal.valid_signals())) - set(_named("SIGPROF", "SIGVTALRM")))
# What people and schedulers send to a job, as opposed to what concerns one process, such as a child's end.
JOB_SIGNALS = _named("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGURG")
_SECONDS_A_PRESS = 1.0  # A terminal and a launcher can both pass on one press of Ctrl-C.


class Terminated(BaseException):
    """SIGTERM has come inside `Terminable`, which ends the process when this reaches it."""


@dataclasses.dataclass
class _Pending:
    number: int
    handler: Handler
    count: int = 0
    at: float = 0.0  # When it last came.

    @property
    def is_second_ctrl_c(self) -> bool:
        return self.number == SIGINT and self.count > 1

    @property
    def only_raises(self) -> bool:
        return self.handler in (signal.default_int_handler, _terminate)


class _Proxy:
    """It does no harm to a program that keeps it as the previous handler, and calls it or sets it later."""

    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if get_handler(number) is not self:  # The program's new handler is passing the signal on.
            self.handler(number, frame)
            return
        pending = _pending.setdefault(number, _Pending(number, self.handler))
        # A block that lets nothing through is short, and leaves little to give up.
        pending.count += not pending.count or not _blocks or _blocks[-1].is_insistent
        pending.at = time.monotonic()
        if not _is_at_an_edge(frame):
            _run_admitted(frame)


_blocks: list[Uninterrupted] = []
_pending: dict[int, _Pending] = {}
_proxied: set[int] = set()
_edges: set[CodeType] = set()
_main = threading.main_thread().ident


def edge(function: _Function) -> _Function:
    """No handler runs inside this function, where an exception would leave a block open for ever."""
    _edges.add(function.__code__)
    return function


def _is_at_an_edge(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _run_admitted.__code__:
        if frame.f_code in _edges:
            return True
        frame = frame.f_back
    return False


class Uninterrupted:
    """A block for whose end all signals wait. Their handlers then run as they would have.

    With `insistent`, a second Ctrl-C is let through at once, for a block that can take long.
    """

    __slots__ = ("_depth", "is_insistent")

    def __init__(self, *, insistent: bool = False) -> None:
        self.is_insistent, self._depth = insistent, -1

    @edge
    def __enter__(self) -> None:
        if threading.get_ident() == _main:
            if self.is_insistent or not _blocks:  # A callback may have set a handler since the last long block began.
                _set_proxies()
            self._depth = len(_blocks)
            _blocks.append(self)

    @edge
    def __exit__(self, *_: object) -> None:
        if self._depth >= 0 and self in _blocks:
            del _blocks[self._depth :]
            try:
                if not _blocks:
                    _remove_proxies()
            finally:
                if _pending:
                    _run_admitted(sys._getframe(1))

    def admits(self, pending: _Pending) -> bool:
        return self.is_insistent and pending.is_second_ctrl_c

    def prepare_for(self, pending: _Pending, undo: contextlib.ExitStack) -> None:
        """Its handler is about to run inside this block."""


class Abortable(Uninterrupted):
    """A block that an exception leaves tidily, but in which no state can be saved.

    Ctrl-C and the SIGTERM of `Terminable` raise at once. The program's own handlers wait.
    """

    __slots__ = ("_aside",)

    def __init__(self) -> None:
        super().__init__(insistent=True)
        self._aside: Callable[[], AbstractContextManager[None]] | None = None

    def admits(self, pending: _Pending) -> bool:
        return self._aside is not None or pending.only_raises or pending.is_second_ctrl_c

    @contextlib.contextmanager
    def admitting(self, aside: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """In this part the program's handlers run too, each inside `aside()`, which makes the state fit to save."""
        try:
            self._aside = aside
            if self._depth >= 0 and _pending:
                _run_admitted(sys._getframe())
            yield
        finally:
            self._aside = None

    def prepare_for(self, pending: _Pending, undo: contextlib.ExitStack) -> None:
        if (aside := self._aside) is not None and not pending.only_raises:
            self._aside = None
            undo.callback(setattr, self, "_aside", aside)
            undo.enter_context(aside())


class Collective(Uninterrupted):
    """A block in which the job's signals wait for `run`, so that all ranks can run their handlers at one point.

    A second Ctrl-C, more than a second after the first, is the way out of a hang.
    """

    __slots__ = ("_first_press", "is_breaking_away")

    def __init__(self) -> None:
        super().__init__(insistent=True)
        self._first_press: float | None = None
        self.is_breaking_away = False

    def admits(self, pending: _Pending) -> bool:
        if pending.number == SIGINT:
            self._first_press = self._first_press or pending.at
            self.is_breaking_away |= pending.at - self._first_press > _SECONDS_A_PRESS
            return self.is_breaking_away
        return pending.number not in JOB_SIGNALS

    def waiting(self) -> int:
        """A bit for each of the job's signals that has come to this process."""
        if self._depth < 0 or not _pending:
            return 0
        return sum(1 << bit for bit, number in enumerate(JOB_SIGNALS) if number in _pending)

    def run(self, bits: int) -> None:
        """Run the handlers for what is `waiting` on any rank. A copy that comes late, while they run, is dropped."""
        for number in (number for bit, number in enumerate(JOB_SIGNALS) if bits >> bit & 1):
            handler = _unwrapped(get_handler(number)) if self._depth >= 0 else None
            if number == SIGINT:
                self._first_press = self._first_press or time.monotonic()
            try:
                if callable(handler):
                    handler(number, sys._getframe(1))
            finally:
                if self._depth >= 0:
                    _pending.pop(number, None)
        self._first_press = None  # The run goes on, so the next press is a first one.


class Terminable(Uninterrupted):
    """In this block SIGTERM raises `Terminated`, unless the program handles or ignores it. Leaving ends the process."""

    __slots__ = ("_restore",)
    has_come = False

    def __init__(self) -> None:
        super().__init__(insistent=True)
        self._restore = contextlib.ExitStack()

    @edge
    def __enter__(self) -> None:
        with Uninterrupted():
            self._restore.enter_context(in_place_of_default(SIGTERM, _Proxy(_terminate)))
        super().__enter__()

    @edge
    def __exit__(self, *raised: Any) -> None:
        with Uninterrupted():
            self._restore.close()
            is_outermost = not any(isinstance(block, Terminable) for block in _blocks[: max(self._depth, 0)])
            if isinstance(raised[1], Terminated) or (is_outermost and self._depth >= 0 and is_terminating()):
                _end_process(raised[1])
        super().__exit__()

    def admits(self, pending: _Pending) -> bool:
        # A scheduler ends a loader's workers too, and the handler that hears of that would raise in the save.
        if Terminable.has_come:
            return pending.is_second_ctrl_c
        return pending.handler is _terminate or not is_terminating()


def is_terminating() -> bool:
    """Whether SIGTERM has come inside `Terminable`, though it may still be held."""
    return Terminable.has_come or getattr(_pending.get(SIGTERM), "handler", None) is _terminate


def is_in_a_handler() -> bool:
    """Whether the caller runs in a signal's handler, which is known by being given the frame that it interrupts."""
    frame = sys._getframe(1)
    while (interrupted := frame.f_back) is not None:
        given = inspect.getargvalues(frame)
        rest = given.locals.get(given.varargs or "")
        arguments = [*map(given.locals.get, given.args), *(rest if isinstance(rest, tuple) else ())]
        if any(argument is interrupted for argument in arguments):
            return True
        frame = interrupted
    return False


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    if not any(isinstance(block, Terminable) for block in _blocks):
        _end_process(None)  # The program has kept this as the previous handler, and set it again.
    Terminable.has_come = True
    raise Terminated


def _end_process(error: BaseException | None) -> NoReturn:
    with contextlib.suppress(Exception):
        if isinstance(error, Exception):  # The save may have failed.
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(ValueError):  # Not on the main thread.
        if callable(get_handler(SIGTERM)):
            signal.signal(SIGTERM, signal.SIG_DFL)
    signal.raise_signal(SIGTERM)
    os._exit(128 + SIGTERM)  # A container's first process cannot be ended by a signal that it does not handle.


@contextlib.contextmanager
def in_place_of_default(number: int, handler: Handler) -> Iterator[None]:
    """Set a handler for the block, unless the program has one of its own or ignores the signal."""
    default = signal.default_int_handler if number == SIGINT else signal.SIG_DFL
    if threading.get_ident() != _main or get_handler(number) != default:
        yield
        return
    action = handlers.read_action(number)
    try:
        # A handler in C cannot pass a signal on to one that Python did not have, so only SIGINT's can stay.
        (handlers.swap if number == SIGINT else signal.signal)(number, handler)
        yield
    finally:
        if _unwrapped(get_handler(number)) == _unwrapped(handler):
            signal.signal(number, default)
            handlers.write_action(number, action)


def _run_admitted(frame: FrameType | None) -> None:
    for pending in list(_pending.values()):
        # Every block is asked, since one may be keeping time.
        answers = [block.admits(pending) for block in _blocks]
        if all(answers) and _pending.pop(pending.number, None) is not None:
            try:
                with contextlib.ExitStack() as undo:
                    for block in _blocks[::-1]:
                        block.prepare_for(pending, undo)
                    pending.handler(pending.number, frame)
            finally:
                _run_admitted(frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Proxy else handler


def _set_proxies() -> None:
    for number in compress(_NUMBERS, map(callable, map(get_handler, _NUMBERS))):
        if type(handler := get_handler(number)) is not _Proxy:
            _proxied.add(number)
            handlers.swap(number, _Proxy(handler))
        elif handlers.OVERRULED:
            handlers.swap(number, handler)


def _remove_proxies() -> None:
    while _proxied:
        if type(proxy := get_handler(number := _proxied.pop())) is _Proxy:
            handlers.swap(number, proxy.handler)


def _after_fork() -> None:
    """A child, such as a loader's worker, is in none of these blocks, and SIGTERM must end it."""
    global _main
    _main, Terminable.has_come = threading.get_ident(), False
    _blocks.clear()
    _pending.clear()
    _remove_proxies()
    if _unwrapped(get_handler(SIGTERM)) is _terminate:
        signal.signal(SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
