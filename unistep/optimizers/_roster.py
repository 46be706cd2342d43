"""The weights that an optimizer knows, and their names."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from unistep._engines.slots import NOWHERE, Slot
from unistep._networks import free_name
from unistep._utils.errors import InvalidTypeError
from unistep.backends import _registry
from unistep.backends._aliases import merged
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._heirs import find_heirs

NO_POSITION = -1


@dataclasses.dataclass(eq=False)
class Member(Slot):
    """A weight that the framework has frozen is a member too, so that groups and saved state can name it."""

    given_name: str = ""  # From a model or from the user. `name` has a suffix if another member has it too.
    aliases: tuple[str, ...] = ()  # Its other names, if it is tied or its layer is shared.
    from_layer: bool = False  # Whether its layer is known, without which `layout` and `normalizes` say nothing.
    normalizes: bool = False
    trainable: bool = True
    model: int | None = None  # The id of the model that named it.
    shape: tuple[int, ...] = ()  # The weight's, as its state is for.


class Roster:
    """Members in order of first appearance. Adding to it, or renaming in it, gives a new one."""

    def __init__(self, backend: Backend | None = None, members: Iterable[Member] = ()) -> None:
        self.backend = backend
        self.members = list(members)
        for member in self.members if backend else ():
            if "shape" not in vars(member):  # Pickled by 0.1. With the default, its state would be dropped.
                member.shape = backend.tensors.describe(member.weight).shape  # type: ignore[union-attr]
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

    def has_all(self, weights: Sequence[Tensor]) -> bool:
        assert self.backend is not None
        return all(map(self._by_identity.__contains__, map(self.backend.tensors.identity, weights)))

    def including(self, weights: Sequence[Tensor]) -> Roster:
        """With these weights as trainable members. New ones are named by first appearance."""
        backend = self.backend or _registry.backend_of("The first weight", weights[0])
        known = (self._by_identity.get(backend.tensors.identity(weight)) for weight in weights)
        new = [WeightInfo("", w) for w, member in zip(weights, known, strict=True) if not (member and member.trainable)]
        return self.binding(backend, new, None) if new else self

    def binding(
        self, backend: Backend, infos: Sequence[WeightInfo], model: object, former: Mapping[int, Sequence[str]] = {}
    ) -> Roster:
        """With these names and layouts. An empty name asks for one by first appearance.

        `former` has, by identity, the names from an earlier binding of the same model, which no longer hold.
        """
        if self.backend is not None and self.backend is not backend:
            raise InvalidTypeError(
                f"This optimizer updates {self.backend.name} weights, and these are {backend.name} weights. "
                "Make an optimizer for each framework."
            )
        for info in infos:
            _registry.require_tensor(backend, f"Weight {info.name!r}" if info.name else "A weight", info.weight)
        own = (info._replace(weight=backend.tensors.as_weight(info.weight)) for info in infos)
        given = {backend.tensors.identity(info.weight): info for info in merged(own, backend.tensors.identity)}
        owner, members = None if model is None else id(model), dict(self._by_identity)
        _retire(backend, members, given, owner, former)
        # Another model keeps the weights that it has named, unless this one contains all of it.
        rivals = {member.model for key, member in members.items() if key not in given} - {None, owner}
        renamed = {
            key for key, info in given.items() if key not in members or (info.name and members[key].model not in rivals)
        }
        taken = {member.name for key, member in members.items() if key not in renamed}
        positions = itertools.count(max((member.position for member in members.values()), default=NO_POSITION) + 1)
        for key, info in given.items():
            member = members.get(key) or _new_member(backend, info.weight)
            position = next(positions) if info.trainable and member.position == NO_POSITION else member.position
            facts: dict[str, Any] = {"trainable": info.trainable, "position": position}
            name = info.name or f"weight_{position}"
            if key in renamed:
                kept = member.given_name == info.name and member.name and member.name not in taken
                facts.update(name=member.name if kept else free_name(name, taken), given_name=info.name, model=owner)
                taken.add(facts["name"])
                facts["aliases"] = info.aliases
            else:
                lasting = (each for each in member.aliases if each not in former.get(key, ()))
                names = dict.fromkeys((*lasting, info.name, *info.aliases))
                facts["aliases"] = tuple(each for each in names if each and each != member.given_name)
            if info.from_layer:
                facts.update(layout=info.layout, normalizes=info.normalizes, from_layer=True)
            unchanged = all(getattr(member, fact) == value for fact, value in facts.items())
            members[key] = member if unchanged else dataclasses.replace(member, **facts)
        return Roster(backend, members.values())


def _new_member(backend: Backend, weight: Tensor) -> Member:
    return Member(weight, "", NO_POSITION, shape=backend.tensors.describe(weight).shape)


def _retire(
    backend: Backend,
    members: dict[int, Member],
    given: dict[int, WeightInfo],
    owner: int | None,
    former: Container[int],
) -> None:
    """Drop the members that their model has lost or replaced. One that was only moved or resized hands on its state."""
    names = {info.name for info in given.values() if info.name and owner is not None}
    gone = {
        key: WeightInfo(member.given_name, member.weight)
        for key, member in members.items()
        if key not in given and (key in former or (member.model == owner and member.given_name in names))
    }
    renamed = {
        key: WeightInfo(member.given_name, member.weight)
        for key, member in members.items()
        if key in given and member.model == owner and member.given_name != given[key].name
    }
    heirs = find_heirs(backend.tensors, gone, {k: info for k, info in given.items() if k not in members}, renamed)
    for key, heir in heirs.items():
        members[heir] = dataclasses.replace(members[key], weight=given[heir].weight, address=None)
    for key in gone:
        del members[key]
