"""The adapters of the built-in backends. A backend needs one file here, `with_<name>.py`, with a class `Adapter`."""

import numpy as np

from tests import frameworks
from unistep import testing


class FrameworkAdapter(testing.Adapter):
    """Fills in the adapter from `tests/frameworks`. A subclass gives `backend` and `lacks`."""

    def __init__(self):
        self.framework = frameworks.load(self.backend)

    def tensor(self, values, dtype):
        return self.framework.tensor(values, dtype)

    def weight(self, values, dtype):
        return self.framework.weight(values, dtype)

    def array(self, tensor):
        return self.framework.numpy(tensor)

    def model(self, forward, **members):
        return self.framework.module(forward, **members)

    def sum(self, tensor):
        return self.framework.sum(tensor)

    def freeze(self, weight):
        self.framework.set_trainable(weight, False)

    def dense(self, weight, bias):
        return self.framework.dense(np.float32(weight), np.float32(bias))

    def batch_norm(self, size):
        return self.framework.batch_norm(size)

    def statistics(self, layer):
        return self.framework.statistics(layer)

    def set_evaluating(self, model):
        self.framework.set_training(model, False)

    def dropout(self, rate):
        return self.framework.dropout(rate)

    def embedding(self, table):
        return self.framework.embedding(table, sparse=True)
