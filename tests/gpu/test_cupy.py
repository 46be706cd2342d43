"""The numpy backend on CuPy's arrays, alone and beside NumPy's. Expected values are float64 formulas."""

import contextlib
import importlib

import numpy as np
import pytest

import unistep
from tests.conformance import with_numpy
from unistep import Model, TrainOneStep
from unistep._distributed.buckets import make_bucket
from unistep.backends import _registry
from unistep.clipping import ClipByGlobalNorm
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD, AdamW
from unistep.optimizers._base import core_of
from unistep.testing import CHECKS, _formulas
from unistep.testing._formulas import RATE

RANDOM = np.random.default_rng(0)
START = [RANDOM.normal(size=shape) for shape in ((4, 3), (5,))]
GRADS = [[RANDOM.normal(size=values.shape) for values in START] for _ in range(4)]
DATA = RANDOM.normal(size=(32, 2))
LABEL = DATA @ [2.0, -3.0]


@pytest.fixture(scope="module")
def cupy():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed.")
    if not cupy.cuda.is_available():
        pytest.skip("There is no CUDA device.")
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")  # With it, bfloat16 is tested too.
    return cupy


@pytest.fixture
def downloads(cupy, monkeypatch):
    """The size of each array that is copied to the host. `float`, `bool`, `item` and `asnumpy` all go through `get`."""
    sizes, real = [], cupy.ndarray.get

    def get(array, *args, **kwargs):
        sizes.append(array.size)
        return real(array, *args, **kwargs)

    monkeypatch.setattr(cupy.ndarray, "get", get)
    return sizes


def placed(libraries, arrays):
    return [library.array(array, "float32") for library, array in zip(libraries, arrays, strict=True)]


def assert_near(weights, expected):
    for weight, values in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight if isinstance(weight, np.ndarray) else weight.get(), values, atol=1e-5)


def adamw():
    return AdamW(RATE, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0))


def after(updates):
    run = _formulas.Run(_formulas.adamw, START)
    for grads in GRADS[:updates]:
        run.update(_formulas.clipped(grads, 1.0))
    return run.weights


def replaying(libraries, **options):
    """A step whose call with a number takes those of GRADS, and its weights."""
    weights = placed(libraries, START)
    return TrainOneStep(lambda n: (1.0, placed(libraries, GRADS[n])), adamw(), weights, **options), weights


class Line:
    def __init__(self, library):
        self.trainable_weights = {"slope": library.zeros(2)}

    def __call__(self, data):
        self.data = data
        return data @ self.trainable_weights["slope"]

    def loss(self, output, label):
        error = output - label
        return (error * error).mean(), [2 * error @ self.data / len(error)]


@pytest.mark.parametrize("check", CHECKS)
def test_conforms(cupy, check):
    class Adapter(with_numpy.Adapter):
        @property
        def lacks(self):
            return super().lacks | {"fused_engine"}

        def tensor(self, values, dtype):
            return cupy.array(super().tensor(values, dtype))

        weight = tensor

        def array(self, tensor):
            return super().array(tensor.get())

    check(Adapter())


@pytest.mark.parametrize("gpu_first", [True, False])
def test_state_lies_beside_its_weight_and_the_norm_spans_devices(cupy, gpu_first):
    libraries = (cupy, np) if gpu_first else (np, cupy)
    weights, optimizer = placed(libraries, START), adamw()
    for count, grads in enumerate(GRADS, start=1):
        report = optimizer.apply_gradients(zip(placed(libraries, grads), weights, strict=True))
        assert report.grad_norm == pytest.approx(_formulas.norm(*grads), rel=1e-6)
        assert_near(weights, after(count))
    for library, parameter, choice in zip(
        libraries, core_of(optimizer).parameters, optimizer.engines().values(), strict=True
    ):
        assert {type(entry) for entry in parameter.state.values()} == {library.ndarray}
        assert choice.engine == "fused" if library is np else choice == ("ops", "it is on cuda:0")


@pytest.mark.parametrize("mixed", [False, True])
def test_an_update_copies_only_scalars_to_the_host(cupy, downloads, mixed):
    step, weights = replaying((cupy, np if mixed else cupy), accumulate=2, ema=0.5)
    for number in range(4):
        step(number)
    assert step.optimizer.step_count == 2
    assert set(downloads) == {1}
    unistep.to_numpy(weights[0])
    assert downloads[-1] == 12


@pytest.mark.parametrize("bad", [0, 1])
def test_a_nan_on_either_device_stops_both(cupy, bad):
    weights, grads = placed((cupy, np), START), placed((cupy, np), GRADS[0])
    grads[bad][1] = np.nan
    with pytest.raises(unistep.NonFiniteError, match=f"weight_{bad}"):
        SGD(1.0, on_nonfinite="raise").apply_gradients(zip(grads, weights, strict=True))
    assert_near(weights, START)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("moved", "message"),
    [(0, "is on cpu, but the weight is on cuda:0"), (1, "is on cuda:0, but the weight is on cpu")],
)
def test_a_gradient_on_the_wrong_device_raises(cupy, accumulate, moved, message):
    weights = placed((cupy, np), START)
    named = dict(zip("ab", weights, strict=True))
    step = TrainOneStep(lambda libraries: (1.0, placed(libraries, GRADS[0])), SGD(1.0), named, accumulate=accumulate)
    for _ in range(accumulate):  # So that there is a plan, which the next gradients must not fit.
        step((cupy, np))
    with pytest.raises(unistep.InvalidValueError, match=f"The gradient of '{'ab'[moved]}' {message}"):
        step([(np, np), (cupy, cupy)][moved])
    assert_near(weights, [values - grad for values, grad in zip(START, GRADS[0], strict=True)])


