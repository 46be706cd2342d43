"""Tells whether an update would overflow a weight or its state, before anything is written.

The guard reads the gradients' norm anyway, so comparing it with a `NormLimit` costs no pass over memory. The limit
comes from running each program on the host, on weights of one element, with gradients of every size. It is cautious,
so a norm beyond it does not skip the update, but calls for a `DryRun`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import gt, lt
from typing import Any

import numpy as np

from unistep._engines.dispatch import make_runners
from unistep._engines.ops.runner import CompileCache
from unistep._engines.runner import GlobalReductions
from unistep._engines.tasks import Cohort, Order, Task
from unistep._tracing.graph import Node, ancestors
from unistep._tracing.program import GRADIENT_NORM, Program, ReductionId
from unistep._tracing.value import Level
from unistep.backends._interface.tensors import Array, TensorInfo, Tensors

LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    "float32": float(np.finfo(np.float32).max),
    "float64": float(np.finfo(np.float64).max),
}
_MARGIN = 64  # For what the probe leaves out: a longer history, other weights, and some drift of the host's numbers.
_DRIFT = 2.0  # The factor by which one of those can move before the probe runs again.
_UPDATES = 3
_STARTS = np.array([0.0, 0.0, 0.5, 0.5])[:, None]  # Of the state, with the gradients' signs below.
_SIGNS = np.array([1.0, -1.0, 1.0, -1.0])[:, None]
_WARY_UPDATES = 100  # Momentum carries a huge gradient on into this many updates, whose own gradients are ordinary.
_AFTER_ALL = sys.maxsize  # Sorts a dry run's global reductions behind the program's own.

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sum", "max", "broadcast", "reshape", "transpose", "round"), np.asarray),
    "norm": np.abs,
    "matmul": np.multiply,
    "where": np.where,
}


class NormLimit:
    """The norm below which an update cannot overflow. It is probed again when the host's scalars drift."""

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self._cohorts, self._limit, self._wary = cohorts, math.inf, 0
        self._low: list[float] | None = None  # For each number, the range in which the limit holds.
        self._high: list[float] = []

    def read(self) -> float:
        """Call it once the cohorts have been evaluated. It is 0 while every update needs a dry run."""
        cohorts, low = self._cohorts, self._low
        numbers = cohorts[0].inputs if len(cohorts) == 1 else [number for each in cohorts for number in each.inputs]
        if low is None or any(map(lt, numbers, low)) or any(map(gt, numbers, self._high)):
            self._probe(np.array(numbers))
        return 0.0 if self._wary else self._limit

    def note_applied(self, norm: float) -> None:
        """An update has been applied after a dry run."""
        self._wary = _WARY_UPDATES if norm >= self._limit else max(self._wary - 1, 0)

    def _probe(self, numbers: Array) -> None:
        by_program = defaultdict(list)
        for cohort in self._cohorts:
            by_program[cohort.program].append(cohort.inputs)
        limit = min(self._limit, *(safe_norm(program, inputs) for program, inputs in by_program.items()))
        # The ranges only grow, so a rate that goes in cycles is probed in the first alone.
        with np.errstate(all="ignore"):
            ends = numbers * _DRIFT, numbers / _DRIFT
        low = np.fmin(np.fmin(*ends), self._low or math.inf)
        high = np.fmax(np.fmax(*ends), self._high or -math.inf)
        self._limit, self._high, self._low = limit, high.tolist(), low.tolist()


