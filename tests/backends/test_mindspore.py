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
def test_parameters_that_set_data_has_tied_are_refused(framework, engine, warm):
    a, b, optimizer = framework.weight([5]), framework.weight([0]), SGD(lr=1, engine=engine)
    if warm:
        optimizer.apply_gradients([(framework.tensor([0]), a), (framework.tensor([0]), b)])
    b.set_data(a)
    with pytest.raises(unistep.InvalidValueError, match=r"share memory.*b\.copy_\(a\)"):
        optimizer.apply_gradients([(framework.tensor([1]), a), (framework.tensor([1]), b)])
    assert framework.numpy(a) == 5


def test_a_graph_compiled_before_training_sees_every_update(framework, engine):
    import mindspore

    class Compiled(mindspore.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = mindspore.Parameter(framework.tensor([8]), name="w")

        @mindspore.jit
        def construct(self, x):
            return (self.w * self.w * x).sum()

    model, x = Compiled(), framework.tensor([1])
    assert framework.numpy(model(x)) == 64
    step = TrainOneStep(model, SGD(lr=0.25, engine=engine))
    assert [step(x) for _ in range(3)] == [64, 16, 4]
    assert framework.numpy(model(x)) == 1


def test_graph_mode_is_refused_with_advice(framework):
    import mindspore

    weight = framework.weight([1])
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        with pytest.raises(unistep.UnsupportedError, match="PYNATIVE_MODE"):
            TrainOneStep(lambda: weight.sum(), SGD(), [weight])()
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)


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
        tensors = step._state.objective.backend.tensors
        print(step(np.array([0, 0]), None), step(np.array([0]), None), tensors.kernels.thread_count())
    """
    assert processes.output("-c", textwrap.dedent(script)).split() == ["4.0", "-2.0", "1"]


def test_an_error_in_the_forward_pass_leaves_mindspore_usable(framework):
    weight = framework.weight([1])
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            TrainOneStep(lambda: (weight * 2).sum() * (1 / 0), SGD(), [weight])()
        assert framework.numpy(framework.tensor([5, 6])[1]) == 6


def test_the_short_cut_to_the_thread_setting_reads_what_get_context_does(framework):
    import mindspore

    from unistep.backends._mindspore import tensors

    assert tensors._runtime_threads() == mindspore.get_context("runtime_num_threads")


@pytest.mark.parametrize("columns", [slice(None), slice(1, 2)], ids=["contiguous", "strided"])
def test_a_graphs_constant_is_seen_to_change_in_its_last_element(framework, columns):
    from unistep.backends._mindspore.compiling import MindSporeCompiler

    whole = framework.tensor(np.zeros((4, 2)))
    read = MindSporeCompiler().state_reader(whole[1:, columns])
    before = read()
    assert read() == before
    whole.copy_(framework.tensor([[0, 0], [0, 0], [0, 0], [0, 1]]))
    assert read() != before
