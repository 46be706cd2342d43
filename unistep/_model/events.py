"""Tells the callbacks of an event, and has all ranks do what any of them asked for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unistep._model.folders import with_folder
from unistep._model.run import Callback, Run
from unistep._model.team import Word

_BETWEEN_BATCHES = ("on_epoch_begin", "on_batch_end", "on_epoch_end")


class Events:
    def __init__(self, run: Run, callbacks: Mapping[str, Callback]) -> None:
        self._run, self._callbacks, self._team = run, callbacks, run.model._network.team
        self._has_stopped = False

    @property
    def stopping(self) -> bool:
        """`run.stop()` can come at any moment, from a signal or a thread, and other ranks must hear of it first."""
        return self._run.stopping if self._team.is_alone else self._has_stopped

    def tell(self, event: str, *more: Any) -> None:
        """It costs one roll call, unless something has been asked for."""
        run, team, tally = self._run, self._team, self._run.model._tally
        asked: dict[str, list[Path]] = {}
        try:
            self._call(event, asked, *more)
        except Exception as error:
            team.call_off(event, error)
            raise
        words = team.roll_call(event, Word(run.stopping, any(asked.values()), tally.is_full))
        if any(word.is_full for word in words):
            tally.exchange()
        if is_news := any(word.stops for word in words) and not self._has_stopped:
            self._has_stopped = True
            run.stop()
            if event in _BETWEEN_BATCHES and not team.is_alone:
                self._call("_on_stop", asked)
        if is_news or any(word.saves for word in words):
            self._save(asked)
        if event != "on_interrupt":
            team.raise_if_interrupted()

    def _call(self, event: str, asked: dict[str, list[Path]], *more: Any) -> None:
        saves = self._run._saves
        for key, callback in self._callbacks.items():
            try:
                getattr(callback, event)(self._run, *more)
            except KeyboardInterrupt:
                if not self._team.takes_interrupt():
                    raise
            finally:
                while saves:
                    asked.setdefault(key, []).append(saves.pop(0))

    def _save(self, asked: dict[str, list[Path]]) -> None:
        """A callback that asks on several ranks gets the first one's files, though a path may hold a rank's clock."""
        team = self._team
        first: dict[str, list[Path]] = {}
        for of_rank in team.gather("run.save()", asked):
            first |= {key: paths for key, paths in of_rank.items() if key not in first}
        for path in dict.fromkeys(path for paths in first.values() for path in paths):
            with team.together("run.save()"):
                if team.leads:
                    with_folder(path)
            self._run.model.save_checkpoint(path)
