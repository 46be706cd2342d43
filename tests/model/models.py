"""Small models and data for the tests of `Model`."""

import numpy as np

from tests import reference
from unistep import Model, to_numpy
from unistep.callbacks import Callback
from unistep.optimizers import SGD

EAGER = {"compile": False}  # Compiling takes longer than these runs do. The tutorials compile.


class NumpyMLP:
    def __init__(self, arrays):
        self.trainable_weights = arrays

    def __call__(self, data):
        self.data = data
        return forward(self.trainable_weights, data)

    def loss(self, output, label):
        return reference.mlp_loss_and_grads(self.trainable_weights, self.data, label)


def forward(arrays, data):
    return np.tanh(data @ arrays[0].T + arrays[1]) @ arrays[2].T + arrays[3]


def mlp(framework=None, optimizer=None, metrics=None, seed=0, **options):
    """A model of the reference network. It does not learn unless it is given an optimizer."""
    arrays, optimizer = reference.mlp_arrays(seed), optimizer or SGD(lr=0.0)
    if framework is None or framework.name == "numpy":
        net = NumpyMLP([np.array(array, float) for array in arrays])
        return Model(net, net.loss, optimizer, metrics, **options)
    return Model(framework.mlp(arrays), framework.mse, optimizer, metrics, **EAGER | options)


def normalised(framework, optimizer, metrics=None, seed=0, dropout=0.25, **options):
    """dense, BatchNorm, dropout, dense. NumPy has neither, and the state of MindSpore's dropout cannot be read."""
    if framework.name == "numpy":
        return mlp(framework, optimizer, metrics, seed, **options)
    arrays = reference.mlp_arrays(seed)
    layers = framework.dense(*arrays[:2]), framework.batch_norm(6), framework.dense(*arrays[2:])
    net = framework.sequential(*layers[:2], framework.dropout(dropout * (framework.name != "mindspore")), layers[2])
    return Model(net, framework.mse, optimizer, metrics, **EAGER | options)


def data(count=11, seed=0):
    first, _, last, _ = reference.mlp_arrays()
    random = np.random.default_rng(seed)
    return tuple(random.normal(size=(count, size)).astype("float32") for size in (first.shape[1], last.shape[0]))


def batches(sizes=(4, 4, 3), seed=0):
    return list(zip(*(np.split(array, np.cumsum(sizes)[:-1]) for array in data(sum(sizes), seed)), strict=True))


class Shuffled:
    """It draws its order, and noise for each batch, from NumPy's global generator or from its own."""

    def __init__(self, count=11, size=3, random=np.random):
        self.arrays, self.size, self.random = data(count), size, random

    def __iter__(self):
        order = self.random.permutation(len(self.arrays[0]))
        for start in range(0, len(order), self.size):
            inputs, labels = (array[order[start : start + self.size]] for array in self.arrays)
            yield inputs + self.random.normal(0, 0.1), labels


class On(Callback):
    """On(batch_end=lambda run: ...)"""

    def __init__(self, **events):
        vars(self).update({f"on_{event}": action for event, action in events.items()})


def stop_after(count):
    return On(batch_end=lambda run: run.batches == count and run.stop())


def weights(model):
    return [to_numpy(weight).tolist() for weight in model.step.train_weights]


def outcome(model):
    """All that a resumed run must share with an unbroken one. Predictions show the statistics and the averages."""
    rows = [{name: repr(value) for name, value in row.items() if name != "seconds"} for row in model.history.rows]
    return [rows, weights(model), model.optimizer.step_count, model.predict(data()[0]).tolist()]
