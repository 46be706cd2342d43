"""SciPy's L-BFGS-B, kept going through rounding and through points that are not finite.

Near a minimum the loss changes with the square of the error, so in float32 it stops changing while x is still wrong in
its fourth digit. The gradient is good to the seventh. So where a change is lost in rounding, SciPy is given the
integral of the gradient along the step instead, as in Hager and Zhang's approximate Wolfe conditions.

SciPy's own verdict is not used: it reports convergence also when a line search has made no progress.
Nor is one look along the gradient enough: the rounding of a stiff entry can fill it, and hide a soft one entirely.

Where the gradient's entries differ widely in size, the unit of each is measured now and then, and before a round is
called converged. If a step in those units pays, SciPy starts again in them. Otherwise it goes on undisturbed.
"""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from unistep._utils.errors import MissingFrameworkError, some
from unistep.backends._interface.tensors import Array
from unistep.inverse._limits import Limits
from unistep.inverse._objective import Point, dot
from unistep.inverse._rounding import LOSS_ULPS, Surroundings, largest
from unistep.inverse._run import Run
from unistep.inverse._scaling import measure_units, powers_of_two, spread
from unistep.inverse._team import Stop

_FINEST = 1e-12  # No change of x that is relatively smaller is worth an iteration, even in float64.
_ZERO = 2.0**-52  # x counts as zero below this share of its start.
_TINY_STEPS, _IDLE_STEPS = 3, 30  # This many in a row end a round.
_UNEVEN = 16  # Units that lie closer together than this factor are not worth SciPy's memory.
_FIRST_REVIEW = 8  # The iteration after which the units are first looked at.
_RIVAL_STEPS = 3  # One step in new units must gain as much as this many did in the old.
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
        self._tiny_steps = self._idle_steps = 0
        self._loss_to_beat, self._gradient_to_beat = start.loss, math.inf
        # SciPy's first step has length 1, so it gets x in this unit, and the loss times this scale.
        self._unit = self._scale = 1.0
        self._sizes: Array | float = 1.0  # Further units, one for each entry, once a single one has got stuck.
        self._peaks = np.abs(start.gradient)  # Each entry's largest gradient since the units were last measured.
        self._losses = collections.deque([start.loss], maxlen=_RIVAL_STEPS + 1)
        self._start, self._next_review, self._loss_when_rescaled = start, _FIRST_REVIEW, math.inf
        self._is_rescaled = False  # Whether SciPy is running in units that are out of date.
        self._previous: Array | None = None  # x before the last iteration.
        self._stand_at(start, start.loss)
        self._ending = limits.reached(run, start)

    def finish(self) -> Stop:
        while self._ending is None:
            made = self._run.in_round
            if self._around.slope.any():
                self._call_scipy()
            if self._ending is None:
                self._after_scipy(moved=self._run.in_round > made)
        return self._ending

    def _stand_at(self, point: Point, value: float) -> None:
        """`value` is what SciPy takes for the loss there."""
        self._point, self._value = point, value
        self._around = Surroundings(point, self._space, self._resolution)
        # Of the trials since then: the last with its value, the lowest, and what was not finite.
        self._trial, self._lowest, self._defect = (point, value), point, ""

    def _call_scipy(self) -> None:
        optimize, bounds, unit = require_scipy(), self._space.bounds, self._unit * self._sizes
        is_scaled, self._is_rescaled = bool(np.any(unit != 1)), False
        # L-BFGS-B's first step within bounds is the gradient itself, which in small units would change nothing.
        steepest = largest(self._around.slope * unit)
        self._scale = 1 / _power_of_two(steepest) if steepest < 1e-6 or is_scaled else 1.0
        is_scaled |= self._scale != 1
        this, factor = weakref.proxy(self), self._scale * unit  # SciPy keeps its functions in a reference cycle.
        gradients: list[Array] = []

        def value_at(x: Array) -> float:
            value, gradient = this._try(x * unit if is_scaled else x)  # SciPy passes a copy.
            gradients[:] = [gradient * factor if is_scaled else gradient]
            return float(value * this._scale)

        optimize.minimize(
            value_at,
            self._point.x / unit,
            jac=lambda x: gradients.pop(),  # It comes after the value. jac=True would compare and copy x again.
            method="L-BFGS-B",
            bounds=bounds and optimize.Bounds(bounds[0] / unit, bounds[1] / unit),
            callback=lambda intermediate_result: this._on_iteration(),
            options={"maxcor": self._memory, "ftol": 0, "gtol": 0, "maxiter": _NEVER, "maxfun": _NEVER},
        )

    def _try(self, x: Array) -> tuple[float, Array]:
        """The value and the gradient for SciPy."""
        here, hide = self._point, self._around.hide
        self._trial = here, self._value
        if np.array_equal(x[::1024], here.x[::1024]) and np.array_equal(x, here.x):
            return self._value, here.gradient
        point = self._run.evaluate(self._space.clip(x))
        if point.defect:
            # SciPy goes astray on a NaN. A parabola with its minimum at a quarter of the step sends it back there.
            self._defect = point.defect
            rise = abs(dot(here.gradient, point.x - here.x))
            return math.nextafter(self._value + rise, math.inf) if rise < math.inf else math.inf, -3 * here.gradient
        np.maximum(self._peaks, np.abs(point.gradient), out=self._peaks)
        value, change = point.loss + (self._value - here.loss), point.loss - here.loss
        # The second test keeps a wrong gradient from leading uphill by many small steps.
        if hide(abs(change)) and hide(point.loss - self._loss_to_beat):
            integral = dot(here.gradient + point.gradient, point.x - here.x) / 2
            if hide(abs(integral - change)):
                value = self._value + integral
        self._trial = point, value
        if point.loss < self._lowest.loss:
            self._lowest = point
        return value, point.gradient

    def _on_iteration(self) -> None:
        point, value = self._trial
        # A line search that has run into rounding ends wherever it is.
        if point is self._point or value > self._value:
            raise StopIteration
        self._step_to(point, value, is_whole=not self._defect)
        if self._ending is not None or self._is_stalled or self._review_units():
            raise StopIteration

    def _step_to(self, point: Point, value: float, *, is_whole: bool = False) -> None:
        """Only a whole step shows how much there is to gain: not a probe, nor one that a NaN has cut short."""
        before, around, sizes = self._point, self._around, self._sizes
        point, self._previous = self._run.accept(point, is_best=True), before.x
        self._stand_at(point, value)
        self._losses.append(point.loss)
        if around.hide(self._loss_to_beat - point.loss):
            is_tiny = largest((point.x - before.x) / sizes) <= self._resolution * largest(point.x / sizes) / 4
            slope = self._around.slope * sizes
            gradient = dot(slope, slope)
            self._tiny_steps = self._tiny_steps + 1 if is_tiny else 0
            self._idle_steps = 0 if gradient < self._gradient_to_beat else self._idle_steps + 1
            self._gradient_to_beat = min(gradient, self._gradient_to_beat)
        else:
            self._loss_to_beat, self._gradient_to_beat, self._tiny_steps, self._idle_steps = point.loss, math.inf, 0, 0
        self._ending = self._limits.reached(self._run, point, before if is_whole else None)
        # Towards a minimum at 0 there would be ever more digits to find.
        if self._ending is None and self._is_zero(point) and self._is_zero(before) and not self._rescale():
            self._ending = Stop("precision", "x is zero, to within the rounding of its start.")

    def _is_zero(self, point: Point) -> bool:
        start, sizes = self._start, self._sizes
        return point.length < _ZERO * start.length and largest(point.x / sizes) < _ZERO * largest(start.x / sizes)

    def _review_units(self) -> bool:
        """Whether they have changed. The reviews get rarer, and more quickly so while they find nothing."""
        if not self._is_rescaled and (made := self._run.in_round) >= self._next_review:
            self._next_review = made * (2 if self._rescale(rival=self._losses[0] - self._point.loss) else 4)
        return self._is_rescaled

    def _rescale(self, rival: float = 0.0) -> bool:
        """Measures the entries' units, and takes them if they are new and a step in them gains more than `rival`."""
        here, slope = self._point, self._around.slope
        if self._around.hide(self._loss_when_rescaled - here.loss) or spread(self._peaks * self._sizes) < _UNEVEN:
            return False
        units = measure_units(self._run, here, self._start.loss - here.loss)
        if units is None or spread(units / self._sizes) < _UNEVEN:
            return False
        step = -slope * units * units
        if not self._around.hide(rival) and not self._gain_along(step) > rival:
            return False
        self._sizes, self._peaks = powers_of_two(units), np.abs(here.gradient)
        self._unit = _power_of_two(max(largest(step / self._sizes), self._reach(self._sizes)))
        self._is_rescaled, self._loss_when_rescaled = True, here.loss
        self._gradient_to_beat, self._tiny_steps, self._idle_steps = math.inf, 0, 0
        return True

    def _gain_along(self, step: Array) -> float:
        """The better of the whole step, and of the part of it that the slopes at its ends point to."""
        here = self._point
        whole = self._run.evaluate(self._space.clip(here.x + step))
        fall, curvature = -dot(here.gradient, whole.x - here.x), dot(whole.gradient - here.gradient, whole.x - here.x)
        share = min(max(fall / curvature, 1 / 16), 4) if curvature > 0 else 1 / 4 if whole.defect else 4
        part = self._run.evaluate(self._space.clip(here.x + share * step))
        return max((here.loss - point.loss for point in (whole, part) if not point.defect), default=0.0)

    @property
    def _is_stalled(self) -> bool:
        return self._tiny_steps >= _TINY_STEPS or self._idle_steps >= _IDLE_STEPS

    def _reach(self, sizes: Array | float) -> float:
        """A step that is short, and yet clear of rounding."""
        return math.sqrt(self._run.unknowns.eps) * largest(self._point.x / sizes)

    def _after_scipy(self, moved: bool) -> None:
        """Leaves `_ending` None if it is worth starting SciPy again, with its memory empty."""
        if self._is_lower(self._lowest):  # A line search can fail after it has found a better point.
            self._step_to(self._lowest, 0.0)
        elif not moved or self._is_stalled or not self._around.slope.any():
            self._ending = self._verdict()
        if self._ending is None:
            self._review_units()
        self._value = 0.0  # Counted from here, changes far below the last place of the loss still show in float64.
        if self._previous is not None and not self._is_rescaled:
            last_step = largest((self._point.x - self._previous) / self._sizes)
            self._unit = _power_of_two(max(last_step, self._reach(self._sizes)))

    def _is_lower(self, point: Point) -> bool:
        return not (point.defect or self._around.hide(self._point.loss - point.loss))

    def _verdict(self) -> Stop | None:
        """Looks down the slope for whether the loss could be any lower."""
        here = self._point
        if not self._around.slope.any():
            hint = "" if self._run.in_round else " That is so at the start, which may be a saddle or a plateau."
            return Stop("gtol", f"The gradient is zero, or points out of the bounds.{hint}")
        if self._rescale():
            return None
        plain = self._probe(self._sizes)
        if self._point is here:
            self._probe(_sizes_of(here.x))
        if self._point is not here:
            return self._ending
        if plain.is_level:
            kind = "float64" if self._run.unknowns.eps < _FINEST else "float32"
            return Stop("precision", f"What is left to gain along the gradient is within the rounding of {kind}.")
        if self._unit == 1 and self._previous is None and 0 < plain.distance < 1e-6:
            self._unit = _power_of_two(plain.distance)  # Too small for a line search to get down to.
            return None
        if defect := plain.defect or self._defect:
            return Stop("nonfinite", f"However short the step, {defect}. Keep x where all is defined, with bounds.")
        return Stop("line_search", _why_stuck(self._run, here))

    def _probe(self, sizes: Array | float) -> _Probe:
        """Goes down the slope that x has in these units. If the loss is lower there, the search goes on in them."""
        here, slope = self._point, self._around.slope * sizes
        reach = self._reach(sizes) or 1e-8 * self._unit
        direction = -slope / (largest(slope) or 1) * sizes
        point = self._run.evaluate(self._space.clip(here.x + reach * direction))
        found = _Probe(False, 0.0, point.defect)
        if not (point.defect or self._is_lower(point)):
            step = point.x - here.x
            fall, curvature = -dot(here.gradient, step), dot(point.gradient - here.gradient, step)
            gain, distance = (fall / curvature * fall / 2, fall / curvature * reach) if curvature > 0 else (fall, 0.0)
            found = _Probe(self._around.hide(gain), distance, "")
            if not found.is_level and 0 < distance < math.inf:
                point = self._run.evaluate(self._space.clip(here.x + distance * direction))
        if self._is_lower(point):
            self._sizes = sizes
            self._step_to(point, 0.0)
        return found


class _Probe(NamedTuple):
    is_level: bool  # Whether what is left to gain along it is within rounding.
    distance: float  # To the lowest point of its parabola, or 0 if there is none.
    defect: str


def _sizes_of(x: Array) -> Array:
    """A power of two near each entry. A zero says nothing of its units, and takes the largest entry's."""
    return powers_of_two(np.abs(np.where(x == 0, largest(x), x)))


def _why_stuck(run: Run, point: Point) -> str:
    again = run.evaluate(point.x).values
    differ = ~np.isclose(again, point.values, rtol=LOSS_ULPS * run.unknowns.eps, atol=0, equal_nan=True)
    if random := [name for name, differs in zip(run.names, differ, strict=True) if differs]:
        return (
            f"The term {some(random)} gave two values at the same x, and L-BFGS needs a function. Draw random data in "
            "refresh, or pass an optimizer."
        )
    return (
        "The loss does not fall as its gradient says. It has a kink here, or loses digits to cancellation, or the "
        "gradient is wrong."
    )


def _power_of_two(size: float) -> float:
    """One near `size`. Scaling by it rounds nothing."""
    return 2.0 ** min(max(math.frexp(size)[1], -500), 500)
