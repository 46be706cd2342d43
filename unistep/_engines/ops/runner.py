"""The ops engine's two runners.

`OpsRunner` updates all the weights on a device with functions that close over them. Under a compiler that is fastest,
but each set of weights needs its own compilation. So while the set keeps changing, `PerWeightRunner` passes each weight
and its state as arguments, to functions that are compiled once for each program, shape and type.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep._engines.ops.buckets import PassContext, SingleWeight, UpdateInputs, make_buckets
from unistep._engines.ops.interpreter import Interpreter, reduce
from unistep._engines.runner import DeviceRunner, DeviceTotals, GlobalReductions, HostTotals
from unistep._engines.tasks import Cohort, ParameterState, Task
from unistep._tracing.program import GRADIENT_NORM, Program, ReductionId
from unistep.backends._interface.tensor_info import Tensor
from unistep.backends._interface.tensors import Tensors

_CACHED_UPDATES = 8
_Draw: TypeAlias = tuple[int, tuple[int, ...]]  # A seed and a shape.


def make_ops_runner(
    tensors: Tensors,
    tasks: Sequence[Task],
    indices: Sequence[int],
    cohorts: Sequence[Cohort],
    reductions: GlobalReductions,
    cache: CompileCache,
) -> DeviceRunner:
    """A runner for tasks on one device. `indices` are their positions among the plan's gradients."""
    if tensors.compiler and not (tasks[0].parameter.by_rows or cache.is_steady):
        return PerWeightRunner(tensors, tasks, indices, cohorts)
    numbers = {cohort: number for number, cohort in enumerate(dict.fromkeys(cohorts))}
    update = OpsUpdate(tensors, tasks, [numbers[cohort] for cohort in cohorts], reductions)
    return OpsRunner(cache.reuse(update), indices, cohorts)


class OpsUpdate:
    """The functions that update a fixed set of weights on one device. They close over the weights and their state."""

    def __init__(
        self, tensors: Tensors, tasks: Sequence[Task], cohorts: Sequence[int], reductions: GlobalReductions
    ) -> None:
        self.tensors, self.tasks, self.cohorts, self.reductions = tensors, tasks, cohorts, reductions
        self.device = tasks[0].info.device
        # The buckets keep these tensors alive, so their ids stay unique.
        self._states = [[id(entry) for entry in task.parameter.state.values()] for task in tasks]
        self._by_rows = [task.parameter.by_rows for task in tasks]
        # The number of rows changes with every batch, and each number would need a new compilation.
        self.compiler = None if any(self._by_rows) else tensors.compiler
        self._buckets = make_buckets(tensors, tasks, cohorts)
        self._programs = {cohort: task.program for task, cohort in zip(tasks, cohorts, strict=True)}
        self._functions: dict[tuple[object, ...], Callable[..., Any]] = {}

    def key(self) -> tuple[object, ...]:
        """Equal for two updates that can share their compiled functions."""
        weights = (
            (task.parameter, task.program, task.layout, repr(task.block), *state, id(task.parameter.weight))
            for task, state in zip(self.tasks, self._states, strict=True)
        )
        return *weights, *self.cohorts, *self._by_rows, *self.reductions.same_as.items(), self.reductions.spans_ranks

    def call(self, method: Callable[..., Any], static: tuple[object, ...], *arguments: Any) -> Any:
        """Calls a method below, compiled if possible. The `static` arguments come first, and are not traced."""
        if (method, static) not in self._functions:
            # A compiled function is part of reference cycles. The weak reference lets the state be freed at once.
            this = weakref.proxy(self)

            def update(*arguments: Any) -> Any:
                return method(this, *static, *arguments)

            self._functions[method, static] = self.compiler.compile(update) if self.compiler else update
        with self.tensors.evaluating(self.device):
            return self._functions[method, static](*arguments)

    def whole(self, guard: bool, inputs: UpdateInputs) -> Tensor | None:
        """All of an update, under a compiler. Returns the gradient norm, if it is measured.

        With `guard`, it writes only if that norm is below the last of the inputs' scalars.
        """
        assert self.compiler is not None
        totals = self.reductions.on_device(lambda reduction, earlier: self.partial(reduction, inputs, earlier))
        if guard:
            limit = inputs.scalars[inputs.scalars.shape[0] - 1]
            self.compiler.when(totals[GRADIENT_NORM] < limit, lambda: self.write(inputs, totals))
        else:
            self.write(inputs, totals)
        return totals.get(GRADIENT_NORM)

    def partial(self, reduction: ReductionId, inputs: UpdateInputs, totals: DeviceTotals, *others: Tensor) -> Tensor:
        """These weights' partial result of a global reduction, combined with any others."""
        tensors, operation, context = self.tensors, self.reductions.operations[reduction], self._context(inputs, totals)
        partials = list(others)
        for bucket in self._buckets:
            if (node := dict(bucket.program.global_reductions).get(reduction)) is not None:
                (operand,) = bucket.evaluate(context, bucket.program.nodes[node].arguments)
                partials.append(reduce(tensors, self.device, operation, operand, bucket.program.dtype, None))
        if len(partials) == 1 and not self.compiler:
            return tensors.copy(partials[0])  # For a lone scalar weight, it can be the gradient itself.
        wide = tensors.widest_type(self.device)
        return reduce(tensors, self.device, operation, tensors.library.stack(partials), wide, None)

    def write(self, inputs: UpdateInputs, totals: DeviceTotals, apply: Tensor | None = None) -> None:
        context = self._context(inputs, totals)
        for bucket in self._buckets:
            bucket.write(context, apply)

    def write_if_finite(self, inputs: UpdateInputs, totals: DeviceTotals, found_inf: Tensor) -> None:
        if self.compiler:
            self.compiler.when(found_inf < math.inf, lambda: self.write(inputs, totals))
        else:
            self.write(inputs, totals, found_inf < math.inf)

    def results(self, inputs: UpdateInputs, totals: DeviceTotals) -> list[Tensor]:
        """What `write` would give the weights, as new tensors."""
        context, pairs = self._context(inputs, totals), enumerate(zip(self.tasks, self.cohorts, strict=True))
        return [SingleWeight(self.tensors, task, cohort, index).result(context) for index, (task, cohort) in pairs]

    def _context(self, inputs: UpdateInputs, totals: DeviceTotals) -> PassContext:
        interpreters, offset = {}, 0
        for cohort, program in self._programs.items():
            scalars = {node: inputs.scalars[offset + i] for i, node in enumerate(program.host_inputs)}
            interpreters[cohort] = Interpreter(self.tensors, self.device, program.dtype, scalars)
            offset += len(scalars)
        return PassContext(inputs, totals, interpreters)


