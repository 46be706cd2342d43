"""Multigrid reduction in time, with the full approximation scheme. It knows no framework.

Level l solves u[next] = Φ(u[point]) + g[next], with g = 0 on level 0. States need only `+` and `-`, and are never
written to. The backward pass is the same solve from the other end, with another Φ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import add, sub
from typing import Any, NamedTuple, TypeAlias

from unistep._distributed.process_group import ProcessGroup, Single
from unistep.parallel._layers.grid import Grid, Step, Wave
from unistep.parallel._layers.team import Team

State: TypeAlias = Any
States: TypeAlias = dict[int, State]  # This rank's, by point.
Transfer: TypeAlias = Callable[[State, int], State]  # Takes the finer of the two levels.


class Method(NamedTuple):
    iterations: int
    relaxations: tuple[int, ...]  # On each level but the coarsest, how many times F and C come before the last F.
    tolerance: float | None = None
    skip_down_cycle: bool = True
    full_multigrid: bool = False
    spatial: tuple[Transfer, Transfer] | None = None


class Equation(NamedTuple):
    step: Callable[[Step, State], State]
    closing_step: Callable[[Step, State], State]  # The same Φ. Each layer gets exactly one, after all its others.
    squares: Callable[[Sequence[State]], list[float]]  # Each state's sum of squares.


class Solution(NamedTuple):
    end: State  # On every rank.
    states: States  # At the C-points: a guess for another solve.
    residuals: tuple[float, ...]  # After each iteration, over the norm of the states.
    critical_path: int


class Solver:
    """One solve. Every rank runs it, from the same `start`."""

    def __init__(self, grid: Grid, method: Method, equation: Equation, team: Team, *, backward: bool) -> None:
        self._grid, self._method, self._equation, self._team = grid, method, equation, team
        self._sweeps = [grid.sweeps(level, backward) for level in range(grid.levels)]
        self._origin, self._goal = (grid.size, 0) if backward else (0, grid.size)
        self._coarsest = grid.levels - 1
        self._path = 0
        self._squares: list[Any] = []  # For each iteration, those of this rank's residuals and states.

    def solve(self, start: State, guess: States | None = None) -> Solution:
        u = dict.fromkeys(self._grid.points(0), start)
        is_measured = self._coarsest == 0 or self._iterate(u, start, guess)
        self._relax_f(0, u, None, closing=True)
        arrivals = self._take(self._sweeps[0].c, u, None, closing=True)
        if not is_measured:
            self._measure(arrivals, u)
        u.update(arrivals)
        residuals = self._residuals(self._squares)
        end = self._team.broadcast(u.get(self._goal), self._grid.owner(self._goal))
        return Solution(end, arrivals, residuals, self._path)

    def _iterate(self, u: States, start: State, guess: States | None) -> bool:
        """Whether it stopped at the tolerance. An iteration's residual comes free with the next sweep."""
        method, done = self._method, 0
        if guess is not None:
            u.update(guess)
        elif method.skip_down_cycle:
            u.update(self._from_coarsest(0, start))
            done = 1
        for iteration in range(done, method.iterations):
            arrivals = self._sweep(0, u, None)
            if iteration:
                self._measure(arrivals, u)
                if method.tolerance is not None and self._residuals(self._squares[-1:])[0] <= method.tolerance:
                    return True
            self._correct(0, u, None, arrivals, method.full_multigrid)
        return False

    def _from_coarsest(self, level: int, start: State) -> States:
        """The way up alone: there is no guess yet that would be worth relaxing."""
        u, attempt = dict.fromkeys(self._grid.points(level), start), self._team.attempt
        if level < self._coarsest:
            coarse_start = self._coarsened(start, level)
            for point, state in self._from_coarsest(level + 1, coarse_start).items():
                if self._method.spatial:
                    state = attempt(add, start, self._refined(attempt(sub, state, coarse_start), level))
                u[point] = start if point == self._origin else state
        self._on_the_way_up(level, u, None, self._method.full_multigrid)
        return u

    def _correct(self, level: int, u: States, g: States | None, arrivals: States, full: bool) -> None:
        """The rest of a cycle, after the first `_sweep`."""
        attempt, below = self._team.attempt, level + 1
        for _ in range(self._method.relaxations[level]):
            u.update(arrivals)
            arrivals = self._sweep(level, u, g)
        v = {point: self._coarsened(u[point], level) for point in self._grid.points(below)}
        residuals, coarse_g = {}, {}
        for point, stepped in self._take(self._sweeps[below].everywhere, v, None).items():
            residuals[point] = self._coarsened(attempt(sub, arrivals[point], u[point]), level)
            coarse_g[point] = attempt(add, residuals[point], attempt(sub, v[point], stepped))
        solved = dict(v)
        if below < self._coarsest:
            self._correct(below, solved, coarse_g, self._sweep(below, solved, coarse_g), full)
        else:
            self._relax_f(below, solved, coarse_g)
        for point, residual in residuals.items():
            base, correction = u[point], attempt(sub, solved[point], v[point])
            if self._method.spatial:
                # A point's own residual is added in full. What coarsening drops of it, F alone would never mend.
                base, correction = arrivals[point], attempt(sub, correction, residual)
            u[point] = attempt(add, base, self._refined(correction, level))
        self._on_the_way_up(level, u, g, full)

    def _on_the_way_up(self, level: int, u: States, g: States | None, full: bool) -> None:
        if level > 0:  # Whatever comes next on level 0 starts with F.
            self._relax_f(level, u, g)
            if full and level < self._coarsest:
                self._correct(level, u, g, self._take(self._sweeps[level].c, u, g), full=False)

    def _sweep(self, level: int, u: States, g: States | None) -> States:
        """F-relaxation. Gives what C-relaxation would then put at the C-points."""
        self._relax_f(level, u, g)
        return self._take(self._sweeps[level].c, u, g)

    def _relax_f(self, level: int, u: States, g: States | None, *, closing: bool = False) -> None:
        for wave in self._sweeps[level].f:
            u.update(self._take(wave, u, g, closing=closing))

    def _take(self, wave: Wave, u: States, g: States | None, *, closing: bool = False) -> States:
        """Φ(u) + g at those of this rank's points to which a wave's steps lead."""
        team, function = self._team, self._equation.closing_step if closing else self._equation.step
        self._path += wave.length
        brought = team.exchange(wave.before, u)
        results = {
            goal: team.attempt(function, step, brought[origin] if origin in brought else u[origin])
            for step, origin, goal in wave.tasks
        }
        results |= team.exchange(wave.after, results)
        own = {point: state for point, state in results.items() if point in u}
        return own if g is None else {point: team.attempt(add, state, g[point]) for point, state in own.items()}

    def _coarsened(self, state: State, level: int) -> State:
        return self._team.attempt(self._method.spatial[0], state, level) if self._method.spatial else state

    def _refined(self, state: State, level: int) -> State:
        return self._team.attempt(self._method.spatial[1], state, level) if self._method.spatial else state

    def _measure(self, arrivals: States, u: States) -> None:
        attempt = self._team.attempt
        jumps = [attempt(sub, state, u[point]) for point, state in arrivals.items()]

        def squares(*states: State) -> list[float]:
            return self._equation.squares(states) if states else []

        self._squares.append((attempt(squares, *jumps), attempt(squares, *arrivals.values())))

    def _residuals(self, squares: list[Any]) -> tuple[float, ...]:
        residuals = []
        for by_rank in zip(*self._team.gather(squares), strict=True):
            # In sorted order the sum does not depend on how the ranks share its terms.
            jumps, states = (sum(sorted(x for part in parts for x in part)) for parts in zip(*by_rank, strict=True))
            is_finite = math.isfinite(jumps + states)
            residuals.append(math.sqrt(jumps / (states or jumps or 1)) if is_finite else math.nan)
        return tuple(residuals)


def critical_path(grid: Grid, method: Method, *, backward: bool) -> int:
    """Of a solve that takes all of its iterations: this is that solve, on a rank that holds nothing."""
    idle = Equation(lambda step, state: None, lambda step, state: None, lambda states: [])
    team = Team(ProcessGroup(Single()), "")
    return Solver(grid, method._replace(tolerance=None), idle, team, backward=backward).solve(None).critical_path
