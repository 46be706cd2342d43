"""The ops engine: any program, on any device, with the framework's operations and under its compiler."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._engines.device import DeviceRunner
from unistep._engines.interpreter import Interpreter, reduce, script
from unistep._engines.sites import Sites
from unistep._engines.slots import Cohort, Task
from unistep._engines.state import as_reals
from unistep._tracing.graph import Node
from unistep._tracing.program import GRADIENT_NORM, Site
from unistep.backends._tensors import PART_TYPE, Tensor, Tensors

_KEPT_COMPILATIONS = 8


class Inputs(NamedTuple):
    """What changes from one update to the next. Under a compiler, these are the function's arguments."""

    grads: Sequence[Any]  # A tensor, or (rows, values) for a weight that is updated by rows.
    scalars: Tensor  # The host's numbers for all cohorts, end to end.
    noise: Sequence[Mapping[str, Tensor]]


class Work:
    """The fixed part of an update: some weights on one device, their state and their programs."""

    def __init__(self, tensors: Tensors, tasks: Sequence[Task], cohorts: Sequence[int], sites: Sites) -> None:
        self.tensors, self.tasks, self.cohorts, self.sites = tensors, tasks, cohorts, sites
        self.device = tasks[0].info.device
        self._states = [dict(task.slot.state) for task in tasks]
        self._by_rows = [task.slot.by_rows for task in tasks]
        self._functions: dict[tuple[str, object], Callable[..., Any]] = {}

    def key(self) -> tuple[object, ...]:
        """Equal for two pieces of work that one compiled function can do."""
        weights = (
            (task.slot, task.program, task.layout, repr(task.block), *map(id, state.values()), id(task.slot.weight))
            for task, state in zip(self.tasks, self._states, strict=True)
        )
        return *weights, *self.cohorts, *self._by_rows, *self.sites.same_as.items(), self.sites.spans_ranks

    def call(self, method: str, option: object, *arguments: Any) -> Any:
        """Call a method below with a fixed first argument, compiled if that is possible."""
        if (method, option) not in self._functions:
            # A compiled function is full of reference cycles. Held weakly, the state can go at once.
            this = weakref.proxy(self)

            def update(*arguments: Any) -> Any:
                return getattr(this, method)(option, *arguments)

            # The number of rows changes with every batch, and each number would be compiled afresh.
            self._functions[method, option] = update if any(self._by_rows) else self.tensors.compile(update)
        with self.tensors.evaluating(self.device):
            return self._functions[method, option](*arguments)

    def whole(self, guard: bool, inputs: Inputs) -> Tensor | None:
        """All of an update, decided on the device. Gives the norm of the gradients, if it is measured."""
        totals: dict[Site, Tensor] = {}
        for site in self.sites.operations:
            twin = self.sites.same_as.get(site)
            totals[site] = self.share(site, inputs, totals) if twin is None else totals[twin]
        if guard:
            self.tensors.when(totals[GRADIENT_NORM] < math.inf, lambda: self.write(None, inputs, totals))
        else:
            self.write(None, inputs, totals)
        return totals.get(GRADIENT_NORM)

    def share(self, site: Site, inputs: Inputs, totals: Mapping[Site, Tensor]) -> Tensor:
        """These weights' part of a reduction across all weights."""
        evaluate = self._evaluator(inputs, totals)
        shares = [
            evaluate(index, (node,))[0]
            for index, task in enumerate(self.tasks)
            for each, node in task.program.sites
            if each == site
        ]
        tensors, wide = self.tensors, self.tensors.widest_type(self.device)
        return reduce(tensors, self.device, self.sites.operations[site], tensors.library.stack(shares), wide, None)

    def write(self, _: None, inputs: Inputs, totals: Mapping[Site, Tensor]) -> None:
        tensors, evaluate = self.tensors, self._evaluator(inputs, totals)
        for index, task in enumerate(self.tasks):
            program, rows = task.program, inputs.grads[index][0] if self._by_rows[index] else None
            if 0 in (task.info.shape if rows is None else tuple(rows.shape)):
                continue
            weight, *entries = self._own(task, evaluate(index, program.outputs))
            writes = [(task.slot.weight, task.block, rows, self._stored(task, weight, task.info.dtype, rows))]
            for entry, value in zip(program.tensors, entries, strict=True):
                stored = self._stored(task, value, program.dtype, rows) if entry.shape is None else value
                writes.append((self._states[index][entry.name], (), _in_state(task, rows), stored))
            for target, block, places, value in writes:
                tensors.put(target, block, value) if rows is None else tensors.assign_rows(target, places, value)

    def results(self, _: None, inputs: Inputs, totals: Mapping[Site, Tensor]) -> list[Tensor]:
        """What `write` would give the weights, as new tensors."""
        evaluate = self._evaluator(inputs, totals)
        values = (self._own(task, evaluate(i, (task.program.result,)))[0] for i, task in enumerate(self.tasks))
        return [self._stored(task, v, task.info.dtype, None) for task, v in zip(self.tasks, values, strict=True)]

    def _own(self, task: Task, values: list[Tensor]) -> list[Tensor]:
        """Copy the outputs that may be views of an input, which an earlier write would change."""
        nodes = task.program.nodes
        return [
            self.tensors.copy(value) if nodes[index].operation in _MAY_BE_VIEWS else value
            for index, value in zip(task.program.outputs, values, strict=False)
        ]

    def _stored(self, task: Task, value: Tensor, storage: str, rows: Tensor | None) -> Tensor:
        if task.program.not_elementwise and rows is None:
            value = self.tensors.from_torch_layout(value, task.layout)
        if storage in PART_TYPE:
            return self.tensors.from_pairs(value)
        return value if storage == task.program.dtype else self.tensors.cast(value, storage)

    def _evaluator(
        self, inputs: Inputs, totals: Mapping[Site, Tensor]
    ) -> Callable[[int, tuple[int, ...]], list[Tensor]]:
        """A function that gives some nodes of the program of the weight at an index."""
        tensors, interpreters, offset = self.tensors, {}, 0
        for task, cohort in zip(self.tasks, self.cohorts, strict=True):
            if cohort not in interpreters:
                scalars = {node: inputs.scalars[offset + i] for i, node in enumerate(task.program.host_inputs)}
                interpreters[cohort] = Interpreter(tensors, self.device, task.program.dtype, scalars)
                offset += len(scalars)

        def evaluate(index: int, outputs: tuple[int, ...]) -> list[Tensor]:
            task = self.tasks[index]
            program, layout = task.program, task.layout
            rows, grad = inputs.grads[index] if self._by_rows[index] else (None, inputs.grads[index])
            # An elementwise program gives the same result in any layout, so it keeps the weight's own.
            shape = layout.shape if program.not_elementwise else task.state_shape

            def own_block(whole: Tensor) -> Tensor:
                return tensors.read_block(whole, task.block) if task.block else whole

            def read(node: Node) -> Tensor:
                if node.operation == "total":
                    return totals[node.attribute]
                if node.operation == "noise":
                    return inputs.noise[index][repr(node.attribute)]
                if node.operation == "grad":
                    source, storage = grad if rows is not None else own_block(grad), task.gradient_info.dtype
                elif node.operation == "weight":
                    source, storage = task.slot.weight, task.info.dtype
                    source = own_block(source) if rows is None else tensors.take_rows(source, rows)
                else:
                    source, storage = self._states[index][node.attribute], program.dtype
                    source = source if rows is None else tensors.take_rows(source, _in_state(task, rows))
                value = as_reals(tensors, source, storage, program.dtype)
                moves = program.not_elementwise and node.attribute not in program.own_shaped
                return tensors.to_torch_layout(value, layout) if moves else value

            shape = shape if rows is None else (rows.shape[0], *shape[1:])
            return interpreters[self.cohorts[index]].run(script(program.nodes, outputs), read, shape)

        return evaluate


