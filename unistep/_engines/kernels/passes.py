"""How a kernel, on a CPU or a GPU, goes through memory.

A program is split into *passes*: any number that only reduce, then one that writes. Each tensor is cut into *chunks*,
which threads take in any order. A chunk reads the same range of several *streams*: the gradient, the weight and each
entry of its state. Reductions are stored for each chunk and combined in order, so threads cannot change a result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unistep._engines.tasks import Task
from unistep._tracing.graph import ancestors
from unistep._tracing.program import NO_REDUCTION, Program, ReductionId
from unistep.backends._interface.tensor_info import ITEM_SIZE, PART_TYPE, Array, block_start

Stream: TypeAlias = tuple[str, object]  # The operation and the attribute of the graph's node that reads it.


class Pass(NamedTuple):
    """One loop over the tensors. It recomputes what it needs, so that no pass stores a temporary."""

    nodes: list[int]  # The nodes that it evaluates or loads, in order.
    reductions: tuple[int, ...] = ()  # The reduction nodes that it computes. Empty in the pass that writes.
    by_tensor: tuple[int, ...] = ()  # Those of them whose result for each tensor a later pass reads.
    after: ReductionId = NO_REDUCTION  # For a reducing pass, the last global reduction whose total it needs.

    def can_run(self, before: ReductionId | None) -> bool:
        """Whether it needs only the totals that come before a global reduction. None means that all are known."""
        return before is None or self.after < before


def passes_of(program: Program) -> list[Pass]:
    """The reducing passes in an order in which they can run, and then the pass that writes."""
    nodes = program.nodes
    # For each node, the last total and the depth of reductions that it needs.
    stages: list[tuple[ReductionId, int]] = []
    by_stage: dict[tuple[ReductionId, int], list[int]] = {}
    for index, node in enumerate(nodes):
        after = max((stages[argument][0] for argument in node.arguments), default=NO_REDUCTION)
        depth = max((stages[argument][1] for argument in node.arguments), default=0)
        stages.append((node.attribute if node.operation == "total" else after, depth + node.is_reduction))
        if node.is_reduction:
            by_stage.setdefault(stages[-1], []).append(index)
    read = {index for node in nodes for index in node.arguments}
    known = [*program.host_inputs, *reduction_rows(program)]
    reducing = []
    for (after, _), indices in sorted(by_stage.items()):
        needed = ancestors(nodes, [nodes[index].arguments[0] for index in indices], known=known)
        reducing.append(Pass(needed, tuple(indices), tuple(index for index in indices if index in read), after))
    return [*reducing, Pass(ancestors(nodes, list(program.outputs), known=known))]


def reduction_rows(program: Program) -> dict[int, int]:
    """Each reduction node's row in the tables of results."""
    indices = (index for index, node in enumerate(program.nodes) if node.is_reduction)
    return {index: row for row, index in enumerate(indices)}


class Tables(NamedTuple):
    """The int64 tables in which a kernel finds its tensors. Offsets count real numbers from the weight's start.

    If the program has bfloat16 state, each chunk has a fourth column: the offset in `tensors`, after its rows, of a
    record of the chunk's rounding counters. That is `first`, `step`, a number of jumps, and for each jump a `phase`, a
    `frequency` (both the bits of a float32) and a `size`. The counter of the chunk's element i is
    first + i·step + Σ floor((i + phase)·frequency)·size, which needs no integer division.
    """

    tensors: Array  # For each tensor: its gradient's index, its scalars' offset, and weight and state addresses.
    chunks: Array  # For each chunk: its tensor, offset and length. An empty tensor has one empty chunk.
    first_chunks: Array  # The index of each tensor's first chunk.


def streams(program: Program, grad_type: str) -> dict[Stream, str]:
    """The streams with their storage types: the gradient, then the others in the order of `Tables.tensors`."""
    return {
        ("grad", None): PART_TYPE.get(grad_type, grad_type),
        ("weight", None): PART_TYPE.get(program.storage, program.storage),
        **{("state", entry.name): program.type_of(entry.name) for entry in program.tensors},
    }


def chunk_width(program: Program) -> int:
    return 4 if program.rounded else 3


def lay_out(
    tasks: Sequence[Task],
    grad_indices: Sequence[int],
    scalar_offsets: Sequence[int],
    state_addresses: Sequence[Sequence[int]],
    chunk: int,
) -> Tables:
    """The tables for tasks with one program, cut into chunks of at most `chunk` elements."""
    program, starts = tasks[0].program, [_start(task) for task in tasks]
    sizes = [ITEM_SIZE[program.type_of(entry.name)] for entry in program.tensors]
    # A block's state starts at the block, so its address is moved back to let one offset serve all streams.
    rows = [
        [grad, scalars, task.parameter.address, *(at - start * size for at, size in zip(state, sizes, strict=True))]
        for task, grad, scalars, state, start in zip(
            tasks, grad_indices, scalar_offsets, state_addresses, starts, strict=True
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
        records = [_counter_records(task, count, chunk) for task, count in zip(tasks, counts.tolist(), strict=True)]
        widths = np.array([each.shape[1] for each in records], np.int64)[tensor]
        columns.append(table.size + widths.cumsum() - widths)
        table = np.concatenate([each.reshape(-1) for each in (table, *records)])
    return Tables(table, np.stack(columns, axis=1), firsts)


def _counter_records(task: Task, count: int, chunk: int) -> Array:
    """The record of rounding counters for each of the task's chunks. Only a word's lowest 32 bits matter."""
    counters, offsets = task.counters, np.arange(count, dtype=np.int64) * chunk
    step, jumps = counters.flattened(task.parameter.placement.order)
    records = np.empty((count, 3 + 3 * len(jumps)), np.int64)
    records[:, 0], records[:, 1], records[:, 2] = counters.first + offsets * step, step, len(jumps)
    for number, (span, size) in enumerate(jumps, start=1):
        # A span longer than the chunk ends at most once in it, so a shortened one will do, and float32 stays exact.
        short = min(span, chunk)
        phases = np.maximum(offsets % span - (span - short), 0) + 0.5
        records[:, 0] += offsets // span * size
        records[:, 3 * number] = phases.astype(np.float32).view(np.int32)
        records[:, 3 * number + 1 : 3 * number + 3] = np.array(1 / short, np.float32).view(np.int32), size
    return records


def _start(task: Task) -> int:
    """The offset of the task's block, in real numbers."""
    start = block_start(task.info, task.block) if task.block else 0
    assert start is not None
    return start * (2 if task.info.dtype in PART_TYPE else 1)
