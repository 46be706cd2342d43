import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import frameworks, reference
from tests.steps import small
from tests.steps.small import assert_identical, rows
from unistep import NonFiniteWarning, TrainOneStep, WithLoss
from unistep._steps import loss_scale
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam

ON_CPU = {"torch": ("float16", "bfloat16"), "tensorflow": ("float16", "bfloat16"), "mindspore": ("float16",)}
# 1 + 2⁻¹², which both half types round to 1.
FINE = 1.000244140625


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_precision_takes_effect_or_raises(autodiff, precision):
    layer = autodiff.dense([[FINE]], [0.0])
    with_loss = WithLoss(layer, autodiff.mse)
    if precision not in (ON_CPU | {"jax": ("float16", "bfloat16")}).get(autodiff.name, ()):
        with pytest.raises(unistep.UnsupportedError, match=precision):
            TrainOneStep(with_loss, SGD(), precision=precision)
        return
    step = TrainOneStep(with_loss, SGD(lr=2.0**-20), precision=precision, loss_scale=1)
    assert step(rows(1), rows(0)) == 1
    # The weights keep their float32 digits, and the model is as it was outside the step.
    assert autodiff.dense_arrays(layer)[0] == FINE - 2.0**-19
    assert autodiff.evaluate(layer, autodiff.tensor([[1.0]])) == FINE - 2.0**-18


@pytest.mark.on(*ON_CPU)
def test_float16_follows_the_float64_reference_with_every_option_on(autodiff):
    optimizer = SGD(lr=0.1, grad_clip=ClipByGlobalNorm(1.0))
    step, weights = small.mlp(autodiff, optimizer, precision="float16", accumulate=2, ema=0.5)
    assert step.loss_scale == 65536
    expected = reference.mlp_arrays()
    for number in range(12):
        data, label = reference.batch(number)
        step(data[:4], label[:4])
        step(data[4:], label[4:])
        if step.last.updated:
            grads = reference.clip_by_global_norm(reference.mlp_loss_and_grads(expected, data, label)[1], 1.0)
            expected = [weight - 0.1 * grad for weight, grad in zip(expected, grads, strict=True)]
    assert optimizer.step_count >= 9
    assert 1e-6 < reference.relative_error(weights(), expected) < 3e-3


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_clip_and_the_report_see_the_true_gradient(autodiff, engine, accumulate):
    optimizer = SGD(lr=1.0, grad_clip=ClipByGlobalNorm(1.0), engine=engine)
    step, weight = small.linear(autodiff, optimizer, [1, 1], loss_scale=65536, accumulate=accumulate)
    assert [step(rows([3, 4])) for _ in range(accumulate)] == [7] * accumulate
    assert step.last.grad_norm == 5
    assert_allclose(1 - autodiff.numpy(weight), [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (2**12, 2**-28)])
def test_a_scale_saves_a_float16_gradient_from_underflow(autodiff, scale, expected):
    weight = autodiff.weight([1.0], "float16")

    def loss():
        return autodiff.sum(autodiff.cast(weight, "float32") * 2.0**-28)

    step = TrainOneStep(loss, SGD(), [weight], loss_scale=scale)
    step()
    assert step.last.grad_norm == expected


def test_float16_weights_get_a_dynamic_scale_which_backs_off_without_alarm(autodiff):
    step, weight = small.linear(autodiff, SGD(lr=1.0, on_nonfinite="raise", max_skips=1), dtype="float16")
    scales = []
    while not step.optimizer.step_count:
        scales.append(step.loss_scale)
        step(rows(3))
    assert scales == [65536, 32768, 16384]
    assert (autodiff.numpy(weight), step.optimizer.skip_count) == (-3, 2)


@pytest.mark.on("torch")
def test_the_dynamic_scale_follows_torchs(framework, monkeypatch):
    import torch

    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    step, weights = small.mlp(framework, Adam(lr=0.01), precision="float16")
    model = framework.mlp(reference.mlp_arrays())
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler("cpu", growth_interval=3)
    for number in range(30):
        data, label = map(framework.tensor, reference.batch(number))
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = framework.mse(model(data), label)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        step(data, label)
        assert step.loss_scale == scaler.get_scale()
    assert 3 < step.optimizer.skip_count < 15
    assert reference.relative_error(weights(), [framework.numpy(weight) for weight in model.parameters()]) < 1e-5


