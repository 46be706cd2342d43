"""Plans: all that stays the same from one update to the next, worked out once.

`UpdatePlan` is what an optimizer runs. `LocalPlan` updates tensors that are all in this process, and the plans in
`_distributed/` wrap one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from unistep._engines import dispatch
from unistep._engines.inputs import GradientReader, weight_validator
from unistep._engines.kernels.cpu import CpuRunner
from unistep._engines.ops.interpreter import reduce
from unistep._engines.ops.runner import CompileCache, OpsRunner
from unistep._engines.overflow import DryRun, NormLimit
from unistep._engines.runner import DeviceRunner, DeviceTotals, GlobalReductions, Runner
from unistep._engines.state import check_state, place_state, placement_for
from unistep._engines.tasks import Cohort, Settings, Task
from unistep._tracing.program import GRADIENT_NORM, ReductionId
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensor_info import axis_order
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo, Tensors

_ORDINARY_NORM = 256  # A queued update, which gets no dry run, must accept gradients of up to this norm.


class PlanSpec(NamedTuple):
    """What a plan is built from."""

    tensors: Tensors
    tasks: Sequence[Task]
    grads: Sequence[Tensor]  # Of the first update, one for each task. Later ones must be like them.
    infos: Sequence[TensorInfo]  # Theirs, from `dispatch.describe_gradient`.
    settings: list[Settings]  # For the hyperparameters that new state starts from.
    engine: str
    compilations: CompileCache


class FoundInf(NamedTuple):
    """Tells a device, without the host, whether an update is skipped: it is if `norm` is not finite."""

    norm: Tensor
    device: str


class QueuedUpdate(NamedTuple):
    """An update that may still be running on its devices."""

    found_inf: FoundInf | None  # For work that must be skipped with it. None if it cannot be skipped any more.
    read_norm: Callable[[], float] | None  # Waits for the gradients' norm. None if that is not measured.
    limit: float | None = None  # The guard's, below which that norm must be.
    cohorts: Sequence[Cohort] = ()

    def outcome(self) -> tuple[bool, float | None]:
        """Wait for whether it was applied, and for the gradients' norm."""
        norm = self.read_norm() if self.read_norm else None
        return self.limit is None or norm is None or norm < self.limit, norm

    def advance(self) -> None:
        """Advance the weights' counts and scalar state. If it was applied, call this before the next update."""
        for cohort in self.cohorts:
            cohort.advance()


class UpdatePlan(Protocol):
    """Updates certain weights from gradients like those that it was built for. Building one changes no value."""

    tasks: Sequence[Task]
    can_enqueue: bool = False  # Whether the devices can decide on a skip without the host.
    why_it_waits: str = ""  # What makes the host wait for a device in every update, if anything does.

    def fits(self, grads: list[Tensor]) -> bool:
        """Whether the weights are still as and where they were, and `grads` are like the first ones."""

    def run(self, grads: Sequence[Tensor], settings: list[Settings], guard: bool) -> tuple[bool, float | None]:
        """Update the weights. Returns whether it did, and the gradients' norm if the programs measure it.

        With `guard` it skips the update if a gradient is not finite, or a weight or its state would overflow.
        """

    def enqueue(
        self, grads: Sequence[Tensor], settings: list[Settings], guard: bool, found_inf: FoundInf | None
    ) -> QueuedUpdate | None:
        """As `run`, without waiting for the devices. `found_inf` can skip it too. None if it has done nothing."""
        return None


