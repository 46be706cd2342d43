"""A search by one of unistep's optimizers.

It updates float64 arrays on the host, as L-BFGS does. So masks, bounds and ranks work in one way for both.
"""

from __future__ import annotations

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, NonFiniteError, type_name
from unistep.backends import _registry
from unistep.backends._interface.tensors import Array
from unistep.inverse._limits import Limits
from unistep.inverse._objective import Point
from unistep.inverse._run import Run
from unistep.inverse._team import Stop
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Optimizer

_HALVINGS = 20


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"optimizer must be one of unistep's, such as Adam(0.01), or None for L-BFGS; got {type_name(optimizer)}."
        )
    if optimizer._planner.roster.members:
        raise InvalidValueError(
            "This optimizer has been used, and its state and schedule belong to other weights. Make a new one. "
            "To go on where it stopped, first call new.load_state_dict(old.state_dict())."
        )
    for group in optimizer.groups:
        if any(_registry.name_of(selector) for selector in group._selectors):
            raise InvalidValueError(
                f"{group!r} selects layers or weights, but minimize fits a copy of x0. Select them by name."
            )
    if optimizer._updates_rows_only():
        raise InvalidValueError("lazy=True cannot take effect, because minimize makes every gradient dense.")


def search(run: Run, limits: Limits, optimizer: Optimizer) -> Stop:
    point = run.begin(run.space.start())
    weights = _Weights(run, optimizer, point.x)
    for number in range(limits.rounds):
        point = run.begin(point.x) if number else point
        ending = limits.reached(run, point)
        while ending is None:
            before, x = point, weights.updated(point)
            point = _finite_step(run, optimizer, before, x)
            if point.defect:
                return Stop("nonfinite", f"However short the step, {point.defect}. Lower the rate, or set bounds.")
            point = run.accept(point, is_best=point.loss <= run.best.loss)
            # A step that was halved, or made at a rate of 0, does not show how much there is to gain.
            is_whole = limits.ftol is not None and point.x is x and not _stood_still(run, before, point)
            ending = limits.reached(run, point, before if is_whole else None)
        if ending.reason == "gtol":
            run.prefer_latest()  # The best may be lower by a rounding error, and miss the tolerance.
    if isinstance(optimizer, AveragingOptimizer):  # Its answer is not one of the points that it has visited.
        with optimizer.averaged_weights():
            average = weights.read()
        if not (point := run.evaluate(average)).defect and point.loss <= run.best.loss:
            run.prefer_latest()
    assert ending is not None
    return ending


def _stood_still(run: Run, before: Point, point: Point) -> bool:
    """Though there was a slope to follow."""
    return np.array_equal(before.x, point.x) and run.max_gradient(point) > 0


def _finite_step(run: Run, optimizer: Optimizer, start: Point, x: Array) -> Point:
    """The point at `x`, or as far towards it as all is finite."""
    for _ in range(min(_HALVINGS, optimizer.max_skips)):
        point = run.evaluate(x)
        if not point.defect:
            break
        if optimizer.on_nonfinite == "raise":
            raise NonFiniteError(f"In iteration {run.in_round + 1}, {point.defect}, and on_nonfinite is 'raise'.")
        x = (start.x + x) / 2
    return point


class _Weights:
    """What the optimizer updates. Masked entries are zeros, so that they count in no norm."""

    def __init__(self, run: Run, optimizer: Optimizer, x: Array) -> None:
        self._space, self._optimizer, leaves = run.space, optimizer, run.unknowns.leaves
        self._values, self._gradient = np.zeros(run.unknowns.size), np.zeros(run.unknowns.size)
        self._values[self._space.free] = x
        self._pairs = [(leaf.within(self._gradient), leaf.within(self._values)) for leaf in leaves]
        infos = [leaf.info._replace(weight=weight) for leaf, (_, weight) in zip(leaves, self._pairs, strict=True)]
        optimizer._bind(_registry.load("numpy"), infos, None)

    def updated(self, point: Point) -> Array:
        self._values.fill(0)
        self._values[self._space.free], self._gradient[self._space.free] = point.x, point.gradient
        grads, weights = map(list, zip(*self._pairs, strict=True))
        # The gradient is finite, so a skip means that the update has overflowed.
        skipped = self._optimizer._apply(grads, weights, alarms=False).skipped
        return np.full_like(point.x, np.inf) if skipped else self.read()

    def read(self) -> Array:
        return self._space.clip(self._values[self._space.free].copy())
