"""Files of TensorLayerX's models: from unistep 0.1, and between frameworks."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import unistep
from tests import processes
from tests.tensorlayerx import models
from unistep.optimizers import Adafactor, Momentum


@pytest.mark.on("tensorflow", "torch")
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_run_that_version_0_1_saved_goes_on(tlx, name):
    """It had one epoch without dropout, with `train_weights`. It knew no layouts, and on TensorFlow no model."""
    expected, _ = models.trained_by_tensorlayerx(tlx, name, 2, dropout=0.0)
    net = models.TUTORIALS[name](tlx, dropout=0.0)
    with_loss = unistep.WithLoss(net, tlx.losses.softmax_cross_entropy_with_logits)
    step = unistep.TrainOneStep(with_loss, Momentum(0.1, 0.9), net.trainable_weights)
    path = Path(__file__).parent / "released" / f"{name}_{tlx.BACKEND}.safetensors"
    if tlx.BACKEND == "tensorflow":  # Only the order of that list says which weight is which.
        with pytest.raises(unistep.CheckpointError, match="weight_0"):
            unistep.TrainOneStep(with_loss, Momentum(0.1, 0.9)).load(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = step.load(path)
    lacks_statistics = (name, tlx.BACKEND) == ("cnn", "tensorflow")
    assert sorted(report.not_carried) == ["bn.moving_mean", "bn.moving_var"] * lacks_statistics
    for x, y in models.loader(tlx, name):
        step(x, y)
    kept = "trainable_weights" if lacks_statistics else "all_weights"
    for found, wanted in zip(*(models.values(tlx, getattr(each, kept)) for each in (net, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5)


@pytest.mark.on("tensorflow", "torch")
@pytest.mark.parametrize("rule", [Momentum, Adafactor])
@pytest.mark.parametrize("outputs", [2, 3])
def test_state_that_was_saved_without_a_layout_is_given_one(tlx, rule, outputs):
    grads = np.random.default_rng(0).normal(size=(2, 2, outputs)).astype("float32")
    expected, before = np.ones((2, outputs), "float32"), rule(0.1)
    before.apply_gradients([(grads[0], expected)])
    bare = tlx.Variable(tlx.ones((2, outputs)), "bare")
    unaware = rule(0.1).bind({"weights": bare})
    unaware.apply_gradients([(tlx.convert_to_tensor(grads[0]), bare)])
    layer = tlx.nn.Linear(outputs, b_init=None, in_features=2)
    models.assign(tlx, layer.weights, expected)
    aware = rule(0.1).bind(layer)
    aware.load_state_dict(unaware.state_dict())
    aware.apply_gradients([(tlx.convert_to_tensor(grads[1]), layer.weights)])
    before.apply_gradients([(grads[1], expected)])
    np.testing.assert_allclose(models.values(tlx, [layer.weights])[0], expected, rtol=1e-5)


@pytest.mark.on("tensorflow", "torch")
def test_weights_come_from_a_model_of_the_frameworks_own_layers(framework, tlx, tmp_path):
    rng = np.random.default_rng(0)
    kernel, bias, x = (rng.normal(size=shape).astype("float32") for shape in ((3, 3), (3,), (2, 3)))
    native = framework.sequential(framework.dense(kernel, bias))
    expected = framework.evaluate(native, framework.tensor(x))
    unistep.Model(native).save_weights(tmp_path / "weights")
    model = unistep.Model(tlx.nn.Sequential([tlx.nn.Linear(3, in_features=3)]))
    model.load_weights(tmp_path / "weights")
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-6)


@pytest.mark.across
def test_a_run_crosses_from_tensorflow_to_torch(tmp_path):
    for backend in ("tensorflow", "torch"):
        processes.output("-m", "tests.tensorlayerx.crossing", backend, tmp_path)
    there, here = (np.load(tmp_path / f"{backend}.npz") for backend in ("tensorflow", "torch"))
    assert list(here) == list(there)
    for name in there:
        np.testing.assert_allclose(here[name], there[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.on("tensorflow")
def test_a_load_refreshes_a_keras_normalization_inside(tlx, tmp_path):
    import keras

    class Net(tlx.nn.Module):
        def __init__(self, data):
            super().__init__()
            self.scale = keras.layers.Normalization()
            self.scale.adapt(data)
            self.linear = tlx.nn.Linear(1, in_features=2)

        def forward(self, x):
            return self.linear(self.scale(x))

    data = np.array([[0, 2], [2, 6]], "float32")
    unistep.Model(Net(data)).save_weights(tmp_path / "weights")
    unistep.Model(loaded := Net(data + 5)).load_weights(tmp_path / "weights")
    np.testing.assert_allclose(loaded.scale(data), [[-1, -1], [1, 1]], atol=1e-6)
