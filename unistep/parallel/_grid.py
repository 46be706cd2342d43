"""The multigrid hierarchy of a stack: its levels, which rank holds what, and the schedule of steps and messages.

Point p is the input of layer p, and the last point is the stack's output. Each level keeps every `coarsening`-th point
of the level above. Those are the finer level's C-points, and the rest are its F-points. A point belongs to the rank of
its layer on every level, and a coarse step to the rank of its first layer. Only that placement depends on the number
of ranks, so the results do not.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Step(NamedTuple):
    """A step over the layers from `first` up to `stop`. The last step of a level may be shorter than the others."""

    level: int
    first: int
    stop: int


class Move(NamedTuple):
    """A value, known by its key, that one rank sends to another."""

    sender: int
    receiver: int
    key: int


class Wave(NamedTuple):
    """One rank's part in a set of steps that can run in parallel."""

    before: list[Move]  # Bring the inputs to the steps, by point.
    tasks: list[tuple[Step, int, int]]  # Each step, with its source point and its target point.
    after: list[Move]  # Take the results to their points.
    length: int  # The most steps that any one rank has in it.


class Sweeps(NamedTuple):
    """A level's waves in one direction. The coarsest level has no C-points, and `f` takes all of its steps in turn."""

    f: list[Wave]  # F-relaxation.
    c: Wave  # The steps that arrive at C-points.
    everywhere: Wave  # All of its steps at once.


class Grid:
    """The hierarchy as one rank sees it. With `rank=None` it holds nothing, and serves to count steps."""

    def __init__(self, steps: int, levels: int, coarsening: int, ranks: int, rank: int | None) -> None:
        self.size, self.levels, self.coarsening, self.ranks, self.rank = steps, levels, coarsening, ranks, rank
        self._sweeps: dict[tuple[int, bool], Sweeps] = {}
        self.layers = range(0) if rank is None else range(rank * steps // ranks, (rank + 1) * steps // ranks)
        self._points = [[p for p in self._all_points(level) if self.owner(p) == rank] for level in range(levels)]
        coarse = [step for level in range(1, levels) for step in self.steps(level)]
        self.own_coarse_steps = [step for step in coarse if step.first in self.layers]
        # The backward solve needs each coarse step's graph, which takes one more step forward.
        self.linearizing_path = self.busiest(coarse)

    def owner(self, point: int) -> int:
        return min(((point + 1) * self.ranks - 1) // self.size, self.ranks - 1)

    def points(self, level: int) -> list[int]:
        """This rank's points on a level."""
        return self._points[level]

    def steps(self, level: int) -> list[Step]:
        """The steps of all ranks on a level."""
        return [Step(level, *ends) for ends in itertools.pairwise(self._all_points(level))]

    def intervals(self, level: int) -> list[list[Step]]:
        """The steps of a level, grouped by the coarser step that spans them."""
        steps = self.steps(level)
        size = self.coarsening if level + 1 < self.levels else len(steps)
        return [steps[start : start + size] for start in range(0, len(steps), size)]

    def sweeps(self, level: int, backward: bool) -> Sweeps:
        if (level, backward) not in self._sweeps:
            # Both directions have the same intervals, so a short one comes first on the way back.
            intervals = [interval[::-1] if backward else interval for interval in self.intervals(level)]
            last = [interval.pop() for interval in intervals] if level + 1 < self.levels else []
            columns = [[step for step in column if step] for column in itertools.zip_longest(*intervals)]
            *f, c, everywhere = (self._wave(steps, backward) for steps in (*columns, last, self.steps(level)))
            self._sweeps[level, backward] = Sweeps(f, c, everywhere)
        return self._sweeps[level, backward]

    def moves(self, routes: Iterable[tuple[int, int, int]]) -> list[Move]:
        """This rank's sends and receives for routes `(from point, to point, key)`.

        A send can block until it is received. Any order that all ranks share rules out a deadlock, but in the order of
        the points each rank would wait for the one before it. So the even moves go first, and then the odd ones.
        """
        moves = [Move(self.owner(origin), self.owner(goal), key) for origin, goal, key in routes]
        moves = [move for move in moves if move.sender != move.receiver]
        return [move for move in (*moves[::2], *moves[1::2]) if self.rank in (move.sender, move.receiver)]

    def busiest(self, steps: Iterable[Step]) -> int:
        """The most of these steps that one rank has."""
        return max(collections.Counter(self.owner(step.first) for step in steps).values(), default=0)

    def _all_points(self, level: int) -> list[int]:
        return [*range(0, self.size, self.coarsening**level), self.size]

    def _wave(self, steps: Sequence[Step], backward: bool) -> Wave:
        own = [step for step in steps if step.first in self.layers]
        if backward:
            before = self.moves((step.stop, step.first, step.stop) for step in steps)
            return Wave(before, [(step, step.stop, step.first) for step in own], [], self.busiest(steps))
        after = self.moves((step.first, step.stop, step.stop) for step in steps)
        return Wave([], [(step, step.first, step.stop) for step in own], after, self.busiest(steps))
