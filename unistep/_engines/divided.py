"""An update of a model whose layers lie on several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unistep._distributed.process_group import ProcessGroup
from unistep._engines.plan import Plan
from unistep._engines.sharded.plan import SitesAcrossRanks
from unistep._engines.slots import Settings, Task
from unistep._tracing.program import Program
from unistep.backends._interface.tensors import Tensor, Tensors


class DividedPlan:
    """Like a `Plan`, with reductions over all ranks' tasks. A rank with none takes part by those of `typical`."""

    def __init__(
        self, wire: ProcessGroup, typical: Program, tensors: Tensors, tasks: Sequence[Task], *rest: Any
    ) -> None:
        """`rest` is as for a `Plan`."""
        self.tensors, self.tasks = tensors, tasks
        self._sites = SitesAcrossRanks([task.program for task in tasks] or [typical], wire)
        self._plan = Plan(tensors, tasks, *rest, sites=self._sites) if tasks else None  # type: ignore[misc]

    def fits(self, grads: list[Tensor]) -> bool:
        return self._plan is None or self._plan.fits(grads)

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        if self._plan is not None:
            return self._plan.run(grads, settings, guard)
        return self._sites.join_without_weights(guard)
