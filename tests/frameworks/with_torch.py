import numpy as np
import torch
from torch import nn

from tests.frameworks import Base, FromFunction


class Custom(FromFunction, nn.Module):
    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Framework(Base):
    name = "torch"
    library = torch
    _tensor = staticmethod(torch.from_numpy)
    _weight = nn.Parameter
    sequential = nn.Sequential
    tanh_layer = nn.Tanh
    dropout = nn.Dropout

    def _numpy(self, tensor):
        return tensor.detach().numpy()

    def cast(self, tensor, dtype):
        return tensor.to(getattr(torch, dtype))

    def overwrite(self, weight, values):
        with torch.no_grad():
            weight.copy_(torch.from_numpy(np.array(values)))

    def transpose(self, tensor, axes):
        return tensor.permute(axes)

    def stop_gradient(self, tensor):
        return tensor.detach()

    def set_trainable(self, weight, trainable):
        weight.requires_grad_(trainable)

    def set_training(self, layer, training):
        layer.train(training)

    def module(self, function, **members):
        """A model whose forward pass is `function(self, *args, **kwargs)`."""
        return Custom(function, members)

    def dense(self, weight, bias, dtype="float32"):
        layer = nn.Linear(*np.shape(weight)[::-1])
        layer.weight, layer.bias = self.weight(weight, dtype), self.weight(bias, dtype)
        return layer

    def batch_norm(self, size):
        return nn.BatchNorm1d(size, momentum=0.1)

    def statistics(self, layer):
        return [self.numpy(layer.running_mean), self.numpy(layer.running_var)]

    def embedding(self, table, sparse=False):
        return nn.Embedding.from_pretrained(self.tensor(table), freeze=False, sparse=sparse)
