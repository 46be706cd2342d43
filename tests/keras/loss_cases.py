"""Keras's losses and metrics on the framework that KERAS_BACKEND names. `test_losses.py` runs this once for each."""

import numpy as np
import pytest

from tests import processes
from unistep import (
    InvalidTypeError,
    InvalidValueError,
    Model,
    TrainOneStep,
    UnsupportedError,
    WithLoss,
    named_weights,
    to_numpy,
)
from unistep.metrics import F1, Accuracy, MeanAbsoluteError
from unistep.optimizers import SGD

with processes.without_keras_extras():
    import keras
    from keras.src.backend.common.masking import get_keras_mask

BACKEND = keras.backend.backend()
ON_TENSORFLOW = pytest.mark.skipif(BACKEND != "tensorflow", reason="It is about TensorFlow's own objects.")
COMPILES = BACKEND != "torch"  # By default.
COMPILE = pytest.mark.parametrize("compiled", [False, True] if BACKEND == "tensorflow" else [COMPILES])

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 6, 2)).astype("float32")
CLASSES, WEIGHTS = RANDOM.integers(0, 3, 6), RANDOM.uniform(0, 2, 6).astype("float32")
# A weight of 1 has the squared errors 1 and 9.
PAIR, ZEROS, FIRST_ONLY = np.float32([[1], [3]]), np.zeros((2, 1), "float32"), np.float32([1, 0])


def some(cases):
    """What does not depend on the framework runs in full on TensorFlow alone."""
    return cases if BACKEND == "tensorflow" else cases[2:3]


def unit(**options):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
    return keras.Sequential([keras.Input((1,)), layer])


def with_call(call):
    model = type("Net", (keras.Model,), {"call": call})()
    model.inner = unit()
    return model


def number(tensor):
    return float(to_numpy(tensor))


def squared(y_true, y_pred):
    return (y_true - y_pred) ** 2


@pytest.mark.parametrize(
    "call",
    some(
        [
            None,
            lambda self, x: self.inner(x),
            lambda self, x, mask=None: self.inner(x),
            lambda self, x, training=False, mask=None: self.inner(x),
        ]
    ),
)
def test_a_batchs_third_item_weighs_its_samples(call):
    net, batch = with_call(call) if call else unit(), (PAIR, ZEROS, FIRST_ONLY)
    for loss_fn in (keras.losses.MeanSquaredError(), keras.losses.mean_squared_error, squared):
        assert number(WithLoss(net, loss_fn)(*batch)) == 0.5
    assert number(WithLoss(net, squared)(PAIR, ZEROS, sample_weight=FIRST_ONLY)) == 0.5
    model = Model(net, keras.losses.MeanSquaredError(), SGD(0.1))
    named = {"x": PAIR, "label": ZEROS, "sample_weight": FIRST_ONLY}
    assert model.eval([batch])["loss"] == model.eval([named])["loss"] == 0.5
    assert model.train(1, [batch], verbose=False)["loss"] == [0.5]
    assert model.step.compilation.compiled == COMPILES
    for each in (model, Model(net)):
        np.testing.assert_allclose(each.predict([batch, named]), [[0.9], [2.7]] * 2, rtol=1e-6)


def test_a_network_keeps_the_further_items_that_it_has_arguments_for():
    mse, twice = keras.losses.MeanSquaredError(), np.full((2, 1), 2, "float32")
    for call in (lambda self, x, scale: self.inner(x) * scale, lambda self, x, scale=1.0: self.inner(x) * scale):
        with_loss = WithLoss(with_call(call), mse)
        assert number(with_loss(PAIR, ZEROS, twice)) == 20
        assert number(with_loss(PAIR, ZEROS, twice, FIRST_ONLY)) == 2
    masking = with_call(lambda self, x, mask=None: self.inner(x) * keras.ops.cast(mask, "float32"))
    second = np.array([[False], [True]])
    assert number(WithLoss(masking, mse)(PAIR, ZEROS, second)) == 4.5
    assert number(WithLoss(masking, mse)(PAIR, ZEROS, mask=twice)) == 20
    assert number(WithLoss(masking, lambda out, y: mse(y, out))(PAIR, ZEROS, twice)) == 20


