"""Shares an update's weights out among the engines, and gives each weight's state to its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from unistep._engines.device import DeviceRunner
from unistep._engines.fused.runner import FusedRunner
from unistep._engines.gpu.runner import GpuRunner
from unistep._engines.ops import Compilations, OpsRunner, Work
from unistep._engines.piecewise import PiecewiseRunner
from unistep._engines.sites import Sites
from unistep._engines.slots import Cohort, Home, Task
from unistep.backends._interface.tensors import PART_TYPE, TensorInfo, Tensors

Runner: TypeAlias = FusedRunner | DeviceRunner
# The order in memory of the axes of a weight that a kernel updates. None for one of the ops engine.
Order: TypeAlias = tuple[int, ...] | None


def home_of(tensors: Tensors, task: Task, order: Order) -> Home:
    if order is None:
        return Home(task.program.dtype, task.info.device, None, task.program.rounded)
    device = task.info.device if tensors.kernels.accelerator(task.info.device) else None
    order = (*order, len(order)) if task.info.dtype in PART_TYPE else order
    return Home(task.program.dtype, device, order, task.program.rounded)


def make_runners(
    tensors: Tensors,
    tasks: Sequence[Task],
    infos: Sequence[TensorInfo],
    orders: Sequence[Order],
    cohorts: Sequence[Cohort],
    sites: Sites,
    compilations: Compilations,
) -> dict[Runner, Task]:
    """Each with the first of its tasks. `infos` describe the gradients."""
    by_kernel, by_gpu, by_device = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, task in enumerate(tasks):
        if orders[index] is None:
            by_device[task.info.device, task.slot.by_rows, task.is_counted].append(index)
        elif tensors.kernels.accelerator(task.info.device):
            by_gpu[task.info.device, task.is_counted].append(index)
        else:
            by_kernel[task.program, infos[index].dtype, task.is_counted].append(index)
    runners: dict[Runner, Task] = {}
    for (_, grad_type, _), indices in by_kernel.items():
        own, members = [tasks[i] for i in indices], [cohorts[i] for i in indices]
        runners[FusedRunner(tensors, own, indices, members, grad_type)] = own[0]
    for indices in by_gpu.values():
        own, members = [tasks[i] for i in indices], [cohorts[i] for i in indices]
        runners[GpuRunner(tensors, own, indices, members, [infos[i].dtype for i in indices])] = own[0]
    for (_, by_rows, _), indices in by_device.items():
        own, members = [tasks[i] for i in indices], [cohorts[i] for i in indices]
        if tensors.compiler and not (by_rows or compilations.is_steady):
            runners[PiecewiseRunner(tensors, own, indices, members)] = own[0]
            continue
        numbers = {cohort: number for number, cohort in enumerate(dict.fromkeys(members))}
        work = compilations.reuse(Work(tensors, own, [numbers[c] for c in members], sites))
        runners[OpsRunner(work, indices, members)] = own[0]
    return runners
