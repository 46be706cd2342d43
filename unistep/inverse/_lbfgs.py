"""SciPy's L-BFGS-B, made robust to rounding, to bad scaling and to points that are not finite.

**Rounding.** Near a minimum the loss changes with the square of the error, so in float32 it stops changing while x is
still wrong in its fourth digit. The gradient is good to the seventh. So where a change is lost in rounding, SciPy is
given the integral of the gradient along the step instead, as in Hager and Zhang's approximate Wolfe conditions.

**Convergence.** SciPy's own verdict is not used, since it also reports convergence when a line search has made no
progress. Nor is one probe along the gradient enough: the rounding of a stiff entry can hide a soft one entirely.

**Scaling.** Where the gradient's entries differ widely in size, a diagonal preconditioner is measured from time to
time, and before a round is declared converged. If a step with it pays, SciPy is restarted with it.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from unistep._utils.errors import MissingFrameworkError, some
from unistep.backends._interface.tensors import Array
from unistep.inverse._driver import Driver
from unistep.inverse._objective import LOSS_ULPS, Point, dot
from unistep.inverse._stopping import Stop
from unistep.inverse._unknowns import SearchSpace

_FINEST = 1e-12  # A smaller relative change of x is not worth an iteration, even in float64.
_ZERO = 2.0**-52  # x counts as zero below this fraction of its start.
_X_ULPS = 8  # The rounding error to allow for in x, in units of its last place.
_TINY_STEPS, _IDLE_STEPS = 3, 30  # This many in a row, with x or the gradient not changing, mean a stall.
_UNEVEN = 16  # Scales that differ by less than this factor are not worth discarding L-BFGS's history.
_FIRST_REVIEW = 8  # The iteration after which the scales are first measured.
_RIVAL_STEPS = 3  # One step with new scales must gain as much as this many did with the old.
_SAMPLES = 3  # The random steps that an estimate of curvature rests on. A single one's response can cancel by chance.
_SWEEPS = 12  # Of Ruiz's iteration. Each takes at least the square root of the factor by which a scale is wrong.
_SETTLED = 2.0  # The iteration ends when no scale has changed by more than this factor.
_NEVER = 2**31 - 1


def require_scipy() -> Any:
    try:
        import scipy.optimize
    except ImportError as error:
        raise MissingFrameworkError(
            "L-BFGS needs SciPy: pip install 'unistep[scipy]'. Or pass one of unistep's optimizers."
        ) from error
    return scipy.optimize


def search(driver: Driver, memory: int) -> Stop:
    x = driver.space.start()
    for _ in range(driver.criteria.rounds):
        # The data has been refreshed, so a new round starts without the old one's curvature.
        ending = _Round(driver, memory, driver.begin(x)).finish()
        x = driver.best.x
    return ending


class _Round:
    """One round: it restarts SciPy until a stopping criterion is met, or no lower point can be found."""

    def __init__(self, driver: Driver, memory: int, start: Point) -> None:
        self._driver, self._space, self._memory = driver, driver.space, memory
        self._resolution = max(driver.unknowns.eps, _FINEST)
        self._tiny_steps = self._idle_steps = 0
        self._loss_to_beat, self._gradient_to_beat = start.loss, math.inf
        self._unit = 1.0  # SciPy's first step has length 1, so it is given x in this unit.
        self._scales: Array | float = 1.0  # The diagonal preconditioner: a further scale for each entry.
        self._peaks = np.abs(start.gradient)  # Each entry's largest gradient since the scales were last measured.
        self._losses = collections.deque([start.loss], maxlen=_RIVAL_STEPS + 1)
        self._start, self._next_review, self._loss_when_rescaled = start, _FIRST_REVIEW, math.inf
        self._is_rescaled = False  # Whether SciPy is running with scales that are out of date.
        self._previous: Array | None = None  # x before the last iteration.
        self._move_to(start, start.loss)
        self._ending = driver.check_criteria(start)

    def finish(self) -> Stop:
        while self._ending is None:
            made = self._driver.in_round
            if self._noise.slope.any():
                self._call_scipy()
            if self._ending is None:
                self._after_scipy(moved=self._driver.in_round > made)
        return self._ending

    def _move_to(self, point: Point, value: float) -> None:
        """Make `point` the current iterate. `value` is the loss that SciPy was given there."""
        self._point, self._value = point, value
        self._noise = _RoundingNoise(point, self._space, self._resolution)
        # Of the trials since then: the last with its value, the lowest, and what was not finite.
        self._trial, self._lowest, self._nonfinite = (point, value), point, ""

    def _call_scipy(self) -> None:
        optimize, bounds, unit = require_scipy(), self._space.bounds, self._unit * self._scales
        is_scaled, self._is_rescaled = bool(np.any(unit != 1)), False
        # L-BFGS-B's first step within bounds is the gradient itself, which in small units would change nothing.
        steepest = _largest(self._noise.slope * unit)
        scale = 1 / _power_of_two(steepest) if steepest < 1e-6 or is_scaled else 1.0
        is_scaled |= scale != 1
        this, factor = weakref.proxy(self), scale * unit  # SciPy keeps its functions in a reference cycle.
        gradients: list[Array] = []

        def value_at(x: Array) -> float:
            value, gradient = this.value_and_gradient(x * unit if is_scaled else x)  # SciPy passes a copy.
            gradients[:] = [gradient * factor if is_scaled else gradient]
            return float(value * scale)

        optimize.minimize(
            value_at,
            self._point.x / unit,
            jac=lambda x: gradients.pop(),  # It comes after the value. jac=True would compare and copy x again.
            method="L-BFGS-B",
            bounds=bounds and optimize.Bounds(bounds[0] / unit, bounds[1] / unit),
            callback=lambda intermediate_result: this.on_iteration(),
            options={"maxcor": self._memory, "ftol": 0, "gtol": 0, "maxiter": _NEVER, "maxfun": _NEVER},
        )

    def value_and_gradient(self, x: Array) -> tuple[float, Array]:
        """What SciPy gets for a trial point of its line search."""
        here, explains = self._point, self._noise.explains
        self._trial = here, self._value
        if np.array_equal(x[::1024], here.x[::1024]) and np.array_equal(x, here.x):
            return self._value, here.gradient
        point = self._driver.evaluate(self._space.clip(x))
        if point.nonfinite:
            # SciPy's line search cannot handle a NaN. It gets a parabola whose minimum is at a quarter of the step.
            self._nonfinite = point.nonfinite
            rise = abs(dot(here.gradient, point.x - here.x))
            return math.nextafter(self._value + rise, math.inf) if rise < math.inf else math.inf, -3 * here.gradient
        np.maximum(self._peaks, np.abs(point.gradient), out=self._peaks)
        value, change = point.loss + (self._value - here.loss), point.loss - here.loss
        # The second test keeps a wrong gradient from leading uphill by many small steps.
        if explains(abs(change)) and explains(point.loss - self._loss_to_beat):
            integral = dot(here.gradient + point.gradient, point.x - here.x) / 2
            if explains(abs(integral - change)):
                value = self._value + integral
        self._trial = point, value
        if point.loss < self._lowest.loss:
            self._lowest = point
        return value, point.gradient

    def on_iteration(self) -> None:
        point, value = self._trial
        # A line search that has run into rounding ends wherever it is.
        if point is self._point or value > self._value:
            raise StopIteration
        self._step_to(point, value, is_full_step=not self._nonfinite)
        if self._ending is not None or self._is_stalled or self._review_scales():
            raise StopIteration

    def _step_to(self, point: Point, value: float, *, is_full_step: bool = False) -> None:
        """Count an iteration. `ftol` applies only to a full step: not to a probe, nor to one that a NaN cut short."""
        before, noise, scales = self._point, self._noise, self._scales
        point, self._previous = self._driver.accept(point, is_best=True), before.x
        self._move_to(point, value)
        self._losses.append(point.loss)
        if noise.explains(self._loss_to_beat - point.loss):
            is_tiny = _largest((point.x - before.x) / scales) <= self._resolution * _largest(point.x / scales) / 4
            slope = self._noise.slope * scales
            gradient = dot(slope, slope)
            self._tiny_steps = self._tiny_steps + 1 if is_tiny else 0
            self._idle_steps = 0 if gradient < self._gradient_to_beat else self._idle_steps + 1
            self._gradient_to_beat = min(gradient, self._gradient_to_beat)
        else:
            self._loss_to_beat, self._gradient_to_beat, self._tiny_steps, self._idle_steps = point.loss, math.inf, 0, 0
        self._ending = self._driver.check_criteria(point, before if is_full_step else None)
        # Near a minimum at 0, relative precision could improve for ever.
        if self._ending is None and self._is_zero(point) and self._is_zero(before) and not self._rescale():
            self._ending = Stop("precision", "x is zero, to within the rounding of its start.")

    def _is_zero(self, point: Point) -> bool:
        start, scales = self._start, self._scales
        return point.norm < _ZERO * start.norm and _largest(point.x / scales) < _ZERO * _largest(start.x / scales)

    def _review_scales(self) -> bool:
        """Whether the scales have changed. Reviews back off exponentially, and faster while they change nothing."""
        if not self._is_rescaled and (made := self._driver.in_round) >= self._next_review:
            self._next_review = made * (2 if self._rescale(rival=self._losses[0] - self._point.loss) else 4)
        return self._is_rescaled

    def _rescale(self, rival: float = 0.0) -> bool:
        """Measure the scales, and adopt them if they are new and a step with them gains more than `rival`."""
        here, slope = self._point, self._noise.slope
        if self._noise.explains(self._loss_when_rescaled - here.loss) or _spread(self._peaks * self._scales) < _UNEVEN:
            return False
        scales = _measure_scales(self._driver, here, self._start.loss - here.loss)
        if scales is None or _spread(scales / self._scales) < _UNEVEN:
            return False
        step = -slope * scales * scales
        if not self._noise.explains(rival) and not self._gain_along(step) > rival:
            return False
        self._scales, self._peaks = _powers_of_two(scales), np.abs(here.gradient)
        self._unit = _power_of_two(max(_largest(step / self._scales), self._reach(self._scales)))
        self._is_rescaled, self._loss_when_rescaled = True, here.loss
        self._gradient_to_beat, self._tiny_steps, self._idle_steps = math.inf, 0, 0
        return True

    def _gain_along(self, step: Array) -> float:
        """The gain of the full step or of its secant estimate of the minimum, whichever is larger."""
        here = self._point
        whole = self._driver.evaluate(self._space.clip(here.x + step))
        fall, curvature = -dot(here.gradient, whole.x - here.x), dot(whole.gradient - here.gradient, whole.x - here.x)
        share = min(max(fall / curvature, 1 / 16), 4) if curvature > 0 else 1 / 4 if whole.nonfinite else 4
        part = self._driver.evaluate(self._space.clip(here.x + share * step))
        return max((here.loss - point.loss for point in (whole, part) if not point.nonfinite), default=0.0)

    @property
    def _is_stalled(self) -> bool:
        return self._tiny_steps >= _TINY_STEPS or self._idle_steps >= _IDLE_STEPS

    def _reach(self, scales: Array | float) -> float:
        """The length of a step that is short, and yet well above rounding."""
        return math.sqrt(self._driver.unknowns.eps) * _largest(self._point.x / scales)

    def _after_scipy(self, moved: bool) -> None:
        """Set `_ending`, unless it is worth restarting SciPy with an empty history."""
        if self._is_lower(self._lowest):  # A line search can fail after it has found a better point.
            self._step_to(self._lowest, 0.0)
        elif not moved or self._is_stalled or not self._noise.slope.any():
            self._ending = self._verdict()
        if self._ending is None:
            self._review_scales()
        self._value = 0.0  # Counted from here, changes far below the last place of the loss still show in float64.
        if self._previous is not None and not self._is_rescaled:
            last_step = _largest((self._point.x - self._previous) / self._scales)
            self._unit = _power_of_two(max(last_step, self._reach(self._scales)))

    def _is_lower(self, point: Point) -> bool:
        return not (point.nonfinite or self._noise.explains(self._point.loss - point.loss))

    def _verdict(self) -> Stop | None:
        """Why the round must end. None if a probe down the gradient, or new scales, let it go on."""
        here = self._point
        if not self._noise.slope.any():
            hint = "" if self._driver.in_round else " That is so at the start, which may be a saddle or a plateau."
            return Stop("gtol", f"The gradient is zero, or points out of the bounds.{hint}")
        if self._rescale():
            return None
        plain = self._probe(self._scales)
        if self._point is here:
            self._probe(_scales_of(here.x))
        if self._point is not here:
            return self._ending
        if plain.is_level:
            kind = "float64" if self._driver.unknowns.eps < _FINEST else "float32"
            return Stop("precision", f"What is left to gain along the gradient is within the rounding of {kind}.")
        if self._unit == 1 and self._previous is None and 0 < plain.distance < 1e-6:
            self._unit = _power_of_two(plain.distance)  # Too small for a line search to get down to.
            return None
        if nonfinite := plain.nonfinite or self._nonfinite:
            return Stop("nonfinite", f"However short the step, {nonfinite}. Keep x where all is defined, with bounds.")
        return Stop("line_search", _why_stuck(self._driver, here))

    def _probe(self, scales: Array | float) -> _Probe:
        """Try a short step down the gradient, with these scales. If the loss is lower there, go on with them."""
        here, slope = self._point, self._noise.slope * scales
        reach = self._reach(scales) or 1e-8 * self._unit
        direction = -slope / (_largest(slope) or 1) * scales
        point = self._driver.evaluate(self._space.clip(here.x + reach * direction))
        found = _Probe(False, 0.0, point.nonfinite)
        if not (point.nonfinite or self._is_lower(point)):
            step = point.x - here.x
            fall, curvature = -dot(here.gradient, step), dot(point.gradient - here.gradient, step)
            gain, distance = (fall / curvature * fall / 2, fall / curvature * reach) if curvature > 0 else (fall, 0.0)
            found = _Probe(self._noise.explains(gain), distance, "")
            if not found.is_level and 0 < distance < math.inf:
                point = self._driver.evaluate(self._space.clip(here.x + distance * direction))
        if self._is_lower(point):
            self._scales = scales
            self._step_to(point, 0.0)
        return found


class _Probe(NamedTuple):
    is_level: bool  # Whether what is left to gain along it is within rounding.
    distance: float  # To the lowest point of its parabola, or 0 if there is none.
    nonfinite: str


def _scales_of(x: Array) -> Array:
    """A power of two near each entry. A zero says nothing of its scale, and takes the largest entry's."""
    return _powers_of_two(np.abs(np.where(x == 0, _largest(x), x)))


