import gc
import importlib
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import frameworks, reference
from tests.steps import small
from tests.steps.small import assert_identical, rows
from unistep import NonFiniteWarning, TrainOneStep, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam, AdamW


def test_accumulation_is_not_a_mean_of_means(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), accumulate=2)
    step(rows(4))
    assert (step.pending, step.last.grad_norm, step.last.updated, step.last.skipped) == (1, None, False, False)
    assert framework.numpy(weight) == 0
    step(rows(0, 0, 0))
    assert (step.pending, step.last.grad_norm, step.last.updated) == (0, 1, True)
    assert framework.numpy(weight) == -1


def test_a_short_last_window(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), accumulate=4)
    assert step.flush() is None
    step(rows(1))
    step(rows(3))
    assert step.flush() == step.last == (0, 2, 1, True, False)
    assert step.flush() is None
    assert (framework.numpy(weight), step.optimizer.step_count) == (-2, 1)


def test_decay_and_the_schedule_go_by_updates(framework):
    step, weight = small.linear(framework, AdamW(lr=lambda count: 0.1 / 10**count, weight_decay=0.1), 1, accumulate=3)
    for _ in range(3):
        step(rows(0))
        assert step.last.lr == 0.1
    assert_allclose(framework.numpy(weight), 0.99, rtol=1e-6)
    assert step.optimizer.step_count == 1


def test_the_clip_sees_the_whole_window(framework):
    step, weight = small.linear(framework, SGD(lr=1.0, grad_clip=ClipByGlobalNorm(1.0)), accumulate=2)
    step(rows(10))
    step(rows(-9))
    assert framework.numpy(weight) == -0.5


def test_sums_are_added(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), accumulate=2, loss_reduction="sum")
    step(rows(4))
    step(rows(1, 2, 3))
    assert framework.numpy(weight) == -10


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_any_split_of_a_batch_equals_the_whole_batch(framework, dtype, tolerance):
    optimizer = AdamW(lr=0.01, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0))
    step, weights = small.mlp(framework, optimizer, dtype, accumulate=8)
    rule, seeds, expected = reference.AdamW(0.01, 0.1), itertools.count(), reference.mlp_arrays()

    @settings(max_examples=12)
    @given(st.sets(st.integers(1, 7)))
    def check(cuts):
        data, label = reference.batch(next(seeds))
        grads = reference.mlp_loss_and_grads(expected, data, label)[1]
        expected[:] = rule.step(expected, reference.clip_by_global_norm(grads, 1.0))
        for part in zip(np.split(data, sorted(cuts)), np.split(label, sorted(cuts)), strict=True):
            step(*part)
        step.flush()
        assert_allclose(step.last.grad_norm, reference.global_norm(grads), rtol=tolerance)
        assert reference.relative_error(weights(), expected) < tolerance

    check()


def test_batch_weight_counts_tokens_and_a_batch_without_any_counts_for_nothing(autodiff):
    weight = autodiff.weight([0.0])

    def loss(values, mask):
        return autodiff.sum(values * mask * weight) / autodiff.sum(mask)

    step = TrainOneStep(loss, SGD(lr=1.0), [weight], accumulate=3, batch_weight=lambda values, mask: autodiff.sum(mask))
    for values, mask in [([6, 99], [1, 0]), ([99, 99], [0, 0]), ([1, 2], [1, 1])]:
        step(autodiff.tensor([values]), mask=autodiff.tensor([mask]))
    assert autodiff.numpy(weight) == -3


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_window_without_weight_updates_nothing(framework, accumulate):
    step, weight = small.linear(framework, AdamW(), 1, accumulate=accumulate, batch_weight=lambda rows: 0)
    for _ in range(2):
        step(rows(np.nan))
    assert (step.last.updated, step.last.skipped, step.pending, step.optimizer.step_count) == (False, False, 0, 0)
    assert framework.numpy(weight) == 1


def test_where_the_loss_does_not_tell_the_size_is_that_of_the_arrays_however_they_are_passed():
    weight = np.zeros(1)

    def loss(*args, grad, **kwargs):
        return 0.0, [np.array([grad])]

    step = TrainOneStep(loss, SGD(lr=1.0), [weight], accumulate=3)
    step("name", np.float32(2), {"data": [np.zeros(5), np.zeros(5)]}, grad=8.0)
    step(grad=16.0, data=np.zeros(2))
    step(grad=8.0)
    assert weight == -(5 * 8 + 2 * 16 + 8) / 8


