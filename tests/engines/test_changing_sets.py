"""The set of weights with a gradient changes from update to update, as in a mixture of experts."""

import contextlib
import gc
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.steps.small import assert_identical
from unistep import TrainOneStep, _llvm
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Lamb, Muon, _plan_cache
from unistep.optimizers._base import core_of
from unistep.transforms import GradientNoise

SHAPES = [(3, 2), (3,)] * 4
# Between them they have each kind of weight, with and without state. Half of the weights have no gradient in them.
FIRST_SETS = [(0, 1), (2, 3), (0, 3), (0, 1, 2), (1, 2, 3), (0, 2), (1, 3), (0, 1, 2, 3)]


@contextlib.contextmanager
def compilations(framework):
    """A list that gains an item for each kernel from LLVM, each graph on TensorFlow, and each executable on JAX."""
    found = []

    def spy(owner, name):
        function = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: found.append(name) or function(*a, **k))

    def listen(event, *_, **details):
        found.extend([details] * event.endswith("/backend_compile_duration"))

    with contextlib.ExitStack() as stack:
        stack.enter_context(spy(_llvm, "compile_functions"))
        if framework.name == "tensorflow":
            import tensorflow as tf

            stack.enter_context(spy(tf, "function"))
        if framework.name == "jax":
            import jax

            jax.monitoring.register_event_duration_secs_listener(listen)
            stack.callback(jax.monitoring.unregister_event_duration_listener, listen)
        yield found


def random_sets(count, seed=0):
    random = np.random.default_rng(seed)
    return [tuple(sorted(random.choice(len(SHAPES), random.integers(1, 6), replace=False))) for _ in range(count)]


def arrays(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype("float32") for shape in shapes]


def clipped(**options):
    return AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), **options)


def by_hand(updates, ema=0.0):
    """The weights and their averages after `clipped`, from a dict of gradients by index for each update."""
    weights, averages = [array.astype(float) for array in arrays(0)], {}
    means, squares, counts = ([0] * len(weights) for _ in range(3))
    for grads in updates:
        norm = math.hypot(*map(np.linalg.norm, grads.values()))
        for i, grad in grads.items():
            averages.setdefault(i, weights[i])
            grad, counts[i] = grad / max(norm, 1), counts[i] + 1
            means[i], squares[i] = 0.9 * means[i] + 0.1 * grad, 0.999 * squares[i] + 0.001 * grad**2
            root = np.sqrt(squares[i] / (1 - 0.999 ** counts[i]))
            weights[i] = 0.99 * weights[i] - 0.1 * means[i] / (1 - 0.9 ** counts[i]) / (root + 1e-8)
        averages = {i: ema * average + (1 - ema) * weights[i] for i, average in averages.items()}
    return weights, [averages.get(i, weight) for i, weight in enumerate(weights)]


def gradients(sets):
    return [{i: grad for i, grad in enumerate(arrays(seed)) if i in chosen} for seed, chosen in enumerate(sets, 1)]


def apply(framework, optimizer, weights, grads, lists_all=True):
    pairs = [(framework.tensor(grads[i]) if i in grads else None, weight) for i, weight in enumerate(weights)]
    return optimizer.apply_gradients(pairs if lists_all else [pair for pair in pairs if pair[0] is not None])


def bound(framework, optimizer, starts=None, dtype="float32"):
    weights = [framework.weight(array, dtype) for array in starts or arrays(0)]
    return optimizer.bind({str(i): weight for i, weight in enumerate(weights)}), weights


def experts(framework, optimizer, **options):
    """A step that takes a dict of gradients by index, and uses only those weights."""
    weights = [framework.weight(array) for array in arrays(0)]

    def loss(grads):
        if framework.name == "numpy":
            return np.float32(0), [grads.get(i) for i in range(len(weights))]
        return sum(framework.sum(grad * weights[i]) for i, grad in grads.items())

    options |= {"compile": False, "loss_reduction": "mean", "batch_weight": lambda *_: 1}
    return TrainOneStep(loss, optimizer, {str(i): weight for i, weight in enumerate(weights)}, **options), weights


def mean_of(*batches):
    return {i: sum(batch.get(i, 0) for batch in batches) / len(batches) for i in set().union(*batches)}


@pytest.mark.long("mindspore", unless=lambda engine, **_: engine == "auto")
def test_a_new_set_compiles_nothing_and_gets_the_right_update(framework, engine):
    optimizer, weights = bound(framework, clipped(engine=engine))
    updates = gradients([*FIRST_SETS, *(chosen for chosen in random_sets(10) for _ in range(2))])
    for grads in updates[: len(FIRST_SETS)]:
        apply(framework, optimizer, weights, grads)
    saved = optimizer.state_dict()["weights"]
    assert [(saved[str(i)]["step"], saved[str(i)]["state"]) for i in range(4, 8)] == [(0, {})] * 4
    assert not any(parameter.state for parameter in core_of(optimizer).parameters[4:])
    assert_identical(map(framework.numpy, weights[4:]), arrays(0)[4:])

    with compilations(framework) as found:
        for count, grads in enumerate(updates[len(FIRST_SETS) :]):
            apply(framework, optimizer, weights, grads, lists_all=count % 4 < 2)
    assert found == []
    for weight, expected in zip(weights, by_hand(updates)[0], strict=True):
        assert_allclose(framework.numpy(weight), expected, rtol=1e-5, atol=1e-5)


