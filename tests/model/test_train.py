"""What `train`, `eval` and `predict` compute."""

import gc
import math
import weakref

import numpy as np
import pytest

from tests import processes, reference
from tests.model import models
from unistep import (
    InvalidTypeError,
    InvalidValueError,
    Model,
    NonFiniteWarning,
    UnsupportedError,
    WithLoss,
    to_numpy,
)
from unistep.callbacks import EarlyStop
from unistep.metrics import MeanSquaredError
from unistep.optimizers import SGD, ScheduleFreeAdamW


def error_of(arrays, data, label):
    return ((models.forward(arrays, data) - label) ** 2).mean()


def test_epochs_are_those_of_a_plain_loop_with_a_short_last_window(framework):
    data, label = models.data()
    arrays, losses, after = [np.array(array, float) for array in reference.mlp_arrays()], [], []
    for _ in range(2):
        total = 0
        for rows in (slice(0, 8), slice(8, 11)):
            loss, grads = reference.mlp_loss_and_grads(arrays, data[rows], label[rows])
            arrays = [array - 0.1 * grad for array, grad in zip(arrays, grads, strict=True)]
            total += loss * len(data[rows])
        losses.append(total / 11)
        after.append(error_of(arrays, data, label))

    model = models.mlp(framework, SGD(lr=0.1), MeanSquaredError(), accumulate=2, compile="auto")
    history = model.train(2, models.batches((5, 3, 3)), models.batches((10, 1)))
    assert list(history) == ["epoch", "loss", "mse", "val_loss", "val_mse", "lr", "nonfinite", "seconds"]
    assert (history["epoch"], history["lr"], model.optimizer.step_count) == ([1, 2], [0.1, 0.1], 4)
    np.testing.assert_allclose([history["loss"], history["mse"]], [losses, losses], rtol=1e-5)
    np.testing.assert_allclose([history["val_loss"], history["val_mse"]], [after, after], rtol=1e-5)
    for inputs, options in ((data, {}), (data, {"batch_size": 4}), (models.batches(), {})):
        np.testing.assert_allclose(model.predict(inputs, **options), models.forward(arrays, data), atol=1e-5)


def test_evaluation_changes_nothing_and_drops_nothing_out(autodiff):
    norm, (data, _) = autodiff.batch_norm(4), models.data()
    data = np.ascontiguousarray(np.resize(data, (11, 4)))
    net = autodiff.sequential(norm, dropout := autodiff.dropout(0.5))
    model = Model(net, autodiff.mse, SGD(lr=0.1))
    model.train(1, [(data, data)])
    if has_modes := autodiff.name != "tensorflow":
        autodiff.set_training(net, True)
        autodiff.set_training(norm, False)
    before = autodiff.statistics(norm)
    output, loss = model.predict(data), model.eval([(data, data)])["loss"]
    np.testing.assert_array_equal(autodiff.statistics(norm), before)
    if has_modes:
        assert [net.training, norm.training, dropout.training] == [True, False, True]
    np.testing.assert_allclose(output, autodiff.evaluate(net, autodiff.tensor(data)), atol=1e-6)
    assert loss == pytest.approx(((output - data) ** 2).mean(), rel=1e-5)


@pytest.mark.parametrize("kind", ["ema", "optimizer"])
def test_averaged_weights_are_evaluated_and_exported(framework, kind, tmp_path):
    options = {"optimizer": SGD(lr=0.1), "ema": 0.8} if kind == "ema" else {"optimizer": ScheduleFreeAdamW(lr=0.1)}
    model, (data, label) = models.mlp(framework, **options), models.data()
    history, trained = model.train(1, models.batches(), models.batches()), models.weights(model)
    plain = model.predict(data, averaged=False)
    with (model.step if kind == "ema" else model.optimizer).averaged_weights():
        averaged = to_numpy(model.network(framework.tensor(data)))
        np.testing.assert_allclose(model.predict(data), averaged, atol=1e-6)
        with pytest.raises(UnsupportedError, match="averaged=False cannot take effect"):
            model.save_weights(tmp_path / "plain", averaged=False)
    assert abs(plain - averaged).max() > 1e-3
    assert history["val_loss"] == pytest.approx([((averaged - label) ** 2).mean()], rel=1e-5)
    assert model.eval([(data, label)], averaged=False)["loss"] == pytest.approx(((plain - label) ** 2).mean(), rel=1e-5)
    model.save_weights(tmp_path / "averaged")
    assert models.weights(model) == trained

    # Loaded weights must not be hidden behind the averages of the ones before them.
    model.train(1, models.batches())
    model.load_weights(tmp_path / "averaged")
    np.testing.assert_allclose(model.predict(data), averaged, atol=1e-6)


