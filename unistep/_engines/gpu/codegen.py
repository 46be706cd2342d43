"""Writes a program as Triton kernels, one for each pass over memory, and the kernels that combine their results.

A pass is launched with one block of threads for each chunk, which walks through it a tile at a time. Whole tiles are
moved 16 bytes a thread if all of the chunk's addresses allow that. The rest is moved by element, under a mask.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from unistep._engines.fused.passes import evaluated, reducing_passes, reduction_rows
from unistep._engines.fused.tables import Stream, chunk_width, streams
from unistep._engines.gpu.arithmetic import ELEMENT, Writer, filled, pointer
from unistep._engines.gpu.reductions import Accumulator
from unistep._engines.gpu.rounder import Rounder
from unistep._tracing.program import Program, Site
from unistep._tracing.value import Level


class Tiling(NamedTuple):
    tile: int  # The elements that a block of threads takes at once.
    warps: int


class Geometry(NamedTuple):
    """The same on every GPU, because it fixes the order of sums."""

    chunk: int
    reducing: Tiling
    writing: Tiling  # With 4 elements a thread, tensors of all types are spread over the threads alike.
    combining: Tiling


GEOMETRY = Geometry(8192, Tiling(2048, 4), Tiling(1024, 8), Tiling(2048, 8))


class Arguments(NamedTuple):
    """What every pass takes first. Then come the addresses of its totals, and in the pass that writes, of the gate."""

    chunks: int  # The addresses of two of the `Tables`.
    tensors: int
    inputs: int  # That of the 8-byte words which a tensor's row points into: gradients' addresses, and scalars.
    by_chunk: int  # That of a row for each reduction, which its pass fills.
    by_tensor: int  # That of a row for each reduction, which later passes read.
    chunk_count: int
    tensor_count: int


class Source(NamedTuple):
    name: str
    text: str
    warps: int


class Kernel(NamedTuple):
    source: Source
    totals: tuple[Site, ...]  # Those that it takes.


@functools.lru_cache(maxsize=256)
def generate(program: Program, grad_type: str) -> tuple[Kernel, ...]:
    """The reducing passes, then the one that writes."""
    passes = [*(each.reductions for each in reducing_passes(program)), ()]
    return tuple(_Pass(program, grad_type, reductions).write() for reductions in passes)


@functools.cache
def combiner(operation: str) -> Source:
    """Reduces runs of `count` float64 values. Block i takes those from `firsts[i]` on; the last, all that are left."""
    name, (tile, warps) = f"unistep_combine_{operation}", GEOMETRY.combining
    w = Writer(name, ("values", "firsts", "count", "results"))
    run = w.value("tl.program_id(0)")
    first = w.value(f"{pointer('firsts', 'tl.int64')} + {run}")
    start = w.value(f"tl.load({first})")
    end = w.value(f"tl.load({first} + 1, mask={run} + 1 < tl.num_programs(0), other=count)")
    accumulator = Accumulator(w, operation, "float64", tile)
    with w.loop(start, end, tile) as at:
        places = w.value(f"{at} + tl.arange(0, {tile})")
        mask = w.value(f"{places} < {end}")
        accumulator.add(w.value(f"tl.load({pointer('values', 'tl.float64')} + {places}, mask={mask})"), mask)
    w.line(f"tl.store({pointer('results', 'tl.float64')} + {run}, {accumulator.result()})")
    return Source(name, str(w), warps)


class _Pass:
    def __init__(self, program: Program, grad_type: str, reductions: tuple[int, ...]) -> None:
        self.program, self.reductions = program, reductions
        self.name = "unistep_reduce" if reductions else "unistep_write"
        self.tiling = GEOMETRY.reducing if reductions else GEOMETRY.writing
        self.streams, self.order = streams(program, grad_type), evaluated(program, reductions)
        self.totals = [index for index in self.order if program.nodes[index].operation == "total"]
        last = [f"total{place}" for place in range(len(self.totals))] + ([] if reductions else ["gate"])
        self.writer = Writer(self.name, [*Arguments._fields, *last])

    def write(self) -> Kernel:
        w, nodes, (tile, warps) = self.writer, self.program.nodes, self.tiling
        w.line("chunk = tl.program_id(0).to(tl.int64)")
        w.line(f"place = {pointer('chunks', 'tl.int64')} + chunk * {chunk_width(self.program)}")
        w.line("tensor = tl.load(place)")
        w.line("start = tl.load(place + 1)")
        w.line("length = tl.load(place + 2).to(tl.int32)")
        w.line(f"row = {pointer('tensors', 'tl.int64')} + tensor * {1 + len(self.streams)}")
        if not self.reductions:
            gate = w.value(f"tl.load({pointer('gate', 'tl.float64')})")
            w.line(f"length = tl.where(tl.abs({gate}) < {filled(float('inf'))}, length, 0)")
        self.starts, self.scalars = self._starts(), self._scalars()
        self.accumulators = {i: Accumulator(w, nodes[i].operation, self.program.dtype, tile) for i in self.reductions}

        low_bits = " | ".join(f"{start}.to(tl.int64)" for start in self.starts.values()) or "chunk * 0"
        w.line(f"whole = tl.where((({low_bits}) & 15) == 0, length & {-tile}, 0)")
        with w.loop("0", "whole", tile) as at:
            self._tile(w.value(f"{at} + tl.arange(0, {tile})"), None)
        with w.loop("whole", "length", tile) as at:
            places = w.value(f"{at} + tl.arange(0, {tile})")
            self._tile(places, w.value(f"{places} < length"))
        for index, accumulator in self.accumulators.items():
            w.line(f"tl.store({self._cell('chunk', index)}, {accumulator.result()})")
        return Kernel(Source(self.name, str(w), warps), tuple(nodes[index].attribute for index in self.totals))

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
        """The chunk's scalars, worked out in float64 and then given the type of the arithmetic."""
        w, program = self.writer, self.program
        inputs = w.value(f"{pointer('inputs', 'tl.float64')} + tl.load(row + 1)")
        wide: dict[int, str] = {}
        for index in self.order:
            node = program.nodes[index]
            if node.level <= Level.HOST:
                wide[index] = w.value(f"tl.load({inputs} + {program.host_inputs.index(index)})")
            elif node.operation == "total":
                wide[index] = w.value(f"tl.load({pointer(f'total{self.totals.index(index)}', 'tl.float64')})")
            elif node.is_reduction:
                wide[index] = w.value(f"tl.load({self._cell('tensor', index)})")
            elif node.level is Level.REDUCED:
                wide[index] = w.wide(node.operation, *(wide[i] for i in node.arguments))
        if program.rounded and not self.reductions:
            record = w.value(f"{pointer('tensors', 'tl.int64')} + tl.load(place + 3)")
            count = w.value(f"tl.load({inputs} + {program.host_inputs.index(program.count)})")
            self.rounder = Rounder(w, program, record, count)
        used = {i for index in self.order if index not in wide for i in program.nodes[index].arguments}
        return {i: w.value(f"{name}.to({ELEMENT[program.dtype]})") for i, name in wide.items() if i in used}

    def _tile(self, places: str, mask: str | None) -> None:
        """One tile of every stream. All loads come before the first store."""
        w, nodes, values = self.writer, self.program.nodes, dict(self.scalars)
        form, masked = ("{}", f", mask={mask}") if mask else ("tl.multiple_of({}, 16)", "")
        pointers = {stream: w.value(form.format(f"{start} + {places}")) for stream, start in self.starts.items()}
        tensors = [index for index in self.order if nodes[index].level is Level.TENSOR]
        # Loads go first, so that all are under way before a division branches.
        for index in sorted(tensors, key=lambda index: bool(nodes[index].arguments)):
            node = nodes[index]
            if node.arguments:
                operands = [values[argument] for argument in node.arguments]
                values[index] = w.operation(node.operation, self.program.dtype, operands, node.attribute)
            else:
                stream = node.operation, node.attribute
                values[index] = w.from_storage(w.value(f"tl.load({pointers[stream]}{masked})"), self.streams[stream])
        for index, accumulator in self.accumulators.items():
            accumulator.add(values[nodes[index].arguments[0]], mask)
        if not self.reductions:
            if mask:  # Here Triton may have one thread load an element and another store it.
                w.line("tl.debug_barrier()")
            outputs = dict(zip(list(self.streams)[1:], map(values.__getitem__, self.program.outputs), strict=True))
            rounded: list[Stream] = [("state", name) for name in self.program.rounded]
            held = self.rounder.rounded([outputs[stream] for stream in rounded], places) if rounded else []
            for stream, value in outputs.items():
                raw = held[rounded.index(stream)] if stream in rounded else w.to_storage(value, self.streams[stream])
                w.line(f"tl.store({pointers[stream]}, {raw}{masked})")

    def _cell(self, unit: str, reduction: int) -> str:
        """This chunk's or this tensor's result of a reduction."""
        row = reduction_rows(self.program)[reduction]
        return f"{pointer(f'by_{unit}', 'tl.float64')} + ({unit}_count * {row} + {unit})"
