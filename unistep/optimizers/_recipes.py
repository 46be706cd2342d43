"""An optimizer's traced programs and their numbers, for each combination of groups, kept in step with edits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from unistep._configurable import Configurable, suggestion
from unistep._engines.slots import Settings
from unistep._tracing.program import GRADIENT_FACTOR, Assumption, Part, Program, trace, with_bfloat16_state
from unistep._tracing.symbols import hyperparameters_of, part_of
from unistep._transform import Clip, Transform
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, UnistepError, UnsupportedError
from unistep.backends._capabilities.attributes import NO_ATTRIBUTES, Attributes
from unistep.optimizers import _regularizers
from unistep.optimizers._captured import Captured, is_fixed

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer
    from unistep.optimizers._groups import Group

_REGULARIZER = "regularizer."


class Combination(NamedTuple):
    """All that sets a weight's hyperparameters apart from the optimizer's."""

    groups: tuple[int, ...] = ()  # The indices of those that select it.
    attributes: Attributes = NO_ATTRIBUTES


class Resolved(NamedTuple):
    """The settings of the weights that have one combination."""

    combination: Combination
    overrides: dict[str, Any]
    numbers: dict[str, float]
    rate: Any  # None if it is the optimizer's.
    lr_scale: float
    frozen: bool
    lazy: bool


def overrides_of(optimizer: Optimizer, groups: Sequence[Group]) -> dict[str, Any]:
    """For each hyperparameter, the checked value of the first group that sets it."""
    allowed = [name for name, field in optimizer._fields.items() if not field.metadata.get("shared")]
    found: dict[str, Any] = {}
    for group in reversed(groups):
        for name in group._overrides.keys() - allowed:
            raise InvalidTypeError(
                f"{group!r}: a group of {type(optimizer).__name__} cannot override {name!r}. "
                f"{suggestion(name, allowed)}"
            )
        try:
            found |= {name: optimizer._checked(name, value) for name, value in group._overrides.items()}
        except UnistepError as error:
            error.args = (f"{group!r}: {error}",)
            raise
    return found


def variants(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and as each group alone changes it. One that is valid only beside another group comes too."""
    overrides = [overrides_of(optimizer, [group]) for group in optimizer.groups]
    found = list(map(optimizer._with, overrides))
    partner: dict[str, Any] = {}
    of_all = {name: value for each in reversed(overrides) for name, value in each.items()}
    for index, (group, variant, own) in enumerate(zip(optimizer.groups, found, overrides, strict=True)):
        if _fault(variant):
            # With a group for each layer, the last one's partner or a neighbour will do, which keeps this linear.
            others = itertools.chain([partner, of_all], overrides[max(index - 1, 0) : index + 2], overrides)
            partner = next((each for each in others if not _fault(optimizer._with(each | own))), {})
            if not partner:
                _validate(variant, [group])
    return [optimizer, *found]


def _fault(variant: Optimizer) -> UnistepError | None:
    try:
        variant.validate()
    except UnistepError as error:
        return error
    return None


def _validate(variant: Optimizer, groups: Sequence[Group]) -> None:
    if groups and (error := _fault(variant)):
        error.args = (f"{' with '.join(map(repr, groups))}: {error}",)
        raise error


def rate_at(rate: Any, count: int) -> float:
    if type(rate) is float:
        return rate
    value = rate(count)
    if type(value) is float and 0 <= value < math.inf:
        return value
    if getattr(value, "shape", None) is not None and not tuple(value.shape):
        value = float(value)  # A function that uses a framework's operations gives a scalar tensor.
    return checks.number(f"The rate that {rate!r} gives for update {count}", value, at_least=0)


