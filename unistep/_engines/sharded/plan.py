"""An update in which each rank works out its own blocks of the weights, and then hands them round."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from unistep._distributed.buckets import Broadcast
from unistep._distributed.process_group import ProcessGroup
from unistep._engines.ops import Compilations
from unistep._engines.plan import Plan, cohorts_of
from unistep._engines.sites import Sites, combine
from unistep._engines.slots import Settings, Task
from unistep._engines.state import settle_clock
from unistep._tracing.program import GRADIENT_NORM, Program, Site
from unistep.backends._interface.tensors import Tensor, TensorInfo, Tensors

_UPDATING = "an update across ranks"


class SitesAcrossRanks(Sites):
    """Every rank must have the same sites, in the same order, even one that has no part in them."""

    spans_ranks = True

    def __init__(self, programs: Iterable[Program], wire: ProcessGroup) -> None:
        super().__init__(programs)
        self._wire = wire

    def combined(self, site: Site, shares: Sequence[float], limit: float) -> tuple[float, float]:
        own = super().combined(site, shares, limit)[0] if shares else 0.0
        rows = self._wire.all_gather_numbers(_UPDATING, bool(shares), own, limit).tolist()
        total = combine(self.operations[site], [share for counts, share, _ in rows if counts])
        return total, min(limit for _, _, limit in rows)

    def everywhere(self, holds: bool) -> bool:
        return bool(self._wire.all_gather_numbers(_UPDATING, holds).all())

    def join_without_weights(self, guard: bool) -> tuple[bool, float | None]:
        """Make the calls that `Plan.write` makes on the other ranks, and give its result."""
        totals, applied = self.totals([], math.inf if guard else None)
        norm = totals.get(GRADIENT_NORM)
        if not applied and math.isfinite(norm or 0.0):
            self.totals([])
            if applied := self.everywhere(True):
                self.totals([])
        return applied, norm


class ShardedPlan:
    """Like a `Plan`, for tasks whose slots have shares. Every rank gives it all of the tasks and whole gradients."""

    def __init__(
        self,
        wire: ProcessGroup,
        tensors: Tensors,
        tasks: Sequence[Task],
        grads: Sequence[Tensor],
        infos: Sequence[TensorInfo],
        settings: list[Settings],
        engine: str,
        compilations: Compilations,
    ) -> None:
        self.tensors, self.tasks = tensors, tasks
        blocks = [task.slot.shares.blocks if task.slot.shares else {} for task in tasks]
        self._own = own = [index for index, by_rank in enumerate(blocks) if wire.rank in by_rank]
        self._sites = SitesAcrossRanks((task.program for task in tasks), wire)
        self._plan = None
        if own:
            parts = [tasks[index]._replace(block=blocks[index][wire.rank]) for index in own]
            given = [grads[index] for index in own], [infos[index] for index in own]
            self._plan = Plan(tensors, parts, *given, settings, engine, compilations, self._sites)
        # Counts and scalar state are kept for every weight, so that all ranks know them.
        others = [task for task, by_rank in zip(tasks, blocks, strict=True) if wire.rank not in by_rank]
        for task in others:
            settle_clock(task, settings[task.group][0])
        self._cohorts = list(dict.fromkeys(cohorts_of(others)))

        self._weights = weights = [task.slot.weight for task in tasks]
        self._broadcasts = []
        for root in range(wire.size):
            theirs = [index for index, by_rank in enumerate(blocks) if root in by_rank]
            places = [weights[index] for index in theirs], [blocks[index][root] for index in theirs]
            self._broadcasts.append(Broadcast(wire, tensors, root, *places))
        self._same_weights = tensors.watch_weights(weights, [task.info for task in tasks])
        self._same_grads = tensors.watch_gradients(grads, infos)

    def fits(self, grads: Sequence[Tensor]) -> bool:
        is_same = self._same_grads(grads) and self._same_weights()
        return is_same and (self._plan is None or self._plan.fits([grads[index] for index in self._own]))

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        for cohort in self._cohorts:
            cohort.evaluate(settings)
        if self._plan is not None:
            applied, norm = self._plan.write([grads[index] for index in self._own], settings, guard)
        else:
            applied, norm = self._sites.join_without_weights(guard)
        if applied:
            for cohort in self._cohorts:
                cohort.advance()
            for broadcast in self._broadcasts:
                broadcast()
            self.tensors.after_update(self._weights)  # Only now, for a constraint needs the whole weight.
        return applied, norm
