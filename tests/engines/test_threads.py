import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import frameworks, processes
from unistep import _llvm
from unistep._llvm import thread_pool
from unistep.backends import _registry
from unistep.clipping import ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, AdamW

ELEMENTS_PER_THREAD = 1 << 16  # Enough for the pool to use one more.
SHAPES = [(1_000_003,), (300, 701), (17,), (5, 5)]


@pytest.mark.on("numpy", "torch", "paddle", "mindspore")
@pytest.mark.parametrize("clip", [ClipByGlobalNorm(1), ClipByNorm(1)])
def test_the_result_does_not_depend_on_the_thread_count(framework, monkeypatch, clip):
    def run(count):
        monkeypatch.setattr(type(_registry.load(framework.name).tensors.kernels), "thread_count", lambda self: count)
        random, optimizer = np.random.default_rng(0), AdamW(lr=0.1, grad_clip=clip, engine="fused")
        weights, norms = [framework.weight(random.random(shape)) for shape in SHAPES], []
        for _ in range(2):
            grads = [framework.tensor(random.random(shape) - 0.5) for shape in SHAPES]
            norms.append(optimizer.apply_gradients(zip(grads, weights, strict=True)).grad_norm)
        return [norms, *map(framework.numpy, weights)]

    expected = run(1)
    for count in (2, 3, 7):
        for found, wanted in zip(run(count), expected, strict=True):
            assert_array_equal(found, wanted)


def large_update(framework):
    weight = framework.weight(np.zeros(4 * ELEMENTS_PER_THREAD))
    SGD(lr=1).apply_gradients([(framework.tensor(np.ones(weight.shape)), weight)])
    return bool((framework.numpy(weight) == -1).all())


@pytest.mark.on("numpy", "paddle")
@pytest.mark.parametrize("limit", [1, 3])
def test_threads_stay_within_omp_num_threads(framework, monkeypatch, limit):
    def workers():
        return set(os.listdir("/proc/self/task"))

    monkeypatch.setenv("OMP_NUM_THREADS", str(limit))
    assert large_update(framework)  # The framework may start threads of its own.
    before = workers()
    thread_pool._pool.cache_clear()
    assert large_update(framework)
    assert min(1, limit - 1) <= len(workers() - before) <= limit - 1


def _exit_with_large_update(name):
    raise SystemExit(0 if large_update(frameworks.load(name)) else 1)


def updates_in_a_child(framework):
    child = multiprocessing.get_context("fork").Process(target=_exit_with_large_update, args=[framework.name])
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@pytest.mark.on("numpy", "torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_update(framework, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert large_update(framework)
    assert updates_in_a_child(framework)


@pytest.mark.on("numpy")
def test_updates_from_several_threads_share_the_pool(monkeypatch):
    def train(size):
        weight, optimizer = np.zeros(size, "float32"), SGD(lr=1)
        grad = np.ones_like(weight)
        norms = {optimizer.apply_gradients([(grad, weight)]).grad_norm for _ in range(300)}
        return len(norms), norms.pop() ** 2, set(np.unique(weight))

    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    sizes = [count * ELEMENTS_PER_THREAD + 3 for count in (2, 3, 4)]
    with ThreadPoolExecutor(len(sizes)) as callers:
        assert list(callers.map(train, sizes)) == [(1, pytest.approx(size), {-300}) for size in sizes]


FIRST_UPDATES = """
import gc, threading
import numpy as np
from unistep.optimizers import SGD

def train(weight, together=threading.Barrier(4)):
    optimizer = SGD(lr=1)
    for _ in range(3):
        together.wait()
        optimizer.apply_gradients([(np.ones_like(weight), weight)])
        gc.collect()

weights = [np.zeros(1 << 18) for _ in range(4)]
callers = [threading.Thread(target=train, args=[weight]) for weight in weights]
for each in callers: each.start()
for each in callers: each.join()
print(*np.unique(weights))
"""


@pytest.mark.on("numpy")
def test_threads_can_make_their_first_updates_at_once_and_the_process_still_ends():
    command, variables = [sys.executable, "-c", FIRST_UPDATES], processes.environment(OMP_NUM_THREADS="4")
    assert subprocess.check_output(command, env=variables, text=True, timeout=120) == "-3.0\n"


@pytest.mark.on("numpy")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_compilation_can_update(framework, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    _llvm._COMPILING.acquire()
    threading.Timer(0.2, _llvm._COMPILING.release).start()
    assert updates_in_a_child(framework)
