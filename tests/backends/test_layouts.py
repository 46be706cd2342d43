"""A rule sees each layer's weight as torch holds it.

The oracle is the layer's own output: the weight as a rule saw it, put into NumPy's version of torch's operation,
must give the same result. A rule that copies the weight into its state shows what it saw.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import reference
from unistep import TrainOneStep, WithLoss, maths
from unistep.clipping import AdaptiveClip
from unistep.optimizers import SGD, Optimizer
from unistep.transforms import Centralize, GradientNoise


class Spy(Optimizer):
    def init(self, weight, state):
        state.seen = maths.zeros((1, *weight.shape))
        state.copy = weight

    def update(self, weight, grad, state):
        state.seen = weight.reshape(1, *weight.shape)
        return weight


def as_seen(framework, layer):
    """Gives the layer random weights, and returns them as a rule sees them."""
    weights, random = unistep.trainable_weights(layer), np.random.default_rng(0)
    for weight in weights:
        framework.overwrite(weight, random.normal(size=tuple(weight.shape)).astype("float32"))
    before = [framework.numpy(weight) for weight in weights]
    spy = Spy().bind(layer)
    spy.apply_gradients([(framework.tensor(np.zeros(weight.shape)), weight) for weight in weights])
    states = [entry["state"] for entry in spy.state_dict()["weights"].values()]
    for state, weight, start in zip(states, weights, before, strict=True):
        assert_array_equal(state["copy"], state["seen"][0])  # state_dict() is in torch's layout too.
        assert_array_equal(framework.numpy(weight), start)
    return [state["seen"][0] for state in states]


def convolve(x, kernel, groups=1):
    """torch's convolution of one (channels, *space) input with an (outputs, inputs / groups, *window) kernel."""
    space = tuple(range(1, x.ndim))
    windows = np.split(np.lib.stride_tricks.sliding_window_view(x, kernel.shape[2:], space), groups)
    axes = (range(1, kernel.ndim), [0, *(axis + len(space) for axis in space)])
    return np.concatenate([np.tensordot(*pair, axes) for pair in zip(np.split(kernel, groups), windows, strict=True)])


def convolve_transposed(x, kernel):
    """torch's transposed convolution, with an (inputs, outputs, *window) kernel."""
    padded = np.pad(x, [(0, 0), *((size - 1, size - 1) for size in kernel.shape[2:])])
    return convolve(padded, np.flip(kernel, range(2, kernel.ndim)).swapaxes(0, 1))


def make_convolution(framework, dimensions, kind, inputs, outputs, window):
    groups = {"grouped": 2, "depthwise": inputs}.get(kind, 1)
    transposed = "Transpose" if kind == "transposed" else ""
    if framework.name == "tensorflow":
        from keras import layers

        if kind == "depthwise":
            layer = getattr(layers, f"DepthwiseConv{dimensions}D")(window, depth_multiplier=2, use_bias=False)
        else:
            options = {} if transposed else {"groups": groups}
            layer = getattr(layers, f"Conv{dimensions}D{transposed}")(outputs, window, use_bias=False, **options)
        layer.build((None, *[5] * dimensions, inputs))
        return layer
    if framework.name == "mindspore":
        from mindspore import nn

        size = window[0] if dimensions == 1 else window
        return getattr(nn, f"Conv{dimensions}d{transposed}")(inputs, outputs, size, pad_mode="valid", group=groups)
    nn = framework.library.nn
    if framework.name == "paddle":
        return getattr(nn, f"Conv{dimensions}D{transposed}")(inputs, outputs, window, groups=groups, bias_attr=False)
    return getattr(nn, f"Conv{transposed}{dimensions}d")(inputs, outputs, window, groups=groups, bias=False)


@pytest.mark.parametrize(
    ("dimensions", "kind"),
    [*itertools.product((1, 2), ("plain", "grouped", "depthwise", "transposed")), (3, "plain"), (3, "transposed")],
)
def test_convolutions(autodiff, dimensions, kind):
    inputs, outputs, window = 4, 8 if kind == "depthwise" else 4, (2, 3, 2)[:dimensions]
    layer = make_convolution(autodiff, dimensions, kind, inputs, outputs, window)
    (kernel,) = as_seen(autodiff, layer)
    x = np.random.default_rng(1).normal(size=(inputs, *[5] * dimensions))
    if autodiff.name == "tensorflow":
        output = np.moveaxis(autodiff.numpy(layer(autodiff.tensor(np.moveaxis(x, 0, -1)[None])))[0], -1, 0)
    else:
        output = autodiff.numpy(layer(autodiff.tensor(x[None])))[0]
    expected = (
        convolve_transposed(x, kernel) if kind == "transposed" else convolve(x, kernel, inputs // kernel.shape[1])
    )
    assert_allclose(output, expected, atol=1e-4)


def test_a_square_dense_layer_and_an_embedding(autodiff):
    dense, x = autodiff.dense(np.zeros((3, 3)), np.zeros(3)), np.eye(3)
    matrix, bias = as_seen(autodiff, dense)
    assert_allclose(autodiff.numpy(dense(autodiff.tensor(x))), x @ matrix.T + bias, atol=1e-6)
    embedding = autodiff.embedding(np.zeros((3, 3)))
    (table,) = as_seen(autodiff, embedding)
    assert_array_equal(autodiff.numpy(embedding(autodiff.tensor([2, 0], "int64"))), table[[2, 0]])


@pytest.mark.on("tensorflow")
def test_keras_layers_with_several_kernels(autodiff):
    from keras import layers

    random = np.random.default_rng(1)
    separable, x = layers.SeparableConv1D(5, 2, depth_multiplier=2, use_bias=False), random.normal(size=(1, 4, 3))
    separable.build(x.shape)
    depthwise, pointwise = as_seen(autodiff, separable)
    assert_allclose(separable(x)[0], convolve(convolve(x[0].T, depthwise, 3), pointwise).T, atol=1e-5)

    by_head = layers.EinsumDense("abc,cde->abde", (None, 2, 4), bias_axes="de")
    by_head.build(x.shape)
    matrix, bias = as_seen(autodiff, by_head)
    assert_allclose(np.reshape(by_head(x), (1, 4, 8)), x @ matrix.T + bias, atol=1e-5)

    for layer, shapes in ((layers.LSTM(5), [(20, 3), (20, 5), (20,)]), (layers.GRU(5), [(15, 3), (15, 5), (30,)])):
        layer.build(x.shape)
        assert [weight.shape for weight in as_seen(autodiff, layer)] == shapes
    layer = layers.ConvLSTM1D(5, 2)
    layer.build((1, 4, 6, 3))
    assert [weight.shape for weight in as_seen(autodiff, layer)] == [(20, 3, 2), (20, 5, 2), (20,)]


def test_shape_dependent_transforms_train_a_model_as_they_train_torchs_arrays(autodiff):
    def make():
        return SGD(0.1, momentum=0.5, grad_clip=AdaptiveClip(0.2), transforms=[Centralize(), GradientNoise(0.01)])

    sizes = (4, 4, 4)
    arrays = reference.mlp_arrays(sizes=sizes)
    model = autodiff.mlp(arrays)
    step = TrainOneStep(WithLoss(model, autodiff.mse), make())
    plain = TrainOneStep(lambda *batch: reference.mlp_loss_and_grads(arrays, *batch), make(), arrays)
    for number in range(5):
        for each in (step, plain):
            each(*reference.batch(number, sizes=sizes))
    layers = getattr(model, "layers", model)
    assert reference.relative_error(autodiff.dense_arrays(layers[0]) + autodiff.dense_arrays(layers[2]), arrays) < 1e-5
