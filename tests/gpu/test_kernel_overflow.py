"""The GPU's kernels skip a gradient that would overflow, and take one that only comes close."""

import pytest
from numpy.testing import assert_allclose

from unistep import NonFiniteWarning
from unistep.optimizers import Adam

pytestmark = pytest.mark.on("torch")


def test_a_huge_gradient(gpu):
    weight, optimizer = gpu.weight([0, 0]), Adam(lr=1, engine="fused")
    with pytest.warns(NonFiniteWarning, match="would overflow"):
        assert optimizer.apply_gradients([(gpu.tensor([1e20, 1]), weight)]).skipped
    assert optimizer.apply_gradients([(gpu.tensor([1e18, -1]), weight)]).updated
    assert "GPU" in optimizer.engines()["weight_0"].reason
    assert_allclose(gpu.numpy(weight), [-1, 1], rtol=1e-5)
