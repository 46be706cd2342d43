"""All that the tutorials write per framework: the layers, the loss and the seed."""

import sys

import unistep


class Torch:
    def __init__(self, seed):
        import torch

        torch.manual_seed(seed)
        self.nn, self.mean, self.cross_entropy = torch.nn, torch.mean, torch.nn.CrossEntropyLoss()

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.Sequential(self.nn.Linear(inputs, hidden), self.nn.ReLU(), self.nn.Linear(hidden, outputs))


class TensorFlow:
    def __init__(self, seed):
        import keras

        keras.utils.set_random_seed(seed)
        self.keras, self.mean = keras, keras.ops.mean
        self.cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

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


class Paddle:
    def __init__(self, seed):
        import paddle

        paddle.seed(seed)
        self.nn, self.mean, self.cross_entropy = paddle.nn, paddle.mean, paddle.nn.CrossEntropyLoss()

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2D(1, 16, 3, padding=1, bias_attr=False), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2)]
        return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.Sequential(self.nn.Linear(inputs, hidden), self.nn.ReLU(), self.nn.Linear(hidden, outputs))


class MindSpore:
    def __init__(self, seed):
        import mindspore

        mindspore.set_seed(seed)
        self.nn, self.mean = mindspore.nn, mindspore.ops.mean
        self.cross_entropy = mindspore.nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")

    def cnn(self, dropout):
        nn = self.nn
        features = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2, 2)]
        return nn.SequentialCell(*features, nn.Flatten(), nn.Dropout(p=dropout), nn.Dense(256, 10))

    def mlp(self, inputs, hidden, outputs):
        return self.nn.SequentialCell(self.nn.Dense(inputs, hidden), self.nn.ReLU(), self.nn.Dense(hidden, outputs))


FRAMEWORKS = {"torch": Torch, "tensorflow": TensorFlow, "paddle": Paddle, "mindspore": MindSpore}


def chosen_framework(seed=0):
    if unistep.BACKEND not in FRAMEWORKS:
        sys.exit(f"Set UNISTEP_BACKEND to one of: {', '.join(FRAMEWORKS)}.")
    return FRAMEWORKS[unistep.BACKEND](seed)
