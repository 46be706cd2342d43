import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.frameworks import Base

# Two CPU devices, so that tests can spread weights over devices.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


class Custom(keras.Model):
    def __init__(self, function, members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.built = True

    def call(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Framework(Base):
    name = "tensorflow"
    library = tf
    fuses = False
    _tensor = staticmethod(tf.constant)
    sum = staticmethod(tf.reduce_sum)
    mean = staticmethod(tf.reduce_mean)
    stop_gradient = staticmethod(tf.stop_gradient)
    transpose = staticmethod(tf.transpose)
    cast = staticmethod(tf.cast)
    dropout = layers.Dropout

    def _weight(self, tensor):
        return keras.Variable(tensor, dtype=tensor.dtype.name)

    def _numpy(self, tensor):
        return tf.convert_to_tensor(tensor).numpy()

    def overwrite(self, weight, values):
        weight.assign(tf.cast(np.array(values), weight.dtype))

    def set_trainable(self, weight, trainable):
        weight.trainable = trainable

    def evaluate(self, model, inputs):
        return self.numpy(model(inputs, training=False))

    def module(self, function, **members):
        return Custom(function, members)

    def sequential(self, *members):
        return keras.Sequential(members)

    def mlp(self, arrays, dtype="float32"):
        first, second = self.dense(*arrays[:2], dtype), self.dense(*arrays[2:], dtype)
        inputs = keras.Input(np.shape(arrays[0])[1:], dtype=dtype)
        model = keras.Sequential([inputs, first, layers.Activation("tanh", dtype=dtype), second])
        model.dtype_policy = dtype
        return model

    def tanh_layer(self):
        return layers.Activation("tanh")

    def dense(self, weight, bias, dtype="float32"):
        layer = layers.Dense(len(bias), dtype=dtype)
        layer.build((None, np.shape(weight)[1]))
        layer.set_weights([np.transpose(weight), np.array(bias)])
        return layer

    def dense_arrays(self, layer):
        return [self.numpy(layer.kernel).T, self.numpy(layer.bias)]

    def batch_norm(self, size):
        layer = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        layer.build((None, size))
        return layer

    def statistics(self, layer):
        return [self.numpy(layer.moving_mean), self.numpy(layer.moving_variance)]

    def embedding(self, table, sparse=False):
        """Its gradient is always sparse."""
        return layers.Embedding(*np.shape(table), weights=np.array(table, "float32"))
