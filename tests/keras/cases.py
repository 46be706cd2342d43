"""Keras models on the framework that KERAS_BACKEND names. `test_backends.py` runs this once for each."""

import os
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import processes
from unistep import Model, TrainOneStep, WithGrad, WithLoss
from unistep.optimizers import SGD, Adam, Group, Muon
from unistep.optimizers._base import core_of

if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules.update(tensorflow=None, flax=None)  # As if they were not installed.
with processes.without_keras_extras():
    import keras
    from keras import constraints, layers, ops, regularizers

BACKEND = keras.backend.backend()
MSE = keras.losses.MeanSquaredError()
X, Y = (np.random.default_rng(seed).normal(size=(8, size)).astype("float32") for seed, size in enumerate((3, 2)))
# TensorFlow and JAX compile for each test, so some of them need --long there. This file takes no `framework`.
LONG = pytest.mark.long("numpy" if BACKEND != "torch" else "nowhere")


def long(*values):
    return pytest.param(*values, marks=LONG)


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.abs(x)))
        return x


def parts(seed=0):
    return [
        layers.Dense(
            4,
            use_bias=False,
            kernel_initializer=keras.initializers.HeNormal(seed),
            kernel_regularizer=regularizers.L2(0.1),
            kernel_constraint=constraints.MaxNorm(1.0),
            activity_regularizer=regularizers.L1(0.01),
        ),
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.25, seed=seed + 1),
        Penalized(),
        layers.Dense(2, kernel_initializer=keras.initializers.HeNormal(seed + 2), bias_constraint="non_neg"),
    ]


def sequential(seed=0):
    return keras.Sequential([keras.Input((3,)), *parts(seed)])


def functional():
    hidden = inputs = keras.Input((3,))
    for layer in parts():
        hidden = layer(hidden)
    return keras.Model(inputs, hidden)


class Subclassed(keras.Model):
    """It is built by its first call, and does not hand `training` on by itself."""

    def __init__(self):
        super().__init__()
        *self.blocks, self.head = parts()

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def values(model):
    return [unistep.to_numpy(variable) for variable in model.weights]


def assert_alike(model, other, atol=2e-6):
    for ours, theirs in zip(values(model), values(other), strict=True):
        assert_allclose(ours, theirs, atol=atol, rtol=0)


def trained_by_keras(model, steps=3, optimizer=None):
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", jit_compile=BACKEND == "jax")
    losses = []
    for _ in range(steps):
        model.reset_metrics()
        losses.append(float(model.train_on_batch(X, Y)))
    return model, losses


@pytest.fixture(scope="module")
def expected():
    return trained_by_keras(sequential())


@pytest.mark.parametrize(
    ("make", "compile"),
    [
        (sequential, "auto"),
        (Subclassed, "auto"),
        long(functional, "auto"),
        long(lambda: keras.Sequential(parts()), "auto"),
        long(functional, False),
        long(Subclassed, False),
    ],
)
def test_a_step_is_train_on_batch(expected, make, compile):
    model = make()
    step = TrainOneStep(WithLoss(model, MSE), SGD(0.1), compile=compile)
    assert_allclose([step(X, Y) for _ in range(3)], expected[1], rtol=1e-5)
    assert_alike(model, expected[0])
    assert step.compilation.compiled == (compile == "auto" and BACKEND != "torch"), step.compilation.reason
    assert_allclose(unistep.to_numpy(model(X)), expected[0].predict_on_batch(X), atol=1e-5)


@pytest.mark.parametrize("options", [long({"sync": False}), long({"engine": "ops"}), {"given": True}])
def test_the_options_of_a_step_leave_it_so(expected, options):
    model = sequential()
    weights = model.trainable_weights if "given" in options else None
    optimizer = SGD(0.1, engine=options.get("engine", "auto"))
    step = TrainOneStep(WithLoss(model, MSE), optimizer, weights, sync="sync" not in options, ema=0.5)
    for _ in range(3):
        step(X, Y)
    assert_alike(model, expected[0])


@pytest.mark.parametrize("bind", [True, long(False)])
def test_apply_gradients_takes_keras_variables(expected, bind):
    model, optimizer = sequential(), SGD(0.1)
    if bind:
        optimizer.bind(model)
    for _ in range(3):
        optimizer.apply_gradients(zip(WithGrad(model, MSE)(X, Y), model.trainable_weights, strict=True))
    assert_alike(model, expected[0])
    assert {choice.engine for choice in optimizer.engines().values()} == {"ops" if BACKEND == "tensorflow" else "fused"}


