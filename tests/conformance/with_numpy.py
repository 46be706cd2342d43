import sys

import numpy as np

from unistep import testing


class Model:
    def __init__(self, forward, weights):
        vars(self).update(weights, forward=forward, trainable_weights=weights)

    def __call__(self, *args):
        return self.forward(self, *args)


class Adapter(testing.Adapter):
    backend = "numpy"

    @property
    def lacks(self):
        absent = {"autodiff", "unused_weights", "recorded_graph", "statistics", "dropout", "sparse_gradients"}
        absent |= {"float16_autocast", "bfloat16_autocast", "compiler"}
        # Importing ml_dtypes, as TensorFlow and JAX do, gives NumPy the type.
        return absent if "ml_dtypes" in sys.modules else absent | {"bfloat16"}

    def tensor(self, values, dtype):
        return np.array(values, dtype)

    weight = tensor

    def array(self, tensor):
        return np.array(tensor, "float32" if tensor.dtype.name == "bfloat16" else None)

    def model(self, forward, **members):
        return Model(forward, members)
