"""Faults reported against other libraries, each with the right value worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unistep import InvalidValueError, NonFiniteWarning
from unistep.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue
from unistep.optimizers import SGD, Adam, AdamW, Momentum


def after(framework, optimizer, start, *grads, dtype="float32"):
    """A weight's values after one update with each gradient."""
    weight = framework.weight(start, dtype)
    for grad in grads:
        optimizer.apply_gradients([(None if grad is None else framework.tensor(grad, dtype), weight)])
    return framework.numpy(weight)


@pytest.fixture(params=["auto", "ops", "alone"])
def clipped(request, framework):
    """A gradient after a clip: inside an update on either engine, and called by itself."""

    def run(clip, grad, dtype="float32"):
        if request.param == "alone":
            return framework.numpy(clip(framework.tensor(grad, dtype)))
        optimizer = SGD(lr=1, grad_clip=clip, engine=request.param)
        return -after(framework, optimizer, np.zeros_like(grad), grad, dtype=dtype)

    return run


@pytest.mark.parametrize("clip", [ClipByGlobalNorm, ClipByNorm])
@pytest.mark.parametrize(("dtype", "value"), [("float32", 1e20), ("float32", 3e38), ("float64", 1e200)])
def test_norm_does_not_overflow(clipped, clip, dtype, value):
    assert_allclose(clipped(clip(1), np.full(100, value), dtype), 0.1, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1e-30), ("float64", 1e-200)])
def test_norm_does_not_underflow(clipped, dtype, unit):
    assert_allclose(clipped(ClipByGlobalNorm(unit), [3 * unit, 4 * unit], dtype), [0.6 * unit, 0.8 * unit], rtol=1e-6)


def test_half_precision_norm(clipped):
    assert_array_equal(clipped(ClipByGlobalNorm(1), [300.0, 400.0], "float16"), np.float16([0.6, 0.8]))


@pytest.mark.parametrize("clip", [ClipByGlobalNorm, ClipByNorm])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zero_norm(clipped, clip, dtype):
    assert_array_equal(clipped(clip(1), np.zeros(3), dtype), 0)


def test_one_sided_clip(clipped):
    assert_allclose(clipped(ClipByValue(-0.1, 0.5), [-1.0, 1.0]), [-0.1, 0.5], rtol=1e-7)


@pytest.mark.parametrize("clip", [ClipByGlobalNorm, ClipByNorm])
def test_negative_limit(clip):
    with pytest.raises(ValueError, match="clip_norm must be above 0"):
        clip(clip_norm=-1)


@pytest.mark.parametrize("clip", [None, ClipByValue(-1, 1), ClipByGlobalNorm(1)])
def test_infinite_gradient(framework, engine, clip):
    weight, optimizer = framework.weight([1, 2]), AdamW(grad_clip=clip, engine=engine)
    with pytest.warns(NonFiniteWarning, match="'weight_0' holds an infinity"):
        report = optimizer.apply_gradients([(framework.tensor([np.inf, 1]), weight)])
    assert (report.skipped, report.updated, optimizer.step_count) == (True, False, 0)
    assert_array_equal(framework.numpy(weight), [1, 2])


def test_used_up_iterator(framework):
    weight, optimizer = framework.weight([0]), SGD(lr=1)
    pairs = zip([framework.tensor([1])], [weight], strict=True)
    optimizer.apply_gradients(pairs)
    with pytest.raises(InvalidValueError, match="only once"):
        optimizer.apply_gradients(pairs)
    with pytest.raises(InvalidValueError, match="only once"):
        optimizer.apply_gradients(pair for pair in pairs)
    with pytest.raises(InvalidValueError, match="used up"):
        optimizer.apply_gradients(zip([framework.tensor([1])], iter(()), strict=False))
    assert framework.numpy(weight) == -1


def test_weight_listed_twice(framework, engine):
    weight = framework.weight([0])
    pairs = [(framework.tensor([1]), weight), (framework.tensor([1]), weight)]
    assert SGD(lr=0.1, engine=engine).apply_gradients(pairs).grad_norm == 1
    assert_allclose(framework.numpy(weight), -0.1, rtol=1e-7)


