"""Everything about an update that stays the same from step to step, worked out once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from unistep._engines import memory, placement
from unistep._engines.device import DeviceRunner
from unistep._engines.fused.runner import FusedRunner
from unistep._engines.gradients import GradientReader
from unistep._engines.ops import Compilations, OpsRunner
from unistep._engines.overflow import NormLimit
from unistep._engines.queueing import DeviceQueue, Gate, Queued
from unistep._engines.runners import Runner, home_of, make_runners
from unistep._engines.sites import Sites
from unistep._engines.slots import Cohort, Settings, Task
from unistep._engines.state import check_state, settle_state
from unistep._engines.trial import Trial
from unistep._engines.watch import GradientWatch, WeightWatch
from unistep._tracing.program import GRADIENT_NORM
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo, Tensors

_ORDINARY_NORM = 256


class Plan:
    """Updates these weights from gradients like these. Making one changes no value."""

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        grads: Sequence[Tensor],
        infos: Sequence[TensorInfo],
        settings: list[Settings],
        engine: str,
        compilations: Compilations,
        sites: Sites | None = None,
    ) -> None:
        """`infos` describe `grads`, and come from `placement.describe_gradient`."""
        self.tensors, self.tasks = tensors, tasks
        for task, info in zip(tasks, infos, strict=True):
            check_state(task)
            task.slot.by_rows = _goes_by_rows(task, info)
        choices = placement.choose_engines(tensors, tasks, engine, infos)
        orders = [
            memory.axis_order(task.info) if choice.engine == "fused" else None
            for task, choice in zip(tasks, choices, strict=True)
        ]

        for task, order in zip(tasks, orders, strict=True):
            settle_state(tensors, task, home_of(tensors, task, order), settings[task.group][0])
        cohorts = cohorts_of(tasks)
        self._cohorts = list(dict.fromkeys(cohorts))
        self._limit, self._placement = NormLimit(self._cohorts), (infos, orders, cohorts, compilations)
        self._sites = sites or Sites(task.program for task in tasks)
        runners = make_runners(tensors, tasks, infos, orders, cohorts, self._sites, compilations)
        self._runners, self._counted = list(runners), [each for each, task in runners.items() if task.is_counted]
        self._queue, self.why_it_waits = _queue_for(tensors, self._runners, self._sites, infos)
        first, *others = self._runners
        is_alone = not (others or self._sites.spans_ranks)
        self._whole = first.whole if is_alone and isinstance(first, FusedRunner) else None
        self._reader = GradientReader(tensors, tasks, infos, orders)

        lists = [[task.slot.weight for task in tasks], grads] if compilations.is_steady else []
        self._preparations = list(map(tensors.prepare_addresses, lists))
        self._watch, self._same_grads = WeightWatch(tensors, tasks), GradientWatch(tensors, grads, infos)
        self._weights = self._watch.weights

    def fits(self, grads: list[Tensor]) -> bool:
        """Whether the weights are still as and where they were, and `grads` are like the first ones."""
        return self._watch.holds() and self._same_grads(grads)

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        """Update the weights, unless `guard` finds a gradient that is not finite, or so large that they or their
        state would overflow.

        Gives whether it did, and the gradients' norm if the programs measure it.
        """
        applied, norm = self.write(grads, settings, guard)
        if applied:
            if self._watch.fetch:  # The write has pushed their records out of the cache.
                self._watch.fetch(self._weights)
            self.tensors.after_update(self._weights)
        return applied, norm

    def write(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        """As `run`, without telling the framework."""
        self.tensors.require_eager()
        try:
            inputs = self._start(grads, settings)
            applied, norm = self._attempt(self._limit.read() if guard else None)
            if not applied and norm is not None and math.isfinite(norm) and self._trial.passes(self._sites, *inputs):
                self._limit.note_applied(norm)
                for runner in self._runners:
                    runner.start(*inputs)
                applied, _ = self._attempt(math.inf)
            del inputs
        finally:
            self._finish()
        if applied:
            self.advance()
        return applied, norm

    def _attempt(self, limit: float | None) -> tuple[bool, float | None]:
        """Write, unless the gradients' norm is not below the limit."""
        if self._whole is not None:
            norm = self._whole(limit is not None, limit or 0.0)
            return limit is None or norm < limit, norm
        if self._queue is not None:
            return self._queue.queue(limit, None, may_wait=True).outcome()
        totals, passes = self._sites.totals(self._counted, limit)
        if passes:
            for runner in self._runners:
                runner.write(totals)
        return passes, totals.get(GRADIENT_NORM)

    @functools.cached_property
    def _trial(self) -> Trial:
        return Trial(self.tensors, self.tasks, *self._placement)

    @property
    def can_queue(self) -> bool:
        return self._queue is not None

    def queue(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool, gate: Gate | None) -> Queued | None:
        """As `run`, without waiting. If it is applied, call `advance` before the next. `gate` stops it too.

        A device cannot take a closer look, so it skips any update whose norm is beyond the limit. If gradients of an
        ordinary size could be, this does nothing and gives None.
        """
        assert self._queue is not None
        self.tensors.require_eager()
        try:
            keep_alive = self._start(grads, settings)
            if (limit := self._limit.read() if guard else None) is not None and limit < _ORDINARY_NORM:
                return None
            queued = self._queue.queue(limit, gate, may_wait=False)
            del keep_alive
        finally:
            self._finish()
        if queued.gate is None:
            self.tensors.after_update(self._weights)
        else:
            self.tensors.after_queued_update(self._weights, queued.gate.norm)
        return queued

    def advance(self) -> None:
        for cohort in self._cohorts:
            cohort.advance()

    def _finish(self) -> None:
        for runner in self._runners:
            runner.finish()

    def results(self, grads: Sequence[Tensor], settings: list[Settings]) -> list[Tensor]:
        """What `run` would give the weights, as new tensors. The plan must be for the ops engine."""
        self._start(grads, settings)
        totals, _ = self._sites.totals(self._runners)
        found: dict[int, Tensor] = {}
        for runner in self._runners:
            assert isinstance(runner, OpsRunner)
            found |= runner.results(totals)
        return [found[index] for index in range(len(self.tasks))]

    def _start(self, grads: Sequence[Tensor], settings: list[Settings]) -> tuple[Sequence[Any], Array]:
        """Hand the runners their inputs, and give those. They own the memory behind the addresses that they got."""
        for cohort in self._cohorts:
            cohort.evaluate(settings)
        ready, addresses = self._reader.read(grads, self._same_grads.take_addresses(grads))
        for runner in self._runners:
            runner.start(ready, addresses)
        return ready, addresses


