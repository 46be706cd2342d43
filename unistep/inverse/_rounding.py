"""Which changes of the loss around a point are real, and which may be only rounding."""

from __future__ import annotations

import functools
import math

import numpy as np

from unistep.backends._interface.tensors import Array
from unistep.inverse._objective import Point, dot
from unistep.inverse._space import Space

LOSS_ULPS, _X_ULPS = 64, 8  # The rounding to allow for in a loss, and in the x at which it is taken.


class Surroundings:
    """`resolution` is the smallest relative change of x that counts."""

    def __init__(self, point: Point, space: Space, resolution: float) -> None:
        self._point, self._space, self._resolution = point, space, resolution
        # Most changes are far above this bound, which is quicker to find than the noise itself.
        self._ceiling = self._noise_for(point.steepness * point.length)

    @functools.cached_property
    def slope(self) -> Array:
        """The gradient along the entries that can follow it."""
        return self._space.unblocked(self._point.x, self._point.gradient)

    def hide(self, change: float) -> bool:
        """Whether rounding could account for a change of the loss. A negative one always counts as hidden."""
        return not change > self._ceiling and change <= self._noise

    @functools.cached_property
    def _noise(self) -> float:
        noise = self._noise_for(dot(np.abs(self.slope), np.abs(self._point.x)))
        return noise if math.isfinite(noise) else 0.0

    def _noise_for(self, sensitivity: float) -> float:
        return LOSS_ULPS * self._point.rounding + _X_ULPS * self._resolution * sensitivity


def largest(array: Array) -> float:
    return float(max(array.max(), -array.min()))
