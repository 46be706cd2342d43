"""Compiles a program's CPU kernel, builds the tables that it reads, and runs its passes on one or more threads."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep import _llvm
from unistep._engines.kernels.cpu_codegen import JobField, generate
from unistep._engines.kernels.passes import lay_out, passes_of, reduction_rows
from unistep._engines.runner import HostTotals, Runner
from unistep._engines.tasks import Cohort, Task
from unistep._llvm import thread_pool
from unistep._llvm.driver import KernelDriver
from unistep._tracing.program import GRADIENT_NORM, Program, ReductionId
from unistep.backends._interface.tensor_info import Array
from unistep.backends._interface.tensors import Tensors

CHUNK = 1 << 13  # In elements. It fixes the order of sums, so it must not depend on the number of threads.
# A small update has one span for each thread, which then finds its tensors in its own cache next time. A large one
# has more, so that a slow thread does not hold the others up.
_LARGEST_SPAN = 1 << 19
# The fewest elements that are worth another thread: one of the framework's, which is awake, or one of the pool's.
_ELEMENTS_PER_FRAMEWORK_THREAD, _ELEMENTS_PER_POOL_THREAD = 1 << 14, 1 << 16
_COMBINE = {"sum": np.add, "max": np.maximum, "norm": np.hypot}


@functools.lru_cache(maxsize=256)
def _kernel(program: Program, grad_type: str) -> tuple[list[int], object]:
    """The addresses of the program's compiled passes, and an object that keeps their code alive."""
    return _compile(generate(program, grad_type), len(passes_of(program)))


@functools.lru_cache(maxsize=256)
def _compile(source: str, count: int) -> tuple[list[int], object]:
    return _llvm.compile_functions(source, [f"pass{number}" for number in range(count)])


@functools.cache
def obstacle(storage: str) -> str:
    """Why no kernel can run here for this type, or an empty string."""
    if not _llvm.obstacle() and storage == "float16" and not _llvm.converts_float16():
        return "this CPU cannot convert float16"
    return _llvm.obstacle()


