"""Flax's layers against torch's, whose layouts are the standard; and one run on every backend."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import frameworks, reference
from tests.porting import layers
from tests.steps import small
from unistep import CheckpointError, Model, TrainOneStep, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import Adafactor, AdamW
from unistep.porting import FeatureMap
from unistep.schedules import WarmupCosine

pytestmark = [pytest.mark.across, pytest.mark.filterwarnings("ignore:The run will not go on exactly")]


@pytest.fixture
def nnx():
    return importlib.import_module("flax.nnx")


def data(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def flax(name, *args, **kwargs):
    """A layer whose weights are still to be filled in. Drawing them would compile for each shape."""
    nnx = importlib.import_module("flax.nnx")
    return nnx.eval_shape(lambda: getattr(nnx, name)(*args, **kwargs, rngs=nnx.Rngs(0)))


def randomise(nnx, model):
    random, jax = np.random.default_rng(1), frameworks.load("jax")
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            variable.set_value(
                jax.tensor(random.uniform(*(0.5, 1.5) if "var" in path else (-0.5, 0.5), variable.shape))
            )
    return model


def output(nnx, model, array, is_map=False, copies=1):
    model.eval()
    result = nnx.jit(lambda model, x: model(*[x] * copies))(model, np.moveaxis(array, 1, -1) if is_map else array)
    return np.moveaxis(result, -1, 1) if is_map and result.ndim > 2 else np.array(result)


def carry(source, target, path, **options):
    Model(source).save_weights(path)
    Model(target).load_weights(path, **options)


def check_both_ways(nnx, path, other, theirs, ours, inputs, there=None, back=None, **calling):
    def assert_alike():
        expected = layers.output(other, theirs, inputs, **calling)
        assert_allclose(output(nnx, ours, inputs, **calling), expected, rtol=1e-5, atol=1e-5)

    layers.output(other, theirs, inputs, **calling)
    carry(randomise(nnx, ours), theirs, path, **back or {})
    assert_alike()
    carry(layers.randomise(other, theirs, 0), ours, path, **there or {})
    assert_alike()


def maps(dimensions, outputs=4, groups=1, transposed=False):
    window, options = (
        (2, 3, 2)[:dimensions],
        {"transpose_kernel": True} if transposed else {"feature_group_count": groups},
    )
    return (
        lambda: layers.convolution("torch", dimensions, 4, outputs, groups, transposed),
        lambda nnx: flax("ConvTranspose" if transposed else "Conv", 4, outputs, window, padding="VALID", **options),
        data(2, 4, *[4] * dimensions),
        {"is_map": True},
    )


def recurrent(kind, cell, both_ways=False):
    def make(nnx):
        directions = [nnx.RNN(flax(cell, 3, 3)) for _ in range(1 + both_ways)]
        return nnx.Bidirectional(*directions) if both_ways else directions[0]

    return lambda: layers.recurrent("torch", kind, both_ways=both_ways), make, data(2, 4, 3), {}


def simple(theirs, name, *args, inputs, calling=None, **kwargs):
    return theirs, lambda nnx: flax(name, *args, **kwargs), inputs, calling or {}


MAP = {"inputs": data(2, 4, 3, 3), "calling": {"is_map": True}}
LAYERS = {
    "square dense": simple(lambda: layers.dense("torch", 3, 3), "Linear", 3, 3, inputs=data(2, 3)),
    "embedding": simple(lambda: layers.nn("torch").Embedding(3, 3), "Embed", 3, 3, inputs=np.array([[2, 0, 1]])),
    **{f"conv {n}d": maps(n) for n in (1, 2, 3)},
    "depthwise": maps(2, outputs=8, groups=4),
    "transposed": maps(2, transposed=True),
    "batch norm": simple(lambda: layers.batch_norm("torch", 4), "BatchNorm", 4, **MAP),
    "group norm": simple(lambda: layers.group_norm("torch", 4), "GroupNorm", 4, 2, epsilon=1e-5, **MAP),
    "layer norm": simple(lambda: layers.layer_norm("torch", 3), "LayerNorm", 3, epsilon=1e-5, inputs=data(2, 3)),
    "PReLU": (lambda: layers.nn("torch").PReLU(), lambda nnx: nnx.PReLU(), data(2, 3), {}),
    "attention": simple(
        lambda: layers.attention("torch"),
        "MultiHeadAttention",
        2,
        4,
        decode=False,
        inputs=data(2, 3, 4),
        calling={"copies": 3},
    ),
    "LSTM": recurrent("LSTM", "LSTMCell"),
    "packed LSTM both ways": recurrent("LSTM", "OptimizedLSTMCell", both_ways=True),
    "RNN": recurrent("RNN", "SimpleCell"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_goes_to_torch_and_back(nnx, tmp_path, name):
    theirs, ours, inputs, calling = LAYERS[name]
    check_both_ways(nnx, tmp_path / "file", "torch", theirs(), ours(nnx), inputs, **calling)


def test_a_gru_has_no_hidden_bias(nnx, tmp_path):
    theirs, ours = layers.recurrent("torch", "GRU"), randomise(nnx, nnx.RNN(flax("GRUCell", 3, 3)))
    with pytest.raises(CheckpointError, match="'bias_hh_l0' has no counterpart"):
        carry(theirs, ours, tmp_path / "file")
    frameworks.load("torch").overwrite(theirs.bias_hh_l0, np.zeros(9))
    carry(theirs, ours, tmp_path / "file", mapping={"bias_hh_l0": None})
    assert_allclose(output(nnx, ours, data(2, 4, 3)), layers.output("torch", theirs, data(2, 4, 3)), atol=1e-5)


def test_a_mirrored_window_is_refused(nnx, tmp_path):
    ours = randomise(nnx, flax("ConvTranspose", 4, 4, (2, 3)))
    with pytest.raises(CheckpointError, match="transpose_kernel=False"):
        carry(layers.convolution("torch", 2, 4, 4, transposed=True), ours, tmp_path / "file")


def test_a_flattened_map_is_asked_about_only_between_channel_orders(nnx, tmp_path):
    tanh, path, images = frameworks.load("jax").tanh_layer(), tmp_path / "file", data(2, 2, 5, 6)
    first = flax("Conv", 2, 3, (2, 3), padding="VALID", use_bias=False), flax("BatchNorm", 3), tanh
    ours = nnx.Sequential(*first, lambda x: x.reshape(len(x), -1), flax("Linear", 48, 4), tanh, flax("Linear", 4, 4))
    with pytest.raises(CheckpointError, match="may be a flattened feature map"):
        carry(layers.cnn("torch"), randomise(nnx, ours), path)
    there, back = ({"mapping": {"4": FeatureMap(3, order)}} for order in ("last", "first"))
    expected = layers.output("torch", theirs := layers.cnn("torch"), images)
    carry(theirs, ours, path, **there)
    assert_allclose(output(nnx, ours, images, is_map=True), expected, atol=1e-5)
    carry(ours, fresh := layers.cnn("torch"), path, **back)
    assert_allclose(layers.output("torch", fresh, images), expected, atol=1e-5)
    keras_images = np.moveaxis(images, 1, -1)
    layers.output("tensorflow", keras := layers.cnn("tensorflow"), keras_images)
    carry(ours, keras, path)
    assert_allclose(layers.output("tensorflow", keras, keras_images), expected, atol=1e-5)


def train(step, numbers):
    for number in numbers:
        step(*reference.batch(number))


@pytest.mark.parametrize("other", frameworks.NAMES[1:])
def test_jax_reaches_the_same_weights_and_takes_over_a_run(tmp_path, other):
    def start(name):
        rate = WarmupCosine(0.02, warmup_steps=5, total_steps=50)
        return small.mlp(frameworks.load(name), AdamW(rate, weight_decay=0.1, grad_clip=ClipByGlobalNorm(0.5)))

    (theirs, their_weights), (ours, our_weights), (heir, inherited) = map(start, (other, "jax", "jax"))
    train(theirs, range(25))
    theirs.save(tmp_path / "run")
    heir.load(tmp_path / "run")
    for step, first in ((theirs, 25), (heir, 25), (ours, 0)):
        train(step, range(first, 50))
    assert reference.relative_error(reference.mlp_arrays(), their_weights()) > 0.1
    assert max(reference.relative_error(found(), their_weights()) for found in (our_weights, inherited)) < 1e-4


def test_a_rule_that_looks_at_shapes_sees_torchs(nnx, tmp_path):
    theirs, images = layers.convolution("torch", 2, 4, 4), data(2, 4, 4, 4)
    carry(theirs, ours := randomise(nnx, flax("Conv", 4, 4, (2, 3), padding="VALID")), tmp_path / "file")
    for model, inputs in ((theirs, images), (ours, np.moveaxis(images, 1, -1))):
        step = TrainOneStep(WithLoss(model, lambda y, _: (y**2).mean()), Adafactor(lr=0.1))
        for _ in range(3):
            step(inputs, None)
    assert_allclose(output(nnx, ours, images, True), layers.output("torch", theirs, images), atol=1e-5)
