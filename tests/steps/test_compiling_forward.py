"""compile=True on the frameworks that compile the forward pass alone, and the choice of "auto" there."""

import copy
import gc
import weakref

import numpy as np
import pytest

from unistep import InvalidValueError, TrainOneStep, UnsupportedError, WithLoss, to_numpy, trainable_weights
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("torch", "paddle")


def graphs(framework):
    if framework.name == "torch":
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    return OpcodeExecutorCache().translate_count


@pytest.fixture
def quickly(autodiff):
    """torch's tracing and autograd without its C++ compiler, which takes many seconds a graph."""
    if autodiff.name == "torch":
        with autodiff.library.compiler.set_stance(force_backend="aot_eager"):
            yield
    else:
        yield


def dense(framework):
    return framework.dense([[1.0, -2.0], [0.5, 0.25]], [0.5, -0.5])


def test_auto_stays_eager_and_says_why(autodiff):
    step = TrainOneStep(WithLoss(dense(autodiff), autodiff.mse), SGD())
    assert not step.compilation.compiled
    assert "compile=True" in step.compilation.reason


@pytest.mark.on("numpy")
def test_numpy_has_no_compiler(framework):
    arguments = (lambda: (0.0, [np.ones(1)])), SGD(), [np.ones(1)]
    assert TrainOneStep(*arguments).compilation == (False, "numpy has no compiler")
    with pytest.raises(UnsupportedError, match="no compiler"):
        TrainOneStep(*arguments, compile=True)
    with pytest.raises(InvalidValueError, match="compile"):
        TrainOneStep(*arguments, compile="always")


def test_a_compiled_run_equals_an_eager_one_and_traces_little(autodiff):
    def forward(self, x, y):
        return autodiff.mse(self.layer(x), y), {"side": self.side(x), "name": "run"}

    results, counts = [], []
    for choice in (False, True):
        model = autodiff.module(forward, layer=dense(autodiff), side=dense(autodiff))
        # Weight decay would show a gradient of zeros where None is due.
        optimizer, random = SGD(0.1, weight_decay=0.1), np.random.default_rng(0)
        step = TrainOneStep(model, optimizer, has_aux=True, accumulate=2, loss_scale=4.0, compile=choice)
        for size in range(3, 11):
            optimizer.lr = 1 / size
            loss, aux = step(random.normal(size=(size, 2)), random.normal(size=(size, 2)))
            counts.append(graphs(autodiff))
        assert (step.compilation.compiled, aux["name"]) == (choice, "run")
        results.append([loss, to_numpy(aux["side"]), *map(to_numpy, trainable_weights(model))])
    assert counts[0] == counts[7] < counts[8] <= counts[10] == counts[-1], counts
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("quickly")
def test_statistics_dropout_and_python_state_move_as_they_do_eagerly(autodiff):
    def forward(self, x):
        return autodiff.mean(self.layer(self.norm(x)) * 0 + self.gain), self.drop(x)

    members = {"norm": autodiff.batch_norm(2), "layer": dense(autodiff), "drop": autodiff.dropout(0.5)}
    model = autodiff.module(forward, gain=1, **members)
    autodiff.set_training(model, False)
    step = TrainOneStep(model, SGD(0.0), has_aux=True, compile=True)
    (first, mask), (_, other_mask) = step(np.ones((32, 2))), step(np.ones((32, 2)))
    model.gain = 2
    assert (first, step(np.ones((32, 2)))[0]) == (1, 2)
    assert (to_numpy(mask) != to_numpy(other_mask)).any()
    np.testing.assert_allclose(autodiff.statistics(model.norm)[0], 1 - 0.9**3, rtol=1e-5)
    assert not model.training


@pytest.mark.usefixtures("quickly")
def test_gradient_checkpointing(autodiff):
    if autodiff.name == "torch":
        from torch.utils.checkpoint import checkpoint
    else:
        from paddle.distributed.fleet.utils import recompute as checkpoint

    def forward(self, x):
        return autodiff.mean(checkpoint(self.second, self.first(x), use_reentrant=False) ** 2)

    norms = []
    for choice in (False, True):
        model = autodiff.module(forward, first=dense(autodiff), second=dense(autodiff))
        step = TrainOneStep(model, SGD(), compile=choice)
        step(np.ones((3, 2)))
        norms.append(step.last.grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=1e-6)


@pytest.mark.on("torch")
@pytest.mark.usefixtures("quickly")
def test_a_compiled_model_under_autocast(autodiff):
    losses, data = [], np.full((3, 2), 1.001)
    for choice, precision in ((False, None), (False, "bfloat16"), (True, "bfloat16")):
        model = autodiff.library.compile(dense(autodiff)) if choice else dense(autodiff)
        step = TrainOneStep(WithLoss(model, autodiff.mse), SGD(0.1), precision=precision, compile=choice)
        losses.append([step(data, data) for _ in range(2)])
    assert losses[0] != losses[1] == losses[2]


@pytest.mark.usefixtures("quickly")
def test_errors_are_those_of_an_eager_step(autodiff):
    raised = []
    for choice in (False, True):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            TrainOneStep(WithLoss(dense(autodiff), autodiff.mse), SGD(), compile=choice)(*[np.ones((3, 5))] * 2)
        raised.append((caught.type, str(caught.value).splitlines()[0]))
    assert raised[0] == raised[1]


@pytest.mark.usefixtures("quickly")
@pytest.mark.on("torch")
def test_a_copy_of_a_step_trains_its_own_model(autodiff):
    step = TrainOneStep(WithLoss(dense(autodiff), autodiff.mse), SGD(0.1), compile=True)
    twin = copy.deepcopy(step)
    batch = [np.ones((3, 2))] * 2
    assert [step(*batch) for _ in range(2)] == [twin(*batch) for _ in range(2)]


@pytest.mark.usefixtures("quickly")
def test_dropping_a_step_frees_its_model(autodiff):
    model = dense(autodiff)
    TrainOneStep(WithLoss(model, autodiff.mse), SGD(), compile=True)(np.ones((3, 2)), np.ones((3, 2)))
    dead = weakref.ref(model)
    del model
    gc.collect()
    assert dead() is None


@pytest.mark.on("paddle")
def test_bound_methods_as_the_backbone_and_the_loss(autodiff):
    class Criterion:
        gain = 2.0

        def compute(self, output, label):
            return autodiff.mse(output, label) * self.gain

    model = autodiff.module(lambda self, x: self.layer(x), layer=autodiff.dense([[1.0]], [0.0]))
    with_loss = WithLoss(model.forward, Criterion().compute)
    step, batch = TrainOneStep(with_loss, SGD(0.0625), compile=True), (np.ones((2, 1)), np.zeros((2, 1)))
    first, count = step(*batch), graphs(autodiff)
    assert (first, step(*batch), graphs(autodiff)) == (2, 0.5, count)
    assert with_loss.backbone_network == model.forward
