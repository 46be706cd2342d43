"""An optimizer's traced programs and their numbers, group by group, kept in step with the user's edits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from unistep import _checks
from unistep._configurable import Configurable, suggestion
from unistep._engines.slots import Settings
from unistep._errors import InvalidTypeError, UnistepError, UnsupportedError
from unistep._tracing.program import GRADIENT_FACTOR, Assumption, Part, Program, trace, with_bfloat16_state
from unistep._tracing.symbols import hyperparameters_of, part_of
from unistep._transform import Transform

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer
    from unistep.optimizers._groups import Group


def for_group(optimizer: Optimizer, group: Group | None) -> Optimizer:
    """The optimizer as one group sees it. Raises if the group's overrides do not suit it."""
    if group is None:
        return optimizer
    allowed = [name for name, field in optimizer._fields.items() if not field.metadata.get("shared")]
    for name in group._overrides.keys() - allowed:
        raise InvalidTypeError(
            f"{group!r}: a group of {type(optimizer).__name__} cannot override {name!r}. {suggestion(name, allowed)}"
        )
    try:
        variant = optimizer._with({name: optimizer._checked(name, v) for name, v in group._overrides.items()})
        variant.validate()
    except UnistepError as error:
        error.args = (f"{group!r}: {error}",)
        raise
    return variant


def rate_at(rate: Any, count: int) -> float:
    if type(rate) is float:
        return rate
    value = rate(count)
    if type(value) is float and 0 <= value < math.inf:
        return value
    if getattr(value, "shape", None) is not None and not tuple(value.shape):
        value = float(value)  # A framework's own schedules give scalar tensors.
    return _checks.number(f"The rate that {rate!r} gives for update {count}", value, at_least=0)


class Recipes:
    """Holds no reference to the optimizer, which owns it."""

    def __init__(self, optimizer: Optimizer, clip: Transform | None, measure: bool, scaled: bool) -> None:
        self.clip, self.measure, self.scaled = clip, measure, scaled
        self._structure = self._read_structure(optimizer)
        self._programs: dict[tuple[int, tuple[int, ...], str], Program] = {}
        self._interned: dict[Program, Program] = {}
        self._assumptions: set[tuple[int, Assumption]] = set()
        self._read_numbers(optimizer)

    def refresh(self, optimizer: Optimizer) -> bool:
        """Take in new numbers. False if the formula itself may have changed, and these are of no more use."""
        if self._read_structure(optimizer) != self._structure:
            return False
        self._read_numbers(optimizer)
        return all(assumption.holds(self._numbers[group]) for group, assumption in self._assumptions)

    def settings(self, lr: float, count: int, factor: float | None = None) -> list[Settings]:
        if factor is not None:
            for numbers in self._numbers:
                numbers[GRADIENT_FACTOR] = factor
        settings: list[Settings] = [(self._numbers[0], lr)]
        for numbers, rate, scale in self._groups:
            settings.append((numbers, (lr if rate is None else rate_at(rate, count)) * scale))
        return settings

    def program(self, optimizer: Optimizer, group: int, shape: tuple[int, ...], storage: str) -> Program:
        key = (group, shape, storage)
        if key not in self._programs:
            parts = [part_of(each, "transform", prefix) for prefix, each in self._transforms(optimizer)]
            parts.append(self.rule(optimizer, group, "update"))
            numbers = self._numbers[group]
            program, assumptions = trace(parts, numbers, shape, storage, measure=self.measure, scaled=self.scaled)
            if for_group(optimizer, (None, *optimizer.groups)[group]).state_dtype is not None:
                program = with_bfloat16_state(program, optimizer.rounding_seed)
            if program.rounded and program.dtype != "float32":
                raise UnsupportedError(
                    f"state_dtype='bfloat16' needs float32 arithmetic, and a weight of shape {shape} is {storage}. "
                    "Cast it, or put it in a Group with state_dtype=None."
                )
            self._assumptions.update((group, assumption) for assumption in assumptions)
            self._programs[key] = self._interned.setdefault(program, program)
        return self._programs[key]

    def rule(self, optimizer: Optimizer, group: int, method: str) -> Part:
        return part_of(for_group(optimizer, (None, *optimizer.groups)[group]), method, "")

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
        common: dict[str, float] = {}
        for prefix, each in self._transforms(optimizer):
            common |= hyperparameters_of(each, prefix)
        variants = [for_group(optimizer, group) for group in (None, *optimizer.groups)]
        self._numbers = [common | hyperparameters_of(variant, "") for variant in variants]
        self.lazy = [variant._updates_rows_only() for variant in variants]
        self._groups = [
            (numbers, variant.lr if "lr" in group._overrides else None, group.lr_scale)
            for group, variant, numbers in zip(optimizer.groups, variants[1:], self._numbers[1:], strict=True)
        ]
