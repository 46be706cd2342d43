"""Finds a unit for each entry of x, in which the loss is about equally curved along all: a diagonal preconditioner.

L-BFGS starts from one curvature for all entries, so of a modulus of 2e11 and a ratio of 0.3 it moves only the ratio.
The sizes of the entries are no safe guide: one can start at 0, or pass through it. So the Hessian is equilibrated by
Ruiz's iteration, with the norms of its rows estimated from the gradient's response to short random steps. That takes
at most 14 evaluations, however many entries there are.
"""

from __future__ import annotations

import collections
import math

import numpy as np

from unistep.backends._interface.tensors import Array
from unistep.inverse._objective import Point
from unistep.inverse._rounding import LOSS_ULPS
from unistep.inverse._run import Run

_SAMPLES = 3  # Steps that an estimate rests on. The response to a single one can cancel by chance.
_SWEEPS = 12  # Each takes at least the square root of the factor by which a unit is wrong.
_SETTLED = 2.0  # No unit changed by more than this factor in the last sweep.


def measure_units(run: Run, here: Point, gained: float) -> Array | None:
    """Units in which the curvature near `here` is about 1, or None if it cannot be measured.

    `gained` is how far the loss has fallen so far.
    """
    random, size = np.random.default_rng(0), np.abs(here.x)
    steps = math.sqrt(run.unknowns.eps) * np.where(size > 0, size, size[size > 0].min(initial=1.0))
    responses = collections.deque[Array](maxlen=_SAMPLES)
    energy, units = 0.0, None  # The steps are adjusted until each, times its response, is `energy`.
    for _ in range(_SAMPLES - 1 + _SWEEPS):
        step = steps * random.uniform(0.7, 1.3, size.size) * random.choice([-1, 1], size.size)
        x = here.x + step
        point = run.evaluate(run.space.clip(np.where(run.space.clip(x) == x, x, here.x - step)))
        if point.defect:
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
            # Where the loss is straight, a unit is as far as it takes to gain all that there seems to be.
            to_gain = max(abs(here.loss), gained, energy)
            response = np.maximum(response, np.abs(here.gradient) * math.sqrt(energy / to_gain))
            factors = np.where(response > 0, np.sqrt(energy / (steps * response)), 1.0)
            steps = steps * factors
            if not (np.isfinite(steps).all() and steps.all()):
                break
            units = steps / math.sqrt(energy)
        if spread(factors) < _SETTLED**2:
            break
    return units


def spread(sizes: Array) -> float:
    """The largest over the smallest, leaving out zeros."""
    return float(sizes.max()) / float(sizes.min(where=sizes > 0, initial=math.inf))


def powers_of_two(sizes: Array) -> Array:
    """The nearest to each. Scaling by them rounds nothing."""
    powers: Array = np.ldexp(1.0, np.frexp(sizes * math.sqrt(0.5))[1].clip(-200, 200))
    return powers
