"""Callbacks, and what they see of a run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from unistep import _networks
from unistep._model.destinations import Destination
from unistep._model.history import History
from unistep._utils.errors import InvalidTypeError, type_name
from unistep._utils.files import as_path
from unistep.schedules import Schedule

if TYPE_CHECKING:
    from unistep._distributed.communicator import Communicator
    from unistep._model.model import Model
    from unistep._model.progress import Progress


class Run:
    """One call of `Model.train`, as its callbacks see it."""

    __slots__ = ("_averaged", "_progress", "_saves", "_stopping", "model", "n_epoch", "names", "resumed")

    def __init__(
        self, model: Model, progress: Progress, n_epoch: int, names: Sequence[str], resumed: bool, averaged: bool
    ) -> None:
        self.model, self.n_epoch, self.resumed = model, n_epoch, resumed
        self.names = tuple(names)  # Those of each epoch's figures.
        self._progress, self._averaged, self._stopping = progress, averaged, False
        self._saves: list[Path] = []

    @property
    def comm(self) -> Communicator:
        """The processes that make the run. Without `comm=`, it is this one alone."""
        return self.model._network.team.comm

    @property
    def rank(self) -> int:
        """This process's number in `comm`."""
        return self.comm.rank

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self._progress.history._rows)

    @property
    def batch(self) -> int:
        """The number of finished batches in the epoch that is under way."""
        return self._progress.batch

    @property
    def batches(self) -> int:
        """The number of finished batches in all epochs."""
        return self._progress.batches

    @property
    def history(self) -> History:
        """The figures of the finished epochs."""
        return self._progress.history

    @property
    def stopping(self) -> bool:
        """Whether `stop` has been called."""
        return self._stopping

    def stop(self) -> None:
        """Have `train` return before the next batch, on all ranks."""
        self._stopping = True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Have a checkpoint written as soon as every callback has seen this event, so that it holds all their work.

        One rank may ask alone. Rank 0 writes the file.
        """
        self._saves.append(as_path(path))

    def _waiting_schedules(self) -> list[Schedule]:
        """The rates of the optimizer and of its groups that move only when they are stepped, each once."""
        optimizer = self.model.step.optimizer
        rates = [getattr(owner, "lr", None) for owner in (optimizer, *optimizer.groups)]
        return list({id(rate): rate for rate in rates if isinstance(rate, Schedule) and rate._moving(None)}.values())


class Callback:
    """Override the events that you need. Signals wait for them, except for a second Ctrl-C."""

    _turn: int = 0  # Those with a higher one are called later, wherever they are in the list.
    _leaves_schedules_alone: ClassVar[bool] = False
    _saves_on_interrupt = False  # Which makes it worth handling SIGTERM.

    def on_train_begin(self, run: Run) -> None:
        """If `run.resumed`, `load_state_dict` has been called."""

    def on_epoch_begin(self, run: Run) -> None:
        """Once for each epoch, even one that is resumed in its middle."""

    def on_batch_end(self, run: Run) -> None:
        """`run.model.step.last` says what the batch did."""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        """`logs` is the history's new row."""

    def on_train_end(self, run: Run) -> None:
        """After the last epoch, or after `run.stop()`."""

    def on_interrupt(self, run: Run) -> None:
        """In the place of `on_train_end`, after Ctrl-C or, beside a `Checkpoint`, SIGTERM. That then takes effect."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold: numbers, text and NumPy arrays, in lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def _check(self, run: Run) -> None:
        """Refuse a run before anything has been loaded or written."""

    def _destination(self) -> Destination | None:
        """Where it writes."""
        return None

    def _on_stop(self, run: Run) -> None:
        """The ranks have agreed to stop, which this one may not have known during the event."""

    def _may_step(self, schedule: Schedule) -> bool:
        return not self._leaves_schedules_alone

    def _key(self) -> str:
        """What matches it with its saved state, along with its place among those that have the same."""
        return type(self).__name__


def by_key(callbacks: Any) -> dict[str, Callback]:
    """In the order in which they are called."""
    listed = [] if callbacks is None else callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    for index, callback in enumerate(listed):
        if not isinstance(callback, Callback):
            found = f"the class {callback.__name__}" if isinstance(callback, type) else type_name(callback)
            raise InvalidTypeError(f"A callback must be an instance of unistep.callbacks.Callback, not {found}.")
        if any(callback is other for other in listed[:index]):
            raise InvalidTypeError(f"One {type(callback).__name__} is listed twice among the callbacks.")
    keyed: dict[str, Callback] = {}
    for callback in sorted(listed, key=lambda callback: callback._turn):
        keyed[_networks.free_name(callback._key(), keyed)] = callback
    return keyed
