"""Generates a program's CPU kernel: LLVM IR with one function for each pass.

Each is `void pass(int64 *job)`, and any number of threads may call it at once. They claim *spans*, which are runs of
chunks, from an atomic counter until none is left. A pass touches only the elements of its chunks: the last, short
vector is loaded and stored under a mask.

No instruction has a fast-math flag, and the number of lanes is fixed. So NaNs propagate, and sums and arithmetic give
the same bits on every CPU.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from unistep import _llvm
from unistep._engines import bfloat16
from unistep._engines.kernels.codegen import Accumulator, PassGenerator
from unistep._engines.kernels.passes import Pass, Stream, chunk_width, passes_of, reduction_rows
from unistep._tracing.program import Program

_BINARY = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq"}
_INTRINSICS = {"abs": "fabs", "power": "pow"}
_SUFFIX = {"half": "f16", "float": "f32", "double": "f64", "i16": "i16"}
ELEMENT = {"float16": "half", "bfloat16": "i16", "float32": "float", "float64": "double"}

_INTEGER_INSTRUCTIONS = {"add": "add", "multiply": "mul", "and": "and", "xor": "xor", "shift": "lshr"}
_PREFETCH_DISTANCE = 128  # In elements.


class JobField(IntEnum):
    """The words of the array that a pass takes. From SPANS on, each is the address of a table."""

    NEXT_SPAN = 0  # The atomic counter by which threads claim spans.
    SPAN_COUNT = 1
    CHUNK_COUNT = 2
    TENSOR_COUNT = 3
    SPANS = 4  # Each span's first chunk, then the number of chunks.
    CHUNKS = 5  # As in `Tables`.
    TENSORS = 6  # As in `Tables`.
    GRADS = 7  # The gradients' addresses.
    SCALARS = 8  # Each cohort's host inputs.
    TOTALS = 9  # In the order of the program's global reductions.
    BY_CHUNK = 10  # For each reduction, every chunk's result, which its pass fills in.
    BY_TENSOR = 11  # For each reduction, every tensor's result, which later passes read.


def generate(program: Program, grad_type: str) -> str:
    """A module with the functions `pass0`, `pass1`, ...: the reducing passes, then the one that writes."""
    writer = LlvmWriter()
    for number, memory_pass in enumerate(passes_of(program)):
        _LlvmPass(writer, program, grad_type, memory_pass).write(f"pass{number}")
    return str(writer)


class _LlvmPass(PassGenerator):
    def __init__(self, writer: LlvmWriter, program: Program, grad_type: str, memory_pass: Pass) -> None:
        super().__init__(program, grad_type, memory_pass)
        self.writer, self.kind = writer, LlvmType(ELEMENT[program.dtype], 16 if program.dtype == "float32" else 8)

    def write(self, name: str) -> None:
        w = self.writer
        # Some CPUs lower their clock for 512-bit vectors. Only stochastic rounding has enough arithmetic to repay that.
        width = 512 if self.program.rounded else 256
        w.line(f'define void @{name}(ptr %job) nounwind "min-legal-vector-width"="{width}" {{\nentry:')
        kinds = {field: "ptr" if field >= JobField.SPANS else "i64" for field in JobField if field}
        self.job = {field: w.load(kind, "%job", field.value) for field, kind in kinds.items()}
        nodes, dtype = self.program.nodes, self.program.dtype
        accumulators = {i: _LlvmAccumulator(w, nodes[i].operation, dtype, self.kind) for i in self.reductions}
        self.accumulators = accumulators
        w.line("br label %claim\nclaim:")
        span = w.value("atomicrmw add ptr %job, i64 1 monotonic")
        w.branch(f"slt i64 {span}, {self.job[JobField.SPAN_COUNT]}", "span", "done")

        w.line("span:")
        first = w.load("i64", self.job[JobField.SPANS], span)
        end = w.load("i64", self.job[JobField.SPANS], w.value(f"add i64 {span}, 1"))
        w.line("br label %chunks\nchunks:")
        w.line(f"%chunk = phi i64 [{first}, %span], [%next.chunk, %close]")
        w.branch(f"slt i64 %chunk, {end}", "open", "claim")

        w.line("open:")
        length = self._open_chunk()
        for accumulator in accumulators.values():
            accumulator.reset()
        whole = w.value(f"and i64 {length}, {-self.kind.lanes}")
        w.line("br label %vectors\nvectors:")
        w.line("%at = phi i64 [0, %open], [%next.at, %advance]")
        w.branch(f"slt i64 %at, {whole}", "vector", "rest")
        w.line("vector:")
        if self.rounds and _prefetch_pays():
            self._prefetch()
        self._vector(None)
        w.line(f"br label %advance\nadvance:\n%next.at = add i64 %at, {self.kind.lanes}\nbr label %vectors")

        w.line("rest:")
        w.branch(f"slt i64 %at, {length}", "tail", "close")
        w.line("tail:")
        counts = self.kind.of("i32")
        left = w.splat(counts, w.value(f"trunc i64 {w.value(f'sub i64 {length}, %at')} to i32"), "i32")
        self._vector(w.value(f"icmp slt {counts} {counts.indices}, {left}"))
        w.line("br label %close\nclose:")
        for index, accumulator in accumulators.items():
            cell = self._cell(JobField.BY_CHUNK, JobField.CHUNK_COUNT, index, "%chunk")
            w.line(f"store double {accumulator.result()}, ptr {cell}")
        w.line("%next.chunk = add i64 %chunk, 1\nbr label %chunks\ndone:\nret void\n}")

    def _open_chunk(self) -> str:
        """Locates the chunk's streams and computes its scalars. Returns its length."""
        w, program = self.writer, self.program
        chunk = self._row(JobField.CHUNKS, "%chunk", chunk_width(program))
        tensor, start, length = (w.load("i64", chunk, column) for column in range(3))
        row = self._row(JobField.TENSORS, tensor, 1 + len(self.streams))
        bases = [w.load("ptr", self.job[JobField.GRADS], w.load("i64", row, 0))]
        bases += [w.load("ptr", row, column) for column in range(2, 1 + len(self.streams))]
        self.starts = {
            stream: w.offset(ELEMENT[storage], base, start)
            for (stream, storage), base in zip(self.streams.items(), bases, strict=True)
        }
        self.inputs, self.tensor = w.offset("double", self.job[JobField.SCALARS], w.load("i64", row, 1)), tensor
        wide = self._chunk_scalars(functools.partial(w.operation, DOUBLE))
        self.scalars = {index: w.splat(self.kind, scalar) for index, scalar in wide.items()}
        if self.rounds:
            record = w.offset("i64", self.job[JobField.TENSORS], w.load("i64", chunk, 3))
            self.rounder = _LlvmRounder(w, self.kind, program, record, self._load_count())
        return length

    def _prefetch(self) -> None:
        """Requests what a later vector will need. A prefetch cannot fault, even past the end of a tensor."""
        for stream in self.streams:
            stored, address = self._address(stream)
            ahead = self.writer.offset(stored.element, address, _PREFETCH_DISTANCE)
            self.writer.call("void", "llvm.prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", "3"), ("i32", "1"))

    def _vector(self, mask: str | None) -> None:
        """One vector of every stream. All loads come before the first store."""
        emit = functools.partial(self.writer.operation, self.kind)
        if outputs := self._compute(emit, self.order, lambda stream: self._read(stream, mask), mask):
            to_storage = functools.partial(self.writer.to_storage, self.kind)
            for stream, raw in self._stores(outputs, to_storage, lambda entries: self.rounder.rounded(entries, "%at")):
                self._write(stream, raw, mask)

    def _load_input(self, position: int) -> str:
        return self.writer.load("double", self.inputs, position)

    def _load_total(self, index: int) -> str:
        position = list(dict(self.program.global_reductions)).index(self.program.nodes[index].attribute)
        return self.writer.load("double", self.job[JobField.TOTALS], position)

    def _load_by_tensor(self, index: int) -> str:
        return self.writer.load("double", self._cell(JobField.BY_TENSOR, JobField.TENSOR_COUNT, index, self.tensor), 0)

    def _address(self, stream: Stream) -> tuple[LlvmType, str]:
        stored = self.kind.of(ELEMENT[self.streams[stream]])
        return stored, self.writer.offset(stored.element, self.starts[stream], "%at")

    def _read(self, stream: Stream, mask: str | None) -> str:
        w, (stored, address) = self.writer, self._address(stream)
        if mask is None:
            raw = w.value(f"load {stored}, ptr {address}, align 1")
        else:
            arguments = ("ptr", address), ("i32", "1"), (stored.of("i1"), mask), (stored, "zeroinitializer")
            raw = w.call(stored, f"llvm.masked.load.{stored.suffix}.p0", *arguments)
        return w.from_storage(self.kind, raw, self.streams[stream])

    def _write(self, stream: Stream, raw: str, mask: str | None) -> None:
        w, (stored, address) = self.writer, self._address(stream)
        if mask is None:
            w.line(f"store {stored} {raw}, ptr {address}, align 1")
        else:
            arguments = (stored, raw), ("ptr", address), ("i32", "1"), (stored.of("i1"), mask)
            w.call("void", f"llvm.masked.store.{stored.suffix}.p0", *arguments)

    def _row(self, table: JobField, index: str, width: int) -> str:
        return self.writer.offset(f"[{width} x i64]", self.job[table], index)

    def _cell(self, table: JobField, width: JobField, index: int, column: str) -> str:
        skipped = self.writer.value(f"mul i64 {self.job[width]}, {reduction_rows(self.program)[index]}")
        return self.writer.offset("double", self.writer.offset("double", self.job[table], skipped), column)


