"""A pool of threads for the kernels, where the framework cannot lend its own.

Its threads never return to Python, so native code can hand them a pass without the GIL.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading

from unistep import _llvm

# The fewest elements that repay a thread: one of the framework's that is awake, or one of ours that sleeps.
ELEMENTS_PER_THREAD = 1 << 14
ELEMENTS_PER_POOL_THREAD = 1 << 16

_MOST_HELPERS = 255
_PATIENCE = 64  # How often a helper yields before it sleeps. The pass that writes soon follows that of the norm.
# `launch` opens the door, calls the helpers, runs the function itself, shuts the door and waits for those inside. So it
# never waits for a helper to wake. @door is 1 while it is open, plus 2 for each helper inside. A helper's seat has its
# lock, and says whether it is idle (0), called (1) or asleep (2).
_SOURCE = """
@taken = internal global i64 0
@door = internal global i64 0
@function = internal global ptr null
@argument = internal global ptr null
@seats = internal global [{most} x [8 x i64]] zeroinitializer, align 64

define void @launch(ptr %function, ptr %argument, i32 %threads, i32 %flags) nounwind {{
entry:
  %claim = cmpxchg ptr @taken, i64 0, i64 1 seq_cst seq_cst
  %is.free = extractvalue {{i64, i1}} %claim, 1
  br i1 %is.free, label %open, label %alone
alone:
  call void %function(ptr %argument)
  ret void
open:
  store ptr %function, ptr @function
  store ptr %argument, ptr @argument
  atomicrmw add ptr @door, i64 1 seq_cst
  %wanted = sub i32 %threads, 1
  %helpers = call i32 @llvm.smin.i32(i32 %wanted, i32 {most})
  br label %next
next:
  %i = phi i32 [0, %open], [%next.i, %call], [%next.i, %wake]
  %more = icmp slt i32 %i, %helpers
  br i1 %more, label %call, label %work
call:
  %next.i = add i32 %i, 1
  %seat = getelementptr [8 x i64], ptr @seats, i32 %i
  %was = atomicrmw xchg ptr %seat, i64 1 seq_cst
  %is.asleep = icmp eq i64 %was, 2
  br i1 %is.asleep, label %wake, label %next
wake:
  %lock.cell = getelementptr i64, ptr %seat, i64 1
  %lock = load ptr, ptr %lock.cell
  call void {release}(ptr %lock)
  br label %next
work:
  call void %function(ptr %argument)
  atomicrmw sub ptr @door, i64 1 seq_cst
  br label %check
check:
  %inside = load atomic i64, ptr @door seq_cst, align 8
  %is.empty = icmp eq i64 %inside, 0
  br i1 %is.empty, label %done, label %wait
wait:
  call i32 {yields}()
  br label %check
done:
  store atomic i64 0, ptr @taken seq_cst, align 8
  ret void
}}

define void @help(i64 %number) nounwind {{
entry:
  %seat = getelementptr [8 x i64], ptr @seats, i64 %number
  %lock.cell = getelementptr i64, ptr %seat, i64 1
  %lock = call ptr {allocate}()
  call i32 {acquire}(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.cell
  br label %idle
idle:
  %turns = phi i32 [0, %entry], [0, %leave], [%next.turns, %linger]
  %state = load atomic i64, ptr %seat seq_cst, align 8
  %is.idle = icmp eq i64 %state, 0
  %is.patient = icmp slt i32 %turns, {patience}
  %stays = and i1 %is.idle, %is.patient
  br i1 %stays, label %linger, label %tire
linger:
  call i32 {yields}()
  %next.turns = add i32 %turns, 1
  br label %idle
tire:
  %doze = cmpxchg ptr %seat, i64 0, i64 2 seq_cst seq_cst
  %is.asleep = extractvalue {{i64, i1}} %doze, 1
  br i1 %is.asleep, label %sleep, label %enter
sleep:
  call i32 {acquire}(ptr %lock, i32 1)
  br label %enter
enter:
  store atomic i64 0, ptr %seat seq_cst, align 8
  %door = atomicrmw add ptr @door, i64 2 seq_cst
  %is.open = trunc i64 %door to i1
  br i1 %is.open, label %work, label %leave
work:
  %function = load ptr, ptr @function
  %argument = load ptr, ptr @argument
  call void %function(ptr %argument)
  br label %leave
leave:
  atomicrmw sub ptr @door, i64 2 seq_cst
  br label %idle
}}
declare i32 @llvm.smin.i32(i32, i32)
"""


class _Pool:
    def __init__(self) -> None:
        python = ctypes.pythonapi  # Its locks are the same on every system, and need no GIL.
        functions = {name: python[f"PyThread_{name}_lock"] for name in ("allocate", "acquire", "release")}
        if sys.platform == "win32":
            functions["yields"] = ctypes.windll.kernel32.SwitchToThread
        else:
            functions["yields"] = ctypes.CDLL(None).sched_yield
        pointers = {name: f"inttoptr (i64 {_llvm.address_of(each)} to ptr)" for name, each in functions.items()}
        source = _SOURCE.format(most=_MOST_HELPERS, patience=_PATIENCE, **pointers)
        self.launcher, self._help = _llvm.compiled_for_good(source, ["launch", "help"])
        self._size, self._hiring = 0, threading.Lock()

    def grow(self, helpers: int) -> None:
        # Not threading.Thread, of which gevent makes a coroutine. If one cannot start, the others do its work.
        start = ctypes.pythonapi["PyThread_start_new_thread"]
        with self._hiring:
            while (number := self._size) < min(helpers, _MOST_HELPERS):
                self._size += 1  # First, so that not even Ctrl-C can put two helpers in one seat.
                start(ctypes.c_void_p(self._help), ctypes.c_void_p(number))


@functools.cache
def _pool(process: int) -> _Pool:
    """One pool a process, because threads do not survive a fork."""
    return _Pool()


def launcher(threads: int) -> int:
    """As `Tensors.thread_launcher`, for this process. While one caller has the pool, any other works alone."""
    pool = _pool(os.getpid())
    pool.grow(threads - 1)
    return pool.launcher
