"""What the ops engine evaluates a program for at one go: one weight, or a pack of small ones."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._engines import memory
from unistep._engines.interpreter import Interpreter, script
from unistep._engines.rounder import Rounder
from unistep._engines.rounding import SPACING, Counters, signed
from unistep._engines.slots import Task
from unistep._engines.state import as_reals
from unistep._tracing.graph import Node
from unistep._tracing.program import Program, Site
from unistep.backends._interface.tensor_parts import MultiTensorOps
from unistep.backends._interface.tensors import PART_TYPE, Tensor, Tensors

_MAY_BE_VIEWS = frozenset({"weight", "grad", "state", "reshape", "transpose", "broadcast"})


class Inputs(NamedTuple):
    """What changes from one update to the next. Under a compiler, these are the function's arguments."""

    grads: Sequence[Any]  # A tensor, or (rows, values) for a weight that is updated by rows.
    scalars: Tensor  # The host's numbers for all cohorts, end to end.
    noise: Sequence[Mapping[str, Tensor]]


class Turn(NamedTuple):
    """What one pass over the units gives each."""

    inputs: Inputs
    totals: Mapping[Site, Tensor]
    interpreters: Mapping[int, Interpreter]  # By cohort.


class Unit(abc.ABC):
    def __init__(self, tensors: Tensors, task: Task, cohort: int) -> None:
        """`task` is that of its first weight."""
        self.tensors, self.task, self.program, self.cohort = tensors, task, task.program, cohort

    @abc.abstractmethod
    def evaluate(self, turn: Turn, outputs: tuple[int, ...]) -> list[Tensor]:
        """Some nodes of the program."""

    @abc.abstractmethod
    def write(self, turn: Turn, go: Tensor | None) -> None:
        """Update the weights and their state. If `go` is a false scalar, they get their old values."""

    def _rounder(self, turn: Turn) -> Rounder:
        return turn.interpreters[self.cohort].rounder(self.program)

    def _readable(self, turn: Turn, name: str | None, held: Tensor) -> Tensor:
        """An entry of the state, or with no name the weight, in a floating-point type."""
        return self._rounder(turn).widened(held) if name in self.program.rounded else held

    def _round(self, turn: Turn, values: dict[str | None, Tensor], counters: Tensor) -> None:
        """It comes after a gate's choice, for it leaves an old value as it is, and not every `where` takes int16."""
        names = self.program.rounded
        values.update(zip(names, self._rounder(turn).rounded([values[name] for name in names], counters), strict=True))

    def _stored(self, value: Tensor, storage: str) -> Tensor:
        if storage in PART_TYPE:
            return self.tensors.from_pairs(value)
        return value if storage == self.program.dtype else self.tensors.cast(value, storage)