def _in_state(task: Task, rows: Tensor | None) -> Tensor:
    """Some of a weight's rows, counted as in the state of the task's block."""
    return rows - task.block[0].start if task.block and rows is not None else rows


_MAY_BE_VIEWS = frozenset({"weight", "grad", "state", "reshape", "transpose", "broadcast"})


class Compilations:
    """The most recent work, kept so that going back to a set of weights compiles nothing."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[object, ...], Work] = OrderedDict()

    def reuse(self, work: Work) -> Work:
        if not work.tensors.compiler:
            return work
        key = work.key()
        self._recent[key] = work = self._recent.pop(key, work)
        if len(self._recent) > _KEPT_COMPILATIONS:
            self._recent.popitem(last=False)
        return work


class OpsRunner(DeviceRunner):
    """Runs one device's `Work` for a plan."""

    def __init__(self, work: Work, indices: Sequence[int], cohorts: Sequence[Cohort]) -> None:
        super().__init__(work.tensors, work.device)
        self._work, self._indices = work, indices
        self._cohorts = list(dict.fromkeys(cohorts))
        self._inputs: Inputs | None = None
        self._draws = [[n.attribute for n in task.program.nodes if n.operation == "noise"] for task in work.tasks]
        self._sites = {site for task in work.tasks for site, _ in task.program.sites}

    def start(self, grads: Sequence[Any], addresses: object) -> None:
        work = self._work
        numbers = [number for cohort in self._cohorts for number in cohort.inputs]
        with work.tensors.evaluating(work.device):
            scalars = work.tensors.from_numpy(np.array(numbers, work.tensors.widest_type(work.device)), work.device)
            noise = (
                [
                    {repr(draw): self._noise(task, *draw) for draw in draws}
                    for task, draws in zip(work.tasks, self._draws, strict=True)
                ]
                if any(self._draws)
                else []
            )
        self._inputs = Inputs([grads[index] for index in self._indices], scalars, noise)

    def whole(self, sites: Sites, guard: bool) -> Tensor | None:
        return self._work.call("whole", guard, self._inputs)

    def share_on_device(self, site: Site, totals: Mapping[Site, Tensor]) -> Tensor | None:
        return self._work.call("share", site, self._inputs, totals) if site in self._sites else None

    def write_on_device(self, totals: Mapping[Site, Tensor], gate: Tensor | None) -> None:
        if gate is None or gate < math.inf:
            self._work.call("write", None, self._inputs, totals)

    def results(self, totals: Mapping[Site, float]) -> dict[int, Tensor]:
        """The programs' results by index in the plan. It runs once, so compiling would only cost."""
        assert self._inputs is not None
        with self._work.tensors.evaluating(self._work.device):
            return dict(
                zip(
                    self._indices,
                    self._work.results(None, self._inputs, self._on_device(totals)),
                    strict=True,
                )
            )

    def finish(self) -> None:
        self._inputs = None

    def _noise(self, task: Task, seed: int, shape: tuple[int, ...]) -> Tensor:
        # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
        words = [seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, task.slot.position, task.slot.clock.step]
        values = np.random.RandomState(words).standard_normal(shape)
        return self._work.tensors.from_numpy(np.asarray(values, task.program.dtype), self._work.device)
