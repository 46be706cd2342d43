"""SciPy's L-BFGS-B, kept going through rounding and through points that are not finite.

Near a minimum the loss changes with the square of the error, so in float32 it stops changing while x is still wrong in
its fourth digit. The gradient is good to the seventh. So where a change is lost in rounding, SciPy is given the
integral of the gradient along the step instead, as in Hager and Zhang's approximate Wolfe conditions.

SciPy's own verdict is not used: it reports convergence also when a line search has made no progress.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from unistep._errors import MissingFrameworkError, some
from unistep.backends._tensors import Array
from unistep.inverse._limits import Limits
from unistep.inverse._objective import Point
from unistep.inverse._run import Run
from unistep.inverse._team import Stop

_LOSS_ULPS, _X_ULPS = 64, 8  # The rounding to allow for in a loss, and in the x at which it is taken.
_FINEST = 1e-12  # No change of x that is relatively smaller is worth an iteration, even in float64.
_TINY_STEPS, _IDLE_STEPS = 3, 30  # This many in a row end a round.
_NEVER = 2**31 - 1


def require_scipy() -> Any:
    try:
        import scipy.optimize
    except ImportError as error:
        raise MissingFrameworkError(
            "L-BFGS needs SciPy: pip install 'unistep[scipy]'. Or pass one of unistep's optimizers."
        ) from error
    return scipy.optimize


def search(run: Run, limits: Limits, memory: int) -> Stop:
    x = run.space.start()
    for _ in range(limits.rounds):
        # A new round is another function, of which the old one's curvature says nothing.
        ending = _Round(run, limits, memory, run.begin(x)).finish()
        x = run.best.x
    return ending


class _Round:
    def __init__(self, run: Run, limits: Limits, memory: int, start: Point) -> None:
        self._run, self._space, self._limits, self._memory = run, run.space, limits, memory
        self._resolution = max(run.unknowns.eps, _FINEST)
        self._start_size = _largest(start.x)
        self._tiny_steps = self._idle_steps = 0
        self._loss_to_beat, self._gradient_to_beat = start.loss, math.inf
        self._offset = 0.0  # What SciPy has been told at this point, less its loss.
        # SciPy's first step has length 1, so it gets x in this unit, and the loss times this scale.
        self._unit = self._scale = 1.0
        self._last_step = 0.0
        self._stand_at(start, start.loss)
        self._ending = limits.reached(run, start)

    def finish(self) -> Stop:
        while self._ending is None:
            made = self._run.in_round
            if self._slope.any():
                self._call_scipy()
            if self._ending is None:
                self._after_scipy(moved=self._run.in_round > made)
        return self._ending

    def _stand_at(self, point: Point, value: float) -> None:
        self._point, self._value = point, value
        self._slope = self._space.unblocked(point.x, point.gradient)
        moved_by_rounding = _dot(np.abs(self._slope), np.abs(point.x) * self._resolution)
        self._noise = _LOSS_ULPS * point.rounding + _X_ULPS * moved_by_rounding
        # Of the trials since then:
        self._trial, self._lowest, self._defect = (point, value), point, ""

    def _call_scipy(self) -> None:
        optimize, bounds = require_scipy(), self._space.bounds
        # L-BFGS-B's first step within bounds is the gradient itself, which in small units would change nothing.
        largest, unit = _largest(self._slope) * self._unit, self._unit
        self._scale = 1 / _power_of_two(largest) if largest < 1e-6 or unit != 1 else 1.0
        this = weakref.proxy(self)  # SciPy keeps its functions in a reference cycle.
        optimize.minimize(
            lambda x: this._tell(x * unit),
            self._point.x / unit,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds and optimize.Bounds(bounds[0] / unit, bounds[1] / unit),
            callback=lambda intermediate_result: this._on_iteration(),
            options={"maxcor": self._memory, "ftol": 0, "gtol": 0, "maxiter": _NEVER, "maxfun": _NEVER},
        )

    def _tell(self, x: Array) -> tuple[float, Array]:
        """The value and the gradient for SciPy."""
        here, factor = self._point, self._scale * self._unit
        if x[0] == here.x[0] and np.array_equal(x, here.x):
            self._trial = here, self._value
            return self._value * self._scale, here.gradient * factor
        if not np.isfinite(x).all():
            self._defect = "the search's own arithmetic overflowed"
            return math.inf, here.gradient.copy()
        point = self._run.evaluate(self._space.clip(x))
        if point.defect:
            # SciPy goes astray on a NaN. A parabola with its minimum at a quarter of the step sends it back there.
            self._defect, self._trial = point.defect, (here, self._value)
            rise = abs(_dot(here.gradient, point.x - here.x))
            return math.nextafter((self._value + rise) * self._scale, math.inf), here.gradient * (-3 * factor)
        value, change = point.loss + self._offset, point.loss - here.loss
        # The second test keeps a wrong gradient from leading uphill by many small steps.
        if abs(change) <= self._noise and point.loss <= self._loss_to_beat + self._noise:
            integral = _dot(here.gradient + point.gradient, point.x - here.x) / 2
            if abs(integral - change) <= self._noise:
                value = self._value + integral
        self._trial = point, value
        if point.loss < self._lowest.loss:
            self._lowest = point
        return value * self._scale, point.gradient * factor

    def _on_iteration(self) -> None:
        point, value = self._trial
        # A line search that has run into rounding ends wherever it is.
        if point is self._point or value > self._value:
            raise StopIteration
        self._step_to(point, value)
        if self._ending is not None or self._is_stalled:
            raise StopIteration

    def _step_to(self, point: Point, value: float) -> None:
        before, noise = self._point, self._noise
        point = self._run.accept(point, is_best=True)
        self._offset, self._last_step = value - point.loss, _largest(point.x - before.x)
        self._stand_at(point, value)
        if point.loss < self._loss_to_beat - noise:
            self._loss_to_beat, self._tiny_steps, self._idle_steps = point.loss, 0, 0
            self._gradient_to_beat = math.inf
        else:
            is_tiny = self._last_step <= self._resolution * _largest(point.x) / 4
            gradient = _dot(self._slope, self._slope)
            self._tiny_steps = self._tiny_steps + 1 if is_tiny else 0
            self._idle_steps = 0 if gradient < self._gradient_to_beat else self._idle_steps + 1
            self._gradient_to_beat = min(gradient, self._gradient_to_beat)
        self._ending = self._limits.reached(self._run, point, before)
        # Towards a minimum at 0 there would be ever more digits to find.
        if self._ending is None and all(_largest(each.x) < 2.0**-52 * self._start_size for each in (point, before)):
            self._ending = Stop("precision", "x is zero, to within the rounding of its start.")

    @property
    def _is_stalled(self) -> bool:
        return self._tiny_steps >= _TINY_STEPS or self._idle_steps >= _IDLE_STEPS

    def _after_scipy(self, moved: bool) -> None:
        """Leaves `_ending` None if it is worth starting SciPy again, with its memory empty."""
        # Counted from here, changes that are far below the last place of the loss still show in float64.
        self._value, self._offset = 0.0, -self._point.loss
        if self._is_lower(self._lowest):  # A line search can fail after it has found a better point.
            self._step_to(self._lowest, self._lowest.loss + self._offset)
        elif not moved or self._is_stalled or not self._slope.any():
            self._ending = self._verdict()
        if self._last_step:
            self._unit = _power_of_two(max(self._last_step, self._reach))

    @property
    def _reach(self) -> float:
        """A step that is short, and yet clear of rounding."""
        return math.sqrt(self._run.unknowns.eps) * _largest(self._point.x)

    def _is_lower(self, point: Point) -> bool:
        return not point.defect and point.loss < self._point.loss - self._noise

    def _verdict(self) -> Stop | None:
        """Looks down the slope for whether the loss could be any lower."""
        here = self._point
        if not self._slope.any():
            return Stop("gtol", "The gradient is zero, or points out of the bounds.")
        reach = self._reach or 1e-8 * self._unit
        probe = self._run.evaluate(self._space.clip(here.x - self._slope / _largest(self._slope) * reach))
        if self._is_lower(probe):
            self._step_to(probe, probe.loss + self._offset)
            return self._ending
        if not probe.defect:
            step = probe.x - here.x
            fall, curvature = -_dot(here.gradient, step), _dot(probe.gradient - here.gradient, step)
            if (fall / curvature * fall / 2 if curvature > 0 else fall) <= self._noise < math.inf:
                kind = "float64" if self._run.unknowns.eps < _FINEST else "float32"
                return Stop("precision", f"What is left to gain along the gradient is within the rounding of {kind}.")
            if curvature > 0 and self._unit == 1 and not self._last_step and fall / curvature * reach < 1e-6:
                self._unit = _power_of_two(fall / curvature * reach)  # Too small for a line search to get down to.
                return None
        if defect := probe.defect or self._defect:
            return Stop("nonfinite", f"However short the step, {defect}. Keep x where all is defined, with bounds.")
        again = self._run.evaluate(here.x)
        differ = np.abs(again.values - here.values) > _LOSS_ULPS * self._run.unknowns.eps * np.abs(here.values)
        if random := [name for name, differs in zip(self._run.names, differ, strict=True) if differs]:
            return Stop(
                "line_search",
                f"The term {some(random)} gave two values at the same x, and L-BFGS needs a function. Draw random data "
                "in refresh, or pass an optimizer.",
            )
        return Stop(
            "line_search",
            "The loss does not fall as its gradient says. It has a kink here, or loses digits to cancellation, or the "
            "gradient is wrong.",
        )


def _power_of_two(size: float) -> float:
    """One near `size`. Scaling by it rounds nothing."""
    return 2.0 ** min(max(math.frexp(size)[1], -500), 500)


def _dot(a: Array, b: Array) -> float:
    # Not through BLAS, whose threads would go on spinning on the cores that the framework needs next.
    with np.errstate(all="ignore"):
        return float(np.einsum("i,i", a, b))


def _largest(array: Array) -> float:
    return float(max(array.max(), -array.min()))
