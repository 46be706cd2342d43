"""Clips and transforms, against Chainer's figures, torch's functions and their formulas in float64."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import frameworks, reference
from unistep import clipping, transforms
from unistep.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByNorm, ClipByValue, ClipGradByNorm, ClipGradByValue
from unistep.optimizers import SGD
from unistep.transforms import Centralize, GradientLARS, GradientNoise, Lasso, Maximize, WeightDecay

TOLERANCES = [("float32", 1e-6), ("float64", 1e-12)]
SHAPES = [(4, 3), (5,), (2, 3, 2), ()]


def order_norm(array, order):
    return np.linalg.norm(np.ravel(array), order)


def each(formula):
    return lambda grads, weights: [formula(grad, weight) for grad, weight in zip(grads, weights, strict=True)]


def by_norm(limit, order):
    return each(lambda g, w: g * min(1, limit / order_norm(g, order)))


def by_global_norm(limit, order):
    def clip(grads, weights):
        total = order_norm(np.concatenate([grad.ravel() for grad in grads]), order)
        return [grad * min(1, limit / total) for grad in grads]

    return clip


def adaptive(ratio, eps):
    def unit(g, w):
        return g * min(1, ratio * max(order_norm(w, 2), eps) / order_norm(g, 2))

    return each(lambda g, w: np.stack([unit(*rows) for rows in zip(g, w, strict=True)]) if g.ndim > 1 else unit(g, w))


def lars(g, w):
    size = order_norm(w, 2)
    return (g + 0.2 * w) * (size / (0.1 + order_norm(g, 2) + 0.2 * size) if size > 2.5 else 1)


CASES = [
    (Maximize(), each(lambda g, w: -g)),
    (ClipByValue(-0.2, 0.7), each(lambda g, w: np.clip(g, -0.2, 0.7))),
    (ClipByValue(-np.inf, 0.1), each(lambda g, w: np.minimum(g, 0.1))),
    (ClipGradByValue(), each(lambda g, w: np.clip(g, -1, 1))),
    (ClipGradByNorm(), by_norm(0.1, 2)),
    *((ClipByNorm(1.5, order), by_norm(1.5, order)) for order in (1, 2, 3, np.inf)),
    *((ClipByGlobalNorm(1.5, order), by_global_norm(1.5, order)) for order in (0.5, 1, 2, 3, np.inf)),
    (AdaptiveClip(0.8, eps=1.2), adaptive(0.8, 1.2)),
    (WeightDecay(0.3), each(lambda g, w: g + 0.3 * w)),
    (Lasso(0.3), each(lambda g, w: g + 0.3 * np.sign(w))),
    (GradientLARS(2.5, 0.2, 0.1), each(lars)),
    (Centralize(), each(lambda g, w: g - g.mean(tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g)),
]


def arrays(seed):
    random = np.random.default_rng(seed)
    return [np.array(random.normal(size=shape), "float32").astype("float64") for shape in SHAPES]


def test_every_clip_and_transform_has_a_case():
    public = {name for module in (clipping, transforms) for name in module.__all__} - {"Clip", "Transform"}
    assert public == {type(transform).__name__ for transform, _ in CASES} | {"GradientNoise"}


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("transform", "formula"), CASES, ids=[repr(case[0]) for case in CASES])
def test_formula_alone_and_in_an_update(framework, transform, formula, dtype, tolerance):
    starts, values = arrays(0), arrays(1)
    expected = formula(values, starts)
    grads = [framework.tensor(value, dtype) for value in values]
    alone = transform(grads, [framework.weight(start, dtype) for start in starts])
    assert reference.relative_error(map(framework.numpy, alone), expected) < tolerance
    for engine in ("auto", "ops") if framework.fuses else ("auto",):
        weights = [framework.weight(start, dtype) for start in starts]
        SGD(lr=1, transforms=[transform], engine=engine).apply_gradients(zip(grads, weights, strict=True))
        for weight, start, move in zip(weights, starts, expected, strict=True):
            assert_allclose(framework.numpy(weight), start - move, rtol=tolerance, atol=tolerance)
    for grad, value in zip(grads, values, strict=True):
        assert_array_equal(framework.numpy(grad), value)


@pytest.mark.parametrize(
    "transform",
    [ClipByValue(-0.2, 0.7), ClipByNorm(1.5), ClipByGlobalNorm(1.5), AdaptiveClip(0.8, 1.2), WeightDecay(0.3),
     Lasso(0.3), GradientLARS(1.5, 0.2, 0.1), GradientNoise(0.3, seed=1)],
    ids=repr,
)  # fmt: skip
def test_every_argument_takes_effect(transform):
    baseline = transform(arrays(1), arrays(0), step=2)
    for field in dataclasses.fields(transform):
        values = {each.name: getattr(transform, each.name) for each in dataclasses.fields(transform)}
        changed = type(transform)(**values | {field.name: values[field.name] * 2})
        assert reference.relative_error(changed(arrays(1), arrays(0), step=2), baseline) > 1e-3, field.name


CHAINER = json.loads((Path(__file__).parent / "chainer_hooks.json").read_text())
HOOKS = {
    "WeightDecay(0.1)": WeightDecay(0.1),
    "Lasso(0.1)": Lasso(0.1),
    "GradientClipping(2.0)": ClipByGlobalNorm(2.0),
    "GradientHardClipping(-0.5,1.0)": ClipByValue(-0.5, 1.0),
    "GradientLARS(weight_decay=0.1)": GradientLARS(weight_decay=0.1),
}


@pytest.mark.parametrize("hook", CHAINER["final"])
def test_chainers_hooks(framework, engine, hook):
    weight, optimizer = (
        framework.weight(CHAINER["start"], "float64"),
        SGD(0.01, transforms=[HOOKS[hook]], engine=engine),
    )
    for grad in CHAINER["grads"]:
        optimizer.apply_gradients([(framework.tensor(grad, "float64"), weight)])
    assert_allclose(framework.numpy(weight), CHAINER["final"][hook], rtol=1e-12)
    assert optimizer.engines()["weight_0"].engine == ("fused" if framework.fuses and engine == "auto" else "ops")


@pytest.mark.on("torch")
@pytest.mark.parametrize("order", [1, 2, 3.5, np.inf])
def test_global_norms_match_torchs_but_for_its_epsilon(framework, order):
    weights = [framework.weight(value, "float64") for value in arrays(0)]
    for weight, value in zip(weights, arrays(1), strict=True):
        weight.grad = framework.tensor(value, "float64")
    ours = ClipByGlobalNorm(0.5, order)([weight.grad for weight in weights])
    framework.library.nn.utils.clip_grad_norm_(weights, 0.5, order)
    assert reference.relative_error(map(framework.numpy, ours), [framework.numpy(w.grad) for w in weights]) < 1e-6


@pytest.mark.parametrize("clip", [ClipByNorm(1, 4), ClipByGlobalNorm(1, 4)])
def test_other_norms_neither_overflow_nor_fail_on_zeros(framework, engine, clip):
    weights = [framework.weight(np.zeros(size)) for size in (16, 2, 0)]
    grads = [framework.tensor(np.full(16, 1e30)), framework.tensor([0, 0]), framework.tensor([])]
    SGD(lr=1, grad_clip=clip, engine=engine).apply_gradients(zip(grads, weights, strict=True))
    assert_allclose(np.concatenate([framework.numpy(weight) for weight in weights]), [-0.5] * 16 + [0, 0], rtol=1e-6)


def test_the_clip_comes_first_and_transforms_follow_in_order(framework, engine):
    """[3, 4] is clipped to [0.6, 0.8], decays to [6, 8], and is clipped to [1.2, 1.6]."""
    weights = [framework.weight([5.4]), framework.weight([7.2])]
    optimizer = SGD(1, grad_clip=ClipByGlobalNorm(1), transforms=[WeightDecay(1), ClipByGlobalNorm(2)], engine=engine)
    report = optimizer.apply_gradients(zip([framework.tensor([3]), framework.tensor([4])], weights, strict=True))
    assert report.grad_norm == 5
    assert_allclose([framework.numpy(weight)[0] for weight in weights], [4.2, 5.6], rtol=1e-6)


def test_a_global_norm_after_a_transform_that_only_some_weights_get(framework, engine):
    """The matrix's gradient is centred to [[−3, 3]]; the vector's stays. Their norm is then 6."""
    weights = [framework.weight([[0, 0]]), framework.weight([0, 0])]
    optimizer = SGD(1, transforms=[Centralize(), ClipByGlobalNorm(2)], engine=engine)
    optimizer.apply_gradients(zip([framework.tensor([[7, 13]]), framework.tensor([3, 3])], weights, strict=True))
    assert_allclose([framework.numpy(weights[0])[0], framework.numpy(weights[1])], [[1, -1], [-1, -1]], rtol=1e-6)


def test_called_alone_it_gives_new_tensors_of_the_same_kind(framework):
    grad = framework.tensor([3, 4])
    given = [None, grad]
    for result in (Centralize()(given), ClipByNorm(10)(iter(given))):
        assert (result is not given, result[0], type(result[1])) == (True, None, type(grad))
        assert_array_equal(framework.numpy(result[1]), [3, 4])
    assert type(ClipByNorm(1)(grad)) is type(grad)
    assert ClipByNorm(1)([]) == []


def test_called_alone_on_arrays_it_shares_no_memory_and_keeps_nan():
    grad = np.array([np.nan, 2.0])
    assert not np.shares_memory(Centralize()(grad), grad)
    assert_array_equal(ClipByValue(-1, 1)(grad), [np.nan, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lasso(1)(np.ones(2)), "depends on the weights"),
        (lambda: Lasso(1)([np.ones(2)], []), "1 gradients and 0 weights"),
        (lambda: Lasso(1)(np.ones(2), np.ones(3)), "has shape"),
        (lambda: ClipByNorm(1)(np.ones(2, int)), "has type int64"),
        (lambda: ClipByNorm(1)({"a": np.ones(2)}), "a tensor or a list"),
        (lambda: ClipByNorm(1)([1.0]), "must be a tensor"),
        (lambda: ClipByNorm(1)(iter([])), "nothing left"),
        (lambda: ClipByNorm(1, norm_type=0), "norm_type must be above 0"),
        (lambda: AdaptiveClip(0), "ratio must be above 0"),
        (lambda: GradientNoise(1, seed=-1), "seed must be at least 0"),
        (lambda: SGD(grad_clip=Lasso(1)), "must be a clip"),
        (lambda: SGD(transforms=[print]), "list of Transform objects"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(unistep.UnistepError, match=message):
        call()


def noise_moves(framework, optimizer, weights, count):
    before = [framework.numpy(weight) for weight in weights]
    for _ in range(count):
        optimizer.apply_gradients([(framework.tensor(np.zeros(weight.shape)), weight) for weight in weights])
    return [start - framework.numpy(weight) for start, weight in zip(before, weights, strict=True)]


def test_noise_is_normal_independent_and_shrinks():
    weights, optimizer = [np.zeros(40_000, "float32") for _ in range(2)], SGD(1, transforms=[GradientNoise(4)])
    draws = np.concatenate([noise_moves(frameworks.load("numpy"), optimizer, weights, 1) for _ in range(3)])
    assert_allclose(draws.var(axis=1), 4 / np.repeat([1, 2, 3], 2) ** 0.55, rtol=0.03)
    assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.02)
    assert_allclose(np.mean((draws / draws.std(axis=1, keepdims=True)) ** 4), 3, rtol=0.03)


def test_noise_is_the_same_on_every_backend_and_after_a_resume(framework):
    """The stream is NumPy's frozen RandomState, keyed by (seed's two words, position, earlier updates)."""

    def make(weights):
        return SGD(1, transforms=[GradientNoise(1, gamma=0, seed=7)]).bind(weights)

    a, b = framework.weight(np.zeros((2, 3))), framework.weight(np.zeros(4))
    first, second = make({"a": a, "b": b}), make({"b": b, "a": a})
    noise_moves(framework, first, [a, b], 2)
    second.load_state_dict(first.state_dict())
    noise_moves(framework, second, [b, a], 1)
    for position, weight in enumerate((a, b)):
        total = sum(np.random.RandomState([7, 0, position, t]).standard_normal(weight.shape) for t in range(3))
        assert_allclose(framework.numpy(weight), -total, atol=1e-6)
