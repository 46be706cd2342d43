"""JAX on a GPU, where the ops engine donates its buffers. There the other JAX tests run on the GPU too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.steps import small
from unistep import NonFiniteWarning, to_numpy
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Muon
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("jax")


@pytest.fixture
def jax(framework):
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU.")
    return jax


@pytest.mark.parametrize("sync", [True, False])
def test_clipped_steps_follow_the_reference(framework, jax, sync):
    optimizer, oracle = AdamW(0.01, weight_decay=0.1, grad_clip=ClipByGlobalNorm(0.5)), reference.AdamW(0.01, 0.1)
    (step, weights), expected = small.mlp(framework, optimizer, sync=sync), reference.mlp_arrays()
    for batch in map(reference.batch, range(20)):
        with jax.default_matmul_precision("highest"):
            step(*batch)
        grads = reference.mlp_loss_and_grads(expected, *batch)[1]
        expected = oracle.step(expected, reference.clip_by_global_norm(grads, 0.5))
    assert reference.relative_error(weights(), expected) < 1e-5
    assert step.compilation.compiled
    assert {choice.reason for choice in optimizer.engines().values()} == {"it is on gpu:0; compiled by XLA"}


def test_an_update_allocates_no_second_copy(framework, jax):
    weight, grad, optimizer = framework.weight(np.zeros(2**22)), framework.tensor(np.ones(2**22)), AdamW()

    def places():
        optimizer.apply_gradients([(grad, weight)])
        variables = [weight, *core_of(optimizer).parameters[0].state.values()]
        return [variable[...].unsafe_buffer_pointer() for variable in variables]

    assert places() == places() == places()


@pytest.mark.parametrize("sync", [True, False])
def test_a_skip_changes_nothing(framework, jax, sync):
    (step, read), (data, label) = small.normalised(framework, AdamW(0.1), sync=sync), reference.batch()
    step(data, label)
    before = read()

    def skip():
        step(data * np.nan, label)
        return step.last

    with pytest.warns(NonFiniteWarning):
        assert skip().skipped
    small.assert_identical(read(), before)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_xla_keeps_the_rounding_that_tells_a_master(framework, jax, dtype):
    weight, optimizer = framework.weight([1.0], dtype), SGD(lr=2.0**-13)
    for _ in range(64):
        optimizer.apply_gradients([(framework.tensor([1.0], dtype), weight)])
    assert_array_equal(to_numpy(weight), 1 - 2.0**-7)


def test_muon_multiplies_in_full_precision(framework, jax):
    start, grad = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("float32")
    weight = framework.weight(start)
    Muon(lr=1.0).apply_gradients([(framework.tensor(grad), weight)])
    Muon(lr=1.0).apply_gradients([(grad, start)])
    assert_allclose(to_numpy(weight), start, atol=2e-5)
