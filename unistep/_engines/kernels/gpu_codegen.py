"""Generates a program's GPU kernels in Triton: one for each pass, and those that combine the chunks' results.

A pass is launched with one block of threads for each chunk, which goes through it a *tile* at a time. Whole tiles are
moved 16 bytes a thread if all of the chunk's addresses are aligned. The rest is moved by element, under a mask.

Triton's own `/` and `sqrt` are approximate in float32, and its `maximum` drops NaNs. The forms here round as IEEE 754
says and propagate NaNs, like those of the CPU kernel.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unistep._engines import bfloat16
from unistep._engines.kernels.codegen import Accumulator, PassGenerator
from unistep._engines.kernels.passes import Pass, Stream, chunk_width, passes_of, reduction_rows
from unistep._tracing.program import Program, ReductionId

# bfloat16 is handled as the upper half of a float32's bits, which Triton's interpreter rounds as a GPU does.
ELEMENT = {"float16": "tl.float16", "bfloat16": "tl.uint16", "float32": "tl.float32", "float64": "tl.float64"}

_SOURCE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "libdevice.pow({0}, {1})",
    "negative": "{0} * -1.0",  # Triton's minus subtracts from zero, which never gives −0.
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "libdevice.exp({0})",
    "log": "libdevice.log({0})",
    "tanh": "libdevice.tanh({0})",
    "floor": "tl.floor({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "less": "({0} < {1}).to({kind})",
    "less_equal": "({0} <= {1}).to({kind})",
    "equal": "({0} == {1}).to({kind})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "broadcast": "{0}",
}
_IN_FLOAT32 = _SOURCE | {"divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_BY_LIBRARY = frozenset({"divide", "sqrt", "floor", "power", "exp", "log", "tanh"})  # libdevice does these in float32.

_INTEGER_OPERATORS = {"add": "+", "multiply": "*", "and": "&", "xor": "^", "shift": ">>"}


class Tiling(NamedTuple):
    tile: int  # The elements that a block of threads takes at once.
    warps: int


class Geometry(NamedTuple):
    """The sizes of chunks and tiles. They are the same on every GPU, because they fix the order of sums."""

    chunk: int
    reducing: Tiling
    writing: Tiling  # With 4 elements a thread, all dtypes map elements to threads in the same way.
    combining: Tiling


GEOMETRY = Geometry(8192, Tiling(2048, 4), Tiling(1024, 8), Tiling(2048, 8))


class PassArguments(NamedTuple):
    """Every pass's first arguments. Then come the addresses of its totals and, if it writes, of `found_inf`."""

    chunks: int  # The addresses of two of the `Tables`.
    tensors: int
    inputs: int  # The address of the 8-byte words that change on each update: gradients' addresses, and scalars.
    by_chunk: int  # The address of each reduction's results by chunk, which its pass fills in.
    by_tensor: int  # The address of each reduction's results by tensor, which later passes read.
    chunk_count: int
    tensor_count: int


class KernelSource(NamedTuple):
    name: str
    text: str
    warps: int


class Kernel(NamedTuple):
    source: KernelSource
    totals: tuple[ReductionId, ...]  # The global reductions whose totals it takes.


@functools.lru_cache(maxsize=256)
def generate(program: Program, grad_type: str) -> tuple[Kernel, ...]:
    """The reducing passes, then the one that writes."""
    return tuple(_TritonPass(program, grad_type, memory_pass).write() for memory_pass in passes_of(program))


@functools.cache
def combiner(operation: str) -> KernelSource:
    """A segmented reduction of `count` float64 values. Block i's segment starts at `firsts[i]`."""
    name, (tile, warps) = f"unistep_combine_{operation}", GEOMETRY.combining
    w = TritonWriter(name, ("values", "firsts", "count", "results"))
    run = w.value("tl.program_id(0)")
    first = w.value(f"{pointer('firsts', 'tl.int64')} + {run}")
    start = w.value(f"tl.load({first})")
    end = w.value(f"tl.load({first} + 1, mask={run} + 1 < tl.num_programs(0), other=count)")
    accumulator = _TritonAccumulator(w, operation, "float64", tile)
    with w.loop(start, end, tile) as at:
        offsets = w.value(f"{at} + tl.arange(0, {tile})")
        mask = w.value(f"{offsets} < {end}")
        accumulator.add(w.value(f"tl.load({pointer('values', 'tl.float64')} + {offsets}, mask={mask})"), mask)
    w.line(f"tl.store({pointer('results', 'tl.float64')} + {run}, {accumulator.result()})")
    return KernelSource(name, str(w), warps)


