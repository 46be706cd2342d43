"""A save leaves the old file or the new one, whatever happens."""

import errno
import os
import sys
import tracemalloc

import numpy as np
import pytest

import unistep
from tests import frameworks, processes
from tests.steps import small
from tests.steps.small import rows
from unistep.optimizers import SGD, Adam

NUMPY = frameworks.load("numpy")

KILLED = """
import os, random, signal, sys, time
import numpy as np
from unistep import TrainOneStep
from unistep.optimizers import Momentum

path, weight = sys.argv[1], np.zeros(300_000, "float32")
step = TrainOneStep(lambda: (0.0, [np.ones_like(weight)]), Momentum(1.0, momentum=0.0), [weight])
step()
start = time.perf_counter()
step.save(path, extra=1)
duration, caught_writing = time.perf_counter() - start, 0
for moment in range(50):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        step()
        os.write(writer, b".")
        while True:
            step.save(path, extra=step.optimizer.step_count)
            step()
    os.read(reader, 1)
    time.sleep(random.Random(moment).uniform(0, 3 * duration))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    caught_writing += len(os.listdir(os.path.dirname(path))) > 1
    count = step.load(path).extra
    assert count == step.optimizer.step_count and (weight == -count).all()
    step.save(path, extra=count)
print(caught_writing)
"""


def test_killed_at_fifty_random_moments_the_last_checkpoint_loads(tmp_path):
    assert int(processes.output("-c", KILLED, tmp_path / "run")) > 0
    assert [each.name for each in tmp_path.iterdir() if each.stat().st_size] == ["run"]


@pytest.mark.parametrize("room", [0, 100, 20_000, 60_000])
def test_without_room_the_last_checkpoint_loads(tmp_path, room):
    import resource

    step, weight = small.linear(NUMPY, SGD(lr=1.0), np.zeros(20_000))
    step.save(tmp_path / "run")
    step(np.ones((1, 20_000)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # Writes then fail as they do on a full disk.
    try:
        with pytest.raises(unistep.FileError, match="Any earlier file there is unchanged") as caught:
            step.save(tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(tmp_path) == ["run"]
    step.load(tmp_path / "run")
    assert not weight.any()


def test_the_data_is_synced_before_the_rename(tmp_path):
    step, events = small.linear(NUMPY, SGD())[0], []
    sys.setprofile(lambda frame, event, function: event == "c_call" and events.append(function))
    try:
        step.save(tmp_path / "run")
    finally:
        sys.setprofile(None)
    assert [event for event in events if event in (os.fsync, os.replace)] == [os.fsync, os.replace, os.fsync]


def test_a_link_and_permissions_are_kept(tmp_path):
    step, _ = small.linear(NUMPY, SGD())
    step.save(tmp_path / "run")
    (tmp_path / "run").chmod(0o640)
    (tmp_path / "latest").symlink_to("run")
    step.save(tmp_path / "latest", extra=2)
    assert (step.load(tmp_path / "run").extra, (tmp_path / "run").stat().st_mode & 0o777) == (2, 0o640)


def loop():
    looped = []
    looped.append(looped)
    return looped


@pytest.mark.parametrize(
    ("name", "extra", "error", "message"),
    [
        ("run", {"a": [np.zeros(2)]}, TypeError, r"extra\['a'\]\[0\] is a numpy.ndarray"),
        ("run", {1: 2}, TypeError, "keys are strings"),
        ("run", loop(), ValueError, "contains itself"),
        ("absent/run", None, FileNotFoundError, "No such file or directory"),
        (".", None, OSError, "not a regular file"),
    ],
)
def test_what_cannot_be_saved_writes_nothing(tmp_path, name, extra, error, message):
    with pytest.raises(error, match=message) as caught:
        small.linear(NUMPY, SGD())[0].save(tmp_path / name, extra)
    assert isinstance(caught.value, unistep.UnistepError)
    assert os.listdir(tmp_path) == []


def test_one_large_weight_with_all_its_state_needs_less_than_a_copy_of_itself(tmp_path):
    tracemalloc.start()
    try:
        step, weight = small.linear(NUMPY, Adam(), np.zeros(6_000_000, "float32"), accumulate=2, ema=0.5)
        for _ in range(3):
            step(rows(1).astype("float32") * np.ones((1, len(weight)), "float32"))
        for use in (step.save, step.load):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            use(tmp_path / "run")
            assert tracemalloc.get_traced_memory()[1] - before < weight.nbytes
    finally:
        tracemalloc.stop()
