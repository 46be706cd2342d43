"""The ops engine: any program, on any device, with the framework's operations and under its compiler."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep._engines.device import DeviceRunner
from unistep._engines.interpreter import Interpreter, reduce
from unistep._engines.sites import Sites
from unistep._engines.slots import Cohort, Task
from unistep._engines.units import Inputs, Single, Turn, Unit, units_of
from unistep._tracing.program import GRADIENT_NORM, Program, Site
from unistep.backends._interface.tensors import Tensor, Tensors

_KEPT_COMPILATIONS = 8
Draw: TypeAlias = tuple[int, tuple[int, ...]]  # A seed and a shape.


class Work:
    """The fixed part of an update: some weights on one device, their state and their programs."""

    def __init__(self, tensors: Tensors, tasks: Sequence[Task], cohorts: Sequence[int], sites: Sites) -> None:
        self.tensors, self.tasks, self.cohorts, self.sites = tensors, tasks, cohorts, sites
        self.device = tasks[0].info.device
        self._states = [[id(entry) for entry in task.slot.state.values()] for task in tasks]  # The units hold them.
        self._by_rows = [task.slot.by_rows for task in tasks]
        # The number of rows changes with every batch, and each number would be compiled afresh.
        self.is_compiled = bool(tensors.compiler) and not any(self._by_rows)
        self._units = units_of(tensors, tasks, cohorts)
        self._programs = {cohort: task.program for task, cohort in zip(tasks, cohorts, strict=True)}
        self._functions: dict[tuple[str, object], Callable[..., Any]] = {}

    def key(self) -> tuple[object, ...]:
        """Equal for two pieces of work that one compiled function can do."""
        weights = (
            (task.slot, task.program, task.layout, repr(task.block), *state, id(task.slot.weight))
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

            self._functions[method, option] = self.tensors.compiler.compile(update) if self.is_compiled else update
        with self.tensors.evaluating(self.device):
            return self._functions[method, option](*arguments)

    def whole(self, guard: bool, inputs: Inputs) -> Tensor | None:
        """All of an update, for a compiler. Gives the norm of the gradients, if it is measured.

        The last of the scalars is the guard's limit.
        """
        totals: dict[Site, Tensor] = {}
        for site in self.sites.operations:
            twin = self.sites.same_as.get(site)
            totals[site] = self.share(site, inputs, totals) if twin is None else totals[twin]
        if guard:
            limit = inputs.scalars[inputs.scalars.shape[0] - 1]
            self.tensors.compiler.when(totals[GRADIENT_NORM] < limit, lambda: self.write(None, inputs, totals))
        else:
            self.write(None, inputs, totals)
        return totals.get(GRADIENT_NORM)

    def share(self, site: Site, inputs: Inputs, totals: Mapping[Site, Tensor]) -> Tensor:
        """These weights' part of a reduction across all weights."""
        tensors, operation, turn = self.tensors, self.sites.operations[site], self._turn(inputs, totals)

        def of(unit: Unit, node: int) -> Tensor:
            (operand,) = unit.evaluate(turn, unit.program.nodes[node].arguments)
            return reduce(tensors, self.device, operation, operand, unit.program.dtype, None)

        shares = [of(unit, node) for unit in self._units for each, node in unit.program.sites if each == site]
        if len(shares) == 1 and not self.is_compiled:
            return tensors.copy(shares[0])  # That of a lone scalar can be the gradient itself.
        wide = tensors.widest_type(self.device)
        return reduce(tensors, self.device, operation, tensors.library.stack(shares), wide, None)

    def write(self, _: None, inputs: Inputs, totals: Mapping[Site, Tensor], go: Tensor | None = None) -> None:
        turn = self._turn(inputs, totals)
        for unit in self._units:
            unit.write(turn, go)

    def write_if_finite(self, _: None, inputs: Inputs, totals: Mapping[Site, Tensor], gate: Tensor) -> None:
        if self.is_compiled:
            self.tensors.compiler.when(gate < math.inf, lambda: self.write(None, inputs, totals))
        else:
            self.write(None, inputs, totals, gate < math.inf)

    def results(self, inputs: Inputs, totals: Mapping[Site, Tensor]) -> list[Tensor]:
        """What `write` would give the weights, as new tensors."""
        turn, places = self._turn(inputs, totals), enumerate(zip(self.tasks, self.cohorts, strict=True))
        return [Single(self.tensors, task, cohort, index).result(turn) for index, (task, cohort) in places]

    def _turn(self, inputs: Inputs, totals: Mapping[Site, Tensor]) -> Turn:
        interpreters, offset = {}, 0
        for cohort, program in self._programs.items():
            scalars = {node: inputs.scalars[offset + i] for i, node in enumerate(program.host_inputs)}
            interpreters[cohort] = Interpreter(self.tensors, self.device, program.dtype, scalars)
            offset += len(scalars)
        return Turn(inputs, totals, interpreters)