class _TritonPass(PassGenerator):
    def __init__(self, program: Program, grad_type: str, memory_pass: Pass) -> None:
        super().__init__(program, grad_type, memory_pass)
        reductions = self.reductions
        self.name = "unistep_reduce" if reductions else "unistep_write"
        self.tiling = GEOMETRY.reducing if reductions else GEOMETRY.writing
        self.totals = [index for index in self.order if program.nodes[index].operation == "total"]
        last = [f"total{place}" for place in range(len(self.totals))] + ([] if reductions else ["found_inf"])
        self.writer = TritonWriter(self.name, [*PassArguments._fields, *last])

    def write(self) -> Kernel:
        w, nodes, (tile, warps) = self.writer, self.program.nodes, self.tiling
        w.line("chunk = tl.program_id(0).to(tl.int64)")
        w.line(f"place = {pointer('chunks', 'tl.int64')} + chunk * {chunk_width(self.program)}")
        w.line("tensor = tl.load(place)")
        w.line("start = tl.load(place + 1)")
        w.line("length = tl.load(place + 2).to(tl.int32)")
        w.line(f"row = {pointer('tensors', 'tl.int64')} + tensor * {1 + len(self.streams)}")
        if not self.reductions:  # A skipped update treats every chunk as empty.
            found_inf = w.value(f"tl.load({pointer('found_inf', 'tl.float64')})")
            w.line(f"length = tl.where(tl.abs({found_inf}) < {filled(float('inf'))}, length, 0)")
        self.starts, self.scalars = self._starts(), self._scalars()
        dtype = self.program.dtype
        self.accumulators = {i: _TritonAccumulator(w, nodes[i].operation, dtype, tile) for i in self.reductions}

        low_bits = " | ".join(f"{start}.to(tl.int64)" for start in self.starts.values()) or "chunk * 0"
        w.line(f"whole = tl.where((({low_bits}) & 15) == 0, length & {-tile}, 0)")
        with w.loop("0", "whole", tile) as at:
            self._tile(w.value(f"{at} + tl.arange(0, {tile})"), None)
        with w.loop("whole", "length", tile) as at:
            offsets = w.value(f"{at} + tl.arange(0, {tile})")
            self._tile(offsets, w.value(f"{offsets} < length"))
        for index, accumulator in self.accumulators.items():
            w.line(f"tl.store({self._cell('chunk', index)}, {accumulator.result()})")
        return Kernel(KernelSource(self.name, str(w), warps), tuple(nodes[index].attribute for index in self.totals))

    def _starts(self) -> dict[Stream, str]:
        """Where the chunk starts in each stream that the pass touches."""
        w, nodes, starts = self.writer, self.program.nodes, {}
        read = {(nodes[index].operation, nodes[index].attribute) for index in self.order}
        for column, (stream, storage) in enumerate(self.streams.items()):
            if stream in read or (column and not self.reductions):
                place = f"row + {column + 1}" if column else f"{pointer('inputs', 'tl.int64')} + tl.load(row)"
                starts[stream] = w.value(f"{pointer(f'tl.load({place})', ELEMENT[storage])} + start")
        return starts

    def _scalars(self) -> dict[int, str]:
        """The chunk's scalars that elementwise nodes read, computed in float64 and cast to the arithmetic type."""
        w, program = self.writer, self.program
        self.inputs = w.value(f"{pointer('inputs', 'tl.float64')} + tl.load(row + 1)")
        wide = self._chunk_scalars(w.wide)
        if self.rounds:
            record = w.value(f"{pointer('tensors', 'tl.int64')} + tl.load(place + 3)")
            self.rounder = _TritonRounder(w, program, record, self._load_count())
        used = {i for index in self.order if index not in wide for i in program.nodes[index].arguments}
        return {i: w.value(f"{name}.to({ELEMENT[program.dtype]})") for i, name in wide.items() if i in used}

    def _tile(self, offsets: str, mask: str | None) -> None:
        """One tile of every stream. All loads come before the first store."""
        w, nodes = self.writer, self.program.nodes
        form, masked = ("{}", f", mask={mask}") if mask else ("tl.multiple_of({}, 16)", "")
        pointers = {stream: w.value(form.format(f"{start} + {offsets}")) for stream, start in self.starts.items()}

        def load(stream: Stream) -> str:
            return w.from_storage(w.value(f"tl.load({pointers[stream]}{masked})"), self.streams[stream])

        # Loads go first, so that all are under way before a division branches.
        loads_first = sorted(self.order, key=lambda index: bool(nodes[index].arguments))
        if outputs := self._compute(functools.partial(w.operation, self.program.dtype), loads_first, load, mask):
            if mask:  # Here Triton may have one thread load an element and another store it.
                w.line("tl.debug_barrier()")
            for stream, raw in self._stores(outputs, w.to_storage, lambda state: self.rounder.rounded(state, offsets)):
                w.line(f"tl.store({pointers[stream]}, {raw}{masked})")

    def _load_input(self, position: int) -> str:
        return self.writer.value(f"tl.load({self.inputs} + {position})")

    def _load_total(self, index: int) -> str:
        return self.writer.value(f"tl.load({pointer(f'total{self.totals.index(index)}', 'tl.float64')})")

    def _load_by_tensor(self, index: int) -> str:
        return self.writer.value(f"tl.load({self._cell('tensor', index)})")

    def _cell(self, scope: str, index: int) -> str:
        """The address of a reduction's result for this "chunk" or this "tensor"."""
        row = reduction_rows(self.program)[index]
        return f"{pointer(f'by_{scope}', 'tl.float64')} + ({scope}_count * {row} + {scope})"