class CpuRunner(Runner):
    """Runs one program on CPU weights. `indices` are the weights' positions among the plan's gradients."""

    def __init__(
        self, tensors: Tensors, tasks: Sequence[Task], indices: Sequence[int], cohorts: Sequence[Cohort], grad_type: str
    ) -> None:
        self._kernels, program = tensors.kernels, tasks[0].program
        functions, self._code = _kernel(program, grad_type)
        rows = reduction_rows(program)

        width = len(program.host_inputs)
        offsets = {cohort: number * width for number, cohort in enumerate(dict.fromkeys(cohorts))}
        self._cohorts = [(cohort, slice(start, start + width)) for cohort, start in offsets.items()]
        self._scalars: Any = (ctypes.c_double * (width * len(offsets)))()
        self._totals: Any = (ctypes.c_double * len(program.global_reductions))()

        self._state = [task.state_tensors for task in tasks]  # Kept alive for the kernel.
        addresses = [[array.ctypes.data for array in state] for state in self._state]
        self._table, self._chunks, self._first_chunks = lay_out(
            tasks, indices, [offsets[cohort] for cohort in cohorts], addresses, CHUNK
        )
        self._elements = int(self._chunks[:, 2].sum())
        self._by_chunk = np.zeros((len(rows), len(self._chunks)))
        self._by_tensor = np.zeros((len(rows), len(tasks)))
        self._grads = np.zeros(max(indices) + 1, np.int64)

        self._global = {
            reduction: (program.nodes[i].operation, self._by_chunk[rows[i]])
            for reduction, i in program.global_reductions
        }
        self._passes = [
            (function, each, [(_COMBINE[program.nodes[i].operation], rows[i]) for i in each.by_tensor])
            for function, each in zip(functions[:-1], passes_of(program)[:-1], strict=True)
        ]
        self._next_pass = 0

        job = dict.fromkeys(JobField, 0) | {  # `_make_spans` fills in the rest.
            JobField.CHUNK_COUNT: len(self._chunks),
            JobField.TENSOR_COUNT: len(tasks),
            JobField.CHUNKS: self._chunks.ctypes.data,
            JobField.TENSORS: self._table.ctypes.data,
            JobField.GRADS: self._grads.ctypes.data,
            JobField.SCALARS: ctypes.addressof(self._scalars),
            JobField.TOTALS: ctypes.addressof(self._totals),
            JobField.BY_CHUNK: self._by_chunk.ctypes.data,
            JobField.BY_TENSOR: self._by_tensor.ctypes.data,
        }
        self._job, self._writing_job = ((ctypes.c_int64 * len(job))(*job.values()) for _ in range(2))
        least = _ELEMENTS_PER_FRAMEWORK_THREAD if tensors.kernels.thread_launcher() else _ELEMENTS_PER_POOL_THREAD
        self._max_threads = max(1, self._elements // least)
        self._driver = KernelDriver()
        self._write = functions[-1], ctypes.addressof(self._writing_job)
        # `KernelDriver.update`, if the only reduction is the gradient norm. It is for a plan with no other runner.
        self.update_in_one_call: Callable[[bool, float], float] | None = None
        if len(rows) == 1 and GRADIENT_NORM in self._global and not self._passes[0][2]:
            norm = functions[0], ctypes.addressof(self._job)
            self._driver.prepare_update(norm, self._write, self._by_chunk[0], self._totals)
            self.update_in_one_call = self._driver.update
        self._use_threads(1)

    def _use_threads(self, count: int) -> None:
        self._threads: tuple[int, int] | None = None  # The count and the process that the spans are for.
        self._make_spans(count)
        launcher = self._kernels.thread_launcher() or thread_pool.launcher(count) if count > 1 else 0
        self._driver.use_threads(launcher, count)
        self._threads = count, os.getpid()

    def _make_spans(self, thread_count: int) -> None:
        """Cuts the chunks into spans of about equal size."""
        count = thread_count * max(1, math.ceil(self._elements / (thread_count * _LARGEST_SPAN)))
        lengths = self._chunks[:, 2]
        cuts = (lengths.cumsum() - lengths / 2).searchsorted(np.arange(1, count) * self._elements / count)
        spans = np.array([0, *cuts, len(lengths)], np.int64)
        # With several spans a thread, the write starts from the last, whose gradients are still in the cache.
        runs = np.split(self._chunks, cuts)[:: -1 if count > thread_count else 1]
        tables = spans, np.concatenate(runs), np.cumsum([0, *map(len, runs)], dtype=np.int64)
        reading, writing = self._job, self._writing_job
        # No spans meanwhile, so that an interruption cannot leave a job that points at freed tables.
        reading[JobField.SPAN_COUNT] = writing[JobField.SPAN_COUNT] = 0
        self._span_tables = tables
        addresses = [table.ctypes.data for table in tables]
        reading[JobField.SPANS], writing[JobField.CHUNKS], writing[JobField.SPANS] = addresses
        reading[JobField.SPAN_COUNT] = writing[JobField.SPAN_COUNT] = count

    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        self._grads[:] = addresses[: len(self._grads)]
        for cohort, place in self._cohorts:
            self._scalars[place] = cohort.inputs
        self._next_pass = 0
        if self._max_threads > 1:
            thread_count = min(self._max_threads, self._kernels.thread_count())
            if (thread_count, os.getpid()) != self._threads:
                self._use_threads(thread_count)

    def partial(self, reduction: ReductionId, totals: HostTotals) -> float | None:
        if reduction not in self._global:
            return None
        self._reduce(totals, before=reduction)
        operation, by_chunk = self._global[reduction]
        with np.errstate(all="ignore"):
            return float(_COMBINE[operation].reduce(by_chunk))

    def write(self, totals: HostTotals) -> None:
        self._reduce(totals, before=None)
        self._driver.launch(*self._write)

    def _reduce(self, totals: HostTotals, before: ReductionId | None) -> None:
        """Runs the remaining reducing passes that need only totals from before the reduction `before`."""
        for position, reduction in enumerate(self._global):
            if reduction in totals:
                self._totals[position] = totals[reduction]
        for function, each, combinations in self._passes[self._next_pass :]:
            if not each.can_run(before):
                return
            self._driver.launch(function, ctypes.addressof(self._job))
            self._next_pass += 1
            for ufunc, row in combinations:
                with np.errstate(all="ignore"):
                    ufunc.reduceat(self._by_chunk[row], self._first_chunks, out=self._by_tensor[row])
