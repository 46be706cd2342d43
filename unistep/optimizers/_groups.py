"""Groups of weights with hyperparameters of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from unistep import _checks
from unistep._configurable import Edits, as_code
from unistep._errors import InvalidAttributeError, InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._backend import Backend, WeightInfo
from unistep.optimizers import _globs
from unistep.optimizers._roster import Member

_OWN: dict[str, _checks.Check] = {
    "lr_scale": lambda name, value: _checks.number(name, value, at_least=0),
    "frozen": _checks.flag,
    "optional": _checks.flag,
}


_NOT_OVERRIDDEN = ...  # Unlike a new object, it survives copying and pickling.


class _BiasesAndNorms:
    """The selector of `Group.no_decay`."""


class Group:
    """Some weights, and what differs for them. A weight belongs to the first group that selects it.

    Args:
        select: A glob on the weights' names, a predicate on `(name, weight)`, a layer, or a list of globs,
            layers and weights. In a glob, `{a,b}` matches either.
        lr_scale: A factor on the rate.
        frozen: Leave these weights and their state alone, and keep their gradients out of norms.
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
    frozen: bool
    optional: bool

    def __init__(
        self,
        select: Any,
        *,
        lr_scale: float = 1.0,
        frozen: bool = False,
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

    def _change(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _matcher(self, backend: Backend) -> Callable[[Member], bool]:
        tensors = backend.tensors
        tests: list[object] = []
        identities: set[int] = set()
        if globs := tuple(each for each in self._selectors if isinstance(each, str)):
            tests.append(globs)  # As one pattern, for a group may name hundreds of weights.
        for selector in (each for each in self._selectors if not isinstance(each, str)):
            if backend.is_module(selector):
                identities.update(tensors.identity(info.weight) for info in backend.weights(selector))
            elif _is_predicate(selector) or isinstance(selector, _BiasesAndNorms):
                tests.append(selector)
            else:
                _registry.require_tensor(backend, "A weight in a Group", selector)
                identities.add(tensors.identity(selector))
        return lambda member: (
            tensors.identity(member.weight) in identities or any(_passes(test, member) for test in tests)
        )

    def __repr__(self) -> str:
        defaults = {"lr_scale": 1.0, "frozen": False, "optional": False}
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


def _passes(test: Any, member: Member) -> bool:
    if isinstance(test, _BiasesAndNorms):
        return is_bias_or_norm(member)
    if not isinstance(test, tuple):
        return bool(test(member.given_name or member.name, member.weight))
    if not member.given_name:
        raise InvalidValueError(
            f"Group({test[0]!r}) selects by name, but {member.name} has no name of its own. "
            "Call optimizer.bind(net), or bind a dict of weights by name."
        )
    pattern = _globs.pattern(test)
    return bool(pattern.match(member.name) or pattern.match(member.given_name))


def assign(groups: Sequence[Group], backend: Backend, members: Sequence[Member], *, is_whole: bool = True) -> list[int]:
    """Each member's group, counted from 1; 0 for none. If they are the whole model, raises for a group that is idle."""
    matchers = list(enumerate((group._matcher(backend) for group in groups), start=1))
    if not matchers:
        return [0] * len(members)
    numbers = [next((number for number, matches in matchers if matches(member)), 0) for member in members]
    for (number, matches), group in zip(matchers, groups, strict=True):
        globs = (each for each in group._selectors if isinstance(each, str))
        if group.optional or not is_whole:
            continue
        if unmatched := [glob for glob in globs if not any(_passes((glob,), member) for member in members)]:
            raise InvalidValueError(f"{group!r}: {unmatched[0]!r} {_selects_nothing(members)}")
        if number not in numbers:
            shadowed = "selects only weights that an earlier group has taken. The first match wins, so move it up."
            raise InvalidValueError(
                f"{group!r} {shadowed if any(map(matches, members)) else _selects_nothing(members)}"
            )
    return numbers


def idle(groups: Sequence[Group], backend: Backend, members: Sequence[Member]) -> set[tuple[int, str]]:
    """What `assign` would raise for: a group's index, with one of its globs or an empty string."""
    numbers = assign(groups, backend, members, is_whole=False)
    needed = [(index, group) for index, group in enumerate(groups) if not group.optional]
    globs = [(index, each) for index, group in needed for each in group._selectors if isinstance(each, str)]
    unmatched = {(index, glob) for index, glob in globs if not any(_passes((glob,), member) for member in members)}
    return unmatched | {(index, "") for index, _ in needed if index + 1 not in numbers}


def _selects_nothing(members: Sequence[Member]) -> str:
    names = ", ".join(member.name for member in members[:8]) + (", ..." if members[8:] else "")
    return f"selects no weight. The weights are: {names}. If its weights arrive later, give it optional=True."
