"""Keeps an optimizer's plan, and makes another when weights, gradients or settings no longer fit it."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from unistep._configurable import Edits
from unistep._distributed.process_group import ProcessGroup
from unistep._engines import placement
from unistep._engines.divided import DividedPlan
from unistep._engines.ops import Compilations
from unistep._engines.plan import Plan
from unistep._engines.slots import Task
from unistep._tracing.program import Program
from unistep._transform import Transform
from unistep._unbound import UnboundWeights
from unistep._utils.errors import InvalidValueError, UnsupportedError, some, warn
from unistep.backends._capabilities import attributes
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import _captured, _groups, _model_edits, _saved
from unistep.optimizers._dividing import Dividing
from unistep.optimizers._pairs import Selection
from unistep.optimizers._recipes import Combination, Recipes
from unistep.optimizers._roster import Member, Roster
from unistep.optimizers._scattering import Scattering, sharding_for
from unistep.optimizers._sharding import RankPlan, Sharding
from unistep.optimizers._steadiness import updates_until_steady

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer

_MOST_RECOMPILATIONS = 20  # In a row, for a value that a user's rule reads.
_BIND = "Call optimizer.bind(net) first, with the model or with unistep.named_weights(net)."


class Planner:
    """Its methods take the optimizer as an argument: holding it would make a reference cycle."""

    def __init__(
        self, roster: Roster | None = None, waiting: _saved.Waiting | None = None, sharding: Sharding | None = None
    ) -> None:
        self.roster = roster or Roster()
        self.waiting = waiting or {}  # Loaded state whose weight has not appeared yet.
        self.sharding = sharding
        self.bound: list[_model_edits.Bound] = []
        # Kernels run without the GIL, on tables that the next call would rewrite.
        self.lock = threading.RLock()
        self._recipes: Recipes | None = None
        self._edits = -1
        self._warned_of_lazy = False
        self._recompilations = 0
        self._unbound, self._matches = UnboundWeights(), _groups.LastMatches()
        self.dividing: Dividing | None = None
        self.native_weights: int | None = None  # How many `from_native` bound, if it had no model to freeze the rest.
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied plan would point at the original's memory.
        return Planner, (self.roster, self.waiting, self.sharding), {"native_weights": self.native_weights}

    def forget(self) -> None:
        """Drop all that holds on to the present state."""
        self._current: tuple[Selection, Plan | RankPlan | DividedPlan | None] | None = None
        self._same_attributes: Callable[[], bool] | None = None
        self._compilations = Compilations()
        self._steady_at: tuple[Member, int] | None = None  # The count of a weight at which the present set is steady.

    def check_sharding(self, wire: ProcessGroup | None) -> None:
        """Raise unless a step that shards the state over `wire`, or with None does not, can use this optimizer."""
        if isinstance(self.sharding, Scattering) and wire is None:
            return
        if self.sharding is not None and self.sharding.wire is not wire:
            raise InvalidValueError(
                "Another step has shared this optimizer's state out among ranks. "
                "Give this one the same comm and shard_state=True, or an optimizer of its own."
            )

    def shard(self, wire: ProcessGroup) -> None:
        """From the next update on. State that exists by then is taken to be the same on all ranks."""
        with self.lock:
            self.sharding, self._current = self.sharding or Sharding(wire), None

    def divide(self, dividing: Dividing) -> None:
        """From the next update on."""
        with self.lock:
            self.dividing, self._current = dividing, None

    def after_skip(self) -> None:
        """State made for a first update may copy its weight, which can change before the next try."""
        plan = self._current and self._current[1]
        if plan and any(task.slot.clock.step == 0 for task in plan.tasks):
            self._current = None

    def notice_changes(self, optimizer: Optimizer) -> None:
        """Before an update, look for changes that were no assignment to a hyperparameter."""
        recipes = self._recipes
        if recipes is None or (recipes.captured is None and self._same_attributes is None):
            return
        if self._edits != Edits.count and self.last_recipes(optimizer) is not recipes:
            return
        if recipes.trace_alike(optimizer):
            self._recompilations = 0
            if self._same_attributes is None or self._same_attributes():
                return
        else:
            self._recompilations += 1
        self._current = self._same_attributes = None
        self._recipes = Recipes(optimizer, recipes.clip, recipes.measure, recipes.scaled)
        if self._recompilations == _MOST_RECOMPILATIONS:
            _captured.warn_of_recompiling(optimizer)

    def recipes(self, optimizer: Optimizer, clip: Transform | None, measure: bool, scaled: bool) -> Recipes:
        recipes, edits = self._recipes, Edits.count
        if (
            recipes is None
            or recipes.clip is not clip
            or recipes.measure != measure
            or recipes.scaled != scaled
            or (self._edits != edits and not recipes.refresh(optimizer))
        ):
            self._current = self._recipes = None
            self._recipes = recipes = Recipes(optimizer, clip, measure, scaled)
        self._edits = edits
        return recipes

    def last_recipes(self, optimizer: Optimizer) -> Recipes:
        """The recipes of the last update, brought up to date."""
        last = self._recipes
        return self.recipes(optimizer, *((last.clip, last.measure, last.scaled) if last else (None, True, False)))

    def adopt(self, optimizer: Optimizer, roster: Roster) -> None:
        """Take a roster with new weights or names, once the groups and any loaded state suit it."""
        if roster.members != self.roster.members:
            self.groups(optimizer, roster)
            self.sharding = sharding_for(roster, self.sharding)
            if self.waiting:
                if not self.roster.members:
                    _saved.check_names(roster, self.waiting)
                self.deliver(optimizer, roster, self.waiting, replace=False)
            if {id(m.weight) for m in self.roster.members} - {id(m.weight) for m in roster.members}:
                self.forget()
            self.roster, self._current = roster, None

    def deliver(self, optimizer: Optimizer, roster: Roster, loaded: _saved.Waiting, *, replace: bool) -> None:
        self.forget()  # First, so that each weight's old state is freed as its new state comes in.
        program_of, sharding = self.program_of(optimizer, roster), self.sharding
        otherwise = self._by_first_group(optimizer, roster)
        deliveries, waiting = _saved.checked(roster, loaded, program_of, otherwise, replace=replace)
        if sharding is not None and deliveries:
            recipes, groups = self.last_recipes(optimizer), self.groups(optimizer, roster)
            tasks = [self.task(optimizer, recipes, roster, m, groups[m]) for m, saved, _ in deliveries if saved.step]
            for delivery in deliveries:
                delivery.member.shares = None
            sharding.deal(roster.members, tasks)
        for delivery in deliveries:
            _saved.deliver(roster, delivery, sharding)
        self.waiting = waiting

    def program_of(self, optimizer: Optimizer, roster: Roster) -> _saved.ProgramOf:
        groups = self.groups(optimizer, roster)
        return lambda member: self._program(optimizer, roster, member, groups[member])

    def _by_first_group(self, optimizer: Optimizer, roster: Roster) -> _saved.ProgramOf:
        """Early releases gave a weight only the first group to select it by its own name, and saved state for that."""

        @functools.cache
        def groups() -> dict[Member, tuple[int, ...]]:
            assert roster.backend is not None
            untied = [dataclasses.replace(member, aliases=()) for member in roster.members]
            chosen = _groups.assign(optimizer.groups, roster.backend, untied, is_whole=False)
            return dict(zip(roster.members, chosen, strict=True))

        def program(member: Member) -> tuple[Program, Layout]:
            number = self.last_recipes(optimizer).number(optimizer, Combination(groups()[member][:1]))
            return self._program(optimizer, roster, member, number)

        return program

    def _program(self, optimizer: Optimizer, roster: Roster, member: Member, group: int) -> tuple[Program, Layout]:
        assert roster.backend is not None
        info = placement.describe(roster.backend, f"Weight {member.name!r}", member.weight)
        layout = member.real_layout(info)
        return self.last_recipes(optimizer).program(optimizer, group, layout.shape, info.dtype), layout

    def groups(self, optimizer: Optimizer, roster: Roster) -> dict[Member, int]:
        """The number of each member's combination in the last recipes."""
        combinations, recipes = self.combinations(optimizer, roster), self.last_recipes(optimizer)
        return {member: recipes.number(optimizer, combination) for member, combination in combinations.items()}

    def combinations(self, optimizer: Optimizer, roster: Roster) -> dict[Member, Combination]:
        if roster.backend is None:
            return {}
        if roster is not self.roster:
            self.dividing = self.dividing or Dividing.found_in(roster)
        is_whole = self.dividing is None
        chosen = _groups.assign(optimizer.groups, roster.backend, roster.members, is_whole=is_whole, last=self._matches)
        read, reads = attributes.reader(roster.backend), optimizer.weight_attributes
        return {
            m: Combination(groups, read(m.name, m.weight)) if reads and m.trainable else Combination(groups)
            for m, groups in zip(roster.members, chosen, strict=True)
        }

    def task(self, optimizer: Optimizer, recipes: Recipes, roster: Roster, member: Member, group: int) -> Task:
        assert roster.backend is not None
        info = placement.describe_weight(roster.backend, member)
        layout = member.real_layout(info)
        program = recipes.program(optimizer, group, layout.shape, info.dtype)
        tensors = roster.backend.tensors
        if program.rounded and tensors.compiler and tensors.bitwise(info.device) is None:
            raise UnsupportedError(
                f"state_dtype='bfloat16' cannot take effect on {roster.backend.name}: it compiles its updates with "
                f"{tensors.compiler}, and has no operations on bits. Use state_dtype=None."
            )
        return Task(member, info, layout, program, group, recipes.resolved[group].lazy)

    def active_tasks(self, optimizer: Optimizer) -> list[Task]:
        """A task for each weight that is not frozen."""
        recipes = self.last_recipes(optimizer)
        return [
            self.task(optimizer, recipes, self.roster, member, group)
            for member, group in self.groups(optimizer, self.roster).items()
            if member.trainable and not recipes.resolved[group].frozen
        ]

    def plan(
        self, optimizer: Optimizer, recipes: Recipes, grads: list[Tensor], weights: Sequence[Tensor]
    ) -> tuple[Plan | RankPlan | DividedPlan | None, list[Tensor]]:
        """The plan for these pairs, or None if none takes part; and the gradients to run it on."""
        if self._steady_at is not None and self._steady_at[0].clock.step >= self._steady_at[1]:
            self._current = None
        if self._current is not None:
            selection, plan = self._current
            picked = selection.pick(grads, weights)
            if picked is not None and (plan is None or plan.fits(picked)):
                return plan, picked
            del selection, plan  # The old plan holds state that the new one may replace.
        self._current = None
        return self._replan(optimizer, recipes, grads, weights)

    def _replan(
        self, optimizer: Optimizer, recipes: Recipes, grads: list[Tensor], weights: Sequence[Tensor]
    ) -> tuple[Plan | RankPlan | DividedPlan | None, list[Tensor]]:
        _model_edits.before_plan(optimizer, weights)
        roster = self.roster.including(weights)
        backend = roster.backend
        assert backend is not None
        backend.tensors.require_eager()
        groups = self.groups(optimizer, roster)
        members = [roster.member(weight) for weight in weights]
        selection = Selection(
            backend, grads, weights, [None if recipes.resolved[groups[m]].frozen else m for m in members]
        )
        picked = selection.pick(grads, weights)
        assert picked is not None
        tasks = [self.task(optimizer, recipes, roster, member, groups[member]) for member in selection.members]
        infos = [
            placement.describe_gradient(backend, t.slot.name, t.gradient_info, g)
            for t, g in zip(tasks, picked, strict=True)
        ]
        self._require_layers(optimizer, recipes, roster, tasks)
        self._require_native(selection.members)
        if any(task.lazy for task in tasks):
            self._check_lazy(roster, any(task.lazy and info.sparse for task, info in zip(tasks, infos, strict=True)))
        # Only now, so that a call with bad pairs leaves no weights behind.
        self.adopt(optimizer, roster)
        if backend.tensors.compiler:
            self._note_steadiness(roster, selection.members)
        settings = recipes.settings(0.0, optimizer.step_count)
        tensors, rest = backend.tensors, (picked, infos, settings, optimizer.engine, self._compilations)
        plan: Plan | RankPlan | DividedPlan | None = None
        self._same_attributes = attributes.watch(backend, weights) if optimizer.weight_attributes else None
        if self.dividing is not None:
            typical = recipes.program(optimizer, 0, (1,), "float32")
            unclipped = [task for task in tasks if not recipes.resolved[task.group].combination.attributes.need_clip]
            self.dividing.check_unclipped(typical, unclipped)
            plan = self.dividing.plan(backend, typical, tasks, *rest)
        elif tasks and self.sharding is not None:
            plan = self.sharding.plan(tensors, roster.members, tasks, *rest)
        elif tasks:
            plan = Plan(tensors, tasks, *rest)
        self._current = selection, plan
        return plan, picked

    def _note_steadiness(self, roster: Roster, members: Sequence[Member]) -> None:
        others = [member.clock.step for member in set(roster.members).difference(members)]
        others += [saved.step for saved in self.waiting.values()]
        left = updates_until_steady([member.clock.step for member in members], others)
        self._compilations.is_steady = not left
        self._steady_at = (members[0], members[0].clock.step + left) if left and members else None

    def _require_layers(self, optimizer: Optimizer, recipes: Recipes, roster: Roster, tasks: Sequence[Task]) -> None:
        """Raise for a weight that would be updated differently if the optimizer had been told of its layer."""
        assert roster.backend is not None
        unbound = [task for task in tasks if not roster.member(task.slot.weight).from_layer]
        self._unbound.check_layouts(
            roster.backend, unbound, lambda task: recipes.tracer(optimizer, task.group, task.info.dtype), _BIND
        )
        if any(group._exempts_from_decay for group in optimizer.groups):
            self._unbound.check_kinds(roster.backend, unbound, _BIND)

    def _require_native(self, members: Sequence[Member]) -> None:
        count = self.native_weights
        if count is not None and (others := [member.name for member in members if member.position >= count]):
            raise InvalidValueError(
                f"The optimizer that from_native took over did not train {some(others)}. To leave that frozen, call "
                "from_native(optimizer, model). To train it, add it to the native optimizer first."
            )

    def _check_lazy(self, roster: Roster, takes_effect: bool) -> None:
        assert roster.backend is not None
        if not roster.backend.tensors.has_sparse_gradients:
            raise UnsupportedError(f"lazy=True needs sparse gradients, and {roster.backend.name} has none.")
        if not (takes_effect or self._warned_of_lazy):
            warn("lazy=True has no effect on this update: no gradient is sparse. Is the embedding's sparse=True set?")
        self._warned_of_lazy = True
