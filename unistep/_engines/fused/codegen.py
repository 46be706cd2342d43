"""Writes a program as LLVM functions, one for each pass over memory.

Each is `void pass(int64 *job)`, and any number of threads may call it at once: they take turns to claim a
batch, which is a run of chunks, until none is left. A chunk is part of one tensor. A pass touches only the
elements of its chunks: the last, short vector is loaded and stored under a mask.
"""

from __future__ import annotations

from enum import IntEnum

from unistep import _llvm
from unistep._engines.fused.arithmetic import DOUBLE, ELEMENT, Type, Writer
from unistep._engines.fused.passes import evaluated, reducing_passes, reduction_rows
from unistep._engines.fused.reductions import Accumulator
from unistep._engines.fused.rounder import Rounder
from unistep._engines.fused.tables import Stream, chunk_width, streams
from unistep._tracing.program import Program
from unistep._tracing.value import Level

_AHEAD = 128  # The elements by which a prefetch leads.


class Job(IntEnum):
    """The fields of a job. From BATCHES on, each is the address of a table."""

    NEXT_BATCH = 0
    BATCH_COUNT = 1
    CHUNK_COUNT = 2
    TENSOR_COUNT = 3
    BATCHES = 4  # Each batch's first chunk, then the number of chunks.
    CHUNKS = 5  # As in `Tables`.
    TENSORS = 6  # Likewise, with places in GRADS and SCALARS.
    GRADS = 7
    SCALARS = 8  # Each cohort's host inputs.
    TOTALS = 9  # In the order of the program's sites.
    BY_CHUNK = 10  # A row a reduction, which its pass fills.
    BY_TENSOR = 11  # A row a reduction, which later passes read.


def generate(program: Program, grad_type: str) -> str:
    """A module with `pass0`, `pass1`, ...: the reducing passes, then the one that writes."""
    writer = Writer()
    for number, reductions in enumerate([*(each.reductions for each in reducing_passes(program)), ()]):
        _Function(writer, program, grad_type, reductions).write(f"pass{number}")
    return str(writer)


def _prefetch_pays() -> bool:
    """With the instructions that round, AMD's Zen no longer reaches the next vectors' loads in time by itself.

    On Intel's Skylake a prefetch makes the pass a fifth slower.
    """
    return _llvm.cpu_name().startswith("znver")


