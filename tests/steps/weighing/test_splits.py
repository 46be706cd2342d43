"""Any split of a batch gives the update and the loss of the whole batch, or raises."""

import collections
import dataclasses
import importlib
import itertools
import types

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import unistep
from tests.steps.weighing import losses
from unistep import Model, TrainOneStep, WithLoss
from unistep.optimizers import SGD

RANDOM = np.random.default_rng(0)
START = RANDOM.normal(size=(losses.CLASSES, 3)), RANDOM.normal(size=losses.CLASSES)
Pair = collections.namedtuple("Pair", "label data")


@dataclasses.dataclass(frozen=True)
class Record:
    data: object
    label: object


# How to pack a batch, and how to take it apart. Some have the label first, and one the batch along its last axis.
CONTAINERS = {
    "tuple": (lambda data, label: (data, label), lambda batch: batch),
    "dict": (lambda data, label: {"y": label, "x": [data]}, lambda batch: (batch["x"][0], batch["y"])),
    "named tuple": (lambda data, label: Pair(label, data), lambda batch: batch[::-1]),
    "dataclass": (Record, lambda batch: (batch.data, batch.label)),
    "namespace": (lambda data, label: types.SimpleNamespace(x=data, y=label), lambda batch: (batch.x, batch.y)),
    "read-only": (lambda data, label: types.MappingProxyType({"x": data, "y": label}), lambda b: (b["x"], b["y"])),
    "transposed": (lambda data, label: (data.T.copy(), label), lambda batch: batch),
}


def batch_for(loss, seed, rows=9):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 3)).astype("float32"), losses.labels_for(loss.labels, random, rows)


def parts_of(batch, cuts):
    data, label = batch
    rows = [slice(*ends) for ends in itertools.pairwise([0, *sorted(cuts), len(data)])]
    return [(data[each], tuple(a[each] for a in label) if isinstance(label, tuple) else label[each]) for each in rows]


def whole(framework, loss, batch):
    """The loss and the weights of one plain step, which weighs nothing."""
    layer = framework.dense(*START)
    value = TrainOneStep(WithLoss(layer, loss.function), SGD(1.0), compile=False)(*batch)
    return value, framework.dense_arrays(layer)


def assert_same_weights(framework, layer, expected):
    for found, wanted in zip(framework.dense_arrays(layer), expected, strict=True):
        assert_allclose(found, wanted, rtol=2e-5, atol=2e-5)


# These have no figure for the whole that follows from those of the parts, or none that can be told.
NO_FIGURE = ("root", "sum over a number", "mean times rows", "sum of items' means", "scanned")


def test_each_loss_gives_the_whole_batchs_update_and_figure_or_names_batch_weight(autodiff):
    for name, loss in losses.of(autodiff).items():
        batch = batch_for(loss, 2)
        (value, expected), parts, layer = whole(autodiff, loss, batch), parts_of(batch, [3]), autodiff.dense(*START)
        WithLoss(layer, loss.function)(*parts[0])  # JAX then has its operations in a cache.
        if name in NO_FIGURE:
            with pytest.raises(unistep.InvalidValueError, match="batch_weight"):
                Model(layer, loss.function).eval(parts)
        else:
            assert_allclose(Model(layer, loss.function).eval(parts)["loss"], value, rtol=1e-5, err_msg=name)
        step = TrainOneStep(WithLoss(layer, loss.function), SGD(1.0), accumulate=2, compile=False)
        step(*parts[0])
        if loss.raises:
            with pytest.raises(unistep.InvalidValueError, match="batch_weight"):
                step(*parts[1])
            assert step.pending == 1
            assert_same_weights(autodiff, layer, START)
        else:
            step(*parts[1])
            assert_same_weights(autodiff, layer, expected)


def test_half_of_one_rows_sum_may_be_a_mean_and_is_refused(autodiff):
    loss = losses.of(autodiff)["reciprocal"]
    step = TrainOneStep(WithLoss(autodiff.dense(*START), loss.function), SGD(), accumulate=2, compile=False)
    first, second, _ = parts_of(batch_for(loss, 0), [1, 2])
    step(*first)
    with pytest.raises(unistep.InvalidValueError, match="batch_weight"):
        step(*second)


