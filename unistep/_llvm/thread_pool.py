"""A native thread pool for CPU kernels, and the number of threads that this process may use.

Its workers never enter Python, so native code can hand them a pass without the GIL. On two cores, a
`ThreadPoolExecutor` in its place makes updates of 0.25M to 1M weights 10 to 18% slower. From 2M they are level.

The pool has three kinds of atomic variable. Every access to them is sequentially consistent.

| Variable | Values | Who writes it |
|---|---|---|
| `@busy` | 1 while a caller has the pool | The caller claims it by compare-and-swap, and clears it last of all |
| `@activity` | 1 while a job is open, plus 2 for each worker inside | The caller adds and subtracts 1, a worker 2 |
| A worker's state | 0 idle, 1 signalled, 2 asleep | The caller sets 1. The worker sets 0, and changes 0 to 2 |

`launch` stores the job in `@function` and `@argument`, opens it, signals the workers and runs it too. Then it closes
the job and waits until `@activity` is 0. The job is a loop that claims work until none is left, so any number of
workers may join it, or none.

- A worker reads the job only if its own addition to `@activity` saw the job open. That addition comes after the
  caller's stores, and the caller cannot return until the worker has subtracted again. So a worker never sees a job that
  is half-written or finished, and the caller sees all that the worker wrote.
- A worker that wakes late finds the job closed and does nothing, so the caller never waits for one to wake.
- A worker sleeps on its own lock only if its compare-and-swap from 0 to 2 succeeds. The caller releases that lock only
  if its exchange saw 2. So no signal is lost, and each sleep has exactly one release.
- A caller that finds the pool busy runs its job alone.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

from unistep import _llvm

_MAX_WORKERS = 255
_SPINS = 64  # How often an idle worker yields before it sleeps. An update's write pass soon follows its norm pass.
_IMPORTING_PROCESS = os.getpid()  # `import unistep` imports this module.
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.

# Each worker has a cache line in @workers: its state, then its lock.
_SOURCE = """
@busy = internal global i64 0
@activity = internal global i64 0
@function = internal global ptr null
@argument = internal global ptr null
@workers = internal global [{most} x [8 x i64]] zeroinitializer, align 64

define void @launch(ptr %function, ptr %argument, i32 %threads, i32 %flags) nounwind {{
entry:
  %claim = cmpxchg ptr @busy, i64 0, i64 1 seq_cst seq_cst
  %is.free = extractvalue {{i64, i1}} %claim, 1
  br i1 %is.free, label %open, label %alone
alone:
  call void %function(ptr %argument)
  ret void
open:
  store ptr %function, ptr @function
  store ptr %argument, ptr @argument
  atomicrmw add ptr @activity, i64 1 seq_cst
  %wanted = sub i32 %threads, 1
  %count = call i32 @llvm.smin.i32(i32 %wanted, i32 {most})
  br label %next
next:
  %i = phi i32 [0, %open], [%next.i, %call], [%next.i, %wake]
  %more = icmp slt i32 %i, %count
  br i1 %more, label %call, label %work
call:
  %next.i = add i32 %i, 1
  %worker = getelementptr [8 x i64], ptr @workers, i32 %i
  %was = atomicrmw xchg ptr %worker, i64 1 seq_cst
  %is.asleep = icmp eq i64 %was, 2
  br i1 %is.asleep, label %wake, label %next
wake:
  %lock.cell = getelementptr i64, ptr %worker, i64 1
  %lock = load ptr, ptr %lock.cell
  call void {release}(ptr %lock)
  br label %next
work:
  call void %function(ptr %argument)
  atomicrmw sub ptr @activity, i64 1 seq_cst
  br label %check
check:
  %inside = load atomic i64, ptr @activity seq_cst, align 8
  %is.empty = icmp eq i64 %inside, 0
  br i1 %is.empty, label %done, label %wait
wait:
  call i32 {yields}()
  br label %check
done:
  store atomic i64 0, ptr @busy seq_cst, align 8
  ret void
}}

