"""What an optimizer cannot update correctly, it refuses."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from unistep import InvalidTypeError, InvalidValueError
from unistep.clipping import AdaptiveClip
from unistep.optimizers import SGD, Adafactor, AdamW, Group, Muon, Optimizer
from unistep.schedules import Join
from unistep.transforms import Centralize

TRANSPOSING = pytest.mark.on("tensorflow", "paddle", "jax")


@pytest.mark.on("torch", "paddle")
def test_a_tensor_that_is_not_a_leaf(framework, engine):
    leaf, grad, optimizer = framework.weight([1]), framework.tensor([1]), SGD(lr=1, engine=engine)
    computed = leaf * 1
    with pytest.raises(InvalidValueError, match="not a leaf"):
        optimizer.apply_gradients([(grad, leaf), (grad, computed)])
    assert framework.numpy(leaf) == framework.numpy(computed) == 1
    detached = computed.detach()
    optimizer.apply_gradients([(grad, detached)])
    assert framework.numpy(detached) == 0


@pytest.mark.on("torch")
def test_a_tensor_that_stops_being_a_leaf(framework):
    weight, grad, optimizer = framework.tensor([1]), framework.tensor([1]), SGD()
    optimizer.apply_gradients([(grad, weight)])
    weight.mul_(framework.weight([2]))
    with pytest.raises(InvalidValueError, match="not a leaf"):
        optimizer.apply_gradients([(grad, weight)])


def native_schedules(framework):
    if framework.name == "tensorflow":
        import keras

        return [keras.optimizers.schedules.CosineDecay(0.1, 10)]
    if framework.name == "paddle":
        schedules = framework.library.optimizer.lr
        return [schedules.StepDecay(0.1, 10), schedules.ReduceOnPlateau(0.1)]
    if framework.name == "torch":
        optim = framework.library.optim
        native = optim.SGD([framework.weight([0])])
        return [optim.lr_scheduler.StepLR(native, 10), optim.lr_scheduler.ReduceLROnPlateau(native)]
    from mindspore import nn
    from mindspore.experimental import optim

    native = optim.SGD([framework.weight([0])], 0.1)
    schedules = optim.lr_scheduler
    return [nn.CosineDecayLR(0.0, 0.1, 10), schedules.StepLR(native, 10), schedules.ReduceLROnPlateau(native)]


@pytest.mark.on("torch", "tensorflow", "paddle", "mindspore")
def test_a_frameworks_scheduler_as_the_rate(framework):
    for schedule in native_schedules(framework):
        for use in (
            SGD,
            lambda lr: setattr(SGD(), "lr", lr),
            lambda lr: Group("*", lr=lr),
            lambda lr: setattr(Group("*"), "lr", lr),
            lambda lr: Join([0.1, lr], [5]),
        ):
            with pytest.raises(InvalidTypeError, match="from_native"):
                use(schedule)


class ByFanIn(Optimizer):
    def update(self, weight, grad, state):
        return weight - grad / math.sqrt(weight.shape[-1])


def dense(framework):
    """The layer, its matrix, and a gradient for that."""
    layer = framework.dense(np.ones((32, 8)), np.zeros(32))
    weight = next(weight for weight in unistep.trainable_weights(layer) if len(weight.shape) == 2)
    return layer, weight, framework.tensor(np.random.default_rng(0).normal(size=tuple(weight.shape)))


@TRANSPOSING
@pytest.mark.parametrize(
    "make", [Muon, Adafactor, ByFanIn, lambda: SGD(grad_clip=AdaptiveClip(0.1)), lambda: SGD(transforms=[Centralize()])]
)
def test_a_layers_weight_must_be_bound_where_its_layout_matters(framework, make):
    layer, weight, grad = dense(framework)
    for optimizer in (make(), make().bind({"kernel": weight})):
        for _ in range(2):
            with pytest.raises(InvalidValueError, match=r"optimizer\.bind\(net\)"):
                optimizer.apply_gradients([(grad, weight)])
    assert_array_equal(framework.numpy(weight), 1)
    if make is ByFanIn:
        optimizer.bind(layer).apply_gradients([(grad, weight)])
        assert_allclose(framework.numpy(weight), 1 - framework.numpy(grad) / math.sqrt(8), atol=1e-6)


@TRANSPOSING
def test_nothing_need_be_bound_where_no_layout_matters(framework):
    _layer, weight, grad = dense(framework)
    bare = framework.weight(np.zeros((8, 32)))
    AdamW(lr=1, eps=1e-12, weight_decay=0, groups=[Group.no_decay(optional=True)]).apply_gradients([(grad, weight)])
    ByFanIn().apply_gradients([(grad, bare)])
    assert_allclose(framework.numpy(weight), 1 - np.sign(framework.numpy(grad)), atol=1e-6)
    assert_allclose(framework.numpy(bare), -framework.numpy(grad) / math.sqrt(32), atol=1e-6)


@TRANSPOSING
def test_a_clip_by_itself_refuses_a_layers_layout(framework):
    _layer, weight, grad = dense(framework)
    with pytest.raises(InvalidValueError, match="bind"):
        AdaptiveClip(0.1)(grad, weight)


@pytest.mark.on("mindspore")
def test_mindspores_convolution_along_one_axis(framework):
    from mindspore import nn

    layer = nn.Conv1d(2, 4, 3)
    with pytest.raises(InvalidValueError, match="bind"):
        Adafactor().apply_gradients([(framework.tensor(np.ones(layer.weight.shape)), layer.weight)])


@pytest.mark.on("torch")
def test_no_decay_must_be_told_of_a_norm_with_two_axes(framework):
    norm = framework.library.nn.LayerNorm((2, 2))
    pairs = [(framework.tensor(np.zeros((2, 2))), norm.weight), (framework.tensor([0]), framework.weight([1]))]
    with pytest.raises(InvalidValueError, match=r"would miss 'weight_0'.*LayerNorm.*bind"):
        AdamW(groups=[Group.no_decay()]).apply_gradients(pairs)


@pytest.mark.on("jax")
def test_as_optax_must_be_given_the_model_where_a_layout_matters(framework):
    from flax import nnx

    from unistep.backends.jax import as_optax

    params = nnx.state(dense(framework)[0])
    with pytest.raises(InvalidValueError, match=r"'kernel'.*as_optax\(optimizer, model\)"):
        as_optax(Muon()).init(params)
    assert set(as_optax(AdamW()).init(params).weights) == {"kernel", "bias"}
