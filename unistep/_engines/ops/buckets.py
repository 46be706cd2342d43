"""The weights for which the ops engine evaluates a program at once: a single one, or many small ones, flattened.

Flattening makes each of the program's operations one launch for a whole bucket, and not one for each weight.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._engines.bfloat16 import SPACING, signed
from unistep._engines.ops.interpreter import Interpreter, OpsRounder, as_reals, script
from unistep._engines.runner import DeviceTotals
from unistep._engines.tasks import Task, weight_ranges
from unistep._tracing.graph import Node
from unistep._tracing.program import Program
from unistep.backends._interface.tensor_info import PART_TYPE, Tensor, overlapping
from unistep.backends._interface.tensor_parts import MultiTensorOps
from unistep.backends._interface.tensors import Tensors

_MAY_BE_VIEWS = frozenset({"weight", "grad", "state", "reshape", "transpose", "broadcast"})


class UpdateInputs(NamedTuple):
    """What changes from one update to the next. Under a compiler, these are the function's arguments."""

    grads: Sequence[Any]  # A tensor, or (rows, values) for a weight that is updated by rows.
    scalars: Tensor  # The host inputs of all cohorts, concatenated.
    noise: Sequence[Mapping[str, Tensor]]
    first_counter: Sequence[Tensor]  # A lone weight's first rounding counter, if one function serves many positions.


class PassContext(NamedTuple):
    """What every bucket reads in one pass."""

    inputs: UpdateInputs
    totals: DeviceTotals
    interpreters: Mapping[int, Interpreter]  # By cohort.


class WeightBucket(abc.ABC):
    """One or more weights of a cohort, for which the program is evaluated at once."""

    def __init__(self, tensors: Tensors, task: Task, cohort: int) -> None:
        """`task` is that of its first weight."""
        self.tensors, self.task, self.program, self.cohort = tensors, task, task.program, cohort

    @abc.abstractmethod
    def evaluate(self, context: PassContext, outputs: tuple[int, ...]) -> list[Tensor]:
        """The values of some nodes of the program."""

    @abc.abstractmethod
    def write(self, context: PassContext, apply: Tensor | None) -> None:
        """Updates the weights and their state. If `apply` is a false scalar, they are assigned their old values."""

    def _rounder(self, context: PassContext) -> OpsRounder:
        return context.interpreters[self.cohort].rounder(self.program)

    def _readable(self, context: PassContext, name: str | None, held: Tensor) -> Tensor:
        """A state entry, or the weight if `name` is None, in a floating-point type."""
        return self._rounder(context).widened(held) if name in self.program.rounded else held

    def _round(self, context: PassContext, values: dict[str | None, Tensor], counters: Tensor) -> None:
        """Call it after choosing old or new values: not every `where` takes int16, and old values round exactly."""
        names = self.program.rounded
        bits = self._rounder(context).rounded([values[name] for name in names], counters)
        values.update(zip(names, bits, strict=True))

    def _stored(self, value: Tensor, storage: str) -> Tensor:
        if storage in PART_TYPE:
            return self.tensors.from_pairs(value)
        return value if storage == self.program.dtype else self.tensors.cast(value, storage)


