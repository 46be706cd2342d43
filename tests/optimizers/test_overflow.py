"""A finite gradient is skipped exactly when the weights or the state would overflow."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

from tests import frameworks
from tests.optimizers.rules.table import OPTIMIZERS
from unistep import NonFiniteError, NonFiniteWarning, TrainOneStep, maths
from unistep._engines.overflow import DryRun
from unistep.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByNorm, ClipByValue
from unistep.optimizers import SGD, Adafactor, Adagrad, Adam, Group, Momentum, Optimizer

pytestmark = pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
EVERYWHERE = pytest.mark.on(*frameworks.ALL)


class Fourth(Optimizer):
    def init(self, weight, state):
        state.moment = maths.zeros_like(weight)

    def update(self, weight, grad, state):
        state.moment = maths.moving_average(state.moment, grad**4, 0.9)
        return weight - self.lr * grad / (state.moment**0.25 + 1e-8)


class Exponentiated(Optimizer):
    def update(self, weight, grad, state):
        return weight * maths.exp(-grad)


class LateCube(Optimizer):
    def update(self, weight, grad, state):
        return weight - self.lr * maths.where(state.step > 2, grad**3, grad)


RULES = OPTIMIZERS | {kind.__name__: kind for kind in (Fourth, Exponentiated, LateCube)}


def everything(optimizer, weights):
    entries = [entry for saved in optimizer.state_dict()["weights"].values() for entry in saved["state"].values()]
    return [np.array(each) for each in (*weights, *entries)]


def assert_skips_what_overflows(name, dtype, size, which=0, **options):
    """The same optimizer without a guard says what would overflow."""
    weights = [np.ones((2, 3), dtype), np.ones(3, dtype)]
    optimizer = RULES[name](**options)

    def pairs(weights, first):
        grads = [np.linspace(-0.1, 0.2, weight.size).reshape(weight.shape) for weight in weights]
        grads[which].flat[0] = first
        return [(grad.astype(np.promote_types(dtype, "float32")), w) for grad, w in zip(grads, weights, strict=True)]

    for _ in range(2):
        optimizer.apply_gradients(pairs(weights, 0.1))
    before, (unguarded, theirs) = everything(optimizer, weights), copy.deepcopy((optimizer, weights))
    unguarded.on_nonfinite = "ignore"
    unguarded.apply_gradients(pairs(theirs, size))
    expected = everything(unguarded, theirs)
    overflows = not all(np.isfinite(each).all() for each in expected)
    report = optimizer.apply_gradients(pairs(weights, size))
    assert (report.skipped, optimizer.skip_count, optimizer.step_count) == (overflows, overflows, 3 - overflows)
    assert_equal(everything(optimizer, weights), before if overflows else expected)
    return overflows


@pytest.mark.parametrize("name", RULES)
def test_every_rule(name, engine):
    skips = [assert_skips_what_overflows(name, "float32", size, engine=engine) for size in (-1e20, -1e25)]
    assert all(skips) == (name not in ("SGD", "Momentum", "NesterovAG", "Adamax", "Lion", "LARS", "Muon"))


@settings(max_examples=150)
@given(
    name=st.sampled_from(sorted(RULES)),
    dtype=st.sampled_from(["float16", "float32", "float64"]),
    place=st.floats(0, 1),
    sign=st.sampled_from([-1, 1]),
    lr=st.sampled_from([1e-4, 0.1, 10.0]),
    clip=st.sampled_from([None, None, ClipByValue(-1e30, 1e3), ClipByNorm(1e25)]),
    rounds=st.booleans(),
    which=st.integers(0, 1),
)
def test_any_size_type_and_rate(name, dtype, place, sign, lr, clip, rounds, which):
    size = sign * 10 ** (place * (308 if dtype == "float64" else 38.5))
    state_dtype = "bfloat16" if rounds and dtype != "float64" and name != "Ftrl" else None
    assert_skips_what_overflows(name, dtype, size, which, lr=lr, grad_clip=clip, state_dtype=state_dtype, engine="ops")


@EVERYWHERE
def test_on_every_backend(framework, engine):
    weight, optimizer = framework.weight([0, 0]), Adam(lr=1, engine=engine)
    with pytest.warns(NonFiniteWarning, match=r"finite, with a norm of 1e\+20, but a weight or its state would"):
        report = optimizer.apply_gradients([(framework.tensor([1e20, 1]), weight)])
    assert (report.skipped, report.grad_norm) == (True, pytest.approx(1e20))
    assert optimizer.apply_gradients([(framework.tensor([1e18, -1]), weight)]).updated
    assert_allclose(framework.numpy(weight), [-1, 1], rtol=1e-5)
    optimizer.on_nonfinite = "raise"
    with pytest.raises(NonFiniteError, match="overflow"):
        optimizer.apply_gradients([(framework.tensor([1, -1e25]), weight)])


@pytest.mark.on("numpy", "torch")
def test_a_half_precision_weight_and_a_rate_that_grows(framework, engine):
    for dtype, large in zip(framework.half_types, (1e4, 1e38), strict=False):
        weight, optimizer = framework.weight([0], dtype), SGD(lr=1e-6, engine=engine)
        pairs = [(framework.tensor([large], dtype), weight)]
        assert optimizer.apply_gradients(pairs).updated
        optimizer.lr = 10
        assert optimizer.apply_gradients(pairs).skipped
        assert_allclose(framework.numpy(weight), -1e-6 * large, rtol=1e-2)


@pytest.mark.parametrize(
    ("make", "dtype", "grads"),
    [
        (lambda: Momentum(lr=0.1), "float16", [5e5] + [0] * 5),
        (Adagrad, "float32", [1e19] * 5),
        (lambda: SGD(lr=0.1), "float32", [3e38] * 15),
    ],
)
def test_an_overflow_that_builds_up_over_several_updates(make, dtype, grads):
    weight, optimizer = np.zeros(1, dtype), make()
    for grad in grads:
        optimizer.apply_gradients([(np.full(1, grad, "float32"), weight)])
    assert 0 < optimizer.skip_count < len(grads)
    assert all(np.isfinite(each).all() for each in everything(optimizer, [weight]))


def test_a_weight_that_is_already_infinite_stops_nothing(engine):
    weight = np.array([-np.inf, 0], "float32")
    assert Adam(lr=1, engine=engine).apply_gradients([(np.array([0, 1e19], "float32"), weight)]).updated
    assert_allclose(weight, [-np.inf, -1], rtol=1e-6)


def test_one_weights_overflow_stops_those_of_other_engines_and_groups():
    weights = [np.ones(2, "float32"), np.ones((2, 2), "float32")]
    optimizer = Adafactor(groups=[Group(weights[:1], lr=0.5)])
    assert optimizer.apply_gradients(zip([weights[0] * 1, weights[1] * 1e20], weights, strict=True)).skipped
    assert [choice.engine for choice in optimizer.engines().values()] == ["fused", "ops"]
    assert all((weight == 1).all() for weight in weights)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_ordinary_or_a_clipped_gradient_gets_no_second_look(name, monkeypatch):
    monkeypatch.setattr(DryRun, "stays_finite", lambda *_: pytest.fail("The update was worked out twice."))
    clips = (ClipByGlobalNorm(1), ClipByNorm(1), ClipByValue(-1, 1), AdaptiveClip(0.1))
    for dtype, size, clip in [("float32", 1e8, None), ("float16", 100, None), *(("float32", 1e25, c) for c in clips)]:
        weight, optimizer = np.ones((2, 2), dtype), OPTIMIZERS[name](grad_clip=clip, engine="ops")
        for _ in range(7):
            assert optimizer.apply_gradients([(np.full((2, 2), size, dtype), weight)]).updated


def given_gradient(framework, optimizer, **options):
    weight = framework.weight([0])
    step = TrainOneStep(lambda grad: framework.sum(grad * weight), optimizer, [weight], compile=False, **options)
    return step, weight


@pytest.mark.on("torch", "tensorflow", "jax")
@pytest.mark.parametrize("sync", [True, False])
def test_in_a_step_with_a_loss_scale_and_averages(framework, sync):
    optimizer = Adam(lr=1, engine="ops")
    step, weight = given_gradient(framework, optimizer, loss_scale=2.0**30, ema=0.5, sync=sync)
    for grad in (1e15, 1e20, 1e25, 1e15):  # Scaled, the first would be too large.
        step(np.full(1, grad, "float32"))
    assert (optimizer.step_count, optimizer.skip_count) == (2, 2)
    assert_allclose(framework.numpy(weight), -2, rtol=1e-5)
    with step.averaged_weights():
        assert_allclose(framework.numpy(weight), -1.25, rtol=1e-5)


@pytest.mark.on("torch")
def test_a_step_that_runs_ahead_waits_for_a_rule_that_overflows_easily(framework):
    step, weight = given_gradient(framework, Exponentiated(engine="ops"), sync=False)
    framework.overwrite(weight, np.ones(1, "float32"))
    step(np.full(1, 10, "float32"))
    with pytest.warns(match="could overflow on ordinary gradients"):
        step(np.full(1, -200, "float32"))
    assert (step.optimizer.step_count, step.optimizer.skip_count) == (1, 1)
    assert_allclose(framework.numpy(weight), np.exp(-10), rtol=1e-5)


@pytest.mark.on("jax")
@pytest.mark.parametrize(
    ("kind", "fits", "overflows"), [(Adam, 1e19, 1e20), (Adafactor, 1e19, 1e20), (Fourth, 1e9, 1e10)]
)
def test_as_optax(framework, kind, fits, overflows):
    import jax

    from unistep.backends.jax import as_optax

    params, transformation = {"w": framework.tensor(np.ones((2, 2)))}, as_optax(kind())
    state, update = transformation.init(params), jax.jit(transformation.update)
    for size, skips in ((1.0, 0), (overflows, 1), (fits, 1)):
        changes, state = update({"w": framework.tensor([[size, 1], [1, 1]])}, state, params)
        assert state.skip_count == skips
        assert (changes["w"] == 0).all() == (size == overflows)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((changes, state)))


@pytest.mark.on("torch")
def test_rows_of_a_sparse_gradient_and_a_complex_weight(framework, engine):
    table, number = framework.weight(np.zeros((3, 2))), framework.weight([0], "complex64")
    optimizer = Adam(lr=1, lazy=True, engine=engine)
    for row, part, skipped in ((1e20, 1, True), (1, 1e20, True), (1e18, 1e18, False)):
        sparse = framework.tensor([[0, 0], [row, 1], [0, 0]]).to_sparse(1)
        pairs = [(sparse, table), (framework.tensor([part * 1j], "complex64"), number)]
        assert optimizer.apply_gradients(pairs).skipped == skipped
    assert_allclose(framework.numpy(table), [[0, 0], [-1, -1], [0, 0]], rtol=1e-5)
    assert_allclose(framework.numpy(number), -1j, rtol=1e-5)
