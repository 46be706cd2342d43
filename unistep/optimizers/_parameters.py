"""The parameter registry: the weights that an optimizer knows, their names, and which of them replace which."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._engines.tasks import UNPLACED, ParameterState
from unistep._networks import free_name
from unistep._utils.errors import InvalidTypeError
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Block, Tensor, Tensors
from unistep.backends._shared.weights import merged

NO_POSITION = -1  # The position of a weight that has never been trainable.


@dataclasses.dataclass(eq=False)
class RegisteredParameter(ParameterState):
    """A weight, its state and its names. Frozen weights are registered too, so that groups and files can name them."""

    given_name: str = ""  # From a model or from the user. `name` adds a suffix if another weight has the same.
    aliases: tuple[str, ...] = ()  # Its other names, if it is tied or its layer is shared.
    from_layer: bool = False  # Whether its layer is known. If not, `layout` and `normalizes` mean nothing.
    normalizes: bool = False  # Whether that layer is a norm.
    trainable: bool = True
    model: int | None = None  # The id of the model that named it.
    shape: tuple[int, ...] = ()  # The weight's shape when its state was made.


class ParameterRegistry:
    """Parameters in order of first appearance. It is immutable, so that a binding that fails changes nothing."""

    def __init__(self, backend: Backend | None = None, parameters: Iterable[RegisteredParameter] = ()) -> None:
        self._backend = backend
        self.parameters = list(parameters)
        self._by_identity = {self.backend.tensors.identity(each.weight): each for each in self.parameters}

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied weights have new identities, and copied arrays a new order in memory.
        parameters = [
            dataclasses.replace(
                each, address=None, placement=UNPLACED if each.placement.device is None else each.placement
            )
            for each in self.parameters
        ]
        return ParameterRegistry, (self._backend, parameters)

    @property
    def backend(self) -> Backend:
        """That of the weights. It is known as soon as there are any."""
        assert self._backend is not None
        return self._backend

    def __getitem__(self, weight: Tensor) -> RegisteredParameter:
        return self._by_identity[self.backend.tensors.identity(weight)]

    def has_all(self, weights: Sequence[Tensor]) -> bool:
        return all(map(self._by_identity.__contains__, map(self.backend.tensors.identity, weights)))

    def including(self, weights: Sequence[Tensor]) -> ParameterRegistry:
        """A registry in which these weights are trainable. New ones are named by their position."""
        backend = self._backend or _registry.backend_of("The first weight", weights[0])
        known = (self._by_identity.get(backend.tensors.identity(weight)) for weight in weights)
        new = [WeightInfo("", w) for w, found in zip(weights, known, strict=True) if not (found and found.trainable)]
        return self.bound(backend, new, None) if new else self

    def bound(
        self, backend: Backend, infos: Sequence[WeightInfo], model: object, former: Mapping[int, Sequence[str]] = {}
    ) -> ParameterRegistry:
        """A registry with these weights, names and layouts. A weight with an empty name is named by its position.

        `former` has the names from an earlier binding of the same model, by identity. They no longer hold.
        """
        if self._backend is not None and self._backend is not backend:
            raise InvalidTypeError(
                f"This optimizer updates {self._backend.name} weights, and these are {backend.name} weights. "
                "Make an optimizer for each framework."
            )
        for info in infos:
            _registry.require_tensor(backend, f"Weight {info.name!r}" if info.name else "A weight", info.weight)
        own = (info._replace(weight=backend.tensors.as_weight(info.weight)) for info in infos)
        given = {backend.tensors.identity(info.weight): info for info in merged(own, backend.tensors.identity)}
        owner, parameters = None if model is None else id(model), dict(self._by_identity)
        _drop_replaced(backend, parameters, given, owner, former)
        # A weight keeps the name that another model gave it, unless this model contains all of that one.
        other_models = {parameter.model for key, parameter in parameters.items() if key not in given} - {None, owner}
        renamed = {
            key
            for key, info in given.items()
            if key not in parameters or (info.name and parameters[key].model not in other_models)
        }
        taken = {parameter.name for key, parameter in parameters.items() if key not in renamed}
        positions = itertools.count(max((p.position for p in parameters.values()), default=NO_POSITION) + 1)
        for key, info in given.items():
            if key not in parameters:
                shape = backend.tensors.describe(info.weight).shape
                parameters[key] = RegisteredParameter(info.weight, "", NO_POSITION, shape=shape)
            parameter = parameters[key]
            position = next(positions) if info.trainable and parameter.position == NO_POSITION else parameter.position
            changes: dict[str, Any] = {"trainable": info.trainable, "position": position}
            if key in renamed:
                kept = parameter.given_name == info.name and parameter.name and parameter.name not in taken
                name = parameter.name if kept else free_name(info.name or f"weight_{position}", taken)
                changes.update(name=name, given_name=info.name, aliases=info.aliases, model=owner)
                taken.add(name)
            else:
                lasting = (each for each in parameter.aliases if each not in former.get(key, ()))
                names = dict.fromkeys((*lasting, info.name, *info.aliases))
                changes["aliases"] = tuple(each for each in names if each and each != parameter.given_name)
            if info.from_layer:
                changes.update(layout=info.layout, normalizes=info.normalizes, from_layer=True)
            unchanged = all(getattr(parameter, field) == value for field, value in changes.items())
            parameters[key] = parameter if unchanged else dataclasses.replace(parameter, **changes)
        return ParameterRegistry(backend, parameters.values())


def _drop_replaced(
    backend: Backend,
    parameters: dict[int, RegisteredParameter],
    given: dict[int, WeightInfo],
    owner: int | None,
    former: Container[int],
) -> None:
    """Drop the parameters that their model has lost or replaced. One that was only moved or resized keeps its state."""
    names = {info.name for info in given.values() if info.name and owner is not None}
    gone = {
        key: WeightInfo(each.given_name, each.weight)
        for key, each in parameters.items()
        if key not in given and (key in former or (each.model == owner and each.given_name in names))
    }
    renamed = {
        key: WeightInfo(each.given_name, each.weight)
        for key, each in parameters.items()
        if key in given and each.model == owner and each.given_name != given[key].name
    }
    new = {key: info for key, info in given.items() if key not in parameters}
    for key, new_key in match_replacements(backend.tensors, gone, new, renamed).items():
        parameters[new_key] = dataclasses.replace(parameters[key], weight=given[new_key].weight, address=None)
    for key in gone:
        del parameters[key]


def match_replacements(
    tensors: Tensors, gone: Mapping[int, WeightInfo], new: Mapping[int, WeightInfo], renamed: Mapping[int, WeightInfo]
) -> dict[int, int]:
    """Which `new` weights are old ones that were moved or resized, as a map from old identities to new.

    A moved weight has the old name, and another type or device. A resized one has the old values in another shape.
    `renamed` are the weights that remain under another name, given with their old names: Keras keeps the weights of
    a replaced layer in that way.
    """
    matches, by_name = {}, {info.name: key for key, info in new.items() if info.name}
    for key, old in {**renamed, **gone}.items():
        if (match := by_name.get(old.name)) is not None:
            weight = new[match].weight
            is_moved = key in gone and tensors.describe(weight).is_moved(tensors.describe(old.weight))
            if is_moved or _kept_values(tensors, old.weight, weight) is not None:
                matches[key] = match
    # The layer may have been renamed as well. Then only varied values count as proof, since many weights start as 0.
    taken = set(matches.values())
    if gone.keys() - matches.keys() and len(new) > len(matches):
        by_first = {_first_element(tensors, info.weight): key for key, info in new.items() if key not in taken}
        for key, old in gone.items():
            if key not in matches and (match := by_first.pop(_first_element(tensors, old.weight), None)) is not None:
                values = _kept_values(tensors, old.weight, new[match].weight)
                if values is not None and (values != values.flat[0]).any():
                    matches[key] = match
    return matches


def _has_values(tensors: Tensors, weight: Tensor) -> bool:
    info = tensors.describe(weight)
    is_plain = info.dtype in ITEM_SIZE and not (info.defect or info.sparse)
    return is_plain and bool(info.shape and info.size) and tensors.sharding.shard(weight) is None


def _read(tensors: Tensors, weight: Tensor, block: Block) -> Array:
    with tensors.evaluating(tensors.describe(weight).device):
        return tensors.to_numpy(tensors.read_block(weight, block))


def _first_element(tensors: Tensors, weight: Tensor) -> object:
    """A cheap key to find candidates by: its rank and its first element."""
    rank = len(tensors.describe(weight).shape)
    return (rank, _read(tensors, weight, (slice(0, 1),) * rank).item()) if _has_values(tensors, weight) else None


def _kept_values(tensors: Tensors, old: Tensor, new: Tensor) -> Array | None:
    """The elements that they have in common, if `new` is `old` at another size."""
    before, after = tensors.describe(old).shape, tensors.describe(new).shape
    if before == after or len(before) != len(after) or not (_has_values(tensors, old) and _has_values(tensors, new)):
        return None
    theirs, ours = (_read(tensors, weight, _overlap(before, after)) for weight in (old, new))
    return ours if np.array_equal(theirs, ours) else None


def _overlap(first: tuple[int, ...], second: tuple[int, ...]) -> Block:
    return tuple(slice(0, min(sizes)) for sizes in zip(first, second, strict=True))


def overlaid(new: Array, old: Array) -> Array:
    """A copy of `new` with the elements of `old` at the indices that both have."""
    result = np.array(new)
    if new.ndim == old.ndim:
        common = _overlap(new.shape, old.shape)
        result[common] = old[common]
    return result
