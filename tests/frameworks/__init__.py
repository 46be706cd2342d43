"""Each framework's own way to make tensors and models, under one set of names. Nothing here uses unistep."""

import functools
import importlib

import numpy as np

NAMES = ("numpy", "torch", "tensorflow", "paddle", "mindspore")  # Those that are tested pair by pair.
ALL = (*NAMES, "jax")


@functools.cache
def load(name):
    return importlib.import_module(f"tests.frameworks.with_{name}").Framework()


class FromFunction:
    """For a framework's module whose call is `function(module, ...)`, and which has `members` as attributes."""

    def __init__(self, function, members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)


class Base:
    """`weight`, `tensor` and `overwrite` take array-likes. Layers take and give torch's layouts."""

    name = ""
    fuses = True
    half_types = ("float16", "bfloat16")

    def weight(self, values, dtype="float32"):
        """A trainable variable."""
        return self._weight(self.tensor(values, dtype))

    def tensor(self, values, dtype="float32"):
        if dtype == "bfloat16":
            return self.cast(self._tensor(np.array(values, "float32")), dtype)
        return self._tensor(np.array(values, dtype))

    def numpy(self, tensor):
        """A copy, with bfloat16 as float32."""
        if "bfloat16" in str(tensor.dtype).lower():
            tensor = self.cast(tensor, "float32")
        return np.array(self._numpy(tensor))

    def mlp(self, arrays, dtype="float32"):
        """dense, tanh, dense, from [weight, bias, weight, bias]."""
        return self.sequential(self.dense(*arrays[:2], dtype), self.tanh_layer(), self.dense(*arrays[2:], dtype))

    def dense_arrays(self, layer):
        return [self.numpy(layer.weight), self.numpy(layer.bias)]

    def mse(self, output, label):
        return self.mean((output - label) ** 2)

    def sum(self, tensor):
        return tensor.sum()

    def mean(self, tensor):
        return tensor.mean()

    def is_training(self, layer):
        return layer.training

    def evaluate(self, model, inputs):
        self.set_training(model, False)
        return self.numpy(model(inputs))
