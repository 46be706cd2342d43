"""What a stack's solves did, and the warning when one has not converged."""

from __future__ import annotations

import math
from typing import NamedTuple

from unistep._utils.errors import ConvergenceWarning, warn
from unistep.parallel._layers.solver import Solution

# Below these, a residual may grow by rounding alone.
_ROUNDING = {"float64": 1e-13, "float32": 1e-5, "float16": 1e-2, "bfloat16": 1e-1}


class Solve(NamedTuple):
    """One pass through a `LayerParallel`. It is the same on every rank."""

    residuals: tuple[float, ...]  # After each iteration: the jumps at the C-points, over the norm of the states there.
    converged: bool  # Whether it reached the tolerance. Without one, whether the residual did not grow.
    critical_path: int  # The layer steps that it took one after another, if messages cost nothing.


class Solves(NamedTuple):
    """What the last call of a `LayerParallel` did."""

    forward: Solve
    backward: Solve | None  # None until a backward pass has gone through that call.

    @property
    def critical_path(self) -> int:
        """The layer steps of both passes together."""
        return sum(solve.critical_path for solve in self if solve is not None)


class Judge:
    """Warns the 1st, 10th, 100th time and so on in each direction, so that a long run is not flooded."""

    def __init__(self) -> None:
        self._failures = {"forward": 0, "backward": 0}

    @staticmethod
    def report(solution: Solution, tolerance: float | None, dtype: str) -> Solve:
        residuals = solution.residuals
        limit = tolerance or (residuals and max(min(1.0, *residuals), _ROUNDING[dtype]))
        return Solve(residuals, not residuals or residuals[-1] <= float(limit or 0), solution.critical_path)

    def complain(self, direction: str, solve: Solve, tolerance: float | None) -> None:
        self._failures[direction] = count = self._failures[direction] + 1
        if not math.log10(count).is_integer():
            return
        residuals = solve.residuals
        shown = ", ".join(f"{residual:.1e}" for residual in residuals[-4:])
        is_falling = tolerance is not None and residuals[-1] <= min(1.0, *residuals)
        warn(
            f"The {direction} solve of a LayerParallel {'missed its tolerance' if is_falling else 'is diverging'}"
            f"{f' for the {count}th time' * (count > 1)}: its last residuals were {shown}. Use "
            f"{'more iterations, ' * is_falling}fewer levels, a smaller coarsening or a shorter final_time.",
            ConvergenceWarning,
        )
