"""Callbacks for `Model.train`: checkpoints, early stopping, a CSV log and the stepping of schedules."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from unistep._checkpoint.file import is_checkpoint
from unistep._model import weights
from unistep._model.model import Callback, CallbackSpec, Run, context_of, manual_schedules
from unistep._model.output_paths import OutputPath
from unistep._recording.log import first_bytes, is_log
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, printable, type_name
from unistep._utils.files import as_path, atomic_write, named_os_errors
from unistep.schedules import ReduceOnPlateau, Schedule
from unistep.schedules._base import nested_schedules, step_together, takes_metric

__all__ = ["CSVLog", "Callback", "Checkpoint", "EarlyStop", "Plateau", "Run", "StepSchedule"]


class Checkpoint(Callback):
    """Saves the run for `train(..., resume=path)`: after every epoch by default, at its end, on Ctrl-C and SIGTERM.

    Args:
        path: `{epoch}` and `{batches}` in it stand for the numbers finished. Without them, each file replaces the
            last. Its folder is made if need be.
        every_epochs: Save after every so many epochs.
        every_batches: Save after every so many batches, counted from the run's start.
        best: A name in the history, such as "val_loss". Save only after the epochs in which it is the best so far.
        mode: For `best`: "min" or "max". The loss and the built-in metrics need none.
    """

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
        self._monitor = None if best is None else _Monitor("Checkpoint", best, mode)
        if best is None and self._batches is None:
            self._epochs = self._epochs or 1

    def on_train_begin(self, run: Run) -> None:
        if self._monitor is not None and not run.resumed:
            self._monitor.best = None

    def on_epoch_begin(self, run: Run) -> None:
        if run.stopping:
            self._save_on_exit(run)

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
        self._save_on_exit(run)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._monitor is None else {"best": self._monitor.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._monitor is not None:
            self._monitor.best = state["best"]

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        """Checkpoints are called last, to see whether another callback has stopped the run.

        One with `best` comes before the others, so that no file records a new best before that has been written.
        """
        kind = type(self).__name__
        if self._monitor is None:
            output = OutputPath.from_template(f"Checkpoint({self._path!r})", self._path)
            return CallbackSpec(f"{kind}()", 2, output, saves_on_interrupt=True, on_stop=self._save_on_exit)
        self._monitor.mode(run)
        output = OutputPath.from_template(f"Checkpoint({self._path!r}, best={self._monitor.name!r})", self._path)
        return CallbackSpec(f"{kind}({self._monitor.name})", 1, output)

    def _save_on_exit(self, run: Run) -> None:
        if self._monitor is None and run.batches:
            self._save(run)

    def _save(self, run: Run) -> None:
        run.save(self._path.format(epoch=run.epoch, batches=run.batches))


class EarlyStop(Callback):
    """Stops the run once `monitor` has stopped improving.

    Args:
        monitor: A name in the history.
        patience: Stop after this many epochs in a row without an improvement.
        min_delta: An improvement must beat the best value by more than this.
        mode: "min" or "max". The loss and the built-in metrics need none.
        restore_best: When `train` returns, give the network the weights and buffers that the best epoch was
            evaluated with. A copy of them is kept on the host, and in checkpoints.
    """

    _best_epoch: int | None
    _weights: dict[str, Any]

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        restore_best: bool = False,
    ) -> None:
        self._monitor = _Monitor("EarlyStop", monitor, mode, min_delta)
        self._patience = checks.integer("patience", patience, at_least=1)
        self._restores = checks.flag("restore_best", restore_best)
        self._reset()

    @property
    def best(self) -> float | None:
        """The best value of `monitor` so far, or None before there is one."""
        return self._monitor.best

    @property
    def best_epoch(self) -> int | None:
        """The epoch that gave `best`."""
        return self._best_epoch

    def on_train_begin(self, run: Run) -> None:
        if not run.resumed:
            self._reset()
        elif self._waited >= self._patience:
            run.stop()

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        if self._monitor.improves(run, logs):
            self._best_epoch, self._waited, self._weights = run.epoch, 0, {}  # Frees the old copy before the new.
            if self._restores:
                context = context_of(run)
                self._weights = weights.snapshot(context.network, context.averaged)
        else:
            self._waited += 1
            if self._waited >= self._patience:
                run.stop()

    def on_train_end(self, run: Run) -> None:
        if self._restores and self._weights:
            weights.restore(context_of(run).network, self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self._best_epoch, "waited": self._waited, "weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._monitor.best, self._best_epoch = state["best"], state["best_epoch"]
        self._waited, self._weights = state["waited"], state["weights"]

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        self._monitor.mode(run)
        return CallbackSpec(f"{type(self).__name__}({self._monitor.name}{', restore_best' * self._restores})")

    def _reset(self) -> None:
        self._monitor.best, self._best_epoch, self._waited, self._weights = None, None, 0, {}


class CSVLog(Callback):
    """Keeps the history in a CSV file, with a row for each epoch.

    `train` rewrites the file from the history as it starts. So after a resume it has each of the checkpoint's epochs
    once, and none that came later.

    Args:
        path: The file. Its folder is made if need be. A checkpoint or a log of `step.record` is never overwritten.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = as_path(path)

    def on_train_begin(self, run: Run) -> None:
        if run.rank:
            return
        self._written = run.epoch
        self._names = list(dict.fromkeys([*run.names, *run.history]))
        self._rewrite(run)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        if run.rank or run.epoch <= self._written:  # A run that was saved during this event gets it again on resuming.
            return
        with contextlib.suppress(OSError):  # A mounted object store cannot append to a file.
            if self._path.stat().st_size == self._size:  # Otherwise something else, such as an editor, has written it.
                with open(self._path, "ab") as file:
                    self._size += file.write(self._lines([logs]))
                return
        self._rewrite(run)

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        with named_os_errors(f"Cannot write {self._path}"):
            first = first_bytes(self._path) if run.rank == 0 and self._path.is_file() else b""
        if kind := "a checkpoint" if is_checkpoint(first) else "a log of step.record" if is_log(first) else "":
            raise InvalidValueError(f"CSVLog would overwrite {self._path}, which is {kind}. Choose another path.")
        return CallbackSpec(type(self).__name__, output=OutputPath(f"CSVLog({str(self._path)!r})", str(self._path)))

    def _rewrite(self, run: Run) -> None:
        with named_os_errors(f"Could not write {self._path}"), atomic_write(self._path) as file:
            self._size: int = file.write(self._lines([{n: _heading(n) for n in self._names}, *run.history.rows]))

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._names, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()