class _TritonAccumulator(Accumulator):
    """Nothing is atomic, and an element's lane depends only on its index.

    So a result depends neither on the order in which the GPU runs the chunks nor on a tensor's address.
    """

    def __init__(self, writer: TritonWriter, operation: str, dtype: str, tile: int) -> None:
        super().__init__(operation, dtype)
        self._writer = writer
        self._cells = [writer.value(filled(self._neutral, (tile,))) for _ in range(self._sum_count)]

    def add(self, value: str, mask: str | None) -> None:
        writer = self._writer
        value = writer.value(f"{value}.to(tl.float64)")
        if mask is not None:
            value = writer.value(f"tl.where({mask}, {value}, {filled(self._neutral)})")
        for cell, term in zip(self._cells, self._terms(writer.wide, value), strict=True):
            writer.line(f"{cell} = {writer.wide(self._combine, cell, term)}")

    def result(self) -> str:
        writer, first = self._writer, self._cells[0]
        if self._operation == "max":  # tl.max ignores NaNs.
            nans = writer.value(f"tl.sum(({first} != {first}).to(tl.int32), 0)")
            return writer.wide("where", nans, math.nan, writer.value(f"tl.max({first}, 0)"))
        return self._from_sums(writer.wide, [writer.value(f"tl.sum({cell}, 0)") for cell in self._cells])