def _prefetch_pays() -> bool:
    """On AMD's Zen, the many instructions of stochastic rounding can keep the next vectors' loads from starting early.

    On Intel's Skylake a prefetch makes the pass a fifth slower.
    """
    return _llvm.cpu_name().startswith("znver")


class _LlvmAccumulator(Accumulator):
    def __init__(self, writer: LlvmWriter, operation: str, dtype: str, kind: LlvmType) -> None:
        """Create it in a function's entry block, where its stack cells must be."""
        super().__init__(operation, dtype)
        self._writer, self._kind, self._wide = writer, kind, kind.of("double")
        self._cells = [writer.value(f"alloca {self._wide}") for _ in range(self._sum_count)]

    def reset(self) -> None:
        for cell in self._cells:
            self._writer.line(f"store {self._wide} {self._wide.operand(self._neutral)}, ptr {cell}")

    def add(self, value: str, mask: str | None) -> None:
        writer, wide, emit = self._writer, self._wide, functools.partial(self._writer.operation, self._wide)
        if mask is not None:
            value = writer.select(self._kind, mask, value, self._neutral)
        if self._kind != wide:
            value = writer.value(f"fpext {self._kind} {value} to {wide}")
        for cell, term in zip(self._cells, self._terms(emit, value), strict=True):
            updated = emit(self._combine, writer.value(f"load {wide}, ptr {cell}"), term)
            writer.line(f"store {wide} {updated}, ptr {cell}")

    def result(self) -> str:
        writer, wide = self._writer, self._wide
        lanes = [(wide, writer.value(f"load {wide}, ptr {cell}")) for cell in self._cells]
        if self._operation == "max":
            return writer.call(DOUBLE, f"llvm.vector.reduce.fmaximum.{wide.suffix}", lanes[0])
        sums = [writer.call(DOUBLE, f"llvm.vector.reduce.fadd.{wide.suffix}", (DOUBLE, "0.0"), x) for x in lanes]
        return self._from_sums(functools.partial(writer.operation, DOUBLE), sums)


