import mindspore
import numpy as np
from mindspore import nn, ops

from tests.frameworks import Base, FromFunction

ops.ones(2) * 2  # Under NumPy 2, some operations fail if they are the first to run.


class Custom(FromFunction, nn.Cell):
    def construct(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Framework(Base):
    name = "mindspore"
    library = ops
    half_types = ("float16",)  # Under NumPy 2, MindSpore cannot make a bfloat16 Parameter.
    _tensor = mindspore.Tensor
    _weight = mindspore.Parameter
    tanh_layer = nn.Tanh

    def _numpy(self, tensor):
        return tensor.asnumpy()

    def cast(self, tensor, dtype):
        return tensor.astype(getattr(mindspore, dtype))

    def overwrite(self, weight, values):
        weight.set_data(self.tensor(values, str(weight.dtype).lower()))

    def transpose(self, tensor, axes):
        return ops.transpose(tensor, tuple(axes))

    def stop_gradient(self, tensor):
        return ops.stop_gradient(tensor)

    def set_trainable(self, weight, trainable):
        weight.requires_grad = trainable

    def set_training(self, layer, training):
        layer.set_train(training)

    def module(self, function, **members):
        return Custom(function, members)

    def sequential(self, *layers):
        return nn.SequentialCell(list(layers))

    def dropout(self, rate):
        return nn.Dropout(p=rate)

    def dense(self, weight, bias, dtype="float32"):
        weight, bias = self.tensor(weight, dtype), self.tensor(bias, dtype)
        return nn.Dense(*weight.shape[::-1], weight_init=weight, bias_init=bias, dtype=weight.dtype)

    def batch_norm(self, size):
        return nn.BatchNorm1d(size, momentum=0.9)

    def statistics(self, layer):
        return [self.numpy(layer.moving_mean), self.numpy(layer.moving_variance)]

    def embedding(self, table, sparse=False):
        return nn.Embedding(*np.shape(table), embedding_table=self.tensor(table))
