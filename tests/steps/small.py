"""Small steps whose gradients are known, on any backend."""

import numpy as np

from tests import reference
from unistep import TrainOneStep, WithLoss


def linear(framework, optimizer, start=0.0, dtype="float32", **options):
    """A step whose gradient is the mean of its batch's rows (or their sum), and its one weight."""
    weight = framework.weight(np.atleast_1d(start), dtype)
    is_mean = options.get("loss_reduction", "mean") == "mean"

    def loss(rows):
        if framework.name == "numpy":
            grad = rows.mean(0) if is_mean else rows.sum(0)
            return np.sum(grad * weight), [grad]
        # Paddle cannot multiply in float16 on the CPU.
        terms = (
            rows * weight if dtype == "float32" else framework.cast(rows, "float32") * framework.cast(weight, "float32")
        )
        return framework.mean(terms) * weight.shape[0] if is_mean else framework.sum(terms)

    return TrainOneStep(loss, optimizer, {"w": weight}, **options), weight


def rows(*values):
    return np.array(values, float).reshape(len(values), -1)


def mlp(framework, optimizer, dtype="float32", **options):
    """A step on the reference network, and a function that reads its weights in torch's layout."""
    arrays = reference.mlp_arrays()
    if framework.name == "numpy":
        weights = [framework.weight(array, dtype) for array in arrays]
        step = TrainOneStep(lambda *batch: reference.mlp_loss_and_grads(weights, *batch), optimizer, weights, **options)
        return step, lambda: [weight.copy() for weight in weights]
    model = framework.mlp(arrays, dtype)
    layers = getattr(model, "layers", model)
    step = TrainOneStep(WithLoss(model, framework.mse), optimizer, **options)
    return step, lambda: framework.dense_arrays(layers[0]) + framework.dense_arrays(layers[2])


def normalised(framework, optimizer, seed=0, dropout=0.0, **options):
    """A step on dense, BatchNorm, dropout, dense; and a function that reads its weights and statistics."""
    arrays = reference.mlp_arrays(seed)
    first, norm, last = framework.dense(*arrays[:2]), framework.batch_norm(6), framework.dense(*arrays[2:])
    model = framework.sequential(first, norm, framework.dropout(dropout), last)
    step = TrainOneStep(WithLoss(model, framework.mse), optimizer, **options)
    return step, lambda: framework.dense_arrays(first) + framework.dense_arrays(last) + framework.statistics(norm)


def assert_identical(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)
