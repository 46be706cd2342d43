"""The optimizer as the rest of unistep sees it: an `UpdateRequest` goes in, and an `UpdateResult` comes out.

An update takes its programs from the `ProgramCache` and its plan from the `PlanCache`, which the `Planner` fills on
a miss. It runs that plan on the state in the `StateStore`, and is then counted as applied or skipped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unistep._distributed.layer_partition import Stack
from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.sharding import LayerSplit, require_shardable
from unistep._distributed.zero import ZeroSharding
from unistep._engines.dispatch import EngineChoice, choose_engines
from unistep._engines.plan import FoundInf, QueuedUpdate, UpdatePlan
from unistep._engines.tasks import Settings, Task
from unistep._tracing.program import Program
from unistep._transform import Clip
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, NonFiniteError, NonFiniteWarning, UnsupportedError, warn
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import _rule, _saved
from unistep.optimizers._groups import match_groups, selection_of
from unistep.optimizers._parameters import RegisteredParameter
from unistep.optimizers._plan_cache import PlanCache
from unistep.optimizers._planner import Planner
from unistep.optimizers._programs import GroupKey, ProgramCache
from unistep.optimizers._rule import UpdateRule, rate_at
from unistep.optimizers._saved import SavedState, require_keys
from unistep.optimizers._store import Describer, StateStore

_STATE_KEYS = ("version", "optimizer", "step_count", "skip_count", "changed", "schedules", "weights")
_STATE_VERSION = 1
_LOW_LIMIT = "its update could overflow on ordinary gradients, which the guard must look into"


class UpdateReport(NamedTuple):
    """What one call of `apply_gradients` did.

    Attributes:
        grad_norm: The gradients' norm before clipping. None under `on_nonfinite="ignore"`, which does not measure it.
        lr: The learning rate, before any group changes it.
        updated: Whether the weights were updated.
        skipped: Whether a gradient that was not finite, or too large, stopped the update.
    """

    grad_norm: float | None
    lr: float
    updated: bool
    skipped: bool


@dataclasses.dataclass(slots=True)
class UpdateRequest:
    """One update, as `apply_gradients`, a step or any other caller asks for it."""

    grads: list[Tensor]  # None leaves a weight alone.
    weights: Sequence[Tensor]
    clip: Clip | None = None  # In place of the optimizer's `grad_clip`.
    grad_scale: float | None = None  # Multiplies the gradients first, to undo a loss scale or to make a sum a mean.
    measure_norm: bool = False  # Report the norm even under on_nonfinite="ignore".
    sync: bool = True  # False leaves the update pending, if the device can decide on a skip without the host.
    # Whether a non-finite gradient is a dynamic loss scale's ordinary overflow, which is skipped without a warning.
    # It is a function because the answer may wait for the device, and is needed only after a skip.
    overflow_expected: Callable[[], bool] | None = None
    found_inf: FoundInf | None = None  # Skip if that other update is skipped. For a rule without state or guard.
    lr: float | None = None  # In place of the optimizer's.
    quiet: bool = False  # The caller reports a skip itself, so it neither warns nor raises.


@dataclasses.dataclass(slots=True)
class UpdateResult:
    report: UpdateReport | None  # None while the update is pending. `synchronize` fills it in.
    found_inf: FoundInf | None = None  # For a pending update that can still be skipped.
    waited: str = ""  # Why the host had to wait for a device in spite of sync=False, if it did.


# A request that has passed all checks, with its plan, gradients, settings, rate and `on_nonfinite`. Only `commit`
# reads it. It is a plain tuple because a named one costs a Python call in every update.
PreparedUpdate: TypeAlias = tuple[UpdateRequest, UpdatePlan | None, list[Tensor], list[Settings], float, str]


class PendingUpdate(NamedTuple):
    """An update that is queued on a device and not yet counted. It holds no gradient."""

    queued: QueuedUpdate
    result: UpdateResult
    lr: float
    on_nonfinite: str
    overflow_expected: Callable[[], bool] | None


class OptimizerCore:
    """An optimizer's training state, and all that unistep's other parts may do with it. `core_of` gives it.

    It refers to its rule weakly, so keep the optimizer for as long as the core.
    """

    def __init__(self, rule: UpdateRule) -> None:
        self._programs, self._plans = ProgramCache(rule), PlanCache()
        self._store = StateStore(self._programs, self._plans)
        self._planner = Planner(self._programs, self._store, self._plans)
        self.lock = threading.RLock()  # Kernels run without the GIL, on tables that the next call would rewrite.
        self.step_count = self.skip_count = 0  # Without the pending update.
        self.pending: PendingUpdate | None = None
        self.is_averaged = False  # Whether the weights hold their averages for now.
        self._skips_in_a_row, self._warned_of_skip = 0, False

    def __getstate__(self) -> tuple[Any, ...]:
        # The caches are left out: a copied plan would point at the original's memory.
        self.synchronize()
        store, names = self._store, ("step_count", "skip_count", "is_averaged", "_skips_in_a_row", "_warned_of_skip")
        own = {name: vars(self)[name] for name in names}
        return self.rule, own, store.registry, store.unclaimed, store.sharding, self._planner.max_weights

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        OptimizerCore.__init__(self, state[0])
        store = self._store
        _, own, store.registry, store.unclaimed, store.sharding, self._planner.max_weights = state
        vars(self).update(own)

    # Updating. The caller defers signals.

    def update(self, request: UpdateRequest) -> UpdateResult:
        with self.lock:
            return self.commit(self.prepare(request))

    def prepare(self, request: UpdateRequest) -> PreparedUpdate:
        """The first half of `update`: all of its checks. Hold `lock` until `commit`, or drop the result."""
        if self.is_averaged:
            self.refuse_while_averaged("the weights cannot be updated")
        if self.pending is not None:
            self.synchronize()
        grads, weights, programs = request.grads, request.weights, self._programs
        rule = programs.prepare(request.clip, request.measure_norm, request.grad_scale is not None)
        plan, grads = self._plans.lookup(grads, weights, programs.generation) or self._planner.build(grads, weights)
        lr = rule.lr if request.lr is None else request.lr
        if type(lr) is not float:
            lr = rate_at(lr, self.step_count)
        settings = [] if plan is None else programs.settings(lr, self.step_count, request.grad_scale)
        return request, plan, grads, settings, lr, rule.on_nonfinite

    def commit(self, prepared: PreparedUpdate) -> UpdateResult:
        """The second half of `update`: write the weights and the state, or skip, and count."""
        request, plan, grads, settings, lr, on_nonfinite = prepared
        guard, waited = on_nonfinite != "ignore", ""
        if plan is None:
            return UpdateResult(UpdateReport(0.0 if guard or request.measure_norm else None, lr, False, False))
        if not request.sync or request.found_inf is not None:
            waited = plan.why_it_waits
            if plan.can_enqueue:
                if queued := plan.enqueue(grads, settings, guard, request.found_inf):
                    result = UpdateResult(None, queued.found_inf, waited)
                    self.pending = PendingUpdate(queued, result, lr, on_nonfinite, request.overflow_expected)
                    return result
                waited = waited or _LOW_LIMIT
            if request.found_inf is not None and not math.isfinite(request.found_inf.norm):
                return UpdateResult(UpdateReport(None, lr, False, True), None, waited)
        applied, norm = plan.run(grads, settings, guard)
        if applied:
            self.step_count += 1
            self._skips_in_a_row = 0
        elif self._count_skip(norm, request.overflow_expected) and not request.quiet:
            self._report_skip(on_nonfinite, lambda: self._cause_of_skip(plan, grads, norm))
        return UpdateResult(UpdateReport(norm, lr, applied, not applied), None, waited)

    def synchronize(self) -> None:
        """Wait for the pending update, if there is one, and count it. As in `commit`, a skip can warn or raise."""
        if self.pending is None:
            return
        with self.lock:
            if (update := self.pending) is None:
                return
            applied, norm = update.queued.outcome()
            with DeferSignals():
                self.pending, update.result.report = None, UpdateReport(norm, update.lr, applied, not applied)
                if applied:
                    update.queued.advance()
                    self.step_count += 1
                    self._skips_in_a_row = 0
                elif self._count_skip(norm, update.overflow_expected):
                    self._report_skip(update.on_nonfinite, lambda: _cause_of_late_skip(norm))

    def refuse_while_averaged(self, what: str) -> None:
        if self.is_averaged:
            raise UnsupportedError(
                f"{type(self.rule).__name__}: {what} inside `with optimizer.averaged_weights():`. "
                "Leave the block first."
            )

    def _count_skip(self, norm: float | None, overflow_expected: Callable[[], bool] | None) -> bool:
        """True if the user must hear of it."""
        self._plans.after_skip()
        self.skip_count += 1
        # A finite norm is that of the true gradients, so no loss scale is to blame.
        return math.isfinite(norm or 0.0) or not (overflow_expected and overflow_expected())

    def _report_skip(self, on_nonfinite: str, cause: Callable[[], str]) -> None:
        """`cause` may read every gradient, so it is called only for a message."""
        self._skips_in_a_row += 1
        if on_nonfinite == "raise":
            raise NonFiniteError(f"{cause()}. Nothing was updated.")
        if self._skips_in_a_row >= self.rule.max_skips:
            raise NonFiniteError(
                f"{self._skips_in_a_row} updates in a row were skipped, so the run is not recovering. "
                f"{cause()}. Check the data and the loss, or lower the rate."
            )
        if not self._warned_of_skip:
            self._warned_of_skip = True
            warn(
                f"{cause()}, so the update was skipped. Later skips are only "
                f"counted, in optimizer.skip_count, and {self.rule.max_skips} in a row raise.",
                NonFiniteWarning,
            )

    def _cause_of_skip(self, plan: UpdatePlan, grads: Sequence[Tensor], norm: float | None) -> str:
        if math.isfinite(norm or 0.0):
            return f"The gradients are finite, with a norm of {norm:.3g}, but a weight or its state would overflow"
        for task, grad in zip(plan.tasks, grads, strict=True):
            values = self.backend.tensors.to_numpy(grad)
            if not np.isfinite(values).all():
                found = "a NaN" if np.isnan(values).any() else "an infinity"
                return f"The gradient of {task.parameter.name!r} holds {found}"
        if self._store.layer_split is not None:
            return "A gradient on another rank is not finite"
        return "The norm of the gradients is beyond the range of float64"

    # The weights.

    @property
    def rule(self) -> UpdateRule:
        return self._programs.rule

    @property
    def backend(self) -> Backend:
        return self._store.registry.backend

    @property
    def parameters(self) -> Sequence[RegisteredParameter]:
        """The weights that the optimizer knows, frozen ones included, in order of first appearance."""
        return self._store.registry.parameters

    def parameter(self, weight: Tensor) -> RegisteredParameter:
        return self._store.registry[weight]

    def bind_model(self, source: object, describe: Describer) -> Sequence[WeightInfo]:
        """Take the weights that `describe(source)` gives. It is asked again when the model may have been edited."""
        with self.lock:
            self.synchronize()
            return self._store.bind(source, describe)

    def bind_weights(
        self, backend: Backend, infos: Sequence[WeightInfo], model: object = None, *, exclusive: bool = False
    ) -> None:
        """Take these weights and names once. With `exclusive`, an update of any other weight raises."""
        with self.lock:
            self.synchronize()
            self._store.adopt(self._store.registry.bound(backend, infos, model))
            if exclusive:
                self._planner.max_weights = len(self.parameters)

    def binding_undo(self) -> Callable[[], None]:
        return self._store.binding_undo()

    @property
    def selects_by_name(self) -> bool:
        """Whether renaming a weight could change its groups."""
        return any(selection_of(group).reads_names for group in self.rule.groups)

    # Inspection.

    @property
    def plan(self) -> UpdatePlan | None:
        """The plan of the last update, while it is cached."""
        return self._plans.current.plan if self._plans.current else None

    def tasks(self) -> list[Task]:
        """A task for each weight that is not frozen."""
        return [
            self._programs.task(self.backend, parameter, group)
            for parameter, group in self._store.param_groups(self._store.registry).items()
            if parameter.trainable and not self._programs.param_groups[group].frozen
        ]

    def programs_of(self, weights: Sequence[Tensor]) -> list[tuple[Program, Layout]]:
        return self._store.programs_of(list(map(self.parameter, weights)))

    def engines(self) -> dict[str, EngineChoice]:
        with self.lock:
            if not (tasks := self.tasks()):
                return {}
            tensors, sharding = self.backend.tensors, self._store.sharding
            if sharding is not None:
                tasks = [sharding.local_task(tensors, task) for task in tasks]
            choices = choose_engines(tensors, tasks, self.rule.engine)
        return {task.parameter.name: choice for task, choice in zip(tasks, choices, strict=True)}

    def describe(self) -> dict[str, dict[str, Any]]:
        with self.lock:
            self.synchronize()
            return self._store.describe(self.step_count)

    def averages(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._store.averages()

    # Saving and loading.

    def state_dict(self, *, deferred: bool = False) -> dict[str, Any]:
        """With `deferred`, each array is a `LazyArray`, to be read before the next update."""
        with self.lock:
            self.synchronize()
            weights = self._store.save()
            return {
                "version": _STATE_VERSION,
                "optimizer": type(self.rule).__name__,
                "step_count": self.step_count,
                "skip_count": self.skip_count,
                "changed": _rule.saved_edits(self.rule),
                "schedules": _rule.saved_schedules(self.rule),
                "weights": {name: saved.as_dict(deferred) for name, saved in weights.items()},
            }

    def load_state_dict(self, data: Mapping[str, Any]) -> None:
        with self.lock:
            self.synchronize()
            rule, store = self.rule, self._store
            if (version := require_keys("The state", data).get("version", _STATE_VERSION)) != _STATE_VERSION:
                raise InvalidValueError(
                    f"The state has version {version!r}; this unistep reads {_STATE_VERSION}. Upgrade it."
                )
            if require_keys("The state", data, _STATE_KEYS)["optimizer"] != (name := type(rule).__name__):
                raise InvalidValueError(f"The state was saved by {data['optimizer']}, and this is {name}.")
            counts = [checks.integer(key, data[key]) for key in ("step_count", "skip_count")]
            loaded = {key: SavedState.from_dict(key, v) for key, v in require_keys("weights", data["weights"]).items()}
            store.rebind()
            # Which state a weight needs depends on the hyperparameters, so they go in first and come out on failure.
            with contextlib.ExitStack() as undo:
                _rule.restore_edits(rule, require_keys("changed", data["changed"]), undo, rewind=self.step_count > 0)
                _rule.restore_schedules(rule, require_keys("schedules", data["schedules"]), undo)
                _saved.check_names(store.registry, loaded)
                store.load(store.registry, loaded, replace=True)
                undo.pop_all()
            self.step_count, self.skip_count = counts
            self._skips_in_a_row = 0

    def inexact_entries(self, data: Mapping[str, Any]) -> list[str]:
        """The entries that loading this state dict has had to estimate or start again, by their names in a file."""
        entries, found = data["weights"], []
        loaded = [p for p in self.parameters if p.layout and p.name in entries and entries[p.name]["step"]]
        for p, target in zip(loaded, self._store.programs_of(loaded), strict=True):
            inexact = _saved.inexact_entries(SavedState.from_dict(p.name, entries[p.name]), *target, self.backend.name)
            found += [f"optimizer/{p.name}/{entry}" for entry in inexact]
        return found

    @property
    def has_unclaimed_state(self) -> bool:
        """Whether some loaded state is waiting for its weight."""
        return bool(self._store.unclaimed)

    def import_state(self, states: Mapping[str, SavedState]) -> None:
        """Give the named weights this state. The others keep theirs."""
        with self.lock:
            self._store.load(self._store.registry, {**self._store.unclaimed, **states}, replace=False)

    def reset_state(self, identities: Set[int]) -> None:
        """Start the state of the weights with these identities afresh."""
        with self.lock:
            chosen = (p for p in self.parameters if self.backend.tensors.identity(p.weight) in identities)
            self.import_state({each.name: SavedState(each.position) for each in chosen})

    # Training on several ranks.

    @property
    def is_sharded(self) -> bool:
        """Whether each rank keeps only a part of the state."""
        return self._store.sharding is not None

    @property
    def is_fsdp(self) -> bool:
        return self._store.is_fsdp

    def check_sharding(self, process_group: ProcessGroup | None) -> None:
        """Raise unless a step that shards the state over this group, or with None does not, can use this optimizer."""
        sharding = self._store.sharding
        if sharding is None or sharding.process_group is process_group or (self.is_fsdp and process_group is None):
            return
        raise InvalidValueError(
            "Another step has sharded this optimizer's state across ranks. "
            "Give this one the same comm and shard_state=True, or an optimizer of its own."
        )

    def shard_state(self, process_group: ProcessGroup) -> None:
        """Use ZeRO from the next update on. State that exists by then must be the same on all ranks."""
        with self.lock:
            self._store.sharding = self._store.sharding or ZeroSharding(process_group)
            self._plans.invalidate()

    def split_layers(self, stacks: Sequence[Stack]) -> None:
        """From the next update on, reduce across the ranks of a step's `LayerParallel` stacks."""
        with self.lock:
            self._store.layer_split = LayerSplit(stacks, has_step=True)
            self._plans.invalidate()

    def check_fsdp(self) -> None:
        """Raise if the update of a weight that FSDP has sharded needs all of that weight."""
        for task in self.tasks():
            if self.backend.tensors.sharding.shard(task.parameter.weight):
                require_shardable(task)

    def group_assignments(self) -> dict[RegisteredParameter, GroupKey]:
        return self._store.group_keys(self._store.registry)

    def unmatched_groups(self) -> set[tuple[int, str]]:
        """What selects no weight here and is not optional: a group's index, with one of its globs or with ""."""
        groups = self.rule.groups
        unmatched = match_groups(groups, self.backend, self.parameters).unmatched if self.parameters else []
        return {(index, glob) for index, glob in unmatched if not groups[index].optional}

    def plain_settings(self, step_clip: Clip | None) -> dict[str, Any]:
        return _rule.plain_settings(self.rule, step_clip)

    def scheduled_rates(self) -> dict[str, float]:
        """The next rates of the groups that have a schedule of their own, which can move without an edit."""
        self.synchronize()
        return {
            f"groups.{index}.lr": rate_at(rate, self.step_count)
            for index, group in enumerate(self.rule.groups)
            if callable(rate := vars(group).get("lr"))
        }


def _cause_of_late_skip(norm: float | None) -> str:
    """By the time that the host hears of the skip, the gradients have been freed."""
    if math.isfinite(norm or 0.0):
        return (
            f"The previous gradients had a norm of {norm:.3g}, at which the update could overflow without a grad_clip"
        )
    return "A gradient of the previous update was not finite (sync=True would say which)"
