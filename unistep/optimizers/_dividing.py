"""An optimizer that has only this rank's layers of a model, and copies of the weights that every rank has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from unistep._distributed import layer_partition
from unistep._engines.divided import DividedPlan
from unistep._engines.slots import Task
from unistep._tracing.program import Program
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Backend
from unistep.optimizers._roster import Roster


class Dividing:
    def __init__(self, stacks: Sequence[Any], *, has_step: bool) -> None:
        self._stacks, self._has_step = stacks, has_step
        self.wire = layer_partition.common_comm(stacks)._wire

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("An optimizer that trains with other ranks cannot be copied. Save and load its step.")

    @classmethod
    def found_in(cls, roster: Roster) -> Dividing | None:
        stacks = roster.backend and layer_partition.stacks_holding(roster.backend, (m.weight for m in roster.members))
        return cls(stacks, has_step=False) if stacks else None

    def check_unclipped(self, typical: Program, tasks: Sequence[Task]) -> None:
        """Each rank works out from its own weights which reductions they all take, and these would not agree."""
        for task in (task for task in tasks if len(task.program.sites) < len(typical.sites)):
            raise UnsupportedError(
                f"{task.slot.name!r} has need_clip=False, which a clip by the norm of all ranks' layers cannot "
                "honour. Set it to True, or use a clip that takes each weight by itself."
            )

    def plan(self, backend: Backend, typical: Program, tasks: Sequence[Task], *rest: Any) -> DividedPlan:
        if not self._has_step and any(_draws_noise(task.program) for task in tasks):
            raise UnsupportedError(
                "Noise follows from a weight's place in the whole model, as does the rounding of bfloat16 state. "
                "Only a step can work that out for the ranks of a LayerParallel. Use TrainOneStep."
            )
        if self.wire.rank:
            own = set().union(*(layer_partition.held_by(backend, stack) for stack in self._stacks))
            tasks = [task._replace(is_counted=backend.tensors.identity(task.slot.weight) in own) for task in tasks]
        return DividedPlan(self.wire, typical, backend.tensors, tasks, *rest)


def _draws_noise(program: Program) -> bool:
    return bool(program.rounded) or any(node.operation == "noise" for node in program.nodes)
