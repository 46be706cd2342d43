"""Writes the LLVM instructions that round state to bfloat16."""

from __future__ import annotations

from collections.abc import Sequence

from unistep._engines import rounding
from unistep._engines.fused.arithmetic import Type, Writer
from unistep._tracing.program import Program

_INSTRUCTIONS = {"add": "add", "multiply": "mul", "and": "and", "xor": "xor", "shift": "lshr"}


class Rounder:
    """For one chunk. `record` points at its record in the `Tables`, and `count` is a double."""

    def __init__(self, writer: Writer, kind: Type, program: Program, record: str, count: str) -> None:
        self._writer, self._floats, self._bits, self._record = writer, kind, kind.of("i32"), record
        self._keys = rounding.keys(self, program, self._splat(writer.value(f"fptoui double {count} to i64")))
        self._first, self._step = (self._splat(self._word(record, place)) for place in range(2))
        self._end = writer.value(f"getelementptr [3 x i64], ptr {record}, i64 {self._word(record, 2)}")

    def rounded(self, values: Sequence[str], at: str) -> list[str]:
        """The bits in bfloat16 of the program's rounded entries, for the vector that starts `at` into the chunk."""
        w, kind = self._writer, self._bits
        counters = self._counters(at)
        bits = [w.value(f"bitcast {self._floats} {value} to {kind}") for value in values]
        uppers = [self.apply("shift", each, 16) for each in rounding.rounded(self, bits, counters, self._keys)]
        return [w.value(f"trunc {kind} {upper} to {kind.of('i16')}") for upper in uppers]

    def apply(self, operation: str, a: str, b: str | int, /) -> str:
        return self._writer.value(f"{_INSTRUCTIONS[operation]} {self._bits} {a}, {self._operand(b)}")

    def where_below(self, value: str, limit: int, a: str, b: str | int, /) -> str:
        is_below = self._writer.value(f"icmp slt {self._bits} {value}, {self._operand(limit)}")
        return self._writer.select(self._bits, is_below, a, self._operand(b))

    def _counters(self, at: str) -> str:
        """With a loop over the jumps. A weight that lies in memory as in torch has none."""
        w, kind, floats = self._writer, self._bits, self._floats
        places = self.apply("add", self._splat(at), f"<{', '.join(f'i32 {lane}' for lane in range(kind.lanes))}>")
        straight = self.apply("add", self.apply("multiply", places, self._step), self._first)
        name = w.unique("jumps")
        w.line(f"br label %{name}\n{name}:\nbr label %{name}.test\n{name}.test:")
        last = w.value(f"phi ptr [{self._record}, %{name}], [%{name}.jump, %{name}.add]")
        counters = w.value(f"phi {kind} [{straight}, %{name}], [%{name}.sum, %{name}.add]")
        is_done = w.value(f"icmp eq ptr {last}, {self._end}")
        w.line(f"br i1 {is_done}, label %{name}.done, label %{name}.add\n{name}.add:")
        w.line(f"%{name}.jump = getelementptr i64, ptr {last}, i64 3")
        *numbers, size = (self._splat(self._word(f"%{name}.jump", place)) for place in range(3))
        phase, frequency = (w.value(f"bitcast {kind} {each} to {floats}") for each in numbers)
        shifted = w.operation("add", floats, [w.value(f"sitofp {kind} {places} to {floats}"), phase])
        spans = w.value(f"fptosi {floats} {w.operation('multiply', floats, [shifted, frequency])} to {kind}")
        w.line(f"%{name}.sum = add {kind} {counters}, {self.apply('multiply', spans, size)}")
        w.line(f"br label %{name}.test\n{name}.done:")
        return counters

    def _word(self, address: str, place: int) -> str:
        w = self._writer
        return w.value(f"load i64, ptr {w.value(f'getelementptr i64, ptr {address}, i64 {place}')}")

    def _splat(self, word: str) -> str:
        return self._writer.splat(self._bits, self._writer.value(f"trunc i64 {word} to i32"), "i32")

    def _operand(self, value: str | int) -> str:
        return value if isinstance(value, str) else self._bits.constant(value)
