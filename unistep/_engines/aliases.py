"""Finds gradients that lie in a weight's memory, and so would change while the update reads them."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from unistep import _llvm
from unistep._engines.memory import Span
from unistep.backends._interface.tensors import Array

# Whether `AliasCheck` would find any. Gradients have new addresses on most steps, and NumPy takes longer to start its
# search than a small model takes to update. The table is a count and that many spans, for weights and then gradients.
_ANY_ALIAS = """
define i32 @any(ptr %table, ptr %addresses) nounwind {
entry:
  %weight.count = load i64, ptr %table
  %weights = getelementptr i64, ptr %table, i64 1
  %count.cell = getelementptr [2 x i64], ptr %weights, i64 %weight.count
  %count = load i64, ptr %count.cell
  %gradients = getelementptr i64, ptr %count.cell, i64 1
  br label %next
next:
  %i = phi i64 [0, %entry], [%next.i, %compare]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %open, label %none
open:
  %address.cell = getelementptr i64, ptr %addresses, i64 %i
  %address = load i64, ptr %address.cell, align 1
  %span.cell = getelementptr [2 x i64], ptr %gradients, i64 %i
  %span = load [2 x i64], ptr %span.cell
  %low = extractvalue [2 x i64] %span, 0
  %high = extractvalue [2 x i64] %span, 1
  %start = add i64 %address, %low
  %end = add i64 %address, %high
  br label %search
search:
  %first = phi i64 [0, %open], [%next.first, %halve]
  %left = phi i64 [%weight.count, %open], [%next.left, %halve]
  %is.found = icmp eq i64 %left, 1
  br i1 %is.found, label %compare, label %halve
halve:
  %half = lshr i64 %left, 1
  %middle = add i64 %first, %half
  %earlier.cell = getelementptr [2 x i64], ptr %weights, i64 %middle, i64 -1
  %earlier.end = load i64, ptr %earlier.cell
  %is.past = icmp sle i64 %earlier.end, %start
  %next.first = select i1 %is.past, i64 %middle, i64 %first
  %next.left = sub i64 %left, %half
  br label %search
compare:
  %weight.cell = getelementptr [2 x i64], ptr %weights, i64 %first
  %weight.start = load i64, ptr %weight.cell
  %meets = icmp slt i64 %weight.start, %end
  %next.i = add i64 %i, 1
  br i1 %meets, label %some, label %next
some:
  ret i32 1
none:
  ret i32 0
}
"""
_BEYOND = Span(2**63 - 1, 2**63 - 1)


class AliasCheck:
    def __init__(self, weights: Sequence[Span], gradients: Sequence[Span], may_compile: bool) -> None:
        """`gradients` are counted from each one's own address."""
        ordered = [*sorted(span for span in weights if span.end > span.start), _BEYOND]
        # Each weight's end counts as the furthest so far. Then the first that ends after a gradient starts decides.
        ends = itertools.accumulate((span.end for span in ordered), max)
        self._weights = np.array([(span.start, end) for span, end in zip(ordered, ends, strict=True)], np.int64)
        self._gradients = np.array(gradients, np.int64).reshape(-1, 2)
        self._any: Callable[[bytes], int] | None = None
        if may_compile and not _llvm.obstacle():
            table = b"".join(
                np.int64(len(part)).tobytes() + part.tobytes() for part in (self._weights, self._gradients)
            )
            self._any = functools.partial(_compiled(), table)

    def __call__(self, at: Array) -> list[int]:
        """The places of such gradients. `at` has the addresses of all, as int64."""
        if self._any is not None and not self._any(at.tobytes()):
            return []
        (starts, ends), (lows, highs) = self._weights.T, self._gradients.T
        found: list[int] = np.flatnonzero(starts[ends.searchsorted(at + lows, "right")] < at + highs).tolist()
        return found


@functools.cache
def _compiled() -> Callable[[bytes, bytes], int]:
    (address,) = _llvm.compile_permanently(_ANY_ALIAS, ["any"])
    return ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, ctypes.c_char_p)(address)
