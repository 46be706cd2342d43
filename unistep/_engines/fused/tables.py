"""The tables in which a kernel, on a CPU or a GPU, finds its tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unistep._engines import memory
from unistep._engines.slots import Task
from unistep._tracing.program import Program
from unistep.backends._tensors import ITEM_SIZE, PART_TYPE, Array

Stream: TypeAlias = tuple[str, object]  # The operation and the attribute of the node that reads it.


class Tables(NamedTuple):
    """All of int64. Elements are real numbers, counted from the start of the whole weight."""

    tensors: Array  # A row a tensor: the places of its gradient and its scalars, then weight and state addresses.
    chunks: Array  # A row a chunk: tensor, first element, length. An empty tensor has one empty chunk.
    first_chunks: Array  # Each tensor's.


def streams(program: Program, grad_type: str) -> dict[Stream, str]:
    """What a chunk walks through, with the storage types: the gradient, then the addresses of a tensor's row."""
    return {
        ("grad", None): PART_TYPE.get(grad_type, grad_type),
        ("weight", None): PART_TYPE.get(program.storage, program.storage),
        **{("state", entry.name): program.dtype for entry in program.tensors},
    }


def lay_out(
    tasks: Sequence[Task],
    grad_places: Sequence[int],
    scalar_places: Sequence[int],
    state_addresses: Sequence[Sequence[int]],
    chunk: int,
) -> Tables:
    """For tasks with one program, cut into chunks of at most `chunk` elements."""
    starts, item_size = [_start(task) for task in tasks], ITEM_SIZE[tasks[0].program.dtype]
    # The state of a block has nothing before the block's start.
    rows = [
        [grad, scalars, task.slot.address, *(address - start * item_size for address in state)]
        for task, grad, scalars, state, start in zip(
            tasks, grad_places, scalar_places, state_addresses, starts, strict=True
        )
    ]
    lengths = np.array([math.prod(task.state_shape) for task in tasks], np.int64)
    counts = np.maximum(1, -(-lengths // chunk))
    firsts = counts.cumsum() - counts
    tensor = np.repeat(np.arange(len(tasks), dtype=np.int64), counts)
    offsets = (np.arange(len(tensor), dtype=np.int64) - firsts[tensor]) * chunk
    columns = tensor, offsets + np.array(starts, np.int64)[tensor], np.minimum(chunk, lengths[tensor] - offsets)
    return Tables(np.array(rows, np.int64), np.stack(columns, axis=1), firsts)


def _start(task: Task) -> int:
    """Where the task's block starts."""
    start = memory.block_start(task.info, task.block) if task.block else 0
    assert start is not None
    return start * (2 if task.info.dtype in PART_TYPE else 1)
