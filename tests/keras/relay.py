"""`relay.py LOAD SAVE` goes on from one checkpoint, saves another after 3 calls, and prints the losses of 9.

A dash stands for no checkpoint.
"""

import os
import sys

import numpy as np

from tests import processes
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import Adam

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules.update(tensorflow=None, flax=None)  # Each takes seconds to import.
with processes.without_keras_extras():
    import keras
    from keras import layers


class Projection(keras.Layer):
    def build(self, shape):
        self.matrix = self.add_weight((shape[-1], 3), regularizer="l2")

    def call(self, x):
        return keras.ops.matmul(x, self.matrix)


class Net(keras.Model):
    """It does not show that its dense layer reads a flattened map."""

    def __init__(self):
        super().__init__()
        self.features = [layers.Conv2D(2, 2, use_bias=False), layers.BatchNormalization(momentum=0.5)]
        self.dense, self.projection = layers.Dense(3), Projection()
        self.dropout = layers.Dropout(0.5, seed=1)  # It has a state, from which each framework draws in its own way.

    def call(self, x):
        x = self.dropout(x, training=False)
        for layer in self.features:
            x = layer(x)
        return self.projection(self.dense(keras.ops.reshape(x, (-1, 8))))


def main(source, target):
    keras.utils.set_random_seed(0 if source == "-" else 1)
    x, y = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in ((4, 3, 3, 1), (4, 3)))
    net = Net()
    net(x)
    step = TrainOneStep(WithLoss(net, keras.losses.MeanSquaredError()), Adam(0.05), accumulate=2, ema=0.5)
    if source != "-":
        step.load(source)
    losses = [step(x, y) for _ in range(3)]
    step.save(target)
    print(*losses, *(step(x, y) for _ in range(6)))


if __name__ == "__main__":
    main(*sys.argv[1:])
