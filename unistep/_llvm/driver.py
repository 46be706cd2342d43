"""Launches a CPU kernel's passes on one or more threads.

`update` does all of the usual update in one native call: the pass for the gradient norm, the test that the norm is
finite and small enough, and the pass that writes. Doing the three from Python makes a small update 19% slower.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from unistep import _llvm

# The words of the array that both functions take. NORMS has one number for each chunk. TOTALS are the kernel's global
# reductions, all of which are the norm.
_FIELDS = (
    *("ptr %LAUNCHER", "i64 %THREADS", "ptr %NORM_PASS", "ptr %NORM_JOB", "ptr %WRITING_PASS", "ptr %WRITING_JOB"),
    *("ptr %NORMS", "i64 %NORM_COUNT", "ptr %TOTALS", "i64 %TOTAL_COUNT"),
)
_LOADS = _llvm.load_words("%fields", _FIELDS)
_SOURCE = f"""
define void @launch(ptr %fields, ptr %pass, ptr %job) nounwind noinline {{
entry:
  {_LOADS}
  store i64 0, ptr %job  ; Resets its counter of claimed spans.
  %is.alone = icmp eq i64 %THREADS, 1
  br i1 %is.alone, label %alone, label %together
alone:
  call void %pass(ptr %job)
  ret void
together:
  %threads = trunc i64 %THREADS to i32
  call void %LAUNCHER(ptr %pass, ptr %job, i32 %threads, i32 0)
  ret void
}}

define double @update(ptr %fields, i32 %guard, double %limit) nounwind {{
entry:
  {_LOADS}
  call void @launch(ptr %fields, ptr %NORM_PASS, ptr %NORM_JOB)
  br label %combine
combine:
  %i = phi i64 [0, %entry], [%next.i, %combine]
  %so.far = phi double [0.0, %entry], [%norm, %combine]
  %part.cell = getelementptr double, ptr %NORMS, i64 %i
  %part = load double, ptr %part.cell
  %norm = call double @hypot(double %so.far, double %part)
  %next.i = add i64 %i, 1
  %more.norms = icmp slt i64 %next.i, %NORM_COUNT
  br i1 %more.norms, label %combine, label %decide
decide:
  %is.below = fcmp olt double %norm, %limit
  %is.unguarded = icmp eq i32 %guard, 0
  %goes = or i1 %is.below, %is.unguarded
  br i1 %goes, label %fill, label %done
fill:
  %j = phi i64 [0, %decide], [%next.j, %fill]
  %total = getelementptr double, ptr %TOTALS, i64 %j
  store double %norm, ptr %total
  %next.j = add i64 %j, 1
  %more.totals = icmp slt i64 %next.j, %TOTAL_COUNT
  br i1 %more.totals, label %fill, label %write
write:
  call void @launch(ptr %fields, ptr %WRITING_PASS, ptr %WRITING_JOB)
  br label %done
done:
  ret double %norm
}}
declare double @hypot(double, double)
"""


class KernelDriver:
    """Its calls release the GIL. The caller must keep alive everything whose address it passes.

    Attributes:
        launch: Takes the addresses of a pass and of its job, and runs it.
        update: Takes `(guard, limit)`, and returns the gradient norm. With `guard`, it writes only if the norm is
            below `limit`. Call `prepare_update` first.
    """

    def __init__(self) -> None:
        self._fields = (ctypes.c_int64 * len(_FIELDS))()
        launch, update = _compiled()
        self.launch: Callable[[int, int], None] = functools.partial(launch, self._fields)
        self.update: Callable[[bool, float], float] = functools.partial(update, self._fields)
        self.use_threads(0, 1)

    def use_threads(self, launcher: int, count: int) -> None:
        self._fields[:2] = [launcher, count]

    def prepare_update(self, norm: tuple[int, int], write: tuple[int, int], norms: NDArray[Any], totals: Any) -> None:
        """`norm` and `write` are each a pass and its job. `norm` fills `norms`, and `write` reads `totals`."""
        tables = norms.ctypes.data, len(norms), ctypes.addressof(totals), len(totals)
        self._fields[2:] = [*norm, *write, *tables]


@functools.cache
def _compiled() -> tuple[Any, Any]:
    launch, update = _llvm.compile_permanently(_SOURCE, ["launch", "update"])
    pointer = ctypes.c_void_p
    return (
        ctypes.CFUNCTYPE(None, pointer, pointer, pointer)(launch),
        ctypes.CFUNCTYPE(ctypes.c_double, pointer, ctypes.c_int32, ctypes.c_double)(update),
    )