class SingleWeight(WeightBucket):
    """One weight, a block of it, or the rows that its sparse gradient touches."""

    def __init__(self, tensors: Tensors, task: Task, cohort: int, index: int) -> None:
        super().__init__(tensors, task, cohort)
        self._index, self._state, self._by_rows = index, dict(task.parameter.state), task.parameter.by_rows

    def evaluate(self, context: PassContext, outputs: tuple[int, ...]) -> list[Tensor]:
        tensors, task, program = self.tensors, self.task, self.program
        rows, grad = self._rows_and_grad(context)

        def read(node: Node) -> Tensor:
            if node.operation == "total":
                return context.totals[node.attribute]
            if node.operation == "noise":
                return context.inputs.noise[self._index][repr(node.attribute)]
            if node.operation == "grad":
                source = tensors.read_block(grad, task.block) if task.block and rows is None else grad
                storage = task.gradient_info.dtype
            else:
                name = node.attribute if node.operation == "state" else None
                source = self._readable(context, name, self._current(name, rows))
                storage = program.dtype if node.operation == "state" else task.info.dtype
            value = as_reals(tensors, source, storage, program.dtype)
            needs_torch_layout = program.not_elementwise and node.attribute not in program.own_shaped
            return tensors.to_torch_layout(value, task.layout) if needs_torch_layout else value

        # An elementwise program gives the same result in any layout, so it keeps the weight's own.
        shape = task.layout.shape if program.not_elementwise else task.state_shape
        shape = shape if rows is None else (rows.shape[0], *shape[1:])
        return context.interpreters[self.cohort].run(script(program.nodes, outputs), read, shape)

    def write(self, context: PassContext, apply: Tensor | None) -> None:
        tensors, task, program, (rows, _) = self.tensors, self.task, self.program, self._rows_and_grad(context)
        if 0 in (task.info.shape if rows is None else tuple(rows.shape)):
            return
        weight, *entries = self._results(context, program.outputs)
        values: dict[str | None, Tensor] = {None: self._to_stored_form(weight, task.info.dtype, rows)}
        for entry, value in zip(program.tensors, entries, strict=True):
            values[entry.name] = self._to_stored_form(value, program.dtype, rows) if entry.shape is None else value
        for name in values if apply is not None else ():
            old = tensors.detach(self._readable(context, name, self._current(name, rows)))
            values[name] = tensors.library.where(apply, values[name], old)
        if program.rounded:
            own_rows = None if rows is None else self._in_state(rows)
            counters = self._rounder(context).counters(task.counters, own_rows, *context.inputs.first_counter)
            self._round(context, values, counters)
        for name, value in values.items():
            target = task.parameter.weight if name is None else self._state[name]
            if rows is None:
                tensors.put(target, task.block if name is None else (), value)
            else:
                tensors.sparse.assign_rows(target, rows if name is None else self._in_state(rows), value)

    def result(self, context: PassContext) -> Tensor:
        """What `write` would give the weight, as a new tensor."""
        return self._to_stored_form(self._results(context, (self.program.result,))[0], self.task.info.dtype, None)

    def _rows_and_grad(self, context: PassContext) -> tuple[Tensor | None, Tensor]:
        grad = context.inputs.grads[self._index]
        return (grad[0], grad[1]) if self._by_rows else (None, grad)

    def _current(self, name: str | None, rows: Tensor | None) -> Tensor:
        """The part to update of a state entry, or of the weight if `name` is None."""
        tensors, weight, block = self.tensors, self.task.parameter.weight, self.task.block
        if name is not None:
            entry = self._state[name]
            return entry if rows is None else tensors.sparse.take_rows(entry, self._in_state(rows))
        if rows is not None:
            return tensors.sparse.take_rows(weight, rows)
        return tensors.read_block(weight, block) if block else weight

    def _in_state(self, rows: Tensor) -> Tensor:
        """Converts indices of the weight's rows to indices in the state, which covers only the task's block."""
        return rows - self.task.block[0].start if self.task.block else rows

    def _results(self, context: PassContext, outputs: tuple[int, ...]) -> list[Tensor]:
        """As `evaluate`, but copies any result that may be a view of an input, which an earlier write would change."""
        return [
            self.tensors.copy(value) if self.program.nodes[index].operation in _MAY_BE_VIEWS else value
            for index, value in zip(outputs, self.evaluate(context, outputs), strict=True)
        ]

    def _to_stored_form(self, value: Tensor, storage: str, rows: Tensor | None) -> Tensor:
        if self.program.not_elementwise and rows is None:
            value = self.tensors.from_torch_layout(value, self.task.layout)
        return self._stored(value, storage)