def cohorts_of(tasks: Sequence[Task]) -> list[Cohort]:
    """Each task's cohort, whose clock its slot then has."""
    by_key: dict[tuple[object, ...], Cohort] = {}
    cohorts = []
    for task in tasks:
        key = Cohort.key(task)
        cohorts.append(by_key.get(key) or by_key.setdefault(key, Cohort(task)))
        task.slot.clock = cohorts[-1].clock
    return cohorts


def _queue_for(
    tensors: Tensors, runners: Sequence[Runner], sites: Sites, grads: Sequence[TensorInfo]
) -> tuple[DeviceQueue | None, str]:
    """None if totals must pass through the host. Then what, if anything, makes an update wait for a device."""
    queueing = [runner for runner in runners if isinstance(runner, DeviceRunner)]
    on_devices = [runner for runner in queueing if not tensors.is_host(runner.device)]
    if on_devices and len(on_devices) < len(runners):
        return None, f"some weights are on {on_devices[0].device} and others on the CPU"
    if sites.spans_ranks or len(queueing) < len(runners):
        return None, "the weights lie on several ranks" if on_devices else ""
    is_sparse = on_devices and any(info.sparse for info in grads)
    return DeviceQueue(queueing, sites), "the host checks the rows of a sparse gradient" if is_sparse else ""


def _goes_by_rows(task: Task, grad: TensorInfo) -> bool:
    if not (task.lazy and grad.sparse):
        return False
    program = task.program
    if problem := program.not_elementwise or (program.reduces_more_than_gradients and "reduces the whole weight"):
        raise UnsupportedError(
            f"lazy=True cannot update {task.slot.name!r} by rows, because its update {problem}. "
            "Remove that clip or transform, or use lazy=False."
        )
    return True
