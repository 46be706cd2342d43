"""The callbacks that write files."""

from __future__ import annotations

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from unistep._checkpoint.file import is_checkpoint
from unistep._model.destinations import Destination
from unistep._model.run import Callback, Run
from unistep._recording.log import is_log
from unistep._utils import checks, files
from unistep._utils.errors import InvalidValueError, printable
from unistep._utils.files import as_path, named_os_errors
from unistep.callbacks._monitor import Monitor


class Checkpoint(Callback):
    """Saves the run for `train(..., resume=path)`: after every epoch by default, at its end, on Ctrl-C and SIGTERM.

    Args:
        path: `{epoch}` and `{batches}` in it stand for the numbers finished. Without them, each file replaces the
            last. Its folder is made if need be.
        every_epochs: Save after every so many epochs.
        every_batches: Save after every so many batches, counted from the run's start.
        best: A figure's name, such as "val_loss". Save only after the epochs in which it is the best so far.
        mode: For `best`: "min" or "max". The loss and the built-in metrics need none.
    """

    _turn, _leaves_schedules_alone = 2, True  # Last, to see whether another has stopped the run.

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_epochs: int | None = None,
        every_batches: int | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self._path = str(as_path(path))
        try:
            self._path.format(epoch=0, batches=0)
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InvalidValueError(
                f"Checkpoint: the path {self._path!r} can hold only {{epoch}} and {{batches}}. Double any other brace."
            ) from error
        self._epochs = None if every_epochs is None else checks.integer("every_epochs", every_epochs, at_least=1)
        self._batches = None if every_batches is None else checks.integer("every_batches", every_batches, at_least=1)
        if best is not None and (self._epochs or self._batches):
            raise InvalidValueError("Checkpoint saves either the best epochs or at intervals. Use one for each.")
        if best is None and mode is not None:
            raise InvalidValueError("Checkpoint: mode says which way `best` improves. Pass best, or leave mode out.")
        self._monitor = None if best is None else Monitor("Checkpoint", best, mode)
        self._saves_on_interrupt = best is None
        if best is not None:
            self._turn = 1  # A checkpoint that knows of a new best must not be written before that best is.
        elif self._batches is None:
            self._epochs = self._epochs or 1

    def on_train_begin(self, run: Run) -> None:
        if self._monitor is not None and not run.resumed:
            self._monitor.best = None

    def on_epoch_begin(self, run: Run) -> None:
        if run.stopping:
            self._on_stop(run)

    def on_batch_end(self, run: Run) -> None:
        if self._monitor is None and (run.stopping or _is_due(run.batches, self._batches)):
            self._save(run)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        if self._monitor is not None:
            if self._monitor.improves(run, logs):
                self._save(run)
        elif run.stopping or run.epoch == run.n_epoch or _is_due(run.epoch, self._epochs):
            self._save(run)

    def on_interrupt(self, run: Run) -> None:
        self._on_stop(run)

    def _on_stop(self, run: Run) -> None:
        if self._monitor is None and run.batches:
            self._save(run)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._monitor is None else {"best": self._monitor.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._monitor is not None:
            self._monitor.best = state["best"]

    def _save(self, run: Run) -> None:
        run.save(self._path.format(epoch=run.epoch, batches=run.batches))

    def _check(self, run: Run) -> None:
        if self._monitor is not None:
            self._monitor.mode(run)
        if not run.rank:
            self._destination().make_folders()

    def _destination(self) -> Destination:
        best = f", best={self._monitor.name!r}" if self._monitor else ""
        return Destination.of_template(f"Checkpoint({self._path!r}{best})", self._path)

    def _key(self) -> str:
        return f"{type(self).__name__}({self._monitor.name if self._monitor else ''})"


class CSVLog(Callback):
    """Keeps the history in a CSV file, a row for each epoch.

    The file is written anew from the history as `train` starts. So after a resume it has each of the checkpoint's
    epochs once, and none that came later.
    """

    _leaves_schedules_alone = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = as_path(path)

    def on_train_begin(self, run: Run) -> None:
        if run.rank:
            return
        self._written = run.epoch
        self._names = list(dict.fromkeys([*run.names, *run.history]))
        self._write_anew(run)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        if run.rank or run.epoch <= self._written:  # A run that was saved in this event is told of it on resuming.
            return
        with contextlib.suppress(OSError):  # The mounts of object stores cannot add to a file that has been closed.
            if self._path.stat().st_size == self._size:  # Otherwise an editor has saved it.
                with open(self._path, "ab") as file:
                    self._size += file.write(self._lines([logs]))
                return
        self._write_anew(run)

    def _write_anew(self, run: Run) -> None:
        with named_os_errors(f"Could not write {self._path}"), files.atomic_write(self._path) as file:
            self._size: int = file.write(self._lines([{n: _heading(n) for n in self._names}, *run.history.rows]))

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._names, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    def _check(self, run: Run) -> None:
        if run.rank:
            return
        self._destination().make_folders()
        if self._path.exists():
            with named_os_errors(f"Cannot write {self._path}"), open(self._path, "rb") as file:
                first = file.read(256)
            if kind := "a checkpoint" if is_checkpoint(first) else "a log of step.record" if is_log(first) else "":
                raise InvalidValueError(f"CSVLog would overwrite {self._path}, which is {kind}. Choose another path.")

    def _destination(self) -> Destination:
        return Destination(f"CSVLog({str(self._path)!r})", str(self._path))


def _heading(name: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula, unless an apostrophe comes first."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)


def _is_due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