@LONG
def test_a_constraint_costs_no_new_plan():
    step = TrainOneStep(WithLoss(sequential(), MSE), Adam(0.1))
    plans = [(step(X, Y), core_of(step.optimizer).plan)[1] for _ in range(4)]
    assert plans[-1] is plans[1]


def test_names_follow_the_structure():
    assert list(unistep.named_weights(functional())) == ["0.kernel", "1.gamma", "1.beta", "4.kernel", "4.bias"]
    model = Subclassed()
    model(X)
    names = ["blocks.0.kernel", "blocks.1.gamma", "blocks.1.beta", "head.kernel", "head.bias"]
    assert list(unistep.named_weights(model)) == names
    inputs = keras.Input((3, 4))
    hidden = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(inputs)
    names = set(unistep.named_weights(keras.Model(inputs, layers.MultiHeadAttention(2, 2)(hidden, hidden))))
    assert {"0.forward_layer.cell.kernel", "0.backward_layer.cell.bias", "1.query_dense.kernel"} <= names
    assert len(names) == 14


def test_a_kernel_is_seen_in_torchs_layout():
    """Muon scales its step by the root of outputs over inputs, which for Dense(2 -> 8) is 2."""
    layer = layers.Dense(8, use_bias=False, kernel_initializer="zeros")
    layer.build((None, 2))
    optimizer, plain = Muon(1.0), np.zeros((8, 2), "float32")
    optimizer.bind(layer)
    grad = np.random.default_rng(0).normal(size=(2, 8)).astype("float32")
    optimizer.apply_gradients([(ops.convert_to_tensor(grad), layer.kernel)])
    reference = Muon(1.0)
    reference.apply_gradients([(grad.T.copy(), plain)])
    assert_allclose(layer.kernel.numpy().T, plain, atol=1e-4)


@LONG
def test_freezing_follows_keras_in_mid_run():
    ours, theirs = sequential(), sequential()
    step = TrainOneStep(WithLoss(ours, MSE), SGD(0.1))
    for frozen in (True, False):
        for model in (ours, theirs):
            model.layers[0].trainable = model.layers[1].trainable = not frozen
        assert_allclose(step(X, Y), trained_by_keras(theirs, 1)[1][0], rtol=1e-5)
        assert_alike(ours, theirs)


@LONG
def test_groups_take_layers_variables_and_names():
    model = sequential()
    groups = [Group(model.layers[1], frozen=True), Group(model.layers[0].kernel, frozen=True), Group("4.bias", lr=0)]
    before = values(model)
    TrainOneStep(WithLoss(model, MSE), SGD(0.1, groups=groups))(X, Y)
    moved = [
        variable.name for variable, a, b in zip(model.weights, before, values(model), strict=True) if (a != b).any()
    ]
    assert moved == ["moving_mean", "moving_variance", "kernel"]


@LONG
def test_a_variable_that_a_with_loss_holds_trains_within_its_constraint():
    class Scaled(WithLoss):
        def forward(self, x, y):
            return self.loss_fn(self.backbone_network(x), y) + self.offset

    with_loss = Scaled(sequential(), MSE)
    with_loss.offset = keras.Variable(0.15)
    with_loss.offset.constraint = constraints.NonNeg()
    step = TrainOneStep(with_loss, SGD(0.1))
    assert_allclose([(step(X, Y), float(with_loss.offset.numpy()))[1] for _ in range(2)], [0.05, 0], atol=1e-7)


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@pytest.mark.parametrize(("make", "sync"), [(sequential, True), long(sequential, False), long(Subclassed, True)])
def test_a_skip_changes_no_variable(make, sync):
    model = make()
    step = TrainOneStep(WithLoss(model, MSE), SGD(0.1), sync=sync)
    step(X * np.nan, Y)
    assert step.last.skipped
    assert_alike(model, sequential(), atol=0)


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@LONG
def test_a_model_that_a_function_encloses_keeps_its_state():
    model = sequential()

    def loss(x, y):
        return MSE(y, model(x, training=True)) + sum(model.losses)

    step = TrainOneStep(loss, SGD(0.1), model.trainable_weights)
    step(X * np.nan, Y)
    assert_alike(model, sequential(), atol=0)
    theirs = sequential()
    theirs(X, training=True), theirs.set_weights(model.get_weights())  # Its dropout has drawn once too.
    assert_allclose(step(X, Y), trained_by_keras(theirs, 1)[1][0], rtol=1e-5)
    assert_alike(model, theirs)


