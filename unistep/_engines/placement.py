"""Checks weights and gradients, and chooses each weight's engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unistep._engines import memory
from unistep._engines.fused import jit
from unistep._engines.gpu import check
from unistep._engines.gpu.jit import LOWEST_CAPABILITY
from unistep._engines.slots import Slot, Task
from unistep._tracing.program import HALF_TYPES
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, warn
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor, TensorInfo, Tensors
from unistep.backends._registry import require_tensor


class EngineChoice(NamedTuple):
    """Which engine updates a weight ("fused" or "ops"), and why."""

    engine: str
    reason: str


def describe(backend: Backend, label: str, tensor: Tensor) -> TensorInfo:
    """The description of a tensor that an engine can read."""
    require_tensor(backend, label, tensor)
    info = backend.tensors.describe(tensor)
    if info.defect:
        raise InvalidValueError(f"{label} {info.defect}.")
    if info.dtype not in ITEM_SIZE:
        raise InvalidTypeError(f"{label} has type {info.dtype}. It must be one of {', '.join(ITEM_SIZE)}.")
    return info


def describe_weight(backend: Backend, slot: Slot) -> TensorInfo:
    """The description of a weight that an engine can write. Notes its address in the slot."""
    tensors, label = backend.tensors, f"Weight {slot.name!r}"
    info = describe(backend, label, slot.weight)
    if problem := tensors.why_not_trainable(slot.weight, info):
        raise InvalidValueError(f"{label} {problem}.")
    if info.sparse:
        raise InvalidValueError(f"{label} is sparse. Weights must be dense; gradients may be sparse.")
    slot.address = None if info.strides is None else tensors.addresses([slot.weight])[0]
    if memory.overlaps_itself(info):
        raise InvalidValueError(
            f"{label} has elements that share memory (shape {info.shape}, strides {info.strides}), as after "
            "expand or broadcast. Train a copy of it."
        )
    return info


def describe_gradient(backend: Backend, name: str, weight: TensorInfo, grad: Tensor) -> TensorInfo:
    """The description of a gradient that fits its weight."""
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
    """`infos` describe the gradients of an update. Without them it only answers a question, and gives no warning."""
    shared: dict[int, int] = {}
    for device in {task.info.device for task in tasks}:
        shared |= memory.overlapping(
            {
                index: memory.Span.of(task.info, task.slot.address)
                for index, task in enumerate(tasks)
                if task.slot.address is not None and task.info.device == device
            }
        )
    if shared and tensors.overlap_advice:
        names = " and ".join(repr(tasks[index].slot.name) for index in min(shared.items()))
        raise InvalidValueError(
            f"Weights {names} share memory, so each update would move both. {tensors.overlap_advice}"
        )
    choices = []
    faults: dict[str, list[str]] = {}
    for index, task in enumerate(tasks):
        obstacle = "engine='ops' was asked for" if wanted == "ops" else _obstacle(tensors, task)
        if not obstacle and index in shared:
            obstacle = f"it shares memory with {tasks[shared[index]].slot.name!r}"
        on_gpu = not obstacle and tensors.kernels.accelerator(task.info.device)
        if on_gpu:
            grad_type = (infos[index] if infos else task.info).dtype
            if obstacle := check.fault(tensors, task.info.device, task.program, grad_type):
                faults.setdefault(obstacle, []).append(task.slot.name)
        if not obstacle:
            kind = "GPU" if on_gpu else "CPU"
            choices.append(EngineChoice("fused", f"it is one block of {kind} memory, and its update is elementwise"))
            continue
        if wanted == "fused":
            raise UnsupportedError(f"engine='fused' cannot update {task.slot.name!r}: {obstacle}. Use engine='auto'.")
        compiled = tensors.compiler and not task.slot.by_rows
        choices.append(
            EngineChoice("ops", f"{obstacle}; compiled by {tensors.compiler.name}" if compiled else obstacle)
        )
    for fault, affected in faults.items() if infos else ():
        warn(f"The slower ops engine will update {some(affected)}, because {fault}. engine='ops' chooses it quietly.")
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
    if task.slot.by_rows:
        return "lazy=True updates only the rows of its sparse gradient"
    if memory.axis_order(info) is None:
        return f"it is not one block of memory (shape {info.shape}, strides {info.strides})"
    if task.block and memory.block_start(info, task.block) is None:
        return "this rank's share of it is not one block of memory"
    return "" if accelerator else jit.obstacle(info.dtype)