def test_a_nan_batch_is_left_out_and_counted(framework, capsys):
    batches = models.batches()
    batches.insert(1, (batches[0][0], batches[0][1] * np.nan))
    model = models.mlp(framework, metrics=MeanSquaredError())
    with pytest.warns(NonFiniteWarning):
        (row,) = model.train(1, batches, batches).rows
    assert [row["loss"], row["mse"]] == pytest.approx([error_of(reference.mlp_arrays(), *models.data())] * 2, rel=1e-5)
    assert row["nonfinite"] == 1
    assert "left out: 1" in capsys.readouterr().out
    assert math.isnan(row["val_loss"])


class Masked:
    """The loss is the mean, or the sum, of the values that the mask keeps."""

    def __init__(self, reduce):
        self.trainable_weights, self.reduce = [np.zeros(1)], reduce

    def __call__(self, values, mask):
        return self.reduce(values[mask]) if mask.any() else math.nan, [np.ones(1)]


def test_losses_are_weighted_as_the_step_weighs_them():
    values = np.array([[1.0, 2.0, 6.0]])
    batches = [{"values": values, "mask": values > limit} for limit in (0, 5, 9)]
    model = Model(Masked(np.mean), optimizer=SGD(), batch_weight=lambda values, mask: mask.sum())
    (row,) = model.train(1, batches, batches).rows
    assert (row["loss"], row["val_loss"], row["nonfinite"]) == (15 / 4, 15 / 4, 0)
    assert Model(Masked(np.mean), batch_weight=lambda values, mask: mask.sum()).eval(batches) == {"loss": 15 / 4}
    history = Model(Masked(np.sum), optimizer=SGD(), loss_reduction="sum").train(1, batches[:2], batches[:2])
    assert history["loss"] == history["val_loss"] == [15]


def test_metrics_come_from_the_one_forward_pass(autodiff):
    calls, mlp = [], autodiff.mlp(reference.mlp_arrays())
    net = autodiff.module(lambda self, data: (calls.append(1), self.mlp(data))[1], mlp=mlp)
    Model(net, autodiff.mse, SGD(), MeanSquaredError()).train(1, models.batches())
    assert len(calls) == 3


def test_forms_of_batch_and_of_network(autodiff):
    data, label = models.data()
    expected, mse = error_of(reference.mlp_arrays(), data, label), autodiff.mse

    def net(function):
        return autodiff.module(function, mlp=autodiff.mlp(reference.mlp_arrays()))

    class Custom(WithLoss):
        def forward(self, data, label):
            output = self.backbone_network(data)
            return self.loss_fn(output, label), output

    def scored(self, x, labels):
        return {"loss": mse(self.mlp(x), labels), "logits": self.mlp(x)}

    plain, added = net(lambda self, x: self.mlp(x)), net(lambda self, x, y: self.mlp(x + y))
    for network, loss_fn, batch in [
        (plain, mse, {"image": data, "label": label}),
        (added, mse, [data - 1, label, np.ones_like(data)]),
        (added, mse, {"labels": label, "y": data - 1, "x": np.ones_like(data)}),
        (net(scored), None, {"x": data, "labels": label}),
        (net(lambda self, x, y: (mse(self.mlp(x), y), self.mlp(x))), None, (data, label)),
        (WithLoss(plain, mse), None, (data, label)),
        (Custom(plain, mse), None, (data, label)),
    ]:
        (row,) = Model(network, loss_fn, SGD(lr=0.0), MeanSquaredError(), compile=False).train(1, [batch], [batch]).rows
        assert [row[name] for name in ("loss", "mse", "val_loss", "val_mse")] == pytest.approx([expected] * 4, rel=1e-5)


@pytest.mark.on("tensorflow", "mindspore")
@pytest.mark.parametrize("as_dict", [False, True])
def test_nothing_in_a_model_keeps_its_step_from_compiling(framework, as_dict):
    (data, label), model = models.data(), models.mlp(framework, metrics=MeanSquaredError(), compile="auto")
    model.train(1, [{"image": data, "label": label} if as_dict else (data, label)] * 2)
    assert model.step.compilation.compiled


@pytest.mark.on("torch")
def test_a_loaders_tensors_go_to_the_weights_device(framework):
    """The lazy device refuses tensors of the CPU. A process can start it only once, and another test does."""
    program = """if True:
        import torch, torch._lazy.ts_backend, unistep
        torch._lazy.ts_backend.init()
        net = torch.nn.Embedding.from_pretrained(torch.tensor([[1.0], [3.0]])).to("lazy")
        print(unistep.Model(net, torch.nn.MSELoss()).eval([(torch.tensor([0, 1]), torch.zeros(2, 1))]))
    """
    assert processes.output("-c", program) == "{'loss': 5.0}"


