"""Writes the Triton statements that round state to bfloat16."""

from __future__ import annotations

from collections.abc import Sequence

from unistep._engines import rounding
from unistep._engines.gpu.arithmetic import Writer
from unistep._tracing.program import Program

_OPERATORS = {"add": "+", "multiply": "*", "and": "&", "xor": "^", "shift": ">>"}


class Rounder:
    """For one chunk, in uint32. `record` points at its record in the `Tables`, and `count` is a float64."""

    def __init__(self, writer: Writer, program: Program, record: str, count: str) -> None:
        self._writer, self._record = writer, record
        self._keys = rounding.keys(self, program, writer.value(f"{count}.to(tl.int64).to(tl.uint32)"))
        self._first, self._step = self._word("0"), self._word("1")
        self._end = writer.value(f"3 + 3 * tl.load({record} + 2).to(tl.int32)")

    def rounded(self, values: Sequence[str], places: str) -> list[str]:
        """The bits in bfloat16 of the program's rounded entries, for the elements at these places in the chunk."""
        w = self._writer
        counters = w.value(f"{places}.to(tl.uint32) * {self._step} + {self._first}")
        with w.loop("3", self._end, 3) as jump:
            phase, frequency = (f"{self._word(f'{jump} + {place}')}.to(tl.float32, bitcast=True)" for place in range(2))
            spans = w.value(f"(({places}.to(tl.float32) + {phase}) * {frequency}).to(tl.uint32)")
            w.line(f"{counters} += {spans} * {self._word(f'{jump} + 2')}")
        bits = [w.value(f"{value}.to(tl.uint32, bitcast=True)") for value in values]
        return [f"({each} >> 16).to(tl.uint16)" for each in rounding.rounded(self, bits, counters, self._keys)]

    def apply(self, operation: str, a: str, b: str | int, /) -> str:
        return self._writer.value(f"{a} {_OPERATORS[operation]} {_operand(b)}")

    def where_below(self, value: str, limit: int, a: str, b: str | int, /) -> str:
        return self._writer.value(f"tl.where({value} < {_operand(limit)}, {a}, {_operand(b)})")

    def _word(self, place: str) -> str:
        return self._writer.value(f"tl.load({self._record} + {place}).to(tl.uint32)")


def _operand(value: str | int) -> str:
    return value if isinstance(value, str) else f"tl.full((), {value % 2**32}, tl.uint32)"
