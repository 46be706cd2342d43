"""Modes, statistics, names and layouts of TensorLayerX's layers."""

import numpy as np
import pytest

import unistep
from tests.tensorlayerx import models
from unistep import UnsupportedError
from unistep.inverse import minimize
from unistep.optimizers import SGD, Group, Muon

pytestmark = pytest.mark.on("tensorflow", "torch")

X = np.array([[1, 2], [3, 6], [5, 10], [7, 14]], "float32")  # The columns' means are 4 and 8.
Y = np.zeros((4, 2), "float32")


def step_of(tlx, net, lr=0.0, **options):
    return unistep.TrainOneStep(unistep.WithLoss(net, tlx.losses.mean_squared_error), SGD(lr), **options)


def read(tlx, tensor):
    return models.values(tlx, [tensor])[0]


def nested(tlx, *layers):
    return tlx.nn.Sequential([tlx.nn.Sequential([tlx.nn.Sequential(list(layers))])])


def test_names_follow_from_the_structure(tlx):
    assert list(unistep.named_weights(models.cnn(tlx))) == [
        "conv.filters", "bn.beta", "bn.gamma", "head.1.weights", "head.1.biases",
    ]  # fmt: skip
    recurrent = [f"lstm.{name}.{index}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh") for index in "01"]
    net = models.lstm(tlx)
    assert list(unistep.named_weights(net)) == ["embedding.embeddings", *recurrent, "linear.weights", "linear.biases"]
    assert list(map(id, unistep.trainable_weights(net))) == list(map(id, net.trainable_weights))


def test_a_shared_layer_answers_to_both_names_and_a_normalisation_does_not_decay(tlx):
    shared, norm = tlx.nn.Linear(2, in_features=2), tlx.nn.LayerNorm([2])
    other = tlx.nn.Linear(2, in_features=2)
    net = models.filled(tlx, tlx.nn.Sequential([shared, norm, shared, other]))
    optimizer = SGD(0.5, weight_decay=1.0, groups=[Group("2.*", frozen=True), Group.no_decay()]).bind(net)
    weights = [shared.weights, norm.gamma, other.weights]
    before = models.values(tlx, weights)
    optimizer.apply_gradients((tlx.zeros_like(weight), weight) for weight in weights)
    np.testing.assert_allclose(read(tlx, other.weights), before[2] / 2)
    np.testing.assert_equal(models.values(tlx, weights[:2]), before[:2])


@pytest.mark.parametrize(
    ("make", "attribute", "shape"),
    [
        (lambda nn: nn.Linear(5, in_features=2), "weights", (5, 2)),
        (lambda nn: nn.Embedding(5, 2), "embeddings", (5, 2)),
        (lambda nn: nn.GRUCell(2, 3), "weight_ih", (9, 2)),
        (lambda nn: nn.Conv1d(5, 3, in_channels=2), "filters", (5, 2, 3)),
        (lambda nn: nn.Conv2d(5, (3, 4), in_channels=2), "filters", (5, 2, 3, 4)),
        (lambda nn: nn.Conv3d(5, (1, 3, 4), in_channels=2), "filters", (5, 2, 1, 3, 4)),
        (lambda nn: nn.ConvTranspose2d(5, (3, 4), in_channels=2), "filters", (2, 5, 3, 4)),
        (lambda nn: nn.DepthwiseConv2d((3, 4), in_channels=2), "filters", (2, 1, 3, 4)),
        (lambda nn: nn.SeparableConv1d(5, 4, depth_multiplier=3, in_channels=2), "depthwise_filters", (6, 1, 4)),
    ],
)
def test_state_has_the_shape_of_torchs_layer(tlx, make, attribute, shape):
    layer = make(tlx.nn)
    weight, optimizer = getattr(layer, attribute), SGD(momentum=0.9, engine="ops").bind(layer)
    optimizer.apply_gradients([(tlx.ones_like(weight), weight)])
    assert [each.shape for each in optimizer.state_dict()["weights"][attribute]["state"].values()] == [shape]


def test_muon_steps_a_linear_layer_as_it_steps_torchs(tlx):
    layer, grad = tlx.nn.Linear(8, in_features=2, W_init="zeros"), np.random.default_rng(0).normal(size=(8, 2))
    expected = np.zeros((8, 2), "float32")
    Muon(0.1).apply_gradients([(grad.astype("float32"), expected)])
    Muon(0.1).bind(layer).apply_gradients([(tlx.convert_to_tensor(grad.T.astype("float32")), layer.weights)])
    np.testing.assert_allclose(read(tlx, layer.weights).T, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["dropout", "lstm", "attention"])
