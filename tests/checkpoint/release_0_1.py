"""The programs whose files unistep 0.1 wrote into `released/BACKEND`, with what it went on to compute.

Never write those again. That version ran this file as a script, with a backend's name as its argument.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests import frameworks, reference
from tests.model import models
from unistep import Model, TrainOneStep, WithLoss, to_numpy
from unistep.callbacks import Callback, Checkpoint, EarlyStop, Plateau
from unistep.clipping import ClipByGlobalNorm
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import AdamW, Momentum
from unistep.schedules import CosineAnnealingDecay, ReduceOnPlateau

FOLDER = Path(__file__).with_name("released")
BATCHES = [tuple(array.astype("float32") for array in reference.batch(seed, 4)) for seed in range(6)]
SAVED_AFTER = 3  # In the middle of the second window.
EPOCHS, STOPPED_AFTER = 4, 7  # In the middle of the third epoch, and of a window.


def dropout(framework):
    if framework.name == "torch":  # The numbers that `nn.Dropout` draws depend on whether torch has MKL.
        return framework.module(lambda self, x: x * (framework.library.rand_like(x) > 0.25) if self.training else x)
    return framework.dropout(0.25)


def network(framework, seed):
    """A network and its loss. NumPy has no layers, and the state of MindSpore's dropout cannot be read."""
    arrays = reference.mlp_arrays(seed)
    if framework.name == "numpy":
        net = models.NumpyMLP(arrays)
        return net, net.loss
    # Without the tanh, the first bias would have a gradient of pure rounding, which Adam amplifies.
    layers = [framework.dense(*arrays[:2]), framework.tanh_layer(), framework.batch_norm(6)]
    layers += [] if framework.name == "mindspore" else [dropout(framework)]
    return framework.sequential(*layers, framework.dense(*arrays[2:])), framework.mse


def stepping(framework, seed):
    net, loss = network(framework, seed)
    optimizer = AdamW(CosineAnnealingDecay(0.05, 6), weight_decay=0.1, eps=1e-4, grad_clip=ClipByGlobalNorm(1.0))
    return net, TrainOneStep(WithLoss(net, loss), optimizer, accumulate=2, ema=0.5, compile=False)


def output(net):
    return Model(net).predict(BATCHES[0][0])


def go_on(net, step, log):
    with step.record(log):
        losses = [float(step(*batch)) for batch in BATCHES[SAVED_AFTER:]]
    found = {"losses": losses, "output": output(net), "draws": [random.random(), np.random.random()]}
    with step.averaged_weights():  # That version did not average the statistics, so the output is no guide here.
        return found | {"averaged": np.concatenate([to_numpy(weight).ravel() for weight in step.train_weights])}


def update_with_ones(framework, net, optimizer, weights):
    ones = [framework.tensor(np.ones(to_numpy(weight).shape), to_numpy(weight).dtype.name) for weight in weights]
    optimizer.apply_gradients(zip(ones, weights, strict=True))
    return output(net)


class Counting(Callback):
    def __init__(self):
        self.state = {"seen": np.zeros(3, "int64"), "by_epoch": {}}

    def on_batch_end(self, run):
        self.state["seen"][run.batch - 1] += 1
        self.state["by_epoch"][run.epoch] = (run.batch, run.batches)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


def fit(framework, seed, folder, *more, resume=None):
    """No epoch beats the first by so much. So the rate keeps falling, and that epoch's weights come back."""
    optimizer = Momentum(ReduceOnPlateau(0.1, factor=0.5, patience=1, threshold=0.99), momentum=0.5)
    model = Model(*network(framework, seed), optimizer, MeanAbsoluteError(), accumulate=2, compile=False)
    stop, counting = EarlyStop(patience=9, min_delta=1e9, restore_best=True), Counting()
    callbacks = [stop, counting, Plateau(), Checkpoint(folder / "best{epoch}", best="lr", mode="max"), *more]
    data = models.Shuffled(12, 4)
    history = model.train(EPOCHS, data, BATCHES[:1], callbacks=callbacks, resume=resume, verbose=False)
    found = {name: figures for name, figures in history.items() if name != "seconds"}
    found |= {"best": [stop.best, stop.best_epoch], "output": model.predict(BATCHES[0][0])}
    return found | {
        "seen": counting.state["seen"],
        "by_epoch": [[k, *v] for k, v in counting.state["by_epoch"].items()],
    }


def read(path):
    def arrays(found):
        return np.array(found["array"], found["dtype"]) if "array" in found else found

    return json.loads(path.read_text(), object_hook=arrays)


def write(framework):
    folder = FOLDER / framework.name
    folder.mkdir()
    random.seed(0)
    np.random.seed(0)
    net, step = stepping(framework, 0)
    for batch in BATCHES[:SAVED_AFTER]:
        step(*batch)
    step.save(folder / "step.safetensors", extra={"epoch": 3})
    expected = {"step": go_on(net, step, folder / "log.jsonl")}

    Model(net).save_weights(folder / "weights.safetensors")
    state = step.optimizer.state_dict()
    expected["updated"] = update_with_ones(framework, net, step.optimizer, step.train_weights)

    with tempfile.TemporaryDirectory() as scratch:
        saving = models.On(batch_end=lambda run: run.batches == STOPPED_AFTER and run.save(folder / "fit.safetensors"))
        expected["fit"] = fit(framework, 0, Path(scratch), saving)
    for name, value in (("optimizer", state), ("expected", expected)):
        text = json.dumps(value, default=lambda array: {"array": array.tolist(), "dtype": array.dtype.name})
        (folder / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    write(frameworks.load(sys.argv[1]))