def _why_stuck(driver: Driver, point: Point) -> str:
    again = driver.evaluate(point.x).values
    differ = ~np.isclose(again, point.values, rtol=LOSS_ULPS * driver.unknowns.eps, atol=0, equal_nan=True)
    if random := [name for name, differs in zip(driver.names, differ, strict=True) if differs]:
        return (
            f"The term {some(random)} gave two values at the same x, and L-BFGS needs a function. Draw random data in "
            "refresh, or pass an optimizer."
        )
    return (
        "The loss does not fall as its gradient says. It has a kink here, or loses digits to cancellation, or the "
        "gradient is wrong."
    )


def _power_of_two(size: float) -> float:
    """A power of two near `size`. Scaling by it is exact."""
    return 2.0 ** min(max(math.frexp(size)[1], -500), 500)


class _RoundingNoise:
    """Which changes of the loss near a point may be rounding. `resolution` is the relative precision of x."""

    def __init__(self, point: Point, space: SearchSpace, resolution: float) -> None:
        self._point, self._space, self._resolution = point, space, resolution
        # Most changes are far above this bound, which is quicker to find than the noise itself.
        self._ceiling = self._level_for(point.gradient_norm * point.norm)

    @functools.cached_property
    def slope(self) -> Array:
        """The gradient, with zeros where a bound is active."""
        return self._space.unblocked(self._point.x, self._point.gradient)

    def explains(self, change: float) -> bool:
        """Whether rounding could account for a change of the loss. It explains any negative one."""
        return not change > self._ceiling and change <= self._level

    @functools.cached_property
    def _level(self) -> float:
        noise = self._level_for(dot(np.abs(self.slope), np.abs(self._point.x)))
        return noise if math.isfinite(noise) else 0.0

    def _level_for(self, sensitivity: float) -> float:
        return LOSS_ULPS * self._point.rounding + _X_ULPS * self._resolution * sensitivity


