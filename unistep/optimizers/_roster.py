"""The weights that an optimizer knows, and their names."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from unistep._engines.slots import NOWHERE, Slot
from unistep._errors import InvalidTypeError
from unistep.backends import _registry
from unistep.backends._backend import Backend, WeightInfo
from unistep.backends._tensors import Tensor


@dataclasses.dataclass(eq=False)
class Member(Slot):
    named: bool = False  # Whether its name comes from a model or from the user.
    normalizes: bool = False
    model: int | None = None  # The id of the model that named it.


class Roster:
    """Members in order of first appearance. It never changes: adding to it gives a new one."""

    def __init__(self, backend: Backend | None = None, members: Iterable[Member] = ()) -> None:
        self.backend = backend
        self.members = list(members)
        self._by_identity = {backend.tensors.identity(m.weight): m for m in self.members} if backend else {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied weights have new identities, and copied arrays a new order in memory.
        members = [
            dataclasses.replace(m, address=None, home=NOWHERE if m.home.device is None else m.home)
            for m in self.members
        ]
        return Roster, (self.backend, members)

    def member(self, weight: Tensor) -> Member:
        assert self.backend is not None
        return self._by_identity[self.backend.tensors.identity(weight)]

    def including(self, weights: Sequence[Tensor]) -> Roster:
        """With any new weights, named by first appearance."""
        backend = self.backend or _registry.backend_of("The first weight", weights[0])
        identity = backend.tensors.identity
        new = [WeightInfo("", weight) for weight in weights if identity(weight) not in self._by_identity]
        return self.binding(backend, new, None) if new else self

    def binding(self, backend: Backend, infos: Sequence[WeightInfo], model: object) -> Roster:
        """With these names and layouts. An empty name asks for one by first appearance."""
        if self.backend not in (None, backend):
            assert self.backend is not None
            raise InvalidTypeError(
                f"This optimizer updates {self.backend.name} weights, and these are {backend.name} weights. "
                "Make an optimizer for each framework."
            )
        identity, owner = backend.tensors.identity, None if model is None else id(model)
        members = dict(self._by_identity)
        holders = {member.name: key for key, member in members.items()}
        positions = itertools.count(max((member.position for member in self.members), default=-1) + 1)
        given = {identity(info.weight): info for info in reversed(infos)}
        for key in dict.fromkeys(identity(info.weight) for info in infos):
            info, member = given[key], members.get(key)
            _registry.require_tensor(backend, f"Weight {info.name!r}" if info.name else "A weight", info.weight)
            if member is not None and (not info.name or (member.named and member.model not in (None, owner))):
                continue  # A weight that two models share keeps its first name.
            holder = holders.get(info.name)
            if holder is not None and holder not in given and owner is not None and members[holder].model == owner:
                # The model has a new tensor under this name. If it only moved, it is the same weight.
                former = members.pop(holders.pop(info.name))
                if member is None and _moved(backend, former.weight, info.weight):
                    member = dataclasses.replace(former, weight=info.weight, address=None)
            if member is None:
                member = Member(info.weight, "", next(positions))
                member.rate_scale = backend.rate_scale(info.name or f"weight_{member.position}", info.weight)
            holders.pop(member.name, None)
            name = _free(info.name or f"weight_{member.position}", holders)
            holders[name] = key
            facts = {
                "name": name,
                "named": bool(info.name),
                "layout": info.layout if model is not None else info.layout or member.layout,
                "normalizes": info.normalizes or member.normalizes,
                "model": owner,
            }
            unchanged = all(getattr(member, fact) == value for fact, value in facts.items())
            members[key] = member if unchanged else dataclasses.replace(member, **facts)  # type: ignore[arg-type]
        return Roster(backend, members.values())


def _moved(backend: Backend, old: Tensor, new: Tensor) -> bool:
    before, after = backend.tensors.describe(old), backend.tensors.describe(new)
    return before.shape == after.shape and (before.device, before.dtype) != (after.device, after.dtype)


def _free(name: str, taken: dict[str, int]) -> str:
    """`name`, or `name#2` and so on where two models under one optimizer use it."""
    candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)