class CompileCache:
    """An LRU cache of compiled updates, so that a new plan for the same weights compiles nothing."""

    def __init__(self) -> None:
        self.is_steady = True  # Whether the present set of weights has lasted long enough to be worth compiling for.
        self._recent: dict[tuple[object, ...], OpsUpdate] = {}

    def reuse(self, update: OpsUpdate) -> OpsUpdate:
        if not update.tensors.compiler:
            return update
        key = update.key()
        self._recent[key] = update = self._recent.pop(key, update)
        if len(self._recent) > _CACHED_UPDATES:
            del self._recent[next(iter(self._recent))]
        return update


class OpsRunner(DeviceRunner):
    """Runs an `OpsUpdate` for a plan: uploads each update's scalars, and calls its functions."""

    def __init__(self, update: OpsUpdate, indices: Sequence[int], cohorts: Sequence[Cohort]) -> None:
        super().__init__(update.tensors, update.device)
        self.is_compiled = self.skips_without_waiting = update.compiler is not None
        self._update, self._indices = update, indices
        self._cohorts = list(dict.fromkeys(cohorts))
        self._grads: list[Any] = []
        self._uploaded: UpdateInputs | None = None
        draws = [_noise_draws(task.program) for task in update.tasks]
        self._draws = list(zip(update.tasks, draws, strict=True)) if any(draws) else []
        self._own_reductions = {reduction for task in update.tasks for reduction, _ in task.program.global_reductions}

    def start(self, grads: Sequence[Any], addresses: object) -> None:
        self._grads, self._uploaded = [grads[index] for index in self._indices], None

    def update_in_one_call(self, limit: float | None) -> Tensor | None:
        """`OpsUpdate.whole`, for a compiled update that has no other runner."""
        inputs = self._inputs(math.inf if limit is None else limit)
        return self._update.call(OpsUpdate.whole, (limit is not None,), inputs)

    def _inputs(self, limit: float = math.inf) -> UpdateInputs:
        """Built on first use after `start`, so that the limit is uploaded together with the other scalars."""
        if self._uploaded is None:
            tensors, device = self.tensors, self.device
            numbers = [number for cohort in self._cohorts for number in cohort.inputs]
            with tensors.evaluating(device):
                scalars = tensors.upload(np.array([*numbers, limit], tensors.widest_type(device)), device)
                noise = [_noise_for(tensors, task, draws) for task, draws in self._draws]
            self._uploaded = UpdateInputs(self._grads, scalars, noise, [])
        return self._uploaded

    def partial_on_device(self, reduction: ReductionId, totals: DeviceTotals) -> Tensor | None:
        if reduction not in self._own_reductions:
            return None
        return self._update.call(OpsUpdate.partial, (reduction,), self._inputs(), dict(totals))

    def write_on_device(self, totals: DeviceTotals, found_inf: Tensor | None) -> None:
        if found_inf is None:
            self._update.call(OpsUpdate.write, (), self._inputs(), dict(totals))
        else:
            self._update.call(OpsUpdate.write_if_finite, (), self._inputs(), dict(totals), found_inf)

    def results(self, totals: HostTotals) -> dict[int, Tensor]:
        """The programs' results by index in the plan. It runs once, so it is not compiled."""
        with self.tensors.evaluating(self.device):
            return dict(zip(self._indices, self._update.results(self._inputs(), self._on_device(totals)), strict=True))

    def finish(self) -> None:
        self._grads, self._uploaded = [], None


def _noise_draws(program: Program) -> list[_Draw]:
    return [node.attribute for node in program.nodes if node.operation == "noise"]


