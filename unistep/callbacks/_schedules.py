"""Moves the schedules that wait to be stepped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from unistep._errors import InvalidValueError
from unistep._model.run import Callback, Run
from unistep.callbacks._monitor import check_name, known_mode
from unistep.schedules import ReduceOnPlateau, Schedule


class StepSchedule(Callback):
    """Steps the optimizer's `Manual` schedule after each epoch, so that it counts epochs."""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        _schedule(run).step()

    def _check(self, run: Run) -> None:
        schedule = _schedule(run)
        if not (isinstance(schedule, Schedule) and schedule._moving(None)):
            raise InvalidValueError(f"StepSchedule needs the optimizer's lr to be Manual(...), and it is {schedule!r}.")
        if schedule._takes_metric():
            raise InvalidValueError(f"{schedule!r} needs a figure to watch. Use Plateau() in place of StepSchedule().")


class Plateau(Callback):
    """Gives each epoch's `monitor` to the `ReduceOnPlateau` that the optimizer's schedule is or holds."""

    def __init__(self, monitor: str = "val_loss") -> None:
        self._name = check_name("Plateau", monitor)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        _schedule(run).step(logs[self._name])

    def _check(self, run: Run) -> None:
        mode, schedule = known_mode("Plateau", self._name, run), _schedule(run)
        if not (plateaus := list(_plateaus(schedule))):
            raise InvalidValueError(
                f"Plateau needs the optimizer's lr to be a ReduceOnPlateau, and it is {schedule!r}."
            )
        schedule._moving(None)  # It raises if a step would be ambiguous.
        if mode is not None and any(plateau.mode != mode for plateau in plateaus):
            raise InvalidValueError(f"Plateau watches {self._name!r}, so its ReduceOnPlateau needs mode={mode!r}.")


def _schedule(run: Run) -> Any:
    return run.model.step.optimizer.lr


def _plateaus(schedule: object) -> Iterator[ReduceOnPlateau]:
    if isinstance(schedule, ReduceOnPlateau):
        yield schedule
    elif isinstance(schedule, Schedule):
        for part in schedule._parts().values():
            yield from _plateaus(part)
