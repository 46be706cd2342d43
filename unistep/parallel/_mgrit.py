"""Multigrid reduction in time (MGRIT), with the full approximation scheme. It knows no framework.

Level l solves u[next] = Φ(u[point]) + g[next], with g = 0 on level 0. States need only `+` and `-`, and are never
written to. The backward pass is the same solve from the other end, with the adjoint of Φ.

Point p is the input of layer p, and the last point is the stack's output. Each level keeps every `coarsening`-th point
of the level above. Those are the finer level's C-points, and the rest are its F-points. A point belongs to the rank of
its layer on every level, and a coarse step to the rank of its first layer. Only that placement depends on the number
of ranks, so the results do not.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import add, sub
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unistep._distributed.process_group import ProcessGroup
from unistep._utils import trees

State: TypeAlias = Any
States: TypeAlias = dict[int, State]  # This rank's, by point.
Transfer: TypeAlias = Callable[[State, int], State]  # Coarsens or refines a state. It is given the finer level.
_Value = TypeVar("_Value")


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
        # This rank's, by level.
        self.points = [[p for p in self._all_points(level) if self.owner(p) == rank] for level in range(levels)]
        coarse = [step for level in range(1, levels) for step in self.steps(level)]
        self.own_coarse_steps = [step for step in coarse if step.first in self.layers]
        # The backward solve needs each coarse step's graph, which takes one more step forward.
        self.linearizing_path = self.busiest(coarse)

    def owner(self, point: int) -> int:
        return min(((point + 1) * self.ranks - 1) // self.size, self.ranks - 1)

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


class SolverOptions(NamedTuple):
    iterations: int
    relaxations: tuple[int, ...]  # For each level but the coarsest: 0 for F, 1 for FCF, 2 for FCFCF.
    tolerance: float | None = None
    skip_down_cycle: bool = True
    full_multigrid: bool = False
    spatial: tuple[Transfer, Transfer] | None = None


class Dynamics(NamedTuple):
    """The system to solve."""

    step: Callable[[Step, State], State]  # Φ.
    final_step: Callable[[Step, State], State]  # The same Φ. Each layer gets exactly one, after all its other steps.
    squares: Callable[[Sequence[State]], list[float]]  # Each state's sum of squares.


class Solution(NamedTuple):
    end: State  # On every rank.
    states: States  # At the C-points. They can be the initial guess of another solve.
    residuals: tuple[float, ...]  # After each iteration, relative to the norm of the states.
    critical_path: int


class Worker:
    """Runs one rank's computations and messages in a pass, and defers its errors.

    A rank whose work has raised must not leave the others waiting for its states. So it keeps to the schedule and
    sends None, from which nothing is computed. All ranks raise the error at the next `all_gather` or `check`.
    """

    def __init__(self, group: ProcessGroup, label: str, to_device: Callable[[Any], Any] | None = None) -> None:
        """`to_device` moves a tensor that has come from another rank to this rank's device."""
        self._group, self._label, self._to_device = group, label, to_device
        self._errors: list[Exception] = []  # At most one. Popping it to raise it leaves no reference cycle.

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or None if it raises, if an earlier one has, or if an argument is None."""
        if self._errors or any(argument is None for argument in arguments):
            return None
        try:
            return function(*arguments)
        except Exception as error:
            self._errors.append(error)
            return None

    def exchange(self, moves: Iterable[Move], values: Mapping[int, Any]) -> dict[int, Any]:
        """Send some of `values`, and return those received, by key."""
        group, received = self._group, {}
        for sender, receiver, key in moves:
            if sender == group.rank:
                group.send(values[key], receiver)
            else:
                received[key] = self._on_device(group.receive(sender))
        return received

    def broadcast(self, value: Any, root: int) -> Any:
        return self._on_device(self._group.broadcast_object(self._label, value, root))

    def all_gather(self, value: _Value) -> list[_Value]:
        self._raise_deferred()
        return self._group.all_gather_object(self._label, value)

    def check(self) -> None:
        self._raise_deferred()
        self._group.barrier(self._label)

    def _raise_deferred(self) -> None:
        if self._errors:
            self._group.report_failure(self._label, self._errors[0])
            raise self._errors.pop()

    def _on_device(self, value: Any) -> Any:
        return value if self._to_device is None else trees.map_leaves(self._to_device, value)


class Solver:
    """One solve, which every rank runs from the same `start`.

    `u` holds the states of a level and `g` its right-hand side. `arrivals` are Φ(u) + g at the C-points: what
    C-relaxation would write there. A C-point's residual is its arrival minus its state.
    """

    def __init__(
        self, grid: Grid, options: SolverOptions, dynamics: Dynamics, worker: Worker, *, backward: bool
    ) -> None:
        self._grid, self._options, self._dynamics, self._worker = grid, options, dynamics, worker
        self._sweeps = [grid.sweeps(level, backward) for level in range(grid.levels)]
        self._first, self._last = (grid.size, 0) if backward else (0, grid.size)
        self._coarsest = grid.levels - 1
        self._path = 0
        self._squares: list[Any] = []  # For each iteration, the squared norms of this rank's residuals and states.

    def solve(self, start: State, guess: States | None = None) -> Solution:
        u = dict.fromkeys(self._grid.points[0], start)
        is_measured = self._coarsest == 0 or self._iterate(u, start, guess)
        self._relax_f(0, u, None, final=True)
        arrivals = self._run_wave(self._sweeps[0].c, u, None, final=True)
        if not is_measured:
            self._measure(arrivals, u)
        u.update(arrivals)
        residuals = self._residuals(self._squares)
        end = self._worker.broadcast(u.get(self._last), self._grid.owner(self._last))
        return Solution(end, arrivals, residuals, self._path)

    def _iterate(self, u: States, start: State, guess: States | None) -> bool:
        """Returns whether it met the tolerance. An iteration's residual is a by-product of the next one's sweep."""
        options, done = self._options, 0
        if guess is not None:
            u.update(guess)
        elif options.skip_down_cycle:
            u.update(self._nested_iteration(0, start))
            done = 1
        for iteration in range(done, options.iterations):
            arrivals = self._sweep(0, u, None)
            if iteration:
                self._measure(arrivals, u)
                if options.tolerance is not None and self._residuals(self._squares[-1:])[0] <= options.tolerance:
                    return True
            self._correct(0, u, None, arrivals, options.full_multigrid)
        return False

    def _nested_iteration(self, level: int, start: State) -> States:
        """The upward half of a cycle, from a solve on the coarsest level. There is no guess yet to relax."""
        u, attempt = dict.fromkeys(self._grid.points[level], start), self._worker.attempt
        if level < self._coarsest:
            coarse_start = self._coarsened(start, level)
            for point, state in self._nested_iteration(level + 1, coarse_start).items():
                if self._options.spatial:
                    state = attempt(add, start, self._refined(attempt(sub, state, coarse_start), level))
                u[point] = start if point == self._first else state
        self._post_relax(level, u, None, self._options.full_multigrid)
        return u

    def _correct(self, level: int, u: States, g: States | None, arrivals: States, full: bool) -> None:
        """The rest of a V-cycle after the first `_sweep`: relax, restrict, solve the coarser level, and correct."""
        attempt, below = self._worker.attempt, level + 1
        for _ in range(self._options.relaxations[level]):
            u.update(arrivals)
            arrivals = self._sweep(level, u, g)
        v = {point: self._coarsened(u[point], level) for point in self._grid.points[below]}
        residuals, coarse_g = {}, {}
        for point, stepped in self._run_wave(self._sweeps[below].everywhere, v, None).items():
            residuals[point] = self._coarsened(attempt(sub, arrivals[point], u[point]), level)
            coarse_g[point] = attempt(add, residuals[point], attempt(sub, v[point], stepped))
        solved = dict(v)
        if below < self._coarsest:
            self._correct(below, solved, coarse_g, self._sweep(below, solved, coarse_g), full)
        else:
            self._relax_f(below, solved, coarse_g)
        for point, residual in residuals.items():
            base, correction = u[point], attempt(sub, solved[point], v[point])
            if self._options.spatial:
                # A point's own residual is added in full. F-relaxation cannot recover what coarsening drops.
                base, correction = arrivals[point], attempt(sub, correction, residual)
            u[point] = attempt(add, base, self._refined(correction, level))
        self._post_relax(level, u, g, full)

    def _post_relax(self, level: int, u: States, g: States | None, full: bool) -> None:
        if level > 0:  # On level 0, whatever comes next starts with F-relaxation.
            self._relax_f(level, u, g)
            if full and level < self._coarsest:
                self._correct(level, u, g, self._run_wave(self._sweeps[level].c, u, g), full=False)

    def _sweep(self, level: int, u: States, g: States | None) -> States:
        """F-relaxation. Returns the arrivals at the C-points."""
        self._relax_f(level, u, g)
        return self._run_wave(self._sweeps[level].c, u, g)

    def _relax_f(self, level: int, u: States, g: States | None, *, final: bool = False) -> None:
        for wave in self._sweeps[level].f:
            u.update(self._run_wave(wave, u, g, final=final))

    def _run_wave(self, wave: Wave, u: States, g: States | None, *, final: bool = False) -> States:
        """Φ(u) + g at those of this rank's points to which a wave's steps lead."""
        worker, function = self._worker, self._dynamics.final_step if final else self._dynamics.step
        self._path += wave.length
        received = worker.exchange(wave.before, u)
        results = {
            goal: worker.attempt(function, step, received[origin] if origin in received else u[origin])
            for step, origin, goal in wave.tasks
        }
        results |= worker.exchange(wave.after, results)
        own = {point: state for point, state in results.items() if point in u}
        return own if g is None else {point: worker.attempt(add, state, g[point]) for point, state in own.items()}

    def _coarsened(self, state: State, level: int) -> State:
        return self._worker.attempt(self._options.spatial[0], state, level) if self._options.spatial else state

    def _refined(self, state: State, level: int) -> State:
        return self._worker.attempt(self._options.spatial[1], state, level) if self._options.spatial else state

    def _measure(self, arrivals: States, u: States) -> None:
        attempt = self._worker.attempt
        errors = [attempt(sub, state, u[point]) for point, state in arrivals.items()]

        def squares(*states: State) -> list[float]:
            return self._dynamics.squares(states) if states else []

        self._squares.append((attempt(squares, *errors), attempt(squares, *arrivals.values())))

    def _residuals(self, squares: list[Any]) -> tuple[float, ...]:
        residuals = []
        for by_rank in zip(*self._worker.all_gather(squares), strict=True):
            # In sorted order the sum does not depend on how the ranks share its terms.
            errors, states = (sum(sorted(x for part in parts for x in part)) for parts in zip(*by_rank, strict=True))
            is_finite = math.isfinite(errors + states)
            residuals.append(math.sqrt(errors / (states or errors or 1)) if is_finite else math.nan)
        return tuple(residuals)


def critical_path(grid: Grid, options: SolverOptions, *, backward: bool) -> int:
    """The sequential steps of a solve that runs all of its iterations, counted by a solve that holds no states."""
    idle = Dynamics(lambda step, state: None, lambda step, state: None, lambda states: [])
    worker = Worker(ProcessGroup(), "")
    return Solver(grid, options._replace(tolerance=None), idle, worker, backward=backward).solve(None).critical_path


class CoarseWeights:
    """Averages the weights of the layers that each coarse step spans.

    A step's sum adds those of the steps under it, in order, so that it does not depend on which ranks hold them.
    """

    def __init__(self, grid: Grid) -> None:
        self._levels: list[tuple[list[Move], list[list[Step]]]] = []
        for level in range(grid.levels - 1):
            intervals = grid.intervals(level)
            moves = [
                move
                for offset in range(1, grid.coarsening)
                for move in grid.moves((s[offset].first, s[0].first, s[offset].first) for s in intervals if s[offset:])
            ]
            self._levels.append((moves, [steps for steps in intervals if steps[0].first in grid.layers]))

    def average(self, layers: Mapping[int, Sequence[Any] | None], worker: Worker) -> dict[Step, list[Any]]:
        """From the tensors of this rank's layers, by index, the means for this rank's coarse steps."""
        sums, means = dict(layers), {}
        for moves, intervals in self._levels:
            parts = sums | worker.exchange(moves, sums)
            sums = {steps[0].first: worker.attempt(_added, *(parts[s.first] for s in steps)) for steps in intervals}
            for steps in intervals:
                step = Step(steps[0].level + 1, steps[0].first, steps[-1].stop)
                means[step] = worker.attempt(_divided, sums[step.first], step.stop - step.first)
        return means


def _added(first: Sequence[Any], *others: Sequence[Any]) -> Sequence[Any]:
    for other in others:
        first = list(itertools.starmap(add, zip(first, other, strict=True)))
    return first


def _divided(totals: Sequence[Any], count: int) -> list[Any]:
    return [total / count for total in totals]
