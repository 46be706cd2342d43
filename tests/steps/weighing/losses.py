"""Losses as each framework's users write them. Each is a function of (scores, label), for scores of 4 classes."""

import functools
from typing import Any, NamedTuple

import numpy as np

CLASSES = 4
CLASS_WEIGHTS = np.float32([1, 2, 0.5, 3])


class Loss(NamedTuple):
    function: Any
    labels: str = "values"  # Or "classes"; "padded", where some are -100; "flags"; or "masked", for (values, mask).
    raises: bool = False  # No weighting can be shown to be right.
    may_raise: bool = False  # For some sizes, a number in it could be a count or a constant.


def labels_for(kind, random, rows):
    if kind in ("classes", "padded"):
        classes = random.integers(CLASSES, size=rows, dtype="int32")
        return np.where(random.random(rows) < 0.4, -100, classes).astype("int32") if kind == "padded" else classes
    values = random.normal(size=(rows, CLASSES)).astype("float32")
    if kind == "masked":
        return values, (random.random((rows, CLASSES)) < random.random((rows, 1))).astype("float32")
    return (values > 0).astype("float32") if kind == "flags" else values


def by_hand(sum_, mean, maximum, sqrt, stack):
    """What can be written in any framework."""

    def errors(scores, label):
        return (scores - label) ** 2

    def masked(scores, label):
        return errors(scores, label[0]) * label[1]

    return {
        "mean": Loss(lambda s, y: mean(errors(s, y))),
        "sum": Loss(lambda s, y: sum_(errors(s, y))),
        "half a sum": Loss(lambda s, y: 0.5 * sum_(errors(s, y)), may_raise=True),
        "sum over rows": Loss(lambda s, y: sum_(errors(s, y)) / y.shape[0]),
        "mean of rows' sums": Loss(lambda s, y: mean(sum_(errors(s, y), 1))),
        "sum of rows' means": Loss(lambda s, y: sum_(mean(errors(s, y), 1))),
        "sum of columns' means": Loss(lambda s, y: sum_(mean(errors(s, y), 0))),
        "masked mean": Loss(lambda s, y: sum_(masked(s, y)) / maximum(sum_(y[1]), 1.0), "masked"),
        "normalised mask": Loss(lambda s, y: sum_(errors(s, y[0]) * (y[1] / (sum_(y[1]) + 1e-9))), "masked"),
        "mean with a mask": Loss(lambda s, y: mean(masked(s, y)), "masked"),
        "two means": Loss(lambda s, y: mean(errors(s, y)) - 0.3 * mean(sum_(s, 1))),
        "stacked means": Loss(lambda s, y: sum_(stack([mean(errors(s, y)), mean(s * s)]))),
        "reciprocal": Loss(lambda s, y: 1 / (2 * y.shape[0]) * sum_(errors(s, y)), may_raise=True),
        "early reciprocal": Loss(lambda s, y: sum_(errors(s, y) * (1 / y.shape[0])), may_raise=True),
        "mean times rows": Loss(lambda s, y: mean(errors(s, y)) * y.shape[0], raises=True),
        "sum of items' means": Loss(lambda s, y: sum(mean(errors(s[i], y[i])) for i in range(y.shape[0])), raises=True),
        "root": Loss(lambda s, y: sqrt(mean(errors(s, y))), raises=True),
        "mean and sum": Loss(lambda s, y: mean(errors(s, y)) + sum_(s * s), raises=True),
        "tokens and rows": Loss(lambda s, y: sum_(masked(s, y)) / (sum_(y[1]) + 1e-9) + mean(s * s), "masked", True),
        "sum over a number": Loss(lambda s, y: sum_(errors(s, y)) / 1009, raises=True),
    }


def with_torch():
    import torch
    from torch import nn
    from torch.nn import functional

    weight = torch.tensor(CLASS_WEIGHTS)

    def long(loss):
        return lambda scores, label: loss(scores, label.long())

    def collected(scores, label):
        terms = torch.zeros(2)
        terms[0], terms[1] = functional.mse_loss(scores, label), scores.mean()
        return terms.sum()

    def accumulated(scores, label):
        loss = torch.zeros(1)
        loss += functional.cross_entropy(scores, label.long())
        return loss.sum()

    return by_hand(torch.sum, torch.mean, lambda x, least: x.clamp(min=least), torch.sqrt, torch.stack) | {
        "cross-entropy": Loss(long(nn.CrossEntropyLoss()), "padded"),
        "class weights": Loss(long(nn.CrossEntropyLoss(weight, label_smoothing=0.1)), "padded"),
        "summed cross-entropy": Loss(long(nn.CrossEntropyLoss(reduction="sum")), "padded"),
        "soft labels": Loss(nn.CrossEntropyLoss(), "flags"),
        "nll": Loss(lambda s, y: functional.nll_loss(s.log_softmax(1), y.long(), ignore_index=1), "classes"),
        "own mean": Loss(nn.MSELoss()),
        "own sum": Loss(nn.MSELoss(reduction="sum")),
        "binary": Loss(nn.BCEWithLogitsLoss(pos_weight=weight), "flags"),
        "batchmean": Loss(nn.KLDivLoss(reduction="batchmean"), "flags"),
        "margin": Loss(long(nn.MultiMarginLoss()), "classes"),
        "collected": Loss(collected),
        "accumulated": Loss(accumulated, "padded"),
        "product": Loss(lambda s, y: (s - y[0]).pow(2).flatten() @ y[1].flatten() / y[1].sum().clamp(min=1), "masked"),
        "einsum": Loss(lambda s, y: torch.einsum("ij,ij->", s - y, s - y)),
        "nanmean": Loss(lambda s, y: (s - y[0]).abs().where(y[1] > 0, torch.nan).nanmean(), "masked"),
        "selected": Loss(lambda s, y: functional.mse_loss(s[y[1] > 0], y[0][y[1] > 0]), "masked"),
    }


