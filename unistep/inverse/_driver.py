"""Drives a search, such as L-BFGS, on all ranks, and reports its progress and its result.

Only rank 0 searches. SciPy's arithmetic depends on the machine and on its thread count, so ranks that each searched
could drift apart. Rank 0 broadcasts each request of the search as a command, and so all ranks keep the same records.
"""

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
from unistep.backends._interface.tensors import Array
from unistep.inverse._objective import LOSS_ULPS, Point, TotalLoss
from unistep.inverse._stopping import LABEL, Stop, StoppingCriteria, interruption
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


class SearchProgress:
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


class Driver:
    """What a search calls to evaluate and accept points. It keeps the history and the best point on every rank."""

    def __init__(
        self,
        objective: TotalLoss,
        criteria: StoppingCriteria,
        progress: SearchProgress,
        callback: Callable[[Iterate], object] | None,
    ) -> None:
        self._objective, self.criteria, self._progress, self._callback = objective, criteria, progress, callback
        self._stops, self._group = objective.stops, objective.stops.group
        self.unknowns, self.space, self.names = objective.unknowns, objective.space, objective.registry.names
        self.in_round = 0  # Iterations since the round began.
        self._iterations = self._evaluations = self._nonfinite = 0
        self._history: list[list[float]] = []
        self._round_starts: list[int] = []
        self._latest: Point | None = None
        self._best: Point | None = None
        self._in_command = False  # If so, the other ranks are in the same call, and have raised the same error.

    # For the search, on rank 0

    def begin(self, x: Array) -> Point:
        """Start a round. Any but the first refreshes the terms' data, after which earlier losses mean nothing."""
        return self._command(Driver._begin, x)

    def evaluate(self, x: Array) -> Point:
        return self._command(Driver._evaluate, x)

    def accept(self, point: Point, *, is_best: bool) -> Point:
        """Count an iteration that ends at `point`."""
        if point is not self._latest:
            self.evaluate(point.x)
        return self._command(Driver._accept, is_best)

    def prefer_latest(self) -> None:
        """Make the latest point the best, though no iteration ended there."""
        self._command(Driver._prefer_latest)

    @property
    def best(self) -> Point:
        assert self._best is not None
        return self._best

    def max_gradient(self, point: Point) -> float:
        return float(np.abs(self.space.projected(point.x, point.gradient)).max())

    def check_criteria(self, point: Point, before: Point | None = None) -> Stop | None:
        """The end of the round, if `point` meets a criterion. `before` is where a full step to `point` began."""
        iterations, _, ftol, gtol = self.criteria
        # The tolerances are SciPy's. They vouch for the result, so they do not apply at a point worse than the best.
        above_best = point.loss - self.best.loss - LOSS_ULPS * point.rounding
        if gtol is not None and above_best <= 0 and self.max_gradient(point) <= gtol:
            return Stop("gtol", f"No entry of the gradient is above gtol={gtol:g}.")
        if ftol is not None and before is not None:
            size = max(abs(before.loss), abs(point.loss), 1)
            if max(abs(before.loss - point.loss), above_best) <= ftol * size:
                return Stop("ftol", f"The last iteration changed the loss by no more than ftol={ftol:g}.")
        if self.in_round >= iterations:
            return Stop("iterations", f"It reached iterations={iterations}. To go on, start again from result.x.")
        return None

    # For `minimize`

    def run(self, search: Callable[[Driver], Stop]) -> Result:
        """Rank 0 runs the search, and the other ranks follow its commands."""
        try:
            ending = self._lead(search) if self._group.rank == 0 else self._follow()
        except Stop as stop:
            ending = Stop(stop.reason, stop.message)  # Without the traceback, which would make a cycle.
        except KeyboardInterrupt:
            if self._group.size > 1:
                raise  # A second Ctrl-C, in the middle of a collective.
            ending = interruption()
        if self._best is None:
            raise KeyboardInterrupt  # There is no point to return yet.
        best, message = self._best, ending.message
        if self._nonfinite and ending.reason != "nonfinite":
            message += f" The search stepped back from {self._nonfinite} points that were not finite."
        return Result(
            x=self.space.values(best.x),
            loss=best.loss,
            terms=self._terms(best),
            aux=best.aux,
            converged=ending.reason in ("gtol", "ftol", "precision"),
            reason=ending.reason,
            message=message,
            iterations=self._iterations,
            evaluations=self._evaluations,
            nonfinite=self._nonfinite,
            history=dict(zip((TOTAL, *self.names), np.transpose(self._history).tolist(), strict=True)),
            round_starts=self._round_starts,
        )

    def _lead(self, search: Callable[[Driver], Stop]) -> Stop:
        try:
            ending = search(self)
        except Exception as error:
            if not self._in_command:
                self._group.report_failure(LABEL, error)
            raise
        self._group.broadcast_object(LABEL, ending)
        return ending

    def _follow(self) -> Stop:
        while not isinstance(message := self._group.broadcast_object(LABEL, None), Stop):
            method, arguments = message
            method(self, *arguments)
        return message

    def _command(self, method: Callable[..., object], *arguments: Any) -> Point:
        """Have every rank call one of the methods below. Returns the latest point."""
        self._in_command = True
        self._group.broadcast_object(LABEL, (method, arguments))
        method(self, *arguments)
        self._in_command = False
        assert self._latest is not None
        return self._latest

    # On every rank

    def _prefer_latest(self) -> None:
        self._best = self._latest

    def _evaluate(self, x: Array) -> Point:
        self._latest = point = self._objective.evaluate(x)
        self._evaluations += 1
        self._nonfinite += bool(point.nonfinite)
        return point

    def _begin(self, x: Array) -> None:
        if self._round_starts:
            self._objective.refresh(x)
        if (point := self._evaluate(x)).nonfinite:
            number = len(self._round_starts)
            raise Stop("nonfinite", f"After the refresh, {point.nonfinite}. This is the best point of round {number}.")
        self._round_starts.append(len(self._history))
        self.in_round = 0
        self._record(point, is_best=True)

    def _accept(self, is_best: bool) -> None:
        point = self._latest
        assert point is not None
        self._iterations += 1
        self.in_round += 1
        self._record(point, is_best)
        with self._stops.together():
            if self._callback is not None:
                self._stops.by_callback = self._asks_to_stop(self._callback, point)

    def _record(self, point: Point, is_best: bool) -> None:
        self._history.append([point.loss, *point.values.tolist()])
        if is_best:
            self._best = point
        self._progress.show(self._iterations, len(self._round_starts), self.in_round, point.loss, self._terms(point))

    def _asks_to_stop(self, callback: Callable[[Iterate], object], point: Point) -> bool:
        make_x = functools.partial(self.space.values, point.x)
        counts = self._iterations, len(self._round_starts)
        state = Iterate(*counts, point.loss, self._terms(point), dict(point.aux), self.max_gradient(point), make_x)
        try:
            answer = callback(state)
        except StopIteration:  # SciPy's way.
            return True
        # Only a boolean counts, since a lambda that just logs may return anything.
        tensors = self.unknowns.backend.tensors
        answer = tensors.to_numpy(answer)[()] if tensors.owns(answer) else answer
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def _terms(self, point: Point) -> dict[str, float]:
        return dict(zip(self.names, point.values.tolist(), strict=True))