class _TritonRounder:
    """Emits the stochastic rounding of one chunk, in uint32. It implements `bfloat16.Integers`.

    `record` points at the chunk's record of counters in the `Tables`, and `count` is a float64.
    """

    def __init__(self, writer: TritonWriter, program: Program, record: str, count: str) -> None:
        self._writer, self._record = writer, record
        self._keys = bfloat16.keys(self, program, writer.value(f"{count}.to(tl.int64).to(tl.uint32)"))
        self._first, self._step = self._word("0"), self._word("1")
        self._end = writer.value(f"3 + 3 * tl.load({record} + 2).to(tl.int32)")

    def rounded(self, values: Sequence[str], offsets: str) -> list[str]:
        """The bits in bfloat16 of the program's rounded entries, for the elements at these offsets in the chunk."""
        w = self._writer
        counters = w.value(f"{offsets}.to(tl.uint32) * {self._step} + {self._first}")
        with w.loop("3", self._end, 3) as jump:
            phase, frequency = (f"{self._word(f'{jump} + {i}')}.to(tl.float32, bitcast=True)" for i in range(2))
            spans = w.value(f"(({offsets}.to(tl.float32) + {phase}) * {frequency}).to(tl.uint32)")
            w.line(f"{counters} += {spans} * {self._word(f'{jump} + 2')}")
        bits = [w.value(f"{value}.to(tl.uint32, bitcast=True)") for value in values]
        return [f"({each} >> 16).to(tl.uint16)" for each in bfloat16.rounded(self, bits, counters, self._keys)]

    def apply(self, operation: str, a: str, b: str | int, /) -> str:
        return self._writer.value(f"{a} {_INTEGER_OPERATORS[operation]} {_operand(b)}")

    def where_below(self, value: str, limit: int, a: str, b: str | int, /) -> str:
        return self._writer.value(f"tl.where({value} < {_operand(limit)}, {a}, {_operand(b)})")

    def _word(self, column: str) -> str:
        return self._writer.value(f"tl.load({self._record} + {column}).to(tl.uint32)")


def _operand(value: str | int) -> str:
    return value if isinstance(value, str) else f"tl.full((), {value % 2**32}, tl.uint32)"


@functools.cache
def flushes_subnormals() -> bool:
    """Before Triton 3.6, NVIDIA's libdevice always flushes float32's subnormal numbers to zero."""
    try:
        from triton.backends.nvidia.compiler import CUDAOptions
    except Exception:  # Building the kernel will say what is wrong with Triton.
        return False
    return not hasattr(CUDAOptions, "enable_reflect_ftz")


class TritonWriter:
    """Builds a Triton kernel's text, one statement at a time. All of its parameters are int64."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._depth = 1
        self.wide = functools.partial(self.operation, "float64")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def value(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        counter = f"at{len(self._lines)}"
        self.line(f"for {counter} in range({start}, {stop}, {step}):")
        self._depth += 1
        yield counter
        self._depth -= 1

    def operation(self, dtype: str, name: str, *given: str | float, attribute: object = None) -> str:
        operands = [each if isinstance(each, str) else filled(each) for each in given]
        if name == "round":
            return self.from_storage(self.to_storage(operands[0], str(attribute)), str(attribute))
        if dtype == "float32" and name in _BY_LIBRARY and flushes_subnormals():
            # A quotient or a root in float64 rounds to the same bits.
            wide = self.wide(name, *(self.value(f"{each}.to(tl.float64)") for each in operands))
            return self.value(f"{wide}.to(tl.float32)")
        if name == "power":  # libdevice's functions do not broadcast.
            operands = [self.value(f"tl.broadcast({operands[0]}, {operands[1]})[{place}]") for place in range(2)]
        source = _IN_FLOAT32 if dtype == "float32" else _SOURCE
        return self.value(source[name].format(*operands, kind=ELEMENT[dtype]))

    def from_storage(self, stored: str, storage: str) -> str:
        if storage == "float16":
            return self.value(f"{stored}.to(tl.float32)")
        if storage == "bfloat16":
            return self.value(f"({stored}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)")
        return stored

    def to_storage(self, value: str, storage: str) -> str:
        """Rounds to the nearest stored value, ties to even."""
        if storage == "float16":
            return self.value(f"{value}.to(tl.float16)")
        if storage == "bfloat16":
            bits = self.value(f"{value}.to(tl.uint32, bitcast=True)")
            rounded = self.value(f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16")
            return self.value(f"tl.where({value} != {value}, 0x7FC0, {rounded}).to(tl.uint16)")
        return value


def filled(number: float, shape: tuple[int, ...] = ()) -> str:
    """A float64 constant. Triton would treat a bare literal as float32."""
    return f"tl.full({shape}, float('{number!r}'), tl.float64)"


def pointer(address: str, element: str) -> str:
    return f"{address}.to(tl.pointer_type({element}))"
