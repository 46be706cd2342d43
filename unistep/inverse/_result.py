"""What a callback and the caller get."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from unistep._utils.display import add_legend, new_figure
from unistep._utils.errors import FileError
from unistep._utils.files import as_path
from unistep.inverse._terms import TOTAL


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
