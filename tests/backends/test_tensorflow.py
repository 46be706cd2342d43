"""The hazards that are TensorFlow's and Keras's own."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from unistep import TrainOneStep, WithGrad, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Group
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("tensorflow")


@pytest.fixture
def tf(framework):
    return framework.library


@pytest.fixture
def keras(framework):
    import keras

    return keras


def test_an_update_does_not_reach_buffers_that_a_variable_shares(tf):
    start = tf.constant([0.125])
    weight, twin = tf.Variable(start), tf.Variable(start)
    snapshot, optimizer = weight.read_value(), SGD(lr=1)
    optimizer.apply_gradients([(tf.ones(1), weight)])
    tf.gather(weight, [0])
    optimizer.apply_gradients([(tf.ones(1), weight)])
    assert [each.numpy()[0] for each in (start, twin, snapshot, weight)] == [0.125, 0.125, 0.125, -1.875]


def test_keras_losses_get_the_label_first(keras):
    def mine(y_true, y_pred):
        return (y_true - y_pred) / y_true

    losses = keras.losses
    for loss, expected in (
        (losses.MeanAbsolutePercentageError(), 75),
        (losses.mean_absolute_percentage_error, 75),
        (mine, 0.75),
        (functools.partial(losses.huber, delta=1.0), 2.5),
    ):
        found = WithLoss(keras.layers.Identity(), loss)(np.ones((2, 1)), np.full((2, 1), 4.0))
        assert (found.shape, found.numpy()) == ((), expected)


def test_regularizers_and_constraints_take_effect(keras):
    layer = keras.layers.Dense(
        1,
        kernel_initializer="ones",
        kernel_regularizer=keras.regularizers.L2(0.5),
        activity_regularizer=keras.regularizers.L1(2.0),
        bias_constraint=keras.constraints.NonNeg(),
    )
    step = TrainOneStep(WithLoss(layer, lambda output, _: keras.ops.sum(output)), SGD(lr=0.1))
    assert step(np.ones((1, 1)), None) == 1 + 0.5 + 2
    assert_allclose([layer.kernel.numpy()[0, 0], layer.bias.numpy()[0]], [1 - 0.1 * (1 + 1 + 2), 0], rtol=1e-6)


def test_an_unbuilt_model_trains_from_the_first_step_and_survives_a_bad_one(keras):
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
    step = TrainOneStep(WithLoss(model, keras.losses.MeanSquaredError()), SGD(lr=0.1, groups=[Group("1.*", lr=1.0)]))
    with pytest.warns(unistep.NonFiniteWarning):
        step(np.full((2, 3), np.nan), np.ones((2, 2)))
    assert_array_equal([model.layers[1].moving_mean, model.layers[1].moving_variance], [[0, 0], [1, 1]])
    step(np.eye(2, 3), np.ones((2, 2)))
    assert list(step.optimizer.engines()) == ["0.kernel", "0.bias", "1.gamma", "1.beta"]
    assert_allclose(model.layers[1].beta, 1, rtol=1e-5)


def test_a_tf_module_with_late_variables_keras_layers_and_a_mode(tf, keras):
    class Net(tf.Module):
        def __init__(self):
            self.blocks = {"head": keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")}
            self.count = tf.Variable(0, trainable=False)
            self.scale = None

        def __call__(self, x, training=False):
            if self.scale is None:
                self.scale = tf.Variable([2.0])
            self.count.assign_add(int(training))
            return self.blocks["head"](x * self.scale)

    net = Net()
    TrainOneStep(WithLoss(net, lambda output, _: tf.reduce_sum(output)), SGD(lr=0.25))(np.ones((1, 1)), None)
    found = {name: weight.numpy().item() for name, weight in unistep.named_weights(net).items()}
    assert (found, net.count.numpy()) == ({"scale": 1.75, "blocks.head.kernel": 0.5}, 1)


def test_the_weights_are_those_that_keras_trains(keras):
    layers = keras.layers

    class Odd(keras.Layer):
        def build(self, shape):
            self.add_weight((1,))
            self._hidden = [layers.Dense(4)]

        def call(self, x):
            return self._hidden[0](x)

    def build():
        inputs = keras.Input((3, 4))
        hidden = layers.Bidirectional(layers.LSTM(2, return_sequences=True, dropout=0.1))(inputs)
        hidden = layers.MultiHeadAttention(2, 2)(hidden, hidden)
        hidden = keras.Sequential([layers.Dense(4, trainable=False), layers.BatchNormalization(), Odd()])(hidden)
        model = keras.Model(inputs, layers.TimeDistributed(layers.Dense(1))(hidden))
        model.compile(optimizer="adam", loss="mse", metrics=["mae"])
        return model

    model = build()
    assert list(map(id, unistep.trainable_weights(model))) == list(map(id, model.trainable_weights))
    names = list(unistep.named_weights(model))
    assert names == list(unistep.named_weights(build()))
    assert {"0.forward_layer.cell.kernel", "1.query_dense.kernel", "2.2.hidden.0.bias"} <= set(names)
    model.trainable = False
    assert unistep.trainable_weights(model) == []


def test_a_frozen_layers_inner_variable_is_not_trained(tf, keras):
    frozen, live = (keras.layers.Dense(1, use_bias=False) for _ in range(2))
    model = keras.Sequential([keras.Input((1,)), frozen, live])
    frozen.trainable = False
    assert frozen.kernel.value.trainable
    with_grad = WithGrad(model, lambda output, _: tf.reduce_sum(output), train_weights=model.weights)
    assert [grad is None for grad in with_grad(np.ones((1, 1)), None)] == [True, False]


def test_a_keras_variable_and_its_inner_variable_are_one_weight(tf, keras):
    weight, grad = keras.Variable([0.0]), tf.ones(1)
    SGD(lr=1).apply_gradients([(grad, weight), (grad, weight.value)])
    assert weight.numpy() == -1


def test_weights_on_two_devices_share_one_norm(tf):
    weights = []
    for device in ("CPU:0", "CPU:1"):
        with tf.device(device):
            weights.append(tf.Variable([0.0]))
    optimizer = SGD(lr=1, momentum=0.5, grad_clip=ClipByGlobalNorm(1))
    assert optimizer.apply_gradients(zip([tf.constant([3.0]), tf.constant([4.0])], weights, strict=True)).grad_norm == 5
    assert_allclose([weight.numpy()[0] for weight in weights], [-0.6, -0.8], rtol=1e-6)
    states = [parameter.state["velocity"].device for parameter in core_of(optimizer).parameters]
    assert states == [weight.device for weight in weights]


def test_the_update_is_compiled_by_xla_once(tf, monkeypatch):
    from unistep._engines.ops.runner import OpsUpdate

    under_xla, whole = [], OpsUpdate.whole

    def spy(self, *arguments):
        under_xla.append(tf.__internal__.get_enclosing_xla_context() is not None)
        return whole(self, *arguments)

    monkeypatch.setattr(OpsUpdate, "whole", spy)
    a, b, optimizer = tf.Variable([1.0]), tf.Variable([1.0]), AdamW(lr=lambda count: 0.1 / (1 + count))
    for weight in (a, a, b, a, b):
        optimizer.apply_gradients([(tf.ones(1), weight)])
    assert under_xla == [True]


def test_inside_tf_function_it_raises_rather_than_freeze(tf):
    weight, optimizer = tf.Variable([1.0]), SGD()
    update = lambda: optimizer.apply_gradients([(tf.ones(1), weight)])  # noqa: E731
    for _ in range(2):
        with pytest.raises(unistep.UnsupportedError, match=r"inside tf\.function"):
            tf.function(update, autograph=False)()
        update()


def test_a_constant_is_not_a_weight(tf):
    with pytest.raises(unistep.InvalidValueError, match="is a constant"):
        SGD().apply_gradients([(tf.ones(1), tf.ones(1))])


def test_layers_train_however_they_are_reached_unless_told_not_to(framework, tf, keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norms = [framework.batch_norm(1) for _ in range(4)]

        def encode(self, x):
            return self.norms[0](x)

    class Mine(WithLoss):
        def forward(self, x):
            net = self.backbone_network
            return tf.reduce_sum(net.encode(x) + net.norms[1](x, training=False) + net.layers[2](x) + outside(x))

    net, outside, x = Net(), framework.batch_norm(1), np.array([[1.0], [3.0]])
    TrainOneStep(Mine(net, None), SGD())(x)
    net.norms[3](x)
    assert [bool(framework.statistics(norm)[0]) for norm in (*net.norms, outside)] == [True, False, True, False, False]


def test_every_call_adds_its_losses_once(tf, keras):
    class Twice(WithLoss):
        def forward(self, a, b):
            return [0 * tf.reduce_sum(self.backbone_network(a) + self.inner(b)), "aux"]

    layer = keras.layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L1(0.5), activity_regularizer="l1"
    )
    with_loss = Twice(keras.Sequential([keras.Input((1,)), layer]), None)
    with_loss.inner = layer
    step = TrainOneStep(with_loss, SGD(lr=0), has_aux=True)
    for _ in range(2):
        assert step(np.full((1, 1), 100.0), np.full((1, 1), 1000.0)) == (pytest.approx(0.5 + 1 + 10), "aux")


def test_a_loss_function_ignores_masked_positions_as_fit_does(keras):
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Embedding(4, 4, mask_zero=True), keras.layers.Activation("softmax")]
    )
    batch, loss = (np.array([[1, 2, 0]]), np.array([[3, 1, 2]])), keras.losses.sparse_categorical_crossentropy
    model.compile(loss=loss, run_eagerly=True)
    assert_allclose(WithLoss(model, loss)(*batch), model.test_on_batch(*batch), rtol=1e-6)


def test_a_model_that_a_step_builds_does_not_keep_training(framework, keras):
    model, ones = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)]), np.ones((1, 64), "float32")
    TrainOneStep(WithLoss(model, framework.mse), SGD(0.0))(ones, ones[:, :1])
    assert_array_equal(model(ones), model(ones, training=False))


def test_prediction_overrides_a_layers_default_mode_as_keras_does(keras):
    class Eager(keras.Model):
        def call(self, x, training=True):
            return x * (0.0 if training else 1.0)

    model, ones = Eager(), np.ones((1, 2), "float32")
    assert_array_equal(unistep.Model(model).predict(ones), model.predict(ones, verbose=0))
