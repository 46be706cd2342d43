"""Runs a job's commands side by side, and leaves none of their descendants behind, however it ends.

`unshare -rnum python supervisor.py PLAN`, where PLAN is JSON with the commands, each with its variables, and a timeout.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

TIMED_OUT = 124
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, SIOCSIFFLAGS, IFF_UP = 1, 36, 0x8914, 1


def bring_up_loopback():
    """In namespaces of our own. Launchers look up the host's name, which must lead to loopback too."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    socket.sethostname("localhost")


def children():
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def main(commands, timeout):
    # Launchers put their workers in sessions of their own. As a subreaper, this process inherits the orphans.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    bring_up_loopback()
    # A job that is killed leaves MPICH's shared memory behind, under a name that a later job can come to need.
    ctypes.CDLL(None).mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, None)
    deadline = time.monotonic() + timeout
    try:
        processes = [subprocess.Popen(command, env=os.environ | variables) for command, variables in commands]
        statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
        return next((status if status > 0 else 128 - status for status in statuses if status), 0)
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        while left := children():
            for pid in left:
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
