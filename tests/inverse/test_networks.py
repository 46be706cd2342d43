"""Networks as x."""

import numpy as np
import pytest

import unistep
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD, Adam, Group, Muon

RANDOM = np.random.default_rng(0)
DATA, LABELS = RANDOM.normal(size=(12, 2)), RANDOM.normal(size=(12, 3))
MATRIX, BIAS = RANDOM.normal(size=(3, 2)), RANDOM.normal(size=3)


def fit(framework, labels=LABELS):
    return LossTerm(lambda net, batch: framework.mse(net(batch[0]), batch[1]), name="fit", batches=[(DATA, labels)])


def test_a_regression_leaves_x0_and_frozen_weights_alone(autodiff):
    layer = autodiff.dense(MATRIX, BIAS)
    autodiff.set_trainable(layer.bias, False)
    result = minimize(fit(autodiff), layer, gtol=1e-6)
    matrix, bias = autodiff.dense_arrays(result.x)
    np.testing.assert_allclose(matrix, np.linalg.lstsq(DATA, LABELS - BIAS, rcond=None)[0].T, atol=1e-5)
    assert type(result.x) is type(layer)
    assert len(unistep.trainable_weights(result.x)) == 1
    np.testing.assert_array_equal(bias, BIAS.astype("float32"))
    # The result trains like any network, and shares no memory with x0.
    autodiff.set_trainable(result.x.bias, True)
    unistep.TrainOneStep(unistep.WithLoss(result.x, autodiff.mse), SGD(0.1), compile=False)(DATA, LABELS)
    assert (autodiff.dense_arrays(result.x)[1] != bias).all()
    for got, original in zip(autodiff.dense_arrays(layer), (MATRIX, BIAS), strict=True):
        np.testing.assert_array_equal(got, original.astype("float32"))


def test_batch_norm_and_dropout_are_in_evaluation_mode(autodiff):
    members = {"dense": autodiff.dense(MATRIX, BIAS), "norm": autodiff.batch_norm(3), "drop": autodiff.dropout(0.5)}
    net = autodiff.module(lambda self, x: self.drop(self.norm(self.dense(x))) * self.gain, **members)
    net.gain, has_modes = 2.0, autodiff.name != "tensorflow"
    if has_modes:
        autodiff.set_training(net, True)
    result = minimize(fit(autodiff), net, iterations=5)
    assert not has_modes or (autodiff.is_training(net) and autodiff.is_training(result.x.drop))
    expected = np.mean((2 * (DATA @ MATRIX.T + BIAS) / np.sqrt(1 + 1e-5) - LABELS) ** 2)
    assert result.history["fit"][0] == pytest.approx(expected, rel=1e-5)
    assert result.loss < expected / 5
    outputs = autodiff.evaluate(result.x, autodiff.tensor(DATA))
    assert result.loss == pytest.approx(np.mean((outputs - LABELS) ** 2), rel=1e-5)
    for each in (net, result.x):
        np.testing.assert_array_equal(autodiff.statistics(each.norm), [[0] * 3, [1] * 3])


def test_networks_and_tensors_together(autodiff):
    """The two networks share their one layer."""
    layer = autodiff.dense(MATRIX, BIAS)
    first, second = (autodiff.module(lambda self, x: self.layer(x), layer=layer) for _ in range(2))
    data, labels = autodiff.tensor(DATA), autodiff.tensor(DATA @ MATRIX.T * 0.5 + BIAS + 3)
    x0 = {"nets": [first, second], "shift": autodiff.tensor(0.0)}
    terms = [lambda x, i=i: autodiff.mse(x["nets"][i](data) + x["shift"], labels) for i in range(2)]
    result = minimize(terms, x0, mask={"nets": [{"layer.bias": False}, None]}, gtol=1e-5)
    assert result.x["nets"][0].layer is result.x["nets"][1].layer
    assert type(result.x["shift"]) is type(x0["shift"])
    assert autodiff.numpy(result.x["shift"]) == pytest.approx(3, abs=1e-4)
    np.testing.assert_allclose(autodiff.dense_arrays(result.x["nets"][1].layer)[0], MATRIX * 0.5, atol=1e-4)


