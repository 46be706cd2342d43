"""Writes the accumulators of a sum, a maximum or a norm over one chunk. All are float64."""

from __future__ import annotations

import functools
import math

from unistep._engines.fused import blue
from unistep._engines.fused.arithmetic import DOUBLE, Type, Writer


class Accumulator:
    def __init__(self, writer: Writer, operation: str, kind: Type) -> None:
        """Call in a function's first block."""
        self._writer, self._operation, self._kind, self._wide = writer, operation, kind, kind.of("double")
        self._neutral = -math.inf if operation == "max" else 0.0
        ranges = blue.RANGES if operation == "norm" and kind == self._wide else 1
        self._cells = [writer.value(f"alloca {self._wide}") for _ in range(ranges)]

    def reset(self) -> None:
        for cell in self._cells:
            self._writer.line(f"store {self._wide} {self._wide.constant(self._neutral)}, ptr {cell}")

    def add(self, value: str, mask: str | None) -> None:
        writer, wide = self._writer, self._wide
        if mask is not None:
            value = writer.select(self._kind, mask, value, self._kind.constant(self._neutral))
        if self._kind != wide:
            value = writer.value(f"fpext {self._kind} {value} to {wide}")
        terms = [value] if len(self._cells) == 1 else blue.by_range(functools.partial(self._apply, wide), value)
        for cell, term in zip(self._cells, terms, strict=True):
            if self._operation == "norm":
                term = writer.operation("multiply", wide, (term, term))
            so_far = writer.value(f"load {wide}, ptr {cell}")
            updated = writer.operation("maximum" if self._operation == "max" else "add", wide, (so_far, term))
            writer.line(f"store {wide} {updated}, ptr {cell}")

    def result(self) -> str:
        writer, wide = self._writer, self._wide
        lanes = [(wide, writer.value(f"load {wide}, ptr {cell}")) for cell in self._cells]
        if self._operation == "max":
            return writer.call(DOUBLE, f"llvm.vector.reduce.fmaximum.{wide.suffix}", lanes[0])
        sums = [writer.call(DOUBLE, f"llvm.vector.reduce.fadd.{wide.suffix}", (DOUBLE, "0.0"), x) for x in lanes]
        if self._operation == "sum":
            return sums[0]
        if len(sums) == 1:
            return writer.operation("sqrt", DOUBLE, sums)
        return blue.norm(functools.partial(self._apply, DOUBLE), sums)

    def _apply(self, kind: Type, operation: str, *operands: str | float) -> str:
        return self._writer.operation(
            operation, kind, [x if isinstance(x, str) else kind.constant(x) for x in operands]
        )
