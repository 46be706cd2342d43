"""The program cache: an optimizer's traced updates and their hyperparameters, kept in step with edits."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from unistep._configurable import Edits, float_hyperparameters, history_of, replaced
from unistep._engines import dispatch
from unistep._engines.tasks import Settings, Task
from unistep._tracing.program import GRAD_SCALE, Assumption, Part, Program, part_of, trace, with_bfloat16_state
from unistep._transform import Clip, Transform
from unistep._utils.errors import UnsupportedError, warn
from unistep.backends._capabilities.attributes import NO_ATTRIBUTES, Attributes, Regularizer
from unistep.backends._interface.backend import Backend
from unistep.optimizers._captured import CapturedValues, is_fixed
from unistep.optimizers._parameters import RegisteredParameter
from unistep.optimizers._rule import UpdateRule, group_variants, is_lazy, merged_overrides, rate_at, validate_variant
from unistep.transforms import Lasso, WeightDecay

_REGULARIZER = "regularizer."
_IDENTITY = Part("", "", lambda weight, state: None, lambda weight, grad, state: grad)
_RETRACES_BEFORE_WARNING = 20  # In a row.


class GroupKey(NamedTuple):
    """All that sets a weight's hyperparameters apart from the optimizer's."""

    groups: tuple[int, ...] = ()  # The indices of the `Group`s that select it.
    attributes: Attributes = NO_ATTRIBUTES  # Its own, such as a Paddle weight's regularizer.


class ParamGroup(NamedTuple):
    """The resolved hyperparameters of the weights that have one `GroupKey`."""

    key: GroupKey
    overrides: dict[str, Any]
    numbers: dict[str, float]  # The float hyperparameters of the clip, the transforms and the rule.
    rate: Any  # A number or a schedule. None if it is the optimizer's.
    lr_scale: float
    frozen: bool
    lazy: bool


class ProgramCache:
    """Traces a program for each param group, shape and type.

    A `group` argument is an index into `param_groups`. Group 0 has no overrides. The indices and the programs hold
    until `generation` changes, which only `prepare`, `refresh` and `reset` can do. Call one of those first.
    """

    def __init__(self, rule: UpdateRule) -> None:
        self._rule = weakref.ref(rule)  # Weak, so that dropping an optimizer frees its state at once.
        self._clip: Clip | None = None
        self._measure, self._scaled = True, False
        self.generation = 0
        self._edits = -1  # `Edits.count` when the hyperparameters were last read.
        self._retraces = 0  # In a row, for a change in a value that the user's code reads.
        self._clear()

    def _clear(self) -> None:
        self.param_groups: list[ParamGroup] = []
        self._indices = {GroupKey(): 0}
        self._programs: dict[tuple[int, tuple[int, ...], str], Program] = {}
        self._interned: dict[Program, Program] = {}  # Equal programs are one object, so comparing them is quick.
        self._of_transforms: dict[str, float] = {}
        # What the programs are valid for: the edits that can change a formula, the branches on hyperparameters, and
        # the values that the user's own code reads.
        self._structure: list[object] | None = None
        self._assumptions: set[tuple[int, Assumption]] = set()
        self._captured: CapturedValues | None = None
        self._mutable_overrides: dict[int, object] = {}  # By identity.

    @property
    def rule(self) -> UpdateRule:
        rule = self._rule()
        assert rule is not None
        return rule

    def prepare(self, clip: Clip | None, measure: bool, scaled: bool) -> UpdateRule:
        """Bring the cache up to date for an update, and return the rule.

        `clip` replaces the rule's own. `measure` and `scaled` are as in `trace`, but the guard always measures.
        """
        rule = self._rule()
        assert rule is not None
        measure = measure or rule.on_nonfinite != "ignore"
        if clip is not self._clip or measure != self._measure or scaled != self._scaled:
            self._clip, self._measure, self._scaled = clip, measure, scaled
            self.reset()
        elif self._edits != Edits.count:
            self.refresh()
        if self._captured is not None:
            self._retrace_if_stale()
        return rule

    def refresh(self) -> None:
        """Take in assignments to hyperparameters. The programs are kept unless their formula may have changed."""
        if self._edits == (edits := Edits.count):
            return
        if not self._survives_edits():
            self.generation += 1
            self._clear()
            self._read_hyperparameters()
            self._structure = self._read_structure()
        self._edits = edits

    def reset(self) -> None:
        """Drop all programs and param groups."""
        self._edits, self._structure = -1, None
        self.refresh()

    def is_current(self) -> bool:
        """Whether tracing the user's code again, with the values that it reads now, would give the same programs."""
        if self._captured is None or self._captured.is_unchanged(self.rule):
            return True
        is_same = all(self._trace(*key) == program for key, program in self._programs.items())
        if is_same and self._captured.is_watched:
            self._capture()
        return is_same

    def index(self, key: GroupKey) -> int:
        """The index of a key's param group. Raises if its overrides do not fit together."""
        if key not in self._indices:
            self.param_groups.append(self._resolve(key))
            self._indices[key] = len(self._indices)
        return self._indices[key]

    def settings(self, lr: float, count: int, grad_scale: float | None = None) -> list[Settings]:
        """Each param group's hyperparameters and rate, for the update after `count` others."""
        settings: list[Settings] = []
        for _, _, numbers, rate, lr_scale, _, _ in self.param_groups:
            if grad_scale is not None:
                numbers[GRAD_SCALE] = grad_scale
            settings.append((numbers, (lr if rate is None else rate_at(rate, count)) * lr_scale))
        return settings

    def settings_without_rates(self) -> list[Settings]:
        """For what is no update, such as making state."""
        return [(group.numbers, 0.0) for group in self.param_groups]

    def program(self, group: int, shape: tuple[int, ...], storage: str) -> Program:
        key = (group, shape, storage)
        if key not in self._programs:
            # Tracing can change what the code reads, but a change that came before it must still be noticed.
            is_unchanged = self._captured is None or self._captured.is_unchanged(self.rule)
            program = self._trace(*key)
            if program.rounded and program.dtype != "float32":
                raise UnsupportedError(
                    f"state_dtype='bfloat16' needs float32 arithmetic, and a weight of shape {shape} is {storage}. "
                    "Cast it, or put it in a Group with state_dtype=None."
                )
            if is_unchanged:
                self._capture()
            self._programs[key] = self._interned.setdefault(program, program)
        return self._programs[key]

    def task(self, backend: Backend, parameter: RegisteredParameter, group: int) -> Task:
        """What an engine needs to update a weight. Raises if the weight cannot be written."""
        tensors, info = backend.tensors, dispatch.describe_weight(backend, parameter)
        layout = parameter.real_layout(info)
        program = self.program(group, layout.shape, info.dtype)
        if program.rounded and tensors.compiler and tensors.bitwise(info.device) is None:
            raise UnsupportedError(
                f"state_dtype='bfloat16' cannot take effect on {backend.name}: it compiles its updates with "
                f"{tensors.compiler.name}, and has no operations on bits. Use state_dtype=None."
            )
        return Task(parameter, info, layout, program, group, self.param_groups[group].lazy)

    def tracer(self, group: int, storage: str) -> Callable[[tuple[int, ...]], Program]:
        """A function that traces the update for any shape, and caches nothing."""
        parts, numbers = self._parts(group), self.param_groups[group].numbers
        return lambda shape: trace(parts, numbers, shape, storage, measure=self._measure, scaled=self._scaled)[0]

    def average_program(self, group: int, shape: tuple[int, ...], storage: str) -> Program:
        """The program of an averaging rule's `average`.

        It is traced as an update, so that a half-precision weight is read from its float32 master.
        """
        part = part_of(self.variant(group), "average", "")
        average: Callable[..., Any] = part.apply
        part = part._replace(apply=lambda weight, grad, state: average(weight, state))
        return trace([part], self.param_groups[group].numbers, shape, storage, measure=False)[0]

    def variant(self, group: int) -> UpdateRule:
        """The rule with a param group's overrides."""
        overrides = self.param_groups[group].overrides
        return replaced(self.rule, overrides) if overrides else self.rule

    def _retrace_if_stale(self) -> None:
        if self.is_current():
            self._retraces = 0
            return
        self._retraces += 1
        self.reset()
        if self._retraces == _RETRACES_BEFORE_WARNING:
            warn(
                f"A value that {type(self.rule).__name__}, its clip or a transform reads has changed before each of "
                "the last updates, and every change compiles the rule again. Make it a float hyperparameter and "
                "assign that, or work it out from state.step."
            )

    def _survives_edits(self) -> bool:
        """Read the hyperparameters again, and tell whether the programs still hold for them."""
        if self._structure is None or self._read_structure() != self._structure:
            return False
        before = self.param_groups
        self._read_hyperparameters()
        pairs = zip(before, self.param_groups, strict=True)
        if any(old.overrides.keys() != new.overrides.keys() for old, new in pairs):
            return False
        return all(assumption.holds(self.param_groups[group].numbers) for group, assumption in self._assumptions)

    def _trace(self, group: int, shape: tuple[int, ...], storage: str) -> Program:
        parts, numbers = self._parts(group), self.param_groups[group].numbers
        program, assumptions = trace(parts, numbers, shape, storage, measure=self._measure, scaled=self._scaled)
        self._assumptions.update((group, assumption) for assumption in assumptions)
        if self.variant(group).state_dtype is not None:
            program = with_bfloat16_state(program, self.rule.rounding_seed)
        return program

    def _parts(self, group: int) -> list[Part]:
        """The clip, the transforms, the weight's own regularizer and the rule.

        Every weight gets equally many parts, since a global reduction is identified by its part's index. As under
        Paddle's optimizers, a weight's regularizer replaces an L1 or L2 penalty, and adds to a decoupled decay.
        """
        (_, regularizer, need_clip), parts = self.param_groups[group].key.attributes, []
        for prefix, each in self._transforms().items():
            is_replaced = regularizer is not None and type(each) in (Lasso, WeightDecay)
            is_left_out = is_replaced or (isinstance(each, Clip) and not need_clip)
            parts.append(_IDENTITY if is_left_out else part_of(each, "transform", prefix))
        parts.append(part_of(_as_transform(regularizer), "transform", _REGULARIZER) if regularizer else _IDENTITY)
        return [*parts, part_of(self.variant(group), "update", "")]

    def _capture(self) -> None:
        transforms = list(self._transforms().values())
        self._captured = CapturedValues.of(self.rule, transforms, self._mutable_overrides.values())

    def _transforms(self) -> dict[str, Transform]:
        """The clip and the transforms in order, by the prefix of their hyperparameters and state."""
        clip = self._clip or self.rule.grad_clip
        numbered = {f"transforms.{index}.": each for index, each in enumerate(self.rule.transforms)}
        return numbered if clip is None else {"grad_clip.": clip, **numbered}

    def _read_structure(self) -> list[object]:
        parts = [*self.rule.groups, *self._transforms().values()]
        return [history_of(self.rule).revision, *((part, history_of(part).revision) for part in parts)]

    def _read_hyperparameters(self) -> None:
        self._of_transforms, self._mutable_overrides = {}, {}
        for prefix, each in self._transforms().items():
            self._of_transforms |= float_hyperparameters(each, prefix)
        group_variants(self.rule)  # So that a bad edit raises even in a group that has no weight yet.
        self.param_groups = [self._resolve(key) for key in self._indices]

    def _resolve(self, key: GroupKey) -> ParamGroup:
        rule, attributes = self.rule, key.attributes
        groups = [rule.groups[index] for index in key.groups]
        overrides, numbers = merged_overrides(rule, groups), dict(self._of_transforms)
        variant = replaced(rule, overrides)
        validate_variant(variant, groups)
        self._mutable_overrides |= {id(v): v for name, v in overrides.items() if name != "lr" and not is_fixed(v)}
        if attributes.regularizer is not None:
            numbers |= float_hyperparameters(_as_transform(attributes.regularizer), _REGULARIZER)
            if _has_coupled_decay(variant):
                overrides["weight_decay"] = 0.0
                variant = replaced(rule, overrides)
        return ParamGroup(
            key,
            overrides,
            numbers | float_hyperparameters(variant),
            overrides.get("lr"),
            math.prod((group.lr_scale for group in groups), start=attributes.lr_scale),
            next((group.frozen for group in groups if group.frozen is not None), False),
            is_lazy(variant),
        )


def _as_transform(regularizer: Regularizer) -> Transform:
    return (Lasso if regularizer.order == 1 else WeightDecay)(regularizer.rate)


def _has_coupled_decay(rule: UpdateRule) -> bool:
    """Whether the rule adds weight_decay·weight to the gradient. It is read from the trace, so any rule works."""
    if not (numbers := float_hyperparameters(rule)).get("weight_decay"):
        return False
    nodes = trace([part_of(rule, "update", "")], numbers, (2, 2), "float32", measure=False)[0].nodes

    def subtree(index: int, depth: int = 2) -> object:
        operation, arguments, _, attribute = nodes[index]
        if not (arguments and depth):
            return attribute if operation == "hyperparameter" else operation
        return operation, frozenset(subtree(argument, depth - 1) for argument in arguments)

    penalty = "multiply", frozenset({"weight_decay", "weight"})
    return ("add", frozenset({"grad", penalty})) in map(subtree, range(len(nodes)))