class _LlvmRounder:
    """Emits the stochastic rounding of one chunk. It implements `bfloat16.Integers`.

    `record` points at the chunk's record of counters in the `Tables`, and `count` is a double.
    """

    def __init__(self, writer: LlvmWriter, kind: LlvmType, program: Program, record: str, count: str) -> None:
        self._writer, self._floats, self._bits, self._record = writer, kind, kind.of("i32"), record
        self._keys = bfloat16.keys(self, program, self._splat(writer.value(f"fptoui double {count} to i64")))
        self._first, self._step = (self._splat(writer.load("i64", record, column)) for column in range(2))
        self._end = writer.offset("[3 x i64]", record, writer.load("i64", record, 2))

    def rounded(self, values: Sequence[str], at: str) -> list[str]:
        """The bits in bfloat16 of the program's rounded entries, for the vector that starts `at` into the chunk."""
        w, kind = self._writer, self._bits
        counters = self._counters(at)
        bits = [w.value(f"bitcast {self._floats} {value} to {kind}") for value in values]
        uppers = [self.apply("shift", each, 16) for each in bfloat16.rounded(self, bits, counters, self._keys)]
        return [w.value(f"trunc {kind} {upper} to {kind.of('i16')}") for upper in uppers]

    def apply(self, operation: str, a: str, b: str | int, /) -> str:
        return self._writer.value(f"{_INTEGER_INSTRUCTIONS[operation]} {self._bits} {a}, {self._bits.operand(b)}")

    def where_below(self, value: str, limit: int, a: str, b: str | int, /) -> str:
        is_below = self._writer.value(f"icmp slt {self._bits} {value}, {self._bits.operand(limit)}")
        return self._writer.select(self._bits, is_below, a, b)

    def _counters(self, at: str) -> str:
        """The vector's counters, by a loop over the jumps. A weight with torch's layout in memory has no jumps."""
        w, kind, floats = self._writer, self._bits, self._floats
        offsets = self.apply("add", self._splat(at), kind.indices)
        straight = self.apply("add", self.apply("multiply", offsets, self._step), self._first)
        name = w.unique("jumps")
        w.line(f"br label %{name}\n{name}:\nbr label %{name}.test\n{name}.test:")
        last = w.value(f"phi ptr [{self._record}, %{name}], [%{name}.jump, %{name}.add]")
        counters = w.value(f"phi {kind} [{straight}, %{name}], [%{name}.sum, %{name}.add]")
        w.branch(f"eq ptr {last}, {self._end}", f"{name}.done", f"{name}.add")
        w.line(f"{name}.add:\n%{name}.jump = getelementptr i64, ptr {last}, i64 3")
        *numbers, size = (self._splat(w.load("i64", f"%{name}.jump", column)) for column in range(3))
        phase, frequency = (w.value(f"bitcast {kind} {each} to {floats}") for each in numbers)
        shifted = w.operation(floats, "add", w.value(f"sitofp {kind} {offsets} to {floats}"), phase)
        spans = w.value(f"fptosi {floats} {w.operation(floats, 'multiply', shifted, frequency)} to {kind}")
        w.line(f"%{name}.sum = add {kind} {counters}, {self.apply('multiply', spans, size)}")
        w.line(f"br label %{name}.test\n{name}.done:")
        return counters

    def _splat(self, word: str) -> str:
        return self._writer.splat(self._bits, self._writer.value(f"trunc i64 {word} to i32"), "i32")