define void @work_forever(i64 %number) nounwind {{
entry:
  %worker = getelementptr [8 x i64], ptr @workers, i64 %number
  %lock.cell = getelementptr i64, ptr %worker, i64 1
  %lock = call ptr {allocate}()
  call i32 {acquire}(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.cell
  br label %idle
idle:
  %turns = phi i32 [0, %entry], [0, %leave], [%next.turns, %spin]
  %state = load atomic i64, ptr %worker seq_cst, align 8
  %is.idle = icmp eq i64 %state, 0
  %may.spin = icmp slt i32 %turns, {spins}
  %stays = and i1 %is.idle, %may.spin
  br i1 %stays, label %spin, label %park
spin:
  call i32 {yields}()
  %next.turns = add i32 %turns, 1
  br label %idle
park:
  %parking = cmpxchg ptr %worker, i64 0, i64 2 seq_cst seq_cst
  %is.asleep = extractvalue {{i64, i1}} %parking, 1
  br i1 %is.asleep, label %sleep, label %enter
sleep:
  call i32 {acquire}(ptr %lock, i32 1)
  br label %enter
enter:
  store atomic i64 0, ptr %worker seq_cst, align 8
  %activity = atomicrmw add ptr @activity, i64 2 seq_cst
  %is.open = trunc i64 %activity to i1
  br i1 %is.open, label %work, label %leave
work:
  %function = load ptr, ptr @function
  %argument = load ptr, ptr @argument
  call void %function(ptr %argument)
  br label %leave
leave:
  atomicrmw sub ptr @activity, i64 2 seq_cst
  br label %idle
}}
declare i32 @llvm.smin.i32(i32, i32)
"""


class _Pool:
    def __init__(self) -> None:
        python = ctypes.pythonapi  # Python's own locks are portable, and need no GIL.
        functions = {name: python[f"PyThread_{name}_lock"] for name in ("allocate", "acquire", "release")}
        if sys.platform == "win32":
            functions["yields"] = ctypes.windll.kernel32.SwitchToThread
        else:
            functions["yields"] = ctypes.CDLL(None).sched_yield
        pointers = {name: f"inttoptr (i64 {_llvm.address_of(each)} to ptr)" for name, each in functions.items()}
        source = _SOURCE.format(most=_MAX_WORKERS, spins=_SPINS, **pointers)
        self.launcher, self._work_forever = _llvm.compile_permanently(source, ["launch", "work_forever"])
        self._size, self._growing = 0, threading.Lock()

    def grow(self, workers: int) -> None:
        # gevent would turn a `threading.Thread` into a coroutine. If a worker cannot start, the others do its work.
        start = ctypes.pythonapi["PyThread_start_new_thread"]
        with self._growing:
            while (number := self._size) < min(workers, _MAX_WORKERS):
                self._size += 1  # Before the start, so that not even Ctrl-C can give two workers one number.
                start(ctypes.c_void_p(self._work_forever), ctypes.c_void_p(number))


@functools.cache
def _pool(process: int) -> _Pool:
    """One pool for each process, because threads do not survive a fork."""
    return _Pool()


def launcher(threads: int) -> int:
    """Starts enough workers, and returns the address of `launch`, which has the signature of `GOMP_parallel`."""
    pool = _pool(os.getpid())
    pool.grow(threads - 1)
    return pool.launcher


def default_thread_count() -> int:
    """`OMP_NUM_THREADS`, or else the CPUs that this process may run on, within its container's quota."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdigit() and int(limit) > 0:
        return int(limit)
    return _within_quota(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@functools.cache
def _within_quota(count: int) -> int:
    import joblib  # Importing it takes longer than all of a small run's updates, which use one thread.

    return min(count, int(joblib.cpu_count()))


def is_forked() -> bool:
    """Whether this process is a fork, which has its parent's memory but none of its other threads."""
    return os.getpid() != _IMPORTING_PROCESS or _was_forked_before_import()


@functools.cache
def _was_forked_before_import() -> bool:
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return False
    return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
