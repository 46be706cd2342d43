import copy
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import frameworks, reference
from tests.steps import small
from tests.steps.small import assert_identical, rows
from unistep import NonFiniteWarning, TrainOneStep, WithLoss
from unistep._steps.train_one_step import state_of
from unistep.optimizers import SGD, Adam


def average(framework, step, weight):
    with step.averaged_weights():
        return framework.numpy(weight)


def test_the_ema_averages_the_weights_after_each_update(framework):
    step, weights = small.mlp(framework, Adam(lr=0.1), ema=0.8, accumulate=2)
    with step.averaged_weights():
        expected = weights()
    assert_identical(expected, reference.mlp_arrays())
    for number in range(12):
        step(*reference.batch(number))
        if number % 2:
            expected = [0.8 * old + 0.2 * new.astype(float) for old, new in zip(expected, weights(), strict=True)]
    before = weights()
    with step.averaged_weights():
        assert reference.relative_error(weights(), expected) < 1e-6
    assert_identical(weights(), before)


def test_a_skip_does_not_move_it(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), ema=0.5)
    step(rows(-8))
    with pytest.warns(NonFiniteWarning):
        step(rows(np.inf))
    assert average(framework, step, weight) == 4


def test_the_ema_catches_up_with_a_weight_that_has_stopped(autodiff):
    step, weights = small.mlp(autodiff, SGD(lr=1.0), ema=0.5)
    start = weights()[0]
    step(*reference.batch())
    autodiff.set_trainable(step.train_weights[0], False)
    step(*reference.batch())
    expected = 0.25 * start + 0.75 * weights()[0]
    with step.averaged_weights():
        assert_allclose(weights()[0], expected, rtol=1e-5)


def test_a_half_weights_average_is_kept_in_float32_and_its_master_survives_the_swap(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), 1024, "float16", ema=0.99, loss_scale=1)
    expected = 1024.0
    for _ in range(40):
        step(rows(-0.25))  # Less than half of float16's spacing here.
        expected += 0.01 * (float(framework.numpy(weight)[0]) - expected)
        assert average(framework, step, weight) == round(expected)
    assert (framework.numpy(weight), round(expected)) == (1034, 1026)


def test_a_slow_average_does_not_drift():
    step, weight = small.linear(frameworks.load("numpy"), SGD(), np.linspace(1, 2, 50), ema=0.9999)
    for _ in range(50):
        step(np.zeros((1, 50)))
    assert_identical([average(frameworks.load("numpy"), step, weight)], [weight])


@pytest.mark.on("tensorflow")
def test_the_ema_sees_keras_constraints(framework):
    import keras

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_constraint="non_neg")
    step = TrainOneStep(WithLoss(layer, lambda output, label: framework.sum(output)), SGD(lr=1.0), ema=0.5)
    step(rows(9), None)
    assert (framework.numpy(layer.kernel), average(framework, step, layer.kernel)) == (0, 0.5)


@pytest.mark.on("torch")
def test_the_average_and_an_open_window_follow_a_cast(framework):
    layer = framework.dense([[0.0]], [0.0])
    step = TrainOneStep(WithLoss(layer, lambda output, label: output.mean()), SGD(lr=1.0), ema=0.5, accumulate=2)
    for value in (-8, -8, -2):
        step(rows(value), None)
    layer.double()
    step(rows(-6), None)
    assert (framework.numpy(layer.weight), average(framework, step, layer.weight)) == (12, 8)


@pytest.mark.parametrize(
    "use",
    [
        lambda step, path: step(rows(1)),
        lambda step, path: step.flush(),
        lambda step, path: step.save(path),
        lambda step, path: step.load(path),
        lambda step, path: step.averaged_weights().__enter__(),
    ],
)
def test_the_run_cannot_go_on_from_the_averages(use, tmp_path):
    step, weight = small.linear(frameworks.load("numpy"), SGD(lr=1.0), ema=0.5)
    step(rows(-8))
    with pytest.raises(unistep.UnsupportedError, match="Leave the block first"), step.averaged_weights():
        use(step, tmp_path / "run")
    step(rows(-1))
    assert weight == 9


@pytest.mark.parametrize(("decay", "message"), [(1, "below 1"), (True, "a number"), (None, "keeps no average")])
def test_bad_options(decay, message):
    with pytest.raises(unistep.UnistepError, match=message):
        small.linear(frameworks.load("numpy"), SGD(), ema=decay)[0].averaged_weights().__enter__()


@pytest.mark.on("torch")
def test_a_copy_of_a_step_goes_on_alike_and_apart(framework):
    step, _ = small.normalised(framework, Adam(lr=0.1), ema=0.5, accumulate=2)
    step(*reference.batch())
    with pytest.raises(unistep.UnsupportedError, match="mid-window"):
        copy.deepcopy(step)
    step.flush()
    results = []
    for each in (copy.deepcopy(step), step):
        for number in range(4):
            each(*reference.batch(number))
        with each.averaged_weights():
            results.append(
                [value.numpy().copy() for value in each.net_with_loss.backbone_network.state_dict().values()]
            )
    assert_identical(*results)


def test_dropping_a_step_frees_its_averages_and_sums_at_once(framework):
    step, _ = small.mlp(framework, Adam(), ema=0.5, accumulate=2)
    for number in range(3):
        step(*reference.batch(number))
    held = [weakref.ref(part) for part in (state_of(step).averages, state_of(step).window.sums)]
    gc.disable()
    try:
        del step
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_an_average_starts_at_the_first_update_that_is_applied(framework):
    step, weight = small.linear(framework, SGD(lr=1.0), ema=0.5)
    with pytest.warns(NonFiniteWarning):
        step(rows(np.nan))
    framework.overwrite(weight, [100.0])
    step(rows(-8))
    assert average(framework, step, weight) == 104


def test_a_listed_weight_that_takes_no_gradient_is_not_averaged(autodiff):
    trained, statistic = autodiff.weight([0.0]), autodiff.weight([0.0])
    autodiff.set_trainable(statistic, False)
    step = TrainOneStep(lambda: autodiff.sum(trained + statistic), SGD(lr=1.0), [trained, statistic], ema=0.5)
    step()
    autodiff.overwrite(statistic, [8.0])
    assert (average(autodiff, step, trained), average(autodiff, step, statistic)) == (-0.5, 8)