class Recipes:
    """Holds no reference to the optimizer, which owns it.

    A `group` here is a number that stands for a combination, and is its place in `resolved`. 0 is the empty one.
    """

    def __init__(self, optimizer: Optimizer, clip: Transform | None, measure: bool, scaled: bool) -> None:
        self.clip, self.measure, self.scaled = clip, measure, scaled
        self._structure = self._read_structure(optimizer)
        self._programs: dict[tuple[int, tuple[int, ...], str], Program] = {}
        self._interned: dict[Program, Program] = {}
        self._assumptions: set[tuple[int, Assumption]] = set()
        self._numbers = {Combination(): 0}
        self.captured: Captured | None = None  # None if only unistep's own code is traced.
        self._read_numbers(optimizer)

    def number(self, optimizer: Optimizer, combination: Combination) -> int:
        """Raises if the combination's overrides do not fit together."""
        if combination not in self._numbers:
            self.resolved.append(self._resolve(optimizer, combination))
            self._numbers[combination] = len(self._numbers)
        return self._numbers[combination]

    def refresh(self, optimizer: Optimizer) -> bool:
        """Take in new numbers. False if the formula itself may have changed, and these are of no more use."""
        if self._read_structure(optimizer) != self._structure:
            return False
        before = self.resolved
        self._read_numbers(optimizer)
        if any(old.overrides.keys() != new.overrides.keys() for old, new in zip(before, self.resolved, strict=True)):
            return False
        return all(assumption.holds(self.resolved[group].numbers) for group, assumption in self._assumptions)

    def trace_alike(self, optimizer: Optimizer) -> bool:
        """Whether the user's code, with what it reads as that is now, would still give these programs."""
        if self.captured is None or self.captured.is_unchanged(optimizer):
            return True
        is_alike = all(self._traced(optimizer, *key) == program for key, program in self._programs.items())
        if is_alike and self.captured.is_watched:
            self._capture(optimizer)
        return is_alike

    def settings(self, lr: float, count: int, factor: float | None = None) -> list[Settings]:
        settings: list[Settings] = []
        for _, _, numbers, rate, scale, _, _ in self.resolved:
            if factor is not None:
                numbers[GRADIENT_FACTOR] = factor
            settings.append((numbers, (lr if rate is None else rate_at(rate, count)) * scale))
        return settings

    def program(self, optimizer: Optimizer, group: int, shape: tuple[int, ...], storage: str) -> Program:
        key = (group, shape, storage)
        if key not in self._programs:
            # Tracing can change what the code reads, but a change that came before it must still be noticed.
            is_current = self.captured is None or self.captured.is_unchanged(optimizer)
            program = self._traced(optimizer, *key)
            if program.rounded and program.dtype != "float32":
                raise UnsupportedError(
                    f"state_dtype='bfloat16' needs float32 arithmetic, and a weight of shape {shape} is {storage}. "
                    "Cast it, or put it in a Group with state_dtype=None."
                )
            if is_current:
                self._capture(optimizer)
            self._programs[key] = self._interned.setdefault(program, program)
        return self._programs[key]

    def tracer(self, optimizer: Optimizer, group: int, storage: str) -> Callable[[tuple[int, ...]], Program]:
        """Gives the program for any shape, and keeps nothing."""
        parts, numbers = self._parts(optimizer, group), self.resolved[group].numbers
        return lambda shape: trace(parts, numbers, shape, storage, measure=self.measure, scaled=self.scaled)[0]

    def variant(self, optimizer: Optimizer, group: int) -> Optimizer:
        """The optimizer as these weights see it."""
        overrides = self.resolved[group].overrides
        return optimizer._with(overrides) if overrides else optimizer

    def rule(self, optimizer: Optimizer, group: int, method: str) -> Part:
        return part_of(self.variant(optimizer, group), method, "")

    def _traced(self, optimizer: Optimizer, group: int, shape: tuple[int, ...], storage: str) -> Program:
        parts, numbers = self._parts(optimizer, group), self.resolved[group].numbers
        program, assumptions = trace(parts, numbers, shape, storage, measure=self.measure, scaled=self.scaled)
        self._assumptions.update((group, assumption) for assumption in assumptions)
        if self.variant(optimizer, group).state_dtype is not None:
            program = with_bfloat16_state(program, optimizer.rounding_seed)
        return program

    def _parts(self, optimizer: Optimizer, group: int) -> list[Part]:
        """Equally many for every weight, since a reduction across weights is known by its part's index."""
        attributes, parts = self.resolved[group].combination.attributes, []
        for prefix, each in self._transforms(optimizer):
            is_replaced = attributes.regularizer is not None and _regularizers.is_penalty(each)
            is_left_out = is_replaced or (isinstance(each, Clip) and not attributes.need_clip)
            parts.append(_NO_CHANGE if is_left_out else part_of(each, "transform", prefix))
        own = attributes.regularizer and part_of(_regularizers.of(attributes.regularizer), "transform", _REGULARIZER)
        return [*parts, own or _NO_CHANGE, self.rule(optimizer, group, "update")]

    def _capture(self, optimizer: Optimizer) -> None:
        transforms = [each for _, each in self._transforms(optimizer)]
        self.captured = Captured.of(optimizer, transforms, self._objects.values())

    def _transforms(self, optimizer: Optimizer) -> list[tuple[str, Transform]]:
        """In order, each with the prefix of its hyperparameters and state."""
        clip = self.clip or optimizer.grad_clip
        numbered = [(f"transforms.{index}.", each) for index, each in enumerate(optimizer.transforms)]
        return numbered if clip is None else [("grad_clip.", clip), *numbered]

    def _read_structure(self, optimizer: Optimizer) -> list[object]:
        parts: list[Configurable | Group] = [
            *optimizer.groups,
            *(each for _, each in self._transforms(optimizer)),
        ]
        return [optimizer._revision, *((part, part._revision) for part in parts)]

    def _read_numbers(self, optimizer: Optimizer) -> None:
        self._common: dict[str, float] = {}
        self._objects: dict[int, object] = {}  # The overrides that can change in place, by identity.
        for prefix, each in self._transforms(optimizer):
            self._common |= hyperparameters_of(each, prefix)
        variants(optimizer)  # So that a bad change raises even in a group that has no weight yet.
        self.resolved = [self._resolve(optimizer, combination) for combination in self._numbers]

    def _resolve(self, optimizer: Optimizer, combination: Combination) -> Resolved:
        groups, attributes = [optimizer.groups[index] for index in combination.groups], combination.attributes
        overrides, numbers = overrides_of(optimizer, groups), dict(self._common)
        variant = optimizer._with(overrides)
        _validate(variant, groups)
        self._objects |= {id(value): value for name, value in overrides.items() if name != "lr" and not is_fixed(value)}
        if attributes.regularizer is not None:
            numbers |= hyperparameters_of(_regularizers.of(attributes.regularizer), _REGULARIZER)
            if _regularizers.decay_is_penalty(variant):
                overrides["weight_decay"] = 0.0
                variant = optimizer._with(overrides)
        return Resolved(
            combination,
            overrides,
            numbers | hyperparameters_of(variant, ""),
            overrides.get("lr"),
            math.prod((group.lr_scale for group in groups), start=attributes.lr_scale),
            next((group.frozen for group in groups if group.frozen is not None), False),
            variant._updates_rows_only(),
        )


_NO_CHANGE = Part("", "", lambda weight, state: None, lambda weight, grad, state: grad)
