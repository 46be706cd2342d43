"""ZeRO stage 1, for `shard_state=True`: each rank keeps the optimizer's state for a part of the weights' elements.

Every rank has all weights and whole gradients. It updates its own blocks, and broadcasts them to the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unistep._distributed.buckets import Broadcast
from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.sharding import ON_FIRST_RANK, READING_STATE, RankPlan, Sharding, reduces_whole_weight
from unistep._engines.plan import PlanSpec, UpdatePlan, cohorts_of
from unistep._engines.state import init_scalar_state, stored_shape
from unistep._engines.tasks import UNPLACED, ParameterState, Settings, Task, ZeroPartition
from unistep._tracing.program import with_global_reductions
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.tensor_info import axis_order
from unistep.backends._interface.tensors import ITEM_SIZE, Block, Tensor, Tensors

# A weight is cut only if it would take a rank this far past an even load: a cut can cost calls in every update.
_SLACK = 1.03
_SLICES_PER_RANK = 16


class ZeroSharding(Sharding):
    """A weight's state is partitioned at its first update, and stays where it is until state is loaded."""

    def plan(self, spec: PlanSpec, parameters: Sequence[ParameterState]) -> UpdatePlan:
        whole = [task.parameter for task in spec.tasks if task.parameter.partition is None]
        self.partition(parameters, spec.tasks)
        for parameter in whole:
            self.keep_local_part(spec.tensors, parameter)
        return ZeroPlan(spec._replace(tasks=list(map(_for_partition, spec.tasks))), self.process_group)

    def partition(self, parameters: Sequence[ParameterState], tasks: Sequence[Task]) -> None:
        for task in tasks:
            parameter = task.parameter
            if parameter.partition and parameter.partition.shape != task.info.shape and not parameter.clock.step:
                parameter.partition = None  # It was resized before its first update.
        loads = [0.0] * self.process_group.size
        for parameter in parameters:
            if parameter.partition:
                _add_load(parameter.partition, loads)
        balance([task for task in tasks if task.parameter.partition is None], loads)

    def partition_of(self, tensors: Tensors, parameter: ParameterState) -> ZeroPartition:
        return parameter.partition or ON_FIRST_RANK

    def keep_local_part(self, tensors: Tensors, parameter: ParameterState) -> None:
        assert parameter.partition is not None
        block = parameter.partition.blocks.get(self.process_group.rank)
        if block != ():  # The empty block stands for the whole weight.
            names = list(parameter.state) if block else []
            parameter.state = {name: np.array(parameter.held(tensors, name)[block]) for name in names}
            parameter.placement = UNPLACED

    def gather_results(
        self, tensors: Tensors, tasks: Sequence[Task], evaluate: Callable[[list[Task]], list[Tensor]]
    ) -> list[Tensor]:
        rank, found = self.process_group.rank, []
        partitions = [self.partition_of(tensors, task.parameter) for task in tasks]
        own = [t._replace(block=s.blocks[rank]) for t, s in zip(tasks, partitions, strict=True) if rank in s.blocks]
        with self.process_group.together(READING_STATE):
            for task in own:
                if task.block and (task.program.not_elementwise or reduces_whole_weight(task.program)):
                    raise UnsupportedError("With shard_state=True, an optimizer's average() must be elementwise.")
            results = iter(evaluate(own) if own else ())
        for task, partition in zip(tasks, partitions, strict=True):
            array = self._assemble(partition, task.info.shape, lambda: tensors.to_numpy(next(results)))
            found.append(tensors.restored(array, task.info.device, task.info.dtype))
        return found


class ZeroPlan(UpdatePlan):
    """Every rank gives it all of the tasks, each with its partition."""

    def __init__(self, spec: PlanSpec, process_group: ProcessGroup) -> None:
        tensors, tasks, grads, infos, settings, *_ = spec
        self._tensors, self.tasks = tensors, tasks
        blocks = [task.parameter.partition.blocks if task.parameter.partition else {} for task in tasks]
        self._own = own = [index for index, by_rank in enumerate(blocks) if process_group.rank in by_rank]
        parts = [tasks[index]._replace(block=blocks[index][process_group.rank]) for index in own]
        local = spec._replace(tasks=parts, grads=[grads[i] for i in own], infos=[infos[i] for i in own])
        self._plan = RankPlan(local, process_group, (task.program for task in tasks), notify=False)
        # Counts and scalar state are kept for every weight, so that all ranks know them.
        others = [task for task, by_rank in zip(tasks, blocks, strict=True) if process_group.rank not in by_rank]
        for task in others:
            init_scalar_state(task, settings[task.group][0])
        self._cohorts = list(dict.fromkeys(cohorts_of(others)))

        self._weights = weights = [task.parameter.weight for task in tasks]
        self._broadcasts = []
        for root in range(process_group.size):
            theirs = [index for index, by_rank in enumerate(blocks) if root in by_rank]
            places = [weights[index] for index in theirs], [blocks[index][root] for index in theirs]
            self._broadcasts.append(Broadcast(process_group, tensors, root, *places))
        self._same_weights = tensors.validators.for_weights(weights, [task.info for task in tasks])
        self._same_grads = tensors.validators.for_gradients(grads, infos)

    def fits(self, grads: list[Tensor]) -> bool:
        is_same = self._same_grads(grads) and self._same_weights()
        return is_same and self._plan.fits([grads[index] for index in self._own])

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        for cohort in self._cohorts:
            cohort.evaluate(settings)
        applied, norm = self._plan.run([grads[index] for index in self._own], settings, guard)
        if applied:
            for cohort in self._cohorts:
                cohort.advance()
            for broadcast in self._broadcasts:
                broadcast()
            self._tensors.after_update(self._weights)  # Only now, for a constraint needs the whole weight.
        return applied, norm


