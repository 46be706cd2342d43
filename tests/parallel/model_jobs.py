"""What the tests of a Model on several ranks share."""

import importlib.util
import signal

import numpy as np
import pytest

from tests.model import models
from tests.model.models import On
from tests.model.test_metrics import Largest, bias, native
from tests.parallel import jobs
from tests.parallel.problems import joined
from unistep import metrics, to_numpy

# The sizes of each rank's batches. Rank 0, which prints and writes, runs out first or has nothing.
SIZES = {1: [(4, 4, 3)], 2: [(3,), (4, 2, 5)], 3: [(), (4, 1, 3, 2), (5, 2)]}
QUIET = {"verbose": False}

on_numpy = pytest.mark.on("numpy")


def ranks_for(framework):
    return 3 if framework.name == "numpy" else 2


def results(function, framework):
    """torch goes over its own engine, which torchmetrics would use too."""
    return jobs.results(function, framework, ranks_for(framework), "torch" if framework.name == "torch" else "mpi")


def shards(size, seed=0):
    return [models.batches(sizes, seed + rank) if sizes else [] for rank, sizes in enumerate(SIZES[size])]


def own(comm, seed=0):
    return shards(comm.size, seed)[comm.rank]


def calls(size, seed=0):
    """What one process would have as its batches."""
    everyones = shards(size, seed)
    return [joined(*(each[at] for each in everyones if each[at:])) for at in range(max(map(len, everyones)))]


def fit(model, n_epoch, *data, **options):
    return model.train(n_epoch, *data, **QUIET | options)


def on_rank(rank, action, batches):
    return On(batch_end=lambda run: (run.rank, run.batches) == (rank, batches) and action(run))


def stop(run):
    run.stop()


def press(*_):
    signal.raise_signal(signal.SIGINT)


def is_interrupted(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except KeyboardInterrupt:
        return True
    return False


class Median(metrics.Metric):
    def reset(self):
        self.errors, self.size = [], lambda error: abs(error)

    def update(self, output, label):
        self.errors += self.size(to_numpy(output) - to_numpy(label)).ravel().tolist()

    def result(self):
        return np.median(self.errors)

    def merge(self, other):
        self.errors += other.errors


class Peak(metrics.MeanAbsoluteError):
    """The `merge` that it inherits knows nothing of its peak."""

    def reset(self):
        self.peak = 0.0

    def update(self, output, label):
        self.peak = max(self.peak, float(to_numpy(output).max()))

    def result(self):
        return self.peak


def every_kind(framework):
    """Each metric, with what it should give for all of the outputs and labels."""
    found = {
        "rmse": (metrics.RootMeanSquaredError(), lambda out, label: np.sqrt(((out - label) ** 2).mean())),
        "median": (Median(), lambda out, label: np.median(abs(out - label))),
        "top": (Largest(), lambda out, label: abs(out - label).max()),
        "peak": (Peak(), lambda out, label: out.max()),
        "bias": (bias, lambda out, label: (out - label).mean()),
    }
    found |= {f"native{index}": pair for index, pair in enumerate(native(framework))}
    if framework.name == "torch" and importlib.util.find_spec("torchmetrics"):
        import torchmetrics

        class Total(torchmetrics.SumMetric):
            def update(self, output, label):
                super().update(output)

        found["total"] = Total(), lambda out, label: out.sum()
    if framework.name == "tensorflow":
        import keras

        class Highest(keras.metrics.Sum):
            def update_state(self, y_true, y_pred):
                self.total.assign(keras.ops.maximum(self.total, keras.ops.max(y_pred)))

        found["highest"] = Highest(), lambda out, label: out.max()
    return found