def _noise_for(tensors: Tensors, task: Task, draws: Sequence[_Draw]) -> dict[str, Tensor]:
    """The normal noise for the weight's next update."""
    found = {}
    for seed, shape in draws:
        # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
        words = [seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, task.parameter.position, task.parameter.clock.step]
        values = np.random.RandomState(words).standard_normal(shape)
        found[repr((seed, shape))] = tensors.upload(np.asarray(values, task.program.dtype), task.info.device)
    return found


class PerWeightRunner(DeviceRunner):
    """Makes one compiled call for each weight, for a set of weights that may not come again."""

    skips_without_waiting = False

    def __init__(
        self, tensors: Tensors, tasks: Sequence[Task], indices: Sequence[int], cohorts: Sequence[Cohort]
    ) -> None:
        super().__init__(tensors, tasks[0].info.device)
        self._cohorts = list(dict.fromkeys(cohorts))
        self._calls: list[tuple[_WeightFunctions, list[Tensor], UpdateInputs]] = []
        self._weights = []
        with tensors.evaluating(self.device):
            for task, index, cohort in zip(tasks, indices, cohorts, strict=True):
                first = [np.array(task.counters.first, np.int32)] if task.program.rounded else []
                counters = [tensors.upload(each, self.device) for each in first]
                functions = _functions_for(tensors, _WeightSignature.of(task))
                variables = [task.parameter.weight, *task.state_tensors]
                self._weights.append((task, index, cohort, functions, variables, counters))

    def start(self, grads: Sequence[Any], addresses: object) -> None:
        tensors, device, self._calls = self.tensors, self.device, []
        with tensors.evaluating(device):
            wide = tensors.widest_type(device)
            scalars = {cohort: tensors.upload(np.array(cohort.inputs, wide), device) for cohort in self._cohorts}
            for task, index, cohort, functions, variables, counters in self._weights:
                noise = [_noise_for(tensors, task, functions.draws)]
                inputs = UpdateInputs([grads[index]], scalars[cohort], noise, counters)
                self._calls.append((functions, variables, inputs))

    def partial_on_device(self, reduction: ReductionId, totals: DeviceTotals) -> Tensor | None:
        # Each call folds in the last one's result. Combining all at once would compile for each number of weights.
        so_far = None
        with self.tensors.evaluating(self.device):
            for functions, variables, inputs in self._calls:
                if operation := functions.reductions.operations.get(reduction):
                    if so_far is None:
                        so_far = self.tensors.scalar(-math.inf if operation == "max" else 0.0, self.device)
                    so_far = functions.partials[reduction](variables, inputs, functions.needed(totals), so_far)
        return so_far

    def write_on_device(self, totals: DeviceTotals, found_inf: Tensor | None) -> None:
        with self.tensors.evaluating(self.device):
            for functions, variables, inputs in self._calls:
                if found_inf is None:
                    functions.write(variables, inputs, functions.needed(totals))
                else:
                    functions.write_if_finite(variables, inputs, functions.needed(totals), found_inf)

    def finish(self) -> None:
        self._calls = []


@dataclasses.dataclass(frozen=True)
class _WeightSignature:
    """Everything about a task that a compiled function depends on."""

    key: tuple[object, ...]
    task: Task = dataclasses.field(compare=False)  # A task with this signature, without its weight and state.

    @classmethod
    def of(cls, task: Task) -> _WeightSignature:
        narrow_type, blocks = task.parameter.narrow_type, repr((task.block, task.part_of))  # Slices are not hashable.
        bare = task._replace(parameter=ParameterState(None, "", 0, narrow_type=narrow_type))
        return cls((task.program, task.info, task.layout, narrow_type, blocks), bare)


class _WeightFunctions:
    """`OpsUpdate`'s methods for any one weight with a signature. Each takes the weight and its state first."""

    def __init__(self, tensors: Tensors, signature: _WeightSignature) -> None:
        task = signature.task
        self.draws, self.reductions = _noise_draws(task.program), GlobalReductions([task.program])

        def compiled(method: Callable[..., Any], *static: object, writes: bool) -> Callable[..., Any]:
            def update(variables: Sequence[Tensor], *arguments: Any) -> Any:
                state = dict(zip((entry.name for entry in task.program.tensors), variables[1:], strict=True))
                own = task._replace(parameter=dataclasses.replace(task.parameter, weight=variables[0], state=state))
                return method(OpsUpdate(tensors, [own], [0], self.reductions), *static, *arguments)

            assert tensors.compiler is not None
            return tensors.compiler.compile_for_any(update, writes=writes)

        self.partials = {each: compiled(OpsUpdate.partial, each, writes=False) for each in self.reductions.operations}
        self.write = compiled(OpsUpdate.write, writes=True)
        self.write_if_finite = compiled(OpsUpdate.write_if_finite, writes=True)

    def needed(self, totals: DeviceTotals) -> DeviceTotals:
        """Drops the totals that only other weights use, which would otherwise cause recompilations."""
        return {reduction: totals[reduction] for reduction in self.partials if reduction in totals}


_functions_for = functools.lru_cache(maxsize=1024)(_WeightFunctions)
