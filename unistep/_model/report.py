"""What a run prints: plain lines, and under them a bar if someone is watching."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from unistep._model.tally import Tally
from unistep._model.team import Team
from unistep._utils import checks
from unistep._utils.display import for_stdout, watched_console
from unistep._utils.errors import InvalidValueError

_SECONDS_A_FRAME = 0.1


class Report:
    def __init__(
        self, team: Team, n_epoch: int, verbose: object, print_train_batch: object, print_freq: object
    ) -> None:
        self._n_epoch, self._verbose = n_epoch, checks.flag("verbose", verbose)
        self._each_batch = checks.flag("print_train_batch", print_train_batch)
        self._frequency = checks.integer("print_freq", print_freq, at_least=1)
        if not self._verbose and (self._each_batch or self._frequency != 1):
            raise InvalidValueError(
                "With verbose=False nothing is printed. Leave out print_train_batch and print_freq."
            )
        self._team = team
        self._bar: Any = None
        self._task: Any = None
        self._drawn_at = -math.inf

    def __enter__(self) -> None:
        # Rank 0 alone prints, but the figures that it prints take all ranks.
        self._verbose &= self._team.leads
        self._each_batch = self._team.from_leader("train()", self._each_batch)
        if self._verbose and (console := watched_console()) is not None:
            from rich import progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[note]}"),
                console=console,
                transient=True,
                auto_refresh=False,  # A thread that holds a lock would hang the workers that a loader forks.
                redirect_stderr=bool(sys.stderr and sys.stderr.isatty()),
            )
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.console.print(for_stdout(line), markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self._verbose:
            print(for_stdout(line), flush=True)

    def begin_pass(self, epoch: int, length: int | None, done: int = 0, *, evaluating: bool = False) -> None:
        if self._bar is not None:
            if self._task is not None:
                self._bar.remove_task(self._task)
            title = f"epoch {epoch}/{self._n_epoch}{', evaluating' * evaluating}"
            self._task = self._bar.add_task(title, total=length, completed=done, note="")

    def advance(self, tally: Tally) -> None:
        if self._bar is not None:
            self._bar.update(self._task, advance=1, note=f"loss {tally.loss:.4g}")
            if time.monotonic() - self._drawn_at > _SECONDS_A_FRAME:
                self._bar.refresh()
                self._drawn_at = time.monotonic()

    def end_batch(self, epoch: int, batch: int, tally: Tally) -> None:
        self.advance(tally)
        if self._each_batch:
            self.say(f"epoch {epoch}/{self._n_epoch}  batch {batch}  {_figures(tally.figures())}")

    def end_epoch(self, logs: Mapping[str, float], is_last: bool) -> None:
        epoch, left_out = logs["epoch"], logs["nonfinite"]
        if epoch == 1 or is_last or left_out or epoch % self._frequency == 0:
            shown = {name: value for name, value in logs.items() if name not in ("epoch", "nonfinite", "seconds")}
            note = f"  (left out: {left_out} with a loss that is not finite)" if left_out else ""
            self.say(f"epoch {epoch}/{self._n_epoch}  {_figures(shown)}  {logs['seconds']:.1f} s{note}")


def _figures(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
