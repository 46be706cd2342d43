import numpy as np
import paddle
from paddle import nn

from tests.frameworks import Base, FromFunction


class Custom(FromFunction, nn.Layer):
    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Framework(Base):
    name = "paddle"
    library = paddle
    _tensor = staticmethod(paddle.to_tensor)
    sequential = nn.Sequential
    tanh_layer = nn.Tanh
    dropout = nn.Dropout

    def _weight(self, tensor):
        return paddle.base.framework.EagerParamBase.from_tensor(tensor)

    def _numpy(self, tensor):
        return tensor.numpy()

    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def overwrite(self, weight, values):
        weight.set_value(self.tensor(values, str(weight.dtype).removeprefix("paddle.")))

    def transpose(self, tensor, axes):
        return paddle.transpose(tensor, axes)

    def stop_gradient(self, tensor):
        return tensor.detach()

    def set_trainable(self, weight, trainable):
        weight.stop_gradient = not trainable

    def set_training(self, layer, training):
        layer.train() if training else layer.eval()

    def module(self, function, **members):
        return Custom(function, members)

    def dense(self, weight, bias, dtype="float32"):
        layer = nn.Linear(*np.shape(weight)[::-1])
        layer.weight = self.weight(np.ascontiguousarray(np.transpose(weight)), dtype)
        layer.bias = self.weight(bias, dtype)
        return layer

    def dense_arrays(self, layer):
        return [self.numpy(layer.weight).T, self.numpy(layer.bias)]

    def batch_norm(self, size):
        return nn.BatchNorm1D(size, momentum=0.9)

    def statistics(self, layer):
        return [self.numpy(layer._mean), self.numpy(layer._variance)]

    def embedding(self, table, sparse=False):
        layer = nn.Embedding(*np.shape(table), sparse=sparse)
        self.overwrite(layer.weight, table)
        return layer
