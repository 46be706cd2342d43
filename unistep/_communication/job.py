"""Sees to it that no process waits for ever: for a rank that has failed, one that has ended, or one that is stuck.

Engines cannot be interrupted while they wait, so a watchdog thread ends the process, and its launcher the rest.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unistep._utils.errors import CommunicationError, UnistepError
from unistep.backends._transport import Transport

_TICK = 0.25
# In seconds: how long a call waits before the board is read, and a failed process before it takes the others down.
_PATIENCE, _GRACE = 1.0, 2.0
_NEIGHBOURS = 4  # One rank that notices is enough to end the job, so each reads only a few notes.


class _Wait(NamedTuple):
    since: float
    timeout: float
    label: str
    thread: int
    transport: Transport | None = None
    peer: int | None = None


class Job:
    """This process's part in the job, over all of its communicators."""

    def __init__(self) -> None:
        self._waits: dict[int, _Wait] = {}
        # The calls begun, by group and by the process sent to or received from. None stands for all.
        self._begun: collections.Counter[tuple[str, int | None]] = collections.Counter()
        self._worlds: dict[str, Transport] = {}
        self._threads: list[threading.Thread] = []
        self._ended, self._process, self._failure = threading.Event(), os.getpid(), ""

    def join(self, transport: Transport, meet_at_exit: Callable[[], None]) -> None:
        """An engine's first group is all of the job, wherever the engine has a board or meets at exit."""
        self._start()
        if transport.engine not in self._worlds:
            self._worlds[transport.engine] = transport
            # Last in, first out: this must run before the engine's own clean-up.
            atexit.register(self._leave, transport, meet_at_exit)

    def call(self, transport: Transport, label: str, peer: int | None, method: Callable[..., Any], *given: Any) -> Any:
        """A call to the engine, with one rank or with all."""
        if transport.size == 1:
            return method(*given)
        if self._failure:
            raise CommunicationError(f"{label} cannot run. {self._failure}")
        peer, thread = None if peer is None else transport.members[peer], threading.get_ident()
        self._begun[transport.name, peer] += 1
        self._waits[thread] = _Wait(time.monotonic(), transport.timeout, label, thread, transport, peer)
        try:
            return method(*given)
        except UnistepError:
            raise
        except Exception as error:
            raise self.fail(
                f"The {transport.engine} engine failed in {label} on rank {transport.rank}, most likely because "
                f"another rank has ended or failed: {error}"
            ) from error
        finally:
            del self._waits[thread]

    def fail(self, message: str) -> CommunicationError:
        """Refuse all later calls: an engine that has lost its place can give rubbish without a word."""
        self._failure = f"An earlier call failed: {message}"
        return CommunicationError(message)

    @contextlib.contextmanager
    def connecting(self, timeout: float, label: str = "connect()") -> Iterator[None]:
        self._start()
        thread = threading.get_ident()
        self._waits[thread] = _Wait(time.monotonic(), timeout, label, thread)
        try:
            yield
        finally:
            del self._waits[thread]

    def _start(self) -> None:
        if not self._threads:
            # Reading the board can block too, so it does not share the thread that keeps the time.
            for check in (self._check_time, self._check_notes):
                self._threads.append(threading.Thread(target=self._watch, args=(check,), name="unistep", daemon=True))
                self._threads[-1].start()
            self._process = os.getpid()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self._failure = "This process is a fork of the one that connected, and only that one can communicate."

    def _watch(self, check: Callable[[_Wait], None]) -> None:
        while not self._ended.wait(_TICK):
            list(map(check, list(self._waits.values())))  # A loop's variable would keep the last group alive.

    def _check_time(self, wait: _Wait) -> None:
        if time.monotonic() - wait.since > wait.timeout:
            whom = "the other ranks" if wait.peer is None else f"rank {wait.peer}"
            advice = "If a rank can rightly take so long, pass a larger timeout to connect()."
            self._end(wait, f"has waited {wait.timeout:g} s for {whom} in {wait.label}. {advice}")

    def _check_notes(self, wait: _Wait) -> None:
        group = wait.transport
        if group is None or group.board is None or time.monotonic() - wait.since < _PATIENCE:
            return
        others = [*group.members[group.rank + 1 :], *group.members[: group.rank]]
        for process in others[:_NEIGHBOURS] if wait.peer is None else [wait.peer]:
            try:
                note = group.board.read(process)
            except Exception:  # The process that held the board has gone, which the engine reports by itself.
                return
            if note is None:
                continue
            failed, counts = json.loads(note)
            key = [group.name, None if wait.peer is None else group.members[group.rank]]
            theirs = next((count for *each, count in counts if each == key), 0)
            # It may have done its part of this call, and ended while the data is still on its way.
            if theirs < self._begun[group.name, wait.peer] and self._waits.get(wait.thread) is wait:
                self._end(
                    wait, f"waits in {wait.label} for rank {process}, which has {'failed' if failed else 'ended'}."
                )

    def _end(self, wait: _Wait, reason: str) -> None:
        threading.Timer(_GRACE, os._exit, (1,)).start()  # In case what follows blocks.
        try:
            frame = sys._current_frames().get(wait.thread)
            stack = "".join(traceback.format_stack(frame)) if frame else ""
            who = f"Rank {wait.transport.members[wait.transport.rank]}" if wait.transport else "This process"
            sys.stderr.write(f"{stack}unistep.CommunicationError: {who} {reason} Ending the job.\n")
            sys.stderr.flush()
            sys.stdout.flush()
            for world in self._worlds.values():
                self._post(world, failed=True)
                time.sleep(_TICK)  # A launcher drops the output that it has not yet passed on.
                world.abort()
        finally:
            os._exit(1)

    def _post(self, world: Transport, failed: bool) -> None:
        if world.board is not None:
            world.board.post(json.dumps([failed, [[*key, count] for key, count in list(self._begun.items())]]))

    def _leave(self, world: Transport, meet: Callable[[], None]) -> None:
        if os.getpid() != self._process:
            return
        # A thread that is inside an engine when the interpreter stops would abort the process.
        self._ended.set()
        for thread in self._threads:
            thread.join(_GRACE)
        failed = bool(self._failure) or _has_raised()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # An error here means that the others have gone or have been told, and each reports its own.
        try:
            with contextlib.suppress(Exception):
                self._post(world, failed)
                if world.board is not None:
                    # Ranks that fail alike get the time to say so before the first of them ends the job.
                    _await_notes(world, time.monotonic() + (_GRACE if failed else math.inf))
                elif world.meets_at_exit and not failed:
                    meet()
        except KeyboardInterrupt:  # Some launchers send it when they have lost a rank. Python would exit with 0.
            os._exit(1)
        world.leave(failed)


def _await_notes(world: Transport, deadline: float) -> None:
    """One process holds the board, and some engines take any that leaves early for dead."""
    assert world.board is not None
    start = time.monotonic()
    for process in world.members:
        while (note := world.board.read(process)) is None and time.monotonic() < deadline:
            time.sleep(min((time.monotonic() - start) / 10, _TICK))
        if note is not None and json.loads(note)[0]:
            deadline = min(deadline, time.monotonic() + _GRACE)


def _has_raised() -> bool:
    """Whether an exception has ended the program. Frameworks replace sys.excepthook, so ours might not be called."""
    last = getattr(sys, "last_traceback", None)
    if last is None or hasattr(sys, "ps1"):
        return False
    # Extensions print errors that they go on to survive, as MindSpore does under NumPy 2, and that sets it too.
    return last.tb_frame.f_back is None and last.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")


JOB = Job()
