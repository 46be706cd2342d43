"""Compiled steps on the models that people write in Keras and TensorFlow."""

import numpy as np
import pytest

from unistep import TrainOneStep, WithLoss, named_weights, to_numpy
from unistep._batch_weight import Call
from unistep._steps.train_one_step import state_of
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("tensorflow")

RANDOM = np.random.default_rng(0)
TOKENS, CLASSES = RANDOM.integers(0, 6, (4, 5)), RANDOM.integers(0, 3, 4)
VECTORS, IMAGES = RANDOM.normal(size=(4, 3)), RANDOM.normal(size=(4, 6, 6, 1))


@pytest.fixture
def keras(autodiff):
    import keras

    return keras


def convolutional(keras, tf):
    layers = keras.layers
    stack = [layers.Conv2D(2, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()]
    stack += [layers.Flatten(), layers.Dropout(0.5), layers.Dense(3, kernel_regularizer="l2")]
    return keras.Sequential(stack), IMAGES


def masked(keras, tf):
    layers, tokens = keras.layers, keras.Input((5,), dtype="int64")
    x = layers.Embedding(6, 4, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    x = layers.Lambda(lambda x: tf.nn.gelu(x))(layers.GRU(4, dropout=0.25)(x))
    return keras.Model(tokens, layers.Dense(3, activity_regularizer="l1")(x)), TOKENS


def variational(keras, tf):
    class Sampling(keras.Layer):
        def build(self, shape):
            self.project, self.seeds = keras.layers.Dense(3), keras.random.SeedGenerator(1)

        def call(self, x, training=False):
            mean = self.project(x)
            self.add_loss(keras.ops.mean(mean**2))
            return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seeds) if training else mean

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks, self.unused = [Sampling(), Sampling()], keras.layers.Dense(1)

        def call(self, x):
            for block in self.blocks:
                x += block(x)
            return x

    return Model(), VECTORS


def checkpointed(keras, tf):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.spare = (keras.layers.Dense(3, "tanh") for _ in range(3))
            for layer in self.layers:
                layer.build((None, 3))

        def call(self, x):
            return keras.remat(self.second)(tf.recompute_grad(self.first)(x))

    return Model(), VECTORS


def plain_module(keras, tf):
    class Module(tf.Module):
        def __init__(self):
            self.matrix = tf.Variable(np.eye(3, dtype="float32"))

        @tf.function
        def __call__(self, x, training=False):
            return tf.matmul(x, self.matrix) * (2 if training else 1)

    return Module(), VECTORS


@pytest.mark.parametrize("make", [convolutional, masked, variational, checkpointed, plain_module])
def test_auto_compiles_and_equals_an_eager_run(autodiff, keras, make):
    results = []
    for choice in (False, "auto"):
        keras.utils.set_random_seed(0)
        model, data = make(keras, autodiff.library)
        with_loss = WithLoss(model, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        step = TrainOneStep(with_loss, SGD(0.1, weight_decay=0.1), accumulate=2, compile=choice)
        losses = []
        for _ in range(4):
            losses.append(step(data, CLASSES))
            assert step.compilation.compiled is bool(choice), step.compilation.reason
        results.append([losses, *map(to_numpy, named_weights(model).values())])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert all(np.isfinite(term.numpy()) for term in getattr(model, "losses", []))


def test_an_embedding_keeps_its_sparse_gradient(autodiff):
    table = autodiff.embedding(np.ones((6, 2)))
    step = TrainOneStep(WithLoss(table, lambda output, label: autodiff.sum(output)), SGD())
    (grad,) = state_of(step).passes.run(Call((np.array([1, 4]), None), {}), None, 1.0, True).grads
    assert step.compilation.compiled
    assert grad.indices.numpy().tolist() == [1, 4]


def test_the_settings_of_stock_layers_are_watched(autodiff, keras):
    first, dropout = autodiff.dense([[1.0]], [0.0]), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((1,)), first, dropout, autodiff.dense([[1.0]], [0.0])])
    step = TrainOneStep(WithLoss(model, autodiff.mse), SGD(0.0))
    data = np.ones((64, 1))
    assert step(data, data) == 1
    dropout.rate = 0.0
    assert step(data, data) == 0
    first.trainable = False
    assert step(data, data * 0) == 1
    assert step.last.grad_norm == pytest.approx(8**0.5)
    assert step.compilation.compiled