def test_accumulation_counts_a_regularizer_once():
    def make():
        return keras.Sequential([keras.Input((3,)), parts()[0], *parts()[3:]])

    model = make()
    step = TrainOneStep(WithLoss(model, MSE), SGD(0.1), accumulate=2)
    step(X[:6], Y[:6])
    step(X[6:], Y[6:])
    assert_alike(model, trained_by_keras(make(), 1)[0])


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", long("sum"), long("mean_with_sample_weight")])
def test_accumulation_with_masks_and_sample_weights(reduction):
    def make():
        embedding = layers.Embedding(5, 3, keras.initializers.HeNormal(0), "l2", mask_zero=True)
        return keras.Sequential([keras.Input((3,), dtype="int32"), embedding, parts()[4]])

    tokens, labels = np.array([[1, 0, 0], [2, 3, 0], [4, 1, 2]], "int32"), np.eye(3, dtype="int32")
    batch = tokens, labels, np.abs(X[:3])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    ours, theirs = make(), make()
    theirs.compile(keras.optimizers.SGD(0.1), loss, jit_compile=BACKEND == "jax")
    theirs.train_on_batch(*batch)
    step = TrainOneStep(WithLoss(ours, loss), SGD(0.1), accumulate=2)
    for rows in (slice(2), slice(2, 3)):
        step(*(each[rows] for each in batch))
    assert_alike(ours, theirs)


@LONG
def test_the_average_follows_the_weights():
    def make():
        return keras.Sequential([keras.Input((3,)), parts()[4]])

    theirs, history = make(), []
    for _ in range(2):
        history.append(trained_by_keras(theirs, 1)[0].layers[0].kernel.numpy())
    model = make()
    average = [model.layers[0].kernel.numpy()]
    step = TrainOneStep(WithLoss(model, MSE), SGD(0.1), ema=0.5)
    step(X, Y), step(X, Y)
    with step.averaged_weights():
        assert_allclose(model.layers[0].kernel.numpy(), average[0] / 4 + history[0] / 4 + history[1] / 2, atol=1e-6)
    assert_allclose(model.layers[0].kernel.numpy(), history[1], atol=1e-6)


@pytest.mark.parametrize("is_built", [True, long(False)])
def test_precision_is_the_mixed_policy(is_built):
    def make(is_built=True):
        return keras.Sequential([keras.Input((3,))] * is_built + [parts()[4], parts()[1]])

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        theirs = make()
    finally:
        keras.config.set_dtype_policy("float32")
    model, loss = make(is_built), trained_by_keras(theirs, 1)[1][0]
    found = TrainOneStep(WithLoss(model, MSE), SGD(0.1), precision="bfloat16")(X, Y)
    assert abs(found - unistep.to_numpy(MSE(Y, make()(X, training=True)))) > 1e-5
    assert_allclose(found, loss, rtol=2**-7)
    assert_alike(model, theirs, atol=2**-7)
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


@pytest.mark.parametrize("saved_after", [long(2), 3])
def test_a_run_resumes_exactly(tmp_path, saved_after):
    def make(seed):
        model = keras.Sequential([keras.Input((3,)), *parts(seed), layers.Dropout(0.5)])
        return model, TrainOneStep(WithLoss(model, MSE), Adam(0.1), accumulate=2, ema=0.5)

    model, step = make(0)
    for _ in range(saved_after):
        step(X, Y)
    step.save(tmp_path / "run")
    losses = [step(X, Y) for _ in range(3)]
    other, resumed = make(7)
    assert not resumed.load(tmp_path / "run").not_carried
    assert [resumed(X, Y) for _ in range(3)] == losses
    assert_alike(model, other, atol=0)


@LONG
def test_a_load_refreshes_what_a_layer_derived(tmp_path):
    def make(data):
        normalization = layers.Normalization()
        normalization.adapt(data)
        return keras.Sequential([keras.Input((3,)), normalization, parts()[4]])

    Model(first := make(X)).save_weights(tmp_path / "weights")
    Model(second := make(X + 5)).load_weights(tmp_path / "weights")
    assert_array_equal(unistep.to_numpy(second(X)), unistep.to_numpy(first(X)))


def test_model_trains_evaluates_and_predicts_as_keras_does(expected):
    network, theirs = sequential(), expected[0]
    model = Model(network, MSE, SGD(0.1), metrics=[keras.metrics.MeanAbsoluteError()])
    model.train(3, [(X, Y)], verbose=False)
    theirs.reset_metrics()
    figures, output = model.eval([(X, Y)]), theirs.predict_on_batch(X)
    assert_allclose(figures["loss"], theirs.test_on_batch(X, Y), rtol=1e-5)
    assert_allclose(figures["mean_absolute_error"], np.abs(output - Y).mean(), rtol=1e-5)
    assert_allclose(model.predict(X), output, atol=1e-5)
    assert_alike(network, theirs)