class LlvmType(NamedTuple):
    """An LLVM scalar or vector type."""

    element: str
    lanes: int = 0  # 0 for a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def of(self, element: str) -> LlvmType:
        return LlvmType(element, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIX[self.element]

    @property
    def indices(self) -> str:
        return f"<{', '.join(f'{self.element} {lane}' for lane in range(self.lanes))}>"

    def operand(self, value: str | float) -> str:
        """A number as a constant of this type. The name of a value stays as it is."""
        if isinstance(value, str):
            return value
        is_integer = self.element.startswith("i")
        text = str(int(value)) if is_integer else f"0x{struct.pack('>d', value).hex().upper()}"
        return f"splat ({self.element} {text})" if self.lanes else text


DOUBLE = LlvmType("double")


class LlvmWriter:
    """Builds an LLVM module's text, one instruction at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}

    def __str__(self) -> str:
        return "\n".join([*self._lines, *self._declarations])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def unique(self, stem: str) -> str:
        """A name for a label, or for a value that is used before it is written. Emit a line before asking again."""
        return f"{stem}{len(self._lines)}"

    def value(self, instruction: str) -> str:
        name = self.unique("%v")
        self.line(f"{name} = {instruction}")
        return name

    def call(self, result: LlvmType | str, function: str, *arguments: tuple[LlvmType | str, str]) -> str:
        self._declarations[f"declare {result} @{function}({', '.join(str(kind) for kind, _ in arguments)})"] = None
        call = f"call {result} @{function}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.value(call)
        self.line(call)
        return ""

    def offset(self, element: str, base: str, index: str | int) -> str:
        return self.value(f"getelementptr {element}, ptr {base}, i64 {index}")

    def load(self, element: str, base: str, index: str | int) -> str:
        return self.value(f"load {element}, ptr {self.offset(element, base, index)}")

    def branch(self, comparison: str, then: str, otherwise: str) -> None:
        self.line(f"br i1 {self.value(f'icmp {comparison}')}, label %{then}, label %{otherwise}")

    def select(self, kind: LlvmType, condition: str, a: str | float, b: str | float) -> str:
        return self.value(f"select {kind.of('i1')} {condition}, {kind} {kind.operand(a)}, {kind} {kind.operand(b)}")

    def operation(self, kind: LlvmType, name: str, *given: str | float, attribute: object = None) -> str:
        operands = list(map(kind.operand, given))
        if name in _BINARY:
            return self.value(f"{_BINARY[name]} {kind} {operands[0]}, {operands[1]}")
        if name in _COMPARISONS:
            holds = self.value(f"fcmp {_COMPARISONS[name]} {kind} {operands[0]}, {operands[1]}")
            return self.select(kind, holds, 1, 0)
        if name == "negative":
            return self.value(f"fneg {kind} {operands[0]}")
        if name == "where":
            return self.select(kind, self.value(f"fcmp une {kind} {operands[0]}, {kind.operand(0)}"), *operands[1:])
        if name == "broadcast":
            return operands[0]
        if name == "round":
            return self.from_storage(kind, self.to_storage(kind, operands[0], str(attribute)), str(attribute))
        return self.call(kind, f"llvm.{_INTRINSICS.get(name, name)}.{kind.suffix}", *((kind, x) for x in operands))

    def splat(self, kind: LlvmType, scalar: str, source: str = "double") -> str:
        """Broadcasts a scalar to every lane."""
        if source != kind.element:
            scalar = self.value(f"fptrunc {source} {scalar} to {kind.element}")
        first = self.value(f"insertelement {kind} poison, {kind.element} {scalar}, i32 0")
        return self.value(f"shufflevector {kind} {first}, {kind} poison, {kind.of('i32')} zeroinitializer")

    def from_storage(self, kind: LlvmType, stored: str, storage: str) -> str:
        if storage == "float16":
            return self.value(f"fpext {kind.of('half')} {stored} to {kind}")
        if storage == "bfloat16":
            # bfloat16 is the upper half of a float32. Integer operations need no support from the CPU.
            bits = kind.of("i32")
            widened = self.value(f"zext {kind.of('i16')} {stored} to {bits}")
            shifted = self.value(f"shl {bits} {widened}, {bits.operand(16)}")
            return self.value(f"bitcast {bits} {shifted} to {kind}")
        return stored

    def to_storage(self, kind: LlvmType, value: str, storage: str) -> str:
        """Rounds to the nearest stored value, ties to even."""
        if storage == "float16":
            return self.value(f"fptrunc {kind} {value} to {kind.of('half')}")
        if storage == "bfloat16":
            bits = kind.of("i32")
            raw = self.value(f"bitcast {kind} {value} to {bits}")
            upper = self.value(f"lshr {bits} {raw}, {bits.operand(16)}")
            odd = self.value(f"and {bits} {upper}, {bits.operand(1)}")
            half_unit = self.value(f"add {bits} {odd}, {bits.operand(0x7FFF)}")
            raised = self.value(f"add {bits} {raw}, {half_unit}")
            rounded = self.value(f"lshr {bits} {raised}, {bits.operand(16)}")
            is_nan = self.value(f"fcmp uno {kind} {value}, {value}")
            chosen = self.select(bits, is_nan, 0x7FC0, rounded)
            return self.value(f"trunc {bits} {chosen} to {kind.of('i16')}")
        return value