def test_dropout_is_on_in_a_step_and_off_in_predict_at_any_depth(tlx, kind):
    class First(tlx.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(tlx.expand_dims(x, 1))[0][:, 0]

    layer = {
        "dropout": lambda: tlx.nn.Dropout(0.5),
        "lstm": lambda: First(tlx.nn.LSTM(2, 2, num_layers=2, dropout=0.5)),
        "attention": lambda: First(tlx.nn.MultiheadAttention(2, 1, dropout=0.5)),
    }[kind]()
    net = models.filled(tlx, nested(tlx, tlx.nn.Linear(2, in_features=2), layer))
    model, step = unistep.Model(net), step_of(tlx, net)
    np.testing.assert_array_equal(model.predict(X), model.predict(X))
    assert layer.is_train
    net.set_eval()
    assert len({float(step(X, Y)) for _ in range(4)}) > 1
    assert not net.is_train


@pytest.mark.parametrize("through_a_function", [False, True])
def test_a_batchnorm_trains_again_after_the_users_own_evaluation(tlx, through_a_function):
    norm = tlx.nn.BatchNorm1d(momentum=0.5, num_features=2)
    net = tlx.nn.Sequential([norm])
    step = step_of(tlx, net)
    if through_a_function:
        step = unistep.TrainOneStep(
            lambda x, y: tlx.losses.mean_squared_error(net(x), y), SGD(0.0), net.trainable_weights
        )
    for count in range(1, 11):  # More often than a step would trace.
        step(X, Y)
        net.set_eval()
        net(tlx.convert_to_tensor(X))
        net.set_train()
        np.testing.assert_allclose(read(tlx, norm.moving_mean), X.mean(0) * (1 - 0.5**count))
    assert step.compilation.compiled == (tlx.BACKEND == "tensorflow")


def test_predicting_leaves_a_batchnorm_able_to_train_without_unistep(tlx):
    for norm in (tlx.nn.BatchNorm1d(momentum=0.5, num_features=2), tlx.nn.BatchNorm1d(momentum=0.5)):
        unistep.Model(nested(tlx, norm)).predict(X)
        norm(tlx.convert_to_tensor(X))
        np.testing.assert_allclose(read(tlx, norm.moving_mean), [2, 4])


def test_a_layer_that_the_user_has_set_to_evaluate_stays_so(tlx):
    norm = tlx.nn.BatchNorm1d(momentum=0.5, num_features=2)
    step = step_of(tlx, nested(tlx, norm))
    step(X, Y)
    norm.set_eval()
    step(X, Y)
    np.testing.assert_allclose(read(tlx, norm.moving_mean), [2, 4])
    norm.set_train()
    step(X, Y)
    np.testing.assert_allclose(read(tlx, norm.moving_mean), [3, 6])


@pytest.mark.parametrize("seed", range(8))
def test_any_tree_in_any_modes_trains_the_right_layers_and_keeps_its_modes(tlx, seed):
    rng, layers = np.random.default_rng(seed), []

    def tree(depth):
        if depth == 0 or (depth < 3 and rng.random() < 0.4):
            layer = tlx.nn.BatchNorm1d(num_features=rng.choice([2, None]), beta_init="ones", moving_var_init="ones")
        else:
            layer = tlx.nn.Sequential([tree(depth - 1) for _ in range(rng.integers(1, 3))])
        layer.is_train = bool(rng.integers(2))
        layers.append(layer)
        return layer

    net = tree(3)
    flags, norms = [layer.is_train for layer in layers], [each for each in layers if isinstance(each, tlx.nn.BatchNorm)]
    unistep.Model(net).predict(X)
    assert not np.any(models.values(tlx, [norm.moving_mean for norm in norms]))
    step_of(tlx, net, compile=False)(X, Y)
    assert [layer.is_train for layer in layers] == flags
    moved = [read(tlx, norm.moving_mean).any() for norm in norms]
    assert moved == [norm.is_train or not net.is_train for norm in norms]


@pytest.mark.filterwarnings("ignore::unistep.UnistepWarning")
@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("features", [2, None])
def test_a_skip_puts_the_statistics_back(tlx, features, sync):
    norm = tlx.nn.BatchNorm1d(momentum=0.5, num_features=features, moving_var_init="ones")
    step = step_of(tlx, nested(tlx, norm), sync=sync)
    step(X * np.nan, Y)
    assert step.optimizer.skip_count == 1
    np.testing.assert_equal(models.values(tlx, [norm.moving_mean, norm.moving_var]), [[0, 0], [1, 1]])
    step(X, Y)
    step(X * np.nan, Y)
    assert step.optimizer.skip_count == 2
    np.testing.assert_allclose(read(tlx, norm.moving_mean), [2, 4])


@pytest.mark.filterwarnings("ignore::unistep.UnistepWarning")
def test_a_frozen_weight_of_the_users_own_layer_is_saved_and_put_back_and_not_trained(tlx, tmp_path):
    class Totals(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = self._get_weights("scale", (2,), tlx.nn.initializers.ones())
            self.total = self._get_weights("total", (2,), tlx.nn.initializers.zeros(), trainable=False)

        def forward(self, x):
            self.total.assign_add(x[0]) if tlx.BACKEND == "tensorflow" else self.total.add_(x[0])
            return x * self.scale + self.total

    layer, fresh = Totals(), Totals()
    step = step_of(tlx, layer, 0.01)
    step(X, Y)
    step(X * np.nan, Y)
    step.save(tmp_path / "run")
    step_of(tlx, fresh, 0.01).load(tmp_path / "run")
    assert list(unistep.named_weights(layer)) == ["scale"]
    np.testing.assert_equal(models.values(tlx, [layer.total, fresh.total]), [X[0], X[0]])


def test_layers_that_build_in_the_first_call_train_in_it(tlx, tmp_path):
    def make():
        return nested(tlx, tlx.nn.Linear(2, W_init="ones", b_init=None), tlx.nn.Dropout(0.0))

    net = make()
    step = step_of(tlx, net, 0.01)
    step(X, Y)
    expected = 1 - 0.01 * X.T @ (X @ np.ones((2, 2))) * 2 / Y.size
    np.testing.assert_allclose(read(tlx, unistep.named_weights(net)["0.0.0.weights"]), expected, rtol=1e-6)
    assert step.compilation.compiled == (tlx.BACKEND == "tensorflow")
    step.save(tmp_path / "run")
    with pytest.raises(unistep.CheckpointError, match="Call it once"):
        step_of(tlx, make()).load(tmp_path / "run")
    fresh = make()
    unistep.Model(fresh, tlx.losses.mean_squared_error, SGD(0.01)).train(1, [(X, Y)], verbose=False)
    np.testing.assert_allclose(read(tlx, unistep.named_weights(fresh)["0.0.0.weights"]), expected, rtol=1e-6)


def test_a_run_resumes_in_a_model_that_is_not_built(tlx, tmp_path):
    def make():
        norm = tlx.nn.BatchNorm1d(momentum=0.5)
        return unistep.Model(nested(tlx, norm), tlx.losses.mean_squared_error, SGD(0.01)), norm

    (first, _), (second, norm) = make(), make()
    first.train(1, [(X, Y)], verbose=False)
    first.save_checkpoint(tmp_path / "run")
    second.train(2, [(X, Y)], resume=tmp_path / "run", verbose=False)
    np.testing.assert_allclose(read(tlx, norm.moving_mean), [3, 6])


def test_with_grad_and_a_choice_of_weights(tlx):
    layer = tlx.nn.Linear(2, W_init="ones", in_features=2)
    errors = X @ np.ones((2, 2)) * 2 / Y.size
    grads = unistep.WithGrad(layer, tlx.losses.mean_squared_error)(X, Y)
    for found, expected in zip(models.values(tlx, grads), (X.T @ errors, errors.sum(0)), strict=True):
        np.testing.assert_allclose(found, expected)
    step_of(tlx, layer, 1.0, train_weights=[layer.biases])(X, Y)
    np.testing.assert_equal(models.values(tlx, [layer.weights, layer.biases]), [np.ones((2, 2)), -errors.sum(0)])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_one_of_its_losses_equals_the_whole_batch(tlx, reduction):
    def loss_fn(output, label):
        return tlx.losses.mean_squared_error(output, label, reduction=reduction)

    layer = tlx.nn.Linear(2, W_init="ones", in_features=2)
    step = unistep.TrainOneStep(tlx.model.WithLoss(layer, loss_fn), SGD(1.0), accumulate=2)
    step(X[:1], Y[:1])
    step(X[1:], Y[1:])
    expected = -2 * (X @ np.ones((2, 2))).sum(0) / (Y.size if reduction == "mean" else 1)
    np.testing.assert_allclose(read(tlx, layer.biases), expected, rtol=1e-6)


def test_the_weights_of_a_lambdas_function_train(tlx):
    shift = tlx.Variable(tlx.zeros((2,)), "shift")
    step_of(tlx, nested(tlx, tlx.nn.Lambda(lambda x: x + shift, [shift])), 1.0)(X, Y)
    np.testing.assert_allclose(read(tlx, shift), -X.mean(0))


@pytest.mark.parametrize("outer", ["tensorlayerx", "framework"])
def test_the_frameworks_own_layers_mix_with_it(framework, tlx, outer, tmp_path):
    def make():
        norm, dense = tlx.nn.BatchNorm1d(momentum=0.5, num_features=2), framework.dense(np.eye(2), np.zeros(2))
        dense.name = "dense"  # On torch, TensorLayerX needs every layer with weights to have one.
        members = {"norm": nested(tlx, norm, tlx.nn.Dropout(0.5)), "dense": dense, "drop": framework.dropout(0.5)}

        def forward(self, x):
            return self.drop(self.dense(self.norm(x)))

        if outer == "framework":
            return framework.module(forward, **members), norm
        net = type("Net", (tlx.nn.Module,), {"forward": forward})()
        for name, member in members.items():
            setattr(net, name, member)
        return net, norm

    (net, norm), (fresh, fresh_norm) = make(), make()
    assert {name.rpartition(".")[0] for name in unistep.named_weights(net)} == {"norm.0.0.0", "dense"}
    model = unistep.Model(net, tlx.losses.mean_squared_error, SGD(0.1))
    model.train(1, [(X, Y + 1)], [(X, Y)], verbose=False)
    np.testing.assert_array_equal(model.predict(X), model.predict(X))
    model.save_weights(tmp_path / "weights")
    unistep.Model(fresh).load_weights(tmp_path / "weights")
    np.testing.assert_allclose(models.values(tlx, [norm.moving_mean, fresh_norm.moving_mean]), [[2, 4], [2, 4]])
    np.testing.assert_array_equal(unistep.Model(fresh).predict(X), model.predict(X))


def test_minimize_fits_a_copy(tlx):
    net, x = nested(tlx, tlx.nn.Linear(1, W_init="zeros", b_init=None, in_features=2)), np.float32([[1, 0], [1, 2]])
    x, y = tlx.convert_to_tensor(x), tlx.convert_to_tensor(x @ np.float32([[3], [-1]]))
    result = minimize(lambda net: tlx.losses.mean_squared_error(net(x), y), net)
    np.testing.assert_allclose(read(tlx, result.x.all_weights[0]), [[3], [-1]], atol=1e-3)
    assert not read(tlx, net.all_weights[0]).any()


@pytest.mark.on("tensorflow")
def test_under_a_mirrored_strategy_it_trains_unless_it_has_a_batchnorm(framework, tlx):
    with framework.library.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        layer, norm = tlx.nn.Linear(2, W_init="ones", in_features=2), tlx.nn.BatchNorm1d(num_features=2)
    step_of(tlx, nested(tlx, layer, tlx.nn.Dropout(0.0)), 1.0)(X, Y)
    np.testing.assert_allclose(read(tlx, layer.biases), [-12, -12])
    with pytest.raises(UnsupportedError, match="BatchNorm cannot update its averages"):
        step_of(tlx, norm)(X, Y)


def test_precision_takes_effect_or_raises(tlx):
    layer = tlx.nn.Linear(2, W_init="ones", b_init=None, in_features=2)
    if tlx.BACKEND == "tensorflow":
        with pytest.raises(UnsupportedError, match="TensorLayerX's layers have none"):
            step_of(tlx, layer, precision="bfloat16")
    else:
        assert step_of(tlx, layer, precision="bfloat16")(np.float32([[1, 2**-10]]), Y[:1]) == 1


def test_another_backend_is_refused(tlx, monkeypatch):
    net = tlx.nn.Linear(2, in_features=2)
    monkeypatch.setattr(tlx, "BACKEND", "paddle")  # It cannot be imported on that one.
    with pytest.raises(UnsupportedError, match=r"TensorLayerX is running on paddle.*Set TL_BACKEND to tensorflow or"):
        unistep.Model(net)
