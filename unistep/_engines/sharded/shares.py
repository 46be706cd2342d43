"""Deals the weights out to the ranks, so that each has about as much state as any other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from unistep._engines import memory
from unistep._engines.slots import Shares, Slot, Task
from unistep._engines.state import stored_shape
from unistep.backends._interface.tensors import ITEM_SIZE, Block

# A weight is cut only if it would take a rank this far past its share: a cut can cost calls in every update.
_SLACK = 1.03
_SLICES_PER_RANK = 16


class _Claim(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]
    cost: float
    axis: int | None  # Along which it can be cut.


def deal(tasks: Sequence[Task], loads: list[float]) -> None:
    """Give these tasks' slots their shares, and add them to each rank's load. Every rank comes to the same."""
    claims = [_Claim(task.slot, task.info.shape, _cost(task), _axis(task, len(loads))) for task in tasks]
    level = (sum(loads) + sum(claim.cost for claim in claims)) / len(loads)
    # What cannot be cut goes first, so that the rest can fill the gaps that it leaves.
    for slot, shape, cost, axis in sorted(claims, key=lambda c: (c.axis is not None, -c.cost, c.slot.name)):
        ranks = sorted(range(len(loads)), key=loads.__getitem__)
        blocks: dict[int, Block] = {ranks[0]: ()}
        if axis is not None and loads[ranks[0]] + cost > _SLACK * level:
            blocks = _cut(shape, axis, {rank: max(level - loads[rank], 0) / cost for rank in ranks})
        slot.shares = Shares(shape, cost, blocks)
        add_load(slot.shares, loads)


def add_load(shares: Shares, loads: list[float]) -> None:
    for rank, block in shares.blocks.items():
        fraction = (block[-1].stop - block[-1].start) / shares.shape[len(block) - 1] if block else 1
        loads[rank] += shares.cost * fraction


def _cut(shape: tuple[int, ...], axis: int, room: dict[int, float]) -> dict[int, Block]:
    """`room` is the fraction of the weight that each rank can take, the emptiest first."""
    length, start, filled, blocks = shape[axis], 0, 0.0, {}
    for place, (rank, fraction) in enumerate(room.items(), start=1):
        filled += fraction
        stop = length if place == len(room) else min(round(filled * length), length)
        if stop > start:
            blocks[rank] = (*(slice(0, size) for size in shape[:axis]), slice(start, stop))
        start = stop
    return blocks if len(blocks) > 1 else dict.fromkeys(blocks, ())


def _cost(task: Task) -> float:
    """The bytes of its state. A weight counts for a little by itself, so that work without state is shared too."""
    program = task.program
    sizes = (math.prod(stored_shape(e, task.layout)) * ITEM_SIZE[program.type_of(e.name)] for e in program.tensors)
    return sum(sizes) + task.info.size / 1024 * ITEM_SIZE[program.dtype]


def _axis(task: Task, ranks: int) -> int | None:
    """The slowest axis in memory, where a cut leaves the fused engine one block, unless that is too coarse."""
    shape = task.info.shape
    if task.program.not_elementwise or task.info.size < 2:
        return None
    if task.lazy:
        return 0
    axes = [axis for axis in memory.axis_order(task.info) or range(len(shape)) if shape[axis] > 1]
    fine = (axis for axis in axes if shape[axis] >= _SLICES_PER_RANK * ranks)
    return next(fine, max(axes, key=shape.__getitem__))