def test_random_losses_containers_and_splits(autodiff):
    table = losses.of(autodiff)
    # JAX compiles each operation for each shape.
    cuts = st.sampled_from([{3}, {6}, {3, 6}]) if autodiff.name == "jax" else st.sets(st.integers(1, 8), min_size=1)

    @settings(max_examples=150 if autodiff.name in ("torch", "paddle") else 15)
    @given(st.sampled_from(sorted(table)), st.sampled_from(sorted(CONTAINERS)), cuts, st.integers(0, 1000))
    def check(name, container, cuts, seed):
        # A length of 1 or 2 looks like any coefficient, and 4 means of 4 values like those of a model's 4 heads.
        is_telling = bool(set(np.diff([0, *sorted(cuts), 9])) - {1, 2, losses.CLASSES})
        assume(is_telling or name not in ("mean times rows", "sum of items' means"))
        loss, (pack, unpack), layer = table[name], CONTAINERS[container], autodiff.dense(*START)
        batch, loss_fn = batch_for(loss, seed), WithLoss(layer, loss.function)

        def of_batch(packed):
            data, label = unpack(packed)
            return loss_fn(autodiff.transpose(data, (1, 0)) if container == "transposed" else data, label)

        step = TrainOneStep(of_batch, SGD(1.0), unistep.named_weights(layer), accumulate=len(cuts) + 1, compile=False)
        value, expected = whole(autodiff, loss, batch)
        try:
            for part in parts_of(batch, cuts):
                step(pack(*part))
        except unistep.InvalidValueError as error:
            refusal = str(error)
        else:
            if np.isfinite(value):  # Unless all of its labels are ignored.
                assert_same_weights(autodiff, layer, expected)
            return
        assert "batch_weight" in refusal
        assert loss.raises or loss.may_raise, refusal

    check()


@pytest.mark.parametrize("name", ["cross-entropy", "own sum", "masked mean", "sum over rows"])
def test_compiled_passes_count_as_eager_ones_do(autodiff, name, monkeypatch):
    loss, layer = losses.of(autodiff)[name], autodiff.dense(*START)
    if autodiff.name == "torch":  # Inductor's code would take a minute to build, and is no more open to view.
        compile_ = autodiff.library.compile
        monkeypatch.setattr(autodiff.library, "compile", lambda function: compile_(function, backend="aot_eager"))
    step = TrainOneStep(WithLoss(layer, loss.function), SGD(1.0), accumulate=3, compile=True)
    batch = batch_for(loss, 3, rows=12)
    for part in parts_of(batch, [5, 10]):
        step(*part)
    assert step.compilation.compiled
    assert_same_weights(autodiff, layer, whole(autodiff, loss, batch)[1])


def test_a_loss_that_the_user_has_compiled(autodiff):
    library = autodiff.library
    total = library.reduce_sum if autodiff.name == "tensorflow" else library.sum

    def masked_mean(scores, label):
        return total((scores - label[0]) ** 2 * label[1]) / total(label[1])

    loss = losses.Loss(masked_mean, "masked")
    compiled = {
        "torch": lambda: library.compile(loss.function, backend="aot_eager"),
        "tensorflow": lambda: library.function(loss.function),
        "paddle": lambda: library.jit.to_static(loss.function),
        "mindspore": lambda: importlib.import_module("mindspore").jit(loss.function),
        "jax": lambda: importlib.import_module("jax").jit(loss.function),
    }[autodiff.name]()
    batch, layer = batch_for(loss, 4, rows=8), autodiff.dense(*START)
    (value, expected), parts = whole(autodiff, loss, batch), parts_of(batch, [4])
    model = Model(layer, lambda output, label: compiled(output, label), SGD(1.0), accumulate=2, compile=False)
    assert_allclose(model.eval(parts)["loss"], value, rtol=1e-5)
    assert_allclose(model.train(1, parts, verbose=False)["loss"], [value], rtol=1e-5)
    assert_same_weights(autodiff, layer, expected)