class LocalPlan(UpdatePlan):
    """Divides the tasks among the engines, and runs those. `reductions` can span other ranks too."""

    def __init__(self, spec: PlanSpec, reductions: GlobalReductions | None = None) -> None:
        tensors, tasks, grads, infos, settings, engine, compilations = spec
        self.tensors, self.tasks = tensors, tasks
        for task, info in zip(tasks, infos, strict=True):
            check_state(task)
            task.parameter.by_rows = _goes_by_rows(task, info)
        choices = dispatch.choose_engines(tensors, tasks, engine, infos)
        are_fused = (choice.engine == "fused" for choice in choices)
        orders = [axis_order(task.info) if fused else None for task, fused in zip(tasks, are_fused, strict=True)]
        for task, order in zip(tasks, orders, strict=True):
            place_state(tensors, task, placement_for(tensors, task, order), settings[task.group][0])
        cohorts = cohorts_of(tasks)
        self._cohorts = list(dict.fromkeys(cohorts))
        self._limit, self._dry_run_arguments = NormLimit(self._cohorts), (infos, orders, cohorts, compilations)
        self._reductions = reductions or GlobalReductions(task.program for task in tasks)
        runners = dispatch.make_runners(tensors, tasks, infos, orders, cohorts, self._reductions, compilations)
        self._runners, self._counted = list(runners), [each for each, task in runners.items() if task.is_counted]
        self._queue, self.why_it_waits = _queue_for(tensors, self._runners, self._reductions, infos)
        self.can_enqueue = self._queue is not None
        first, *others = self._runners
        is_alone = not (others or self._reductions.spans_ranks)
        self._update_in_one_call = first.update_in_one_call if is_alone and isinstance(first, CpuRunner) else None

        self._weights = [task.parameter.weight for task in tasks]
        lists = [self._weights, grads] if compilations.is_steady else []
        # While these live, the backend can read the addresses of the same tensors faster.
        self._preparations = list(map(tensors.kernels.prepare_addresses, lists))
        self._same_weights = weight_validator(tensors, tasks)
        self._reader = GradientReader(tensors, tasks, grads, infos, orders)

    def fits(self, grads: list[Tensor]) -> bool:
        return self._same_weights() and self._reader.matches(grads)

    def run(
        self, grads: Sequence[Tensor], settings: list[Settings], guard: bool, *, notify: bool = True
    ) -> tuple[bool, float | None]:
        """Without `notify`, the caller must tell the framework that the weights have changed."""
        self.tensors.require_eager()
        try:
            inputs = self._start(grads, settings)
            applied, norm = self._write(self._limit.read() if guard else None)
            if not applied and norm is not None and math.isfinite(norm):
                applied = self._write_after_dry_run(norm, *inputs)
            del inputs
        finally:
            for runner in self._runners:
                runner.finish()
        if applied:
            for cohort in self._cohorts:
                cohort.advance()
            if notify:
                self.tensors.after_update(self._weights)
        return applied, norm

    def enqueue(
        self, grads: Sequence[Tensor], settings: list[Settings], guard: bool, found_inf: FoundInf | None
    ) -> QueuedUpdate | None:
        """A device cannot do a dry run, so it skips any update whose norm is beyond the limit.

        If gradients of an ordinary size could be beyond it, this does nothing, and the caller must use `run`.
        """
        assert self._queue is not None
        self.tensors.require_eager()
        try:
            keep_alive = self._start(grads, settings)
            if (limit := self._limit.read() if guard else None) is not None and limit < _ORDINARY_NORM:
                return None
            queued = self._queue.queue(limit, found_inf, may_wait=False)
            del keep_alive
        finally:
            for runner in self._runners:
                runner.finish()
        if queued.found_inf is None:
            self.tensors.after_update(self._weights)
        else:
            self.tensors.after_queued_update(self._weights, queued.found_inf.norm)
        return queued._replace(cohorts=self._cohorts)

    def results(self, grads: Sequence[Tensor], settings: list[Settings]) -> list[Tensor]:
        """What `run` would give the weights, as new tensors. The plan must be for the ops engine."""
        self._start(grads, settings)
        totals, _ = self._reductions.totals(self._runners)
        found: dict[int, Tensor] = {}
        for runner in self._runners:
            assert isinstance(runner, OpsRunner)
            found |= runner.results(totals)
        return [found[index] for index in range(len(self.tasks))]

    def _start(self, grads: Sequence[Tensor], settings: list[Settings]) -> tuple[Sequence[Any], Array]:
        """Pass the runners their inputs. Keep the result until they finish: it owns the memory that they read."""
        for cohort in self._cohorts:
            cohort.evaluate(settings)
        ready, addresses = self._reader.read(grads)
        for runner in self._runners:
            runner.start(ready, addresses)
        return ready, addresses

    def _write(self, limit: float | None) -> tuple[bool, float | None]:
        """Reduce and write, unless there is a limit and the gradients' norm is not below it."""
        if self._update_in_one_call is not None:  # It is `KernelDriver.update`.
            norm = self._update_in_one_call(limit is not None, limit or 0.0)
            return limit is None or norm < limit, norm
        if self._queue is not None:
            return self._queue.queue(limit, None, may_wait=True).outcome()
        totals, is_below_limit = self._reductions.totals(self._counted, limit)
        if is_below_limit:
            for runner in self._runners:
                runner.write(totals)
        return is_below_limit, totals.get(GRADIENT_NORM)

    def _write_after_dry_run(self, norm: float, grads: Sequence[Any], addresses: Array) -> bool:
        """For a finite norm beyond the limit: write if a dry run shows that nothing overflows."""
        if not self._dry_run.stays_finite(self._reductions, grads, addresses):
            return False
        self._limit.note_applied(norm)
        for runner in self._runners:
            runner.start(grads, addresses)
        return self._write(math.inf)[0]

    @functools.cached_property
    def _dry_run(self) -> DryRun:
        return DryRun(self.tensors, self.tasks, *self._dry_run_arguments)