def _largest(array: Array) -> float:
    return float(max(array.max(), -array.min()))


def _measure_scales(driver: Driver, here: Point, gained: float) -> Array | None:
    """A scale for each entry with which the curvature near `here` is about 1, or None if it cannot be measured.

    L-BFGS starts from one curvature for all entries, so of a modulus of 2e11 and a ratio of 0.3 it moves only the
    ratio. The entries' sizes are no safe guide: one can start at 0, or pass through it. So the Hessian is equilibrated
    by Ruiz's iteration, with the norms of its rows estimated from the gradient's response to short random steps. That
    takes at most 14 evaluations, however many entries there are. `gained` is how far the loss has fallen so far.
    """
    random, size = np.random.default_rng(0), np.abs(here.x)
    steps = math.sqrt(driver.unknowns.eps) * np.where(size > 0, size, size[size > 0].min(initial=1.0))
    responses = collections.deque[Array](maxlen=_SAMPLES)
    energy, scales = 0.0, None  # The steps are adjusted until each, times its response, is `energy`.
    for _ in range(_SAMPLES - 1 + _SWEEPS):
        step = steps * random.uniform(0.7, 1.3, size.size) * random.choice([-1, 1], size.size)
        x = here.x + step
        point = driver.evaluate(driver.space.clip(np.where(driver.space.clip(x) == x, x, here.x - step)))
        if point.nonfinite:
            break
        with np.errstate(all="ignore"):
            responses.append(np.abs(point.gradient - here.gradient))
            if len(responses) < _SAMPLES:
                continue
            response = np.maximum.reduce(responses)
            # The largest, so that every step is clear of the rounding of its entry and of the gradient.
            energy = energy or max(float((steps * response).max()), LOSS_ULPS * here.rounding)
            if not 0 < energy < math.inf:
                break
            # Where the loss is linear, the scale is the distance over which it would lose its whole size.
            to_gain = max(abs(here.loss), gained, energy)
            response = np.maximum(response, np.abs(here.gradient) * math.sqrt(energy / to_gain))
            factors = np.where(response > 0, np.sqrt(energy / (steps * response)), 1.0)
            steps = steps * factors
            if not (np.isfinite(steps).all() and steps.all()):
                break
            scales = steps / math.sqrt(energy)
        if _spread(factors) < _SETTLED**2:
            break
    return scales


def _spread(scales: Array) -> float:
    """The ratio of the largest entry to the smallest that is not zero."""
    return float(scales.max()) / float(scales.min(where=scales > 0, initial=math.inf))


def _powers_of_two(scales: Array) -> Array:
    """The nearest power of two to each entry. Scaling by one is exact."""
    powers: Array = np.ldexp(1.0, np.frexp(scales * math.sqrt(0.5))[1].clip(-200, 200))
    return powers
