"""Parameter groups: the `Group` class, and the matching of its selectors against an optimizer's weights."""

from __future__ import annotations

import bisect
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._configurable import EditHistory, Edits, as_code, history_of
from unistep._utils import checks
from unistep._utils.errors import InvalidAttributeError, InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.optimizers._parameters import RegisteredParameter

# A group's own arguments. All its others override hyperparameters of the optimizer.
_OWN: dict[str, checks.Check] = {
    "lr_scale": lambda name, value: checks.number(name, value, at_least=0),
    "frozen": lambda name, value: None if value is None else checks.flag(name, value),
    "optional": checks.flag,
}
_NOT_OVERRIDDEN = ...  # Unlike a new object, it survives copying and pickling.


class Group:
    """Some weights, and what differs for them.

    Every group that selects a weight applies to it. For each setting the first group that sets it wins, and
    `lr_scale`s multiply.

    Args:
        select: A glob on the weights' names, a predicate on `(name, weight)`, a layer, or a list of globs,
            layers and weights. In a glob, `{a,b}` matches either. A tied weight answers to all of its names.
        lr_scale: A factor on the rate.
        frozen: Leave these weights and their state alone, and keep their gradients out of norms. False keeps
            them training whatever a later group says, and None does not say.
        optional: Do not raise if it selects nothing, for weights that arrive later.
        **overrides: Any of the optimizer's hyperparameters.

    All but `select` are attributes, and can be set during a run.

    >>> import numpy as np
    >>> from unistep.optimizers import SGD
    >>> weights = {"body": np.zeros(1), "head": np.zeros(1)}
    >>> body = Group("body", frozen=True)
    >>> optimizer = SGD(lr=1.0, groups=[body, Group("head", lr_scale=10)]).bind(weights)
    >>> _ = optimizer.apply_gradients([(np.ones(1), weight) for weight in weights.values()])
    >>> weights
    {'body': array([0.]), 'head': array([-10.])}
    >>> body.frozen = False
    """

    lr_scale: float
    frozen: bool | None
    optional: bool

    def __init__(
        self,
        select: Any,
        *,
        lr_scale: float = 1.0,
        frozen: bool | None = None,
        optional: bool = False,
        **overrides: Any,
    ) -> None:
        self._selection, self._edit_history = Selection.of(select), EditHistory()
        for name, value in {"lr_scale": lr_scale, "frozen": frozen, "optional": optional, **overrides}.items():
            if name.startswith("_"):
                raise InvalidTypeError(f"Group has no argument {name!r}.")
            setattr(self, name, value)
        self._edit_history.originals.clear()

    @classmethod
    def no_decay(cls, **overrides: Any) -> Group:
        """`weight_decay=0` for biases, norm layers' weights, and anything else with fewer than two axes."""
        return cls(_BiasesAndNorms(), **{"weight_decay": 0.0, **overrides})

    def __getattr__(self, name: str) -> Any:
        raise InvalidAttributeError(f"This group does not override {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        values = vars(self)
        if name.startswith("_"):
            values[name] = value
            return
        if name == "select":
            raise InvalidAttributeError("A group's selection is fixed. Give the optimizer new groups instead.")
        if name in _OWN:
            value = _OWN[name](f"Group: {name}", value)
        elif name == "lr":
            checks.refuse_native_schedule("Group: lr", value)
        if not ((name == "lr" and name in values) or (type(value) is float and type(values.get(name)) is float)):
            self._edit_history.revision += 1
        self._edit_history.originals.setdefault(name, values.get(name, _NOT_OVERRIDDEN))
        values[name] = value
        if value is _NOT_OVERRIDDEN:
            del values[name]
        Edits.count += 1

    def __repr__(self) -> str:
        defaults = {"lr_scale": 1.0, "frozen": None, "optional": False}
        values = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        values |= overrides_of(self)
        if self._selection.is_no_decay and values.get("weight_decay") == 0:
            del values["weight_decay"]
        arguments = [f"{name}={as_code(value)}" for name, value in values.items()]
        if self._selection.is_no_decay:
            return f"Group.no_decay({', '.join(arguments)})"
        return f"Group({', '.join([str(self._selection), *arguments])})"


def overrides_of(group: Group) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if name not in _OWN and not name.startswith("_")}


def selection_of(group: Group) -> Selection:
    return group._selection  # noqa: SLF001


class _BiasesAndNorms:
    """The selector of `Group.no_decay`."""


