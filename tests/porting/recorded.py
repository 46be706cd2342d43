"""The same small runs on every framework, recorded."""

import numpy as np

from tests import reference
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import Adam

SIZES = (6, 6, 3)  # The first matrix is square.


def arrays():
    return reference.mlp_arrays(sizes=SIZES)


def batches(count, size=8):
    return [reference.batch(seed, size, SIZES) for seed in range(count)]


def mlp(framework, optimizer=None, start=None, factor=1.0, **options):
    """A step on dense, tanh, dense, whose loss is `factor` times the mean squared error."""
    optimizer, start = optimizer or Adam(0.01), start or arrays()
    if framework.name != "numpy":
        net = WithLoss(framework.mlp(start), lambda output, label: factor * framework.mse(output, label))
        return TrainOneStep(net, optimizer, **options)
    weights = [np.array(array, "float32") for array in start]

    def loss_and_grads(data, label):
        loss, grads = reference.mlp_loss_and_grads(weights, data, label)
        return factor * loss, [np.float32(factor) * grad for grad in grads]

    named = dict(zip(("0.weight", "0.bias", "2.weight", "2.bias"), weights, strict=True))
    return TrainOneStep(loss_and_grads, optimizer, named, **options)


def record(path, step, data, **options):
    with step.record(path, **options):
        for batch in data:
            step(*batch)
        step.flush()
    return path


def place(result):
    assert not result.same, result
    return result.difference.step, result.difference.phase, result.difference.weight


def images(count, channels_last, size=16, side=8, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(count):
        data, label = random.normal(size=(size, 3, side, side)), random.normal(size=(size, 4))
        yield (data.transpose(0, 2, 3, 1) if channels_last else data), label


def cnn(framework, optimizer, width=4, side=8, seed=0, permutes=True, norm_eps=1e-5):
    """Convolution with a bias, BatchNorm, ReLU, max pooling, flatten, dense. Keras has its channels last."""
    random, half = np.random.default_rng(seed), side // 2
    kernel, bias = 0.2 * random.normal(size=(width, 3, 3, 3)), 0.1 * random.normal(size=width)
    matrix = random.normal(size=(4, width * half * half)) / np.sqrt(width * half * half)
    if framework.name == "tensorflow":
        from keras import layers

        conv = layers.Conv2D(width, 3, padding="same")
        conv.build((None, side, side, 3))
        conv.set_weights([kernel.transpose(2, 3, 1, 0), bias])
        rest = [layers.BatchNormalization(epsilon=norm_eps), layers.ReLU(), layers.MaxPool2D(), layers.Flatten()]
        if permutes:
            matrix = matrix.reshape(4, width, half, half).transpose(0, 2, 3, 1).reshape(4, -1)
    else:
        nn = __import__(framework.name).nn
        if framework.name == "paddle":
            conv = nn.Conv2D(3, width, 3, padding=1)
            rest = [nn.BatchNorm2D(width, epsilon=norm_eps), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten()]
        else:
            conv = nn.Conv2d(3, width, 3, **({"padding": 1} if framework.name == "torch" else {"has_bias": True}))
            rest = [nn.BatchNorm2d(width, eps=norm_eps), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten()]
        framework.overwrite(conv.weight, kernel)
        framework.overwrite(conv.bias, bias)
    model = framework.sequential(conv, *rest, framework.dense(matrix, np.zeros(4)))
    return TrainOneStep(WithLoss(model, framework.mse), optimizer)
