"""Checkpoints across frameworks. The oracle is each framework's own output."""

import itertools
import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import frameworks, reference
from tests.porting import layers
from tests.porting.layers import NAMES, convolution, dense, nn, output, randomise, recurrent
from tests.steps import small
from unistep import CheckpointError, Model, TrainOneStep, UnistepWarning, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adafactor, Adam, AdamW
from unistep.porting import FeatureMap, register_layout
from unistep.schedules import CosineAnnealingDecay

pytestmark = [pytest.mark.across, pytest.mark.filterwarnings("ignore:The run will not go on exactly")]


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


IMAGES = data(2, 2, 5, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def save_weights(model, path):
    Model(model).save_weights(path)


def load_weights(model, path, **options):
    return Model(model).load_weights(path, **options)


def check_pairs(path, make, inputs, names=NAMES, options=None, **calling):
    models = {name: make(name) for name in names}
    for name, model in models.items():
        output(name, model, inputs, **calling)
    for seed, source in enumerate(names):
        expected = output(source, randomise(source, models[source], seed), inputs, **calling)
        save_weights(models[source], path)
        for target in set(names) - {source}:
            load_weights(models[target], path, **options or {})
            found = output(target, models[target], inputs, **calling)
            assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=f"{source} to {target}")


def maps(dimensions, **options):
    return (
        lambda name: convolution(name, dimensions, 4, **{"outputs": 4} | options),
        data(2, 4, *[4] * dimensions),
        True,
    )


LAYERS = {
    "square dense": (lambda name: dense(name, 3, 3), data(2, 3), False),
    "embedding": (lambda name: nn(name).Embedding(3, 3), np.array([[2, 0, 1]]), False),
    **{f"conv {n}d": maps(n) for n in (1, 2, 3)},
    **{f"transposed {n}d": maps(n, transposed=True) for n in (1, 2, 3)},
    **{f"grouped {n}d": maps(n, groups=2) for n in (1, 2)},
    **{f"depthwise {n}d": maps(n, groups=4, outputs=8) for n in (1, 2)},
    "batch norm": (lambda name: layers.batch_norm(name, 2), IMAGES, True),
    "group norm": (lambda name: layers.group_norm(name, 4), data(2, 4, 3, 3), True),
    "layer norm": (lambda name: layers.layer_norm(name, 3), data(2, 3), False),
    **{kind: (lambda name, kind=kind: recurrent(name, kind), data(2, 4, 3), False) for kind in ("LSTM", "GRU", "RNN")},
    "two-way GRU": (lambda name: recurrent(name, "GRU", both_ways=True), data(2, 4, 3), False),
    "conv, flatten, dense": (layers.cnn, IMAGES, True),
}


@pytest.mark.parametrize("case", LAYERS)
def test_all_twelve_pairs_give_the_same_output(path, case):
    make, inputs, is_map = LAYERS[case]
    check_pairs(path, make, inputs, is_map=is_map)


def test_attention(path):
    check_pairs(path, layers.attention, data(2, 3, 4), copies=3)


def test_a_deep_two_way_lstm_is_a_stack_of_keras_layers(path):
    check_pairs(path, lambda name: recurrent(name, "LSTM", 2, True), data(2, 4, 3), options={"match": "order"})


def test_a_separable_convolution_is_two(path):
    def make(name):
        if name == "tensorflow":
            return nn(name).SeparableConv1D(3, 2, depth_multiplier=2)
        return nn(name).Sequential(convolution(name, 1, 2, 4, groups=2, bias=False), nn(name).Conv1d(4, 3, 1))

    check_pairs(path, make, data(2, 2, 5), NAMES[:2], {"match": "order"}, is_map=True)


def test_a_dense_layer_that_makes_a_map_with_a_norm_between(path):
    def make(name):
        reshape = nn(name).Reshape((4, 5, 2)) if name == "tensorflow" else nn(name).Unflatten(1, (2, 4, 5))
        members = [nn(name).Flatten(), dense(name, 3, 40), layers.batch_norm(name, 40, 1), reshape]
        return frameworks.load(name).sequential(*members, convolution(name, 2, 2, 2, transposed=True))

    check_pairs(path, make, data(2, 3), is_map=True)


def test_a_functional_model_shows_its_flatten_through_pooling_and_a_residual(path):
    import keras

    def make(name):
        if name != "tensorflow":
            members = [convolution(name, 2, 2, 3), nn(name).MaxPool2d(2), nn(name).Flatten(), nn(name).LayerNorm(12)]
            return nn(name).Sequential(nn(name).Sequential(*members), nn(name).Dropout(), dense(name, 12, 2))
        images = keras.Input((5, 6, 2))
        features = convolution(name, 2, 2, 3)(images)
        pooled = nn(name).MaxPooling2D(2)(nn(name).Average()([features, nn(name).Identity()(features)]))
        return keras.Model(images, dense(name, 12, 2)(layers.layer_norm(name, 12)(nn(name).Flatten()(pooled))))

    check_pairs(path, make, IMAGES, NAMES[:2], {"match": "order"}, is_map=True)


