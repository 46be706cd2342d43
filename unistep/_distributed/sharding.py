"""Optimizer updates that span ranks: what all such plans share, and those for FSDP and for a model split by layers.

Each plan here wraps a `LocalPlan` for this rank's tensors, and extends its global reductions to all ranks. The plan
for ZeRO is in `zero.py`.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from unistep._distributed import layer_partition
from unistep._distributed.communicator import group_of
from unistep._distributed.connect import communicator_of
from unistep._distributed.process_group import ProcessGroup
from unistep._engines.plan import LocalPlan, PlanSpec, UpdatePlan
from unistep._engines.runner import GlobalReductions, combine
from unistep._engines.tasks import UNPLACED, ParameterState, Settings, Task, ZeroPartition
from unistep._tracing.graph import REDUCTIONS
from unistep._tracing.program import GRADIENT_NORM, Program, ReductionId, with_global_reductions
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep._utils.lazy_array import LazyArray
from unistep.backends._capabilities.wrappers import only_group
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Array, Tensor, Tensors

READING_STATE = "a read of the sharded state"
ON_FIRST_RANK = ZeroPartition((), 0, {0: ()})  # Where to read state that every rank has.
_UPDATING = "an update across ranks"
_ENGINE_FIELDS = ("clock", "state", "own_shaped", "placement", "by_rows")  # What building a plan sets in a parameter.


class ReductionsAcrossRanks(GlobalReductions):
    """Global reductions over all ranks. Every rank must make the same ones in order, even if it has no weights."""

    spans_ranks = True

    def __init__(self, programs: Iterable[Program], process_group: ProcessGroup) -> None:
        super().__init__(programs)
        self._process_group = process_group

    def combined(self, reduction_id: ReductionId, partials: Sequence[float], limit: float) -> tuple[float, float]:
        own = super().combined(reduction_id, partials, limit)[0] if partials else 0.0
        rows = self._process_group.all_gather_numbers(_UPDATING, bool(partials), own, limit).tolist()
        total = combine(self.operations[reduction_id], [partial for counts, partial, _ in rows if counts])
        return total, min(limit for _, _, limit in rows)

    def everywhere(self, holds: bool) -> bool:
        return bool(self._process_group.all_gather_numbers(_UPDATING, holds).all())


class RankPlan(UpdatePlan):
    """Updates this rank's tasks, if it has any, and joins in the global reductions of `programs` on all ranks."""

    def __init__(self, spec: PlanSpec, group: ProcessGroup, programs: Iterable[Program], *, notify: bool) -> None:
        self.tasks, self._notify = spec.tasks, notify
        self._reductions = ReductionsAcrossRanks(programs, group)
        self._plan = LocalPlan(spec, self._reductions) if spec.tasks else None

    def fits(self, grads: list[Tensor]) -> bool:
        return self._plan is None or self._plan.fits(grads)

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        if self._plan is not None:
            return self._plan.run(grads, settings, guard, notify=self._notify)
        # The same collective calls that `LocalPlan.run` makes on the other ranks.
        totals, applied = self._reductions.totals([], math.inf if guard else None)
        norm = totals.get(GRADIENT_NORM)
        if not applied and math.isfinite(norm or 0.0):
            self._reductions.totals([])
            if applied := self._reductions.everywhere(True):
                self._reductions.totals([])
        return applied, norm


