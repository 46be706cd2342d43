"""Lays out the tables that a kernel reads, and calls its passes."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._engines.fused import jit
from unistep._engines.fused.codegen import Job
from unistep._engines.fused.passes import reducing_passes, reduction_rows
from unistep._engines.fused.tables import lay_out
from unistep._engines.slots import Cohort, Task
from unistep._llvm import thread_pool as threads
from unistep._llvm.driver import Driver
from unistep._tracing.program import GRADIENT_NORM, Site
from unistep.backends._interface.tensors import Array, Tensors

# Reductions are taken over chunks of a fixed size and combined in order, so threads cannot change a result.
CHUNK = 1 << 13
# Small updates are cut into one batch a thread, which then finds its tensors in its own cache next time.
# Large ones are cut further, so that a thread that falls behind holds nothing up.
_LARGEST_BATCH = 1 << 19
_COMBINE = {"sum": np.add, "max": np.maximum, "norm": np.hypot}


class FusedRunner:
    """Runs one program on CPU weights. `indices` are the weights' places among the plan's gradients."""

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        indices: Sequence[int],
        cohorts: Sequence[Cohort],
        grad_type: str,
    ) -> None:
        self._tensors = tensors
        program = tasks[0].program
        self._functions = jit.kernel(program, grad_type)
        rows = reduction_rows(program)

        width = len(program.host_inputs)
        places = {cohort: place * width for place, cohort in enumerate(dict.fromkeys(cohorts))}
        self._cohorts = [(cohort, slice(start, start + width)) for cohort, start in places.items()]
        self._scalars: Any = (ctypes.c_double * (width * len(places)))()
        self._totals: Any = (ctypes.c_double * len(program.sites))()

        self._state = [[task.slot.state[entry.name] for entry in program.tensors] for task in tasks]
        addresses = [[array.ctypes.data for array in state] for state in self._state]
        self._table, self._chunks, self._first_chunks = lay_out(
            tasks, indices, [places[cohort] for cohort in cohorts], addresses, CHUNK
        )
        self._elements = int(self._chunks[:, 2].sum())
        self._by_chunk = np.zeros((len(rows), len(self._chunks)))
        self._by_tensor = np.zeros((len(rows), len(tasks)))
        self._grads = np.zeros(max(indices) + 1, np.int64)

        self._sites = {site: (program.nodes[i].operation, self._by_chunk[rows[i]]) for site, i in program.sites}
        self._places = {site: place for place, site in enumerate(self._sites)}
        self._passes = [
            (function, each, [(_COMBINE[program.nodes[i].operation], rows[i]) for i in each.by_tensor])
            for function, each in zip(self._functions, reducing_passes(program), strict=False)
        ]
        self._next_pass = 0

        self._job = (ctypes.c_int64 * len(Job))()
        for field, value in {
            Job.CHUNK_COUNT: len(self._chunks),
            Job.TENSOR_COUNT: len(tasks),
            Job.CHUNKS: self._chunks.ctypes.data,
            Job.TENSORS: self._table.ctypes.data,
            Job.GRADS: self._grads.ctypes.data,
            Job.SCALARS: ctypes.addressof(self._scalars),
            Job.TOTALS: ctypes.addressof(self._totals),
            Job.BY_CHUNK: self._by_chunk.ctypes.data,
            Job.BY_TENSOR: self._by_tensor.ctypes.data,
        }.items():
            self._job[field] = value
        self._writing_job = (ctypes.c_int64 * len(Job))(*self._job)
        least = 1 << 14 if tensors.kernels.thread_launcher() else 1 << 16
        self._most_threads = max(1, self._elements // least)
        self._driver = Driver()
        self._write = self._functions[-1].address, ctypes.addressof(self._writing_job)
        # If the program reduces only the gradients' norm, as with the guard and a global clip: `Driver.whole`, for an
        # update in which no other runner has a part.
        self.whole: Callable[[bool, float], float] | None = None
        if len(rows) == 1 and GRADIENT_NORM in self._sites and not self._passes[0][2]:
            norm = self._functions[0].address, ctypes.addressof(self._job)
            self._driver.prepare_update(norm, self._write, self._by_chunk[0], self._totals)
            self.whole = self._driver.update
        self._use_threads(1)

    def _use_threads(self, count: int) -> None:
        self._threads: tuple[int, int] | None = None  # How many the tables were made for, and in which process.
        self._make_batches(count)
        self._driver.use_threads(
            self._tensors.kernels.thread_launcher() or threads.launcher(count) if count > 1 else 0, count
        )
        self._threads = count, os.getpid()

    def _make_batches(self, thread_count: int) -> None:
        count = thread_count * max(1, math.ceil(self._elements / (thread_count * _LARGEST_BATCH)))
        lengths = self._chunks[:, 2]
        cuts = (lengths.cumsum() - lengths / 2).searchsorted(np.arange(1, count) * self._elements / count)
        batches = np.array([0, *cuts, len(lengths)], np.int64)
        # With several batches a thread, the write starts from the last, whose gradients are still in the cache.
        runs = np.split(self._chunks, cuts)[:: -1 if count > thread_count else 1]
        tables = batches, np.concatenate(runs), np.cumsum([0, *map(len, runs)], dtype=np.int64)
        reading, writing = self._job, self._writing_job
        reading[Job.BATCH_COUNT] = writing[Job.BATCH_COUNT] = 0
        self._batch_tables = tables
        reading[Job.BATCHES], writing[Job.CHUNKS], writing[Job.BATCHES] = (table.ctypes.data for table in tables)
        reading[Job.BATCH_COUNT] = writing[Job.BATCH_COUNT] = count

    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        self._grads[:] = addresses[: len(self._grads)]
        for cohort, place in self._cohorts:
            self._scalars[place] = cohort.inputs
        self._next_pass = 0
        if self._most_threads > 1:
            thread_count = min(self._most_threads, self._tensors.kernels.thread_count())
            if (thread_count, os.getpid()) != self._threads:
                self._use_threads(thread_count)

    def share(self, site: Site, totals: Mapping[Site, float]) -> float | None:
        if site not in self._sites:
            return None
        self._reduce(totals, before=site)
        operation, by_chunk = self._sites[site]
        with np.errstate(all="ignore"):
            return float(_COMBINE[operation].reduce(by_chunk))

    def write(self, totals: Mapping[Site, float]) -> None:
        self._reduce(totals, before=None)
        self._driver.launch(*self._write)

    def finish(self) -> None:
        """It holds no gradient, so there is nothing to let go."""

    def _reduce(self, totals: Mapping[Site, float], before: Site | None) -> None:
        """Run the reducing passes that are left and that need no site from `before` on."""
        for site, total in totals.items():
            if site in self._places:
                self._totals[self._places[site]] = total
        while self._next_pass < len(self._passes):
            function, each, combinations = self._passes[self._next_pass]
            if not each.can_run(before):
                return
            self._driver.launch(function.address, ctypes.addressof(self._job))
            self._next_pass += 1
            for ufunc, row in combinations:
                with np.errstate(all="ignore"):
                    ufunc.reduceat(self._by_chunk[row], self._first_chunks, out=self._by_tensor[row])
