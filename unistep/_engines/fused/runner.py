"""Lays out the tables that a kernel reads, and calls its passes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unistep._engines.fused import jit, threads
from unistep._engines.fused.codegen import Job
from unistep._engines.fused.passes import reducing_passes, reduction_rows
from unistep._engines.fused.tables import lay_out
from unistep._engines.sites import combine
from unistep._engines.slots import Cohort, Task
from unistep._tracing.program import GRADIENT_NORM, Site
from unistep.backends._tensors import Array, Tensors

# Reductions are taken over chunks of a fixed size and combined in order, so threads cannot change a result.
CHUNK = 1 << 13
# Small updates are cut into one batch a thread, which then finds its tensors in its own cache next time.
# Large ones are cut further, so that a thread that falls behind holds nothing up.
_LARGEST_BATCH = 1 << 19
_FEW_CHUNKS = 256  # Python combines these more quickly than NumPy, in a list that it has to allocate.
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
        least = threads.ELEMENTS_PER_THREAD if tensors.lends_threads else threads.ELEMENTS_PER_POOL_THREAD
        self._most_threads = max(1, self._elements // least)
        # As with the guard and a global clip. No tensor then needs its own part of that norm.
        self.reduces_only_the_norm = len(rows) == 1 and GRADIENT_NORM in self._sites and not self._passes[0][2]
        self._make_batches(1)

    def _make_batches(self, thread_count: int) -> None:
        count = thread_count * max(1, math.ceil(self._elements / (thread_count * _LARGEST_BATCH)))
        lengths = self._chunks[:, 2]
        cuts = (lengths.cumsum() - lengths / 2).searchsorted(np.arange(1, count) * self._elements / count)
        batches = np.array([0, *cuts, len(lengths)], np.int64)
        # With several batches a thread, the write starts from the last, whose gradients are still in the cache.
        runs = np.split(self._chunks, cuts)[:: -1 if count > thread_count else 1]
        tables = batches, np.concatenate(runs), np.cumsum([0, *map(len, runs)], dtype=np.int64)
        reading, writing = self._job, self._writing_job
        reading[Job.BATCH_COUNT] = writing[Job.BATCH_COUNT] = self._threads = 0
        self._batch_tables = tables
        reading[Job.BATCHES], writing[Job.CHUNKS], writing[Job.BATCHES] = (table.ctypes.data for table in tables)
        reading[Job.BATCH_COUNT] = writing[Job.BATCH_COUNT] = count
        self._threads = thread_count

    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        self._grads[:] = addresses[: len(self._grads)]
        for cohort, place in self._cohorts:
            self._scalars[place] = cohort.inputs
        self._next_pass = 0
        if self._most_threads > 1:
            thread_count = min(self._most_threads, self._tensors.thread_count())
            if thread_count != self._threads:
                self._make_batches(thread_count)

    def share(self, site: Site, totals: Mapping[Site, float]) -> float | None:
        if site not in self._sites:
            return None
        self._reduce(totals, before=site)
        return _combined(*self._sites[site])

    def whole(self, guard: bool) -> float:
        """All of an update that `reduces_only_the_norm`, which it gives, and in which no other runner has a part."""
        self._launch(self._functions[0], self._job)
        norm = _combined(*self._sites[GRADIENT_NORM])
        if norm < math.inf or not guard:
            self._totals[:] = [norm] * len(self._sites)
            self._launch(self._functions[1], self._writing_job)
        return norm

    def write(self, totals: Mapping[Site, float]) -> None:
        self._reduce(totals, before=None)
        self._launch(self._functions[-1], self._writing_job)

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
            self._launch(function, self._job)
            self._next_pass += 1
            for ufunc, row in combinations:
                with np.errstate(all="ignore"):
                    ufunc.reduceat(self._by_chunk[row], self._first_chunks, out=self._by_tensor[row])

    def _launch(self, function: jit.Function, job: Any) -> None:
        job[0] = 0  # Job.NEXT_BATCH
        if self._threads == 1:
            function.call(job)
        elif not self._tensors.run_on_threads(function.address, address := ctypes.addressof(job), self._threads):
            threads.run(function, address, self._threads, self._elements)


def _combined(operation: str, by_chunk: Array) -> float:
    if len(by_chunk) <= _FEW_CHUNKS:
        return combine(operation, by_chunk.tolist())
    with np.errstate(all="ignore"):
        return float(_COMBINE[operation].reduce(by_chunk))
