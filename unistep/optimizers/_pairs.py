"""Reads the `(gradient, weight)` pairs of an update, and picks those that take part in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._roster import Member

_USAGE = "apply_gradients takes (gradient, weight) pairs, as from zip(grads, weights)"


def unzip(pairs: Any) -> tuple[list[Tensor], list[Tensor]]:
    sides: Any = pairs.__reduce__()[1] if type(pairs) is zip else ()
    if len(sides) == 2 and sides[0] is not sides[1]:
        # Taking a zip apart is quicker than running it, and shows what it would silently cut off.
        grads, weights = list(sides[0]), list(sides[1])
        if len(grads) != len(weights):
            used_up = "" if grads and weights else " If one was a generator, it has been used up."
            raise InvalidValueError(f"apply_gradients got {len(grads)} gradients for {len(weights)} weights.{used_up}")
    else:
        if isinstance(pairs, Mapping) or not isinstance(pairs, Iterable):
            raise InvalidTypeError(f"{_USAGE}, not {type_name(pairs)}.")
        grads, weights = [], []
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidTypeError(f"{_USAGE}, but item {len(grads)} is a {type_name(pair)}.")
            grads.append(pair[0])
            weights.append(pair[1])
    if not weights:
        raise InvalidValueError(f"{_USAGE}, and got none. A zip or a generator can be used only once.")
    return grads, weights


class Selection:
    """Drops the pairs with no gradient, with a frozen weight, or with a weight that has come before."""

    def __init__(
        self,
        backend: Backend,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        members: Sequence[Member | None],
    ) -> None:
        """`members` has None for a frozen weight."""
        self._backend, self._weights = backend, list(weights)
        self._absent: list[int] = []
        self._repeats: list[tuple[int, int, str]] = []
        first: dict[Member, int] = {}
        for index, (grad, member) in enumerate(zip(grads, members, strict=True)):
            if member is None:
                continue
            if grad is None:
                self._absent.append(index)
            elif first.setdefault(member, index) != index:
                self._repeats.append((first[member], index, member.name))
        self.members, self._indices = list(first), list(first.values())

    def pick(self, grads: list[Tensor], weights: Sequence[Tensor]) -> list[Tensor] | None:
        """The members' gradients, or None if the pairs are not like the first ones."""
        if len(weights) != len(self._weights) or not all(map(is_, weights, self._weights)):
            return None
        if len(self._indices) == len(grads):
            return grads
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
