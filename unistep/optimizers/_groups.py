"""Groups of weights with hyperparameters of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from unistep._configurable import Edits, as_code
from unistep._utils import checks
from unistep._utils.errors import InvalidAttributeError, InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.optimizers import _globs
from unistep.optimizers._roster import Member

_OWN: dict[str, checks.Check] = {
    "lr_scale": lambda name, value: checks.number(name, value, at_least=0),
    "frozen": lambda name, value: None if value is None else checks.flag(name, value),
    "optional": checks.flag,
}


_NOT_OVERRIDDEN = ...  # Unlike a new object, it survives copying and pickling.


class _BiasesAndNorms:
    """The selector of `Group.no_decay`."""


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
        self._selectors = _selectors(select)
        self._overrides: dict[str, Any] = {}
        self._revision = 0
        self._originals: dict[str, Any] = {}  # The first values of what has been assigned since.
        for name, value in {
            "lr_scale": lr_scale,
            "frozen": frozen,
            "optional": optional,
            **overrides,
        }.items():
            if name.startswith("_"):
                raise InvalidTypeError(f"Group has no argument {name!r}.")
            setattr(self, name, value)
        self._originals.clear()

    @classmethod
    def no_decay(cls, **overrides: Any) -> Group:
        """`weight_decay=0` for biases, norm layers' weights, and anything else with fewer than two axes."""
        return cls(_BiasesAndNorms(), **{"weight_decay": 0.0, **overrides})

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_overrides", ()):
            return self._overrides[name]
        raise InvalidAttributeError(f"This group does not override {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
            return
        if name == "select":
            raise InvalidAttributeError("A group's selection is fixed. Give the optimizer new groups instead.")
        values = vars(self) if name in _OWN else self._overrides
        if name in _OWN:
            value = _OWN[name](f"Group: {name}", value)
        elif name == "lr":
            checks.refuse_native_schedule("Group: lr", value)
        if not ((name == "lr" and name in values) or (type(value) is float and type(values.get(name)) is float)):
            self._revision += 1
        self._originals.setdefault(name, values.get(name, _NOT_OVERRIDDEN))
        values[name] = value
        if value is _NOT_OVERRIDDEN:
            del values[name]
        Edits.count += 1

    @property
    def _exempts_from_decay(self) -> bool:
        return isinstance(self._selectors[0], _BiasesAndNorms)

    @property
    def _may_select_by_name(self) -> bool:
        return any(isinstance(each, str) or _is_predicate(each) for each in self._selectors)

    def _change(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        """Those of which the first group's wins."""
        return self._overrides | ({} if self.frozen is None else {"frozen": self.frozen})

    def __repr__(self) -> str:
        defaults = {"lr_scale": 1.0, "frozen": None, "optional": False}
        values = {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}
        values |= self._overrides
        if self._exempts_from_decay and values.get("weight_decay") == 0:
            del values["weight_decay"]
        arguments = [f"{name}={as_code(value)}" for name, value in values.items()]
        if self._exempts_from_decay:
            return f"Group.no_decay({', '.join(arguments)})"
        shown = [repr(s) if isinstance(s, str) else f"<{type(s).__name__}>" for s in self._selectors]
        if shown[4:] and not all(isinstance(each, str) for each in self._selectors):
            shown[4:] = ["..."]  # Globs are all shown, for then the repr is code.
        select = shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]"
        return f"Group({', '.join([select, *arguments])})"


def _is_predicate(thing: object) -> bool:
    return callable(thing) and _registry.name_of(thing) is None


def _selectors(select: Any) -> tuple[Any, ...]:
    if isinstance(select, str | _BiasesAndNorms) or callable(select) or _registry.name_of(select) is not None:
        return (select,)
    if not isinstance(select, Iterable):
        raise InvalidTypeError(
            f"A Group selects with a glob, a predicate, a layer or a list of weights, not {type_name(select)}."
        )
    selectors = tuple(select.values() if isinstance(select, Mapping) else select)
    if not selectors:
        raise InvalidValueError("A Group was given no weights. If that was a generator, it has been used up.")
    return selectors


def is_bias_or_norm(weight: Member | WeightInfo) -> bool:
    return weight.normalizes or len(weight.layout.shape if weight.layout else weight.weight.shape) < 2


def names_of(member: Member) -> tuple[str, ...]:
    """Those by which a predicate is asked."""
    return member.given_name or member.name, *member.aliases


class _Matcher:
    """Finds the places of the members that a selector picks."""

    def __init__(self, backend: Backend, members: Sequence[Member]) -> None:
        self._backend, self._members = backend, members
        self._unnamed = next((member for member in members if not (member.given_name or member.aliases)), None)
        self._places: dict[object, list[int]] = {}  # By a weight's identity, and by each of its names.
        for place, member in enumerate(members):
            for key in {backend.tensors.identity(member.weight), member.name, *names_of(member)}:
                self._places.setdefault(key, []).append(place)
        self._names = _globs.Names(key for key in self._places if isinstance(key, str))

    def __call__(self, selector: Any) -> list[int]:
        backend, members = self._backend, enumerate(self._members)
        if isinstance(selector, str):
            return self._by_glob(selector)
        if isinstance(selector, _BiasesAndNorms):
            return [place for place, member in members if is_bias_or_norm(member)]
        if backend.is_module(selector):
            weights = [info.weight for info in backend.weights(selector)]
        elif _is_predicate(selector):
            return [place for place, m in members if any(selector(name, m.weight) for name in names_of(m))]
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


# The indices of each member's groups; and what selects nothing, as a group's index with a glob or an empty string.
_Matches: TypeAlias = tuple[list[tuple[int, ...]], list[tuple[int, str]]]


class LastMatches:
    """Spares a new plan the matching, in which every predicate is asked about every weight."""

    def __init__(self) -> None:
        self._last: tuple[list[object], _Matches] | None = None

    def __call__(self, groups: Sequence[Group], backend: Backend, members: Sequence[Member]) -> _Matches:
        if not groups:
            self._last = None
            return [()] * len(members), []
        key: list[object] = [*groups, *((member, member.name) for member in members)]
        if any(group._exempts_from_decay for group in groups):
            key += map(is_bias_or_norm, members)
        if any(_is_predicate(selector) for group in groups for selector in group._selectors):
            key += (backend.tensors.describe(member.weight)[:3] for member in members)  # Shape, type and device.
        if self._last is None or self._last[0] != key:
            self._last = key, _matched(groups, backend, members)
        return self._last[1]


def _matched(groups: Sequence[Group], backend: Backend, members: Sequence[Member]) -> _Matches:
    chosen: list[list[int]] = [[] for _ in members]
    unmatched = []
    match = _Matcher(backend, members if groups else ())
    for index, group in enumerate(groups):
        found = [(selector, match(selector)) for selector in group._selectors]
        places = {place for _, places in found for place in places}
        for place in places:
            chosen[place].append(index)
        unmatched += [(index, selector) for selector, places in found if isinstance(selector, str) and not places]
        unmatched += [] if places else [(index, "")]
    return list(map(tuple, chosen)), unmatched


def assign(
    groups: Sequence[Group],
    backend: Backend,
    members: Sequence[Member],
    *,
    is_whole: bool = True,
    last: LastMatches | None = None,
) -> list[tuple[int, ...]]:
    """The indices of each member's groups. If they are the whole model, raises for a group that has no effect."""
    chosen, unmatched = (last or _matched)(groups, backend, members)
    if is_whole:
        for index, glob in (each for each in unmatched if not groups[each[0]].optional):
            raise InvalidValueError(f"{groups[index]!r}{f': {glob!r}' if glob else ''} {_selects_nothing(members)}")
        _refuse_overruled(groups, set(chosen))
    return chosen


def idle(groups: Sequence[Group], backend: Backend, members: Sequence[Member]) -> set[tuple[int, str]]:
    """What selects nothing and is not optional: a group's index, with one of its globs or an empty string."""
    return {each for each in _matched(groups, backend, members)[1] if not groups[each[0]].optional}


def _refuse_overruled(groups: Sequence[Group], combinations: Iterable[tuple[int, ...]]) -> None:
    """Raise for a group all of whose settings an earlier group contradicts, for all of its weights."""
    overruled: dict[int, bool] = {}
    for combination in combinations:
        earlier: dict[str, Any] = {}
        for index in combination:
            own = groups[index]._settings()
            loses = bool(own) and all(name in earlier and earlier[name] != value for name, value in own.items())
            overruled[index] = overruled.get(index, True) and loses
            # What was assigned during the run may be meant to overrule for a while.
            earlier = {name: value for name, value in own.items() if name not in groups[index]._originals} | earlier
    for group in (groups[index] for index, is_overruled in sorted(overruled.items()) if is_overruled):
        if group.lr_scale == 1 and not (group.optional or group._originals):
            raise InvalidValueError(
                f"{group!r} has no effect: for all of its weights, an earlier group sets "
                f"{' and '.join(group._settings())} too. The first to set it wins, so move this one up."
            )


def _selects_nothing(members: Sequence[Member]) -> str:
    names = ", ".join(member.name for member in members[:8]) + (", ..." if members[8:] else "")
    return f"selects no weight. The weights are: {names}. If its weights arrive later, give it optional=True."
