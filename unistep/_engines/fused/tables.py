"""The tables in which a kernel, on a CPU or a GPU, finds its tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unistep._engines import memory
from unistep._engines.rounding import Counters
from unistep._engines.slots import Task
from unistep._tracing.program import Program
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Array

Stream: TypeAlias = tuple[str, object]  # The operation and the attribute of the node that reads it.


class Tables(NamedTuple):
    """All of int64. Elements are real numbers, counted from the start of the whole weight.

    If the program rounds, a chunk's row ends with the place in `tensors`, after the rows, of the record that gives its
    elements' counters: first, step, the number of jumps, and each one's phase, frequency and size. The counter of the
    chunk's element i is first + i·step + Σ floor((i + phase)·frequency)·size. Phase and frequency are float32s' bits.
    """

    tensors: Array  # A row a tensor: the places of its gradient and its scalars, then weight and state addresses.
    chunks: Array  # A row a chunk: tensor, first element, length. An empty tensor has one empty chunk.
    first_chunks: Array  # Each tensor's.


def streams(program: Program, grad_type: str) -> dict[Stream, str]:
    """What a chunk walks through, with the storage types: the gradient, then the addresses of a tensor's row."""
    return {
        ("grad", None): PART_TYPE.get(grad_type, grad_type),
        ("weight", None): PART_TYPE.get(program.storage, program.storage),
        **{("state", entry.name): program.type_of(entry.name) for entry in program.tensors},
    }


def chunk_width(program: Program) -> int:
    return 4 if program.rounded else 3


def lay_out(
    tasks: Sequence[Task],
    grad_places: Sequence[int],
    scalar_places: Sequence[int],
    state_addresses: Sequence[Sequence[int]],
    chunk: int,
) -> Tables:
    """For tasks with one program, cut into chunks of at most `chunk` elements."""
    program, starts = tasks[0].program, [_start(task) for task in tasks]
    sizes = [ITEM_SIZE[program.type_of(entry.name)] for entry in program.tensors]
    # The state of a block has nothing before the block's start.
    rows = [
        [grad, scalars, task.slot.address, *(at - start * size for at, size in zip(state, sizes, strict=True))]
        for task, grad, scalars, state, start in zip(
            tasks, grad_places, scalar_places, state_addresses, starts, strict=True
        )
    ]
    lengths = np.array([math.prod(task.state_shape) for task in tasks], np.int64)
    counts = np.maximum(1, -(-lengths // chunk))
    firsts = counts.cumsum() - counts
    tensor = np.repeat(np.arange(len(tasks), dtype=np.int64), counts)
    offsets = (np.arange(len(tensor), dtype=np.int64) - firsts[tensor]) * chunk
    columns = [tensor, offsets + np.array(starts, np.int64)[tensor], np.minimum(chunk, lengths[tensor] - offsets)]
    table = np.array(rows, np.int64)
    if program.rounded:
        records = [_records(task, count, chunk) for task, count in zip(tasks, counts.tolist(), strict=True)]
        widths = np.array([each.shape[1] for each in records], np.int64)[tensor]
        columns.append(table.size + widths.cumsum() - widths)
        table = np.concatenate([each.reshape(-1) for each in (table, *records)])
    return Tables(table, np.stack(columns, axis=1), firsts)


def _records(task: Task, count: int, chunk: int) -> Array:
    """A row for each of the task's chunks. Only the lowest 32 bits of a word count."""
    counters, offsets = Counters.of_task(task), np.arange(count, dtype=np.int64) * chunk
    step, jumps = counters.flattened(task.slot.home.order)
    records = np.empty((count, 3 + 3 * len(jumps)), np.int64)
    records[:, 0], records[:, 1], records[:, 2] = counters.first + offsets * step, step, len(jumps)
    for place, (span, size) in enumerate(jumps, start=1):
        # A span longer than the chunk ends in it once at most, as a shorter one can. Then float32 is exact enough.
        short = min(span, chunk)
        phases = np.maximum(offsets % span - (span - short), 0) + 0.5
        records[:, 0] += offsets // span * size
        records[:, 3 * place] = phases.astype(np.float32).view(np.int32)
        records[:, 3 * place + 1 : 3 * place + 3] = np.array(1 / short, np.float32).view(np.int32), size
    return records


def _start(task: Task) -> int:
    """Where the task's block starts."""
    start = memory.block_start(task.info, task.block) if task.block else 0
    assert start is not None
    return start * (2 if task.info.dtype in PART_TYPE else 1)