def test_a_bad_micro_batch_spoils_only_its_own_window(autodiff):
    (step, found), (clean, expected) = (small.normalised(autodiff, Adam(lr=0.01), accumulate=3) for _ in range(2))
    for number in range(3):
        step(*reference.batch(number))
        clean(*reference.batch(number))
    step(*reference.batch(10))
    step(reference.batch(11)[0] * np.nan, reference.batch(11)[1])
    with pytest.warns(NonFiniteWarning):
        step(*reference.batch(12))
    assert step.last.skipped
    assert_identical(found(), expected())
    for number in range(3, 6):
        step(*reference.batch(number))
        clean(*reference.batch(number))
    assert_identical(found(), expected())
    assert step.optimizer.step_count == 2


def test_a_window_that_raises_is_used_up(framework):
    step, weight = small.linear(framework, SGD(lr=1.0, on_nonfinite="raise"), accumulate=2)
    step(rows(np.nan))
    with pytest.raises(unistep.NonFiniteError, match="'w' holds a NaN"):
        step(rows(1))
    step(rows(1))
    step(rows(3))
    assert framework.numpy(weight) == -2


def test_a_call_that_raises_leaves_the_window_as_it_was():
    weights = {"a": np.zeros(1), "b": np.zeros(1), "c": np.zeros(1)}
    step, one = (
        TrainOneStep(lambda grads: (0.0, grads), SGD(lr=1.0), weights, accumulate=2, batch_weight=len),
        np.ones(1),
    )
    step([one, one, None])
    for bad in ([one, np.ones(2), one], [one, one, np.ones(2)]):
        with pytest.raises(unistep.InvalidValueError, match=r"gradient of '[bc]' has shape \(2,\)"):
            step(bad)
    assert step.pending == 1
    step([3 * one, None, None])
    assert [weight[0] for weight in weights.values()] == [-2, -0.5, 0]


def test_a_weight_without_a_gradient_in_a_window_is_left_alone():
    weights = [np.ones(1), np.ones(1)]
    step = TrainOneStep(lambda grads: (0.0, grads), AdamW(lr=0.1, weight_decay=0.1), weights, accumulate=2)
    for grads in [[np.zeros(1)] * 2] * 2 + [[np.zeros(1), None]] * 2:
        step(grads)
    assert_allclose(weights, [[0.99**2], [0.99]])


def test_a_weight_frozen_in_mid_window_stays(autodiff):
    step, weights = small.mlp(autodiff, SGD(lr=1.0), accumulate=2)
    step(*reference.batch())
    autodiff.set_trainable(step.train_weights[0], False)
    step.flush()
    assert [np.array_equal(a, b) for a, b in zip(weights(), reference.mlp_arrays(), strict=True)] == [1, 0, 0, 0]


def test_half_gradients_are_summed_in_float32(framework):
    step, _ = small.linear(framework, SGD(), dtype="float16", accumulate=4, loss_reduction="sum", loss_scale=1)
    for value in (60000, 60000, 1, 1):
        step(rows(value))
    assert step.last.grad_norm == 120002


def test_memory_does_not_grow_with_the_window():
    def peak(accumulate):
        step, _ = small.linear(frameworks.load("numpy"), SGD(), np.zeros(100_000), accumulate=accumulate)
        batch = np.ones((1, 100_000))
        gc.collect()
        tracemalloc.start()
        for _ in range(accumulate):
            step(batch)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(100) < 1.05 * peak(2)


@pytest.mark.on("torch", "tensorflow", "paddle")
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients_equal_those_of_the_whole_batch(autodiff, lazy):
    def run(accumulate):
        table = autodiff.embedding(np.arange(12).reshape(6, 2) / 10, sparse=True)
        with_loss = WithLoss(table, autodiff.mse)
        step = TrainOneStep(with_loss, Adam(lr=0.1, lazy=lazy), accumulate=accumulate)
        for ids in ([0, 1, 1, 0, 2, 1], [3, 3, 3, 1, 4, 4]):
            for part in np.split(np.array(ids), [1, 4][: accumulate - 1]):
                step(part, np.ones((len(part), 2)))
        return autodiff.numpy(step.train_weights[0])

    found = run(3)
    assert_allclose(found, run(1), rtol=1e-6)
    assert_array_equal(found[5], np.float32([1.0, 1.1]))
    assert np.isclose(found[0, 0], 0.1) == lazy  # Adam's first step is the rate; only a dense second one moves it on.


