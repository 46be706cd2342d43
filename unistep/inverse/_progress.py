"""What a run prints: about ten lines, and under them a bar if someone is watching."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

from unistep._utils.display import for_stdout, watched_console

_LINES, _TERMS_SHOWN, _SECONDS_A_FRAME = 10, 6, 0.1


class Progress:
    def __init__(self, verbose: bool, iterations: int, rounds: int) -> None:
        self._verbose, self._iterations, self._rounds = verbose, iterations, rounds
        self._every = max(1, math.ceil(iterations * rounds / _LINES))
        self._bar: Any = None
        self._started, self._drawn_at = time.monotonic(), -math.inf

    def __enter__(self) -> None:
        if self._verbose and (console := watched_console()) is not None:
            from rich.progress import Progress

            self._bar = Progress(console=console, transient=True, auto_refresh=False)
            self._bar.add_task("", total=self._iterations * self._rounds)
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def show(self, iteration: int, round: int, in_round: int, loss: float, terms: Mapping[str, float]) -> None:
        if self._verbose and iteration % self._every == 0 and (in_round or round == 1):
            place = f"round {round}/{self._rounds}  " * (self._rounds > 1) + f"iteration {in_round}/{self._iterations}"
            shown = list(terms.items())[:_TERMS_SHOWN] if len(terms) > 1 else []
            self.say("  ".join([place, f"loss {loss:.6g}", *(f"{name} {value:.3g}" for name, value in shown)]))
        if self._bar is not None and time.monotonic() - self._drawn_at > _SECONDS_A_FRAME:
            done = (round - 1) * self._iterations + in_round
            self._bar.update(self._bar.task_ids[0], completed=done, description=f"loss {loss:.4g}", refresh=True)
            self._drawn_at = time.monotonic()

    def say(self, line: str) -> None:
        if self._verbose:
            seconds = time.monotonic() - self._started
            print(f"{for_stdout(line)}  {seconds:.1f} s", flush=True)  # rich keeps it above the bar.