class _Function:
    def __init__(self, writer: Writer, program: Program, grad_type: str, reductions: tuple[int, ...]) -> None:
        self.writer, self.program, self.reductions = writer, program, reductions
        self.kind = Type(ELEMENT[program.dtype], 16 if program.dtype == "float32" else 8)
        self.streams, self.order = streams(program, grad_type), evaluated(program, reductions)

    def write(self, name: str) -> None:
        w = self.writer
        # Only rounding has enough arithmetic to insist on 512 bits, for which some CPUs lower their clock.
        width = 512 if self.program.rounded else 256
        w.line(f'define void @{name}(ptr %job) nounwind "min-legal-vector-width"="{width}" {{\nentry:')
        self.job = {
            field: self._load("ptr" if field >= Job.BATCHES else "i64", "%job", int(field)) for field in Job if field
        }
        self.accumulators = {i: Accumulator(w, self.program.nodes[i].operation, self.kind) for i in self.reductions}
        w.line("br label %claim\nclaim:")
        batch = w.value("atomicrmw add ptr %job, i64 1 monotonic")
        self._branch(f"slt i64 {batch}, {self.job[Job.BATCH_COUNT]}", "batch", "done")

        w.line("batch:")
        first = self._load("i64", self.job[Job.BATCHES], batch)
        end = self._load("i64", self.job[Job.BATCHES], w.value(f"add i64 {batch}, 1"))
        w.line("br label %chunks\nchunks:")
        w.line(f"%chunk = phi i64 [{first}, %batch], [%next.chunk, %close]")
        self._branch(f"slt i64 %chunk, {end}", "open", "claim")

        w.line("open:")
        length = self._open_chunk()
        whole = w.value(f"and i64 {length}, {-self.kind.lanes}")
        w.line("br label %vectors\nvectors:")
        w.line("%at = phi i64 [0, %open], [%next.at, %advance]")
        self._branch(f"slt i64 %at, {whole}", "vector", "rest")
        w.line("vector:")
        if self.program.rounded and not self.reductions and _prefetch_pays():
            self._prefetch()
        self._vector(None)
        w.line(f"br label %advance\nadvance:\n%next.at = add i64 %at, {self.kind.lanes}\nbr label %vectors")

        w.line("rest:")
        self._branch(f"slt i64 %at, {length}", "tail", "close")
        w.line("tail:")
        counts = self.kind.of("i32")
        left = w.splat(counts, w.value(f"trunc i64 {w.value(f'sub i64 {length}, %at')} to i32"), "i32")
        lanes = ", ".join(f"i32 {lane}" for lane in range(self.kind.lanes))
        self._vector(w.value(f"icmp slt {counts} <{lanes}>, {left}"))
        w.line("br label %close\nclose:")
        for index, accumulator in self.accumulators.items():
            cell = self._cell(Job.BY_CHUNK, Job.CHUNK_COUNT, index, "%chunk")
            w.line(f"store double {accumulator.result()}, ptr {cell}")
        w.line("%next.chunk = add i64 %chunk, 1\nbr label %chunks\ndone:\nret void\n}")

    def _open_chunk(self) -> str:
        """Find the chunk's streams and work out its scalars. Gives its length."""
        w, program = self.writer, self.program
        chunk = self._row(Job.CHUNKS, "%chunk", chunk_width(program))
        tensor, start, length = (self._load("i64", chunk, column) for column in range(3))
        row = self._row(Job.TENSORS, tensor, 1 + len(self.streams))
        bases = [self._load("ptr", self.job[Job.GRADS], self._load("i64", row, 0))]
        bases += [self._load("ptr", row, column) for column in range(2, 1 + len(self.streams))]
        self.starts = {
            stream: self._offset(ELEMENT[storage], base, start)
            for (stream, storage), base in zip(self.streams.items(), bases, strict=True)
        }
        inputs = self._offset("double", self.job[Job.SCALARS], self._load("i64", row, 1))
        scalars: dict[int, str] = {}
        for index in self.order:
            node = program.nodes[index]
            if node.level <= Level.HOST:
                scalars[index] = self._load("double", inputs, program.host_inputs.index(index))
            elif node.operation == "total":
                place = [site for site, _ in program.sites].index(node.attribute)
                scalars[index] = self._load("double", self.job[Job.TOTALS], place)
            elif node.is_reduction:
                scalars[index] = self._load("double", self._cell(Job.BY_TENSOR, Job.TENSOR_COUNT, index, tensor), 0)
            elif node.level is Level.REDUCED:
                scalars[index] = w.operation(node.operation, DOUBLE, [scalars[i] for i in node.arguments])
        self.splats = {index: w.splat(self.kind, scalar) for index, scalar in scalars.items()}
        if program.rounded and not self.reductions:
            record = self._offset("i64", self.job[Job.TENSORS], self._load("i64", chunk, 3))
            count = self._load("double", inputs, program.host_inputs.index(program.count))
            self.rounder = Rounder(w, self.kind, program, record, count)
        for accumulator in self.accumulators.values():
            accumulator.reset()
        return length

    def _prefetch(self) -> None:
        """Ask for what a later vector will need. A prefetch cannot fault, even past the end of a tensor."""
        for stream in self.streams:
            stored, place = self._place(stream)
            ahead = self._offset(stored.element, place, _AHEAD)
            self.writer.call("void", "llvm.prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", "3"), ("i32", "1"))

    def _vector(self, mask: str | None) -> None:
        """One vector of every stream. All loads come before the first store."""
        nodes, values = self.program.nodes, dict(self.splats)
        for index in self.order:
            node = nodes[index]
            if node.level is Level.TENSOR and node.arguments:
                operands = [values[argument] for argument in node.arguments]
                values[index] = self.writer.operation(node.operation, self.kind, operands, node.attribute)
            elif node.level is Level.TENSOR:
                values[index] = self._read((node.operation, node.attribute), mask)
        for index, accumulator in self.accumulators.items():
            accumulator.add(values[nodes[index].arguments[0]], mask)
        if not self.reductions:
            self._write_all([values[index] for index in self.program.outputs], mask)

    def _write_all(self, outputs: list[str], mask: str | None) -> None:
        values = dict(zip(list(self.streams)[1:], outputs, strict=True))
        rounded: list[Stream] = [("state", name) for name in self.program.rounded]
        held = self.rounder.rounded([values[stream] for stream in rounded], "%at") if rounded else []
        for stream, value in values.items():
            if stream in rounded:
                self._write(stream, held[rounded.index(stream)], mask)
            else:
                self._write(stream, self.writer.to_storage(self.kind, value, self.streams[stream]), mask)

    def _place(self, stream: Stream) -> tuple[Type, str]:
        stored = self.kind.of(ELEMENT[self.streams[stream]])
        return stored, self._offset(stored.element, self.starts[stream], "%at")

    def _read(self, stream: Stream, mask: str | None) -> str:
        w, (stored, place) = self.writer, self._place(stream)
        if mask is None:
            raw = w.value(f"load {stored}, ptr {place}, align 1")
        else:
            arguments = ("ptr", place), ("i32", "1"), (stored.of("i1"), mask), (stored, "zeroinitializer")
            raw = w.call(stored, f"llvm.masked.load.{stored.suffix}.p0", *arguments)
        return w.from_storage(self.kind, raw, self.streams[stream])

    def _write(self, stream: Stream, raw: str, mask: str | None) -> None:
        w, (stored, place) = self.writer, self._place(stream)
        if mask is None:
            w.line(f"store {stored} {raw}, ptr {place}, align 1")
        else:
            arguments = (stored, raw), ("ptr", place), ("i32", "1"), (stored.of("i1"), mask)
            w.call("void", f"llvm.masked.store.{stored.suffix}.p0", *arguments)

    def _offset(self, element: str, base: str, index: str | int) -> str:
        return self.writer.value(f"getelementptr {element}, ptr {base}, i64 {index}")

    def _load(self, element: str, base: str, index: str | int) -> str:
        return self.writer.value(f"load {element}, ptr {self._offset(element, base, index)}")

    def _row(self, table: Job, index: str, width: int) -> str:
        return self._offset(f"[{width} x i64]", self.job[table], index)

    def _cell(self, table: Job, width: Job, reduction: int, column: str) -> str:
        skipped = self.writer.value(f"mul i64 {self.job[width]}, {reduction_rows(self.program)[reduction]}")
        return self._offset("double", self._offset("double", self.job[table], skipped), column)

    def _branch(self, comparison: str, then: str, otherwise: str) -> None:
        self.writer.line(f"br i1 {self.writer.value(f'icmp {comparison}')}, label %{then}, label %{otherwise}")
