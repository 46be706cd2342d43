"""Compiled steps on the models that people write in MindSpore."""

import numpy as np
import pytest

from unistep import TrainOneStep, WithLoss, to_numpy
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("mindspore")

RANDOM = np.random.default_rng(0)
TOKENS, CLASSES = RANDOM.integers(0, 6, (4, 5)).astype("int32"), RANDOM.integers(0, 3, 4).astype("int32")
VECTORS, IMAGES = RANDOM.normal(size=(4, 3)), RANDOM.normal(size=(4, 1, 6, 6))


@pytest.fixture
def mindspore(autodiff):
    import mindspore

    return mindspore


def convolutional(mindspore, nn):
    cells = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten(), nn.Dense(18, 3)]
    return nn.SequentialCell(cells), IMAGES


def subclassed(mindspore, nn):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.add = nn.Embedding(6, 3), nn.LayerNorm((3,)), mindspore.ops.Add()
            self.blocks = nn.CellList([nn.Dense(3, 3), nn.Dense(3, 3)])
            self.blocks[1].recompute()

        def construct(self, tokens):
            x = self.table(tokens).mean(axis=1)
            for block in self.blocks:
                x = self.add(x, mindspore.ops.tanh(block(self.norm(x))))
            return x

    return Net(), TOKENS


def already_compiled(mindspore, nn):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(3, 3)

        @mindspore.jit
        def construct(self, x):
            return self.dense(x)

    return Net(), VECTORS


@pytest.mark.parametrize("make", [convolutional, subclassed, already_compiled])
def test_auto_compiles_and_equals_an_eager_run(mindspore, make):
    results = []
    for choice in (False, "auto"):
        mindspore.set_seed(0)
        model, data = make(mindspore, mindspore.nn)
        names = [weight.name for weight in model.get_parameters()]
        step = TrainOneStep(WithLoss(model, mindspore.nn.CrossEntropyLoss()), SGD(0.1), compile=choice)
        results.append([[step(data, CLASSES) for _ in range(3)], *map(to_numpy, model.get_parameters())])
        assert step.compilation.compiled is bool(choice), step.compilation.reason
        assert (model.training, [weight.name for weight in model.get_parameters()]) == (False, names)
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_a_change_of_mode_is_noticed(autodiff):
    model = autodiff.sequential(autodiff.batch_norm(1), autodiff.dense([[1.0]], [0.0])).set_train()
    step = TrainOneStep(WithLoss(model, autodiff.mse), SGD(0.0))
    step(np.ones((2, 1)), np.ones((2, 1)))
    model[0].set_train(False)
    step(np.ones((2, 1)), np.ones((2, 1)))
    assert step.compilation.compiled
    np.testing.assert_allclose(autodiff.statistics(model[0])[0], 0.1, rtol=1e-5)


@pytest.mark.parametrize("on_weight", [False, True])
def test_a_hook_that_comes_later_runs(autodiff, on_weight):
    layer, seen = autodiff.dense([[1.0]], [0.0]), []
    step = TrainOneStep(WithLoss(layer, autodiff.mse), SGD())
    step(np.ones((2, 1)), np.ones((2, 1)))
    (layer.weight.register_hook if on_weight else layer.register_forward_hook)(lambda *given: seen.append(1))
    with pytest.warns(UserWarning, match="has a hook"):
        step(np.ones((2, 1)), np.ones((2, 1)))
    assert seen == [1]


def still(function, layer):
    return TrainOneStep(function, SGD(0.0), layer.trainable_params())


def test_an_augmented_assignment_makes_a_new_tensor(autodiff, mindspore):
    class Halving(mindspore.nn.Dense):
        def construct(self, x):
            x /= 2
            output = before = super().construct(x)
            output += x
            return (output * before).mean()

    layer, data = Halving(1, 1, "ones", "zeros"), autodiff.tensor([[4.0]])
    step = still(layer, layer)
    assert [step(data), step(data), to_numpy(data).item()] == [8, 8, 4]
    assert step.compilation.compiled, step.compilation.reason


def test_a_loss_that_divides_by_len_of_the_batch(autodiff):
    layer = autodiff.dense([[1.0]], [0.0])
    step = still(lambda x: layer(x).sum() / len(x), layer)
    assert ([step(np.ones((size, 1))) for size in (1, 2, 4)], step.compilation.compiled) == ([1, 1, 1], True)


def test_buffers_and_large_constants_that_change_in_place_are_noticed(autodiff):
    def forward(self, x):
        return (self.layer(x) * (self.gain * 1)).mean() * self.table.mean()

    model = autodiff.module(forward, layer=autodiff.dense([[1.0]], [0.0]), table=autodiff.tensor(np.ones(1 << 17)))
    model.register_buffer("gain", autodiff.tensor([1.0]))
    step, losses = still(model, model), []
    for tensor in (model.gain, model.table, model.gain):
        losses.append(step(np.ones((1, 1))))
        tensor.copy_(tensor * 2)
    assert (losses, step.compilation.compiled) == ([1, 2, 4], True)


def test_what_a_graph_would_get_wrong_stays_eager(autodiff, mindspore):
    layer, count = autodiff.dense([[1.0]], [0.0]), autodiff.tensor([0.0])
    hook, decay = mindspore.ops.HookBackward(lambda grads: grads), 1 - 2**-30

    def counts(x):
        mindspore.ops.assign(count, count + 1)
        return (layer(x) * count).mean()

    cases = {
        "not a Parameter": counts,
        "is a hook": lambda x: hook(layer(x)).mean(),
        # A graph does Python's arithmetic in single precision.
        "differ from those of an eager pass": lambda x: layer(x).mean() * ((1 - decay) * 2.0**30),
    }
    for reason, loss in cases.items():
        step = still(loss, layer)
        assert step(np.ones((2, 1))) == 1
        assert reason in step.compilation.reason


def test_a_new_graph_draws_new_masks(autodiff, mindspore):
    mindspore.set_seed(1)
    layer, dropout = autodiff.dense([[1.0]], [0.0]), mindspore.nn.Dropout(p=0.5).set_train()
    step, data = still(lambda x, _: layer(dropout(x)).sum(), layer), np.random.default_rng(0).normal(size=(64, 1))
    assert step(data, "one graph") != step(data, "another")
    assert step.compilation.compiled
