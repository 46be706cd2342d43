"""A kind of model that unistep does not understand is refused at every door, and so is a model that holds one."""

import numpy as np
import pytest

import unistep
from tests import processes
from unistep import Model, TrainOneStep, UnsupportedError, WithGrad, WithLoss
from unistep.optimizers import SGD

X = np.ones((2, 2), "float32")


def loss_fn(output, label):
    return output[0, 0]


def assert_refused(model, match):
    for door in (
        lambda: TrainOneStep(WithLoss(model, loss_fn), SGD())(X, X),
        lambda: TrainOneStep(WithLoss(model, loss_fn), SGD(), compile=False)(X, X),
        lambda: WithGrad(model, loss_fn)(X, X),
        lambda: Model(model).predict(X),
        lambda: SGD().bind(model),
        lambda: unistep.trainable_weights(model),
    ):
        with pytest.raises(UnsupportedError, match=match):
            door()


@pytest.mark.on("tensorflow")
def test_on_tensorflow(framework):
    import keras
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(2, kernel_regularizer="l2")])
    model(framework.library.constant(X))

    def holder(base):
        method = "call" if base is keras.Layer else "__call__"
        found = type("Holder", (base,), {method: lambda self, x: self.inner(x)})()
        found.inner = model
        return found

    for each in (model, holder(keras.Layer), holder(framework.library.Module)):
        assert_refused(each, "tf_keras")
    with pytest.raises(UnsupportedError, match="tf_keras"):
        TrainOneStep(lambda x: model(x)[0, 0], SGD(), model.trainable_variables)(X)


@pytest.mark.on("tensorflow")
def test_a_sonnet_module_is_a_tf_module_like_any_other(framework):
    import sonnet

    model = sonnet.Linear(2, w_init=sonnet.initializers.Ones())
    TrainOneStep(WithLoss(model, loss_fn), SGD(0.25))(X, X)
    assert model.w.numpy().tolist() == [[0.75, 1], [0.75, 1]]


@pytest.mark.on("jax")
def test_on_jax(framework):
    import equinox
    import haiku
    import jax
    from flax import linen, nnx

    layer = equinox.nn.Linear(2, 2, key=jax.random.key(0))
    assert_refused(layer, "Equinox.*as_optax")
    holder = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    holder.inner = nnx.data(layer)
    assert_refused(holder, "holds 'inner', .* of Equinox")
    assert_refused(linen.Dense(2), "Flax Linen.*ToNNX")
    assert_refused(linen.Dense(2).apply, "Flax Linen")
    assert_refused(haiku.transform(lambda x: haiku.Linear(2)(x)), "Haiku")


@pytest.mark.on("jax")
@pytest.mark.long("jax")
def test_a_linen_model_trains_through_the_bridge_that_the_error_names(framework):
    from flax import linen, nnx

    model = nnx.bridge.ToNNX(linen.Dense(1, kernel_init=linen.initializers.ones), rngs=nnx.Rngs(0)).lazy_init(X)
    step = TrainOneStep(WithLoss(model, loss_fn), SGD(0.5))
    assert [step(X, X), step(X, X)] == [2, 0.5]


KERAS_AND_FLAX = """
import keras, numpy as np, pytest, unistep
from flax import nnx

flax_layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
keras_layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer="l1")
outer = keras.Layer()
outer.inner = flax_layer
for model, match in ((nnx.Sequential(keras_layer), "of Keras"), (outer, "of Flax NNX")):
    with pytest.raises(unistep.UnsupportedError, match=match):
        unistep.trainable_weights(model)


class Both(unistep.WithLoss):
    def forward(self, x):
        return self.backbone_network(self.other(x)).sum()


both = Both(keras_layer, None)
both.other = flax_layer
unistep.TrainOneStep(both, unistep.optimizers.SGD(1.0))(np.full((1, 1), 2.0))
print(f"{keras_layer.kernel.numpy().item():.2f} {flax_layer.kernel[0, 0]:.2f}")
"""


@pytest.mark.on("jax")
def test_keras_and_flax_train_side_by_side_but_not_inside_each_other(framework):
    assert processes.output("-c", KERAS_AND_FLAX, KERAS_BACKEND="jax") == "-1.01 -1.00"


@pytest.mark.on("jax")
@pytest.mark.long("jax")
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KERAS_BACKEND": "numpy"}, "Keras is running on numpy"),
        ({"KERAS_BACKEND": "jax", "KERAS_NNX_ENABLED": "true"}, "With KERAS_NNX_ENABLED"),
    ],
)
def test_other_ways_to_run_keras(framework, variables, message):
    script = "import keras, unistep; unistep.trainable_weights(keras.layers.Dense(1))"
    assert f"UnsupportedError: {message}" in processes.run("-c", script, **variables).stderr
