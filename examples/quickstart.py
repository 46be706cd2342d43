"""Train a small network on scikit-learn's digits. Only the model and the loss are written per framework.

UNISTEP_BACKEND=torch python quickstart.py      # or tensorflow, paddle, mindspore, jax, numpy
"""

import sys
from collections import Counter

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import unistep
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW

PIXELS, HIDDEN, DIGITS = 64, 128, 10
EPOCHS, BATCH_SIZE = 15, 64


def with_torch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIGITS))
    return net, nn.CrossEntropyLoss()


def with_tensorflow():
    import keras

    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.layers.Dense(HIDDEN, activation="relu"), keras.layers.Dense(DIGITS)])
    return net, keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def with_paddle():
    import paddle
    from paddle import nn

    paddle.seed(0)
    net = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIGITS))
    return net, nn.CrossEntropyLoss()


def with_mindspore():
    import mindspore
    from mindspore import nn

    mindspore.set_seed(0)
    net = nn.SequentialCell(nn.Dense(PIXELS, HIDDEN), nn.ReLU(), nn.Dense(HIDDEN, DIGITS))
    return net, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


def with_jax():
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(PIXELS, HIDDEN, rngs=rngs), nnx.relu, nnx.Linear(HIDDEN, DIGITS, rngs=rngs))
    return net, lambda scores, labels: optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def with_numpy():
    """NumPy has no autodiff, so the loss returns the gradients too."""
    random = np.random.default_rng(0)
    first, second = random.normal(0, 0.1, (PIXELS, HIDDEN)), random.normal(0, 0.1, (HIDDEN, DIGITS))

    class Net:
        trainable_weights = (first, second)

        def __call__(self, images):
            self.images, self.hidden = images, np.maximum(images @ first, 0)
            return self.hidden @ second

    def cross_entropy(scores, labels):
        logs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        slope = (np.exp(logs) - np.eye(DIGITS)[labels]) / len(labels)
        grads = [net.images.T @ (slope @ second.T * (net.hidden > 0)), net.hidden.T @ slope]
        return -logs[np.arange(len(labels)), labels].mean(), grads

    net = Net()
    return net, cross_entropy


MODELS = {
    "torch": with_torch,
    "tensorflow": with_tensorflow,
    "paddle": with_paddle,
    "mindspore": with_mindspore,
    "jax": with_jax,
    "numpy": with_numpy,
}


def main():
    if unistep.BACKEND not in MODELS:
        sys.exit(f"Set UNISTEP_BACKEND to one of: {', '.join(MODELS)}.")
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(images / 16, labels, test_size=0.2, random_state=0)

    net, loss_fn = MODELS[unistep.BACKEND]()
    optimizer = AdamW(lr=0.01, grad_clip=ClipByGlobalNorm(1.0))
    step = unistep.TrainOneStep(unistep.WithLoss(net, loss_fn), optimizer)

    random = np.random.default_rng(0)
    with Progress() as progress:
        for epoch in progress.track(range(1, EPOCHS + 1), description=f"Training on {unistep.BACKEND}"):
            batches = np.array_split(random.permutation(len(images)), len(images) // BATCH_SIZE)
            loss = np.mean([step(images[batch], labels[batch]) for batch in batches])
            progress.console.print(f"epoch {epoch:2}  loss {loss:.4f}")

    # WithLoss turns the arrays into the framework's tensors, so this too is the same everywhere.
    accuracy = unistep.WithLoss(net, lambda scores, truth: np.mean(to_digits(scores) == unistep.to_numpy(truth)))
    print(f"Test accuracy: {accuracy(test_images, test_labels):.1%}")
    for (engine, reason), count in Counter(optimizer.engines().values()).items():
        print(f"Engine: {engine} for {count} weights ({reason})")


def to_digits(scores):
    return unistep.to_numpy(scores).argmax(axis=1)


if __name__ == "__main__":
    main()
