"""What the GPU's kernels compute."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.gpu.interpreter import interpreting
from tests.gpu.rules import EveryFunction, EveryFunctionOfScalars, EveryReduction, states
from tests.optimizers.rules import runs
from tests.optimizers.rules.table import CASES
from tests.test_maths import FUNCTIONS, REDUCTIONS, TOTALS, A, B, expected_of, rule
from unistep import NonFiniteWarning, maths
from unistep._engines.kernels import gpu_codegen
from unistep.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue
from unistep.optimizers import LARS, SGD, AdamW, Group, Lamb
from unistep.transforms import GradientLARS, Lasso, Maximize, WeightDecay

pytestmark = pytest.mark.on("torch")


def awkward_sizes():
    """Nothing, less than a tile, whole tiles, and several chunks with a ragged end."""
    return [0, 3, gpu_codegen.GEOMETRY.reducing.tile, 2 * gpu_codegen.GEOMETRY.chunk + 7]


def draw(sizes, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=size).astype("float32") for size in sizes]


def update(gpu, optimizer, grads, weights, dtype="float32"):
    return optimizer.apply_gradients(zip([gpu.tensor(grad, dtype) for grad in grads], weights, strict=True))


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in ("Adafactor", "Muon")], ids=str)
def test_every_elementwise_rule_follows_its_formula_in_the_interpreter(framework, case):
    problems = runs.problems(case)
    weights = [framework.weight(problem.start) for problem in problems]
    optimizer = runs.make_optimizer(case, weights, "fused")
    optimizer.on_nonfinite = "ignore"  # The norm would take most of the time.
    grads = [problem.grads[: runs.HALFWAY] for problem in problems]
    expected = [trajectory[: runs.HALFWAY] for trajectory in runs.expected(case, case.formula)]
    with interpreting():
        found = runs.advance(framework, optimizer, weights, grads, "float32")
        assert "GPU" in optimizer.engines()["weight_0"].reason
    assert runs.worst_error(case, found, expected) < runs.TOLERANCE["float32"]


@pytest.mark.parametrize(
    "options",
    [
        {"grad_clip": ClipByValue(-0.5, 0.25), "transforms": [WeightDecay(0.1), Lasso(0.2), Maximize()]},
        {"grad_clip": ClipByNorm(2.0), "transforms": [GradientLARS(weight_decay=0.1)]},
        {"grad_clip": ClipByNorm(2.0, 1)},
        {"grad_clip": ClipByGlobalNorm(1.0, math.inf)},
        {"grad_clip": ClipByGlobalNorm(1.0, 3)},
    ],
    ids=lambda options: repr(options["grad_clip"]),
)
def test_clips_and_transforms_follow_the_ops_engine_on_numpy(gpu, options):
    sizes = awkward_sizes()
    expected, grads = ([each.astype(float) for each in draw(sizes, seed)] for seed in range(2))
    weights = [gpu.weight(each) for each in expected]
    update(gpu, SGD(0.5, engine="fused", **options), grads, weights)
    SGD(0.5, engine="ops", **options).apply_gradients(zip(grads, expected, strict=True))
    assert reference.relative_error(list(map(gpu.numpy, weights)), expected) < 1e-6


@pytest.mark.parametrize("kind", [Lamb, LARS])
def test_trust_ratios_over_several_chunks_follow_the_ops_engine_on_numpy(gpu, kind):
    sizes, options = awkward_sizes(), {"lr": 0.1, "weight_decay": 0.1, "grad_clip": ClipByGlobalNorm(1.0)}
    expected = [each.astype(float) for each in draw(sizes, 0)]
    weights = [gpu.weight(each, "float64") for each in expected]
    ours, theirs = kind(engine="fused", **options), kind(engine="ops", **options)
    for seed in (1, 2):
        grads = [each.astype(float) for each in draw(sizes, seed)]
        update(gpu, ours, grads, weights, "float64")
        theirs.apply_gradients(zip(grads, expected, strict=True))
    assert reference.relative_error(list(map(gpu.numpy, weights)), expected) < 1e-13


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
def test_every_function_follows_numpy_on_infinities_and_nans(gpu, dtype, tolerance):
    optimizer = EveryFunction(on_nonfinite="ignore", engine="fused")
    update(gpu, optimizer, [B], [gpu.weight(A, dtype)], dtype)
    (state,) = states(optimizer)
    for name in FUNCTIONS:
        assert_allclose(state[name], expected_of(name), rtol=tolerance, atol=tolerance, err_msg=name)


def test_every_function_of_reductions_follows_numpy(gpu):
    optimizer, some = EveryFunctionOfScalars(on_nonfinite="ignore", engine="fused"), slice(None, None, 3)
    update(gpu, optimizer, B[some, None], [gpu.weight([a], "float64") for a in A[some]], "float64")
    found = states(optimizer)
    for name in FUNCTIONS:
        assert_allclose([state[name][0] for state in found], expected_of(name)[some], rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_rounds_as_ieee_754_says(gpu, dtype):
    """Random bits have every exponent, so they would also show tiny numbers flushed to zero, or a fused product."""
    functions = {
        "quotient": lambda lib, a, b: a / b,
        "root": lambda lib, a, b: lib.sqrt(a),
        "product_and_sum": lambda lib, a, b: a * b + a,
        "floor": lambda lib, a, b: lib.floor(a),
        "sign_of_zero": lambda lib, a, b: 1 / -(a * 0),
    }

    def init(self, weight, state):
        for name in functions:
            setattr(state, name, maths.zeros_like(weight))

    def compute(self, weight, grad, state):
        for name, function in functions.items():
            setattr(state, name, function(maths, weight, grad))
        return weight

    size = 4 * gpu_codegen.GEOMETRY.chunk + 1
    a, b = np.frombuffer(np.random.default_rng(0).bytes(2 * size * np.dtype(dtype).itemsize), dtype).reshape(2, -1)
    optimizer = rule(compute, init, on_nonfinite="ignore", engine="fused")
    update(gpu, optimizer, [b], [gpu.weight(a, dtype)], dtype)
    (state,) = states(optimizer)
    with np.errstate(all="ignore"):
        for name, function in functions.items():
            assert_array_equal(state[name], function(np, a, b), err_msg=name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_rounded_as_torch_rounds_them(gpu, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 2 * gpu_codegen.GEOMETRY.chunk, np.uint32)
    ties = [bits & 0xFFFF0000 | 0x8000, bits & 0x87FFE000 | 0x40001000]
    values = np.concatenate([bits, *ties, np.float32([np.inf, np.nan, 65520]).view("u4")]).view("f4")
    weight = gpu.weight(np.zeros(len(values)), dtype)
    update(gpu, SGD(lr=1, on_nonfinite="ignore", engine="fused"), [-values], [weight])
    assert_array_equal(gpu.numpy(weight), gpu.numpy(gpu.tensor(values).to(weight.dtype)))


@pytest.mark.parametrize("spoiled", [False, True])
def test_every_reduction_follows_numpy(gpu, spoiled):
    # All are negative, so that a maximum would notice the padding of a tile.
    grads = [-1 - np.abs(each) for each in draw([3, 5 * gpu_codegen.GEOMETRY.chunk + 1], 0)]
    grads[1][-2] = np.nan if spoiled else -1
    optimizer = EveryReduction(on_nonfinite="ignore", engine="fused")
    update(gpu, optimizer, grads, [gpu.weight(grad) for grad in grads])
    for grad, state in zip(grads, states(optimizer), strict=True):
        for name, (_, function) in REDUCTIONS.items():
            assert_allclose(state[name], function(grad.astype(float)), rtol=1e-7, err_msg=name)
        for name, (_, function) in TOTALS.items():
            assert_allclose(state[f"global_{name}"], function(np.concatenate(grads, dtype=float)), rtol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("float32", 1e37), ("float32", 1e-42), ("float64", 1e300), ("float64", 1e-300)]
)
def test_the_norm_survives_squares_that_overflow_or_underflow(gpu, dtype, unit):
    grads = [(each.astype(float) * unit).astype(dtype) for each in draw(awkward_sizes(), 0)]
    weights = [gpu.weight(np.zeros(len(grad)), dtype) for grad in grads]
    report = update(gpu, SGD(1.0, grad_clip=ClipByGlobalNorm(1.0), engine="fused"), grads, weights, dtype)
    norm = math.hypot(*np.concatenate(grads).tolist())
    assert_allclose(report.grad_norm, norm, rtol=1e-14)
    assert_allclose(gpu.numpy(weights[-1]), -grads[-1].astype(float) / max(norm, 1), rtol=1e-6)


def test_the_norm_has_the_same_bits_at_any_address(gpu):
    (values,), norms = draw([3 * gpu_codegen.GEOMETRY.chunk + 5], 0), set()
    weight, optimizer = gpu.weight(values), SGD(engine="fused")
    for offset in range(5):
        grad = gpu.tensor(np.concatenate([np.full(offset, np.nan), values]))[offset:]
        norms.add(optimizer.apply_gradients([(grad, weight)]).grad_norm)
    assert len(norms) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(gpu, bad):
    sizes, optimizer = awkward_sizes(), AdamW(grad_clip=ClipByGlobalNorm(1.0), engine="fused")
    weights, grads = [gpu.weight(each) for each in draw(sizes, 0)], draw(sizes, 1)
    update(gpu, optimizer, grads, weights)
    before = list(map(gpu.numpy, weights)), optimizer.state_dict()["weights"]
    grads[-1][-1] = bad
    with pytest.warns(NonFiniteWarning):
        assert update(gpu, optimizer, grads, weights).skipped
    np.testing.assert_equal((list(map(gpu.numpy, weights)), optimizer.state_dict()["weights"]), before)


def test_groups_types_and_counts_share_one_norm(gpu):
    """Three programs, one of them with two rates, and a weight that joins late and has a count of its own."""
    dtypes, sizes = ["float32", "float32", "float32", "float64", "float32"], [5, 6, 7, 8, 9]
    expected = [each.astype(float) for each in draw(sizes, 0)]
    weights = [gpu.weight(each, dtype) for each, dtype in zip(expected, dtypes, strict=True)]
    groups = [Group([weights[1]], lr_scale=0.5), Group([weights[2]], weight_decay=0.0)]
    optimizer = AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), groups=groups, engine="fused")
    rules = [reference.AdamW(*each) for each in [(0.1, 0.1), (0.05, 0.1), (0.1, 0.0), (0.1, 0.1), (0.1, 0.1)]]
    for seed, count in enumerate((4, 5, 5), start=1):
        grads = [each.astype(float) for each in draw(sizes[:count], seed)]
        report = optimizer.apply_gradients(zip(map(gpu.tensor, grads, dtypes), weights[:count], strict=True))
        assert_allclose(report.grad_norm, reference.global_norm(grads), rtol=1e-14)
        for index, grad in enumerate(reference.clip_by_global_norm(grads, 1.0)):
            (expected[index],) = rules[index].step([expected[index]], [grad])
    assert reference.relative_error(list(map(gpu.numpy, weights)), expected) < 1e-6
