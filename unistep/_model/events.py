"""Tells the callbacks of an event, and has all ranks do what any of them asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from unistep._model.folders import with_folder
from unistep._model.run import Callback, Run
from unistep._model.team import Word, is_a_breakdown

_BETWEEN_BATCHES = ("on_epoch_begin", "on_batch_end", "on_epoch_end")


class Events:
    """The caller holds the step's lock, and signals back."""

    def __init__(self, run: Run, callbacks: Mapping[str, Callback]) -> None:
        self._run, self._callbacks, self._team = run, callbacks, run.model._network.team
        self._progress, self._lock = run._progress, run.model._network.lock
        self.has_stopped = False  # On all ranks.

    def announce(self, event: str) -> None:
        """The run has reached an event. Until `deliver` is through, a checkpoint says who has yet to see it."""
        self._progress.event, self._progress.untold = event, list(self._callbacks)

    def deliver(self) -> None:
        event, untold = self._progress.event, self._progress.untold
        untold[:] = [key for key in self._callbacks if key in untold]
        self.tell(event, (untold.pop(0) for _ in range(len(untold))))

    def resume(self) -> None:
        """Begin again, and finish the event in which the run was saved."""
        run, progress = self._run, self._progress

        def begun() -> Iterator[str]:
            for key in self._callbacks:
                run.resumed = not (progress.event == "on_train_begin" and key in progress.untold)
                if not run.resumed:
                    progress.untold.remove(key)
                yield key
            run.resumed = True

        self.tell("on_train_begin", begun())
        if any(self._team.gather("a resume", progress.event in _BETWEEN_BATCHES and bool(progress.untold))):
            self.deliver()

    def tell(self, event: str, keys: Iterable[str] | None = None) -> None:
        """It costs one roll call, unless something has been asked for."""
        asked: dict[str, list[Path]] = {}
        try:
            self._call(event, self._callbacks if keys is None else keys, asked)
        except Exception as error:
            self._team.call_off(event, error)
            raise
        self._agree(event, asked)
        if event != "on_interrupt" and self._team.has_signals:
            self._team.handle_signals()
            self._agree(event, {})

    @property
    def has_requests(self) -> bool:
        """Whether a handler or a thread has asked for something since the last event. Ranks wait for the next."""
        run = self._run
        return self._team.is_alone and bool(run._saves or (run.stopping and not self.has_stopped))

    def grant_requests(self) -> None:
        self._agree(self._progress.event, {})

    def _agree(self, event: str, asked: dict[str, list[Path]]) -> None:
        run, tally = self._run, self._run.model._tally
        self._collect("", asked)
        words = self._team.roll_call(event, Word(run.stopping, any(asked.values()), tally.is_full))
        if any(word.is_full for word in words):
            tally.exchange()
        if is_news := any(word.stops for word in words) and not self.has_stopped:
            self.has_stopped = True
            run.stop()
            if event in _BETWEEN_BATCHES:
                self._call("_on_stop", self._callbacks, asked)
        if is_news or any(word.saves for word in words):
            self._save(asked)

    def _call(self, event: str, keys: Iterable[str], asked: dict[str, list[Path]]) -> None:
        more = [MappingProxyType(self._progress.history._rows[-1])] if event == "on_epoch_end" else []
        errors: list[Exception] = []
        for key in keys:
            try:
                with self._lock.running(f"{key}.{event}"):
                    getattr(self._callbacks[key], event)(self._run, *more)
            except KeyboardInterrupt:
                if not self._team.takes_interrupt():
                    raise
            except Exception as error:
                if self._team.is_alone or is_a_breakdown(error):
                    raise
                errors.append(error)  # The other ranks go on to the later callbacks, which may move a schedule.
            finally:
                self._collect(key, asked)
        if errors:
            del errors[1:]
            raise errors.pop()

    def _collect(self, key: str, asked: dict[str, list[Path]]) -> None:
        while self._run._saves:
            asked.setdefault(key, []).append(self._run._saves.pop(0))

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