@pytest.mark.on("torch", "tensorflow", "paddle")
def test_a_gradient_can_be_sparse_in_one_micro_batch_and_dense_in_the_next(autodiff):
    table = autodiff.embedding(np.zeros((3, 1)), sparse=True)
    (weight,) = unistep.trainable_weights(table)

    def loss(ids):
        return autodiff.sum(weight * 10.0 if ids is None else table(ids))

    step = TrainOneStep(loss, SGD(lr=1.0), [weight], accumulate=3, loss_reduction="sum", compile=False)
    for ids in (np.array([0, 0]), None, np.array([2])):
        step(ids)
    assert autodiff.numpy(weight).ravel().tolist() == [-12, -10, -11]


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_keras_regularizer_counts_once_a_window(framework, reduction):
    import keras

    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
    )
    layer.build((None, 1))
    with_loss = WithLoss(layer, lambda output, label: getattr(framework, reduction)(output))
    step = TrainOneStep(with_loss, SGD(lr=1.0), accumulate=3, loss_reduction=reduction)
    for _ in range(3):
        step(rows(4), None)
    assert step.last.grad_norm == 2 + (4 if reduction == "mean" else 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be at least 1"),
        ({"accumulate": 2.0}, "accumulate must be an integer"),
        ({"loss_reduction": "none"}, "loss_reduction must be one of"),
        ({"batch_weight": 3}, "batch_weight must be a function"),
        ({"batch_weight": len, "loss_reduction": "sum"}, "only added"),
        ({"batch_weight": lambda rows: -1}, "result of batch_weight must be at least 0"),
        ({"batch_weight": lambda rows: np.nan}, "result of batch_weight must be finite"),
        ({"batch_weight": lambda rows: np.ones(2)}, "result of batch_weight must be a number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(unistep.UnistepError, match=message):
        small.linear(frameworks.load("numpy"), SGD(), **options)[0](rows(1))


@pytest.mark.on("torch")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("more", "expected"), [(0, [100]), (1, [99.5])])
def test_a_row_that_is_cut_off_in_mid_window_takes_its_sum_along(framework, sparse, more, expected):
    import torch

    table = torch.nn.Embedding(2, 1, sparse=sparse)
    step = TrainOneStep(WithLoss(table, lambda output, label: output.mean()), SGD(lr=1.0), accumulate=3)
    step(np.array([1]), None)
    table.weight.data = torch.full((1, 1), 100.0)  # As transformers' resize_token_embeddings does.
    for _ in range(more):
        step(np.array([0]), None)
    step.flush()
    assert framework.numpy(table.weight).ravel().tolist() == expected


@pytest.mark.on("torch")
def test_statistics_go_back_in_the_type_that_the_model_was_cast_to_in_mid_window(framework):
    step, state = small.normalised(framework, SGD(), accumulate=2)
    before, (data, label) = state(), reference.batch()
    step(data, label)
    step.net_with_loss.backbone_network.double()
    with pytest.warns(NonFiniteWarning):
        step(data * np.nan, label)
    assert_identical(state(), before)
    assert {array.dtype.name for array in state()} == {"float64"}


def test_a_skip_puts_back_a_flag(autodiff):
    def forward(self, data):
        if autodiff.name == "tensorflow":
            self.seen.assign([True])
        elif autodiff.name == "jax":
            self.seen.set_value(autodiff.tensor([1], "bool"))
        else:
            self.register_buffer("seen", autodiff.tensor([1], "bool"))
        return autodiff.sum(self.w * data)

    model = autodiff.module(forward, w=autodiff.weight([1]))
    if autodiff.name == "tensorflow":
        model.seen = autodiff.library.Variable([False], trainable=False)
    elif autodiff.name == "jax":
        model.seen = importlib.import_module("flax.nnx").Variable(autodiff.tensor([0], "bool"))
    else:
        model.register_buffer("seen", autodiff.tensor([0], "bool"))
    with pytest.warns(NonFiniteWarning):
        TrainOneStep(model, SGD(), compile=False)(np.array([np.inf]))
    assert not autodiff.numpy(model.seen).any()
