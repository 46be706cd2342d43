"""A search by one of unistep's optimizers.

It updates float64 arrays on the host, as L-BFGS does, so masks, bounds and ranks work in the same way for both.
"""

from __future__ import annotations

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, NonFiniteError, type_name
from unistep.backends import _registry
from unistep.backends._interface.tensors import Array
from unistep.inverse._driver import Driver
from unistep.inverse._objective import Point
from unistep.inverse._stopping import Stop
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Optimizer, core_of
from unistep.optimizers._core import UpdateRequest
from unistep.optimizers._groups import selection_of
from unistep.optimizers._rule import is_lazy

_HALVINGS = 20


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"optimizer must be one of unistep's, such as Adam(0.01), or None for L-BFGS; got {type_name(optimizer)}."
        )
    if core_of(optimizer).parameters:
        raise InvalidValueError(
            "This optimizer has been used, and its state and schedule belong to other weights. Make a new one. "
            "To go on where it stopped, first call new.load_state_dict(old.state_dict())."
        )
    for group in optimizer.groups:
        if selection_of(group).has_objects:
            raise InvalidValueError(
                f"{group!r} selects layers or weights, but minimize fits a copy of x0. Select them by name."
            )
    if is_lazy(optimizer):
        raise InvalidValueError("lazy=True cannot take effect, because minimize makes every gradient dense.")


def search(driver: Driver, optimizer: Optimizer) -> Stop:
    point = driver.begin(driver.space.start())
    weights = _OptimizerWeights(driver, optimizer, point.x)
    for number in range(driver.criteria.rounds):
        point = driver.begin(point.x) if number else point
        ending = driver.check_criteria(point)
        while ending is None:
            before, x = point, weights.updated(point)
            point = _finite_step(driver, optimizer, before, x)
            if point.nonfinite:
                return Stop("nonfinite", f"However short the step, {point.nonfinite}. Lower the rate, or set bounds.")
            point = driver.accept(point, is_best=point.loss <= driver.best.loss)
            # A step that was halved, or made at a rate of 0, does not show how much there is to gain.
            is_full_step = driver.criteria.ftol is not None and point.x is x and not _stood_still(driver, before, point)
            ending = driver.check_criteria(point, before if is_full_step else None)
        if ending.reason == "gtol":
            driver.prefer_latest()  # The best may be lower by a rounding error, and miss the tolerance.
    if isinstance(optimizer, AveragingOptimizer):  # Its result is an average, which has not been evaluated yet.
        with optimizer.averaged_weights():
            average = weights.read()
        if not (point := driver.evaluate(average)).nonfinite and point.loss <= driver.best.loss:
            driver.prefer_latest()
    assert ending is not None
    return ending


def _stood_still(driver: Driver, before: Point, point: Point) -> bool:
    """Whether `x` did not move, although its gradient is not zero."""
    return np.array_equal(before.x, point.x) and driver.max_gradient(point) > 0


def _finite_step(driver: Driver, optimizer: Optimizer, start: Point, x: Array) -> Point:
    """The point at `x`. If that is not finite, the step from `start` is halved until it is."""
    for _ in range(min(_HALVINGS, optimizer.max_skips)):
        point = driver.evaluate(x)
        if not point.nonfinite:
            break
        if optimizer.on_nonfinite == "raise":
            raise NonFiniteError(f"In iteration {driver.in_round + 1}, {point.nonfinite}, and on_nonfinite is 'raise'.")
        x = (start.x + x) / 2
    return point


class _OptimizerWeights:
    """The NumPy weights that the optimizer updates. Masked entries are zeros, so that they count in no norm."""

    def __init__(self, driver: Driver, optimizer: Optimizer, x: Array) -> None:
        self._space, self._optimizer, leaves = driver.space, optimizer, driver.unknowns.leaves
        self._values, self._gradient = np.zeros(driver.unknowns.size), np.zeros(driver.unknowns.size)
        self._values[self._space.free] = x
        self._pairs = [(leaf.view(self._gradient), leaf.view(self._values)) for leaf in leaves]
        infos = [leaf.info._replace(weight=weight) for leaf, (_, weight) in zip(leaves, self._pairs, strict=True)]
        core_of(optimizer).bind_weights(_registry.load("numpy"), infos)

    def updated(self, point: Point) -> Array:
        self._values.fill(0)
        self._values[self._space.free], self._gradient[self._space.free] = point.x, point.gradient
        grads, weights = map(list, zip(*self._pairs, strict=True))
        # The gradient is finite, so a skip means that the update has overflowed.
        report = core_of(self._optimizer).update(UpdateRequest(grads, weights, quiet=True)).report
        return np.full_like(point.x, np.inf) if report is not None and report.skipped else self.read()

    def read(self) -> Array:
        return self._space.clip(self._values[self._space.free].copy())