@pytest.mark.on("tensorflow")
def test_a_tf_module_is_told_its_mode(framework):
    import tensorflow as tf

    class Scaled(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(1.0)

        def __call__(self, data, training):
            return data * self.scale * (2 if training else 1)

    model, batches = Model(Scaled(), framework.mse, SGD(lr=0.0)), [(np.ones(2), np.zeros(2))]
    history = model.train(1, batches, batches)
    assert (history["loss"], history["val_loss"], model.predict(batches).tolist()) == ([4], [1], [1, 1])


@pytest.mark.on("torch")
def test_predictions_keep_their_structure_and_no_graph(framework):
    import torch

    def outputs(self, x):
        assert not torch.is_grad_enabled()
        return {"pair": (x, x.sum(1)), "cache": object()}

    model, data = Model(framework.module(outputs, norm=framework.batch_norm(2))), np.arange(10.0).reshape(5, 2)
    found = model.predict({"x": data}, batch_size=2)
    assert list(found) == ["pair"]
    assert [part.tolist() for part in found["pair"]] == [data.tolist(), data.sum(1).tolist()]
    with pytest.raises(InvalidValueError, match="cannot be joined"):
        model.predict([data, data[:, :1]])
    with pytest.raises(InvalidValueError, match="batch_size splits an array"):
        model.predict([data], batch_size=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_epoch": 1.5}, "n_epoch must be an integer"),
        ({"print_freq": 0}, "print_freq must be at least 1"),
        ({"verbose": False, "print_train_batch": True}, "nothing is printed"),
        ({"resume": 3}, "resume must be"),
        ({"callbacks": [EarlyStop]}, "the class EarlyStop"),
        ({"train_dataset": None}, "iterable of batches"),
        ({"train_dataset": np.ones((3, 3))}, "iterable of batches"),
        ({"train_dataset": models.data()}, r"pass \[\(data, label\)\]"),
        ({"train_dataset": [{"x": 1, "y": 2}]}, "either 'label' or 'labels'"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = models.mlp(optimizer=SGD())
    with pytest.raises((InvalidTypeError, InvalidValueError), match=message):
        model.train(**{"n_epoch": 1, "train_dataset": models.batches()} | arguments)
    assert model.optimizer.step_count == 0


def test_bad_models():
    net = models.mlp().network
    with pytest.raises(UnsupportedError, match="no optimizer"):
        Model(net, net.loss).train(1, models.batches())
    with pytest.raises(InvalidTypeError, match="got ema="):
        Model(net, net.loss, ema=0.9)
    with pytest.raises(InvalidValueError, match="has_aux"):
        Model(net, net.loss, SGD(), has_aux=True)
    with pytest.raises(InvalidTypeError, match="accumulat"):
        Model(net, net.loss, SGD(), accumulation=2)
    with pytest.raises(InvalidTypeError, match="must be a model"):
        Model(lambda data: data, net.loss, SGD())
    with pytest.raises(InvalidTypeError, match="no loss_fn"):
        Model(net, optimizer=SGD()).train(1, models.batches())
    with pytest.raises(UnsupportedError, match="training already"):
        models.mlp().train(1, models.batches(), callbacks=models.On(batch_end=lambda run: run.model.train(1, [])))


def test_a_new_run_starts_with_a_new_window():
    model = models.mlp(accumulate=3)
    model.train(1, models.batches(), callbacks=models.stop_after(2))
    assert (model.step.pending, len(model.history.rows)) == (2, 0)
    assert model.train(1, models.batches())["epoch"] == [1]
    assert (model.step.pending, model.optimizer.step_count) == (0, 2)


def test_dropping_a_model_frees_it_at_once():
    gc.disable()
    try:
        model = models.mlp(metrics=MeanSquaredError())
        model.train(1, models.batches(), models.batches(), callbacks=EarlyStop(restore_best=True))
        step = weakref.ref(model.step)
        del model
        assert step() is None
    finally:
        gc.enable()


@pytest.mark.on("torch", "paddle", "mindspore")
def test_evaluation_covers_every_network_of_a_with_loss(autodiff):
    class WithHead(WithLoss):
        def forward(self, data, label):
            return self.loss_fn(self.head(self.backbone_network(data)), label)

    (data, label), arrays = models.data(), reference.mlp_arrays()
    with_head = WithHead(autodiff.mlp(arrays), autodiff.mse)
    with_head.head = autodiff.batch_norm(label.shape[1])
    expected = ((autodiff.evaluate(with_head.head, autodiff.tensor(models.forward(arrays, data))) - label) ** 2).mean()
    autodiff.set_training(with_head.head, True)
    before = autodiff.statistics(with_head.head)
    assert Model(with_head).eval([(data, label)])["loss"] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_array_equal(autodiff.statistics(with_head.head), before)


def test_predict_names_the_one_input_of_a_network_that_takes_whole_batches():
    class Net:
        trainable_weights = (np.zeros(1),)

        def __call__(self, tokens=0, pixels=0, labels=None):
            return tokens - pixels

    assert Model(Net()).predict([{"pixels": np.ones(1), "labels": np.ones(1)}]) == -1
    assert Model(Net()).predict({"anything": np.ones(1)}) == 1