@LONG
def test_a_recurrent_model_with_a_mask_and_dropout():
    def make():
        keras.utils.set_random_seed(0)
        recurrent = layers.GRU(2, dropout=0.25, seed=1)
        return keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(5, 3, mask_zero=True), recurrent])

    ours, theirs, tokens = make(), make(), np.array([[1, 2, 0], [3, 0, 0]] * 4, "int32")
    theirs.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=BACKEND == "jax")
    step = TrainOneStep(WithLoss(ours, MSE), SGD(0.1))
    for _ in range(2):
        theirs.train_on_batch(tokens, Y), step(tokens, Y)
    assert_alike(ours, theirs)


@LONG
def test_minimize_fits_a_copy():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    before, target = values(model), X @ np.ones((3, 2), "float32")
    result = unistep.inverse.minimize(lambda net: ops.mean((net(X) - ops.convert_to_tensor(target)) ** 2), model)
    assert_allclose(values(result.x)[0], 1, atol=1e-2)
    assert_array_equal(values(model)[0], before[0])


def test_minimize_refuses_a_constraint():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, kernel_constraint="non_neg")])
    with pytest.raises(unistep.UnsupportedError, match="carries a constraint"):
        unistep.inverse.minimize(lambda net: ops.mean(net(X)), model)


def test_a_step_with_state_is_not_copied_without_it():
    step = TrainOneStep(WithLoss(keras.Sequential([keras.Input((3,)), parts()[4]]), MSE), SGD(0.1))
    step(X, Y)
    with pytest.raises(unistep.UnsupportedError, match=r"Use step\.save"):
        pickle.dumps(step)


def test_a_variable_that_its_gradient_overwrites_is_refused():
    model = sequential()
    model.layers[4].bias.overwrite_with_gradient = True
    with pytest.raises(unistep.UnistepError, match=r"'4\.bias' has overwrite_with_gradient=True"):
        TrainOneStep(WithLoss(model, MSE), SGD(0.1))(X, Y)


if BACKEND == "torch":
    import torch

    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = sequential()

        def forward(self, x):
            return self.body(x)

    def test_keras_layers_inside_a_torch_module(expected):
        net = Holder()
        model = Model(net, torch.nn.MSELoss(), SGD(0.1))
        model.train(3, [(X, Y)], verbose=False)
        assert_alike(net.body, expected[0])
        assert_allclose(model.predict(X), expected[0].predict_on_batch(X), atol=1e-5)
        assert list(unistep.named_weights(net))[:2] == ["body.0.kernel", "body.1.gamma"]

    @pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
    def test_a_torch_module_inside_a_keras_model(tmp_path):
        def make():
            norm = torch.nn.BatchNorm1d(2)
            return keras.Sequential([keras.Input((3,)), parts()[4], layers.TorchModuleWrapper(norm)]), norm

        (ours, norm), (theirs, their_norm) = make(), make()
        step = TrainOneStep(WithLoss(ours, MSE), SGD(0.1))
        step(X * np.nan, Y), step(X, Y)
        assert_alike(ours, trained_by_keras(theirs, 1)[0])
        assert_allclose(norm.running_var, their_norm.running_var, rtol=1e-6)
        assert list(unistep.named_weights(ours))[2:] == ["1.module.weight", "1.module.bias"]
        step.save(tmp_path / "run")
        other, other_norm = make()
        TrainOneStep(WithLoss(other, MSE), SGD(0.1)).load(tmp_path / "run")
        assert_array_equal(other_norm.running_var, norm.running_var)

    def test_a_keras_block_of_a_layer_parallel_stack_is_refused():
        with pytest.raises(unistep.UnsupportedError, match="only torch's own modules"):
            unistep.parallel.LayerParallel(lambda index: layers.Dense(2), 4, 1.0)

    def test_a_plain_torch_model_still_trains_beside_keras():
        net = torch.nn.Linear(3, 2)
        step = pickle.loads(pickle.dumps(TrainOneStep(WithLoss(net, torch.nn.MSELoss()), SGD(0.1))))
        assert step(X, Y) == torch.nn.functional.mse_loss(net(torch.tensor(X)), torch.tensor(Y)).item() > step(X, Y)
