"""What the operating system allows this process, and whether it is a fork."""

from __future__ import annotations

import functools
import os
from pathlib import Path

_IMPORTER = os.getpid()  # This module comes with `import unistep`.
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


def cpu_count() -> int:
    """The CPUs that the process may run on, or fewer if its container has a quota."""
    return _within_quota(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@functools.cache
def _within_quota(count: int) -> int:
    import joblib  # Only now: it takes longer to import than all of a small run's updates do.

    return min(count, int(joblib.cpu_count()))


def is_forked() -> bool:
    """Whether the process has another's memory, without its threads."""
    return os.getpid() != _IMPORTER or _was_forked_before_import()


@functools.cache
def _was_forked_before_import() -> bool:
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return False
    return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