def evaluate(
    backend: Backend, tasks: Sequence[Task], grads: Sequence[Tensor], settings: list[Settings]
) -> list[Tensor]:
    """The results of the tasks' programs as new tensors. Weights and state stay as they are."""
    # A plan moves state to its engine, so it gets copies of the objects that hold it.
    copies = [task._replace(parameter=dataclasses.replace(task.parameter, address=None)) for task in tasks]
    pairs = zip(tasks, grads, strict=True)
    infos = [dispatch.describe_gradient(backend, task.parameter.name, task.info, grad) for task, grad in pairs]
    spec = PlanSpec(backend.tensors, copies, grads, infos, settings, "ops", CompileCache())
    return LocalPlan(spec).results(grads, settings)


def cohorts_of(tasks: Sequence[Task]) -> list[Cohort]:
    """Each task's cohort. The weights of one cohort then share its count and scalar state."""
    by_key: dict[tuple[object, ...], Cohort] = {}
    cohorts = []
    for task in tasks:
        clock = task.parameter.clock
        key = task.program, task.group, clock.step, *clock.scalars.items()
        cohorts.append(by_key.get(key) or by_key.setdefault(key, Cohort(task)))
        task.parameter.clock = cohorts[-1].clock
    return cohorts


def _goes_by_rows(task: Task, grad: TensorInfo) -> bool:
    if not (task.lazy and grad.sparse):
        return False
    program = task.program
    if problem := program.not_elementwise or (program.reduces_more_than_gradients and "reduces the whole weight"):
        raise UnsupportedError(
            f"lazy=True cannot update {task.parameter.name!r} by rows, because its update {problem}. "
            "Remove that clip or transform, or use lazy=False."
        )
    return True


def _queue_for(
    tensors: Tensors, runners: Sequence[Runner], reductions: GlobalReductions, grads: Sequence[TensorInfo]
) -> tuple[_DeviceQueue | None, str]:
    """A queue, or None if the global reductions must pass through the host; and `why_it_waits`."""
    queueing = [runner for runner in runners if isinstance(runner, DeviceRunner)]
    on_devices = [runner for runner in queueing if not tensors.is_host(runner.device)]
    if on_devices and len(on_devices) < len(runners):
        return None, f"some weights are on {on_devices[0].device} and others on the CPU"
    if reductions.spans_ranks or len(queueing) < len(runners):
        return None, "the weights lie on several ranks" if on_devices else ""
    is_sparse = on_devices and any(info.sparse for info in grads)
    return _DeviceQueue(queueing, reductions), "the host checks the rows of a sparse gradient" if is_sparse else ""