def test_a_gradient_that_is_another_weight_is_read_before_that_is_written(cupy):
    a, b = cupy.array([1.0, 2.0]), cupy.array([10.0, 20.0])
    SGD(0.5).apply_gradients([(b, a), (a, b)])
    assert_near([a, b], [[-4, -8], [9.5, 19]])


def test_a_strided_weight_is_written_through(cupy):
    whole = cupy.zeros(4)
    SGD(1.0).apply_gradients([(cupy.ones(2), whole[::-2])])
    assert whole.tolist() == [0, -1, 0, -1]


@pytest.mark.parametrize("saved_on", ["gh", "gg", "hh"])
@pytest.mark.parametrize("loaded_on", ["gh", "hg"])
def test_a_checkpoint_moves_between_gpu_and_host(cupy, tmp_path, saved_on, loaded_on):
    libraries = {"g": cupy, "h": np}
    first, _ = replaying([libraries[each] for each in saved_on], ema=0.5)
    first(0), first(1)
    first.save(tmp_path / "run.safetensors")
    second, weights = replaying([libraries[each] for each in loaded_on], ema=0.5)
    second.load(tmp_path / "run.safetensors")
    second(2)
    assert_near(weights, after(3))
    with second.averaged_weights():
        assert_near(weights, [(a + b) / 8 + c / 4 + d / 2 for a, b, c, d in zip(*map(after, range(4)), strict=True)])


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9}], ids=str)
def test_without_sync_a_call_returns_while_its_pass_is_still_running(cupy, options):
    source = """extern "C" __global__ void wait(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
    }"""
    wait, line, ended = cupy.RawKernel(source, "wait"), Line(cupy), []

    def loss(data, label, cycles):
        wait((1,), (1,), (np.int64(cycles),))
        ended.append(cupy.cuda.get_current_stream().record())
        return line.loss(line(data), label)

    step = TrainOneStep(loss, adamw(), line.trainable_weights, sync=False, **options)
    for _ in range(11):  # Kernels compile, and the allocators fill.
        step(DATA, LABEL, 1)
    found = step(DATA, LABEL, 2_000_000_000)  # About a second.
    assert not ended[-1].done
    assert isinstance(found, cupy.ndarray)
    assert step.last.loss == found.item()


def test_without_sync_the_gpu_skips_a_bad_update_by_itself(cupy):
    weights = placed((cupy, cupy), START)
    step = TrainOneStep(lambda *grads: (grads[0].sum(), list(grads)), adamw(), weights, sync=False)
    step(*GRADS[0])
    step(GRADS[1][0], GRADS[1][1] * np.nan)
    assert_near(weights, after(1))
    with pytest.warns(unistep.NonFiniteWarning):
        step(*GRADS[1])
    assert_near(weights, after(2))


def test_model_trains_on_numpy_batches(cupy, tmp_path):
    line = Line(cupy)
    model, batches = Model(line, line.loss, SGD(0.25)), [(DATA[:16], LABEL[:16]), (DATA[16:], LABEL[16:])]
    assert model.eval(batches)["loss"] == pytest.approx(np.mean(LABEL**2))
    model.train(40, batches)
    assert isinstance(line.data, cupy.ndarray)
    assert_near(line.trainable_weights.values(), [[2, -3]])
    np.testing.assert_allclose(model.predict(cupy.array(DATA), batch_size=20), LABEL, atol=1e-5)
    model.save_weights(tmp_path / "weights.safetensors")
    Model(other := Line(cupy)).load_weights(tmp_path / "weights.safetensors")
    assert_near(other.trainable_weights.values(), [[2, -3]])


@pytest.mark.parametrize("optimizer", [None, SGD])
def test_minimize_fits_arrays_on_both(cupy, optimizer):
    target = cupy.array([1.0, 2.0])

    def distance(x):
        far, near = x[0] - target, x[1] - 3
        return (far * far).sum() + float(near @ near), (2 * far, 2 * near)

    result = minimize(distance, (cupy.zeros(2), np.zeros(1)), optimizer=optimizer and optimizer(0.25), iterations=30)
    assert [type(part) for part in result.x] == [cupy.ndarray, np.ndarray]
    assert_near(result.x, [[1, 2], [3]])


def test_minimize_runs_a_term_on_the_device_that_it_names(cupy):
    seen = set()

    def error(line, batch):
        seen.add((type(line.trainable_weights["slope"]), type(batch[0])))
        loss, (grad,) = line.loss(line(batch[0]), batch[1])
        return loss, {"slope": grad}

    result = minimize(LossTerm(error, batches=[(DATA, LABEL)], device="cuda:0"), Line(np))
    assert seen == {(cupy.ndarray, cupy.ndarray)}
    np.testing.assert_allclose(result.x.trainable_weights["slope"], [2, -3], atol=1e-5)
    with pytest.raises(unistep.InvalidValueError, match="devices of the numpy backend are 'cpu', 'cuda:0'"):
        minimize(LossTerm(error, batches=[(DATA, LABEL)], device="cuda:99"), Line(np))


def test_a_bucket_for_other_ranks_gives_its_sums_back_on_the_gpu(cupy):
    values = placed((cupy, cupy), START)
    bucket = make_bucket(_registry.load("numpy").tensors, values[0], [(4, 3), (5,)], "float32", "cuda:0", direct=False)
    results = bucket.read(bucket.fill(values, 2.0))
    assert {type(result) for result in results} == {cupy.ndarray}
    assert_near(results, [2 * values for values in START])