@ON_TENSORFLOW
def test_a_tf_module_keeps_its_mode_and_takes_weights():
    import tensorflow as tf

    class Net(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(1.0)

        def __call__(self, x, training=False):
            return x * self.weight * (1 + training)

    step = TrainOneStep(WithLoss(Net(), keras.losses.MeanSquaredError()), SGD(0.0), compile=False)
    assert [step(PAIR, ZEROS, False), step(PAIR, ZEROS, FIRST_ONLY)] == [5, 2]


def test_a_plain_function_gets_the_weights_or_refuses_them():
    def weighted(output, label, sample_weight):
        return keras.ops.sum(squared(label, output)[:, 0] * sample_weight)

    assert number(WithLoss(unit(), weighted)(PAIR, ZEROS, FIRST_ONLY)) == 1
    with pytest.raises(InvalidTypeError, match="argument named sample_weight"):
        WithLoss(unit(), lambda output, label: keras.ops.mean(output))(PAIR, ZEROS, FIRST_ONLY)


def test_a_label_without_its_last_axis_is_not_broadcast():
    assert number(WithLoss(unit(), squared)(PAIR, PAIR[:, 0])) == 0


def two_heads(as_dict):
    keras.utils.set_random_seed(0)
    data = keras.Input((2,))
    hidden = keras.layers.Dense(4, "tanh", kernel_regularizer="l2")(data)
    place, kind = keras.layers.Dense(2, name="place")(hidden), keras.layers.Dense(3, "softmax", name="kind")(hidden)
    return keras.Model(data, {"place": place, "kind": kind} if as_dict else [place, kind])


SPARSE, BY_NAME = "sparse_categorical_crossentropy", {"place": Y, "kind": CLASSES}


@pytest.mark.parametrize(
    ("as_dict", "losses", "label", "weights"),
    some(
        [
            (False, ["mse", SPARSE], [Y, CLASSES], [WEIGHTS, WEIGHTS[::-1]]),
            (False, {"kind": SPARSE, "place": "mae"}, BY_NAME, WEIGHTS),
            (True, {"place": "huber", "kind": SPARSE}, BY_NAME, {"place": WEIGHTS, "kind": WEIGHTS**2}),
            (True, {"kind": SPARSE}, BY_NAME, None),
            (False, [None, SPARSE], [Y, CLASSES], None),
            (False, "one", [Y, np.eye(3, dtype="float32")[CLASSES]], WEIGHTS),
        ]
    ),
)
def test_several_outputs_train_as_in_keras(as_dict, losses, label, weights):
    losses = keras.losses.MeanSquaredError() if losses == "one" else losses
    ours, theirs = two_heads(as_dict), two_heads(as_dict)
    theirs.compile(keras.optimizers.SGD(0.1), losses, run_eagerly=True)
    expected = theirs.train_on_batch(X, label, weights, return_dict=True)["loss"]
    model = Model(ours, losses, SGD(0.1))
    assert model.eval([(X, label, weights)])["loss"] == pytest.approx(expected, rel=1e-5)
    assert model.step(X, label, weights) == pytest.approx(expected, rel=1e-5)
    assert model.step.compilation.compiled == COMPILES
    for found, wanted in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("losses", "batch", "message"),
    [
        ({"plaice": "mse"}, [BY_NAME], "has the keys .'plaice'., and the model's outputs are .'place', 'kind'."),
        (["mse"] * 3, [BY_NAME], "There are 3 losses"),
        (["mse", SPARSE], [Y], "there is one label"),
        (["mse", SPARSE], [{"place": Y}], "'kind' has a loss and no label"),
        (["mse", SPARSE], [BY_NAME, {"plaice": WEIGHTS}], "The sample weights have the keys"),
        (["mse", "nothing"], [BY_NAME], "not the name of a Keras loss"),
        ([None, None], [BY_NAME], "no loss for any output"),
        (["mse", lambda output, label: output], [BY_NAME], "which tells their order"),
    ],
)
def test_losses_that_do_not_fit_the_outputs(losses, batch, message):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=message):
        WithLoss(two_heads(False), losses)(X, *batch)


def regularized():
    """On PAIR its data loss is 5, its weight's penalty 0.5 and its activity's 1. The gradients are 10, 1 and 1."""
    net = unit(kernel_regularizer=keras.regularizers.L2(0.5), activity_regularizer=keras.regularizers.L1(0.5))
    net.compile(loss="mse")
    return net


def adding(net):
    mse = keras.losses.MeanSquaredError()

    class Reports(WithLoss):
        def forward(self, data, label):
            return self.loss_fn(self.backbone_network(data), label), sum(net.losses)

    class Adds(WithLoss):
        def forward(self, data, label):
            return self.loss_fn(self.backbone_network(data), label) + sum(net.losses), sum(net.losses)

    return {
        "compute_loss": WithLoss(net, lambda out, y: net.compute_loss(y=y, y_pred=out)),
        "the method itself": WithLoss(net, net.compute_loss),
        "model.losses": WithLoss(net, lambda out, y: mse(y, out) + keras.ops.sum(net.losses)),
        "a layer's losses": WithLoss(net, lambda out, y: mse(y, out) + net.layers[0].losses[-1]),
        "adds": Adds(net, mse),
        "reports": Reports(net, mse),
    }


