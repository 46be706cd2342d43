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
