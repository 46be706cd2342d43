"""What a run of `minimize` reports: to its callback, to its caller, and on the terminal."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unistep._utils.display import add_legend, for_stdout, new_figure, watched_console
from unistep._utils.errors import FileError
from unistep._utils.files import as_path
from unistep.inverse._terms import TOTAL

_LINES, _TERMS_SHOWN, _SECONDS_A_FRAME = 10, 6, 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Iterate:
    """The point that an iteration has reached. It can be kept: nothing in it changes.

    Attributes:
        iteration: Counted from 1, through all rounds.
        round: Counted from 1.
        loss: The weighted sum of the terms.
        terms: Each term's value before its weight, by name.
        aux: By name, what this rank's terms gave beside their loss: a list if the term has sub-batches.
        max_gradient: The largest entry of the gradient, within the mask and the bounds. `gtol` is compared with it.
    """

    iteration: int
    round: int
    loss: float
    terms: dict[str, float]
    aux: dict[str, Any] = dataclasses.field(repr=False)
    max_gradient: float
    _make_x: Callable[[], Any] = dataclasses.field(repr=False)

    @functools.cached_property
    def x(self) -> Any:
        """A copy in the form of `x0`. It is made when it is first read."""
        return self._make_x()


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """How a run of `minimize` ended.

    Attributes:
        x: The best point of the last round, with the form, types and devices of `x0`.
        loss: The weighted sum of the terms at `x`.
        terms: Each term's value at `x` before its weight, by name.
        aux: By name, what this rank's terms gave beside their loss at `x`.
        converged: Whether `reason` is "gtol", "ftol" or "precision".
        reason: One of those, or "iterations", "line_search", "nonfinite", "callback" or "interrupted".
        message: The reason in a sentence, with what to do about it.
        iterations: How many were made, in all rounds.
        evaluations: How often the objective was evaluated.
        nonfinite: How many of those had a loss or a gradient that was not finite.
        history: For "total" and for each term, its value at the start of each round and after each iteration.
        round_starts: Where each round starts in the lists of `history`.
    """

    x: Any = dataclasses.field(repr=False)
    loss: float
    terms: dict[str, float]
    aux: dict[str, Any] = dataclasses.field(repr=False)
    converged: bool
    reason: str
    message: str
    iterations: int
    evaluations: int
    nonfinite: int
    history: dict[str, list[float]] = dataclasses.field(repr=False)
    round_starts: list[int] = dataclasses.field(repr=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the history, with a dotted line where the data was refreshed.

        With `path` it is saved there. Without, it belongs to pyplot, so a notebook or `pyplot.show()` shows it.
        """
        target = None if path is None else as_path(path)
        figure = new_figure("Result.plot", target is None, figsize=(6.4, 3.6), layout="constrained")
        panel, places = figure.subplots(), np.arange(len(self.history[TOTAL]))
        iterations = places + 1 - np.searchsorted(self.round_starts, places, side="right")
        for name, values in self.history.items():
            style = {"color": "black", "linewidth": 2} if name == TOTAL else {"linewidth": 1}
            panel.plot(iterations, values, marker="." if len(values) < 30 else "", **style)
        for start in self.round_starts[1:] if len(self.round_starts) <= 50 else ():
            panel.axvline(iterations[start], color="grey", linestyle=":", linewidth=1)
        table = np.array(list(self.history.values()))
        if (table > 0).any() and not (table < 0).any():
            panel.set_yscale("log")
        panel.set(xlabel="iteration", ylabel="loss")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.3)
        add_legend(panel, panel.lines[: len(self.history)], self.history, loc="upper left", bbox_to_anchor=(1, 1))
        if target is not None:
            try:
                figure.savefig(target)
            except OSError as error:
                raise FileError(f"Could not write {target}: {error.strerror or error}.") from error
        return figure


class ProgressPrinter:
    """Prints about ten lines in a run, and a progress bar under them on a terminal."""

    def __init__(self, verbose: bool, iterations: int, rounds: int) -> None:
        self._verbose, self._iterations, self._rounds = verbose, iterations, rounds
        self._every = max(1, math.ceil(iterations * rounds / _LINES))
        self._bar: Any = None
        self._started, self._drawn_at = time.monotonic(), -math.inf

    def __enter__(self) -> None:
        if self._verbose and (console := watched_console()) is not None:
            from rich import progress

            self._bar = progress.Progress(console=console, transient=True, auto_refresh=False)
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
            self.print_line("  ".join([place, f"loss {loss:.6g}", *(f"{name} {value:.3g}" for name, value in shown)]))
        if self._bar is not None and time.monotonic() - self._drawn_at > _SECONDS_A_FRAME:
            done = (round - 1) * self._iterations + in_round
            self._bar.update(self._bar.task_ids[0], completed=done, description=f"loss {loss:.4g}", refresh=True)
            self._drawn_at = time.monotonic()

    def print_line(self, line: str) -> None:
        if self._verbose:
            seconds = time.monotonic() - self._started
            print(f"{for_stdout(line)}  {seconds:.1f} s", flush=True)  # rich keeps it above the bar.