class StepSchedule(Callback):
    """Steps the `Manual` schedules of the optimizer and its groups after each epoch, so that they count epochs."""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        step_together(filter(_takes_no_metric, manual_schedules(run)), math.nan)

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        if not (schedules := manual_schedules(run)):
            rate = run.model.step.optimizer.lr
            raise InvalidValueError(f"StepSchedule needs the optimizer's lr to be Manual(...), and it is {rate!r}.")
        if all(map(takes_metric, schedules)):
            raise InvalidValueError(
                f"{schedules[0]!r} needs a metric to watch. Use Plateau() in place of StepSchedule()."
            )
        return CallbackSpec(type(self).__name__, may_step=_takes_no_metric)


class Plateau(Callback):
    """Steps every `ReduceOnPlateau` in the schedules of the optimizer and its groups after each epoch.

    Args:
        monitor: The name in the history whose value they get.
    """

    def __init__(self, monitor: str = "val_loss") -> None:
        self._name = _check_name("Plateau", monitor)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        step_together(filter(takes_metric, manual_schedules(run)), logs[self._name])

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        mode = _known_mode("Plateau", self._name, run)
        nested = (part for schedule in manual_schedules(run) for part in nested_schedules(schedule))
        if not (plateaus := [part for part in nested if isinstance(part, ReduceOnPlateau)]):
            rate = run.model.step.optimizer.lr
            raise InvalidValueError(f"Plateau needs the optimizer's lr to be a ReduceOnPlateau, and it is {rate!r}.")
        if mode is not None and any(plateau.mode != mode for plateau in plateaus):
            raise InvalidValueError(f"Plateau watches {self._name!r}, so its ReduceOnPlateau needs mode={mode!r}.")
        return CallbackSpec(type(self).__name__, may_step=takes_metric)


class _Monitor:
    """Tracks the best value of one column of the history. `owner` names the callback in messages."""

    def __init__(self, owner: str, name: object, mode: object, min_delta: object = 0.0) -> None:
        self._owner, self.name = owner, _check_name(owner, name)
        self._mode = checks.one_of("mode", mode, (None, "min", "max"))
        self._min_delta = checks.number("min_delta", min_delta, at_least=0)
        self.best: float | None = None

    def mode(self, run: Run) -> str:
        known = _known_mode(self._owner, self.name, run)
        if (mode := self._mode or known) is None:
            raise InvalidValueError(
                f"{self._owner} cannot tell which way {self.name!r} improves. Pass mode='min' or 'max'."
            )
        return str(mode)

    def improves(self, run: Run, logs: Mapping[str, float]) -> bool:
        """Whether the epoch's value is a new best, which is then kept. One that is not finite never is."""
        value, sign = logs[self.name], 1 if self.mode(run) == "max" else -1
        if not math.isfinite(value) or (self.best is not None and sign * (value - self.best) <= self._min_delta):
            return False
        self.best = value
        return True


def _check_name(owner: str, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(
            f"{owner}: the metric to watch must be a name such as 'val_loss', not {type_name(name)}."
        )
    return name


def _known_mode(owner: str, name: str, run: Run) -> str | None:
    """Whether a column is best at its "min" or its "max", if that is known. Raises if the run has no such column."""
    if name not in run.names:
        advice = " It needs a test_dataset." if name.removeprefix("val_") in run.names else ""
        raise InvalidValueError(f"{owner} watches {name!r}, and this run has only {', '.join(run.names)}.{advice}")
    higher = {"loss": False} | {meter.name: meter.higher_is_better for meter in context_of(run).metrics.meters}
    is_higher = higher.get(name.removeprefix("val_"))
    return None if is_higher is None else "max" if is_higher else "min"


def _takes_no_metric(schedule: Schedule) -> bool:
    return not takes_metric(schedule)


def _heading(name: str) -> str:
    """A spreadsheet runs a cell that starts with one of these signs as a formula, unless an apostrophe comes first."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)


def _is_due(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0