def hidden_flatten(name, pooled=False):
    framework = frameworks.load(name)

    def forward(self, images):
        features = self.features(images)
        if pooled:
            features = (
                framework.library.reduce_mean(features, (1, 2)) if name == "tensorflow" else features.mean((2, 3))
            )
        return self.head(self.hidden(framework.library.reshape(features, (2, -1))))

    members = {"features": convolution(name, 2, 2, 3), "hidden": dense(name, 3 if pooled else 48, 6)}
    return framework.module(forward, **members, head=dense(name, 6, 2))


def test_a_flatten_that_the_models_hide_is_asked_for_only_where_it_matters(path):
    check_pairs(path, hidden_flatten, IMAGES, ("torch", "paddle", "mindspore"), is_map=True)
    check_pairs(path, lambda name: hidden_flatten(name, pooled=True), IMAGES, is_map=True)
    for source, target in (("torch", "tensorflow"), ("tensorflow", "torch")):
        models = {name: hidden_flatten(name) for name in (source, target)}
        before = {name: output(name, model, IMAGES, True) for name, model in models.items()}
        save_weights(models[source], path)
        with pytest.raises(CheckpointError, match="'hidden' may be a flattened feature map") as caught:
            load_weights(models[target], path)
        assert str(caught.value).count("\n- ") == 1
        assert_allclose(output(target, models[target], IMAGES, True), before[target])
        advice = re.search(r"mapping=(\{.*?\})", str(caught.value))[1]
        load_weights(models[target], path, mapping=eval(advice))
        assert_allclose(output(target, models[target], IMAGES, True), before[source], atol=1e-5)
        load_weights(models[target], path, mapping={"hidden": FeatureMap(1)})
        assert np.abs(output(target, models[target], IMAGES, True) - before[source]).max() > 1e-2


def cnn_step(name, seed, **options):
    model = layers.cnn(name)
    output(name, model, IMAGES, True)
    optimizer = AdamW(lr=CosineAnnealingDecay(0.01, 40), weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0))
    return TrainOneStep(WithLoss(randomise(name, model, seed), frameworks.load(name).mse), optimizer, **options)


@pytest.mark.parametrize("options", [{}, {"accumulate": 3, "ema": 0.9}], ids=["plain", "mid-window"])
def test_one_run_handed_through_all_four_frameworks_equals_a_run_in_one(path, options):
    def train(name, step, numbers):
        for number in numbers:
            step(layers.as_input(name, data(8, 2, 5, 6, seed=number), True), data(8, 4, seed=100 + number))

    def weights(step):
        return [unistep.to_numpy(weight) for weight in step.train_weights]

    whole, step = cnn_step("torch", 0, **options), cnn_step("torch", 0, **options)
    train("torch", whole, range(40))
    for leg, (name, following) in enumerate(itertools.pairwise([*NAMES, "torch"])):
        train(name, step, range(10 * leg, 10 * leg + 10))
        step.save(path)
        step = cnn_step(following, 1, **options)
        not_carried = step.load(path).not_carried
        assert ("1.num_batches_tracked" in not_carried) == ("torch" in (name, following))
        assert any(each.startswith("random/") for each in not_carried) or name == "tensorflow"
    assert step.optimizer.step_count == whole.optimizer.step_count
    assert reference.relative_error(weights(step), weights(whole)) < 1e-4
    if options:
        with step.averaged_weights(), whole.averaged_weights():
            assert reference.relative_error(weights(step), weights(whole)) < 1e-4


def training(name, model, inputs, optimizer, copies=1):
    framework = frameworks.load(name)
    output(name, model, inputs, copies=copies)

    class Squares(WithLoss):
        def forward(self, batch):
            result = self.backbone_network(*[batch] * copies)
            return framework.mean(((result[0] if isinstance(result, tuple) else result) - 1) ** 2)

    return TrainOneStep(Squares(randomise(name, model, len(name)), None), optimizer, compile=False)


@pytest.mark.parametrize(("make", "copies"), [(layers.attention, 3), (lambda name: recurrent(name, "GRU"), 1)])
@pytest.mark.parametrize("pair", [NAMES[:2], NAMES[1::-1]])
def test_state_is_split_joined_and_reordered_with_its_weights(path, make, copies, pair):
    inputs = data(2, 3, 4 if copies == 3 else 3)
    # A key's bias has no true gradient, and a small eps would blow its rounding noise up.
    source, target = (training(name, make(name), inputs, Adam(0.05, eps=1e-4), copies) for name in pair)
    for _ in range(3):
        source(inputs)
    source.save(path)
    assert [each for each in target.load(path).not_carried if "random" not in each] == []
    assert_allclose([target(inputs) for _ in range(4)], [source(inputs) for _ in range(4)], rtol=1e-4)


