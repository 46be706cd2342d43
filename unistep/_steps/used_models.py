"""The models that a loss uses without holding them as a `WithLoss` does: in a closure, a global or an argument.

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
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._shared.reach import ReferenceSearch, is_ours
from unistep.backends._shared.weights import add_aliases


class _Outline(NamedTuple):
    module: Module
    layers: dict[int, Module]
    tensors: set[int]


class UsedModels:
    """`trained` and `others` have the models by prefix, as of the last `refresh`.

    `trained` stays the same object for as long as it has the same models.
    """

    def __init__(self, backend: Backend, function: Any, train_weights: Iterable[WeightInfo]) -> None:
        self.trained: dict[str, Module] = {}
        self.others: dict[str, Module] = {}
        self.signature = 0.0  # It differs between ranks that have not found the same models.
        self._backend, self._function, self._given = backend, function, list(train_weights)
        self._weights = [info.weight for info in self._given]
        self._arguments: list[Any] = []  # Those of the last call that are more than data.
        self._search: ReferenceSearch | None = None
        self._outlines: dict[int, _Outline] = {}
        self.refresh()

    def __getstate__(self) -> object:
        return vars(self) | {"_search": None, "_outlines": {}, "_arguments": []}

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

    def review(self) -> None:
        """As `refresh`, for a file, whose names must not depend on when a model made its weights."""
        if self.trained or self.others:
            self._search, self._outlines = None, {}
        self.refresh()

    def with_layers(self, infos: Iterable[WeightInfo]) -> list[WeightInfo]:
        """With what these models' layers say of them. One without a name gets theirs as aliases."""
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

    def aligned(self, contents: Contents, *, with_others: bool = True) -> alignment.Aligned:
        """A file, and the tensors that it is for. It may tell of a model that only a call's arguments would show."""
        known = _networks.modules_of(self._backend, self._function) | self.trained
        if holders := alignment.live_holders(contents, self._backend, known, self._strays(self._outlines.values())):
            self._find(self._arguments, holders)
        model = self.model_tensors(with_others=with_others)
        if migration.is_needed(contents, model) and (
            found := migration.aligned(contents, model, self._former_views(model))
        ):
            return found
        return alignment.aligned(contents, model, self._narrower_views)

    def shaped(
        self, contents: Contents, undo: contextlib.ExitStack, *, by_name: bool, with_others: bool = True
    ) -> tuple[alignment.Aligned, list[str]]:
        """As `aligned`, once the models have the file's extra state and form. Gives the state that was not carried."""
        found = self.aligned(contents, with_others=with_others)

        def look_up() -> ModelTensors:
            nonlocal found
            self.review()
            found = self.aligned(contents, with_others=with_others)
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
        """Today's names for those that unistep 0.1 gave the tensors."""
        model = self.model_tensors()
        return migration.present_names(saved, model, self._former_views(model))

    def _former_views(self, model: ModelTensors) -> Iterator[migration.View]:
        """It knew no model through a function, but `named_weights` may have given such a model's names."""
        backend, identity = migration.without_libraries(model), self._backend.tensors.identity
        held = ModelTensors.of(backend, self._function, self._given).named()
        known = {name: identity(tensor) for name, tensor in held.items()}
        yield known
        if self.trained and all(map(backend.is_module, self.trained.values())):
            named, wanted = ModelTensors.of(backend, self._function, self._given, self.trained), set(known.values())
            yield {name: identity(tensor) for name, tensor in named.named().items() if identity(tensor) in wanted}

    def _narrower_views(self) -> Iterator[ModelTensors]:
        """The weights as a checkpoint names them if its step knew no model through the function, or none at all."""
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
        held, search = _networks.modules_of(self._backend, self._function), self._new_search()
        # A model with weights to train stays known, even if this call has other arguments.
        search.follow(self._function, *held.values(), *arguments, *self.trained.values(), *adopted)
        outlines = {id(module): self._outline(module) for module in held.values()}
        refusals: list[str] = []
        for module in search.found:  # The loop adds to it.
            try:
                outlines[id(module)] = outline = self._outline(module)
            except UnsupportedError as error:
                refusals.append(str(error))
            else:
                search.follow_layers(outline.layers.values())
        if refusals and self._strays(outlines.values()):  # Otherwise none of that model's weights is to train.
            raise UnsupportedError(refusals[0])
        is_new = self._search is None or outlines.keys() - self._outlines.keys()
        if is_new and (strays := self._strays(outlines.values())):
            thorough = self._new_search(thorough=True)
            thorough.follow(self._function, *arguments)
            known = {key for outline in outlines.values() for key in outline.layers}
            hidden = (self._outline(module) for module in thorough.found if id(module) not in known)
            outlines |= {id(each.module): each for each in hidden if each.tensors & strays}
        self._name(held, outlines)
        self._search, self._outlines = search, outlines
        self._arguments = search.not_plain_data(arguments)  # The search may have shown that some are only data.

    def _outline(self, module: Module) -> _Outline:
        if id(module) in self._outlines:
            return self._outlines[id(module)]
        backend = self._backend
        layers = backend.part("layers", "").named(module).values() if backend.has_part("layers") else ()
        tensors = [*(info.weight for info in backend.weights(module)), *backend.buffers(module).values()]
        identities = set(map(backend.tensors.identity, tensors))
        return _Outline(module, {id(layer): layer for layer in (module, *layers)}, identities)

    def _strays(self, outlines: Iterable[_Outline]) -> set[int]:
        return set(map(self._backend.tensors.identity, self._weights)).difference(*(o.tensors for o in outlines))

    def _name(self, held: Mapping[str, Module], outlines: dict[int, _Outline]) -> None:
        of_held = [outlines[id(module)] for module in held.values()]
        found = _outermost(of_held, [each for each in outlines.values() if not any(each is own for own in of_held)])
        strays, identity = self._strays(of_held), self._backend.tensors.identity
        trained: dict[int, Module] = {}
        for key in filter(strays.__contains__, map(identity, self._weights)) if found else ():
            if (owner := next((each for each in found if key in each.tensors), None)) is not None:
                trained[id(owner.module)] = owner.module
        prefixes = itertools.chain([] if "" in held else [""], (f"{TRAINED}{n}." for n in itertools.count(2)))
        named = dict(zip(prefixes, trained.values(), strict=False))
        if named.keys() != self.trained.keys() or not _same([*named.values()], [*self.trained.values()]):
            self.trained = named
        # One without tensors, such as a loss, must not shift the numbers of those that a checkpoint holds.
        others = sorted((each for each in found if id(each.module) not in trained), key=lambda o: not o.tensors)
        self.others = {f"{OTHER}{number}.": each.module for number, each in enumerate(others, start=1)}
        self.signature = digest([*named, *(p for p, each in zip(self.others, others, strict=True) if each.tensors)])


def _outermost(held: list[_Outline], found: list[_Outline]) -> list[_Outline]:
    """Those of `found` that are no part of another model."""
    inner = {key for each in (*held, *found) for key in each.layers if key != id(each.module)}
    # Two models can each have the other as a layer.
    outer = [each for each in found if id(each.module) not in inner]
    outer += [each for each in found if not any(id(each.module) in other.layers for other in (*held, *outer))][:1]
    kept: list[_Outline] = []
    for each in sorted(outer, key=lambda each: -len(each.tensors)):
        if not (each.tensors and any(each.tensors <= other.tensors for other in (*held, *kept))):
            kept.append(each)
    wanted = set(map(id, kept))
    return [each for each in found if id(each) in wanted]


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
