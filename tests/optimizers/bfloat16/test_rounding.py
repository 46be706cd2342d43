"""How state is rounded to bfloat16: the same bits everywhere, and right on average."""

import importlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import devices
from tests.optimizers.bfloat16.definition import NAMES, assert_same, awkward, draw, expected, is_bfloat16, keep, states
from unistep import NonFiniteWarning, TrainOneStep, UnsupportedError
from unistep._engines.kernels.cpu import CHUNK
from unistep.backends import _registry
from unistep.optimizers import Adam
from unistep.optimizers._base import core_of


def update(framework, optimizer, grads, weights, dtype="float32"):
    optimizer.apply_gradients(zip([framework.tensor(grad, dtype) for grad in grads], weights, strict=True))


def test_every_engine_rounds_as_defined(framework, engine):
    grads = [awkward(2 * CHUNK + 21), draw((3, 5, 2)), draw(()), draw((0, 2)), draw(7)]
    weights = [framework.weight(np.zeros(grad.shape)) for grad in grads]
    optimizer = keep(engine=engine, rounding_seed=2**40 + 1)
    for count in (1, 2):
        update(framework, optimizer, grads, weights)
        for position, (found, grad) in enumerate(zip(states(optimizer), grads, strict=True)):
            assert_same(found, expected(grad, count, position, 2**40 + 1))


@pytest.mark.long
def test_an_element_is_numbered_as_in_torchs_layout(autodiff, engine):
    grad = draw((131, 67))
    layer = autodiff.dense(np.zeros_like(grad), np.zeros(131))
    weight = getattr(layer, "kernel", None) if autodiff.name in ("tensorflow", "jax") else layer.weight
    optimizer = keep(engine=engine).bind(layer)
    update(autodiff, optimizer, [grad if tuple(weight.shape) == grad.shape else grad.T], [weight])
    assert_same(states(optimizer)[0], expected(grad, 1))


@pytest.mark.parametrize("shape", [(5, 3, 41, 29), (2, CHUNK + 3, 2), (3, 1, 3 * CHUNK)])
def test_the_order_in_memory_changes_nothing(engine, shape):
    grad = draw(shape)
    for order in itertools.permutations(range(len(shape))):
        weight, optimizer = np.zeros([shape[axis] for axis in order], "float32"), keep(engine=engine)
        optimizer.apply_gradients([(grad, weight.transpose(np.argsort(order)))])
        assert_same(states(optimizer)[0], expected(grad, 1))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_changes_nothing(monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    grad, optimizer = draw(700_001), keep()
    optimizer.apply_gradients([(grad, np.zeros_like(grad))])
    assert_same(states(optimizer)[0], expected(grad, 1))


def test_each_weight_goes_by_its_own_count(engine):
    grad, weights, optimizer = draw(50), [np.zeros(50, "float32") for _ in range(2)], keep(engine=engine)
    for grads in ([grad, None], [grad, None], [grad, grad]):
        optimizer.apply_gradients(zip(grads, weights, strict=True))
    for position, count in enumerate((3, 1)):
        assert_same(states(optimizer)[position], expected(grad, count, position))


@pytest.mark.long
def test_a_complex_weight_is_rounded_as_pairs(framework, engine):
    pairs, optimizer = draw((3, 10)), keep(engine=engine)
    weights = [framework.weight(np.zeros((3, 5)), "complex64") for _ in range(2)]
    update(framework, optimizer, [pairs.view("complex64")] * 2, weights, "complex64")
    for position, found in enumerate(states(optimizer)):
        assert_same(found, expected(pairs, 1, position))


@pytest.mark.on("torch", "tensorflow", "paddle")
def test_rows_are_rounded_as_they_are_in_a_dense_update(framework):
    native, rows, found = importlib.import_module(f"benchmarks.native.with_{framework.name}"), np.array([7, 2, 4]), []
    for lazy in (True, False):
        weight, optimizer = (
            framework.weight(np.ones((9, 60))),
            Adam(lazy=lazy, beta_1=0.5, beta_2=1 - 2**-10 - 2**-20, state_dtype="bfloat16"),
        )
        for _ in range(2):
            optimizer.apply_gradients([(native.sparse_gradient(weight, rows), weight)])
        found += states(optimizer)
    assert_same(*found)
    assert found[0]["mean"][rows].all()
    assert is_bfloat16(found[0]["mean"])


@pytest.mark.long
def test_a_skip_leaves_the_state_alone(framework, engine):
    grads, optimizer = [draw(9), draw(5)], keep(engine=engine, on_nonfinite="skip")
    weights = [framework.weight(grad) for grad in grads]
    update(framework, optimizer, grads, weights)
    with pytest.warns(NonFiniteWarning):
        update(framework, optimizer, [grads[0] * np.nan, grads[1] + 1], weights)
    for position, grad in enumerate(grads):
        assert_same(states(optimizer)[position], expected(grad, 1, position))


@pytest.mark.on("torch")
def test_a_skip_that_the_device_decides_leaves_packs_and_single_weights_alone(framework):
    grads, optimizer = [draw(9), draw(5), draw(70_000)], keep(engine="ops", on_nonfinite="skip")
    weights = [framework.weight(grad) for grad in grads]

    def loss(*grads):
        return sum((grad * weight).sum() for grad, weight in zip(grads, weights, strict=True))

    step = TrainOneStep(loss, optimizer, weights, sync=False)
    step(*grads)
    step(grads[0] * np.inf, grads[1] + 1, grads[2] + 1)
    with pytest.warns(NonFiniteWarning):
        found = states(optimizer)
    for position, grad in enumerate(grads):
        assert_same(found[position], expected(grad, 1, position))


@pytest.mark.on("torch")
def test_state_follows_a_weight_to_a_device_without_operations_on_bits(framework):
    import torch

    def run(places):
        weight, optimizer = framework.weight(draw(40)), Adam(state_dtype="bfloat16")
        for number, device in enumerate(places):
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().to(device)))
            optimizer.apply_gradients([(torch.from_numpy(draw(40, number)).to(device), weight)])
            entry = core_of(optimizer).parameters[0].state["mean"]
            assert (str(entry.device).partition(":")[0], entry.itemsize) == (device, 2)
        return states(optimizer)[0]

    assert_same(run(["cpu", devices.lazy(), devices.lazy(), "cpu"]), run(["cpu"] * 4))