class Compilations:
    """The most recent work, kept so that a new plan for the same weights compiles nothing."""

    def __init__(self) -> None:
        self.is_steady = True  # Whether the present set of weights is worth compiling for.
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
        self.is_compiled = self.gates_for_free = work.is_compiled
        self._work, self._indices = work, indices
        self._cohorts = list(dict.fromkeys(cohorts))
        self._grads: list[Any] = []
        self._made: Inputs | None = None
        draws = [noise_nodes(task.program) for task in work.tasks]
        self._draws = list(zip(work.tasks, draws, strict=True)) if any(draws) else []
        self._sites = {site for task in work.tasks for site, _ in task.program.sites}

    def start(self, grads: Sequence[Any], addresses: object) -> None:
        self._grads, self._made = [grads[index] for index in self._indices], None

    def whole(self, limit: float | None) -> Tensor | None:
        return self._work.call("whole", limit is not None, self._inputs(math.inf if limit is None else limit))

    def _inputs(self, limit: float = math.inf) -> Inputs:
        """Made at the first use after `start`, so that the limit goes up with the other numbers."""
        if self._made is None:
            tensors, device = self.tensors, self.device
            numbers = [number for cohort in self._cohorts for number in cohort.inputs]
            with tensors.evaluating(device):
                scalars = tensors.upload(np.array([*numbers, limit], tensors.widest_type(device)), device)
                noise = [noise_for(tensors, task, draws) for task, draws in self._draws]
            self._made = Inputs(self._grads, scalars, noise)
        return self._made

    def share_on_device(self, site: Site, totals: Mapping[Site, Tensor]) -> Tensor | None:
        return self._work.call("share", site, self._inputs(), dict(totals)) if site in self._sites else None

    def write_on_device(self, totals: Mapping[Site, Tensor], gate: Tensor | None) -> None:
        if gate is None:
            self._work.call("write", None, self._inputs(), dict(totals))
        else:
            self._work.call("write_if_finite", None, self._inputs(), dict(totals), gate)

    def results(self, totals: Mapping[Site, float]) -> dict[int, Tensor]:
        """The programs' results by index in the plan. It runs once, so compiling would only cost."""
        with self.tensors.evaluating(self.device):
            return dict(zip(self._indices, self._work.results(self._inputs(), self._on_device(totals)), strict=True))

    def finish(self) -> None:
        self._grads, self._made = [], None


def noise_nodes(program: Program) -> list[Draw]:
    return [node.attribute for node in program.nodes if node.operation == "noise"]


def noise_for(tensors: Tensors, task: Task, draws: Sequence[Draw]) -> dict[str, Tensor]:
    """For the weight's next update."""
    found = {}
    for seed, shape in draws:
        # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
        words = [seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, task.slot.position, task.slot.clock.step]
        values = np.random.RandomState(words).standard_normal(shape)
        found[repr((seed, shape))] = tensors.upload(np.asarray(values, task.program.dtype), task.info.device)
    return found
