"""The vocabulary of rules, and what a user's own rule can count on."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from unistep import TracingError, maths
from unistep.clipping import Clip
from unistep.optimizers import SGD, Optimizer, hyperparameter
from unistep.transforms import Transform


def rule(update, init=None, **options):
    members = {"update": update} | ({"init": init} if init else {})
    return type("Mine", (Optimizer,), members)(**options)


# name: (with unistep.maths, with NumPy)
FUNCTIONS = {
    "add": (lambda a, b: a + b, np.add),
    "subtract": (lambda a, b: 1 - a - b, lambda a, b: 1 - a - b),
    "multiply": (lambda a, b: -a * b, lambda a, b: -a * b),
    "divide": (lambda a, b: 2 / a / b, lambda a, b: 2 / a / b),
    "power": (lambda a, b: abs(a) ** b + 2**b, lambda a, b: np.abs(a) ** b + 2**b),
    "powers": (lambda a, b: a**2 + a**3 + b**0.5 + b**-0.5, lambda a, b: a**2 + a**3 + np.sqrt(b) + 1 / np.sqrt(b)),
    "exp": (lambda a, b: maths.exp(a) + maths.log(b), lambda a, b: np.exp(a) + np.log(b)),
    "tanh": (lambda a, b: maths.tanh(a) + maths.floor(b), lambda a, b: np.tanh(a) + np.floor(b)),
    "sign": (lambda a, b: maths.sign(a) + 0 * maths.sign(b), lambda a, b: np.nan_to_num(np.sign(a))),
    "remainder": (lambda a, b: maths.abs(a) // 2 + b % 2, lambda a, b: np.floor(np.abs(a) / 2) + np.mod(b, 2)),
    "maximum": (maths.maximum, np.maximum),
    "minimum": (maths.minimum, np.minimum),
    "order": (lambda a, b: (a < b) + 2 * (a >= b), lambda a, b: (a < b) + 2.0 * (a >= b)),
    "equality": (lambda a, b: (a == b) + 2 * (a != b), lambda a, b: (a == b) + 2.0 * (a != b)),
    "logic": (lambda a, b: (a > 0) & ~(b <= 0) | (a == -2), lambda a, b: (a > 0) & ~(b <= 0) | (a == -2)),
    "where": (lambda a, b: maths.where(a > 0, b, 7), lambda a, b: np.where(a > 0, b, 7)),
}
SPECIAL = [-2, -0.5, 0, 0.25, 3, np.inf, np.nan]
A, B = (grid.ravel().astype(float) for grid in np.meshgrid(SPECIAL, SPECIAL))


def expected_of(name):
    with np.errstate(all="ignore"):
        return FUNCTIONS[name][1](A, B)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
def test_elementwise_functions_follow_numpy(framework, engine, name, dtype, tolerance):
    weight = framework.weight(A, dtype)
    optimizer = rule(lambda self, w, g, s: FUNCTIONS[name][0](w, g), on_nonfinite="ignore", engine=engine)
    optimizer.apply_gradients([(framework.tensor(B, dtype), weight)])
    assert_allclose(framework.numpy(weight), expected_of(name), rtol=tolerance, atol=tolerance)
    assert optimizer.engines()["weight_0"].engine == ("fused" if framework.fuses and engine == "auto" else "ops")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_scalars_on_the_host_and_from_reductions_follow_numpy(engine, name):
    def on_host(self, weight, grad, state):
        return FUNCTIONS[name][0](state.a, state.b)

    def reduced(self, weight, grad, state):
        return FUNCTIONS[name][0](maths.sum(weight), maths.max(grad))

    weights = [np.array([a]) for a in A]
    rule(reduced, on_nonfinite="ignore", engine=engine).apply_gradients(zip(B[:, None], weights, strict=True))
    assert_allclose(np.concatenate(weights), expected_of(name), rtol=1e-12)
    for a, b, expected in zip(A, B, expected_of(name), strict=True):

        def init(self, weight, state, a=a, b=b):
            state.a, state.b = a, b

        weight = np.zeros(1)
        rule(on_host, init, engine=engine).apply_gradients([(np.zeros(1), weight)])
        assert_allclose(weight, expected, rtol=1e-12)


REDUCTIONS = {
    "sum": (maths.sum, np.sum),
    "mean": (maths.mean, np.mean),
    "max": (maths.max, np.max),
    "min": (maths.min, np.min),
    "norm": (maths.norm, lambda x: np.sqrt(np.sum(x * x))),
}
TOTALS = {
    "sum": (maths.global_sum, np.sum),
    "max": (maths.global_max, np.max),
    "norm": (maths.global_norm, np.linalg.norm),
}


@settings(max_examples=10)
@given(
    chain=st.lists(st.sampled_from([*REDUCTIONS, *(f"global {name}" for name in TOTALS)]), min_size=1, max_size=4),
    sizes=st.lists(st.sampled_from([1, 15, 16, 33, 9000]), min_size=1, max_size=3),
)
def test_chains_of_reductions(framework, engine, chain, sizes):
    """Each reduction needs the one before it, so each is a pass of its own."""

    def update(self, weight, grad, state):
        for name in chain:
            scalar = (TOTALS[name[7:]] if name.startswith("global") else REDUCTIONS[name])[0](grad)
            grad = grad / (1 + abs(scalar)) - weight
        return grad

    random = np.random.default_rng(0)
    starts, expected = ([random.normal(size=size) for size in sizes] for _ in range(2))
    weights = [framework.weight(start, "float64") for start in starts]
    grads = [framework.tensor(grad, "float64") for grad in expected]
    rule(update, engine=engine).apply_gradients(zip(grads, weights, strict=True))
    for name in chain:
        whole = np.concatenate(expected)
        scalars = [
            TOTALS[name[7:]][1](whole) if name.startswith("global") else REDUCTIONS[name][1](g) for g in expected
        ]
        expected = [g / (1 + abs(s)) - w for g, s, w in zip(expected, scalars, starts, strict=True)]
    for weight, wanted in zip(weights, expected, strict=True):
        assert_allclose(framework.numpy(weight), wanted, rtol=1e-10, atol=1e-10)


def test_a_nan_survives_a_maximum(framework, engine):
    weight = framework.weight(np.zeros(40))
    optimizer = rule(lambda self, w, g, s: w + maths.max(g), on_nonfinite="ignore", engine=engine)
    optimizer.apply_gradients([(framework.tensor([1] * 20 + [np.nan] + [2] * 19), weight)])
    assert np.isnan(framework.numpy(weight)).all()


def test_matrix_operations_go_to_the_ops_engine(framework):
    def update(self, w, g, s):
        return (
            (w @ g.T @ g).reshape(-1).reshape(w.shape) + maths.max(g, 0) - maths.norm(g, -1, order=3) * maths.sum(w, 1)
        )

    random = np.random.default_rng(0)
    w, g = random.normal(size=(2, 3, 2))
    weight, optimizer = framework.weight(w, "float64"), rule(update)
    optimizer.apply_gradients([(framework.tensor(g, "float64"), weight)])
    expected = w @ g.T @ g + g.max(0) - (np.linalg.norm(g, 3, axis=1) * w.sum(1))[:, None]
    assert_allclose(framework.numpy(weight), expected, rtol=1e-12)
    assert optimizer.engines()["weight_0"].engine == "ops"


def test_state_that_swaps_with_the_weight_and_keeps_the_gradient(framework, engine):
    def init(self, weight, state):
        state.other, state.previous, state.calls = weight * 10, maths.zeros_like(weight), 0

    def update(self, weight, grad, state):
        result = state.other
        state.other, state.previous, state.calls = weight, grad, state.calls + state.step
        return result

    weight, optimizer = framework.weight([1, 2]), rule(update, init, engine=engine)
    with pytest.warns(unistep.NonFiniteWarning):
        optimizer.apply_gradients([(framework.tensor([np.nan, 0]), weight)])
    framework.overwrite(weight, [3, 4])
    for _ in range(3):
        optimizer.apply_gradients([(framework.tensor([5, 6]), weight)])
    state = optimizer.state_dict()["weights"]["weight_0"]["state"]
    assert_array_equal([framework.numpy(weight), state["other"], state["previous"]], [[30, 40], [3, 4], [5, 6]])
    assert state["calls"] == 6


class RunningClip(Clip):
    """Clips each element to the running average of its size."""

    decay: float = hyperparameter(0.5, at_least=0, below=1)

    def init(self, weight, state):
        state.size = maths.zeros_like(weight)

    def transform(self, weight, grad, state):
        state.size = maths.moving_average(state.size, abs(grad), self.decay)
        return maths.clamp(grad, -state.size, state.size)


def test_a_users_clip_with_state_is_fused_and_resumes(framework):
    weight, first, second = framework.weight([0]), SGD(1, grad_clip=RunningClip()), SGD(1, grad_clip=RunningClip())
    first.apply_gradients([(framework.tensor([8]), weight)])
    second.load_state_dict(first.state_dict())
    second.apply_gradients([(framework.tensor([8]), weight)])
    assert framework.numpy(weight) == -10
    assert second.engines()["weight_0"].engine == ("fused" if framework.fuses else "ops")
    with pytest.raises(unistep.UnsupportedError, match="keeps state"):
        RunningClip()(framework.tensor([1]))


def test_a_steps_own_clip_with_state_resumes():
    def make():
        return unistep.TrainOneStepWithGradientClipping(
            lambda: (0.0, [np.full(1, 8.0)]), SGD(1), [weight], RunningClip()
        )

    weight = np.zeros(1)
    first, second = make(), make()
    first()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second()
    assert weight == -10


def test_a_class_with_its_own_constructor_sees_later_changes():
    class Scale(Transform):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def transform(self, weight, grad, state):
            return grad * self.factor

    weight, scale = np.zeros(1), Scale(2)
    optimizer = SGD(1, transforms=[scale])
    for scale.factor in (2, 5):
        optimizer.apply_gradients([(np.ones(1), weight)])
    assert weight == -7


def test_branching_on_a_hyperparameter_follows_its_changes():
    class Branching(Optimizer):
        power: float = 1.0

        def update(self, weight, grad, state):
            return weight + (math.sqrt(self.power) if self.power > 2 else 100)

    weight, optimizer = np.zeros(1), Branching()
    for optimizer.power in (1, 4, 9, 2):
        optimizer.apply_gradients([(np.ones(1), weight)])
    assert weight == 205


def assign(name, value):
    def update(self, weight, grad, state):
        setattr(state, name, value(grad))
        return weight

    return update


def declare(self, weight, state):
    state.number, state.tensor = 0, maths.zeros(())


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, w, g, s: w if g > 0 else g, r"Mine\.update: .*unistep\.maths\.where\(condition, a, b\)"),
        (lambda self, w, g, s: w if s.step > 5 else g, "cannot branch"),
        (lambda self, w, g, s: w if self.lr else g, "cannot branch"),
        (lambda self, w, g, s: max(maths.norm(g), 1), r"maximum\(a, b\)"),
        (lambda self, w, g, s: math.sqrt(s.step), "functions of unistep.maths"),
        (lambda self, w, g, s: w / (1 + self.step_count), "Use state.step"),
        (lambda self, w, g, s: w * self.current_lr, "Use self.lr"),
        (lambda self, w, g, s: np.sqrt(g), "not those of NumPy"),
        (lambda self, w, g, s: g.abs(), "functions of unistep.maths"),
        (lambda self, w, g, s: g + np.ones(3), "traced values and Python numbers"),
        (lambda self, w, g, s: None, "must return the new tensor"),
        (lambda self, w, g, s: w + maths.zeros((2, 3)), r"shape \(2, 3\) was given where \(3,\)"),
        (lambda self, w, g, s: w + maths.zeros((2,)), "do not broadcast"),
        (lambda self, w, g, s: w @ g, "two matrices"),
        (lambda self, w, g, s: maths.sum(g, 1), "out of range"),
        (lambda self, w, g, s: s.mean, "state.mean is not declared"),
        (assign("mean", abs), "state.mean is not declared"),
        (assign("step", abs), "reserved"),
        (assign("number", maths.norm), "starts as a number"),
        (assign("tensor", abs), r"where \(\) is needed"),
    ],
)
def test_mistakes_say_what_to_write(update, message):
    weight = np.zeros(3)
    with pytest.raises(unistep.UnistepError, match=message):
        rule(update, declare).apply_gradients([(np.ones(3), weight)])
    assert_array_equal(weight, 0)


def test_init_cannot_use_the_rate():
    def init(self, weight, state):
        state.first = self.lr

    with pytest.raises(TracingError, match="the weight and the hyperparameters only"):
        rule(lambda self, w, g, s: w, init).apply_gradients([(np.ones(1), np.ones(1))])


def test_assigning_to_self_in_a_rule_is_refused():
    class Counting(Optimizer):
        calls: int = 0

        def update(self, weight, grad, state):
            self.calls += 1
            return weight

    with pytest.raises(TracingError, match="Keep it in the state"):
        Counting().apply_gradients([(np.ones(1), np.ones(1))])


def test_global_reductions_that_differ_by_weight_are_refused():
    def update(self, weight, grad, state):
        return (grad / maths.global_norm(grad) if grad.ndim > 1 else grad) / maths.global_max(grad)

    with pytest.raises(TracingError, match="different global reductions"):
        rule(update).apply_gradients([(np.ones(shape), np.ones(shape)) for shape in ((1, 2), (1,))])


def test_other_ways_to_write_a_constructor():
    class Early(SGD):
        extra = hyperparameter(0.5, above=0)

        def __init__(self, lr):
            self.lr = lr
            super().__init__()

    class Forgetful(SGD):
        def __init__(self):
            pass

    assert (Early(0.25).lr, Early(1).extra) == (0.25, 0.5)
    with pytest.raises(unistep.InvalidAttributeError, match=r"must call super\(\)\.__init__\(\)"):
        Forgetful().apply_gradients([(np.ones(1), np.ones(1))])


def test_a_global_reduction_is_one_however_often_it_is_traced():
    weights = [np.zeros(size) for size in range(1, 100)]
    rule(lambda self, w, g, s: w + maths.global_sum(g)).apply_gradients([(np.ones_like(w), w) for w in weights])
    assert_array_equal(np.concatenate(weights), 4950)