class Selection(NamedTuple):
    """What a group selects: globs, predicates, layers and weights."""

    selectors: tuple[Any, ...]

    @classmethod
    def of(cls, select: Any) -> Selection:
        if isinstance(select, str | _BiasesAndNorms) or callable(select) or _registry.name_of(select) is not None:
            return cls((select,))
        if not isinstance(select, Iterable):
            raise InvalidTypeError(
                f"A Group selects with a glob, a predicate, a layer or a list of weights, not {type_name(select)}."
            )
        selectors = tuple(select.values() if isinstance(select, Mapping) else select)
        if not selectors:
            raise InvalidValueError("A Group was given no weights. If that was a generator, it has been used up.")
        return cls(selectors)

    @property
    def is_no_decay(self) -> bool:
        return isinstance(self.selectors[0], _BiasesAndNorms)

    @property
    def has_predicate(self) -> bool:
        return any(map(_is_predicate, self.selectors))

    @property
    def reads_names(self) -> bool:
        return any(isinstance(each, str) or _is_predicate(each) for each in self.selectors)

    @property
    def has_objects(self) -> bool:
        """Whether it lists layers or weights themselves."""
        return any(map(_registry.name_of, self.selectors))

    def __str__(self) -> str:
        shown = [repr(each) if isinstance(each, str) else f"<{type(each).__name__}>" for each in self.selectors]
        if shown[4:] and not all(isinstance(each, str) for each in self.selectors):
            shown[4:] = ["..."]  # Globs are all shown, for then the group's repr is code.
        return shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]"


def _is_predicate(thing: object) -> bool:
    return callable(thing) and _registry.name_of(thing) is None


def is_bias_or_norm(weight: RegisteredParameter | WeightInfo) -> bool:
    return weight.normalizes or len(weight.layout.shape if weight.layout else weight.weight.shape) < 2


class Matches(NamedTuple):
    groups: list[tuple[int, ...]]  # For each parameter, the indices of the groups that select it.
    unmatched: list[tuple[int, str]]  # What selects nothing: a group's index, with one of its globs or with "".


def match_groups(groups: Sequence[Group], backend: Backend, parameters: Sequence[RegisteredParameter]) -> Matches:
    if not groups:
        return Matches([()] * len(parameters), [])
    chosen: list[list[int]] = [[] for _ in parameters]
    unmatched = []
    select = _ParameterIndex(backend, parameters).select
    for index, group in enumerate(groups):
        found = [(selector, select(selector)) for selector in selection_of(group).selectors]
        places = {place for _, places in found for place in places}
        for place in places:
            chosen[place].append(index)
        unmatched += [(index, selector) for selector, places in found if isinstance(selector, str) and not places]
        unmatched += [] if places else [(index, "")]
    return Matches(list(map(tuple, chosen)), unmatched)


class MatchCache:
    """Keeps the last result of `match_groups`, which asks every predicate about every weight, for the next plan."""

    def __init__(self) -> None:
        self._last: tuple[list[object], Matches] | None = None

    def match(self, groups: Sequence[Group], backend: Backend, parameters: Sequence[RegisteredParameter]) -> Matches:
        if not groups:
            self._last = None
            return match_groups(groups, backend, parameters)
        key: list[object] = [*groups, *((each, each.name) for each in parameters)]
        if any(selection_of(group).is_no_decay for group in groups):
            key += map(is_bias_or_norm, parameters)
        if any(selection_of(group).has_predicate for group in groups):
            key += (backend.tensors.describe(each.weight)[:3] for each in parameters)  # Shape, type and device.
        if self._last is None or self._last[0] != key:
            self._last = key, match_groups(groups, backend, parameters)
        return self._last[1]


def require_effect(groups: Sequence[Group], parameters: Sequence[RegisteredParameter], matches: Matches) -> None:
    """Raise for a group that selects nothing, or whose every setting an earlier group contradicts for every weight."""
    for index, glob in (each for each in matches.unmatched if not groups[each[0]].optional):
        names = ", ".join(each.name for each in parameters[:8]) + (", ..." if parameters[8:] else "")
        raise InvalidValueError(
            f"{groups[index]!r}{f': {glob!r}' if glob else ''} selects no weight. The weights are: {names}. "
            "If its weights arrive later, give it optional=True."
        )
    overruled: dict[int, bool] = {}
    for indices in set(matches.groups):
        earlier: dict[str, Any] = {}
        for index in indices:
            own, assigned = _contested(groups[index]), history_of(groups[index]).originals
            loses = bool(own) and all(name in earlier and earlier[name] != value for name, value in own.items())
            overruled[index] = overruled.get(index, True) and loses
            # What was assigned during the run may be meant to overrule for a while.
            earlier = {name: value for name, value in own.items() if name not in assigned} | earlier
    for group in (groups[index] for index, is_overruled in sorted(overruled.items()) if is_overruled):
        if group.lr_scale == 1 and not (group.optional or history_of(group).originals):
            raise InvalidValueError(
                f"{group!r} has no effect: for all of its weights, an earlier group sets "
                f"{' and '.join(_contested(group))} too. The first to set it wins, so move this one up."
            )


