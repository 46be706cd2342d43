"""The mean weights of each coarse step's layers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

from unistep.parallel._layers.grid import Grid, Move, Step
from unistep.parallel._layers.team import Team


class Means:
    """A step's sum is that of the steps under it, added in their order on whichever ranks they are."""

    def __init__(self, grid: Grid) -> None:
        self._levels: list[tuple[list[Move], list[list[Step]]]] = []
        for level in range(grid.levels - 1):
            intervals = grid.intervals(level)
            moves = [
                move
                for place in range(1, grid.coarsening)
                for move in grid.moves((s[place].first, s[0].first, s[place].first) for s in intervals if s[place:])
            ]
            self._levels.append((moves, [steps for steps in intervals if steps[0].first in grid.layers]))

    def of(self, layers: Mapping[int, Sequence[Any] | None], team: Team) -> dict[Step, list[Any]]:
        """From the arrays or tensors of this rank's layers, those of its coarse steps."""
        sums, means = dict(layers), {}
        for moves, intervals in self._levels:
            parts = sums | team.exchange(moves, sums)
            sums = {steps[0].first: team.attempt(_added, *(parts[s.first] for s in steps)) for steps in intervals}
            for steps in intervals:
                step = Step(steps[0].level + 1, steps[0].first, steps[-1].stop)
                means[step] = team.attempt(_divided, sums[step.first], step.stop - step.first)
        return means


def _added(first: Sequence[Any], *others: Sequence[Any]) -> Sequence[Any]:
    for other in others:
        first = list(itertools.starmap(add, zip(first, other, strict=True)))
    return first


def _divided(totals: Sequence[Any], count: int) -> list[Any]:
    return [total / count for total in totals]
