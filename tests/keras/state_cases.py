"""What Keras layers keep besides the values of their variables. `test_backends.py` runs this on each framework."""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import processes
from unistep import CheckpointError, Model
from unistep.optimizers import SGD, Adam

with processes.without_keras_extras():
    import keras
    from keras import layers

MSE = keras.losses.MeanSquaredError()
X, Y = np.array([[1], [2], [7]]), np.ones((3, 1), "float32")
WORDS = np.array([["a b"], ["b"], ["ä c"]])


class Net(keras.Model):
    def __init__(self, first):
        super().__init__()
        self.first, self.dense = first, layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(keras.ops.sum(keras.ops.cast(self.first(x), "float32"), -1, keepdims=True))


def adapted(layer, data, optimizer=SGD, **options):
    if data is not None:
        layer.adapt(np.array(data))
    net = Net(layer)
    net.dense.build((None, 1))
    return Model(net, MSE, optimizer(0.01), **{"compile": False} | options)


def outputs(model, data):
    return keras.ops.convert_to_numpy(model.network.first(data)).tolist()


def test_the_bins_of_a_discretization(tmp_path):
    """They are given, for `adapt` needs TensorFlow."""
    model, other = (adapted(layers.Discretization(bins), None, compile="auto") for bins in ([1.5, 3.0], [9.0]))
    other.step(X.astype("float32"), Y)  # A graph of its own has the other bins.
    model.step.save(tmp_path / "run")
    assert other.step.load(tmp_path / "run").not_carried == ()
    assert outputs(other, X) == [[0], [1], [2]]
    assert other.step(X.astype("float32"), Y) == pytest.approx(2 / 3)


LOOKUPS = {
    "integers": (layers.IntegerLookup, {}, [7, 7, 2], [1, 3, 4], X),
    "inverse": (layers.IntegerLookup, {"invert": True}, [7, 7, 2], [1], X),
    "strings": (layers.StringLookup, {"mask_token": "_"}, ["b", "b", "ä c", "\n", ""], None, WORDS),
    "latin-1": (layers.StringLookup, {"encoding": "latin-1"}, [b"\xe4"], [b"b"], np.array([[b"\xe4"], [b"b"]])),
    "text": (layers.TextVectorization, {}, ["a a ä", "c"], ["b"], WORDS),
    "tf-idf": (layers.TextVectorization, {"output_mode": "tf_idf"}, ["a a ä", "c a"], ["b"], WORDS),
    "unadapted tf-idf": (layers.TextVectorization, {"output_mode": "tf_idf"}, ["a a ä", "c a"], None, WORDS),
}


if sys.modules.get("tensorflow", True) is not None:  # They need it on every backend, and cases.py may have hidden it.

    @pytest.mark.parametrize("kind", LOOKUPS)
    def test_a_vocabulary(tmp_path, kind):
        make, arguments, theirs, ours, data = LOOKUPS[kind]
        model = adapted(make(**arguments), theirs)
        model.step.save(tmp_path / "run")
        refusing = adapted(make(**arguments), ours, Adam)
        before = refusing.network.first.get_vocabulary()
        with pytest.raises(CheckpointError, match="saved by SGD"):
            refusing.step.load(tmp_path / "run")
        assert refusing.network.first.get_vocabulary() == before
        for load in (Model.load_weights, lambda other, path: other.step.load(path)):
            assert load(other := adapted(make(**arguments), ours), tmp_path / "run").not_carried == ()
            assert other.network.first.get_vocabulary() == model.network.first.get_vocabulary()
            assert outputs(other, data) == outputs(model, data)


if keras.backend.backend() == "tensorflow":

    def test_a_compiled_step_looks_up_in_the_loaded_vocabulary(tmp_path):
        model, other = (adapted(layers.IntegerLookup(), data, compile=True) for data in ([7, 7, 2], [1]))
        other.step(X, Y)
        model.step.save(tmp_path / "run")
        other.step.load(tmp_path / "run")
        assert other.step(X, Y) == pytest.approx(2 / 3)  # The indices are 0, 2 and 1.


class Tokenizer(keras.Layer):
    def __init__(self, offset):
        super().__init__()
        self.offset, self.text = offset, str(offset)

    def save_own_variables(self, store):
        store["offset"] = self.offset

    def load_own_variables(self, store):
        self.offset = int(store["offset"])

    def save_assets(self, folder):
        Path(folder, "text").write_text(self.text)

    def load_assets(self, folder):
        self.text = Path(folder, "text").read_text()


def test_what_a_users_layer_saves_by_itself(tmp_path):
    adapted(Tokenizer(5), None).save_weights(tmp_path / "weights")
    (other := adapted(Tokenizer(0), None)).load_weights(tmp_path / "weights")
    assert (other.network.first.offset, other.network.first.text) == (5, "5")


@pytest.mark.parametrize("was_frozen", [True, False])
def test_a_frozen_batch_normalization_is_frozen_after_a_load(tmp_path, was_frozen):
    """It has no weight that trains, so only the layer's own flag says so."""

    def make(is_frozen):
        first, norm = layers.Dense(1, kernel_initializer="ones"), layers.BatchNormalization(center=False, scale=False)
        net = keras.Sequential([keras.Input((1,)), first, norm, layers.Dense(1, kernel_initializer="ones")])
        first.trainable = norm.trainable = not is_frozen
        return Model(net, MSE, SGD(0.01), compile=False)

    model, other = make(was_frozen), make(not was_frozen)
    model.step.save(tmp_path / "run")
    assert other.step.load(tmp_path / "run").not_carried == ()
    assert [layer.trainable for layer in other.network.layers] == [not was_frozen, not was_frozen, True]
    for each in (model, other):
        each.step(X.astype("float32"), Y)
    for found, expected in zip(other.network.get_weights(), model.network.get_weights(), strict=True):
        assert_array_equal(found, expected)


def test_a_layer_that_is_put_in_front_of_a_sequentials_others(tmp_path):
    def make():
        net = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
        return net, Model(net, MSE, Adam(0.1), compile=False)

    def edit(net):
        last = net.pop()
        net.add(layers.Activation("tanh"))
        net.add(last)

    (net, model), (rebuilt, other) = make(), make()
    model.step(X.astype("float32"), Y)
    edit(net)
    edit(rebuilt)
    model.step.save(tmp_path / "run")
    other.step.load(tmp_path / "run")
    assert_array_equal(*([each.step(X.astype("float32"), Y) for _ in range(3)] for each in (model, other)))