class Sharding(abc.ABC):
    """A way to keep an optimizer's state in parts, one on each rank."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("An optimizer with sharded state cannot be copied. Use state_dict() on every rank.")

    @abc.abstractmethod
    def plan(self, spec: PlanSpec, parameters: Sequence[ParameterState]) -> UpdatePlan:
        """`spec` is for the whole weights. `parameters` are all of the optimizer's."""

    @abc.abstractmethod
    def partition(self, parameters: Sequence[ParameterState], tasks: Sequence[Task]) -> None:
        """Choose ranks for the state of the tasks that have none. That of the other `parameters` does not move."""

    @abc.abstractmethod
    def partition_of(self, tensors: Tensors, parameter: ParameterState) -> ZeroPartition:
        """The ranks from which a parameter's state can be read."""

    def local_task(self, tensors: Tensors, task: Task) -> Task:
        """The task as this rank's engines see it."""
        return task

    @abc.abstractmethod
    def keep_local_part(self, tensors: Tensors, parameter: ParameterState) -> None:
        """Cut a parameter's whole state down to this rank's part."""

    @abc.abstractmethod
    def gather_results(
        self, tensors: Tensors, tasks: Sequence[Task], evaluate: Callable[[list[Task]], list[Tensor]]
    ) -> list[Tensor]:
        """A tensor like each task's weight, from what `evaluate` gives each rank for its own parts."""

    def keeps_any(self, parameter: ParameterState) -> bool:
        """Whether this rank keeps any of a parameter's state."""
        return parameter.partition is None or self.process_group.rank in parameter.partition.blocks

    def gather_states(self, tensors: Tensors, parameters: Sequence[ParameterState]) -> list[dict[str, LazyArray]]:
        """Each parameter's whole state, in its weight's layout. All ranks call this, and read the same entries."""
        own = [
            {
                name: (tuple(entry.shape), parameter.dtype_of(name), name in parameter.own_shaped)
                for name, entry in parameter.state.items()
            }
            for parameter in parameters
        ]
        by_rank, found = self.process_group.all_gather_object(READING_STATE, own), []
        for place, parameter in enumerate(parameters):
            partition = self.partition_of(tensors, parameter)
            first, block = next(iter(partition.blocks.items()))
            entries = by_rank[first][place]
            parameter.own_shaped = frozenset(name for name, (_, _, is_own_shaped) in entries.items() if is_own_shaped)
            states = {}
            for name, (shape, dtype, _) in entries.items():
                whole = (*partition.shape[: len(block)], *shape[len(block) :])
                read_own = functools.partial(parameter.array, tensors, name)
                read = functools.partial(self._assemble, partition, whole, read_own)
                states[name] = LazyArray(whole, dtype, read, collective=True)
            found.append(states)
        return found

    def _assemble(self, partition: ZeroPartition, shape: tuple[int, ...], read_own: Callable[[], Array]) -> Array:
        """A whole array on every rank, from a broadcast of each rank's block."""
        whole: Any = None
        for rank, block in partition.blocks.items():
            own = read_own() if rank == self.process_group.rank else None
            part: Array = self.process_group.broadcast_object(READING_STATE, own, rank)
            if not block:
                return part
            whole = np.empty(shape, part.dtype) if whole is None else whole
            whole[block] = part
        return np.asarray(whole)


class FsdpSharding(Sharding):
    """For weights that the framework has sharded, as FSDP2 does. The state of an element is where that element is.

    Every rank keeps all the state of a weight that is not sharded.
    """

    @classmethod
    def needed_by(cls, tensors: Tensors, weights: Sequence[Tensor], present: Sharding | None) -> Sharding | None:
        """The sharding for an optimizer that has `present`, once it has these weights."""
        if not (groups := [shard.processes for shard in map(tensors.sharding.shard, weights) if shard]):
            return present
        process_group = group_of(communicator_of(only_group("FSDP2", groups)))
        if present is not None and not (isinstance(present, cls) and present.process_group is process_group):
            raise UnsupportedError("This optimizer's state is sharded in another way. Give the FSDP2 model its own.")
        return present or cls(process_group)

    def plan(self, spec: PlanSpec, parameters: Sequence[ParameterState]) -> UpdatePlan:
        return FsdpPlan(spec, self.process_group)

    def partition(self, parameters: Sequence[ParameterState], tasks: Sequence[Task]) -> None:
        """The framework has chosen."""

    def partition_of(self, tensors: Tensors, parameter: ParameterState) -> ZeroPartition:
        shard = tensors.sharding.shard(parameter.weight)
        return ZeroPartition(tuple(parameter.weight.shape), 0, shard.owners) if shard else ON_FIRST_RANK

    def local_task(self, tensors: Tensors, task: Task) -> Task:
        return _task_of_shard(tensors, task, self.process_group.rank)

    def keep_local_part(self, tensors: Tensors, parameter: ParameterState) -> None:
        if shard := tensors.sharding.shard(parameter.weight):
            parameter.state = {name: np.array(parameter.held(tensors, name)[shard.block]) for name in parameter.state}
            parameter.placement = UNPLACED

    def gather_results(
        self, tensors: Tensors, tasks: Sequence[Task], evaluate: Callable[[list[Task]], list[Tensor]]
    ) -> list[Tensor]:
        if any(task.program.global_reductions or reduces_whole_weight(task.program) for task in tasks):
            raise UnsupportedError("With FSDP2, an optimizer's average() must be elementwise.")
        results = evaluate([self.local_task(tensors, task) for task in tasks])
        shards = (tensors.sharding.shard(task.parameter.weight) for task in tasks)
        return [shard.like(result) if shard else result for shard, result in zip(shards, results, strict=True)]


