"""Checks weights and gradients, chooses each weight's engine, and groups the weights into runners."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from unistep._engines.kernels import cpu, gpu_self_test
from unistep._engines.kernels.gpu import LOWEST_CAPABILITY, GpuRunner
from unistep._engines.ops.runner import CompileCache, make_ops_runner
from unistep._engines.runner import GlobalReductions, Runner
from unistep._engines.tasks import Cohort, Order, ParameterState, Task, weight_ranges
from unistep._tracing.program import HALF_TYPES
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, warn
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensor_info import axis_order, block_start, overlapping, overlaps_itself
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor, TensorInfo, Tensors
from unistep.backends._registry import require_tensor


class EngineChoice(NamedTuple):
    """Which engine updates a weight, and why.

    Attributes:
        engine: `"fused"` or `"ops"`.
        reason: The reason, in words.
    """

    engine: str
    reason: str


def describe(backend: Backend, label: str, tensor: Tensor) -> TensorInfo:
    """Describes a tensor, or raises if no engine can read it."""
    require_tensor(backend, label, tensor)
    info = backend.tensors.describe(tensor).require_readable(label)
    if info.dtype not in ITEM_SIZE:
        raise InvalidTypeError(f"{label} has type {info.dtype}. It must be one of {', '.join(ITEM_SIZE)}.")
    return info


def describe_weight(backend: Backend, parameter: ParameterState) -> TensorInfo:
    """Describes a weight and records its address, or raises if no engine can update it."""
    tensors, label = backend.tensors, f"Weight {parameter.name!r}"
    info = describe(backend, label, parameter.weight)
    if problem := tensors.why_not_trainable(parameter.weight, info):
        raise InvalidValueError(f"{label} {problem}.")
    if info.sparse:
        raise InvalidValueError(f"{label} is sparse. Weights must be dense; gradients may be sparse.")
    parameter.address = None if info.strides is None else tensors.addresses([parameter.weight])[0]
    if overlaps_itself(info):
        raise InvalidValueError(
            f"{label} has elements that share memory (shape {info.shape}, strides {info.strides}), as after "
            "expand or broadcast. Train a copy of it."
        )
    return info


def describe_gradient(backend: Backend, name: str, weight: TensorInfo, grad: Tensor) -> TensorInfo:
    """Describes a gradient, or raises if it does not fit its weight."""
    label = f"The gradient of {name!r}"
    info = describe(backend, label, grad)
    if info.shape != weight.shape:
        raise InvalidValueError(
            f"{label} has shape {info.shape}, but the weight has {weight.shape}. "
            "Check that gradients and weights are in the same order."
        )
    if info.dtype != weight.dtype and not (weight.dtype in HALF_TYPES and info.dtype == "float32"):
        raise InvalidTypeError(f"{label} has type {info.dtype}, but the weight has {weight.dtype}. Cast it.")
    if info.device and weight.device and info.device != weight.device:
        raise InvalidValueError(f"{label} is on {info.device}, but the weight is on {weight.device}. Move it.")
    return info


def choose_engines(
    tensors: Tensors, tasks: Sequence[Task], wanted: str, infos: Sequence[TensorInfo] = ()
) -> list[EngineChoice]:
    """Each task's engine. `infos` describe an update's gradients; without them this is a query, and never warns."""
    shared: dict[int, int] = {}
    for device in {task.info.device for task in tasks}:
        shared |= overlapping(weight_ranges(tasks, device))
    if shared and tensors.overlap_advice:
        names = " and ".join(repr(tasks[index].parameter.name) for index in min(shared.items()))
        raise InvalidValueError(
            f"Weights {names} share memory, so each update would move both. {tensors.overlap_advice}"
        )
    choices = []
    failures: dict[str, list[str]] = {}
    for index, task in enumerate(tasks):
        obstacle = "engine='ops' was asked for" if wanted == "ops" else _obstacle(tensors, task)
        if not obstacle and index in shared:
            obstacle = f"it shares memory with {tasks[shared[index]].parameter.name!r}"
        on_gpu = not obstacle and tensors.kernels.accelerator(task.info.device)
        if on_gpu:
            grad_type = (infos[index] if infos else task.info).dtype
            if obstacle := gpu_self_test.failure(tensors, task.info.device, task.program, grad_type):
                failures.setdefault(obstacle, []).append(task.parameter.name)
        if not obstacle:
            kind = "GPU" if on_gpu else "CPU"
            choices.append(EngineChoice("fused", f"it is one block of {kind} memory, and its update is elementwise"))
            continue
        if wanted == "fused":
            raise UnsupportedError(
                f"engine='fused' cannot update {task.parameter.name!r}: {obstacle}. Use engine='auto'."
            )
        if tensors.compiler and not task.parameter.by_rows:
            obstacle += f"; compiled by {tensors.compiler.name}"
        choices.append(EngineChoice("ops", obstacle))
    for failure, affected in failures.items() if infos else ():
        warn(f"The slower ops engine will update {some(affected)}, because {failure}. engine='ops' chooses it quietly.")
    return choices


def _obstacle(tensors: Tensors, task: Task) -> str:
    """Why the fused engine cannot take a weight, or an empty string."""
    info = task.info
    if info.obstacle:
        return info.obstacle
    accelerator = tensors.kernels.accelerator(info.device)
    if info.device != "cpu" and not accelerator:
        return f"it is on {info.device}"
    if accelerator and accelerator.capability < LOWEST_CAPABILITY:
        return f"it is on {info.device}, whose compute capability is below {LOWEST_CAPABILITY / 10}"
    if task.program.not_elementwise:
        return f"its update {task.program.not_elementwise}"
    if task.parameter.by_rows:
        return "lazy=True updates only the rows of its sparse gradient"
    if axis_order(info) is None:
        return f"it is not one block of memory (shape {info.shape}, strides {info.strides})"
    if task.block and block_start(info, task.block) is None:
        return "this rank's share of it is not one block of memory"
    return "" if accelerator else cpu.obstacle(info.dtype)


def make_runners(
    tensors: Tensors,
    tasks: Sequence[Task],
    infos: Sequence[TensorInfo],
    orders: Sequence[Order],
    cohorts: Sequence[Cohort],
    reductions: GlobalReductions,
    cache: CompileCache,
) -> dict[Runner, Task]:
    """The runners for some tasks, each with the first of its own. `infos` describe the gradients."""
    by_kernel, by_gpu, by_device = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, task in enumerate(tasks):
        if orders[index] is None:
            by_device[task.info.device, task.parameter.by_rows, task.is_counted].append(index)
        elif tensors.kernels.accelerator(task.info.device):
            by_gpu[task.info.device, task.is_counted].append(index)
        else:
            by_kernel[task.program, infos[index].dtype, task.is_counted].append(index)

    def arguments(indices: list[int]) -> tuple[Tensors, list[Task], list[int], list[Cohort]]:
        return tensors, [tasks[index] for index in indices], indices, [cohorts[index] for index in indices]

    runners: dict[Runner, Task] = {}
    for (_, grad_type, _), indices in by_kernel.items():
        runners[cpu.CpuRunner(*arguments(indices), grad_type)] = tasks[indices[0]]
    for indices in by_gpu.values():
        runners[GpuRunner(*arguments(indices), [infos[index].dtype for index in indices])] = tasks[indices[0]]
    for indices in by_device.values():
        runners[make_ops_runner(*arguments(indices), reductions, cache)] = tasks[indices[0]]
    return runners
