"""What layers keep besides the values of their tensors."""

import numpy as np
import pytest

from unistep import CheckpointError, Model
from unistep.callbacks import EarlyStop
from unistep.optimizers import SGD, Adam

BATCH = np.ones((1, 1)), np.zeros((1, 1))


def counting(framework, optimizer=None):
    """A model whose layer counts its calls in its extra state."""
    layer = framework.dense([[1.0]], [0.0])

    class Counting(type(layer)):
        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept["scale"], self.kept["calls"] = state["scale"], state["calls"]

    layer.__class__ = Counting
    vars(layer)["kept"] = kept = {"calls": 0, "scale": framework.tensor([0.0])}

    def loss(output, label):
        kept["calls"] += 1
        return framework.mse(output, label)

    return Model(framework.sequential(layer), loss, optimizer or SGD(lr=0.1), compile=False), kept


@pytest.mark.on("torch", "mindspore")
def test_extra_state_comes_back_from_either_kind_of_file(framework, tmp_path):
    (model, kept), path = counting(framework), tmp_path / "file"
    dtype = "bfloat16" if framework.name == "torch" else "float32"
    kept.update(calls=7, scale=framework.tensor([3.0], dtype))
    for save, load in [
        (model.step.save, lambda other: other.step.load(path)),
        (model.save_weights, lambda other: other.load_weights(path)),
    ]:
        save(path)
        other, found = counting(framework)
        assert load(other).not_carried == ()
        assert (found["calls"], framework.numpy(found["scale"]), found["scale"].dtype) == (7, 3, kept["scale"].dtype)


@pytest.mark.on("torch")
def test_extra_state_is_that_of_the_best_epoch(framework):
    model, kept = counting(framework)
    model.train(3, [BATCH], callbacks=EarlyStop("loss", mode="max", restore_best=True))
    assert kept["calls"] == 1


@pytest.mark.on("torch")
def test_a_refused_load_leaves_extra_state_alone(framework, tmp_path):
    (model, kept), (other, found) = counting(framework), counting(framework, Adam())
    kept.update(calls=7, scale=None)
    model.step.save(tmp_path / "run")
    del kept["calls"]
    model.step.save(tmp_path / "short")
    for name, message in [("run", "saved by SGD"), ("short", "'0' cannot take its saved extra state")]:
        with pytest.raises(CheckpointError, match=message):
            other.step.load(tmp_path / name)
        assert (found["calls"], found["scale"]) == (0, 0)


@pytest.mark.on("tensorflow")
def test_an_adapted_normalization_computes_with_what_was_loaded(framework, tmp_path):
    import keras

    def make():
        layers = [keras.Input((1,)), keras.layers.Normalization(), framework.dense([[1.0]], [0.0])]
        return Model(keras.Sequential(layers), framework.mse, SGD(), compile=False)

    model, data = make(), np.array([[2.0], [6.0]], "float32")
    model.network.layers[0].adapt(data)
    model.step.save(tmp_path / "run")
    for load in (lambda other: other.step.load, lambda other: other.load_weights):
        load(other := make())(tmp_path / "run")
        assert other.predict(data).tolist() == [[-1], [1]]
