"""Compiles a program's Triton kernels, keeps their tables on the GPU, and queues their launches."""

from __future__ import annotations

import functools
import hashlib
import linecache
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep._engines.kernels import gpu_codegen
from unistep._engines.kernels.gpu_codegen import KernelSource
from unistep._engines.kernels.passes import lay_out, passes_of, reduction_rows
from unistep._engines.runner import DeviceRunner, DeviceTotals
from unistep._engines.tasks import Cohort, Task
from unistep._tracing.program import ReductionId
from unistep.backends._interface.tensor_info import Array, Tensor
from unistep.backends._interface.tensor_parts import Accelerator
from unistep.backends._interface.tensors import Tensors

LOWEST_CAPABILITY = 80  # The oldest that Triton supports.
# Called with a kernel's arguments and `stream=`, while its device is selected.
Launch: TypeAlias = Callable[..., None]

# Fused multiply-adds, or flushing subnormal numbers to zero, would give other bits than the CPU's. A Triton that
# lacks the second option ignores it: see `gpu_codegen.flushes_subnormals`.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

_WORD = 8  # The bytes of an address, and of a scalar.


class GpuRunner(DeviceRunner):
    """Runs the kernels of weights on one GPU. `indices` are the weights' positions among the plan's gradients.

    All that changes from one update to the next is uploaded in one copy. That is queued on the kernels' stream, so it
    cannot overtake the previous update's kernels, however far ahead the host is. The gradients need not be kept alive:
    the framework reuses their memory only for work that is queued later.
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
        self._accelerator, self._memory = accelerator, _DeviceMemory(tensors, accelerator)

        self._grad_count = words = max(indices) + 1
        self._cohorts: dict[Cohort, int] = {}  # Each with the offset of its scalars in the inputs.
        alike = defaultdict(list)
        for task, index, cohort, grad_type in zip(tasks, indices, cohorts, grad_types, strict=True):
            if cohort not in self._cohorts:
                self._cohorts[cohort], words = words, words + len(task.program.host_inputs)
            alike[task.program, grad_type].append((task, index, self._cohorts[cohort]))
        self._encode = struct.Struct(f"{words - self._grad_count}d").pack
        self._inputs = self._memory.buffer(words)
        inputs = self._memory.address(self._inputs)
        self._groups = [
            _KernelGroup(self._memory, kind, inputs, *zip(*rows, strict=True)) for (_, kind), rows in alike.items()
        ]

        self._zero = self._memory.table(np.zeros(1, np.int64))  # A finite `found_inf`, and the start of a lone segment.
        self._partials = self._memory.allocate(len(self._groups))
        self._stream = accelerator.stream()
        self._streams = {self._stream}

    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        accelerator = self._accelerator
        numbers = [number for cohort in self._cohorts for number in cohort.inputs]
        self._stream = accelerator.stream()
        if self._stream not in self._streams:
            accelerator.record_stream(self._memory.held)
            self._streams.add(self._stream)
        accelerator.send(addresses[: self._grad_count].tobytes() + self._encode(*numbers), self._inputs)
        for group in self._groups:
            group.next_pass = 0

    def partial_on_device(self, reduction: ReductionId, totals: DeviceTotals) -> Tensor | None:
        groups = [group for group in self._groups if reduction in group.reductions]
        if not groups:
            return None
        partial, stream = self._accelerator.scalar(), self._stream
        result = self._memory.address(partial)
        with self._accelerator.selected():
            for position, group in enumerate(groups):
                group.reduce(totals, reduction, stream)
                combine, by_chunk, count = group.reductions[reduction]
                own = result if len(groups) == 1 else self._partials + position * _WORD
                combine(by_chunk, self._zero, count, own, stream=stream)
            if len(groups) > 1:
                combine(self._partials, self._zero, len(groups), result, stream=stream)
        return partial

    def write_on_device(self, totals: DeviceTotals, found_inf: Tensor | None) -> None:
        address = self._zero if found_inf is None else self._memory.address(found_inf)
        with self._accelerator.selected():
            for group in self._groups:
                group.write(totals, address, self._stream)


class _DeviceMemory:
    """Allocates on the device, and keeps alive every tensor whose address is in a table."""

    def __init__(self, tensors: Tensors, accelerator: Accelerator) -> None:
        self.tensors, self.accelerator = tensors, accelerator
        self.held: list[Tensor] = []

    def address(self, tensor: Tensor) -> int:
        return self.tensors.addresses((tensor,))[0]

    def buffer(self, words: int) -> Tensor:
        self.held.append(self.accelerator.buffer(words * _WORD))
        return self.held[-1]

    def allocate(self, words: int) -> int:
        return self.address(self.buffer(words))

    def table(self, array: Array) -> int:
        buffer = self.buffer(array.size)
        self.accelerator.send(array.tobytes(), buffer)
        return self.address(buffer)


class _KernelGroup:
    """The weights that share kernels: those with one program and one type of gradient."""

    def __init__(
        self,
        memory: _DeviceMemory,
        grad_type: str,
        inputs: int,
        tasks: Sequence[Task],
        grad_indices: Sequence[int],
        scalar_offsets: Sequence[int],
    ) -> None:
        program, accelerator, self._addresses = tasks[0].program, memory.accelerator, memory.tensors.addresses
        memory.held += [entry for task in tasks for entry in task.state_tensors]
        state = [self._addresses(task.state_tensors) for task in tasks]
        tables = lay_out(tasks, grad_indices, scalar_offsets, state, gpu_codegen.GEOMETRY.chunk)
        rows, chunks, firsts = reduction_rows(program), len(tables.chunks), memory.table(tables.first_chunks)
        by_chunk, by_tensor = memory.allocate(len(rows) * chunks), memory.allocate(len(rows) * len(tasks))
        arguments = gpu_codegen.PassArguments(
            memory.table(tables.chunks), memory.table(tables.tensors), inputs, by_chunk, by_tensor, chunks, len(tasks)
        )

        def combiner(node: int, segments: int) -> Launch:
            return launcher(gpu_codegen.combiner(program.nodes[node].operation), accelerator, segments)

        def of_chunks(node: int) -> int:
            return by_chunk + rows[node] * chunks * _WORD

        def for_each_tensor(node: int) -> Launch:
            results = by_tensor + rows[node] * len(tasks) * _WORD
            return functools.partial(combiner(node, len(tasks)), of_chunks(node), firsts, chunks, results)

        *reducing, self._writing = (
            (functools.partial(launcher(kernel.source, accelerator, chunks), *arguments), kernel.totals)
            for kernel in gpu_codegen.generate(program, grad_type)
        )
        self._passes = [
            (each, launch, reductions, [for_each_tensor(node) for node in each.by_tensor])
            for each, (launch, reductions) in zip(passes_of(program)[:-1], reducing, strict=True)
        ]
        self.next_pass = 0
        # For each global reduction: the kernel that combines the chunks' results, and their address and number.
        self.reductions = {
            reduction: (combiner(node, 1), of_chunks(node), chunks) for reduction, node in program.global_reductions
        }

    def reduce(self, totals: DeviceTotals, before: ReductionId | None, stream: int) -> None:
        """Queues the remaining reducing passes that need only totals from before the reduction `before`."""
        for each, launch, reductions, combinations in self._passes[self.next_pass :]:
            if not each.can_run(before):
                return
            launch(*self._addresses([totals[reduction] for reduction in reductions]), stream=stream)
            for combine in combinations:
                combine(stream=stream)
            self.next_pass += 1

    def write(self, totals: DeviceTotals, found_inf: int, stream: int) -> None:
        self.reduce(totals, None, stream)
        launch, reductions = self._writing
        launch(*self._addresses([totals[reduction] for reduction in reductions]), found_inf, stream=stream)


def launcher(source: KernelSource, accelerator: Accelerator, blocks: int) -> Launch:
    """Launches a kernel directly. Calling a Triton function looks up a specialisation, which costs more than that."""
    with accelerator.selected():
        launch: Launch = _for_device(source, accelerator)[blocks, 1, 1]
    return launch


@functools.cache
def _for_device(source: KernelSource, accelerator: Accelerator) -> Any:
    """Triton ties a compiled kernel to the first device that launches it. None is evicted: it may still be queued."""
    return compiled(source, accelerator.capability)


def compiled(source: KernelSource, capability: int) -> Any:
    """Compiles for a compute capability, such as 90. It imports Triton, and needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.language.extra import libdevice

    kernel = triton.JITFunction(function(source, tl=triton.language, libdevice=libdevice))
    typed = ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64"))
    return triton.compile(typed, GPUTarget("cuda", capability, 32), {"num_warps": source.warps, **_OPTIONS})


def function(source: KernelSource, **modules: object) -> Any:
    """The Python function. Triton reads its text through `inspect`, which looks in `linecache`."""
    filename = f"<unistep kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source.text), None, source.text.splitlines(keepends=True), filename
    namespace = {"__name__": __name__, **modules}
    exec(compile(source.text, filename, "exec"), namespace)
    return namespace[source.name]
