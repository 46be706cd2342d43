"""Sends the loop's events to the callbacks, and has all ranks act on what any of them requests."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from unistep._model.aggregation import MetricAggregator
from unistep._model.checkpointing import RunState
from unistep._model.network import Network
from unistep._model.output_paths import prepare_folder
from unistep._model.signals import Flags

ON_STOP = "on_stop"  # An internal event: the ranks have agreed to stop, which this one may not have known earlier.
_MID_RUN = ("on_epoch_begin", "on_batch_end", "on_epoch_end")
_SAVE = "run.save()"


@dataclasses.dataclass
class RunContext:
    """One call of `Model.train`: what the loop and the callbacks share. `Run` is its public view."""

    network: Network
    metrics: MetricAggregator
    state: RunState
    n_epoch: int
    names: tuple[str, ...]  # The history's columns.
    averaged: bool
    resumed: bool
    # Requests from callbacks, signal handlers and threads:
    stopping: bool = False
    save_requests: list[Path] = dataclasses.field(default_factory=list)


class EventDispatcher:
    """Its methods are collective, and are called inside the lock's critical section.

    Args:
        listeners: By each callback's key, in calling order, a function that gives it an event.
        save: Writes a checkpoint.
    """

    def __init__(
        self, run: RunContext, listeners: Mapping[str, Callable[[str], None]], save: Callable[[Path], None]
    ) -> None:
        self._run, self._state, self._listeners, self._save = run, run.state, listeners, save
        self._group, self._signals, self._lock = run.network.group, run.network.signals, run.network.lock
        self.has_stopped = False  # Whether all ranks have agreed to stop.

    def post(self, event: str) -> None:
        """Record an event for `deliver`. A checkpoint saved in between lists the callbacks that still need it."""
        self._state.event, self._state.pending_callbacks = event, list(self._listeners)

    def deliver(self) -> None:
        pending = self._state.pending_callbacks
        pending[:] = [key for key in self._listeners if key in pending]
        self.emit(self._state.event, (pending.pop(0) for _ in range(len(pending))))

    def resume(self) -> None:
        """Emit `on_train_begin`, and finish the event during which the run was saved."""
        run, state = self._run, self._state

        def keys() -> Iterator[str]:
            for key in self._listeners:
                # If the run was saved before this callback had seen it begin, the run is new to the callback.
                run.resumed = not (state.event == "on_train_begin" and key in state.pending_callbacks)
                if not run.resumed:
                    state.pending_callbacks.remove(key)
                yield key
            run.resumed = True

        self.emit("on_train_begin", keys())
        if any(self._group.all_gather_object("a resume", state.event in _MID_RUN and bool(state.pending_callbacks))):
            self.deliver()

    def emit(self, event: str, keys: Iterable[str] | None = None) -> None:
        """Call the callbacks, or those of `keys`, and act on their requests. Without any, it costs one message."""
        saves: dict[str, list[Path]] = {}
        with self._group.sharing_errors(event):
            self._notify(event, self._listeners if keys is None else keys, saves)
        self._act_on_requests(event, saves)
        if event != "on_interrupt" and self._signals.are_due:
            self._signals.run_handlers()
            self._act_on_requests(event, {})

    @property
    def has_late_requests(self) -> bool:
        """Whether a handler or a thread has made a request since the last event. Several ranks wait for the next."""
        run = self._run
        return self._group.size == 1 and bool(run.save_requests or (run.stopping and not self.has_stopped))

    def act_on_late_requests(self) -> None:
        self._act_on_requests(self._state.event, {})

    def _notify(self, event: str, keys: Iterable[str], saves: dict[str, list[Path]]) -> None:
        errors: list[Exception] = []
        for key in keys:
            try:
                with self._lock.running(f"{key}.{event}"):
                    self._listeners[key](event)
            except KeyboardInterrupt:
                if not self._signals.defer_interrupt():
                    raise
            except Exception as error:
                if self._group.size == 1 or self._group.is_out_of_sync(error):
                    raise
                errors.append(error)  # The other ranks run the later callbacks, which may step a schedule.
            finally:
                self._take_save_requests(key, saves)
        if errors:
            del errors[1:]
            raise errors.pop()  # Left in the list, it would form a reference cycle with this frame.

    def _take_save_requests(self, key: str, saves: dict[str, list[Path]]) -> None:
        while self._run.save_requests:
            saves.setdefault(key, []).append(self._run.save_requests.pop(0))

    def _act_on_requests(self, event: str, saves: dict[str, list[Path]]) -> None:
        run = self._run
        self._take_save_requests("", saves)
        wanted = self._signals.any_rank(event, Flags(run.stopping, bool(saves), run.metrics.is_buffer_full))
        if wanted.gather_outputs:
            run.metrics.gather_outputs()
        if stops_now := wanted.stop and not self.has_stopped:
            self.has_stopped = run.stopping = True
            if event in _MID_RUN:
                self._notify(ON_STOP, self._listeners, saves)
        if stops_now or wanted.save:
            self._save_all(saves)

    def _save_all(self, saves: dict[str, list[Path]]) -> None:
        """If a callback asks on several ranks, the lowest rank's paths count: they can differ, as by a timestamp."""
        agreed: dict[str, list[Path]] = {}
        for of_rank in self._group.all_gather_object(_SAVE, saves):
            agreed |= {key: paths for key, paths in of_rank.items() if key not in agreed}
        for path in dict.fromkeys(path for paths in agreed.values() for path in paths):
            with self._group.together(_SAVE):
                if self._group.rank == 0:
                    prepare_folder(path)
            self._save(path)
