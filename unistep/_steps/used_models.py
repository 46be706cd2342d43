"""Finds the models that a loss function uses without holding them: through a closure, a global or an argument.

In a checkpoint they are named by their order, since the name of a variable is no part of a model. Those with a
weight in `train_weights` come in the order of those weights: the first has no prefix, unless a backbone has that, and
the next are "model#2." and so on. The others, such as a teacher, are "other#1." and so on, in the order of the code.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from unistep import _networks
from unistep._checkpoint import alignment, extra_states, migration
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import OTHER, TRAINED, ModelTensors
from unistep._distributed.process_group import digest
from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._shared.reach import ReferenceSearch, is_ours
from unistep.backends._shared.weights import add_aliases


class _Inventory(NamedTuple):
    """What a model contains."""

    module: Module
    layers: dict[int, Module]  # By id, itself included.
    tensors: set[int]  # The identities of its weights and buffers.


class UsedModels:
    """The models by prefix, as of the last `refresh`: `trained` ones have a weight in `train_weights`, `others` none.

    `trained` stays the same object for as long as it has the same models.
    """

    def __init__(self, backend: Backend, function: Any, train_weights: Iterable[WeightInfo]) -> None:
        self.trained: dict[str, Module] = {}
        self.others: dict[str, Module] = {}
        self.digest = 0.0  # It differs between ranks that have not found the same models.
        self._backend, self._function, self._given = backend, function, list(train_weights)
        self._weights = [info.weight for info in self._given]
        self._arguments: list[Any] = []  # Those of the last call that may lead to a model.
        self._search: ReferenceSearch | None = None
        self._inventories: dict[int, _Inventory] = {}
        self.refresh()

    def __getstate__(self) -> object:
        return vars(self) | {"_search": None, "_inventories": {}, "_arguments": []}

    def refresh(self, arguments: Sequence[Any] | None = None) -> None:
        """Search again if a variable on the way has been rebound, or a call has other models among its arguments."""
        search = self._search
        if arguments is not None:
            given = (search or self._new_search()).not_plain_data(arguments)
            if (given or self._arguments) and not _same(given, self._arguments):
                search = None
        else:
            given = self._arguments
        if search is None or not search.is_current():
            self._find(given)

    def rescan(self) -> None:
        """Search from scratch. A checkpoint's names must not depend on when a model happened to make its weights."""
        if self.trained or self.others:
            self._search, self._inventories = None, {}
        self.refresh()

    def with_layers(self, infos: Iterable[WeightInfo]) -> list[WeightInfo]:
        """Add each weight's layout and role from its layer. An unnamed one gets its names in the model as aliases."""
        identity = self._backend.tensors.identity
        known = {identity(info.weight): info for info in _networks.all_weights(self._backend, None, self.trained)}

        def described(given: WeightInfo) -> WeightInfo:
            if given.from_layer or (info := known.get(identity(given.weight))) is None:
                return given
            named = given if given.name else add_aliases(given, (info.name, *info.aliases))
            return named._replace(layout=info.layout, normalizes=info.normalizes, from_layer=True)

        return list(map(described, infos))

    def model_tensors(self, *, with_others: bool = True) -> ModelTensors:
        return ModelTensors.of(
            self._backend, self._function, self._given, self.trained | (self.others if with_others else {})
        )

    def _align(self, contents: Contents, *, with_others: bool = True) -> alignment.Aligned:
        """Pair a file with the tensors that it is for. It may reveal a model that only a call would show."""
        known = _networks.modules_of(self._backend, self._function) | self.trained
        if holders := alignment.live_holders(contents, self._backend, known, self._unowned(self._inventories.values())):
            self._find(self._arguments, holders)
        model = self.model_tensors(with_others=with_others)
        if migration.is_needed(contents, model) and (
            found := migration.aligned(contents, model, self._former_views(model))
        ):
            return found
        return alignment.aligned(contents, model, self._narrower_views)

    def match_file(
        self, contents: Contents, undo: contextlib.ExitStack, *, by_name: bool, with_others: bool = True
    ) -> tuple[alignment.Aligned, list[str]]:
        """Pair a file with the models' tensors, after giving the models its extra state and its buffers' shapes.

        Also returns the extra state that could not be given. Each change pushes its reverse on `undo`.
        """
        found = self._align(contents, with_others=with_others)

        def look_up() -> ModelTensors:
            nonlocal found
            self.rescan()
            found = self._align(contents, with_others=with_others)
            return found.model

        saved, done = extra_states.SavedModel.in_file(found.contents), set()
        if by_name and contents.manifest["backend"] == self._backend.name:
            done = extra_states.restore_form(found.model, look_up, saved, undo)
        elif by_name and (
            done := extra_states.restore(found.model, saved.states, saved.arrays, undo, only_portable=True)
        ):
            look_up()
        return found, extra_states.not_carried(found.model, saved.states, done)

    def present_names(self, saved: Collection[str]) -> dict[str, str]:
        """Map the names that unistep 0.1 gave the tensors to their present ones."""
        model = self.model_tensors()
        return migration.present_names(saved, model, self._former_views(model))

    def _former_views(self, model: ModelTensors) -> Iterator[migration.View]:
        """The names that unistep 0.1 may have used. It found no models, but `named_weights` could name weights."""
        backend, identity = migration.without_libraries(model), self._backend.tensors.identity
        held = ModelTensors.of(backend, self._function, self._given).named()
        known = {name: identity(tensor) for name, tensor in held.items()}
        yield known
        if self.trained and all(map(backend.is_module, self.trained.values())):
            named, wanted = ModelTensors.of(backend, self._function, self._given, self.trained), set(known.values())
            yield {name: identity(tensor) for name, tensor in named.named().items() if identity(tensor) in wanted}

    def _narrower_views(self) -> Iterator[ModelTensors]:
        """The names that a checkpoint has if its step had found only the models that the function holds, or none."""
        if self._given:
            yield ModelTensors.of(self._backend, self._function, self._given)
            yield ModelTensors.of(self._backend, None, self._given)

    def _new_search(self, thorough: bool = False) -> ReferenceSearch:
        backend = self._backend

        def is_model(thing: object) -> bool:
            # On NumPy any object can be one, and asking would run its code. It has no statistics or layouts.
            return backend.name != "numpy" and backend.is_module(thing)

        def is_leaf(thing: object) -> bool:
            if is_model(thing) or isinstance(thing, _networks.Composite):
                return False
            return is_ours(thing) or backend.tensors.owns(thing)

        return ReferenceSearch(is_model, is_leaf, thorough)

    def _find(self, arguments: list[Any], adopted: Iterable[Module] = ()) -> None:
        """Search from the function and `arguments`. If some of `train_weights` have no owner, search more widely."""
        held, search = _networks.modules_of(self._backend, self._function), self._new_search()
        # A model with weights to train stays known, even if this call has other arguments.
        search.follow(self._function, *held.values(), *arguments, *self.trained.values(), *adopted)
        inventories = {id(module): self._inventory(module) for module in held.values()}
        refusals: list[str] = []
        for module in search.found:  # The loop adds to it.
            try:
                inventories[id(module)] = inventory = self._inventory(module)
            except UnsupportedError as error:
                refusals.append(str(error))
            else:
                search.follow_layers(inventory.layers.values())
        if refusals and self._unowned(inventories.values()):  # Otherwise none of that model's weights is to train.
            raise UnsupportedError(refusals[0])
        is_new = self._search is None or inventories.keys() - self._inventories.keys()
        if is_new and (unowned := self._unowned(inventories.values())):
            thorough = self._new_search(thorough=True)
            thorough.follow(self._function, *arguments)
            known = {key for inventory in inventories.values() for key in inventory.layers}
            hidden = (self._inventory(module) for module in thorough.found if id(module) not in known)
            inventories |= {id(each.module): each for each in hidden if each.tensors & unowned}
        self._name(held, inventories)
        self._search, self._inventories = search, inventories
        self._arguments = search.not_plain_data(arguments)  # The search may have shown that some are only data.

    def _inventory(self, module: Module) -> _Inventory:
        if id(module) in self._inventories:
            return self._inventories[id(module)]
        backend = self._backend
        layers = inspector.named_layers(module).values() if (inspector := backend.get(LAYERS)) else ()
        tensors = [*(info.weight for info in backend.weights(module)), *backend.buffers(module).values()]
        identities = set(map(backend.tensors.identity, tensors))
        return _Inventory(module, {id(layer): layer for layer in (module, *layers)}, identities)

    def _unowned(self, inventories: Iterable[_Inventory]) -> set[int]:
        """The identities of those `train_weights` that are in none of these models."""
        return set(map(self._backend.tensors.identity, self._weights)).difference(*(o.tensors for o in inventories))

    def _name(self, held: Mapping[str, Module], inventories: dict[int, _Inventory]) -> None:
        """Sort the models that were found into `trained` and `others`, and give them their prefixes."""
        of_held = [inventories[id(module)] for module in held.values()]
        found = _outermost(of_held, [each for each in inventories.values() if not any(each is own for own in of_held)])
        unowned, identity = self._unowned(of_held), self._backend.tensors.identity
        trained: dict[int, Module] = {}
        for key in filter(unowned.__contains__, map(identity, self._weights)) if found else ():
            if (owner := next((each for each in found if key in each.tensors), None)) is not None:
                trained[id(owner.module)] = owner.module
        prefixes = itertools.chain([] if "" in held else [""], (f"{TRAINED}{n}." for n in itertools.count(2)))
        named = dict(zip(prefixes, trained.values(), strict=False))
        if named.keys() != self.trained.keys() or not _same([*named.values()], [*self.trained.values()]):
            self.trained = named
        # One without tensors, such as a loss, must not shift the numbers of those that a checkpoint holds.
        others = sorted((each for each in found if id(each.module) not in trained), key=lambda o: not o.tensors)
        self.others = {f"{OTHER}{number}.": each.module for number, each in enumerate(others, start=1)}
        self.digest = digest([*named, *(p for p, each in zip(self.others, others, strict=True) if each.tensors)])


def _outermost(held: list[_Inventory], found: list[_Inventory]) -> list[_Inventory]:
    """Those of `found` that are no part of another model."""
    inner = {key for each in (*held, *found) for key in each.layers if key != id(each.module)}
    # Two models can each have the other as a layer.
    outer = [each for each in found if id(each.module) not in inner]
    outer += [each for each in found if not any(id(each.module) in other.layers for other in (*held, *outer))][:1]
    kept: list[_Inventory] = []
    for each in sorted(outer, key=lambda each: -len(each.tensors)):
        if not (each.tensors and any(each.tensors <= other.tensors for other in (*held, *kept))):
            kept.append(each)
    wanted = set(map(id, kept))
    return [each for each in found if id(each) in wanted]


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