def test_a_bad_batch_warns_and_does_not_shrink_the_scale(autodiff):
    step, weight = small.linear(autodiff, SGD(), 1, loss_scale="dynamic")
    with pytest.warns(NonFiniteWarning):
        step(rows(np.nan))
    assert (step.loss_scale, autodiff.numpy(weight)) == (65536, 1)


@pytest.mark.on("torch")
def test_a_scale_that_cannot_help_stops_at_one_and_the_guard_takes_over(framework):
    weight = framework.weight([0.0])
    step = TrainOneStep(lambda: weight.sqrt().sum(), SGD(on_nonfinite="raise"), [weight], loss_scale="dynamic")
    for _ in range(16):
        step()
    assert step.loss_scale == 1
    with pytest.raises(unistep.NonFiniteError):
        step()


@pytest.mark.on("torch")
def test_an_overflow_puts_the_statistics_back(framework):
    step, state = small.normalised(framework, SGD(), precision="float16")
    before, (data, label) = state(), reference.batch()
    step(data, label * 100)
    assert step.last.skipped
    assert_identical(state(), before)


@pytest.mark.on("tensorflow")
def test_keras_gets_the_result_of_its_own_mixed_policy(framework):
    import keras

    def run(policy, **options):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3,), dtype="int32")
        hidden = keras.layers.Embedding(5, 4, mask_zero=True, dtype=policy)(inputs)
        model = keras.Model(inputs, keras.layers.Dense(3, dtype=policy)(hidden))
        model.dtype_policy = policy
        with_loss = WithLoss(model, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        step = TrainOneStep(with_loss, SGD(lr=1.0), compile=False, **options)
        assert step.loss_scale == 65536
        losses = [step(np.array([[1, 2, 0], [3, 0, 0]]), np.array([[0, 1, 2], [2, 1, 0]])) for _ in range(4)]
        assert {layer.dtype_policy.name for layer in model.layers[1:]} == {policy}
        return losses, *model.get_weights()

    assert_identical(run("float32", precision="float16"), run("mixed_float16"))


@pytest.mark.on("tensorflow")
def test_a_keras_loss_still_finds_the_logits_behind_a_float16_softmax(framework):
    import keras

    layer = keras.layers.Dense(2, "softmax", kernel_initializer="identity")
    step = TrainOneStep(WithLoss(layer, keras.losses.SparseCategoricalCrossentropy()), SGD(), precision="float16")
    assert step(rows([30, 0]), np.array([1])) == 30


@pytest.mark.on("tensorflow")
def test_a_function_without_keras_layers_has_no_autocast(framework):
    with pytest.raises(unistep.UnsupportedError, match="policy of Keras layers"):
        small.linear(framework, SGD(), precision="float16")


@pytest.mark.on("torch")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "precision must be one of"),
        ({"precision": "bfloat16", "dtype": "float64"}, "No autocast narrows float64"),
        ({"loss_scale": 0}, "loss_scale must be at least"),
        ({"loss_scale": True}, "loss_scale must be a number"),
        ({"loss_scale": "auto"}, "a number or 'dynamic'"),
        ({"precision": "float16"}, "on_nonfinite='ignore' would apply them"),
    ],
)
def test_bad_options(framework, options, message):
    with pytest.raises(unistep.UnistepError, match=message):
        small.linear(framework, SGD(on_nonfinite="ignore"), **options)


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"loss_scale": 8}, {"loss_scale": "dynamic"}])
def test_numpy_can_neither_cast_nor_scale(options):
    with pytest.raises(unistep.UnsupportedError, match="numpy"):
        small.linear(frameworks.load("numpy"), SGD(), **options)


@pytest.mark.on("tensorflow")
def test_a_keras_model_that_is_built_under_a_precision_does_not_keep_it(framework):
    import keras

    def make():
        class Attend(keras.Layer):
            def build(self, shape):
                self.attention = keras.layers.MultiHeadAttention(1, 2, dtype=self.dtype_policy)

            def call(self, data):
                return self.attention(data, data)

        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.layers.Embedding(1002, 2), Attend()])

    tokens, results = np.array([[1001, 3]]), []  # bfloat16 has no 1001.
    for is_built in (True, False):
        net = make()
        if is_built:
            net(tokens)
        step = TrainOneStep(WithLoss(net, framework.mse), SGD(lr=0.1), precision="bfloat16", compile=False)
        results.append([step(tokens, 1.0), step(tokens, 1.0), framework.numpy(net(tokens))])
        assert net(tokens).dtype == "float32"
    assert_identical(*results)
