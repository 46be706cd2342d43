"""The same layers and models in each framework's own words. Inputs and outputs are in torch's layout."""

import importlib

import numpy as np

from tests import frameworks

NAMES = ("torch", "tensorflow", "paddle", "mindspore")


def nn(name):
    frameworks.load(name)
    return importlib.import_module("keras.layers" if name == "tensorflow" else f"{name}.nn")


def convolution(name, dimensions, inputs, outputs, groups=1, transposed=False, bias=True):
    window, suffix = (2, 3, 2)[:dimensions], "Transpose" * transposed
    if name == "tensorflow" and groups == inputs > 1:
        return getattr(nn(name), f"DepthwiseConv{dimensions}D")(window, depth_multiplier=outputs // inputs)
    if name == "tensorflow":
        options = {} if transposed else {"groups": groups}
        return getattr(nn(name), f"Conv{dimensions}D{suffix}")(outputs, window, use_bias=bias, **options)
    if name == "mindspore":
        size, kind = window[0] if dimensions == 1 else window, getattr(nn(name), f"Conv{dimensions}d{suffix}")
        return kind(inputs, outputs, size, pad_mode="valid", group=groups, has_bias=bias)
    if name == "paddle":
        kind = getattr(nn(name), f"Conv{dimensions}D{suffix}")
        return kind(inputs, outputs, window, groups=groups, bias_attr=None if bias else False)
    return getattr(nn(name), f"Conv{suffix}{dimensions}d")(inputs, outputs, window, groups=groups, bias=bias)


def dense(name, inputs, outputs):
    return nn(name).Dense(outputs) if name == "tensorflow" else _either(name, "Linear", "Dense")(inputs, outputs)


def batch_norm(name, size, dimensions=2):
    if name == "tensorflow":
        return nn(name).BatchNormalization(momentum=0.9, epsilon=1e-5)
    return _either(name, f"BatchNorm{dimensions}d", f"BatchNorm{dimensions}D")(size)


def layer_norm(name, size):
    if name == "tensorflow":
        return nn(name).LayerNormalization(epsilon=1e-5)
    return nn(name).LayerNorm((size,), epsilon=1e-5) if name == "mindspore" else nn(name).LayerNorm(size)


def group_norm(name, size):
    return nn(name).GroupNormalization(2, epsilon=1e-5) if name == "tensorflow" else nn(name).GroupNorm(2, size)


def recurrent(name, kind, depth=1, both_ways=False):
    """With 3 features in and 3 out, so that every gate's matrix is square."""
    layers = nn(name)
    if name == "tensorflow":
        stack = [_either(name, f"Simple{kind}", kind)(3, return_sequences=True) for _ in range(depth)]
        stack = [layers.Bidirectional(layer) if both_ways else layer for layer in stack]
        return stack[0] if depth == 1 else frameworks.load(name).sequential(*stack)
    if name == "paddle":
        return _either(name, f"Simple{kind}", kind)(3, 3, depth, "bidirect" if both_ways else "forward")
    return getattr(layers, kind)(3, 3, depth, batch_first=True, bidirectional=both_ways)


def attention(name, heads=2):
    if name == "tensorflow":
        return nn(name).MultiHeadAttention(heads, 4 // heads)
    return (
        nn(name).MultiHeadAttention(4, heads)
        if name == "paddle"
        else nn(name).MultiheadAttention(4, heads, batch_first=True)
    )


def cnn(name):
    """For (2, 5, 6) images. Its second dense layer is square."""
    framework = frameworks.load(name)
    return framework.sequential(
        convolution(name, 2, 2, 3, bias=False),
        batch_norm(name, 3),
        framework.tanh_layer(),
        nn(name).Flatten(),
        dense(name, 48, 4),
        framework.tanh_layer(),
        dense(name, 4, 4),
    )


def _either(name, *classes):
    return next(getattr(nn(name), each) for each in classes if hasattr(nn(name), each))


def as_input(name, array, is_map):
    return np.moveaxis(array, 1, -1) if is_map and name == "tensorflow" else array


def output(name, model, array, is_map=False, copies=1):
    """In evaluation mode. The first call builds a Keras model."""
    framework = frameworks.load(name)
    inputs = [
        framework.tensor(as_input(name, array, is_map), "int64" if array.dtype.kind == "i" else "float32")
    ] * copies
    if name != "tensorflow":
        framework.set_training(model, False)
    result = model(*inputs)
    result = framework.numpy(result[0] if isinstance(result, tuple) else result)
    return np.moveaxis(result, -1, 1) if is_map and name == "tensorflow" else result


def randomise(name, model, seed):
    """Every weight and statistic, since many start as zeros or ones, which would hide a mix-up."""
    framework, random = frameworks.load(name), np.random.default_rng(seed)
    if name == "torch":
        tensors = list(model.state_dict(keep_vars=True).items())
    elif name == "tensorflow":
        tensors = [(weight.name, weight) for weight in model.weights]
    else:
        tensors = list(model.named_parameters() if name == "paddle" else model.parameters_and_names())
    for key, tensor in tensors:
        values = random.uniform(*(0.5, 1.5) if "var" in key else (-0.5, 0.5), tuple(tensor.shape))
        if "num_batches" not in key:
            framework.overwrite(tensor, values)
    return model
