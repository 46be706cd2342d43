"""A model that is wrapped, resized, cast or thawed in mid-run."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unistep
from tests import frameworks, reference
from tests.checkpoint.edits.editable import batch, editable, weight_of
from tests.steps import small
from unistep import CheckpointError, Model, NonFiniteWarning, TrainOneStep, WithLoss
from unistep.callbacks import EarlyStop
from unistep.optimizers import SGD, Adafactor, Adagrad, Adam, AdamW, Group, Momentum


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def state_of(optimizer):
    return {name: saved["state"] for name, saved in optimizer.state_dict()["weights"].items()}


def losses(step, numbers=range(10, 13), make=batch):
    return [step(*make(number)) for number in numbers]


def test_a_wrapped_layer_keeps_its_state_under_its_new_name(autodiff, path):
    model, rebuilt = editable(autodiff, 0), editable(autodiff, 1)
    step = model.step(Momentum(), compile=False)
    step(*batch(0))
    before = state_of(step.optimizer)["layer1.bias"]
    model.wrap(0)
    rebuilt.wrap(0)
    np.testing.assert_equal(state_of(step.optimizer)["layer1.0.bias"], before)
    step(*batch(1))
    step.save(path)
    resumed = rebuilt.step(Momentum(), compile=False)
    resumed.load(path)
    assert losses(resumed, [2, 3]) == losses(step, [2, 3])


@pytest.mark.on("torch")
@pytest.mark.parametrize("listed", [None, unistep.named_weights, unistep.trainable_weights])
@pytest.mark.parametrize("in_closure", [False, True])
def test_train_weights_that_were_listed_before_an_edit(framework, path, listed, in_closure):
    def edit(net):
        net[0], net[1] = framework.sequential(net[1]), net[0]

    def make(net):
        if in_closure:
            weights = (listed or unistep.trainable_weights)(net)
            return TrainOneStep(lambda data: net(data).pow(2).mean(), Adam(0.1), weights)
        return TrainOneStep(WithLoss(net, lambda output, _: output.pow(2).mean()), Adam(0.1), listed and listed(net))

    net = framework.sequential(*(framework.dense([[value]], [value]) for value in (1, 2)))
    rebuilt, step, arguments = copy.deepcopy(net), make(net), [np.ones((1, 1)), None][: 2 - in_closure]
    step(*arguments)
    edit(net)
    edit(rebuilt)
    step.save(path)
    (resumed := make(rebuilt)).load(path)
    assert [resumed(*arguments) for _ in range(3)] == [step(*arguments) for _ in range(3)]


@pytest.mark.on("torch")
def test_an_optimizer_without_a_step_follows_its_model(framework):
    net = framework.sequential(framework.dense([[1.0], [2.0]], [0.0, 0.0]), framework.dense([[1.0, 1.0]], [0.0]))
    optimizer = Momentum(lr=0.0).bind(net)
    optimizer.apply_gradients((weight.detach() + 1, weight) for weight in net.parameters())
    del net[1]
    net[0] = framework.sequential(framework.dense([[1.0], [2.0], [7.0]], [5.0, 5.0, 5.0]))
    optimizer.apply_gradients((weight.detach() * 0, weight) for weight in net.parameters())
    found = {name: next(iter(state.values())).ravel().tolist() for name, state in state_of(optimizer).items()}
    assert found == {"0.0.weight": pytest.approx([1.8, 2.7, 0]), "0.0.bias": [0, 0, 0]}


@pytest.mark.on("torch", "paddle")
def test_a_group_goes_by_the_new_names_from_the_next_call(framework):
    layer = framework.dense([[0.0]], [0.0])
    net, optimizer = framework.sequential(layer), SGD(lr=1.0, groups=[Group("0.0.*", lr_scale=0.5, optional=True)])
    step = TrainOneStep(WithLoss(net, lambda output, _: output.sum()), optimizer)
    step(np.ones((1, 1)), None)
    net[0] = framework.sequential(layer)
    step(np.ones((1, 1)), None)
    assert framework.numpy(layer.bias) == -1.5


@pytest.mark.on("torch")
@pytest.mark.parametrize("tied", [True, False])
def test_resize_token_embeddings(framework, path, tied):
    import transformers

    def make():
        sizes = {"vocab_size": 64, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=tied)
        return transformers.GPT2LMHeadModel(config)

    def tokens(number):
        ids = np.random.default_rng(number).integers(64 if number < 10 else 72, size=(2, 4))
        return [{"input_ids": ids, "labels": ids}]

    net, rebuilt, options = make(), make(), {"accumulate": 2, "ema": 0.9}
    step = TrainOneStep(net, AdamW(lr=0.1), **options)
    losses(step, range(5), tokens)
    before = state_of(step.optimizer)
    for each in (net, rebuilt):
        each.resize_token_embeddings(72, mean_resizing=False)
    step.save(path)
    for name in ["transformer.wte.weight", "lm_head.weight"][: 2 - tied]:
        for entry, array in state_of(step.optimizer)[name].items():
            assert_array_equal(array, np.pad(before[name][entry], [(0, 8), (0, 0)]))
            assert array[:64].any()
    expected, resumed = losses(step, make=tokens), TrainOneStep(rebuilt, AdamW(lr=0.1), **options)
    resumed.load(path)
    assert losses(resumed, make=tokens) == expected
    with pytest.raises(CheckpointError, match=r"has shape \(72, 4\) there and \(64, 4\) here"):
        TrainOneStep(make(), AdamW(lr=0.1), **options).load(path)


@pytest.mark.parametrize(("rows", "sparse"), [(3, False), (1, True)])
def test_the_surviving_rows_keep_their_state_their_average_and_their_sum(autodiff, rows, sparse):
    net = autodiff.module(lambda net, ids: autodiff.sum(net.table(ids)), table=autodiff.embedding([[1], [2]], sparse))
    options = {"accumulate": 2, "ema": 0.5, "loss_reduction": "sum", "compile": False}
    step = TrainOneStep(net, Momentum(lr=1.0, momentum=0.5), **options)
    for ids in ([0], [0], [0, 1]):
        step(np.array(ids))
    # The table is [-1, 2], with a momentum of [2, 0], an average of [0, 2] and a sum of [1, 1].
    net.table = autodiff.embedding([[-1], [2], [10]][:rows], sparse)
    step(np.array([rows - 1]))
    weight = getattr(net.table, weight_of(net.table))
    assert autodiff.numpy(weight).ravel().tolist() == {3: [-3, 1, 9], 1: [-4]}[rows]
    with step.averaged_weights():
        assert autodiff.numpy(weight).ravel().tolist() == {3: [-1.5, 1.5, 9.5], 1: [-2]}[rows]


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_new_elements_start_as_in_a_first_update(engine, state_dtype):
    weight, optimizer = (
        np.zeros(1, "float32"),
        Adagrad(initial_accumulator_value=4, engine=engine, state_dtype=state_dtype),
    )
    optimizer.apply_gradients([(np.float32([2]), weight)])
    weight.resize(2, refcheck=False)
    optimizer.apply_gradients([(np.float32([2, 1]), weight)])
    assert [array.tolist() for array in state_of(optimizer)["weight_0"].values()] == [[12, 5]]


@pytest.mark.on("jax")
def test_a_kernel_that_is_resized_in_place_keeps_its_layout(framework):
    layer = framework.dense(np.ones((3, 2)), np.zeros(3))
    optimizer = Adafactor().bind(layer)
    optimizer.apply_gradients([(framework.tensor(np.ones((2, 3))), layer.kernel)])
    layer.kernel.set_value(framework.tensor(np.ones((2, 4))))
    shapes = {entry: array.shape for entry, array in state_of(optimizer)["kernel"].items()}
    assert (shapes["row_variance"], shapes["column_variance"]) == ((4, 1), (1, 2))


@pytest.mark.on("torch", "paddle")
@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_cast_in_mid_window(framework, path, is_spoiled):
    (step, state), (resumed, found) = (small.normalised(framework, Adam(), seed, accumulate=2) for seed in (0, 1))
    start, (data, label) = state(), reference.batch()
    step(data, label)
    for each in (step, resumed):
        each.net_with_loss.backbone_network.to(dtype=framework.library.float64)
    step.save(path)
    resumed.load(path)
    for each in (step, resumed):
        if is_spoiled:
            with pytest.warns(NonFiniteWarning):
                each(data * np.nan, label)
        else:
            each(data, label)
    small.assert_identical(found(), start if is_spoiled else state())
    assert {array.dtype.name for array in found() + state()} == {"float64"}


@pytest.mark.on("torch")
@pytest.mark.parametrize(("first", "then"), [("float32", "float16"), ("float16", "float32")])
def test_the_loss_scale_is_that_of_the_run_after_a_cast(framework, path, first, then):
    (step, _), (resumed, _) = small.mlp(framework, SGD(), first), small.mlp(framework, SGD(), then)
    step.net_with_loss.backbone_network.to(getattr(framework.library, then))
    step.save(path)
    resumed.load(path)
    assert resumed.loss_scale == step.loss_scale == {"float32": 1, "float16": 2**16}[first]


@pytest.mark.on("torch")
def test_a_layer_that_is_added_in_mid_window_has_its_statistics_put_back(framework):
    net, norm = framework.sequential(framework.batch_norm(1)), framework.batch_norm(1)
    step = TrainOneStep(WithLoss(net, framework.mse), SGD(), accumulate=2)
    step(small.rows(1, 2), small.rows(0, 0))
    net.append(norm)
    with pytest.warns(NonFiniteWarning):
        step(small.rows(np.nan, 2), small.rows(0, 0))
    assert_array_equal([framework.statistics(layer) for layer in net], [[[0], [1]]] * 2)


def test_a_load_freezes_and_thaws_as_the_run_had(autodiff, path):
    (step, expected), (resumed, found) = (small.mlp(autodiff, Adam(), compile=False) for _ in range(2))
    autodiff.set_trainable(step.train_weights[0], False)
    autodiff.set_trainable(thawed := resumed.train_weights[1], False)
    step(*reference.batch())
    step.save(path)
    other = TrainOneStep(resumed.net_with_loss, SGD())
    with pytest.raises(CheckpointError, match="saved by Adam"):
        other.load(path)
    Model(resumed.net_with_loss).load_weights(path)
    assert not any(weight is thawed for weight in resumed.train_weights)
    assert resumed.load(path).not_carried == ()
    for each in (step, resumed):
        each(*reference.batch(1))
    small.assert_identical(found(), expected())
    assert_array_equal(found()[0], reference.mlp_arrays()[0].astype("float32"))


@pytest.mark.on("tensorflow")
def test_a_plain_variable_cannot_be_thawed_and_that_is_reported(framework, path):
    def make(trainable):
        variables = {"a": framework.library.Variable(1.0), "b": framework.library.Variable(1.0, trainable=trainable)}
        return TrainOneStep(framework.module(None, **variables), SGD())

    make(True).save(path)
    with pytest.warns(unistep.UnistepWarning, match="thawing of b"):
        assert make(False).load(path).not_carried == ("thawing of b",)


@pytest.mark.on("torch")
def test_a_trained_weight_that_is_frozen_in_float8(framework, path):
    def quantize(step):
        weight = step.train_weights[0].requires_grad_(False)
        weight.data = weight.data.to(framework.library.float8_e4m3fn)
        return weight

    (step, _), (resumed, _) = (small.mlp(framework, Adam(0.1), ema=0.9, accumulate=2) for _ in range(2))
    losses(step, make=reference.batch)
    expected, found = quantize(step), quantize(resumed)
    step.save(path)
    resumed.load(path)
    assert found.float().tolist() == expected.float().tolist()


@pytest.mark.on("torch")
def test_a_model_resumes_with_the_edits_of_a_callback(framework, path):
    class Edit(unistep.callbacks.Callback):
        def on_epoch_end(self, run, logs):
            if run.epoch == 1:
                edit(run.model.network)

    def edit(net):
        net[0] = framework.sequential(net[0])
        net.double()

    def make():
        return Model(framework.mlp(reference.mlp_arrays()), framework.mse, Adam(0.1))

    data, whole, first, second = [reference.batch(0), reference.batch(1)], make(), make(), make()
    expected = whole.train(4, data, callbacks=Edit(), verbose=False)["loss"]
    first.train(2, data, callbacks=[Edit(), unistep.callbacks.Checkpoint(path)], verbose=False)
    edit(second.network)
    assert second.train(4, data, callbacks=Edit(), resume=path, verbose=False)["loss"] == expected


def test_the_best_weights_are_not_restored_in_part_after_a_renaming():
    class Rename(unistep.callbacks.Callback):
        def on_epoch_begin(self, run):
            if run.epoch == 1:
                net.rename(0)

    net = editable(frameworks.load("numpy"), 0)
    model, stop = Model(net, None, SGD(), batch_weight=lambda *_: 1), EarlyStop("loss", mode="max", restore_best=True)
    with pytest.raises(unistep.InvalidValueError, match="had 'layer1' then, and has 'layer4' instead"):
        model.train(3, [batch(0)], callbacks=[Rename(), stop], verbose=False)


@pytest.mark.on("jax", "mindspore")
def test_a_cast_variable_by_variable_in_mid_window(framework, path):
    def make():
        net = framework.module(forward, norm=framework.batch_norm(1), scale=framework.weight([1.0]))
        return TrainOneStep(net, Momentum(), accumulate=2, batch_weight=len, loss_scale=1, compile=False), net

    def forward(net, data):
        return framework.mean(framework.cast(net.norm(data), "float32") * framework.cast(net.scale, "float32") + data)

    def cast(net):
        if framework.name == "mindspore":  # Its BatchNorm has no kernel for another type.
            net.scale.set_dtype(framework.tensor(0, "float16").dtype)
        for each in (net.scale, net.norm.mean, net.norm.var) if framework.name == "jax" else ():
            each.set_value(framework.cast(each, "float16"))

    (step, net), (resumed, rebuilt) = make(), make()
    step(small.rows(1, 3))
    cast(net)
    cast(rebuilt)
    step.save(path)
    resumed.load(path)
    for each, model in ((step, net), (resumed, rebuilt)):
        with pytest.warns(NonFiniteWarning):
            each(small.rows(np.nan, 3))
        assert_array_equal(found := framework.statistics(model.norm), [[0], [1]])
        assert found[0].dtype == ("float16" if framework.name == "jax" else "float32")