class FsdpPlan(UpdatePlan):
    """Each rank updates its own shards. A weight that is not sharded must have the same gradient on all ranks."""

    def __init__(self, spec: PlanSpec, process_group: ProcessGroup) -> None:
        self._tensors, self.tasks = tensors, tasks = spec.tensors, spec.tasks
        self._weights = [task.parameter.weight for task in tasks]
        parts = []
        for task, grad in zip(tasks, spec.grads, strict=True):
            of_weight, of_grad = map(tensors.sharding.shard, (task.parameter.weight, grad))
            if (of_weight and of_weight.owners) != (of_grad and of_grad.owners):
                raise InvalidValueError(
                    f"The gradient of {task.parameter.name!r} is not spread over the ranks as the weight is."
                )
            part = _task_of_shard(tensors, task, process_group.rank)
            if part.parameter is not task.parameter:
                part = part._replace(program=with_global_reductions(task.program, task.parameter.position))
            parts.append(part)
        grads = list(map(tensors.sharding.local, spec.grads))
        local = spec._replace(tasks=parts, grads=grads, infos=list(map(tensors.describe, grads)))
        self._plan = RankPlan(local, process_group, (part.program for part in parts), notify=False)
        for task, part in zip(tasks, parts, strict=True):
            for name in _ENGINE_FIELDS:
                setattr(task.parameter, name, getattr(part.parameter, name))
        self._locals = [part.parameter.weight for part in parts]

    def fits(self, grads: list[Tensor]) -> bool:
        local = self._tensors.sharding.local
        are_same = all(local(weight) is seen for weight, seen in zip(self._weights, self._locals, strict=True))
        return are_same and self._plan.fits(list(map(local, grads)))

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        applied, norm = self._plan.run(list(map(self._tensors.sharding.local, grads)), settings, guard)
        if applied:
            self._tensors.after_update(self._weights)
        return applied, norm


def reduces_whole_weight(program: Program) -> bool:
    """Whether it reads a reduction over its own weight, such as a norm."""
    return with_global_reductions(program, 0) != program


def require_shardable(task: Task) -> None:
    """Raise if the update cannot be computed from a shard of the weight and global reductions."""
    program = task.program
    starts_from_whole = any(node.operation in REDUCTIONS for node in program.initial)
    if problem := program.not_elementwise or (starts_from_whole and "starts from a reduction of the whole weight"):
        raise UnsupportedError(
            f"Each rank has only a part of {task.parameter.name!r}, and its update {problem}. Use a rule, a clip and "
            "transforms that need no more than norms, or DDP with shard_state=True in place of FSDP2."
        )


def _task_of_shard(tensors: Tensors, task: Task, rank: int) -> Task:
    """The task for the elements that this rank has. Its program is still the one for the whole weight."""
    shard = tensors.sharding.shard(task.parameter.weight)
    if shard is None:
        return task._replace(is_counted=not rank)
    require_shardable(task)
    info = tensors.describe(shard.local)
    address = None if info.strides is None else tensors.addresses([shard.local])[0]
    parameter = dataclasses.replace(task.parameter, weight=shard.local, layout=None, address=address)
    part = task._replace(parameter=parameter, info=info, layout=parameter.real_layout(info))
    return part._replace(part_of=(task.layout, shard.block), is_counted=rank in shard.owners)


class LayerSplit:
    """For a model with `LayerParallel` stacks: each rank has some of their layers, and a copy of all other weights."""

    def __init__(self, stacks: Sequence[layer_partition.Stack], *, has_step: bool) -> None:
        self._stacks, self._has_step = stacks, has_step
        self._process_group = group_of(layer_partition.common_comm(stacks))

    @classmethod
    def holding(cls, backend: Backend, weights: Sequence[Tensor]) -> LayerSplit | None:
        """For an optimizer without a step: the split that any of these weights is part of."""
        stacks = layer_partition.stacks_holding(backend, weights)
        return cls(stacks, has_step=False) if stacks else None

    def plan(self, backend: Backend, spec: PlanSpec, typical: Program, unclipped: Sequence[Task]) -> UpdatePlan:
        """`typical` is the program of a weight without overrides. `unclipped` are the tasks with need_clip=False."""
        # Each rank derives the sequence of global reductions from its own weights, and these would not agree.
        for task in unclipped:
            if len(task.program.global_reductions) < len(typical.global_reductions):
                raise UnsupportedError(
                    f"{task.parameter.name!r} has need_clip=False, which a clip by the norm of all ranks' layers "
                    "cannot honour. Set it to True, or use a clip that takes each weight by itself."
                )
        tasks = spec.tasks
        if not self._has_step and any(_uses_position(task.program) for task in tasks):
            raise UnsupportedError(
                "Noise follows from a weight's place in the whole model, as does the rounding of bfloat16 state. "
                "Only a step can work that out for the ranks of a LayerParallel. Use TrainOneStep."
            )
        if self._process_group.rank:  # Rank 0 counts the copied weights in the reductions.
            own = set().union(*(layer_partition.local_weight_ids(backend, stack) for stack in self._stacks))
            tasks = [task._replace(is_counted=backend.tensors.identity(task.parameter.weight) in own) for task in tasks]
        programs = [task.program for task in tasks] or [typical]
        return RankPlan(spec._replace(tasks=tasks), self._process_group, programs, notify=True)


def _uses_position(program: Program) -> bool:
    """Whether it draws random numbers, whose seed includes the weight's position."""
    return bool(program.rounded) or any(node.operation == "noise" for node in program.nodes)
