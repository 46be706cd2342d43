"""What `step.record` writes, and that the run does not notice it."""

import copy
import gc
import json
import random
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import unistep
from tests import frameworks, processes, reference
from tests.porting.recorded import SIZES, arrays, batches, mlp, place, record
from tests.steps import small
from unistep import TrainOneStep, WithLoss
from unistep._recording.compare import compare
from unistep._recording.log import LogReader
from unistep._recording.sketch import distance, summarise
from unistep.optimizers import SGD, Adam, AdamW

NUMPY = frameworks.load("numpy")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def read(path):
    return list(LogReader(path).steps())


def assert_summarises(summary, array, within=1e-5):
    assert summary.norm == pytest.approx(np.linalg.norm(array), rel=within)
    assert distance(summary, summarise(np.asarray(array))) <= within * summary.norm


@pytest.mark.parametrize("options", [{}, {"accumulate": 4, "loss_scale": 1024}], ids=["plain", "scaled, flushed"])
def test_a_step_is_logged_in_torchs_layout_with_true_gradients(framework, path, options):
    data, label = reference.batch(0, 8, SIZES)
    parts = [slice(0, 5), slice(5, 8)] if options else [slice(0, 8)]
    step = mlp(framework, SGD(0.5), **options | ({"loss_scale": None} if framework.name == "numpy" else {}))
    (entry,) = read(record(path, step, [(data[part], label[part]) for part in parts]))
    loss, grads = reference.mlp_loss_and_grads(arrays(), data, label)
    assert (entry.count, entry.loss, entry.lr, entry.updated) == (0, pytest.approx(loss, rel=1e-5), 0.5, True)
    assert [each.shape for each in entry.inputs] == [(8, 6), (8, 3)]
    assert_summarises(entry.inputs[0].values, data)
    for weight, start, grad in zip(entry.weights, arrays(), grads, strict=True):
        assert weight.shape == start.shape
        assert_summarises(weight.start, start)
        assert_summarises(weight.gradient, grad)
        assert_summarises(weight.update, -0.5 * grad)


def test_recording_changes_nothing_of_the_run(autodiff, path, tmp_path):
    """Checkpoints hold every weight, statistic, state and random generator."""
    dropout = 0 if autodiff.name == "mindspore" else 0.5  # Its dropout cannot be rewound.
    step, _ = small.normalised(autodiff, Adam(0.01), dropout=dropout, ema=0.9)
    data = [reference.batch(seed) for seed in range(2)]
    step(*data[0])
    step.save(tmp_path / "start")
    before = random.getstate(), np.random.get_state()[1].tolist()
    record(path, step, data)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    step.save(tmp_path / "recorded")
    step.load(tmp_path / "start")
    for batch in data:
        step(*batch)
    step.save(tmp_path / "plain")
    assert (tmp_path / "recorded").read_bytes() == (tmp_path / "plain").read_bytes()
    assert len(read(path)[0].weights) == 6  # BatchNorm's averages are not among them.


def test_a_sparse_gradient_is_logged_as_its_dense_form(autodiff, path):
    layer = autodiff.embedding(np.ones((5, 2)), sparse=True)
    step = TrainOneStep(WithLoss(layer, lambda output, label: autodiff.sum(output * label)), SGD(1.0))
    (entry,) = read(record(path, step, [(np.array([3, 1, 3]), np.array([[1.0, 2], [3, 4], [5, 6]]))]))
    assert_summarises(entry.weights[0].gradient, np.array([[0, 0], [3, 4], [0, 0], [6, 8], [0, 0]]))


def test_tensors_and_arrays_of_any_width_are_the_same_data(framework, tmp_path):
    def run(name, convert):
        weight = framework.weight([1.0])
        loss = lambda batch, flag: (0.0, [weight * 0]) if framework.name == "numpy" else framework.sum(weight)  # noqa: E731
        return record(tmp_path / name, TrainOneStep(loss, SGD(), [weight]), [(convert, True)])

    ids, values = np.arange(1000, 1012).reshape(4, 3), np.random.default_rng(0).normal(size=(4, 2))
    a = run("a", {"ids": ids, "values": values})
    assert compare(a, run("b", [framework.tensor(values), framework.tensor(ids, "int32")]))
    ids[2, 1] += 1
    assert place(compare(a, run("c", [framework.tensor(values), framework.tensor(ids, "int32")]))) == (1, "data", None)


def test_skips_are_logged_even_when_they_raise(path):
    step, _ = small.linear(NUMPY, SGD(1.0, on_nonfinite="raise"), start=[1.0, 2.0])
    with pytest.raises(unistep.NonFiniteError):
        record(path, step, [(small.rows([1, 1]),), (small.rows([np.nan, 1]),)])
    log = LogReader(path)
    _, last = log.steps()
    assert (last.updated, last.weights[0].gradient.nonfinite, last.weights[0].update.norm) == (False, 1, 0)
    assert np.isnan(last.loss)
    assert log.ending == "error"
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_call_that_raises_leaves_no_trace(path, tmp_path):
    step, (first, second) = mlp(NUMPY, accumulate=2), batches(2)
    with step.record(path):
        step(*first)
        with pytest.raises(ValueError, match="matmul"):
            step(np.ones((8, 99)), first[1])
        step(*second)
    assert path.read_bytes() == record(tmp_path / "clean", mlp(NUMPY, accumulate=2), [first, second]).read_bytes()