def safe_norm(program: Program, inputs: Sequence[Sequence[float]]) -> float:
    """The limit for a program that measures the norm, under any of these sets of its host inputs. It can be inf."""
    top = math.frexp(LARGEST[program.dtype])[1]
    exponents = np.arange(-8, top) if top < 256 else np.r_[-8:128, 128:top:4, top - 1]
    sizes = np.ldexp(1.0, exponents)
    with np.errstate(all="ignore"):
        fullness = _fullness(program, np.array(inputs).reshape(len(inputs), -1), sizes)
    # What fails on the smallest gradient does so for some other reason, such as a division by the made-up state.
    telling = fullness[fullness[..., 0] <= 1]
    if not len(telling):
        return float(LARGEST[program.dtype] ** 0.25 / _MARGIN)
    overflows = np.array(~(telling <= 1).all(0))
    # An output that still grows with the gradient can add up to an overflow. One that is clipped cannot.
    overflows[-1] |= (telling[:, -1] > 2 * telling[:, len(sizes) // 2]).any()
    return float(sizes[overflows.argmax()]) / _MARGIN if overflows.any() else math.inf


def largest_outputs(program: Program) -> list[float]:
    """The magnitude up to which each of its outputs can be stored."""
    types = [program.storage, *(program.type_of(entry.name) for entry in program.tensors)]
    return [LARGEST.get(dtype, LARGEST[program.dtype]) for dtype in types]


def _fullness(program: Program, inputs: Array, sizes: Array) -> Array:
    """The largest output over some updates, as a fraction of what can be stored: by set of inputs, start and size."""
    nodes = program.nodes
    given: dict[int, Any] = {index: inputs[:, place, None, None] for place, index in enumerate(program.host_inputs)}
    gradient = nodes[dict(program.global_reductions)[GRADIENT_NORM]].arguments[0]  # After any loss scale.
    given[gradient] = (_SIGNS * sizes).astype(program.dtype)
    order = ancestors(nodes, program.outputs, known=given)
    names = [("weight", None), *(("state", entry.name) for entry in program.tensors)]
    present: dict[tuple[str, object], Any] = dict.fromkeys(names, _STARTS) | {("weight", None): 0.5}
    fullness = np.zeros((len(inputs), len(_STARTS), len(sizes)))
    for _ in range(_UPDATES):
        values = dict(given)
        for index in order:
            _evaluate(program, index, values, present)
        present = dict(zip(names, map(values.__getitem__, program.outputs), strict=True))
        for output, largest in zip(present.values(), largest_outputs(program), strict=True):
            fullness = np.maximum(fullness, np.abs(output, dtype="float64") / largest)
    return fullness


def _evaluate(program: Program, index: int, values: dict[int, Any], present: Mapping[tuple[str, object], Any]) -> Any:
    """Each element stands for a weight of its own, so a reduction has just that one."""
    if index not in values:
        operation, arguments, level, attribute = program.nodes[index]
        dtype = program.dtype if level is Level.TENSOR else "float64"
        operands = [np.asarray(_evaluate(program, argument, values, present), dtype) for argument in arguments]
        if operation == "total":
            values[index] = _evaluate(program, dict(program.global_reductions)[attribute], values, present)
        elif operands:
            values[index] = (_OPERATIONS.get(operation) or getattr(np, operation))(*operands)
        else:
            values[index] = present.get((operation, attribute), 1.0)  # The default is for noise.
    return values[index]


class DryRun:
    """Computes an update without writing it, on a plan's engines and state. It takes `make_runners`' arguments."""

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        infos: Sequence[TensorInfo],
        orders: Sequence[Order],
        cohorts: Sequence[Cohort],
        compilations: CompileCache,
    ) -> None:
        tasks = [task._replace(program=_measuring(task.program)) for task in tasks]
        reductions = GlobalReductions(task.program for task in tasks)
        self._peaks = [reduction for reduction in reductions.operations if reduction[0] == _AFTER_ALL]
        self._runners = make_runners(tensors, tasks, infos, orders, cohorts, reductions, compilations)

    def stays_finite(self, reductions: GlobalReductions, grads: Sequence[Any], addresses: Array) -> bool:
        """Whether all results can be stored. The arguments are the plan's reductions and its runners' inputs."""
        try:
            for runner in self._runners:
                runner.start(grads, addresses)
            totals, _ = reductions.totals([runner for runner, task in self._runners.items() if task.is_counted])
            peaks = ((each, runner.partial(each, totals)) for each in self._peaks for runner in self._runners)
            return reductions.everywhere(all(peak is None or peak <= reduction[1] for reduction, peak in peaks))
        finally:
            for runner in self._runners:
                runner.finish()


@functools.lru_cache(maxsize=256)
def _measuring(program: Program) -> Program:
    """With a global reduction for each output's largest magnitude. Its id's second number is the most that fits.

    An element that the update leaves as it is does not count, for a user's weight or state may be infinite.
    """
    nodes = {node: index for index, node in enumerate(program.nodes)}

    def add(operation: str, *arguments: int, level: Level = Level.TENSOR, attribute: object = None) -> int:
        return nodes.setdefault(Node(operation, arguments, level, attribute), len(nodes))

    olds = [add("weight"), *(add("state", attribute=entry.name) for entry in program.tensors)]
    reductions: list[tuple[ReductionId, int]] = []
    for old, new, largest in zip(olds, program.outputs, largest_outputs(program), strict=True):
        zero = add("less", new, new)  # A constant would be one more input from the host.
        peak = add("max", add("where", add("equal", new, old), zero, add("abs", new)), level=Level.REDUCED)
        reductions.append(((_AFTER_ALL, int(largest), len(reductions)), peak))
    global_reductions = *program.global_reductions, *sorted(reductions)
    return dataclasses.replace(program, nodes=tuple(nodes), global_reductions=global_reductions)