def _contested(group: Group) -> dict[str, Any]:
    """The settings for which the first group to set them wins."""
    return overrides_of(group) | ({} if group.frozen is None else {"frozen": group.frozen})


class _ParameterIndex:
    """Finds the parameters that a selector picks, as their places in the list."""

    def __init__(self, backend: Backend, parameters: Sequence[RegisteredParameter]) -> None:
        self._backend, self._parameters = backend, parameters
        self._unnamed = next((each for each in parameters if not (each.given_name or each.aliases)), None)
        self._places: dict[object, list[int]] = {}  # By a weight's identity, and by each of its names.
        for place, each in enumerate(parameters):
            for key in {backend.tensors.identity(each.weight), each.name, *_names_of(each)}:
                self._places.setdefault(key, []).append(place)
        self._names = GlobIndex(key for key in self._places if isinstance(key, str))

    def select(self, selector: Any) -> list[int]:
        backend, parameters = self._backend, enumerate(self._parameters)
        if isinstance(selector, str):
            return self._by_glob(selector)
        if isinstance(selector, _BiasesAndNorms):
            return [place for place, each in parameters if is_bias_or_norm(each)]
        if backend.is_module(selector):
            weights = [info.weight for info in backend.weights(selector)]
        elif _is_predicate(selector):
            return [place for place, p in parameters if any(selector(name, p.weight) for name in _names_of(p))]
        else:
            _registry.require_tensor(backend, "A weight in a Group", selector)
            weights = [selector]
        return [place for weight in weights for place in self._places.get(backend.tensors.identity(weight), ())]

    def _by_glob(self, glob: str) -> list[int]:
        if self._unnamed is not None:
            raise InvalidValueError(
                f"Group({glob!r}) selects by name, but {self._unnamed.name} has no name of its own. "
                "Call optimizer.bind(net), or bind a dict of weights by name."
            )
        return [place for name in self._names.matching(glob) for place in self._places[name]]


def _names_of(parameter: RegisteredParameter) -> tuple[str, ...]:
    """The names that a predicate is asked about."""
    return parameter.given_name or parameter.name, *parameter.aliases


# Globs are those of `fnmatch`, with the shell's `{a,b}`.
_SPECIAL = re.compile(r"[*?\[{]")
_ALTERNATIVES = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")
_NOT_LITERAL = re.compile(r"\[.*\]|[*?\[]", re.DOTALL)
_EDGE = "\0"  # Stands for the start and the end of a name.
_SCANS_BEFORE_INDEXING = 30  # Trying all names this often takes about as long as sorting their suffixes.


class GlobIndex:
    """Finds what a glob matches without trying every name, which with a glob for each layer would be quadratic.

    Only names that begin as the glob does are tried. If that leaves many, as for "*.7.*", the names' suffixes are
    sorted too, and only those names are tried that hold the rarest of the glob's literal parts.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._texts = sorted((f"{_EDGE}{name}{_EDGE}", name) for name in set(names))
        self._has_suffixes, self._tries_left = False, _SCANS_BEFORE_INDEXING * len(self._texts)

    def matching(self, glob: str) -> set[str]:
        if self._tries_left < 0 and not self._has_suffixes:
            self._texts = sorted((text[start:], name) for text, name in self._texts for start in range(len(text)))
            self._has_suffixes = True
        tried: set[str] = set()
        for plain in _expanded(glob):
            parts = _NOT_LITERAL.split(f"{_EDGE}{plain}{_EDGE}")
            places = min(map(self._beginning_with, parts if self._has_suffixes else parts[:1]), key=len)
            tried.update(self._texts[place][1] for place in places)
            self._tries_left -= len(places)
        return set(filter(_pattern(glob).match, tried))

    def _beginning_with(self, part: str) -> range:
        def start(entry: tuple[str, str]) -> str:
            return entry[0][: len(part)]

        return range(bisect.bisect_left(self._texts, part, key=start), bisect.bisect(self._texts, part, key=start))


@functools.lru_cache(maxsize=4096)
def _pattern(glob: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _expanded(glob))))


def escape_glob(name: str) -> str:
    """A glob that matches this name alone."""
    return _SPECIAL.sub(r"[\g<0>]", name)


def _expanded(glob: str) -> list[str]:
    if not (found := _ALTERNATIVES.search(glob)):
        return [glob]
    before, after = glob[: found.start()], glob[found.end() :]
    return [plain for choice in found[1].split(",") for plain in _expanded(before + choice + after)]
