"""TensorLayerX's kind of models, against its own training step."""

import numpy as np
import pytest

import unistep
from tests.tensorlayerx import models
from unistep.optimizers import Adam, Momentum

pytestmark = [pytest.mark.on("tensorflow", "torch"), pytest.mark.parametrize("name", models.TUTORIALS)]


def assert_same_weights(tlx, net, expected, atol):
    for found, wanted in zip(*(models.values(tlx, each.all_weights) for each in (net, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=atol)


@pytest.mark.parametrize(("wrapper", "compile"), [("unistep", "auto"), ("tensorlayerx", False)])
def test_a_step_equals_tensorlayerxs_dropout_included(tlx, name, wrapper, compile):
    expected, losses = models.trained_by_tensorlayerx(tlx, name, 1)
    net = models.TUTORIALS[name](tlx)
    net.set_eval()
    with_loss = unistep.WithLoss if wrapper == "unistep" else tlx.model.WithLoss
    step = unistep.TrainOneStep(
        with_loss(net, tlx.losses.softmax_cross_entropy_with_logits), Momentum(0.1, 0.9), compile=compile
    )
    tlx.set_seed(1)
    np.testing.assert_allclose([step(x, y) for x, y in models.loader(tlx, name)], losses, rtol=1e-5)
    assert_same_weights(tlx, net, expected, 1e-5)
    assert step.compilation.compiled == (compile == "auto" and tlx.BACKEND == "tensorflow"), step.compilation
    assert not net.is_train


def test_a_model_trains_evaluates_and_predicts(tlx, name):
    expected, losses = models.trained_by_tensorlayerx(tlx, name, 2)
    net, loader = models.TUTORIALS[name](tlx), models.loader(tlx, name)
    loss_fn = tlx.losses.softmax_cross_entropy_with_logits
    model = unistep.Model(net, loss_fn, Momentum(0.1, 0.9), tlx.metrics.Accuracy())
    tlx.set_seed(1)
    history = model.train(2, loader, loader, verbose=False)
    np.testing.assert_allclose(history["loss"], np.reshape(losses, (2, -1)).mean(1), rtol=1e-5)
    assert model.step.compilation.compiled == (tlx.BACKEND == "tensorflow"), model.step.compilation
    assert_same_weights(tlx, net, expected, 2e-5)

    expected.set_eval()
    if name == "cnn":
        expected.head.set_eval()  # On torch it has not reached so far.
    inputs, labels = map(tlx.convert_to_tensor, models.arrays(name))
    outputs, before = expected(inputs), models.values(tlx, net.all_weights)
    loss, outputs = models.values(tlx, [loss_fn(outputs, labels), outputs])
    accuracy = np.mean(outputs.argmax(1) == models.arrays(name)[1])
    assert model.eval(loader) == pytest.approx({"loss": float(loss), "accuracy": accuracy}, rel=1e-4)
    np.testing.assert_allclose(model.predict(loader), outputs, atol=1e-4)
    np.testing.assert_array_equal(model.predict(loader), model.predict(loader))
    np.testing.assert_equal(models.values(tlx, net.all_weights), before)


def test_a_run_resumes_exactly(tlx, name, tmp_path):
    def start(seed):
        net = models.TUTORIALS[name](tlx)
        tlx.set_seed(seed)
        return unistep.Model(net, tlx.losses.softmax_cross_entropy_with_logits, Adam(0.05), tlx.metrics.Accuracy()), net

    class Saves(unistep.callbacks.Callback):
        def on_batch_end(self, run):
            if whole.step.optimizer.step_count == 4:
                whole.save_checkpoint(tmp_path / "run")

    whole, expected = start(1)
    wanted = whole.train(3, models.loader(tlx, name), callbacks=Saves(), verbose=False)
    resumed, net = start(2)
    history = resumed.train(3, models.loader(tlx, name), resume=tmp_path / "run", verbose=False)
    assert (history["loss"], history["accuracy"]) == (wanted["loss"], wanted["accuracy"])
    assert_same_weights(tlx, net, expected, 0)


def test_accumulating_a_cross_entropy_equals_the_whole_batch(tlx, name):
    nets, (x, y) = [models.TUTORIALS[name](tlx, dropout=0.0) for _ in range(2)], models.arrays(name)
    for net in nets if name == "cnn" else ():
        models.assign(tlx, net.bn.moving_var, np.ones(4))
        net.bn.set_eval()  # A micro-batch has statistics of its own.
    loss_fn = tlx.losses.softmax_cross_entropy_with_logits
    whole = tlx.model.WithLoss(nets[0], loss_fn), models.reference_optimizer(tlx, nets[0]), nets[0].trainable_weights
    tlx.model.TrainOneStep(*whole)(*map(tlx.convert_to_tensor, (x, y)))
    step = unistep.TrainOneStep(unistep.WithLoss(nets[1], loss_fn), Momentum(0.1, 0.9), accumulate=2, compile=False)
    for part in (slice(5), slice(5, None)):
        step(x[part], y[part])
    assert_same_weights(tlx, *nets, 1e-5)