def _for_partition(task: Task) -> Task:
    """The task with a program that suits its blocks. Raises if they no longer suit the weight or its update."""
    parameter = task.parameter
    assert parameter.partition is not None
    block, problem = next(iter(parameter.partition.blocks.values())), ""
    if parameter.partition.shape != task.info.shape:
        problem = f"has changed its shape from {parameter.partition.shape} to {task.info.shape}"
    elif block and (task.program.not_elementwise or (task.lazy and len(block) > 1)):
        problem = f"is cut across ranks, and its update now {task.program.not_elementwise or 'goes by rows'}"
    if problem:
        raise UnsupportedError(
            f"With shard_state=True, {parameter.name!r} {problem}. "
            "To partition the state again, call optimizer.load_state_dict(optimizer.state_dict()) on every rank."
        )
    return task._replace(program=with_global_reductions(task.program, parameter.position)) if block else task


class _Item(NamedTuple):
    parameter: ParameterState
    shape: tuple[int, ...]
    cost: float
    axis: int | None  # Along which it can be cut.


def balance(tasks: Sequence[Task], loads: list[float]) -> None:
    """Partition these tasks' state so as to even out the ranks' `loads`. Every rank gets the same result."""
    items = [_Item(task.parameter, task.info.shape, _cost(task), _axis(task, len(loads))) for task in tasks]
    level = (sum(loads) + sum(item.cost for item in items)) / len(loads)
    # What cannot be cut goes first, so that the rest can fill the gaps that it leaves.
    for parameter, shape, cost, axis in sorted(items, key=lambda c: (c.axis is not None, -c.cost, c.parameter.name)):
        ranks = sorted(range(len(loads)), key=loads.__getitem__)
        blocks: dict[int, Block] = {ranks[0]: ()}
        if axis is not None and loads[ranks[0]] + cost > _SLACK * level:
            blocks = _cut(shape, axis, {rank: max(level - loads[rank], 0) / cost for rank in ranks})
        parameter.partition = ZeroPartition(shape, cost, blocks)
        _add_load(parameter.partition, loads)


def _add_load(partition: ZeroPartition, loads: list[float]) -> None:
    for rank, block in partition.blocks.items():
        fraction = (block[-1].stop - block[-1].start) / partition.shape[len(block) - 1] if block else 1
        loads[rank] += partition.cost * fraction


def _cut(shape: tuple[int, ...], axis: int, room: dict[int, float]) -> dict[int, Block]:
    """`room` is the fraction of the weight that each rank can take, the emptiest first."""
    length, start, filled, blocks = shape[axis], 0, 0.0, {}
    for place, (rank, fraction) in enumerate(room.items(), start=1):
        filled += fraction
        stop = length if place == len(room) else min(round(filled * length), length)
        if stop > start:
            blocks[rank] = (*(slice(0, size) for size in shape[:axis]), slice(start, stop))
        start = stop
    return blocks if len(blocks) > 1 else dict.fromkeys(blocks, ())


def _cost(task: Task) -> float:
    """The bytes of its state. A weight counts for a little by itself, so that stateless work is spread too."""
    program = task.program
    sizes = (math.prod(stored_shape(e, task.layout)) * ITEM_SIZE[program.type_of(e.name)] for e in program.tensors)
    return sum(sizes) + task.info.size / 1024 * ITEM_SIZE[program.dtype]


def _axis(task: Task, ranks: int) -> int | None:
    """The slowest axis in memory, where a cut leaves the fused engine one block, unless that is too coarse."""
    shape = task.info.shape
    if task.program.not_elementwise or task.info.size < 2:
        return None
    if task.lazy:
        return 0
    axes = [axis for axis in axis_order(task.info) or range(len(shape)) if shape[axis] > 1]
    fine = (axis for axis in axes if shape[axis] >= _SLICES_PER_RANK * ranks)
    return next(fine, max(axes, key=shape.__getitem__))