class FlatBucket(WeightBucket):
    """Small whole weights with an elementwise program, which are concatenated, updated and copied back."""

    def __init__(self, tensors: Tensors, multi_tensor: MultiTensorOps, tasks: Mapping[int, Task], cohort: int) -> None:
        super().__init__(tensors, next(iter(tasks.values())), cohort)
        self._multi_tensor, self._indices = multi_tensor, list(tasks)
        self._targets: dict[str | None, list[Tensor]] = {None: [task.parameter.weight for task in tasks.values()]}
        for entry in self.program.tensors:
            self._targets[entry.name] = [task.parameter.state[entry.name] for task in tasks.values()]
        sizes = [math.prod(task.state_shape) for task in tasks.values()]
        self._shape = (sum(sizes),)
        with tensors.evaluating(self.task.info.device):
            self._segments = multi_tensor.segments(sizes) if _needs_segments(self.program) else None
            if self.program.rounded:
                starts = zip(tasks.values(), itertools.accumulate(sizes, initial=0), strict=False)
                offsets = [signed(task.counters.first - start * SPACING) for task, start in starts]
                self._offsets = tensors.upload(np.array(offsets, np.int32), self.task.info.device)

    def evaluate(self, context: PassContext, outputs: tuple[int, ...]) -> list[Tensor]:
        return self._evaluate(context, outputs, {})

    def write(self, context: PassContext, apply: Tensor | None) -> None:
        library, multi_tensor, storage = self.tensors.library, self._multi_tensor, self.task.info.dtype
        flattened: dict[str | None, Tensor] = {}
        weight, *entries = self._evaluate(context, self.program.outputs, flattened)
        weight = self._stored(library.reshape(weight, (-1, 2)) if storage in PART_TYPE else weight, storage)
        values = dict(zip(self._targets, (weight, *entries), strict=True))
        for name, targets in self._targets.items() if apply is not None else ():
            old = flattened[name] if name in flattened else self._readable(context, name, multi_tensor.flatten(targets))
            values[name] = library.where(apply, values[name], old)
        if self.program.rounded:
            assert self._segments is not None
            counters = self._rounder(context).counters_of_bucket(self._segments, self._offsets, *self._shape)
            self._round(context, values, counters)
        for name, targets in self._targets.items():
            multi_tensor.unflatten_into(values[name], targets)

    def _evaluate(
        self, context: PassContext, outputs: tuple[int, ...], flattened: dict[str | None, Tensor]
    ) -> list[Tensor]:
        """Keeps the flattened weights and state in `flattened`, for reuse."""
        tensors, task, program = self.tensors, self.task, self.program

        def read(node: Node) -> Tensor:
            if node.operation == "total":
                return context.totals[node.attribute]
            if node.operation == "grad":
                flat = self._multi_tensor.flatten([context.inputs.grads[index] for index in self._indices])
                storage = task.gradient_info.dtype
            else:
                name = node.attribute if node.operation == "state" else None
                flat = flattened[name] = self._readable(context, name, self._multi_tensor.flatten(self._targets[name]))
                storage = task.info.dtype if name is None else program.dtype
            reals = as_reals(tensors, flat, storage, program.dtype)
            return tensors.library.reshape(reals, self._shape) if storage in PART_TYPE else reals

        segments = self._segments if _reads_own_reductions(program) else None
        return context.interpreters[self.cohort].run(script(program.nodes, outputs), read, self._shape, segments)


def make_buckets(tensors: Tensors, tasks: Sequence[Task], cohorts: Sequence[int]) -> list[WeightBucket]:
    """Groups tasks into buckets, in the order of their first weights. Without multi-tensor operations each is alone."""
    buckets: dict[int, WeightBucket] = {}
    if multi_tensor := tensors.multi_tensor(tasks[0].info.device):
        # Weights that share memory are updated one after the other, each from the result of the last.
        shared, alike = overlapping(weight_ranges(tasks)), defaultdict(list)
        for index, task in enumerate(tasks):
            if index not in shared and _can_flatten(tensors, multi_tensor, task):
                alike[cohorts[index], task.gradient_info.dtype].append((index, math.prod(task.state_shape)))
        for (cohort, _), sized in alike.items():
            for group in multi_tensor.buckets(sized):
                if len(group) > 1:
                    members = {index: tasks[index] for index in group}
                    buckets |= dict.fromkeys(group, FlatBucket(tensors, multi_tensor, members, cohort))
    by_task = (buckets.get(i) or SingleWeight(tensors, task, cohorts[i], i) for i, task in enumerate(tasks))
    return list(dict.fromkeys(by_task))


def _can_flatten(tensors: Tensors, multi_tensor: MultiTensorOps, task: Task) -> bool:
    program, device = task.program, task.info.device
    if task.block or task.parameter.by_rows or program.not_elementwise:
        return False
    if program.rounded and not (task.counters.flattened() == (signed(SPACING), []) and tensors.bitwise(device)):
        return False
    return (multi_tensor.has_segments or not _needs_segments(program)) and multi_tensor.accepts(task.parameter.weight)


def _needs_segments(program: Program) -> bool:
    return bool(program.rounded) or _reads_own_reductions(program)


@functools.lru_cache(maxsize=256)
def _reads_own_reductions(program: Program) -> bool:
    """Whether the update of a weight needs a reduction over that weight alone, such as its norm."""
    return any(program.nodes[index].is_reduction for node in program.nodes for index in node.arguments)