def test_an_impure_layer_that_a_build_makes_runs_once_a_call(autodiff, keras):
    class Counting(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x

    class Outer(keras.Layer):
        def build(self, shape):
            self.counting, self.dense = Counting(), keras.layers.Dense(1)

        def call(self, x):
            return self.dense(self.counting(x))

    model = Outer()
    step = TrainOneStep(WithLoss(model, autodiff.mse), SGD())
    for _ in range(3):
        step(VECTORS, VECTORS[:, :1])
    assert model.counting.calls == 3
    assert step.compilation == (False, "Counting.call sets the attribute 'calls'")


def test_true_accepts_a_side_effect_and_runs_it_once_a_trace(autodiff):
    seen, layer = [], autodiff.dense([[1.0]], [0.0])

    def loss(output, label):
        seen.append(label.shape[0])
        return autodiff.mse(output, label)

    step = TrainOneStep(WithLoss(layer, loss), SGD(), compile=True)
    for size in (2, 3, 2, 3):
        step(np.ones((size, 1)), np.ones((size, 1)))
    assert seen == [2, 3]


def test_the_switch_for_debugging_is_respected(autodiff):
    step = TrainOneStep(WithLoss(autodiff.dense([[1.0]], [0.0]), autodiff.mse), SGD())
    autodiff.library.config.run_functions_eagerly(True)
    try:
        state_of(step).passes.run(Call((np.ones((1, 1)),) * 2, {}), None, 1.0, True)
    finally:
        autodiff.library.config.run_functions_eagerly(False)
    assert step.compilation == (False, "tf.config.run_functions_eagerly(True) is set")


def test_what_a_graph_would_get_wrong_stays_eager(autodiff, keras):
    tf, (used, unused) = autodiff.library, (autodiff.dense([[1.0]], [0.0]) for _ in range(2))
    beta = tf.Variable(1.0, trainable=False)

    def selects(x):
        found = tf.boolean_mask(used(x), x > 0)
        return tf.reduce_mean(found) * (1.0 if found.shape[0] else 0.0), None

    cases = {
        "reads .shape": selects,
        "through a cond": lambda x: (tf.reduce_mean(tf.cond(x[0, 0] > 0, lambda: used(x), lambda: unused(x))), None),
        "get_value": lambda x: (tf.reduce_mean(used(x)) * tf.keras.backend.get_value(beta), None),
        "as text": lambda x: (tf.reduce_mean(used(x)), f"{x[0, 0]}"),
    }
    for reason, loss in cases.items():
        step = TrainOneStep(loss, SGD(0.0), used.weights + unused.weights, has_aux=True)
        assert step(np.ones((2, 1)))[0] == 1
        assert reason in step.compilation.reason


def test_constants_in_a_functional_model_and_a_schedule_are_watched(autodiff, keras):
    class Scaled(keras.Layer):
        def call(self, x, by=None):
            return x * by

    by, data = np.ones(1, "float32"), keras.Input((1,))
    model = keras.Model(data, Scaled()(autodiff.dense([[1.0]], [0.0])(data), by=by))
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
    step = TrainOneStep(WithLoss(model, lambda output, _: autodiff.mean(output) * schedule(1)), SGD(0.0))
    losses = [step(np.ones((2, 1)), None)]
    by[0] = 2
    losses.append(step(np.ones((2, 1)), None))
    schedule.decay_rate = 2.0
    assert ([*losses, step(np.ones((2, 1)), None)], step.compilation.compiled) == ([1, 2, 4], True)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_new_graph_draws_new_noise_and_a_new_seed_takes_effect(autodiff, keras, stateful):
    layer, normal = autodiff.dense([[1.0]], [0.0]), (autodiff.library if stateful else keras).random.normal
    step = TrainOneStep(lambda x, _: autodiff.mean(layer(x)) * normal(()), SGD(0.0), layer.weights)
    draws = []
    for seed in (1, 2, 1):
        keras.utils.set_random_seed(seed)
        draws += [step(np.ones((1, 1)), variant) for variant in "ab"]
    assert (len(set(draws)), draws[4:], step.compilation.compiled) == (4, draws[:2], True)