@COMPILE
@pytest.mark.parametrize(
    "way", ["compute_loss", "the method itself", "model.losses", "a layer's losses", "adds", "reports"]
)
def test_regularizers_count_once(way, compiled):
    net, has_aux = regularized(), way in ("adds", "reports")
    with_loss = adding(net)[way]
    direct = with_loss(PAIR, ZEROS)
    assert number(direct[0] if has_aux else direct) == 6.5
    assert Model(with_loss, **({"has_aux": True} if has_aux else {})).eval([(PAIR, ZEROS)])["loss"] == 6.5
    result = TrainOneStep(with_loss, SGD(0.01), has_aux=has_aux, compile=compiled)(PAIR, ZEROS)
    assert (result[0] if has_aux else result) == 6.5
    assert not has_aux or number(result[1]) == 1.5
    assert net.get_weights()[0].item() == pytest.approx(0.88)


def test_a_function_round_a_with_loss_has_its_regularizers_once():
    net = regularized()
    with_loss = WithLoss(net, lambda out, y: net.compute_loss(y=y, y_pred=out))
    step = TrainOneStep(lambda x, y: (with_loss(x, y), x), SGD(0.01), named_weights(net), has_aux=True, compile=False)
    assert step(PAIR, ZEROS)[0] == 6.5
    assert net.get_weights()[0].item() == pytest.approx(0.88)


def test_a_sum_over_micro_batches_has_a_regularizer_once():
    net = unit(kernel_regularizer=keras.regularizers.L2(0.5))
    net.compile(loss=keras.losses.MeanSquaredError(reduction="sum"))
    step = TrainOneStep(WithLoss(net, net.compute_loss), SGD(0.01), accumulate=2, loss_reduction="sum", compile=False)
    step(PAIR[:1], ZEROS[:1])
    step(PAIR[1:], ZEROS[1:])
    assert net.get_weights()[0].item() == pytest.approx(1 - 0.01 * (2 + 18 + 1))


@ON_TENSORFLOW
def test_losses_that_are_read_in_a_graph_of_the_users_are_refused():
    import tensorflow as tf

    net = unit(kernel_regularizer="l2")
    loss_fn = tf.function(lambda out, y: keras.ops.mean(out) + sum(net.losses), autograph=False)
    with pytest.raises(UnsupportedError, match=r"Remove that tf\.function"):
        WithLoss(net, loss_fn)(PAIR, ZEROS)


def classifier(forward):
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
    kind = type(
        "Custom", (WithLoss,), {"forward": lambda self, x, y: forward(self.loss_fn, self.backbone_network(x), y)}
    )
    return kind(net, keras.losses.CategoricalCrossentropy()), -np.log(to_numpy(net(X))[range(6), CLASSES])


ONE_HOT = np.eye(3, dtype="float32")[CLASSES]


@pytest.mark.parametrize(
    ("forward", "weights"),
    some(
        [
            (lambda loss, out, y: loss(out, y), 1),
            (lambda loss, out, y: loss(out * 1, y * 1), 1),
            (lambda loss, out, y: loss(y_true=y, y_pred=out), 1),
            (lambda loss, out, y: loss(label=y, output=out), 1),
            (lambda loss, out, y: loss(out, y, WEIGHTS), WEIGHTS),
            (lambda loss, out, y: loss(y_pred=out, y_true=y, sample_weight=WEIGHTS), WEIGHTS),
        ]
    ),
)
def test_a_subclass_calls_a_keras_loss(forward, weights):
    with_loss, each = classifier(forward)
    expected = pytest.approx((each * weights).mean(), rel=1e-5)
    assert number(with_loss(X, ONE_HOT)) == expected
    assert TrainOneStep(with_loss, SGD(0.1))(X, ONE_HOT) == expected


@pytest.mark.parametrize("compiled", ["auto", False, True] if COMPILES else [False])
def test_a_call_in_keras_order_raises(compiled):
    for forward in (lambda loss, out, y: loss(y * 1, out * 1), lambda loss, out, y: loss(y, out, WEIGHTS)):
        with_loss, _ = classifier(forward)
        with pytest.raises(InvalidValueError, match="has the label first"):
            TrainOneStep(with_loss, SGD(0.1), compile=compiled)(X, ONE_HOT)
    with pytest.raises(InvalidValueError, match="has the label first"):
        with_loss(X, ONE_HOT)
    with pytest.raises(InvalidTypeError, match="name both"):
        with_loss.loss_fn(ONE_HOT, y_pred=ONE_HOT)


