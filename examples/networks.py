"""All that the tutorials write per framework: the layers, the loss, the seed and a few operations."""

import sys

import unistep


class Torch:
    def __init__(self, seed):
        import torch

        torch.manual_seed(seed)
        self.nn, self.mean, self.cross_entropy = torch.nn, torch.mean, torch.nn.CrossEntropyLoss()
        self.torch, self.tensor, self.reshape, self.transpose = torch, torch.tensor, torch.reshape, torch.t

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.Sequential(self.nn.Linear(inputs, hidden), self.nn.ReLU(), self.nn.Linear(hidden, outputs))

    def sequential(self, *layers):
        return self.nn.Sequential(*layers)

    def smooth_mlp(self, width):
        nn = self.nn
        return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def derivative(self, function, points):
        points = points if points.requires_grad else points.detach().requires_grad_()
        return self.torch.autograd.grad(function(points).sum(), points, create_graph=True)[0]


class TensorFlow:
    def __init__(self, seed):
        import keras
        import tensorflow as tf

        keras.utils.set_random_seed(seed)
        self.keras, self.mean = keras, keras.ops.mean
        self.cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.tf, self.tensor, self.reshape, self.transpose = tf, tf.constant, tf.reshape, tf.transpose

    def cnn(self, dropout):
        nn = self.keras.layers
        features = [
            nn.Permute((2, 3, 1)),  # Keras wants the channels last.
            nn.Conv2D(16, 3, padding="same", use_bias=False),
            nn.BatchNormalization(momentum=0.9),
            nn.ReLU(),
            nn.MaxPooling2D(2),
        ]
        return self.keras.Sequential([*features, nn.Flatten(), nn.Dropout(dropout), nn.Dense(10)])

    def mlp(self, inputs, hidden, outputs):
        nn = self.keras.layers
        return self.keras.Sequential([nn.Input((inputs,)), nn.Dense(hidden, activation="relu"), nn.Dense(outputs)])

    def sequential(self, *layers):
        return self.keras.Sequential(layers)

    def smooth_mlp(self, width):
        nn = self.keras.layers
        return self.keras.Sequential([nn.Input((2,)), nn.Dense(width, "tanh"), nn.Dense(width, "tanh"), nn.Dense(1)])

    def derivative(self, function, points):
        with self.tf.GradientTape() as tape:
            tape.watch(points)
            values = function(points)
        return tape.gradient(values, points)


class Paddle:
    def __init__(self, seed):
        import paddle

        paddle.seed(seed)
        self.nn, self.mean, self.cross_entropy = paddle.nn, paddle.mean, paddle.nn.CrossEntropyLoss()
        self.paddle, self.tensor, self.reshape, self.transpose = paddle, paddle.to_tensor, paddle.reshape, paddle.t

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2D(1, 16, 3, padding=1, bias_attr=False), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2)]
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.Sequential(self.nn.Linear(inputs, hidden), self.nn.ReLU(), self.nn.Linear(hidden, outputs))

    sequential, smooth_mlp = Torch.sequential, Torch.smooth_mlp  # The layers have the same names.

    def derivative(self, function, points):
        if points.stop_gradient:
            points = points.detach()
            points.stop_gradient = False
        return self.paddle.grad(function(points).sum(), points, create_graph=True)[0]


class MindSpore:
    def __init__(self, seed):
        import mindspore

        mindspore.set_seed(seed)
        self.nn, self.mean = mindspore.nn, mindspore.ops.mean
        self.cross_entropy = mindspore.nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        self.grad, self.tensor = mindspore.grad, mindspore.Tensor
        self.reshape, self.transpose = mindspore.ops.reshape, mindspore.ops.t

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2, 2)]
        return nn.SequentialCell(*features, nn.Flatten(), nn.Dropout(p=dropout), nn.Dense(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.SequentialCell(self.nn.Dense(inputs, hidden), self.nn.ReLU(), self.nn.Dense(hidden, outputs))

    def sequential(self, *layers):
        return self.nn.SequentialCell(*layers)

    def smooth_mlp(self, width):
        nn = self.nn
        hidden = [nn.Dense(2, width, activation="tanh"), nn.Dense(width, width, activation="tanh")]
        return nn.SequentialCell(*hidden, nn.Dense(width, 1))

    def derivative(self, function, points):
        return self.grad(lambda points: function(points).sum())(points)


class Jax:
    def __init__(self, seed):
        import jax
        import optax
        from flax import nnx

        self.jax, self.nnx, self.rngs, self.sequential = jax, nnx, nnx.Rngs(seed), nnx.Sequential
        jnp, entropies = jax.numpy, optax.softmax_cross_entropy_with_integer_labels
        self.mean, self.tensor, self.reshape, self.transpose = jnp.mean, jnp.array, jnp.reshape, jnp.transpose
        self.cross_entropy = lambda scores, labels: entropies(scores, labels).mean()

    def dense(self, inputs, outputs):
        return self.nnx.Linear(inputs, outputs, rngs=self.rngs)

    def cnn(self, dropout):
        nnx, rngs = self.nnx, self.rngs
        features = [
            lambda images: images.transpose(0, 2, 3, 1),  # Flax wants the channels last.
            nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
            nnx.relu,
            lambda maps: nnx.max_pool(maps, (2, 2), (2, 2)).reshape(len(maps), -1),
        ]
        return nnx.Sequential(*features, nnx.Dropout(dropout, rngs=rngs), self.dense(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.sequential(self.dense(inputs, hidden), self.nnx.relu, self.dense(hidden, outputs))

    def smooth_mlp(self, width):
        tanh = self.nnx.tanh
        return self.sequential(self.dense(2, width), tanh, self.dense(width, width), tanh, self.dense(width, 1))

    def derivative(self, function, points):
        return self.jax.grad(lambda points: function(points).sum())(points)


FRAMEWORKS = {"torch": Torch, "tensorflow": TensorFlow, "paddle": Paddle, "mindspore": MindSpore, "jax": Jax}


def chosen_framework(seed=0):
    if unistep.BACKEND not in FRAMEWORKS:
        sys.exit(f"Set UNISTEP_BACKEND to one of: {', '.join(FRAMEWORKS)}.")
    return FRAMEWORKS[unistep.BACKEND](seed)