@pytest.mark.on("torch")
def test_a_shared_weight_keeps_the_mask_and_the_bounds_of_each_network(autodiff):
    nn = autodiff.library.nn
    x0 = [nn.Linear(1, 2, bias=False), nn.Linear(1, 2, bias=False)]
    x0[1].weight = nn.init.zeros_(x0[0].weight)

    def fn(x):
        return ((x[1].weight - 5) ** 2).sum()

    result = minimize(fn, x0, mask=[{"weight": [[True], [False]]}, True], bounds=(None, {0: 1, 1: 2}))
    assert result.x[0].weight is result.x[1].weight
    assert result.x[0].weight.tolist() == [[1], [0]]
    with pytest.raises(unistep.InvalidValueError, match=r"'1' in x0 is the weight '0\.weight' again"):
        minimize(fn, [x0[0], x0[0].weight])


def test_a_term_that_uses_x0_itself_raises(autodiff):
    layer, data = autodiff.dense(MATRIX, BIAS), autodiff.tensor(DATA)
    with pytest.raises(unistep.InvalidValueError, match="It must use its argument"):
        minimize(lambda net: autodiff.sum(layer(data)), layer)


def test_optimizers_see_names_and_layouts(autodiff):
    """Muon scales by the matrix's shape in torch's layout. Frozen groups go by name."""
    matrix = MATRIX.copy()
    Muon(0.1).apply_gradients([(2 * (DATA @ MATRIX.T + BIAS - LABELS).T @ DATA / LABELS.size, matrix)])
    optimizer = Muon(0.1, groups=[Group("bias", frozen=True)])
    result = minimize(fit(autodiff), autodiff.dense(MATRIX, BIAS), optimizer=optimizer, iterations=1)
    np.testing.assert_allclose(autodiff.dense_arrays(result.x)[0], matrix, atol=1e-5)
    np.testing.assert_array_equal(autodiff.dense_arrays(result.x)[1], BIAS.astype("float32"))


def test_a_numpy_model():
    class Line:
        def __init__(self):
            self.trainable_weights = {"slope": np.zeros(2), "offset": np.zeros(())}

    def fn(line):
        error = DATA @ line.trainable_weights["slope"] + line.trainable_weights["offset"] - LABELS[:, 0]
        return error @ error, [2 * error @ DATA, 2 * error.sum()]

    line = Line()
    found = minimize(fn, line).x.trainable_weights
    expected = np.linalg.lstsq(np.c_[DATA, np.ones(12)], LABELS[:, 0], rcond=None)[0]
    np.testing.assert_allclose([*found["slope"], found["offset"]], expected, atol=1e-10)
    assert not line.trainable_weights["slope"].any()


@pytest.mark.on("torch", "paddle")
def test_a_layer_that_holds_a_computed_weight(autodiff):
    layer = autodiff.dense(MATRIX, BIAS)
    utils = autodiff.library.nn.utils
    (utils.spectral_norm if autodiff.name == "torch" else utils.weight_norm)(layer)
    layer(autodiff.tensor(DATA))
    result = minimize(fit(autodiff), layer, iterations=5)
    outputs = autodiff.evaluate(result.x, autodiff.tensor(DATA))
    assert np.mean((outputs - LABELS) ** 2) == pytest.approx(result.loss, rel=1e-5)
    assert result.loss < result.history["total"][0]


@pytest.mark.on("torch")
def test_networks_that_cannot_be_used(autodiff):
    import threading

    nn = autodiff.library.nn
    with pytest.raises(unistep.InvalidValueError, match="Build x0 first"):
        minimize(fit(autodiff), nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3)))
    with pytest.raises(unistep.InvalidValueError, match="nothing to fit"):
        minimize(fit(autodiff), nn.Linear(2, 3).requires_grad_(False))
    with pytest.raises(unistep.UnsupportedError, match="cannot be copied"):
        minimize(fit(autodiff), autodiff.module(None, layer=nn.Linear(2, 3), lock=threading.Lock()))
    spare = autodiff.module(lambda self, x: self.used(x), used=nn.Linear(2, 3), spare=nn.Linear(1, 1, bias=False))
    with pytest.warns(unistep.UnistepWarning, match=r"No term depends on 'spare\.weight'"):
        minimize(fit(autodiff), spare, iterations=1)
    assert minimize(fit(autodiff), spare, iterations=1, mask={"spare.weight": False}).iterations == 1


@pytest.mark.on("paddle")
def test_a_weights_own_rate_is_not_dropped_silently(autodiff):
    layer = autodiff.library.nn.Linear(2, 3, weight_attr=autodiff.library.ParamAttr(learning_rate=0.1))
    with pytest.warns(unistep.UnistepWarning, match="learning rate of its own"):
        minimize(fit(autodiff), layer, optimizer=Adam(), iterations=1)


