"""Keeps the plan of the last update for as long as the weights, the gradients and the programs still fit it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import is_
from typing import NamedTuple

import numpy as np

from unistep._engines.ops.runner import CompileCache
from unistep._engines.plan import UpdatePlan
from unistep._utils.errors import InvalidValueError
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._parameters import RegisteredParameter

# Compiling the update of a whole set of weights takes about as long as it saves in this many updates.
STEADY_LEAD = 100


class PairFilter:
    """Drops the `(gradient, weight)` pairs with no gradient, with a frozen weight, or with a repeated weight."""

    def __init__(
        self, backend: Backend, grads: Sequence[Tensor], parameters: Sequence[RegisteredParameter | None]
    ) -> None:
        """`parameters` has None for a frozen weight."""
        self._backend = backend
        self._absent: list[int] = []
        self._repeats: list[tuple[int, int, str]] = []
        first: dict[RegisteredParameter, int] = {}
        for index, (grad, parameter) in enumerate(zip(grads, parameters, strict=True)):
            if parameter is None:
                continue
            if grad is None:
                self._absent.append(index)
            elif first.setdefault(parameter, index) != index:
                self._repeats.append((first[parameter], index, parameter.name))
        self.parameters, self._indices = list(first), list(first.values())  # Of the pairs that are kept.
        self.keeps_all = len(first) == len(grads)

    def pick(self, grads: list[Tensor]) -> list[Tensor] | None:
        """The gradients that are kept, or None if other pairs than at first would have to be dropped."""
        if any(grads[index] is not None for index in self._absent):
            return None
        for first, again, name in self._repeats:
            if grads[first] is None or grads[again] is None:
                return None
            if grads[first] is not grads[again] and not self._equal(name, grads[first], grads[again]):
                raise InvalidValueError(
                    f"Weight {name!r} is listed twice with different gradients. Add them up and list it once."
                )
        return [grads[index] for index in self._indices]

    def _equal(self, name: str, *grads: Tensor) -> bool:
        for grad in grads:
            _registry.require_tensor(self._backend, f"The gradient of {name!r}", grad)
        first, second = map(self._backend.tensors.to_numpy, grads)
        return bool(np.array_equal(first, second, equal_nan=True))


class CachedPlan(NamedTuple):
    """A plan, and what it is valid for."""

    plan: UpdatePlan | None  # None if no pair is left to update.
    weights: list[Tensor]  # As the caller gave them.
    pairs: PairFilter
    generation: int  # The program cache's.
    same_attributes: Callable[[], bool] | None  # Whether the weights' own attributes are unchanged, if they have any.
    expires: tuple[RegisteredParameter, int] | None  # The count of a weight at which to compile the set as a whole.


class PlanCache:
    """Holds all that points into the present state tensors."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Drop the plan and the compiled updates. Call it before replacing state, so that the old state is freed."""
        self.current: CachedPlan | None = None
        self.compilations = CompileCache()

    def invalidate(self) -> None:
        """Drop the plan. The next can reuse its compiled updates."""
        self.current = None

    def lookup(
        self, grads: list[Tensor], weights: Sequence[Tensor], generation: int
    ) -> tuple[UpdatePlan | None, list[Tensor]] | None:
        """The plan and the gradients to run it on, or None if these pairs need a new plan."""
        if self.current is None:
            return None
        plan, known, pairs, built_in, same_attributes, expires = self.current
        if (
            built_in != generation
            or len(weights) != len(known)
            or not all(map(is_, weights, known))
            or (same_attributes is not None and not same_attributes())
            or (expires is not None and expires[0].clock.step >= expires[1])
        ):
            return None
        picked = grads if pairs.keeps_all else pairs.pick(grads)
        return (plan, picked) if picked is not None and (plan is None or plan.fits(picked)) else None

    def after_skip(self) -> None:
        """State made for a first update may be a copy of its weight, which can change before the next attempt."""
        plan = self.current and self.current.plan
        if plan and any(task.parameter.clock.step == 0 for task in plan.tasks):
            self.invalidate()


def updates_until_steady(inside: Collection[int], outside: Iterable[int]) -> int:
    """How many more updates a set of weights needs before it is worth compiling as a whole.

    `inside` are the counts of its weights, and `outside` those of all others. Counts are saved, so a resumed run
    compiles what the first run would have, and gives the same bits.

    A set needs none if it is the only one so far, or if each of its weights is `STEADY_LEAD` updates ahead of every
    other weight. Sets with such a lead are nested, so a set that keeps changing meets few of them.
    """
    least, others = min(inside, default=0), max(outside, default=0)
    is_the_only = not others and least == max(inside, default=0)
    return 0 if is_the_only else max(others + STEADY_LEAD - least, 0)
