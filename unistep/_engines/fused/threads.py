"""Runs a kernel on several threads, where the framework cannot lend its own."""

from __future__ import annotations

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait

from unistep._engines.fused.jit import Function

# The fewest elements that repay a thread: one of the framework's that is awake, or one of ours that sleeps.
ELEMENTS_PER_THREAD = 1 << 14
ELEMENTS_PER_POOL_THREAD = 1 << 18


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, because threads do not survive a fork. It starts them as they are needed."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="unistep")


def run(function: Function, job: int, threads: int, elements: int) -> None:
    helpers = min(threads, elements // ELEMENTS_PER_POOL_THREAD) - 1
    if helpers <= 0:
        function.call(job)
        return
    futures: list[Future[None]] = []
    try:
        for _ in range(helpers):
            futures.append(_pool(os.getpid()).submit(function.call, job))
    except RuntimeError:
        pass  # No thread can start, as when Python is shutting down. This one does all the work.
    finally:
        _finish(function, job, futures)


def _finish(function: Function, job: int, futures: list[Future[None]]) -> None:
    """Work, then wait. Even on Ctrl-C no helper may outlive this call, for its tensors could be freed."""
    try:
        function.call(job)
        wait([future for future in futures if not future.cancel()])
    except BaseException:
        _finish(function, job, futures)
        raise