class Single(Unit):
    def __init__(
        self, tensors: Tensors, task: Task, cohort: int, index: int, first_counter: Tensor | None = None
    ) -> None:
        """`first_counter` takes the place of the one that the weight's position gives for rounding."""
        super().__init__(tensors, task, cohort)
        self._first_counter = first_counter
        self._index, self._state, self._by_rows = index, dict(task.slot.state), task.slot.by_rows

    def evaluate(self, turn: Turn, outputs: tuple[int, ...]) -> list[Tensor]:
        tensors, task, program = self.tensors, self.task, self.program
        rows, grad = self._rows_and_grad(turn)

        def read(node: Node) -> Tensor:
            if node.operation == "total":
                return turn.totals[node.attribute]
            if node.operation == "noise":
                return turn.inputs.noise[self._index][repr(node.attribute)]
            if node.operation == "grad":
                source = tensors.read_block(grad, task.block) if task.block and rows is None else grad
                storage = task.gradient_info.dtype
            else:
                name = node.attribute if node.operation == "state" else None
                source = self._readable(turn, name, self._present(name, rows))
                storage = program.dtype if node.operation == "state" else task.info.dtype
            value = as_reals(tensors, source, storage, program.dtype)
            moves = program.not_elementwise and node.attribute not in program.own_shaped
            return tensors.to_torch_layout(value, task.layout) if moves else value

        # An elementwise program gives the same result in any layout, so it keeps the weight's own.
        shape = task.layout.shape if program.not_elementwise else task.state_shape
        shape = shape if rows is None else (rows.shape[0], *shape[1:])
        return turn.interpreters[self.cohort].run(script(program.nodes, outputs), read, shape)

    def write(self, turn: Turn, go: Tensor | None) -> None:
        tensors, task, program, (rows, _) = self.tensors, self.task, self.program, self._rows_and_grad(turn)
        if 0 in (task.info.shape if rows is None else tuple(rows.shape)):
            return
        weight, *entries = self._results(turn, program.outputs)
        values: dict[str | None, Tensor] = {None: self._native(weight, task.info.dtype, rows)}
        for entry, value in zip(program.tensors, entries, strict=True):
            values[entry.name] = self._native(value, program.dtype, rows) if entry.shape is None else value
        for name in values if go is not None else ():
            old = tensors.detach(self._readable(turn, name, self._present(name, rows)))
            values[name] = tensors.library.where(go, values[name], old)
        if program.rounded:
            own_rows = None if rows is None else self._in_state(rows)
            counters = self._rounder(turn).counters(Counters.of_task(task), own_rows, self._first_counter)
            self._round(turn, values, counters)
        for name, value in values.items():
            target = task.slot.weight if name is None else self._state[name]
            if rows is None:
                tensors.put(target, task.block if name is None else (), value)
            else:
                tensors.sparse.assign_rows(target, rows if name is None else self._in_state(rows), value)

    def result(self, turn: Turn) -> Tensor:
        """What `write` would give the weight, as a new tensor."""
        return self._native(self._results(turn, (self.program.result,))[0], self.task.info.dtype, None)

    def _rows_and_grad(self, turn: Turn) -> tuple[Tensor | None, Tensor]:
        grad = turn.inputs.grads[self._index]
        return (grad[0], grad[1]) if self._by_rows else (None, grad)

    def _present(self, name: str | None, rows: Tensor | None) -> Tensor:
        """The part that is updated of an entry of the state, or with no name of the weight."""
        tensors, weight, block = self.tensors, self.task.slot.weight, self.task.block
        if name is not None:
            return (
                self._state[name] if rows is None else tensors.sparse.take_rows(self._state[name], self._in_state(rows))
            )
        if rows is not None:
            return tensors.sparse.take_rows(weight, rows)
        return tensors.read_block(weight, block) if block else weight

    def _in_state(self, rows: Tensor) -> Tensor:
        """Some of the weight's rows, counted as in the state of the task's block."""
        return rows - self.task.block[0].start if self.task.block else rows

    def _results(self, turn: Turn, outputs: tuple[int, ...]) -> list[Tensor]:
        """With copies of those that may be views of an input, which an earlier write would change."""
        return [
            self.tensors.copy(value) if self.program.nodes[index].operation in _MAY_BE_VIEWS else value
            for index, value in zip(outputs, self.evaluate(turn, outputs), strict=True)
        ]

    def _native(self, value: Tensor, storage: str, rows: Tensor | None) -> Tensor:
        if self.program.not_elementwise and rows is None:
            value = self.tensors.from_torch_layout(value, self.task.layout)
        return self._stored(value, storage)


