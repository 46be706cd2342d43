"""An optimizer's per-weight state: which weights have it, how it follows model edits, its saving and loading."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from unistep._distributed.sharding import FsdpSharding, LayerSplit, Sharding
from unistep._engines import bfloat16, dispatch
from unistep._engines.plan import evaluate
from unistep._engines.state import place_state, refill
from unistep._engines.tasks import UNPLACED, Clock, ParameterState, Placement, Task
from unistep._tracing.program import Program
from unistep._utils.errors import InvalidValueError, UnistepError, some, warn
from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends._capabilities import attributes
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Tensor, Tensors
from unistep.optimizers import _saved
from unistep.optimizers._groups import MatchCache, match_groups, require_effect
from unistep.optimizers._parameters import NO_POSITION, ParameterRegistry, RegisteredParameter, overlaid
from unistep.optimizers._plan_cache import PlanCache
from unistep.optimizers._programs import GroupKey, ProgramCache
from unistep.optimizers._rule import overridable, rate_at
from unistep.optimizers._saved import SavedState

# Takes a bound object, and gives its backend, its weights as they are now, and its main network.
Describer: TypeAlias = Callable[[Any], tuple[Backend, Sequence[WeightInfo], object]]
_GroupIndices: TypeAlias = dict[RegisteredParameter, int]


class _Binding(NamedTuple):
    """A model or a step that has named some of the weights."""

    source: weakref.ref[Any]
    describe: Describer
    outline: dict[int, tuple[tuple[str, ...], tuple[int, ...]]]  # Each weight's names and shape then, by identity.


class _CheckedState(NamedTuple):
    """Saved state that has been found to fit its parameter."""

    parameter: RegisteredParameter
    saved: SavedState
    target: tuple[Program, Layout] | None  # None if the weight has never been updated.


class StateStore:
    """Owns the parameter registry. It invalidates `plans` whenever it changes what a plan points to."""

    def __init__(self, programs: ProgramCache, plans: PlanCache) -> None:
        self._programs, self._plans = programs, plans
        self.registry = ParameterRegistry()
        self.unclaimed: dict[str, SavedState] = {}  # Loaded state whose weight has not appeared yet.
        self.sharding: Sharding | None = None  # If each rank keeps a part of the state.
        self.layer_split: LayerSplit | None = None  # If each rank has a part of the model.
        self._bindings: list[_Binding] = []
        self._matches = MatchCache()

    def group_keys(self, registry: ParameterRegistry) -> dict[RegisteredParameter, GroupKey]:
        """Each parameter's groups and attributes. Raises for a group that has no effect."""
        if not (parameters := registry.parameters):
            return {}
        rule, backend = self._programs.rule, registry.backend
        if self.layer_split is None and registry is not self.registry:
            self.layer_split = LayerSplit.holding(backend, [each.weight for each in parameters])
        matches = self._matches.match(rule.groups, backend, parameters)
        if self.layer_split is None:  # Otherwise a group's weights may be on another rank.
            require_effect(rule.groups, parameters, matches)
        read = attributes.reader(backend)
        return {
            p: GroupKey(groups, read(p.name, p.weight)) if rule.weight_attributes and p.trainable else GroupKey(groups)
            for p, groups in zip(parameters, matches.groups, strict=True)
        }

    def param_groups(self, registry: ParameterRegistry) -> _GroupIndices:
        """The index of each parameter's param group in the program cache, which this brings up to date."""
        keys = self.group_keys(registry)
        self._programs.refresh()
        return {parameter: self._programs.index(key) for parameter, key in keys.items()}

    def programs_of(self, parameters: Sequence[RegisteredParameter]) -> list[tuple[Program, Layout]]:
        """What the next update of these parameters would run, and in which layout."""
        groups = self.param_groups(self.registry)
        return [self._program(self.registry.backend, each, groups[each]) for each in parameters]

    def _program(self, backend: Backend, parameter: RegisteredParameter, group: int) -> tuple[Program, Layout]:
        info = dispatch.describe(backend, f"Weight {parameter.name!r}", parameter.weight)
        layout = parameter.real_layout(info)
        return self._programs.program(group, layout.shape, info.dtype), layout

    def describe(self, step_count: int) -> dict[str, dict[str, Any]]:
        """Each weight's settings for the update after `step_count` others, by name."""
        programs, groups = self._programs, self.param_groups(self.registry)
        if not groups:
            raise InvalidValueError(
                "This optimizer knows no weights yet. Call optimizer.bind(net), or make its step first."
            )
        rule = programs.rule
        settings = programs.settings(rate_at(rule.lr, step_count), step_count)
        names = [name for name in overridable(rule) if name != "lr"]
        rows = {}
        for parameter, group in groups.items():
            resolved, variant = programs.param_groups[group], programs.variant(group)
            _, regularizer, need_clip = resolved.key.attributes
            rows[parameter.name] = {
                "aliases": parameter.aliases,
                "shape": tuple(map(int, parameter.weight.shape)),
                "groups": resolved.key.groups,
                "frozen": resolved.frozen or not parameter.trainable,
                "lr": settings[group][1],
                "lr_scale": resolved.lr_scale,
                **{name: getattr(variant, name) for name in names},
                "need_clip": need_clip,
            }
            for order in (1, 2):
                rate = regularizer.rate if regularizer and regularizer.order == order else None
                rows[parameter.name].setdefault(f"l{order}_decay", rate)
        return rows

    def averages(self) -> tuple[list[Tensor], list[Tensor]]:
        """For a rule with `average`: the weights that have been updated, and their averages as new tensors."""
        self.follow_edits()
        if absent := [name for name, saved in self.unclaimed.items() if saved.step]:
            raise InvalidValueError(
                f"The loaded state of {absent[0]!r} is still waiting for its weight, which therefore cannot be "
                "averaged. Call optimizer.bind(net) first."
            )
        groups = {each: group for each, group in self.param_groups(self.registry).items() if each.clock.step}
        if not groups:
            return [], []
        backend, settings = self.registry.backend, self._programs.settings_without_rates()
        tensors = backend.tensors
        tensors.require_eager()
        tasks, average_program = [], functools.cache(self._programs.average_program)
        for parameter, group in groups.items():
            task = self._programs.task(backend, parameter, group)
            tasks.append(task._replace(program=average_program(group, task.layout.shape, task.info.dtype), lazy=False))

        def results(tasks: list[Task]) -> list[Tensor]:
            unread_grads = [tensors.detach(task.parameter.weight) for task in tasks]
            return evaluate(backend, tasks, unread_grads, settings)

        averages = self.sharding.gather_results(tensors, tasks, results) if self.sharding else results(tasks)
        return [parameter.weight for parameter in groups], averages

    # Binding, and models that are edited during a run.

    def adopt(self, registry: ParameterRegistry) -> None:
        """Switch to a registry with new weights or names. Raises first if the groups or loaded state do not suit it."""
        if registry.parameters == self.registry.parameters:
            return
        self.param_groups(registry)
        weights = [each.weight for each in registry.parameters]
        self.sharding = FsdpSharding.needed_by(registry.backend.tensors, weights, self.sharding)
        if self.unclaimed:
            if not self.registry.parameters:
                _saved.check_names(registry, self.unclaimed)
            self.load(registry, self.unclaimed, replace=False)
        if {id(each.weight) for each in self.registry.parameters} - set(map(id, weights)):
            self._plans.clear()
        self.registry = registry
        self._plans.invalidate()

    def bind(self, source: object, describe: Describer, *, always: bool = True) -> Sequence[WeightInfo]:
        """Take the names of `source`'s weights, and drop the weights that have left it. It is not kept alive."""
        backend, infos, model = describe(source)
        tensors = backend.tensors
        outline = {tensors.identity(i.weight): ((i.name, *i.aliases), tensors.describe(i.weight).shape) for i in infos}
        others = [each for each in self._bindings if each.source() is not None and each.source() is not source]
        before = next((each.outline for each in self._bindings if each.source() is source), None)
        if always or outline != before:
            shared = {key for each in others for key in each.outline}
            former = {key: names for key, (names, _) in (before or {}).items() if key not in shared}
            self.adopt(self.registry.bound(backend, infos, model, former))
            with contextlib.suppress(TypeError):  # An object with __slots__ has no weak references.
                self._bindings = [*others, _Binding(weakref.ref(source), describe, outline)]
        return infos

    def binding_undo(self) -> Callable[[], None]:
        """A function that takes back any binding from now on."""
        before = self.registry, self.unclaimed, self._bindings

        def undo() -> None:
            if self.registry is not before[0]:
                self._plans.clear()
            self.registry, self.unclaimed, self._bindings = before

        return undo

    @property
    def is_fsdp(self) -> bool:
        """Edits are not followed then: FSDP2 allows none, and its forward pass swaps the model's weights."""
        return isinstance(self.sharding, FsdpSharding)

    def rebind(self) -> None:
        """Bind again the models whose weights or names have changed."""
        for binding in () if self.is_fsdp else self._bindings:
            if (source := binding.source()) is not None:
                self.bind(source, binding.describe, always=False)

    def may_be_edited(self, weights: Sequence[Tensor]) -> bool:
        """Whether one of these weights is new, or a known weight has been resized."""
        return bool(self.registry.parameters and (not self.registry.has_all(weights) or self._outdated()))

    def follow_edits(self) -> None:
        """Give the state the weights' present names and shapes. With sharded state, all ranks must call it."""
        self.rebind()
        if not (parameters := self._outdated()):
            return
        self._plans.clear()
        backend, tensors = self.registry.backend, self.registry.backend.tensors
        wholes, groups = self._whole_arrays(parameters), self.param_groups(self.registry)
        for parameter, whole in zip(parameters, wholes, strict=True):
            info = tensors.describe(parameter.weight)
            if parameter.clock.step and info.dtype in ITEM_SIZE and len(info.shape) == len(parameter.shape):
                task = self._programs.task(backend, parameter, groups[parameter])
                old = {name: fetched(array) for name, array in whole.items()}
                parameter.state = _resized(tensors, task, old, self._programs.param_groups[task.group].numbers)
            else:
                parameter.state, parameter.clock = {}, Clock()
            parameter.placement, parameter.partition, parameter.shape = UNPLACED, None, info.shape

    def _outdated(self) -> list[RegisteredParameter]:
        """The parameters whose weight has another shape, or a type that cannot train any more."""
        if self.is_fsdp or not self.registry.parameters:
            return []
        describe = self.registry.backend.tensors.describe
        return [
            each
            for each in self.registry.parameters
            if not (info := describe(each.weight)).defect
            and (info.shape != each.shape or (each.clock.step and info.dtype not in ITEM_SIZE))
        ]

    # Saving and loading.

    def save(self) -> dict[str, SavedState]:
        """All of the state by name, with lazy arrays. With sharded state, all ranks must call it and read the same."""
        self.follow_edits()
        registry, found = self.registry, {}
        groups = self.param_groups(registry)
        for parameter, arrays in zip(registry.parameters, self._whole_arrays(registry.parameters), strict=True):
            if parameter.clock.step:
                target = self._program(registry.backend, parameter, groups[parameter])
                found[parameter.name] = _saved.to_saved(parameter, arrays, *target, registry.backend.name)
            elif parameter.position != NO_POSITION:
                found[parameter.name] = SavedState(parameter.position)
        return found | self.unclaimed

    def _whole_arrays(self, parameters: Sequence[RegisteredParameter]) -> list[dict[str, LazyArray]]:
        if not parameters:
            return []
        tensors = self.registry.backend.tensors
        if self.sharding is not None:
            return self.sharding.gather_states(tensors, parameters)
        return [_saved.local_arrays(tensors, each) for each in parameters]

    def load(self, registry: ParameterRegistry, loaded: Mapping[str, SavedState], *, replace: bool) -> None:
        """Give the parameters their state by name: all of it, or none if some does not fit. The rest is unclaimed.

        With `replace`, a parameter that gets none starts afresh. Otherwise it keeps what it has.
        """
        self._plans.clear()  # First, so that each weight's old state is freed as its new state comes in.
        groups, left = self.param_groups(registry), _saved.with_current_names(registry, loaded)
        states = self._check(registry, groups, left, replace)
        claimed = {each.parameter.name for each in states}
        unclaimed = {name: saved.in_memory() for name, saved in left.items() if name not in claimed}
        if self.sharding is not None and states:
            tasks = [self._programs.task(registry.backend, p, groups[p]) for p, saved, _ in states if saved.step]
            for each in states:
                each.parameter.partition = None
            self.sharding.partition(registry.parameters, tasks)
        for each in states:
            self._install(registry.backend.tensors, each)
        self.unclaimed = unclaimed

    def _check(
        self, registry: ParameterRegistry, groups: _GroupIndices, loaded: Mapping[str, SavedState], replace: bool
    ) -> list[_CheckedState]:
        first_groups = functools.cache(functools.partial(self._first_groups, registry))
        states, estimated = [], []
        for parameter in (each for each in registry.parameters if replace or each.name in loaded):
            fresh = SavedState(parameter.position if parameter.trainable else NO_POSITION)
            saved, backend, target = loaded.get(parameter.name, fresh), registry.backend, None
            if saved.step:
                target = self._program(backend, parameter, groups[parameter])
                if not _saved.has_entries(saved, target[0]):
                    # If it fits instead, the next update adapts the state as after a change of hyperparameters.
                    with contextlib.suppress(UnistepError):
                        other = self._program(backend, parameter, self._programs.index(first_groups()[parameter]))
                        target = other if _saved.has_entries(saved, other[0]) else target
                if _saved.inexact_entries(saved, *target, backend.name):
                    estimated.append(parameter.name)
                saved = _saved.with_torch_layout(saved, *target, backend.name)
                _saved.check_fit(parameter.name, saved, *target, backend.name)
            states.append(_CheckedState(parameter, saved, target))
        if estimated:
            warn(
                f"The state of {some(estimated)} was saved without the weight's layout, and was summed over other "
                "axes than it is now. That part of it is estimated, or starts again."
            )
        return states

    def _first_groups(self, registry: ParameterRegistry) -> dict[RegisteredParameter, GroupKey]:
        """Early releases gave a weight only the first group to select it by its own name, and saved state for that."""
        untied = [dataclasses.replace(each, aliases=()) for each in registry.parameters]
        matches = match_groups(self._programs.rule.groups, registry.backend, untied)
        return {each: GroupKey(found[:1]) for each, found in zip(registry.parameters, matches.groups, strict=True)}

    def _install(self, tensors: Tensors, checked: _CheckedState) -> None:
        parameter, saved, target = checked
        scalars = {name: value for name, value in saved.state.items() if isinstance(value, float)}
        parameter.position, parameter.clock = saved.position, Clock(saved.step, scalars)
        parameter.shape, sharding = tensors.describe(parameter.weight).shape, self.sharding
        if target and sharding is None and refill(tensors, parameter, saved.arrays, target[1]):
            return
        parameter.state, parameter.own_shaped, parameter.placement = {}, frozenset(), UNPLACED
        if target and (sharding is None or sharding.keeps_any(parameter)):
            parameter.state = _saved.to_native_arrays(saved.in_memory(), *target)
            parameter.own_shaped = target[0].own_shaped
            if sharding is not None:
                sharding.keep_local_part(tensors, parameter)


def _resized(
    tensors: Tensors, task: Task, old: dict[str, Array], hyperparameters: Mapping[str, float]
) -> dict[str, Array]:
    """The state for a resized weight. New elements start as in a first update, and the others keep their state."""
    parameter, program = task.parameter, task.program
    fresh = ParameterState(parameter.weight, parameter.name, parameter.position, parameter.layout)
    placement = Placement(program.dtype, None, None, program.rounded)
    place_state(tensors, task._replace(parameter=fresh), placement, hyperparameters)
    arrays = {name: overlaid(fresh.array(tensors, name), old[name]) for name in fresh.state if name in old}
    return {name: bfloat16.converted(array, program.type_of(name)) for name, array in arrays.items()}
