"""Saves runs on TensorFlow, or loads them on torch. Either way it then notes the outputs, and trains on."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import unistep
from tests.tensorlayerx import library, models


def other_layers(tlx):
    nn = tlx.nn
    layers = [
        nn.ConvTranspose2d(3, (2, 2), padding="VALID", in_channels=2),
        nn.PRelu(3),
        nn.DepthwiseConv2d((2, 2), padding="VALID", depth_multiplier=2, in_channels=3),
        nn.Flatten(),
        nn.LayerNorm([144]),
        nn.Linear(3, in_features=144),
    ]
    return models.filled(tlx, nn.Sequential(layers))


def cross(tlx, folder):
    found = {}
    for name, make in models.TUTORIALS.items():
        net = make(tlx, dropout=0.0)
        with_loss = unistep.WithLoss(net, tlx.losses.softmax_cross_entropy_with_logits)
        step = unistep.TrainOneStep(with_loss, unistep.optimizers.Momentum(0.02), compile=False)
        if tlx.BACKEND == "tensorflow":
            for x, y in models.loader(tlx, name):
                step(x, y)
            step.save(folder / name)
        else:
            assert all(each.startswith("random/") for each in step.load(folder / name).not_carried)
        found[" ".join([name, *unistep.named_weights(net)])] = unistep.Model(net).predict(models.arrays(name)[0])
        found[f"{name} losses"] = [step(x, y) for x, y in models.loader(tlx, name)]
    model = unistep.Model(other_layers(tlx))
    (model.save_weights if tlx.BACKEND == "tensorflow" else model.load_weights)(folder / "others")
    found["others"] = model.predict(models.arrays("cnn")[0])
    np.savez(folder / f"{tlx.BACKEND}.npz", **found)


def fail_to_cross(tlx, folder):
    """These compute something else on each framework."""
    unlike = {"both ways": tlx.nn.GRU(2, 2, bidirectional=True), "attention": tlx.nn.MultiheadAttention(4, 2)}
    for name, layer in unlike.items():
        if tlx.BACKEND == "tensorflow":
            unistep.Model(layer).save_weights(folder / name)
        else:
            with pytest.raises(unistep.CheckpointError, match="as TensorLayerX computes it on TensorFlow"):
                unistep.Model(layer).load_weights(folder / name)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The run will not go on exactly")  # The frameworks' generators are not alike.
    for part in (cross, fail_to_cross):
        part(library.load(sys.argv[1]), Path(sys.argv[2]))
