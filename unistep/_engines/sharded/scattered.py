"""An update of weights that the framework has scattered over the ranks, as FSDP2 does. Each updates what it has."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from unistep._distributed.process_group import ProcessGroup
from unistep._engines.plan import Plan
from unistep._engines.sharded.plan import SitesAcrossRanks
from unistep._engines.slots import Settings, Slot, Task
from unistep._tracing.graph import REDUCTIONS
from unistep._tracing.spanning import spanning
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.tensors import Tensor, TensorInfo, Tensors

# What the engines note in a slot.
_WRITTEN = ("clock", "state", "own_shaped", "home", "by_rows")


def check_task(task: Task) -> None:
    program = task.program
    starts_from_whole = any(node.operation in REDUCTIONS for node in program.initial)
    if problem := program.not_elementwise or (starts_from_whole and "starts from a reduction of the whole weight"):
        raise UnsupportedError(
            f"Each rank has only a part of {task.slot.name!r}, and its update {problem}. Use a rule, a clip and "
            "transforms that need no more than norms, or DDP with shard_state=True in place of FSDP2."
        )


def own_part(tensors: Tensors, task: Task, rank: int) -> Task:
    """The task for the elements that this rank has. Its program is still the one for the whole weight."""
    shard = tensors.shard(task.slot.weight)
    if shard is None:
        return task._replace(is_counted=not rank)
    check_task(task)
    info = tensors.describe(shard.local)
    address = None if info.strides is None else tensors.addresses([shard.local])[0]
    slot = dataclasses.replace(task.slot, weight=shard.local, layout=None, address=address)
    part = task._replace(slot=slot, info=info, layout=slot.real_layout(info), part_of=(task.layout, shard.block))
    return part._replace(is_counted=rank in shard.owners)


class ScatteredPlan:
    """Like a `Plan`. A weight that is not scattered must have the same gradient on all ranks."""

    def __init__(
        self,
        wire: ProcessGroup,
        tensors: Tensors,
        tasks: Sequence[Task],
        grads: Sequence[Tensor],
        infos: Sequence[TensorInfo],
        *rest: Any,
    ) -> None:
        self.tensors, self.tasks = tensors, tasks
        self._weights = [task.slot.weight for task in tasks]
        parts = []
        for task, grad in zip(tasks, grads, strict=True):
            _check_gradient(tensors, task.slot, grad)
            part = own_part(tensors, task, wire.rank)
            is_whole = part.slot is task.slot
            parts.append(part if is_whole else part._replace(program=spanning(task.program, task.slot.position)))
        own = list(map(tensors.local, grads))
        sites = SitesAcrossRanks((part.program for part in parts), wire)
        self._plan = Plan(tensors, parts, own, list(map(tensors.describe, own)), *rest, sites)  # type: ignore[call-arg]
        for task, part in zip(tasks, parts, strict=True):
            for name in _WRITTEN:
                setattr(task.slot, name, getattr(part.slot, name))
        self._locals = [part.slot.weight for part in parts]

    def fits(self, grads: Sequence[Tensor]) -> bool:
        local = self.tensors.local
        are_same = all(local(weight) is seen for weight, seen in zip(self._weights, self._locals, strict=True))
        return are_same and self._plan.fits(list(map(local, grads)))

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        applied, norm = self._plan.write(list(map(self.tensors.local, grads)), settings, guard)
        if applied:
            self.tensors.after_update(self._weights)
        return applied, norm


def _check_gradient(tensors: Tensors, slot: Slot, grad: Tensor) -> None:
    of_weight, of_grad = (shard and shard.owners for shard in map(tensors.shard, (slot.weight, grad)))
    if of_weight != of_grad:
        raise InvalidValueError(f"The gradient of {slot.name!r} is not spread over the ranks as the weight is.")