def test_the_state_of_a_bias_that_is_two_on_one_side_is_reported(path):
    inputs = data(2, 3, 3)
    source, target = (training(name, recurrent(name, "LSTM"), inputs, Adam()) for name in NAMES[:2])
    source(inputs)
    source.save(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "optimizer state of cell.bias" in target.load(path).not_carried
    assert [each.category for each in caught if "cell.bias" in str(each.message)] == [UnistepWarning]
    assert_allclose(target(inputs), source(inputs), rtol=1e-5)


def test_factored_state_goes_with_a_whole_matrix_but_cannot_be_split(path):
    torch, paddle = map(frameworks.load, ("torch", "paddle"))
    (source, expected), (target, found) = (small.mlp(each, Adafactor(0.1)) for each in (torch, paddle))
    source(*reference.batch())
    source.save(path)
    target.load(path)
    for step in (source, target):
        step(*reference.batch(1))
    assert reference.relative_error(found(), expected()) < 1e-5

    source, target = (training(n, layers.attention(n), data(2, 3, 4), Adafactor(), 3) for n in ("torch", "paddle"))
    source(data(2, 3, 4))
    source.save(path)
    with pytest.raises(CheckpointError, match=r"'row_variance' of 'q_proj\.weight' cannot be split"):
        target.load(path)


def test_all_that_cannot_be_mapped_is_listed_and_nothing_is_loaded(path):
    def make(name, **members):
        return frameworks.load(name).module(lambda self: None, **members)

    keras_layers = {
        "good": dense("tensorflow", 3, 3),
        "wide": dense("tensorflow", 3, 4),
        "bare": nn("tensorflow").Dense(3, use_bias=False),
        "gru": nn("tensorflow").GRU(3, reset_after=False),
        "kind": nn("tensorflow").Embedding(3, 3),
        "extra": dense("tensorflow", 3, 3),
    }
    for layer in keras_layers.values():
        layer.build((1, 1, 3))
    heads = layers.attention("tensorflow", 1)
    heads.build((1, 1, 4), (1, 1, 4))
    save_weights(make("tensorflow", **keras_layers, heads=heads), path)
    members = {name: dense("torch", 3, 3) for name in ("good", "wide", "bare", "kind", "mine")}
    model = make("torch", **members, gru=recurrent("torch", "GRU"), heads=layers.attention("torch"))
    before = [unistep.to_numpy(weight) for weight in model.parameters()]
    with pytest.raises(CheckpointError) as caught:
        load_weights(model, path)
    for problem in (
        r"'wide.weight' needs \(3, 3\).* gives \(4, 3\)",
        r"'bare.bias' has no counterpart",
        r"reset_after=False\) is not the same",
        r"'kind' \(embedding\) is not the same",
        r"saved layer 'extra' \(dense\) has no counterpart",
        r"model's layer 'mine' \(dense\) has no counterpart",
        r"with 1 heads\) is not the same",
    ):
        assert re.search(problem, str(caught.value))
    assert "good" not in str(caught.value)
    small.assert_identical(map(unistep.to_numpy, model.parameters()), before)


def test_another_epsilon_is_reported(path):
    norm = nn("tensorflow").BatchNormalization()
    norm.build((1, 2))
    save_weights(norm, path)
    with pytest.warns(UnistepWarning, match=r"epsilon of '' \(0.001 there, 1e-05 here\)"):
        load_weights(nn("paddle").BatchNorm1D(2), path)


def test_a_square_matrix_of_ones_own_layer_needs_a_registered_layout(path):
    import keras

    class Mine(keras.Layer):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight((3, 3, 1), "random_normal")
            self.bias = self.add_weight((3,), "random_normal")

        def call(self, inputs):
            return inputs @ self.table[..., 0] + self.bias

    mine, linear = Mine(), dense("torch", 3, 3)
    save_weights(linear, path)
    with pytest.raises(CheckpointError, match="'table' has no counterpart"):
        load_weights(mine, path)
    register_layout(Mine, "table", (1, 0, 2), reshape=lambda shape: shape[:2], name="weight")
    check_pairs(path, lambda name: mine if name == "tensorflow" else linear, data(2, 3), NAMES[:2])
    optimizer = Adam().bind(mine)
    optimizer.apply_gradients([(mine.table * 1, mine.table)])
    assert optimizer.state_dict()["weights"]["table"]["state"].popitem()[1].shape == (3, 3)

    def loose(name):
        return frameworks.load(name).module(lambda self, x: x @ self.w, w=frameworks.load(name).weight(np.eye(3)))

    with pytest.raises(CheckpointError, match="layout of 'w' on torch and of 'w' on paddle is not known"):
        check_pairs(path, loose, data(2, 3), ("torch", "paddle"))
    check_pairs(path, loose, data(2, 3), ("torch", "paddle"), {"mapping": {"w": "w"}})


def test_an_open_window_of_sparse_gradients_goes_where_there_are_any(path):
    def make(name):
        framework = frameworks.load(name)
        table = framework.embedding(np.zeros((3, 1)), sparse=name != "mindspore")
        with_loss = WithLoss(table, lambda result, label: framework.sum(result))
        return TrainOneStep(with_loss, SGD(1.0), accumulate=2, loss_reduction="sum")

    source, target = make("torch"), make("paddle")
    source(np.array([0, 0, 2]), None)
    source.save(path)
    target.load(path)
    target.flush()
    assert unistep.to_numpy(target.train_weights[0]).ravel().tolist() == [-2, 0, -1]
    with pytest.raises(CheckpointError, match="Flush before saving"):
        make("mindspore").load(path)
