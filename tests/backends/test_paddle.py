"""The hazards that are Paddle's own."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unistep
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("paddle")


@pytest.fixture
def paddle(framework):
    return framework.library


def test_a_graph_recorded_before_an_update_refuses_to_run(framework, engine):
    weight = framework.weight([1, 2])
    loss = (weight * weight).sum()
    SGD(engine=engine).apply_gradients([(framework.tensor([1, 1]), weight)])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_weights_own_rate_is_honoured(paddle, engine):
    zero = paddle.nn.initializer.Constant(0)
    layer = paddle.nn.Linear(1, 1, weight_attr=paddle.ParamAttr(initializer=zero, learning_rate=0.25))
    TrainOneStep(WithLoss(layer, lambda output, _: output.sum()), SGD(lr=1, engine=engine))(np.ones((1, 1)), None)
    assert (layer.weight.item(), layer.bias.item()) == (-0.25, -1)


def test_all_parameters_can_be_listed_and_statistics_do_not_decay(framework):
    norm = framework.batch_norm(1)
    step = TrainOneStep(WithLoss(norm, framework.mse), SGD(lr=1, weight_decay=0.5), norm.parameters(), training=False)
    norm.eval()
    step(np.ones((2, 1)), np.ones((2, 1)))
    assert_array_equal(framework.statistics(norm), [[0], [1]])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_tensor_without_memory_is_refused(framework, victim):
    pair, optimizer = (framework.tensor([1, 1]), framework.weight([1, 1])), SGD()
    optimizer.apply_gradients([pair])
    pair[victim]._clear_dataptr()
    with pytest.raises(unistep.InvalidValueError, match="has no memory"):
        optimizer.apply_gradients([pair])


def test_a_strided_gradient_keeps_its_strides(framework, engine):
    grad = framework.tensor([[1, 2], [3, 4]]).T
    SGD(engine=engine).apply_gradients([(grad, framework.weight(np.zeros((2, 2))))])
    assert grad.strides == [1, 2]


def test_recurrent_layers_train(paddle):
    paddle.seed(0)  # From a few starts, this rate overshoots.
    lstm = paddle.nn.LSTM(2, 3)
    step = TrainOneStep(WithLoss(lstm, lambda output, _: (output[0] ** 2).sum()), SGD(lr=0.1))
    assert step(np.ones((1, 4, 2)), None) > step(np.ones((1, 4, 2)), None)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_and_hooks_count_and_grad_stays_as_it_was(framework, reentrant):
    from paddle.distributed.fleet.utils import recompute

    def forward(self, x):
        return recompute(lambda hidden: hidden * self.inside, x * self.before, use_reentrant=reentrant).sum()

    model = framework.module(forward, before=framework.weight([2]), inside=framework.weight([3]))
    (model.inside * 7).sum().backward()
    model.before.register_hook(lambda grad: grad * 10)
    for _ in range(2):
        assert [grad.item() for grad in unistep.WithGrad(model)(np.ones(1))] == [30, 2]
    assert (model.before.grad, model.inside.grad.item()) == (None, 7)


def test_a_sparse_grad_stays_as_it_was(framework):
    table = framework.embedding(np.zeros((3, 1)), sparse=True)
    table(framework.tensor([2], "int64")).sum().backward()
    (grad,) = unistep.WithGrad(table, lambda output, _: output.sum())(np.array([0]), None)
    assert (grad.rows(), table.weight.grad.rows()) == ([0], [2])


def test_a_dense_layer_under_weight_norm_keeps_its_layout(paddle):
    layer = paddle.nn.utils.weight_norm(paddle.nn.Linear(2, 3), dim=1)
    step = TrainOneStep(WithLoss(layer, lambda output, _: output.sum()), SGD(momentum=0.5))
    step(np.ones((1, 2)), None)
    assert step.optimizer.state_dict()["weights"]["weight_v"]["state"]["velocity"].shape == (3, 2)


def test_numpy_batches_leave_nothing_behind_in_paddle(paddle, engine):
    step = TrainOneStep(WithLoss(paddle.nn.Linear(2, 1), paddle.nn.MSELoss()), SGD(lr=0.01, engine=engine))
    batch, steps = (np.ones((3, 2)), np.ones((3, 1))), 200
    step(*batch)
    tracemalloc.start()
    try:
        for _ in range(steps):
            step(*batch)
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names alive.
        gc.collect()
        left = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{paddle.__path__[0]}/*")])
    finally:
        tracemalloc.stop()
    assert len(left.traces) < steps  # paddle.to_tensor would leave four blocks a step.