def with_paddle():
    import paddle
    from paddle import nn
    from paddle.nn import functional

    weight = paddle.to_tensor(CLASS_WEIGHTS)

    def long(loss):
        return lambda scores, label: loss(scores, label.astype("int64"))

    return by_hand(paddle.sum, paddle.mean, paddle.clip, paddle.sqrt, paddle.stack) | {
        "cross-entropy": Loss(long(nn.CrossEntropyLoss()), "padded"),
        "ignored class": Loss(long(nn.CrossEntropyLoss(ignore_index=1)), "classes"),
        "class weights": Loss(long(nn.CrossEntropyLoss(weight)), "padded"),
        # With an ignored label, Paddle 3.3's own kernel corrupts the heap.
        "nll": Loss(lambda s, y: nn.NLLLoss(weight)(functional.log_softmax(s), y.astype("int64")), "classes"),
        "own mean": Loss(nn.MSELoss()),
        "own sum": Loss(nn.MSELoss(reduction="sum")),
        "binary": Loss(functools.partial(functional.binary_cross_entropy_with_logits, reduction="sum"), "flags"),
        "batchmean": Loss(nn.KLDivLoss(reduction="batchmean"), "flags"),
    }


def with_mindspore():
    import mindspore
    from mindspore import nn, ops

    weight = mindspore.Tensor(CLASS_WEIGHTS)
    return by_hand(ops.sum, ops.mean, ops.clamp, ops.sqrt, ops.stack) | {
        "cross-entropy": Loss(nn.CrossEntropyLoss(), "padded"),
        "class weights": Loss(nn.CrossEntropyLoss(weight, label_smoothing=0.1), "padded"),
        "sparse": Loss(nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"), "classes"),
        "own mean": Loss(nn.MSELoss()),
        "own sum": Loss(nn.MSELoss(reduction="sum")),
        "binary": Loss(nn.BCEWithLogitsLoss(reduction="sum"), "flags"),
        "binary mean": Loss(ops.binary_cross_entropy_with_logits, "flags"),
        "mint": Loss(lambda s, y: mindspore.mint.div(mindspore.mint.sum((s - y) ** 2), y.shape[0])),
    }


def with_tensorflow():
    import tensorflow as tf
    from keras import losses

    def weighted(reduction):
        loss = losses.MeanSquaredError(reduction=reduction)
        return Loss(lambda s, y: loss(y[0], s, sample_weight=tf.reduce_sum(y[1], 1)), "masked")

    return by_hand(tf.reduce_sum, tf.reduce_mean, tf.maximum, tf.sqrt, tf.stack) | {
        "cross-entropy": Loss(losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100), "padded"),
        "own mean": Loss(losses.MeanSquaredError()),
        "own sum": Loss(losses.MeanSquaredError(reduction="sum")),
        "function": Loss(losses.huber),
        "sample weights": weighted("sum_over_batch_size"),
        "over sample weights": weighted("mean_with_sample_weight"),
        "over tf.shape": Loss(lambda s, y: tf.nn.compute_average_loss(tf.reduce_sum((s - y) ** 2, 1))),
        "einsum": Loss(lambda s, y: tf.einsum("ij,ij->", s - y, s - y)),
        "l2": Loss(lambda s, y: tf.nn.l2_loss(s - y)),
    }


def with_jax():
    import jax
    import jax.numpy as jnp
    import optax

    def cross_entropy(scores, label):
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, jnp.maximum(label, 0))
        return losses.mean(where=label != -100)

    return by_hand(jnp.sum, jnp.mean, jnp.maximum, jnp.sqrt, jnp.stack) | {
        "cross-entropy": Loss(cross_entropy, "padded"),
        "own sum": Loss(lambda s, y: optax.l2_loss(s, y).sum()),
        "jitted": Loss(jax.jit(lambda s, y: optax.huber_loss(s, y).sum())),
        "scanned": Loss(lambda s, y: jax.lax.scan(lambda t, e: (t + e @ e, None), 0.0, s - y)[0], raises=True),
        "mapped": Loss(lambda s, y: jax.vmap(lambda a, b: jnp.sum((a - b) ** 2))(s, y).mean()),
    }


@functools.cache
def of(framework):
    return globals()[f"with_{framework.name}"]()