LENGTHS = np.array([1, 2, 2, 6, 5, 6, 3, 4])
REAL = np.arange(6) < LENGTHS[:, None]
TOKENS, TAGS = np.random.default_rng(0).integers(1, 7, (2, 8, 6)) * REAL
TAGS %= 3


def tagger(*head):
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(7, 4, mask_zero=True)
    net = keras.Sequential([keras.Input((None,), dtype="int64"), embedding, *head])
    embedding.set_weights([np.random.default_rng(1).normal(size=(7, 4))])
    return net


def trimmed(*arrays, cuts):
    """Batches that are each padded to their own longest sequence."""
    rows = np.split(np.arange(len(LENGTHS)), cuts)
    return [tuple(array[each, : LENGTHS[each].max()] for array in arrays) for each in rows]


class Seen:
    """Counts the tokens that an output's mask lets through."""

    def reset(self):
        self.count = 0

    def update(self, output, label):
        self.count += int(to_numpy(get_keras_mask(output)).sum())

    def result(self):
        return self.count


@COMPILE
def test_padding_does_not_count(compiled):
    from sklearn.metrics import f1_score

    net = tagger(keras.layers.Dense(3, "softmax"))
    guesses = to_numpy(net(TOKENS)).argmax(-1)
    right = (guesses == TAGS)[REAL].mean()
    assert abs(right - (guesses == TAGS).mean()) > 0.05
    metrics = {"ours": Accuracy(), "object": keras.metrics.SparseCategoricalAccuracy()}
    metrics |= {"function": keras.metrics.sparse_categorical_accuracy}
    metrics["whole batch"] = lambda out, y: (to_numpy(out).argmax(-1) == to_numpy(y))[
        to_numpy(get_keras_mask(out))
    ].mean()
    expected = dict.fromkeys(metrics, right) | {"seen": REAL.sum()}
    expected["f1"] = f1_score(TAGS[REAL], guesses[REAL], average="macro")
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model = Model(net, loss, SGD(0.0), metrics | {"f1": F1(), "seen": Seen()}, compile=compiled)
    # Sample weights are for the loss, as with the `metrics` of Keras's `compile`.
    weighted = trimmed(TOKENS, TAGS, np.float32(np.arange(8)[:, None] > 2) * np.ones(6), cuts=[3])
    (row,) = model.train(1, trimmed(TOKENS, TAGS, cuts=[3]), weighted, verbose=False).rows
    assert model.step.compilation.compiled == compiled
    for prefix in ("", "val_"):
        assert {name: row[prefix + name] for name in expected} == pytest.approx(expected)


def test_padding_needs_no_valid_label_and_has_no_error():
    net = tagger(keras.layers.Dense(3, "softmax"))
    scores, one_hot = to_numpy(net(TOKENS)), np.eye(3)[TAGS] * REAL[..., None]
    found = Model(net, keras.losses.CategoricalCrossentropy(), metrics=[Accuracy(), MeanAbsoluteError()])
    found = found.eval(trimmed(TOKENS, one_hot, cuts=[2, 5]))
    assert found["accuracy"] == pytest.approx((scores.argmax(-1) == TAGS)[REAL].mean())
    assert found["mae"] == pytest.approx(np.abs(scores - one_hot)[REAL].mean())
    alone = Accuracy()
    alone.update(net(TOKENS), one_hot)
    assert alone.result() == found["accuracy"]
    ignoring = Model(net, keras.losses.SparseCategoricalCrossentropy(ignore_class=2), metrics=Accuracy())
    expected = (scores.argmax(-1) == TAGS)[REAL & (TAGS != 2)].mean()
    assert ignoring.eval([(TOKENS, TAGS)])["accuracy"] == pytest.approx(expected)


def test_a_compiled_steps_aux_keeps_its_masks():
    class WithScores(WithLoss):
        def forward(self, data, label):
            scores = self.backbone_network(data)
            return self.loss_fn(scores, label), {"label": label, "scores": scores}

    with_loss = WithScores(tagger(keras.layers.Dense(3)), keras.losses.SparseCategoricalCrossentropy(True))
    _, aux = TrainOneStep(with_loss, SGD(0.1), has_aux=True, compile=COMPILES)(TOKENS, TAGS)
    np.testing.assert_array_equal(to_numpy(get_keras_mask(aux["scores"])), REAL)
    assert get_keras_mask(aux["label"]) is None
