"""A stack gives gradients only to its input and its blocks' weights, so a block that uses another weight is refused."""

import numpy as np
import pytest

from unistep import WithGrad, to_numpy
from unistep.parallel import LayerParallel

pytestmark = pytest.mark.on("torch", "tensorflow", "paddle", "mindspore")


def gradients(autodiff, use):
    gate = autodiff.weight([2.0])

    def block(_):
        return autodiff.module(lambda self, u: u * self.w * use(gate), w=autodiff.weight([0.0]))

    stack = LayerParallel(block, 2, 1.0)
    model = autodiff.module(lambda self, x: autodiff.sum(self.stack(x) * self.gate), stack=stack, gate=gate)
    return sorted(to_numpy(grad).item() for grad in WithGrad(model)(np.ones((1, 1), "float32")))


def test_a_weight_from_outside_is_refused(autodiff):
    with pytest.raises(NotImplementedError, match="Block 0 uses a tensor that needs a gradient"):
        gradients(autodiff, lambda gate: gate)


def test_a_detached_one_is_a_constant(autodiff):
    detach = getattr(autodiff.library, "stop_gradient", lambda gate: gate.detach())
    assert gradients(autodiff, detach) == [1, 2, 2]
