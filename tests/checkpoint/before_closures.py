"""The steps of `closure_*.safetensors`, which a version wrote that saw no model in a closure. Never write those again.

Each is of a step on Paddle, whose dense layers are transposed, after the first two of `BATCHES`.
"""

import numpy as np

from unistep import TrainOneStep, named_weights
from unistep.optimizers import Adafactor, Adam

BATCHES = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32")


def make(framework, kind):
    first, norm = framework.dense([[1.0, 2.0], [3.0, -4.0]], [0.0, 1.0]), framework.batch_norm(2)
    last = framework.dense([[1.0, -1.0], [0.5, 2.0], [0.0, 1.0]], [0.0, 0.0, 1.0])
    net, teacher = framework.sequential(first, framework.tanh_layer(), norm, last), framework.dense([[1.0, 1.0]], [0.0])
    weights = named_weights(net) if kind == "named" else list(named_weights(net).values())
    optimizer = Adafactor(lr=0.1) if kind == "factored" else Adam(lr=0.1)
    step = TrainOneStep(lambda x: ((net(x) - teacher(x)) ** 2).mean(), optimizer, weights, ema=0.5)
    return step, lambda: framework.dense_arrays(first) + framework.dense_arrays(last)
