"""The watchdog, which ends the job when this process waits for a rank that has failed, exited or hung.

A communication library cannot be interrupted while it waits, so a background thread ends this process, and the
launcher then ends the others. Two checks run on every call that is waiting:

- its timeout;
- the store, where each process posts an exit record as it ends: whether it failed, and how many calls it made in each
  group. A peer that exited after fewer calls than this process has begun will never make the current one.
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
from unistep.backends._capabilities.transport import ExitStore, Transport

_POLL_SECONDS = 0.25
_SECONDS_BEFORE_STORE = 1.0  # How long a call waits before the store is read.
_GRACE_SECONDS = 2.0  # How long a failed process waits before it takes the others down.
_PEERS_WATCHED = 4  # One rank that notices is enough to end the job, so each rank reads only a few records.


class _PendingCall(NamedTuple):
    since: float
    timeout: float
    label: str
    thread: int
    transport: Transport | None = None  # None while connecting.
    peer: int | None = None  # The global rank of the other end of a send or a receive. None for a collective.


class Watchdog:
    """There is one in a process, for all of its groups."""

    def __init__(self) -> None:
        self._pending: dict[int, _PendingCall] = {}  # By thread.
        self._calls: collections.Counter[tuple[str, int | None]] = collections.Counter()  # By group name and peer.
        self._worlds: dict[str, Transport] = {}  # By engine, the group of all processes.
        self._threads: list[threading.Thread] = []
        self._stopped, self._pid, self._failure = threading.Event(), os.getpid(), ""

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def register(self, transport: Transport, barrier_at_exit: Callable[[], None]) -> None:
        """Watch a new group. An engine's first group is its world, through which this process reports its exit."""
        self._start()
        if transport.engine not in self._worlds:
            self._worlds[transport.engine] = transport
            # Exit handlers run last in, first out, so this one runs before the library's own clean-up.
            atexit.register(self._at_exit, transport, barrier_at_exit)

    def call(self, transport: Transport, label: str, peer: int | None, method: Callable[..., Any], *args: Any) -> Any:
        """Call a transport's method under watch. `peer` is the other rank of a send or a receive."""
        if transport.size == 1:
            return method(*args)
        if self._failure:
            raise CommunicationError(f"{label} cannot run. {self._failure}")
        peer, thread = None if peer is None else transport.members[peer], threading.get_ident()
        self._calls[transport.name, peer] += 1
        self._pending[thread] = _PendingCall(time.monotonic(), transport.timeout, label, thread, transport, peer)
        try:
            return method(*args)
        except UnistepError:
            raise
        except Exception as error:
            raise self.fail(
                f"The {transport.engine} engine failed in {label} on rank {transport.rank}, most likely because "
                f"another rank has ended or failed: {error}"
            ) from error
        finally:
            del self._pending[thread]

    @contextlib.contextmanager
    def connecting(self, timeout: float, label: str = "connect()") -> Iterator[None]:
        """Apply a timeout to a block in which no group exists yet."""
        self._start()
        thread = threading.get_ident()
        self._pending[thread] = _PendingCall(time.monotonic(), timeout, label, thread)
        try:
            yield
        finally:
            del self._pending[thread]

    def fail(self, message: str) -> CommunicationError:
        """The error to raise. All later calls are refused, since after a failed call they could return garbage."""
        self._failure = f"An earlier call failed: {message}"
        return CommunicationError(message)

    def _start(self) -> None:
        if not self._threads:
            # Reading the store can block, so the timeout has a thread of its own.
            for check in (self._check_timeout, self._check_peers):
                self._threads.append(threading.Thread(target=self._poll, args=(check,), name="unistep", daemon=True))
                self._threads[-1].start()
            self._pid = os.getpid()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._failure = "This process is a fork of the one that connected, and only that one can communicate."

    def _poll(self, check: Callable[[_PendingCall], None]) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            list(map(check, list(self._pending.values())))  # A loop variable would keep the last group alive.

    def _check_timeout(self, call: _PendingCall) -> None:
        if time.monotonic() - call.since > call.timeout:
            whom = "the other ranks" if call.peer is None else f"rank {call.peer}"
            advice = "If a rank can rightly take so long, pass a larger timeout to connect()."
            self._abort(call, f"has waited {call.timeout:g} s for {whom} in {call.label}. {advice}")

    def _check_peers(self, call: _PendingCall) -> None:
        group = call.transport
        if group is None or group.store is None or time.monotonic() - call.since < _SECONDS_BEFORE_STORE:
            return
        others = [*group.members[group.rank + 1 :], *group.members[: group.rank]]
        for process in others[:_PEERS_WATCHED] if call.peer is None else [call.peer]:
            try:
                record = group.store.read(process)
            except Exception:  # The process that hosts the store has gone, which the library reports by itself.
                return
            if record is None:
                continue
            failed, counts = json.loads(record)
            key = [group.name, None if call.peer is None else group.process]
            made = next((count for *each, count in counts if each == key), 0)
            # The peer may have done its part of this call, and exited while the data is still on its way.
            if made < self._calls[group.name, call.peer] and self._pending.get(call.thread) is call:
                fate = "failed" if failed else "ended"
                self._abort(call, f"waits in {call.label} for rank {process}, which has {fate}.")

    def _abort(self, call: _PendingCall, reason: str) -> None:
        threading.Timer(_GRACE_SECONDS, os._exit, (1,)).start()  # In case what follows blocks.
        try:
            frame = sys._current_frames().get(call.thread)  # noqa: SLF001
            stack = "".join(traceback.format_stack(frame)) if frame else ""
            who = f"Rank {call.transport.process}" if call.transport else "This process"
            sys.stderr.write(f"{stack}unistep.CommunicationError: {who} {reason} Ending the job.\n")
            sys.stderr.flush()
            sys.stdout.flush()
            for world in self._worlds.values():
                self._post_exit_record(world, failed=True)
                time.sleep(_POLL_SECONDS)  # A launcher drops the output that it has not yet forwarded.
                world.abort()
        finally:
            os._exit(1)

    def _post_exit_record(self, world: Transport, failed: bool) -> None:
        if world.store is not None:
            counts = [[*key, count] for key, count in list(self._calls.items())]
            world.store.post(world.process, json.dumps([failed, counts]))

    def _at_exit(self, world: Transport, barrier: Callable[[], None]) -> None:
        if os.getpid() != self._pid:
            return
        # A thread that is inside the library when the interpreter stops would abort the process.
        self._stopped.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)
        failed = self.has_failed or _program_has_raised()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        try:
            # An error here means that the other ranks have gone or have been told, and each reports its own.
            with contextlib.suppress(Exception):
                self._post_exit_record(world, failed)
                if world.store is not None:
                    # Ranks that fail for the same reason get the time to print it before the first one ends the job.
                    _wait_for_exits(world, world.store, time.monotonic() + (_GRACE_SECONDS if failed else math.inf))
                elif world.needs_exit_barrier and not failed:
                    barrier()
        except KeyboardInterrupt:  # Some launchers send SIGINT when they have lost a rank. Python would exit with 0.
            os._exit(1)
        world.shutdown(failed)


def _wait_for_exits(world: Transport, store: ExitStore, deadline: float) -> None:
    """No process may leave early: one of them hosts the store, and some libraries take an early exit for a crash."""
    start = time.monotonic()
    for process in world.members:
        while (record := store.read(process)) is None and time.monotonic() < deadline:
            time.sleep(min((time.monotonic() - start) / 10, _POLL_SECONDS))
        if record is not None and json.loads(record)[0]:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _program_has_raised() -> bool:
    """Whether an exception has ended the program. Frameworks replace `sys.excepthook`, so a hook cannot tell."""
    last = getattr(sys, "last_traceback", None)
    if last is None or hasattr(sys, "ps1"):
        return False
    # An extension that prints an error and carries on sets `last_traceback` too, as MindSpore does under NumPy 2.
    return last.tb_frame.f_back is None and last.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")


WATCHDOG = Watchdog()
