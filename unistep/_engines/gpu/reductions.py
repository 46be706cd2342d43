"""Writes the accumulators of a sum, a maximum or a norm. All are float64, and have a lane for each place in a tile.

Nothing is atomic, and an element's lane depends on its index alone, so a result depends neither on the order in which
the GPU runs the chunks nor on a tensor's address.
"""

from __future__ import annotations

import math

from unistep._engines.fused import blue
from unistep._engines.gpu.arithmetic import Writer, filled


class Accumulator:
    def __init__(self, writer: Writer, operation: str, dtype: str, tile: int) -> None:
        self._writer, self._operation = writer, operation
        self._neutral = -math.inf if operation == "max" else 0.0
        # The square of any float32 is exact in float64.
        ranges = blue.RANGES if (operation, dtype) == ("norm", "float64") else 1
        self._cells = [writer.value(filled(self._neutral, (tile,))) for _ in range(ranges)]

    def add(self, value: str, mask: str | None) -> None:
        writer = self._writer
        value = writer.value(f"{value}.to(tl.float64)")
        if mask is not None:
            value = writer.value(f"tl.where({mask}, {value}, {filled(self._neutral)})")
        terms = [value] if len(self._cells) == 1 else blue.by_range(writer.wide, value)
        for cell, term in zip(self._cells, terms, strict=True):
            if self._operation == "norm":
                term = writer.wide("multiply", term, term)
            writer.line(f"{cell} = {writer.wide('maximum' if self._operation == 'max' else 'add', cell, term)}")

    def result(self) -> str:
        writer, first = self._writer, self._cells[0]
        if self._operation == "max":  # tl.max passes over NaNs.
            nans = writer.value(f"tl.sum(({first} != {first}).to(tl.int32), 0)")
            return writer.wide("where", nans, math.nan, writer.value(f"tl.max({first}, 0)"))
        sums = [writer.value(f"tl.sum({cell}, 0)") for cell in self._cells]
        if self._operation == "sum":
            return sums[0]
        return writer.wide("sqrt", sums[0]) if len(sums) == 1 else blue.norm(writer.wide, sums)