class Pack(Unit):
    """Whole weights of one cohort, with an elementwise program. They are copied end to end, and back."""

    def __init__(self, tensors: Tensors, packer: MultiTensorOps, tasks: Mapping[int, Task], cohort: int) -> None:
        super().__init__(tensors, next(iter(tasks.values())), cohort)
        self._packer, self._indices = packer, list(tasks)
        self._targets: dict[str | None, list[Tensor]] = {None: [task.slot.weight for task in tasks.values()]}
        for entry in self.program.tensors:
            self._targets[entry.name] = [task.slot.state[entry.name] for task in tasks.values()]
        sizes = [math.prod(task.state_shape) for task in tasks.values()]
        self._shape = (sum(sizes),)
        with tensors.evaluating(self.task.info.device):
            self._segments = packer.segments(sizes) if _needs_segments(self.program) else None
            if self.program.rounded:
                starts = zip(tasks.values(), itertools.accumulate(sizes, initial=0), strict=False)
                offsets = [signed(Counters.of_task(task).first - start * SPACING) for task, start in starts]
                self._offsets = tensors.upload(np.array(offsets, np.int32), self.task.info.device)

    def evaluate(self, turn: Turn, outputs: tuple[int, ...]) -> list[Tensor]:
        return self._evaluate(turn, outputs, {})

    def write(self, turn: Turn, go: Tensor | None) -> None:
        library, packer, storage = self.tensors.library, self._packer, self.task.info.dtype
        packed: dict[str | None, Tensor] = {}
        weight, *entries = self._evaluate(turn, self.program.outputs, packed)
        weight = self._stored(library.reshape(weight, (-1, 2)) if storage in PART_TYPE else weight, storage)
        values = dict(zip(self._targets, (weight, *entries), strict=True))
        for name, targets in self._targets.items() if go is not None else ():
            old = packed[name] if name in packed else self._readable(turn, name, packer.pack(targets))
            values[name] = library.where(go, values[name], old)
        if self.program.rounded:
            assert self._segments is not None
            self._round(turn, values, self._rounder(turn).counters_of_pack(self._segments, self._offsets, *self._shape))
        for name, targets in self._targets.items():
            packer.unpack(values[name], targets)

    def _evaluate(self, turn: Turn, outputs: tuple[int, ...], packed: dict[str | None, Tensor]) -> list[Tensor]:
        """Leaves what it packs of the weights and their state in `packed`."""
        tensors, task, program = self.tensors, self.task, self.program

        def read(node: Node) -> Tensor:
            if node.operation == "total":
                return turn.totals[node.attribute]
            if node.operation == "grad":
                flat = self._packer.pack([turn.inputs.grads[index] for index in self._indices])
                storage = task.gradient_info.dtype
            else:
                name = node.attribute if node.operation == "state" else None
                flat = packed[name] = self._readable(turn, name, self._packer.pack(self._targets[name]))
                storage = task.info.dtype if name is None else program.dtype
            reals = as_reals(tensors, flat, storage, program.dtype)
            return tensors.library.reshape(reals, self._shape) if storage in PART_TYPE else reals

        segments = self._segments if _reads_own_reductions(program) else None
        return turn.interpreters[self.cohort].run(script(program.nodes, outputs), read, self._shape, segments)


def units_of(tensors: Tensors, tasks: Sequence[Task], cohorts: Sequence[int]) -> list[Unit]:
    """In the order of their first weights, with packs wherever the framework has them."""
    packer = tensors.multi_tensor(tasks[0].info.device)
    runs = [[index] for index in range(len(tasks))] if packer is None else _runs(tensors, packer, tasks, cohorts)
    return [
        Pack(tensors, packer, {index: tasks[index] for index in run}, cohorts[run[0]])
        if packer and len(run) > 1
        else Single(tensors, tasks[run[0]], cohorts[run[0]], run[0])
        for run in runs
    ]


def _runs(tensors: Tensors, packer: MultiTensorOps, tasks: Sequence[Task], cohorts: Sequence[int]) -> list[list[int]]:
    # Weights that share memory are updated one after the other, each from what the last has left.
    spans = {i: memory.Span.of(t.info, t.slot.address) for i, t in enumerate(tasks) if t.slot.address is not None}
    shared, runs, alike = memory.overlapping(spans), [], defaultdict(list)
    for index, task in enumerate(tasks):
        is_whole = not (task.block or task.slot.by_rows or index in shared)
        is_flat = not task.program.not_elementwise and (packer.has_segments or not _needs_segments(task.program))
        if is_whole and is_flat and _can_round_in_pack(tensors, task) and packer.takes(task.slot.weight):
            alike[cohorts[index], task.gradient_info.dtype].append((index, math.prod(task.state_shape)))
        else:
            runs.append([index])
    return sorted(runs + [run for sized in alike.values() for run in packer.runs(sized)])


def _can_round_in_pack(tensors: Tensors, task: Task) -> bool:
    if not task.program.rounded:
        return True
    is_in_order = Counters.of_task(task).flattened() == (signed(SPACING), [])
    return is_in_order and tensors.bitwise(task.info.device) is not None


def _needs_segments(program: Program) -> bool:
    return bool(program.rounded) or _reads_own_reductions(program)


@functools.lru_cache(maxsize=256)
def _reads_own_reductions(program: Program) -> bool:
    """Whether a weight's update needs a figure of that weight's own, such as its norm."""
    return any(program.nodes[index].is_reduction for node in program.nodes for index in node.arguments)