def test_a_window_that_began_before_the_recording_has_no_data(path, tmp_path):
    step, data = mlp(NUMPY, accumulate=2), batches(4)
    step(*data[0])
    first, second = read(record(path, step, data[1:]))
    assert (first.loss, first.inputs, second.inputs[0].shape) == (None, [], (16, 6))
    result = compare(path, record(tmp_path / "whole", mlp(NUMPY, accumulate=2), data))
    assert result.same
    assert "Step 1 began before the recording" in str(result)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 2)])
def test_odd_weights(path, dtype, shape):
    weight = np.ones(shape, dtype)
    step = TrainOneStep(lambda: (1.0, [weight]), SGD(0.25), [weight])  # The gradient is the weight's own memory.
    (logged,) = read(record(path, step, [()]))[0].weights
    root = weight.size**0.5
    assert (logged.start.norm, logged.gradient.norm, logged.update.norm) == (root, root, root / 4)
    assert compare(path, path)


def quadratic(size):
    weight = np.ones(size, "float32")
    return TrainOneStep(lambda: (1.0, [weight]), SGD(0.1), [weight])


def test_space_does_not_grow_with_a_tensor_nor_memory_with_the_steps(path, tmp_path):
    step, size = quadratic(2_000_000), 8_000_000
    step()
    with step.record(path):
        tracemalloc.start()
        try:
            for _ in range(3):
                step()
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept < 0.25 * size
    assert peak < 3.5 * size
    assert path.stat().st_size < 1.1 * record(tmp_path / "small", quadratic(2), [()] * 3).stat().st_size


def test_a_full_log_warns_once_and_the_run_goes_on(path, tmp_path):
    step = mlp(NUMPY)
    with pytest.warns(unistep.UnistepWarning, match=r"ends after \d steps.*max_bytes=20,000") as caught:
        record(path, step, batches(10), max_bytes=20_000)
    assert (len(caught), step.optimizer.step_count) == (1, 10)
    assert 14_000 < path.stat().st_size <= 20_000
    result = compare(record(tmp_path / "whole", mlp(NUMPY), batches(10)), path)
    assert result.same
    assert "B's log reached max_bytes" in str(result)


def test_a_log_that_fills_at_its_last_step_warns_too(path):
    with pytest.warns(unistep.UnistepWarning, match="ends after 0 steps"):
        record(path, mlp(NUMPY), batches(1), max_bytes=1000)
    with pytest.raises(unistep.InvalidValueError, match="holds no step: it reached max_bytes"):
        compare(path, path)


DYING = """
import os, resource, sys
from tests import frameworks
from tests.porting.recorded import batches, mlp
step = mlp(frameworks.load("numpy"))
with step.record(sys.argv[1] + "/killed"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    other = mlp(frameworks.load("numpy"))
    with other.record(sys.argv[1] + "/full"):
        for batch in batches(8):
            other(*batch)
    print(other.optimizer.step_count, flush=True)
    for batch in batches(2):
        step(*batch)
    os._exit(9)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size.")
def test_a_full_disk_ends_only_the_log_and_a_killed_run_leaves_its_steps(tmp_path):
    result = processes.run("-B", "-c", DYING, tmp_path)
    assert (result.returncode, result.stdout.strip()) == (9, "8"), result.stderr
    assert f"ends after {len(read(tmp_path / 'full'))} steps" in result.stderr
    assert "File too large" in result.stderr
    assert len(read(tmp_path / "killed")) == 2


def test_only_a_log_or_an_empty_file_is_replaced(path, tmp_path):
    step = mlp(NUMPY)
    path.touch()
    record(path, step, batches(3))
    assert len(read(record(path, step, batches(1)))) == 1
    step.save(path)
    before = path.read_bytes()
    with pytest.raises(unistep.InvalidValueError, match="is not a unistep log"):
        record(path, step, batches(1))
    assert path.read_bytes() == before
    with pytest.raises(unistep.FileError, match="not a regular file"):
        record(tmp_path, step, batches(1))
    with pytest.raises(unistep.MissingFileError, match="Could not record"):
        record(tmp_path / "no" / "folder", step, batches(1))


def test_bad_arguments_and_second_recordings_are_refused(path, tmp_path):
    step = mlp(NUMPY)
    with pytest.raises(unistep.InvalidTypeError, match="path must be"):
        step.record(3)
    with pytest.raises(unistep.InvalidValueError, match="max_bytes must be at least 1000"):
        record(path, step, [], max_bytes=5)
    with step.record(path):
        step(*batches(1)[0])
        with pytest.raises(unistep.UnsupportedError, match="recorded already"):
            record(tmp_path / "second", step, [])
        with pytest.raises(unistep.FileError, match="Another run is recording"):
            record(path, mlp(NUMPY), [])
    step(*batches(1)[0])
    assert len(read(path)) == 1


@pytest.mark.on("torch")
def test_a_copy_is_not_recorded_and_a_recorded_step_is_freed_at_once(framework, path):
    step = TrainOneStep(WithLoss(framework.mlp(arrays()), framework.mse), AdamW())
    gc.disable()
    try:
        with step.record(path):
            copy.deepcopy(step)(*batches(1)[0])
            step(*batches(1)[0])
        alive = weakref.ref(step)
        del step
        assert alive() is None
    finally:
        gc.enable()
    assert len(read(path)) == 1
