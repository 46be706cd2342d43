import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.frameworks import Base


def array(values):
    """Unlike `jnp.array`, this compiles nothing."""
    return jax.device_put(np.array(values))


def given(values):
    return lambda *_: array(values)


class Keys(nnx.Rngs):
    """For layers whose weights are given, and which need no random numbers to start."""

    def __init__(self):
        pass

    def params(self):
        return None


class Custom(nnx.Module):
    def __init__(self, function, members):
        self.function = function
        for name, member in members.items():
            is_nest = isinstance(member, list | tuple | dict)
            setattr(self, name, nnx.data(member) if is_nest else member)

    def __call__(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Framework(Base):
    name = "jax"
    library = jnp
    fuses = jax.default_backend() == "cpu"
    _weight = nnx.Param
    _numpy = staticmethod(lambda tensor: tensor[...] if isinstance(tensor, nnx.Variable) else tensor)
    sequential = nnx.Sequential
    stop_gradient = staticmethod(lambda tensor: jax.lax.stop_gradient(tensor[...]))

    def _tensor(self, values):
        if values.dtype.kind in "iu":
            return array(values)
        with jax.enable_x64(True):
            return array(values)

    def cast(self, tensor, dtype):
        with jax.enable_x64(True):
            return self._numpy(tensor).astype(dtype)

    def overwrite(self, weight, values):
        weight.set_value(self.tensor(values, weight.dtype.name))

    def transpose(self, tensor, axes):
        return jnp.transpose(tensor[...], axes)

    def set_trainable(self, weight, trainable):
        weight.set_metadata(trainable=trainable)

    def set_training(self, layer, training):
        layer.train() if training else layer.eval()

    def is_training(self, layer):
        flags = [vars(each) for _, each in nnx.iter_modules(layer)]
        return not all(each.get(name, True) for each in flags for name in ("deterministic", "use_running_average"))

    def module(self, function, **members):
        return Custom(function, members)

    def tanh_layer(self):
        return jnp.tanh

    def dropout(self, rate):
        return nnx.Dropout(rate, rngs=nnx.Rngs(np.random.randint(2**31)))

    def dense(self, weight, bias, dtype="float32"):
        layer = nnx.Linear(*np.shape(weight)[::-1], kernel_init=given(0.0), bias_init=given(0.0), rngs=Keys())
        layer.kernel, layer.bias = self.weight(np.transpose(weight), dtype), self.weight(bias, dtype)
        return layer

    def dense_arrays(self, layer):
        return [self.numpy(layer.kernel).T, self.numpy(layer.bias)]

    def batch_norm(self, size):
        return nnx.BatchNorm(size, momentum=0.9, rngs=Keys())

    def statistics(self, layer):
        return [self.numpy(layer.mean), self.numpy(layer.var)]

    def embedding(self, table, sparse=False):
        """Its gradient is always dense."""
        return nnx.Embed(*np.shape(table), embedding_init=given(np.array(table, "float32")), rngs=Keys())
