"""Keeps a GPU's tables, and queues its kernels."""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unistep._engines.device import DeviceRunner
from unistep._engines.fused.passes import reducing_passes, reduction_rows
from unistep._engines.fused.tables import lay_out
from unistep._engines.gpu import codegen, jit
from unistep._engines.slots import Cohort, Task
from unistep._tracing.program import Site
from unistep.backends._interface.tensor_parts import Accelerator
from unistep.backends._interface.tensors import Array, Tensor, Tensors

_WORD = 8  # The bytes of an address, and of a scalar.


class GpuRunner(DeviceRunner):
    """Runs the kernels of weights on one GPU. `indices` are the weights' places among the plan's gradients.

    All that changes from one update to the next goes up in one copy. It is queued like the kernels, so it cannot
    overtake those of the update before, however far ahead the host is.
    """

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        indices: Sequence[int],
        cohorts: Sequence[Cohort],
        grad_types: Sequence[str],
    ) -> None:
        super().__init__(tensors, tasks[0].info.device)
        accelerator = tensors.kernels.accelerator(self.device)
        assert accelerator is not None
        self._accelerator, self._memory = accelerator, _Memory(tensors, accelerator)

        self._grad_count = words = max(indices) + 1
        self._cohorts: dict[Cohort, int] = {}  # Each with the place of its scalars among the inputs.
        alike = defaultdict(list)
        for task, index, cohort, grad_type in zip(tasks, indices, cohorts, grad_types, strict=True):
            if cohort not in self._cohorts:
                self._cohorts[cohort], words = words, words + len(task.program.host_inputs)
            alike[task.program, grad_type].append((task, index, self._cohorts[cohort]))
        self._pack = struct.Struct(f"{words - self._grad_count}d").pack
        self._inputs = self._memory.buffer(words)
        inputs = self._memory.address(self._inputs)
        self._groups = [
            _Group(self._memory, kind, inputs, *zip(*rows, strict=True)) for (_, kind), rows in alike.items()
        ]

        self._zero = self._memory.table(np.zeros(1, np.int64))  # An open gate, and the first of a single run.
        self._shares = self._memory.room(len(self._groups))
        self._sites: dict[Site, list[_Group]] = {}
        for group in self._groups:
            for site in group.sites:
                self._sites.setdefault(site, []).append(group)
        self._stream = accelerator.stream()
        self._streams = {self._stream}

    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        accelerator = self._accelerator
        numbers = [number for cohort in self._cohorts for number in cohort.inputs]
        self._stream = accelerator.stream()
        if self._stream not in self._streams:
            accelerator.record_stream(self._memory.held)
            self._streams.add(self._stream)
        accelerator.send(addresses[: self._grad_count].tobytes() + self._pack(*numbers), self._inputs)
        for group in self._groups:
            group.next_pass = 0

    def share_on_device(self, site: Site, totals: Mapping[Site, Tensor]) -> Tensor | None:
        groups = self._sites.get(site)
        if groups is None:
            return None
        share, stream = self._accelerator.scalar(), self._stream
        result = self._memory.address(share)
        with self._accelerator.selected():
            for place, group in enumerate(groups):
                group.reduce(totals, site, stream)
                combine, by_chunk, count = group.sites[site]
                own = result if len(groups) == 1 else self._shares + place * _WORD
                combine(by_chunk, self._zero, count, own, stream=stream)
            if len(groups) > 1:
                combine(self._shares, self._zero, len(groups), result, stream=stream)
        return share

    def write_on_device(self, totals: Mapping[Site, Tensor], gate: Tensor | None) -> None:
        address = self._zero if gate is None else self._memory.address(gate)
        with self._accelerator.selected():
            for group in self._groups:
                group.write(totals, address, self._stream)

    def finish(self) -> None:
        """It holds no gradient. The framework reuses one's memory only for work that is queued after the kernels."""


class _Memory:
    """Owns the tensors whose addresses are in the tables."""

    def __init__(self, tensors: Tensors, accelerator: Accelerator) -> None:
        self.tensors, self.accelerator = tensors, accelerator
        self.held: list[Tensor] = []

    def address(self, tensor: Tensor) -> int:
        return self.tensors.addresses((tensor,))[0]

    def hold(self, tensors: Sequence[Tensor]) -> list[int]:
        self.held += tensors
        return self.tensors.addresses(tensors)

    def buffer(self, words: int) -> Tensor:
        self.held.append(self.accelerator.buffer(words * _WORD))
        return self.held[-1]

    def room(self, words: int) -> int:
        return self.address(self.buffer(words))

    def table(self, array: Array) -> int:
        buffer = self.buffer(array.size)
        self.accelerator.send(array.tobytes(), buffer)
        return self.address(buffer)


class _Group:
    """The weights that share kernels: those with one program and one type of gradient."""

    def __init__(
        self,
        memory: _Memory,
        grad_type: str,
        inputs: int,
        tasks: Sequence[Task],
        grad_places: Sequence[int],
        scalar_places: Sequence[int],
    ) -> None:
        program, accelerator, self._addresses = tasks[0].program, memory.accelerator, memory.tensors.addresses
        state = [memory.hold([task.slot.state[entry.name] for entry in program.tensors]) for task in tasks]
        tables = lay_out(tasks, grad_places, scalar_places, state, codegen.GEOMETRY.chunk)
        rows, chunks, firsts = reduction_rows(program), len(tables.chunks), memory.table(tables.first_chunks)
        by_chunk, by_tensor = memory.room(len(rows) * chunks), memory.room(len(rows) * len(tasks))
        arguments = codegen.Arguments(
            memory.table(tables.chunks), memory.table(tables.tensors), inputs, by_chunk, by_tensor, chunks, len(tasks)
        )

        def combiner(reduction: int, runs: int) -> jit.Launch:
            return jit.launcher(codegen.combiner(program.nodes[reduction].operation), accelerator, runs)

        def of_chunks(reduction: int) -> int:
            return by_chunk + rows[reduction] * chunks * _WORD

        def for_each_tensor(reduction: int) -> jit.Launch:
            results = by_tensor + rows[reduction] * len(tasks) * _WORD
            return functools.partial(combiner(reduction, len(tasks)), of_chunks(reduction), firsts, chunks, results)

        *reducing, self._writing = (
            (functools.partial(jit.launcher(kernel.source, accelerator, chunks), *arguments), kernel.totals)
            for kernel in codegen.generate(program, grad_type)
        )
        self._passes = [
            (each, launch, sites, [for_each_tensor(reduction) for reduction in each.by_tensor])
            for each, (launch, sites) in zip(reducing_passes(program), reducing, strict=True)
        ]
        self.next_pass = 0
        # For each site: the kernel that combines one run of values, and the address and number of the chunks' own.
        self.sites = {site: (combiner(reduction, 1), of_chunks(reduction), chunks) for site, reduction in program.sites}

    def reduce(self, totals: Mapping[Site, Tensor], before: Site | None, stream: int) -> None:
        """Queue the reducing passes that are left and that need no site from `before` on."""
        for each, launch, sites, combinations in self._passes[self.next_pass :]:
            if not each.can_run(before):
                return
            launch(*self._addresses([totals[site] for site in sites]), stream=stream)
            for combine in combinations:
                combine(stream=stream)
            self.next_pass += 1

    def write(self, totals: Mapping[Site, Tensor], gate: int, stream: int) -> None:
        self.reduce(totals, None, stream)
        launch, sites = self._writing
        launch(*self._addresses([totals[site] for site in sites]), gate, stream=stream)
