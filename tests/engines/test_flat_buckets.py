"""Weights that the ops engine flattens into one bucket get the same values as they would one by one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unistep.clipping import ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, AdamW, Lamb

pytestmark = pytest.mark.on("torch")
SHAPES = st.lists(
    st.sampled_from([(), (1,), (0, 3), (5,), (2, 3), (4, 1, 7), (300, 200), (70_000,)]), min_size=2, max_size=6
)
RULES = [
    lambda **options: AdamW(0.1, grad_clip=ClipByGlobalNorm(1.0), **options),
    lambda **options: Lamb(0.1, **options),
]


@settings(max_examples=12)
@given(SHAPES, st.sampled_from(["float32", "float64", "bfloat16", "complex64"]), st.sampled_from(RULES), st.booleans())
def test_flat_buckets_agree_with_the_fused_engine(framework, shapes, dtype, rule, transposed):
    ends = []
    for engine in ("ops", "fused"):
        random = np.random.default_rng(0)

        def draw(shape, random=random):
            values = random.normal(size=shape) + (1j * random.normal(size=shape) if dtype == "complex64" else 0)
            tensor = framework.tensor(values, dtype)
            return tensor.mT if transposed and tensor.ndim > 1 else tensor

        weights, optimizer = [draw(shape) for shape in shapes], rule(engine=engine)
        for _ in range(2):
            optimizer.apply_gradients([(draw(shape), weight) for shape, weight in zip(shapes, weights, strict=True)])
        states = optimizer.state_dict()["weights"].values()
        # A half weight is its master's rounding, which a last bit can tip either way.
        ends.append([array for state in states for array in state["state"].values()])
        ends[-1] += [] if dtype == "bfloat16" else [framework.numpy(weight) for weight in weights]
    for packed, fused in zip(*ends, strict=True):
        np.testing.assert_allclose(packed, fused, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "huge"), [("float32", 1e30), ("float64", 1e200)])
def test_each_weight_in_a_bucket_has_its_own_norm_at_any_scale(framework, dtype, huge):
    grads = [np.array([3.0, 4.0]) * huge, np.array([0.3]), np.array([0.0, 0.0, 2.0])]
    weights = [framework.weight(np.zeros_like(grad), dtype) for grad in grads]
    optimizer = SGD(1.0, grad_clip=ClipByNorm(1.0), engine="ops")
    optimizer.apply_gradients(zip([framework.tensor(grad, dtype) for grad in grads], weights, strict=True))
    found = np.concatenate([framework.numpy(weight) for weight in weights])
    np.testing.assert_allclose(found, [-0.6, -0.8, -0.3, 0, 0, -1], rtol=1e-6)


def test_a_nan_in_one_weight_of_a_bucket_stays_there(framework):
    weights = [framework.weight([0.0, 0.0], "float64") for _ in range(2)]
    grads = [framework.tensor(values, "float64") for values in ([1, np.nan], [3, 4])]
    SGD(1.0, grad_clip=ClipByNorm(1.0), on_nonfinite="ignore", engine="ops").apply_gradients(
        zip(grads, weights, strict=True)
    )
    np.testing.assert_allclose([framework.numpy(weight) for weight in weights], [[np.nan] * 2, [-0.6, -0.8]])


@pytest.mark.parametrize("rule", RULES, ids=["AdamW", "Lamb"])
def test_operations_do_not_grow_with_the_number_of_weights(framework, rule):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = {2: [], 40: []}

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view:
                seen[count].append(operation.name())
            return operation(*args, **kwargs or {})

    for count in seen:
        weights, optimizer = [framework.weight(np.ones((size + 1, 2))) for size in range(count)], rule(engine="ops")
        pairs = [(framework.tensor(np.ones(weight.shape)), weight) for weight in weights]
        optimizer.apply_gradients(pairs)
        with Counting():
            optimizer.apply_gradients(pairs)
    assert "aten::_foreach_copy_" in seen[2]
    assert seen[2] == seen[40]
