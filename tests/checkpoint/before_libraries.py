"""The programs whose files unistep 0.1 wrote into `released`, with what it went on to compute. Never write those again.

That version knew neither Keras on torch nor TensorLayerX. It ran `python -m tests.checkpoint.before_libraries KIND...`.
"""

import json
import sys
from pathlib import Path

import numpy as np

import unistep
from unistep import TrainOneStep, WithLoss
from unistep.callbacks import Checkpoint, EarlyStop
from unistep.optimizers import Adafactor, Adam

FOLDER = Path(__file__).with_name("released")
ROWS = np.random.default_rng(0).normal(size=(6, 2, 4, 3)).astype("float32")
IMAGES = np.random.default_rng(0).normal(size=(6, 2, 2, 3, 3, 3)).astype("float32")
PAIRS = [tuple(batch) for batch in ROWS]
SAVED_AFTER = 3  # In the middle of the second window.


def squared(output, label):
    return ((output - label) ** 2).mean()


def keras_net(kind, width=3):
    """Every matrix is square, so no shape gives a missing transposition away. Modes are set as 0.1 left them."""
    import keras
    import torch
    from keras import layers

    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = layers.Dense(3), torch.nn.BatchNorm1d(3), layers.Dense(3)

        def forward(self, x):
            return self.last(self.norm(torch.tanh(self.first(x))))

    class Subclass(keras.Model):
        def __init__(self):
            super().__init__()
            self.stem, self.inner = layers.Dense(3, "tanh", name="stem"), torch.nn.Linear(3, 3)
            self.blocks = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
            self.scale = self.add_weight(shape=(3,), initializer="ones")

        def call(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = block(x, training=True)
            return self.inner(x) * self.scale

    if kind in ("holder", "subclass"):
        net = Holder() if kind == "holder" else Subclass()
        net(torch.as_tensor(ROWS[0, 0]))
        return net
    wrapped = layers.TorchModuleWrapper(torch.nn.Linear(3, 3), output_shape=(None, 3))
    return keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh"), wrapped, layers.Dense(width)])


def on_keras(kind):
    net = keras_net(kind)
    optimizer = Adafactor(0.1) if kind == "holder" else Adam(0.1)
    if kind == "closure":
        step = TrainOneStep(lambda x, y: squared(net(x), y), optimizer, unistep.named_weights(net), accumulate=2)
    else:
        step = TrainOneStep(WithLoss(net, squared), optimizer, ema=0.5, accumulate=2)
    return net, step, ROWS


def on_tensorlayerx(kind):
    from tests.tensorlayerx import library

    rule, _, backend = kind.partition("_")
    tlx = library.load(backend)
    net = tlx.nn.Sequential([tlx.nn.Conv2d(3, (3, 3), in_channels=3), tlx.nn.Linear(3, in_features=3)])
    with_loss = WithLoss(net, lambda output, label: tlx.reduce_mean((output - label) ** 2))
    optimizer = Adafactor(0.1) if rule == "adafactor" else Adam(0.1)
    return net, TrainOneStep(with_loss, optimizer, net.trainable_weights, ema=0.5, accumulate=2), IMAGES


def in_closure(_):
    import keras
    import tensorflow as tf
    from keras import layers

    attention = layers.EinsumDense("abcd,def->abcef", (3, 3, 1, 3), bias_axes="ef")
    net = keras.Sequential([keras.Input((3, 3, 3)), layers.Conv2D(3, 3, padding="same"), layers.DepthwiseConv2D(1)])
    net.add(attention)
    net.add(layers.Reshape((3, 3, 3)))
    net.add(layers.Dense(3))
    step = TrainOneStep(
        lambda x, y: tf.reduce_mean((net(x) - y) ** 2), Adafactor(0.1), net.trainable_weights, accumulate=2
    )
    return net, step, IMAGES


def fitting():
    """No epoch beats the first by this much, so its weights come back at the end."""
    model = unistep.Model(keras_net("sequential"), squared, Adam(0.1))
    return model, EarlyStop(patience=9, min_delta=1e9, restore_best=True)


def write_fit():
    model, stop = fitting()
    saving = Checkpoint(FOLDER / "fit{batches}", every_batches=7)
    history = model.train(4, PAIRS[:3], PAIRS[3:], callbacks=[stop, saving])
    (FOLDER / "fit7").rename(FOLDER / "fit.safetensors")
    (FOLDER / "fit12").unlink()
    found = {"loss": history["loss"], "output": np.array(model.predict(ROWS[0, 0])).tolist()}
    (FOLDER / "fit.json").write_text(json.dumps(found) + "\n")


def make(kind):
    """A model, its step and its batches."""
    return (in_closure if kind == "kernels" else on_tensorlayerx if "_" in kind else on_keras)(kind)


def output(net, batches):
    x = batches[0, 0]
    if hasattr(net, "parameters") and "torch" in sys.modules and isinstance(net, sys.modules["torch"].nn.Module):
        return net(sys.modules["torch"].as_tensor(x)).detach().numpy()
    return np.array(net(sys.modules["tensorflow"].constant(x)))


def state_dict(kind):
    def arrays(found):
        return np.array(found["array"], "float32") if "array" in found else found

    return json.loads((FOLDER / f"{kind}.json").read_text(), object_hook=arrays)["optimizer"]


def expected(kind):
    return json.loads((FOLDER / f"{kind}.json").read_text())


def write(kind):
    net, step, batches = make(kind)
    for batch in batches[:SAVED_AFTER]:
        step(*batch)
    found = {"output": output(net, batches).tolist()} if kind != "subclass" else {}
    step.save(FOLDER / f"{kind}.safetensors")
    if kind in ("sequential", "adam_torch"):
        unistep.Model(net).save_weights(FOLDER / f"{kind}_weights.safetensors")
    found["optimizer"] = step.optimizer.state_dict()
    found["losses"] = [float(step(*batch)) for batch in batches[SAVED_AFTER:]]
    if kind not in ("closure", "kernels", "subclass", "holder"):
        with step.averaged_weights():
            found["averaged"] = output(net, batches).tolist()
    (FOLDER / f"{kind}.json").write_text(json.dumps(found, default=lambda array: {"array": array.tolist()}) + "\n")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        write_fit() if each == "fit" else write(each)
