"""The state of weights that the framework has scattered over the ranks. It lies where their elements do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._distributed.connect import communicator_of
from unistep._engines.sharded.scattered import ScatteredPlan, own_part
from unistep._engines.slots import NOWHERE, Shares, Slot, Task
from unistep._tracing.spanning import spanning
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.tensors import Tensor, Tensors
from unistep.backends._wrapping import only_group
from unistep.optimizers._roster import Roster
from unistep.optimizers._sharding import RankPlan, Sharding


class Scattering(Sharding):
    """Every rank has all the state of a weight that is not scattered."""

    def deal(self, slots: Sequence[Slot], tasks: Sequence[Task]) -> None:
        """The framework has."""

    def plan(self, tensors: Tensors, slots: Sequence[Slot], tasks: Sequence[Task], *rest: Any) -> RankPlan:
        return ScatteredPlan(self.wire, tensors, tasks, *rest)

    def as_updated(self, tensors: Tensors, task: Task) -> Task:
        return own_part(tensors, task, self.wire.rank)

    def spread(self, tensors: Tensors, slot: Slot) -> Shares:
        shard = tensors.shard(slot.weight)
        return Shares(tuple(slot.weight.shape), 0, shard.owners) if shard else super().spread(tensors, slot)

    def cut(self, tensors: Tensors, slot: Slot) -> None:
        if shard := tensors.shard(slot.weight):
            slot.state = {name: np.array(slot.held(tensors, name)[shard.block]) for name in slot.state}
            slot.home = NOWHERE

    def whole_results(
        self, tensors: Tensors, tasks: Sequence[Task], evaluate: Callable[[list[Task]], list[Tensor]]
    ) -> list[Tensor]:
        if any(task.program.sites or spanning(task.program, 0) != task.program for task in tasks):
            raise UnsupportedError("With FSDP2, an optimizer's average() must be elementwise.")
        results = evaluate([self.as_updated(tensors, task) for task in tasks])
        shards = (tensors.shard(task.slot.weight) for task in tasks)
        return [shard.like(result) if shard else result for shard, result in zip(shards, results, strict=True)]


def sharding_for(roster: Roster, present: Sharding | None) -> Sharding | None:
    """What the state of these weights needs."""
    assert roster.backend is not None
    shards = map(roster.backend.tensors.shard, (member.weight for member in roster.members))
    groups = [shard.processes for shard in shards if shard]
    if not groups:
        return present
    wire = communicator_of(only_group("FSDP2", groups))._wire
    if present is not None and not (isinstance(present, Scattering) and present.wire is wire):
        raise UnsupportedError("This optimizer's state is shared out in another way. Give the FSDP2 model its own.")
    return present or Scattering(wire)
