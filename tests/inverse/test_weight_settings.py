"""What a network's weights say of their own training takes effect in `minimize`, or is refused."""

import pytest

from unistep import to_numpy
from unistep.inverse import minimize


@pytest.mark.on("paddle")
def test_a_learning_rate_of_zero_holds_a_weight(autodiff):
    paddle = autodiff.library
    held = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(2.0), learning_rate=0)
    net = paddle.nn.Linear(1, 1, weight_attr=held)
    found = minimize(lambda net: ((net(paddle.ones([1, 1])) - 5) ** 2).sum(), net).x
    assert (to_numpy(found.weight).item(), to_numpy(found.bias).item()) == (2, pytest.approx(3))
    with pytest.raises(ValueError, match="learning rate of 0"):
        minimize(lambda net: net.weight.sum(), paddle.nn.Linear(1, 1, weight_attr=held, bias_attr=False))
