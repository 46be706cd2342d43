"""The kernel's threads in a forked process, and under a container's quota."""

import os
import subprocess
import sys

import pytest

from tests import processes

# The weights are small, so that torch's own operations, which would hang too, use no threads in the child.
FORKS = """
import os, signal, torch

def updates_in_a_child():
    if not (child := os.fork()):
        signal.alarm(120)
        from unistep.optimizers import SGD

        weights = [torch.zeros(4096) for _ in range(64)]
        SGD(lr=1).apply_gradients([(torch.ones(4096), weight) for weight in weights])
        os._exit(0 if all((weight == -1).all() for weight in weights) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
before_import = updates_in_a_child()
import unistep
print(before_import, updates_in_a_child())

from unistep.backends import _registry
print(bool(_registry.load("torch").tensors.kernels.thread_launcher()))
"""


@pytest.mark.on("torch")
def test_a_forked_child_can_make_the_first_optimizer(framework):
    """Whether or not its parent had imported unistep. The parent still gets torch's threads."""
    assert processes.output("-W", "ignore", "-c", FORKS).split() == ["0", "0", "True"]


THREADS_OF_AN_UPDATE = """
import os, numpy as np
from unistep.optimizers import SGD

weight, before = np.zeros(1 << 20, "float32"), set(os.listdir("/proc/self/task"))
SGD(lr=1).apply_gradients([(np.ones_like(weight), weight)])
print(1 + len(set(os.listdir("/proc/self/task")) - before), *np.unique(weight))
"""


@pytest.mark.parametrize(("quota", "most"), [("50000", 1), ("max", 16)])
def test_threads_stay_within_a_containers_quota(quota, most):
    """The quota is in the file where a container sees its own, on a file system that only this test's process has."""
    script = f'mount -t tmpfs none /sys/fs/cgroup && echo "{quota} 100000" > /sys/fs/cgroup/cpu.max && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", THREADS_OF_AN_UPDATE]
    variables = processes.environment(OMP_NUM_THREADS="")
    found = subprocess.check_output(command, cwd=processes.ROOT, env=variables, text=True, timeout=300)
    assert found.split() == [str(min(most, len(os.sched_getaffinity(0)))), "-1.0"]