class _DeviceQueue:
    """Runs an update with no value passing through the host. Reductions are combined on the first runner's device."""

    def __init__(self, runners: Sequence[DeviceRunner], reductions: GlobalReductions) -> None:
        first, *others = runners
        self._runners, self._reductions, self._tensors, self._device = runners, reductions, first.tensors, first.device
        self._lone = first if isinstance(first, OpsRunner) and first.is_compiled and not others else None
        self._skips_without_waiting = all(runner.skips_without_waiting for runner in runners)
        self._limit: tuple[float, Tensor, Tensor] | None = None  # The last limit, and it and infinity on the device.

    def queue(self, limit: float | None, found_inf: FoundInf | None, may_wait: bool) -> QueuedUpdate:
        """Call it once the runners have started. If `found_inf`, from another update, says so, this is skipped too."""
        if self._lone is not None and found_inf is None:
            norm = self._lone.update_in_one_call(limit)
            return self._queued(norm, limit)._replace(found_inf=None if may_wait else self._found_inf(norm, limit))
        totals = self._reductions.on_device(self._total)
        # The norm's copy to the host is queued before the write, so that reading it need not wait for the write.
        queued = self._queued(norm := totals.get(GRADIENT_NORM), limit)
        if may_wait and not self._skips_without_waiting:
            if limit is not None and not queued.outcome()[0]:
                return queued
        else:
            queued = queued._replace(found_inf=self._found_inf(norm, limit))
        found_inf = found_inf or queued.found_inf
        for runner in self._runners:
            norm = None if found_inf is None else self._moved(found_inf.norm, found_inf.device, runner.device)
            runner.write_on_device(self._on_device_of(runner, totals), norm)
        return queued

    def _queued(self, norm: Tensor | None, limit: float | None) -> QueuedUpdate:
        if norm is None:
            return QueuedUpdate(None, None)
        read = self._tensors.read_later(norm)
        return QueuedUpdate(None, lambda: float(read()), limit)

    def _found_inf(self, norm: Tensor | None, limit: float | None) -> FoundInf | None:
        if norm is None or limit is None:
            return None
        if limit == math.inf:
            return FoundInf(norm, self._device)
        tensors, device = self._tensors, self._device
        with tensors.evaluating(device):
            if self._limit is None or self._limit[0] != limit:
                self._limit = limit, tensors.scalar(limit, device), tensors.scalar(math.inf, device)
            return FoundInf(tensors.library.where(norm < self._limit[1], norm, self._limit[2]), device)

    def _total(self, reduction: ReductionId, totals: DeviceTotals) -> Tensor:
        tensors, device, operation = self._tensors, self._device, self._reductions.operations[reduction]
        partials = [
            self._moved(partial, runner.device, device)
            for runner in self._runners
            if (partial := runner.partial_on_device(reduction, self._on_device_of(runner, totals))) is not None
        ]
        if len(partials) == 1:
            return partials[0]
        if operation == "norm" and tensors.hypot is not None:
            return functools.reduce(tensors.hypot, partials)
        with tensors.evaluating(device):
            stacked = tensors.library.stack(partials)
            return reduce(tensors, device, operation, stacked, tensors.widest_type(device), None)

    def _on_device_of(self, runner: DeviceRunner, totals: DeviceTotals) -> DeviceTotals:
        if runner.device == self._device:
            return totals
        return {reduction: self._tensors.moved(total, runner.device) for reduction, total in totals.items()}

    def _moved(self, scalar: Tensor, source: str, target: str) -> Tensor:
        return scalar if source == target else self._tensors.moved(scalar, target)