def test_new_sets_leave_no_objects_behind(framework):
    optimizer, weights = bound(framework, clipped())
    everything, counts = tuple(range(len(SHAPES))), []
    grads = list(map(framework.tensor, arrays(1)))  # Made once, since Paddle leaks a list for each tensor.
    for seed in range(2):
        for chosen in (*random_sets(30, seed), everything):
            optimizer.apply_gradients([(grads[i], weights[i]) for i in chosen])
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 30


def test_nor_does_a_step_compile_for_its_sums_and_averages(framework):
    step, weights = experts(framework, clipped(), accumulate=2, ema=0.5)
    batches = gradients([*(chosen for chosen in FIRST_SETS[:3] for _ in range(2)), *random_sets(12)])
    for batch in batches[:-12]:
        step(batch)
    with compilations(framework) as found:
        for batch in batches[-12:]:
            step(batch)
    assert found == []
    expected, averages = by_hand(list(map(mean_of, batches[::2], batches[1::2])), ema=0.5)
    with step.averaged_weights():
        averaged = list(map(framework.numpy, weights))
    for a, b in zip([*map(framework.numpy, weights), *averaged], [*expected, *averages], strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-5)


@pytest.mark.on("tensorflow", "jax")
def test_a_set_that_lasts_is_compiled_once_and_a_resumed_run_is_exact(framework, monkeypatch):
    monkeypatch.setattr(_plan_cache, "STEADY_LEAD", 3)
    optimizer, weights = bound(framework, clipped(engine="ops"))
    updates, norms, compiled, saves = gradients([(0, 1), (0, 1), *[(0, 2, 3)] * 8]), [], [], {}
    for count, grads in enumerate(updates):
        saves[count] = optimizer.state_dict(), list(map(framework.numpy, weights))
        with compilations(framework) as found:
            norms.append(apply(framework, optimizer, weights, grads).grad_norm)
        compiled.append(bool(found))
    # Weight 1 has had two updates, so the set leads by three after its fifth.
    assert compiled[3:8] == [False] * 4 + [True]
    assert not compiled[-1]

    state, starts = saves[4]
    resumed, others = bound(framework, clipped(engine="ops"), starts)
    resumed.load_state_dict(state)
    assert [apply(framework, resumed, others, grads).grad_norm for grads in updates[4:]] == norms[4:]
    assert_identical(map(framework.numpy, others), map(framework.numpy, weights))


RULES = {
    "rounded": lambda: AdamW(0.1, state_dtype="bfloat16", engine="ops"),
    "norms": lambda: Lamb(0.1, grad_clip=ClipByGlobalNorm(1.0), engine="ops"),
    "matrices": lambda: Muon(0.1, engine="ops"),
    "noise": lambda: SGD(0.1, transforms=[GradientNoise(0.1)], engine="ops"),
    "half": lambda: AdamW(0.1, engine="ops"),
}


@pytest.mark.on("tensorflow", "jax")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.long("tensorflow", "jax", unless=lambda rule, **_: rule == "rounded")
def test_calls_for_each_weight_equal_one_call_for_all(framework, rule, monkeypatch):
    dtype, updates, found = "float16" if rule == "half" else "float32", gradients([(0,), (0, 2, 4), (0, 2, 4)]), []
    for lead in (100, -math.inf):
        monkeypatch.setattr(_plan_cache, "STEADY_LEAD", lead)
        optimizer, weights = bound(framework, RULES[rule](), dtype=dtype)
        for grads in updates:
            apply(framework, optimizer, weights, grads)
        state = [value for saved in optimizer.state_dict()["weights"].values() for value in saved["state"].values()]
        found.append([*map(framework.numpy, weights), *state])
    for a, b in zip(*found, strict=True):
        assert_allclose(a, b, rtol=1e-6, atol=1e-7)  # Other random bits would be off by a bfloat16's last place.


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@pytest.mark.long("tensorflow", "jax")
def test_the_guard_stops_a_new_set_whole(framework, engine):
    optimizer, weights = bound(framework, AdamW(0.1, engine=engine))
    for grads in gradients(FIRST_SETS[:2]):
        apply(framework, optimizer, weights, grads)
    before = list(map(framework.numpy, weights))
    for bad in (np.nan, 1e25):
        assert apply(framework, optimizer, weights, {0: np.ones((3, 2)), 3: np.full(3, bad)}).skipped
        assert_identical(map(framework.numpy, weights), before)
    assert apply(framework, optimizer, weights, {0: np.ones((3, 2)), 3: np.full(3, 1e19)}).updated


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@pytest.mark.on("tensorflow", "jax")
@pytest.mark.long("tensorflow", "jax")
def test_a_device_skips_a_new_set_by_itself(framework):
    step, weights = experts(framework, clipped(engine="ops"), sync=False, ema=0.5)
    updates = gradients(FIRST_SETS[:4])
    for grads in updates:
        step(grads)
        step({0: np.ones((3, 2), "float32"), 1: np.full(3, np.nan, "float32")})
    assert (step.optimizer.step_count, step.optimizer.skip_count) == (4, 4)
    for weight, expected in zip(weights, by_hand(updates)[0], strict=True):
        assert_allclose(framework.numpy(weight), expected, rtol=1e-5, atol=1e-5)


@given(st.lists(st.integers(0, 500), min_size=1, max_size=7).filter(any))
def test_the_sets_that_are_compiled_for_lie_one_within_another(counts):
    everything, steady = set(range(len(counts))), []
    for bits in range(1, 2 ** len(counts)):
        inside = {i for i in everything if bits >> i & 1}
        if not _plan_cache.updates_until_steady([counts[i] for i in inside], [counts[i] for i in everything - inside]):
            steady.append(inside)
    assert all(a <= b or b <= a for a in steady for b in steady)
