"""When a round ends, whatever searches in it."""

from __future__ import annotations

from typing import NamedTuple

from unistep.inverse._objective import Point
from unistep.inverse._rounding import LOSS_ULPS
from unistep.inverse._run import Run
from unistep.inverse._team import Stop


class Limits(NamedTuple):
    iterations: int
    rounds: int
    ftol: float | None
    gtol: float | None

    def reached(self, run: Run, point: Point, before: Point | None = None) -> Stop | None:
        """The tolerances are tested as SciPy tests them. `before` is where a whole step to `point` began."""
        # They speak for the result, so not at a point that an optimizer has reached by leaving a better one.
        above_best = point.loss - run.best.loss - LOSS_ULPS * point.rounding
        if self.gtol is not None and above_best <= 0 and run.max_gradient(point) <= self.gtol:
            return Stop("gtol", f"No entry of the gradient is above gtol={self.gtol:g}.")
        if self.ftol is not None and before is not None:
            size = max(abs(before.loss), abs(point.loss), 1)
            if max(abs(before.loss - point.loss), above_best) <= self.ftol * size:
                return Stop("ftol", f"The last iteration changed the loss by no more than ftol={self.ftol:g}.")
        if run.in_round >= self.iterations:
            return Stop("iterations", f"It reached iterations={self.iterations}. To go on, start again from result.x.")
        return None
