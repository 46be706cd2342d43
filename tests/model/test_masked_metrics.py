"""Metrics leave out what the loss leaves out, and do not depend on how the data is split into batches."""

import functools

import numpy as np
import pytest

from unistep import Model, to_numpy
from unistep.metrics import Accuracy


def cross_entropy(framework, **options):
    if framework.name == "mindspore":
        from mindspore import nn
    else:
        nn = framework.library.nn
    return nn.CrossEntropyLoss(**options)


def hits(output, label):
    return to_numpy(output).argmax(-1) == to_numpy(label)


@pytest.mark.on("torch", "paddle", "mindspore")
@pytest.mark.parametrize("ignored", [-100, 0])
def test_any_split_gives_the_metrics_of_the_labels_that_count(framework, ignored):
    random = np.random.default_rng(ignored + 100)
    data, label = random.normal(size=(24, 3)).astype("float32"), random.integers(1, 3, 24).astype("int32")
    label[random.random(24) < 0.4] = ignored
    label = label if framework.name == "mindspore" else label.astype("int64")

    def share(output, label):
        return hits(output, label)[to_numpy(label) != ignored].mean()

    loss = cross_entropy(framework, ignore_index=ignored, weight=framework.tensor([1.0, 0.2, 5.0]))
    model = Model(framework.dense(np.eye(3), np.zeros(3)), loss, metrics=[Accuracy(), hits, share])
    for _ in range(5):
        cuts = np.sort(random.choice(np.arange(1, 24), 6, replace=False))
        found = model.eval(list(zip(np.split(data, cuts), np.split(label, cuts), strict=True)))
        assert [found[name] for name in ("accuracy", "hits", "share")] == pytest.approx([share(data, label)] * 3)


@pytest.mark.on("torch")
def test_a_loss_function_says_which_label_it_ignores(framework):
    function, data = framework.library.nn.functional.cross_entropy, np.eye(3, dtype="float32")
    net = framework.dense(np.eye(3), np.zeros(3))
    for loss_fn, label in [(function, [-100, 1, 1]), (functools.partial(function, ignore_index=0), [0, 1, 1])]:
        assert Model(net, loss_fn, metrics=Accuracy()).eval([(data, np.array(label))])["accuracy"] == 0.5