def test_a_backend_that_compiles_and_has_no_operations_on_bits_refuses(monkeypatch):
    kind = type(_registry.load("numpy").tensors)
    monkeypatch.setattr(kind, "compiler", SimpleNamespace(name="toycc"))
    monkeypatch.setattr(kind, "bitwise", lambda self, device: None)
    with pytest.raises(UnsupportedError, match="cannot take effect on numpy: it compiles its updates with toycc"):
        keep().apply_gradients([(draw(2), draw(2))])


def test_each_element_is_unbiased_over_time_and_independent_of_the_others():
    steps, shares = 2000, np.tile([0.5, 0.5, 0.03, 0.9], 64)
    grad, optimizer, ups = (1 + shares / 128).astype("float32"), keep(), []
    weights = [np.zeros_like(grad), np.zeros_like(grad)]
    for _ in range(steps):
        optimizer.apply_gradients((grad, weight) for weight in weights)
        ups.append([state[name] > 1 for state in states(optimizer) for name in NAMES])
    scores = ((np.array(ups) - shares) / np.sqrt(shares * (1 - shares))).reshape(steps, -1)
    # In standard deviations. The largest of 1,536 normal numbers is about 3.5, and that of 300,000 about 4.7.
    assert np.abs(scores.sum(0)).max() / np.sqrt(steps) < 4.5
    even = scores[:, np.tile(shares, 6) == 0.5]
    assert np.abs((even[1:] * even[:-1]).sum(0)).max() / np.sqrt(steps) < 4.5
    assert np.abs(np.triu(even.T @ even, 1)).max() / np.sqrt(steps) < 6


def test_a_slow_average_follows_its_exact_value_where_rounding_to_nearest_stalls():
    weight, optimizer = np.zeros(4096, "float32"), Adam(beta_2=0.999, state_dtype="bfloat16")
    exact = nearest = scatter = 0.0
    for size in (1.0, 0.25):
        grad = np.full_like(weight, size)
        for _ in range(2000):
            optimizer.apply_gradients([(grad, weight)])
            move = 0.001 * (size**2 - exact)
            exact += move
            # A move of less than the gap between neighbours becomes a whole gap or nothing, which has this variance.
            gap = np.ldexp(1.0, np.frexp(exact)[1] - 8)
            scatter = 0.999**2 * scatter + abs(move) % gap * (gap - abs(move) % gap)
            fraction, exponent = np.frexp(0.999 * nearest + 0.001 * size**2)
            nearest = np.ldexp(np.round(fraction * 256), exponent - 8)
        variance = states(optimizer)[0]["variance"]
        assert abs(nearest / exact - 1) > 0.3
        assert abs(variance.mean() - exact) < 4 * np.sqrt(scatter / variance.size)
        assert_allclose(variance.std(), np.sqrt(scatter), rtol=0.1)
