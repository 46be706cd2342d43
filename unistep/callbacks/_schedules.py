"""Moves the schedules that wait to be stepped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from unistep._model.run import Callback, Run
from unistep._utils.errors import InvalidValueError
from unistep.callbacks._monitor import check_name, known_mode
from unistep.schedules import ReduceOnPlateau, Schedule


class StepSchedule(Callback):
    """Steps the `Manual` schedules of the optimizer and its groups after each epoch, so that they count epochs."""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        _step(filter(self._may_step, run._waiting_schedules()), math.nan)

    def _check(self, run: Run) -> None:
        if not (waiting := run._waiting_schedules()):
            raise InvalidValueError(f"StepSchedule needs the optimizer's lr to be Manual(...), and it is {_rate(run)}.")
        if not any(map(self._may_step, waiting)):
            raise InvalidValueError(
                f"{waiting[0]!r} needs a figure to watch. Use Plateau() in place of StepSchedule()."
            )

    def _may_step(self, schedule: Schedule) -> bool:
        return not schedule._takes_metric()


class Plateau(Callback):
    """Gives each epoch's `monitor` to every `ReduceOnPlateau` in the schedules of the optimizer and its groups."""

    def __init__(self, monitor: str = "val_loss") -> None:
        self._name = check_name("Plateau", monitor)

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        _step(filter(self._may_step, run._waiting_schedules()), logs[self._name])

    def _check(self, run: Run) -> None:
        mode = known_mode("Plateau", self._name, run)
        if not (plateaus := [plateau for each in run._waiting_schedules() for plateau in _plateaus(each)]):
            raise InvalidValueError(
                f"Plateau needs the optimizer's lr to be a ReduceOnPlateau, and it is {_rate(run)}."
            )
        if mode is not None and any(plateau.mode != mode for plateau in plateaus):
            raise InvalidValueError(f"Plateau watches {self._name!r}, so its ReduceOnPlateau needs mode={mode!r}.")

    def _may_step(self, schedule: Schedule) -> bool:
        return schedule._takes_metric()


def _rate(run: Run) -> str:
    return repr(run.model.step.optimizer.lr)


def _step(schedules: Iterable[Schedule], metric: float) -> None:
    """As `Schedule.step`, but a part that several share moves once."""
    for part in {id(part): part for schedule in schedules for part in schedule._moving(None)}.values():
        part._move(metric)


def _plateaus(schedule: object) -> Iterator[ReduceOnPlateau]:
    if isinstance(schedule, ReduceOnPlateau):
        yield schedule
    elif isinstance(schedule, Schedule):
        for part in schedule._parts().values():
            yield from _plateaus(part)