@pytest.mark.on("mindspore")
def test_a_compiled_cell_runs_on_the_copys_weights(autodiff):
    import mindspore

    class Compiled(mindspore.nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer = autodiff.dense(MATRIX, BIAS)

        @mindspore.jit
        def construct(self, x):
            return self.layer(x)

    net, data = Compiled(), autodiff.tensor(DATA)
    before = autodiff.numpy(net(data))
    for _ in range(2):
        result = minimize(fit(autodiff), net, iterations=3)
        assert np.mean((autodiff.numpy(result.x(data)) - LABELS) ** 2) == pytest.approx(result.loss, rel=1e-5)
        assert result.loss < result.history["total"][0] / 2
    np.testing.assert_array_equal(autodiff.numpy(net(data)), before)
    assert result.x.layer.weight.name == net.layer.weight.name


def keras_models():
    import keras
    import tensorflow as tf

    def functional():
        inputs, shared = keras.Input((2,)), keras.layers.Dense(2, "tanh")
        hidden = inputs
        for _ in range(40):  # Too deep for a recursive copy.
            hidden = keras.ops.add(hidden, 0.0)
        model = keras.Model(inputs, keras.layers.Dense(3)(shared(shared(hidden)) + inputs))
        model.compile("adam", "mse", metrics=["mae"])
        model.predict_on_batch(DATA)  # Keras keeps the graph.
        return model

    class Subclass(keras.Model):
        def __init__(self, unsaveable):
            super().__init__()
            self.blocks, self.named = [keras.layers.Dense(3)], {"last": keras.layers.Dense(3)}
            self.gain = self.add_weight(shape=(), initializer="ones")
            self.scaled = lambda x: x * self.gain
            self.compiled_tail = tf.function(self.tail)

        def tail(self, x):
            return self.named["last"](x)

        def call(self, x):
            return self.scaled(self.compiled_tail(self.blocks[0](x)))

    class Plain(tf.Module):
        def __init__(self):
            self.parts = {"matrices": [tf.Variable(MATRIX.T, dtype="float32")], "bias": (tf.Variable(tf.ones(3)),)}

        @tf.function
        def __call__(self, x):
            return x @ self.parts["matrices"][0] + self.parts["bias"][0]

    return {"functional": functional, "subclass": lambda: Subclass(object()), "module": Plain}


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("kind", ["functional", "subclass", "module"])
def test_keras_models_are_copied_whole(autodiff, kind, tmp_path):
    net, data = keras_models()[kind](), autodiff.tensor(DATA)
    before = autodiff.numpy(net(data))
    result = minimize(fit(autodiff), net, iterations=3)
    outputs = autodiff.numpy(result.x(data))
    assert result.history["total"][0] == pytest.approx(np.mean((before - LABELS) ** 2), rel=1e-5)
    assert np.mean((outputs - LABELS) ** 2) == pytest.approx(result.loss, rel=1e-5)
    np.testing.assert_array_equal(autodiff.numpy(net(data)), before)
    assert len(result.x.trainable_variables) == len(net.trainable_variables)
    for new, old in zip(result.x.trainable_variables, net.trainable_variables, strict=True):
        assert (autodiff.numpy(new) != autodiff.numpy(old)).any()
    if kind == "functional":
        import keras

        np.testing.assert_allclose(result.x.predict_on_batch(DATA), outputs, atol=1e-6)
        result.x.save(tmp_path / "copy.keras")
        np.testing.assert_allclose(keras.saving.load_model(tmp_path / "copy.keras")(data), outputs, rtol=1e-6)
        result.x.train_on_batch(DATA, LABELS)
        np.testing.assert_array_equal(autodiff.numpy(net(data)), before)


@pytest.mark.on("tensorflow")
def test_keras_models_that_cannot_be_used(autodiff):
    import keras

    late = keras.layers.Dense(3)
    net = autodiff.module(lambda self, x: self.late(self.early(x)), early=autodiff.dense(MATRIX, BIAS), late=late)
    with pytest.raises(unistep.InvalidValueError, match="Build x0 first"):
        minimize(fit(autodiff), net)
    assert not late.built
    constrained = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, kernel_constraint="non_neg")])
    with pytest.raises(unistep.UnsupportedError, match="Use bounds"):
        minimize(fit(autodiff), constrained)
