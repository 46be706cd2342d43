"""A run as its search sees it: points to evaluate and to accept. It keeps the history and the best point.

Only rank 0 searches. SciPy's arithmetic depends on the machine and on its thread count, so ranks that each searched
could drift apart. The others carry out its orders, and so keep the same records.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unistep.backends._interface.tensors import Array
from unistep.inverse._objective import Objective, Point
from unistep.inverse._progress import Progress
from unistep.inverse._result import Iterate, Result
from unistep.inverse._space import Space
from unistep.inverse._team import Stop, Team, interruption
from unistep.inverse._terms import TOTAL
from unistep.inverse._unknowns import Unknowns

CONVERGED = ("gtol", "ftol", "precision")


class Run:
    def __init__(
        self, objective: Objective, team: Team, progress: Progress, callback: Callable[[Iterate], object] | None
    ) -> None:
        self._objective, self._team, self._progress, self._callback = objective, team, progress, callback
        self.unknowns, self.space, self.names = objective.unknowns, objective.space, objective.ledger.names
        self.in_round = 0  # Iterations since the round began.
        self._iterations = self._evaluations = self._nonfinite = 0
        self._history: list[list[float]] = []
        self._round_starts: list[int] = []
        self._latest: Point | None = None
        self._best: Point | None = None
        self._is_shared = False  # Whether the other ranks are in the same call, and so get the same error.

    # For the search

    def begin(self, x: Array) -> Point:
        """Start a round. Any but the first refreshes the terms' data, after which earlier losses mean nothing."""
        return self._order("_begin", x)

    def evaluate(self, x: Array) -> Point:
        return self._order("_evaluate", x)

    def accept(self, point: Point, *, is_best: bool) -> Point:
        """Count an iteration that ends at `point`."""
        if point is not self._latest:
            self.evaluate(point.x)
        return self._order("_accept", is_best)

    def prefer_latest(self) -> None:
        """Make the latest point the best, though no iteration ended there."""
        self._order("_prefer_latest")

    @property
    def best(self) -> Point:
        assert self._best is not None
        return self._best

    def max_gradient(self, point: Point) -> float:
        return float(np.abs(self.space.projected(point.x, point.gradient)).max())

    # For `minimize`

    def carry_out(self, search: Callable[[Run], Stop]) -> Result:
        try:
            ending = self._lead(search) if self._team.rank == 0 else self._follow()
        except Stop as stop:
            ending = Stop(stop.reason, stop.message)  # Without the traceback, which would make a cycle.
        except KeyboardInterrupt:
            if self._team.size > 1:
                raise  # A second one, in the middle of an exchange.
            ending = interruption()
        if self._best is None:
            raise KeyboardInterrupt  # There is no point to return yet.
        best, message = self._best, ending.message
        if self._nonfinite and ending.reason != "nonfinite":
            message += f" The search stepped back from {self._nonfinite} points that were not finite."
        return Result(
            x=_values(self.unknowns, self.space, best.x),
            loss=best.loss,
            terms=self._terms(best),
            aux=best.aux,
            converged=ending.reason in CONVERGED,
            reason=ending.reason,
            message=message,
            iterations=self._iterations,
            evaluations=self._evaluations,
            nonfinite=self._nonfinite,
            history=dict(zip((TOTAL, *self.names), np.transpose(self._history).tolist(), strict=True)),
            round_starts=self._round_starts,
        )

    def _lead(self, search: Callable[[Run], Stop]) -> Stop:
        try:
            ending = search(self)
        except Exception:
            if self._is_shared or self._team.size == 1:
                raise
            self._team.from_leader(("fail", ()))
            with self._team.together():
                raise
        self._team.from_leader(("end", ending.args))
        return ending

    def _follow(self) -> Stop:
        while True:
            order, arguments = self._team.from_leader(("", tuple[Any, ...]()))
            if order == "end":
                return Stop(*arguments)
            if order == "fail":
                with self._team.together():
                    pass  # It raises the leader's error.
            getattr(self, order)(*arguments)

    def _order(self, order: str, *arguments: Any) -> Point:
        self._is_shared = True
        self._team.from_leader((order, arguments))
        getattr(self, order)(*arguments)
        self._is_shared = False
        assert self._latest is not None
        return self._latest

    # On every rank

    def _evaluate(self, x: Array) -> Point:
        self._latest = point = self._objective.evaluate(x)
        self._evaluations += 1
        self._nonfinite += bool(point.defect)
        return point

    def _begin(self, x: Array) -> None:
        if self._round_starts:
            self._objective.refresh(x)
        if (point := self._evaluate(x)).defect:
            number = len(self._round_starts)
            raise Stop("nonfinite", f"After the refresh, {point.defect}. This is the best point of round {number}.")
        self._round_starts.append(len(self._history))
        self.in_round = 0
        self._record(point, is_best=True)

    def _accept(self, is_best: bool) -> None:
        point = self._latest
        assert point is not None
        self._iterations += 1
        self.in_round += 1
        self._record(point, is_best)
        with self._team.together():
            if self._callback is not None:
                self._team.asked_to_stop = self._asks_to_stop(self._callback, point)

    def _prefer_latest(self) -> None:
        self._best = self._latest

    def _record(self, point: Point, is_best: bool) -> None:
        self._history.append([point.loss, *point.values.tolist()])
        if is_best:
            self._best = point
        self._progress.show(self._iterations, len(self._round_starts), self.in_round, point.loss, self._terms(point))

    def _asks_to_stop(self, callback: Callable[[Iterate], object], point: Point) -> bool:
        make_x = functools.partial(_values, self.unknowns, self.space, point.x)
        counts = self._iterations, len(self._round_starts)
        state = Iterate(*counts, point.loss, self._terms(point), dict(point.aux), self.max_gradient(point), make_x)
        try:
            answer = callback(state)
        except StopIteration:  # SciPy's way.
            return True
        # Only a truth value counts, since a lambda returns whatever its one call does.
        tensors = self.unknowns.backend.tensors
        answer = tensors.to_numpy(answer)[()] if tensors.owns(answer) else answer
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def _terms(self, point: Point) -> dict[str, float]:
        return dict(zip(self.names, point.values.tolist(), strict=True))


def _values(unknowns: Unknowns, space: Space, x: Array) -> Any:
    return unknowns.values(space.whole(x))
