"""The hazards that are MindSpore's own."""

import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unistep
from tests import processes
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("mindspore")


def test_a_queued_operation_reads_the_weight_before_the_update(framework):
    weight, grad, optimizer = framework.weight(np.zeros(1000)), framework.tensor(np.ones(1000)), SGD(lr=1)
    slow = framework.tensor(np.ones((300, 300)))
    for number in range(10):
        delay = (slow @ slow @ slow).sum() * 0
        queued = weight + delay
        optimizer.apply_gradients([(grad, weight)])
        assert_array_equal(framework.numpy(queued), -number)


@pytest.mark.parametrize("warm", [False, True])
def test_set_data_does_not_tie_two_parameters(framework, engine, warm):
    source, weight, optimizer = framework.weight([5]), framework.weight([0]), SGD(lr=1, engine=engine)
    if warm:
        optimizer.apply_gradients([(framework.tensor([1]), weight)])
    weight.set_data(source)
    optimizer.apply_gradients([(framework.tensor([1]), weight)])
    assert (framework.numpy(source), framework.numpy(weight)) == (5, 4)


def test_a_plain_tensor_is_not_a_weight(framework):
    with pytest.raises(unistep.InvalidValueError, match="wrap it in a Parameter"):
        SGD().apply_gradients([(framework.tensor([1]), framework.tensor([1]))])


def test_a_sparse_lookup_is_refused(framework):
    from mindspore import nn

    with pytest.raises(unistep.UnsupportedError, match="sparse=False"):
        TrainOneStep(WithLoss(nn.EmbeddingLookup(4, 2, sparse=True), framework.mse), SGD())


def test_an_embedding_can_be_the_first_operation_and_a_thread_limit_is_kept(framework):
    script = """
        import mindspore, numpy as np, unistep
        mindspore.device_context.cpu.op_tuning.threads_num(1)
        model = mindspore.nn.Embedding(4, 2, embedding_table="ones")
        step = unistep.TrainOneStep(unistep.WithLoss(model, lambda out, _: out.sum()), unistep.optimizers.SGD(1))
        print(step(np.array([0, 0]), None), step(np.array([0]), None), step._objective.backend.tensors.thread_count())
    """
    assert processes.output("-c", textwrap.dedent(script)).split() == ["4.0", "-2.0", "1"]


def test_an_error_in_the_forward_pass_leaves_mindspore_usable(framework):
    weight = framework.weight([1])
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            TrainOneStep(lambda: (weight * 2).sum() * (1 / 0), SGD(), [weight])()
        assert framework.numpy(framework.tensor([5, 6])[1]) == 6
