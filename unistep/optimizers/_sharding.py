"""An optimizer's state, shared out among ranks: who has what, and how it is made whole again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep._engines.sharded import shares
from unistep._engines.sharded.plan import ShardedPlan
from unistep._engines.sharded.scattered import ScatteredPlan
from unistep._engines.slots import NOWHERE, Shares, Slot, Task
from unistep._tracing.spanning import spanning
from unistep._utils.errors import UnsupportedError
from unistep._utils.lazy_array import LazyArray
from unistep.backends._interface.tensors import Array, Tensor, Tensors

RankPlan: TypeAlias = ShardedPlan | ScatteredPlan
_COLLECTING = "a read of the sharded state"


class Sharding:
    def __init__(self, wire: ProcessGroup) -> None:
        self.wire = wire

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("An optimizer with sharded state cannot be copied. Use state_dict() on every rank.")

    def deal(self, slots: Sequence[Slot], tasks: Sequence[Task]) -> None:
        """Find ranks for the tasks that have none. `slots` are all of the optimizer's, and none of them moves."""
        for task in tasks:
            if task.slot.shares and task.slot.shares.shape != task.info.shape and not task.slot.clock.step:
                task.slot.shares = None
        loads = [0.0] * self.wire.size
        for slot in slots:
            if slot.shares:
                shares.add_load(slot.shares, loads)
        shares.deal([task for task in tasks if task.slot.shares is None], loads)

    def plan(self, tensors: Tensors, slots: Sequence[Slot], tasks: Sequence[Task], *rest: Any) -> RankPlan:
        """`rest` is as for a `Plan`."""
        return ShardedPlan(self.wire, tensors, self.shared_out(tensors, slots, tasks), *rest)

    def as_updated(self, tensors: Tensors, task: Task) -> Task:
        """The task as the engines get it."""
        return task

    def spread(self, tensors: Tensors, slot: Slot) -> Shares:
        """Where its state is to be had."""
        return slot.shares or Shares((), 0, {0: ()})

    def keeps_any(self, slot: Slot) -> bool:
        return slot.shares is None or self.wire.rank in slot.shares.blocks

    def cut(self, tensors: Tensors, slot: Slot) -> None:
        """From a slot's whole state, keep this rank's share."""
        assert slot.shares is not None
        block = slot.shares.blocks.get(self.wire.rank)
        if block != ():
            slot.state = {name: np.array(slot.held(tensors, name)[block]) for name in slot.state} if block else {}
            slot.home = NOWHERE

    def shared_out(self, tensors: Tensors, slots: Sequence[Slot], tasks: Sequence[Task]) -> list[Task]:
        """The tasks of an update, each with its ranks, and with a program that suits them."""
        before = [task.slot.shares for task in tasks]
        self.deal(slots, tasks)
        for task, had in zip(tasks, before, strict=True):
            if had is None:
                self.cut(tensors, task.slot)
        return list(map(_suited, tasks))

    def whole_states(self, tensors: Tensors, slots: Sequence[Slot]) -> list[dict[str, LazyArray]]:
        """Each slot's state, laid out like its weight. All ranks call this, and then read the same entries."""
        own = [
            {
                name: (tuple(entry.shape), slot.dtype_of(name), name in slot.own_shaped)
                for name, entry in slot.state.items()
            }
            for slot in slots
        ]
        everyones, found = self.wire.gather(_COLLECTING, own), []
        for place, slot in enumerate(slots):
            spread = self.spread(tensors, slot)
            first, block = next(iter(spread.blocks.items()))
            entries = everyones[first][place]
            slot.own_shaped = frozenset(name for name, (_, _, is_own_shaped) in entries.items() if is_own_shaped)
            states = {}
            for name, (shape, dtype, _) in entries.items():
                whole = (*spread.shape[: len(block)], *shape[len(block) :])
                read = functools.partial(self._joined, spread, whole, functools.partial(slot.array, tensors, name))
                states[name] = LazyArray(whole, dtype, read, collective=True)
            found.append(states)
        return found

    def whole_results(
        self, tensors: Tensors, tasks: Sequence[Task], evaluate: Callable[[list[Task]], list[Tensor]]
    ) -> list[Tensor]:
        """A tensor like each task's weight, from what `evaluate` gives each rank for its own blocks."""
        rank, found = self.wire.rank, []
        spreads = [self.spread(tensors, task.slot) for task in tasks]
        own = [t._replace(block=s.blocks[rank]) for t, s in zip(tasks, spreads, strict=True) if rank in s.blocks]
        with self.wire.together(_COLLECTING):
            for task in own:
                if task.block and (task.program.not_elementwise or spanning(task.program, 0) != task.program):
                    raise UnsupportedError("With shard_state=True, an optimizer's average() must be elementwise.")
            results = iter(evaluate(own) if own else ())
        for task, spread in zip(tasks, spreads, strict=True):
            array = self._joined(spread, task.info.shape, lambda: tensors.to_numpy(next(results)))
            found.append(tensors.restored(array, task.info.device, task.info.dtype))
        return found

    def _joined(self, spread: Shares, shape: tuple[int, ...], read_own: Callable[[], Array]) -> Array:
        whole: Any = None
        for rank, block in spread.blocks.items():
            part: Array = self.wire.broadcast(_COLLECTING, read_own() if rank == self.wire.rank else None, rank)
            if not block:
                return part
            whole = np.empty(shape, part.dtype) if whole is None else whole
            whole[block] = part
        return np.asarray(whole)


def _suited(task: Task) -> Task:
    slot = task.slot
    assert slot.shares is not None
    block, problem = next(iter(slot.shares.blocks.values())), ""
    if slot.shares.shape != task.info.shape:
        problem = f"has changed its shape from {slot.shares.shape} to {task.info.shape}"
    elif block and (task.program.not_elementwise or (task.lazy and len(block) > 1)):
        problem = f"is cut across ranks, and its update now {task.program.not_elementwise or 'goes by rows'}"
    if problem:
        raise UnsupportedError(
            f"With shard_state=True, {slot.name!r} {problem}. "
            "To share the state out anew, call optimizer.load_state_dict(optimizer.state_dict()) on every rank."
        )
    return task._replace(program=spanning(task.program, slot.position)) if block else task