@pytest.mark.parametrize(("grad", "expected"), [(None, 1), ([0], 0.99)])
def test_none_is_not_zero(framework, engine, grad, expected):
    assert_allclose(after(framework, AdamW(lr=0.1, weight_decay=0.1, engine=engine), [1], grad), expected, rtol=1e-7)


def test_schedule_on_a_skip(framework, engine):
    with pytest.warns(NonFiniteWarning):
        found = after(framework, SGD(lr=[0.1, 0.01].__getitem__, engine=engine), [0], [np.inf], [1])
    assert_allclose(found, -0.1, rtol=1e-7)


def test_epsilon_does_not_underflow(framework, engine):
    assert_array_equal(after(framework, Adam(engine=engine), [1, -2], [0, 0], dtype="float16"), [1, -2])


@pytest.mark.on("torch", "tensorflow", "paddle")
def test_updates_do_not_round_away(framework, engine):
    optimizer = SGD(lr=1e-3, engine=engine)
    assert after(framework, optimizer, [1], *[[1]] * 100, dtype="bfloat16") == 0.8984375
    assert_allclose(optimizer.state_dict()["weights"]["weight_0"]["state"]["master.weight"], 0.9, rtol=1e-5)


@pytest.mark.on("numpy", "torch", "paddle")  # The others keep every variable contiguous.
def test_strides(framework, engine):
    weight = framework.transpose(framework.tensor(np.zeros((2, 2))), (1, 0))
    Adam(lr=0.1, engine=engine).apply_gradients([(framework.tensor([[1, -1], [1, 1]]), weight)])
    assert_allclose(framework.numpy(weight), [[-0.1, 0.1], [-0.1, -0.1]], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex(framework, engine, dtype):
    assert_allclose(after(framework, Adam(lr=0.1, engine=engine), [0], [3 + 4j], dtype=dtype), -0.1 - 0.1j, rtol=1e-6)


def test_adams_epsilon(framework, engine):
    assert_allclose(after(framework, Adam(lr=1, eps=1e-6, engine=engine), [0], [1e-6]), -0.5, rtol=1e-6)


def test_momentum_and_a_new_rate(framework, engine):
    assert_allclose(after(framework, Momentum(lr=[0.1, 0.01].__getitem__, engine=engine), [0], [1], [1]), -0.119, 1e-6)


def test_bias_correction(framework, engine):
    assert_allclose(after(framework, AdamW(lr=0.1, weight_decay=0, engine=engine), [0], [1]), -0.1, rtol=1e-6)


def test_state_is_restored(framework, engine):
    weight, first, second = framework.weight([0]), Momentum(lr=0.1, engine=engine), Momentum(lr=0.1, engine=engine)
    first.apply_gradients([(framework.tensor([1]), weight)])
    second.load_state_dict(first.state_dict())
    second.apply_gradients([(framework.tensor([1]), weight)])
    assert_allclose(framework.numpy(weight), -0.29, rtol=1e-6)


def test_state_goes_by_name_not_position(framework, engine):
    a, b = framework.weight([0]), framework.weight([0])
    first = Momentum(lr=1, momentum=0.5, engine=engine).bind({"a": a, "b": b})
    first.apply_gradients([(framework.tensor([2]), a), (framework.tensor([20]), b)])
    second = Momentum(lr=1, momentum=0.5, engine=engine).bind({"b": b, "a": a})
    second.load_state_dict(first.state_dict())
    second.apply_gradients([(framework.tensor([0]), b), (framework.tensor([0]), a)])
    assert (framework.numpy(a), framework.numpy(b)) == (-3, -30)


def test_load_does_not_cast_state(framework, engine):
    dtype = framework.half_types[-1]
    weight, first, second = framework.weight([0], dtype), Momentum(engine=engine), Momentum(momentum=1, engine=engine)
    first.apply_gradients([(framework.tensor([1.001]), weight)])
    second.load_state_dict(first.state_dict())
    second.apply_gradients([(framework.tensor([0], dtype), weight)])
    assert second.state_dict()["weights"]["weight_0"]["state"]["velocity"] == np.float32(1.001)
