"""compile="auto" and compile=True, on the frameworks that freeze both passes into a graph."""

import collections
import dataclasses
import functools
import gc
import os
import types
import weakref

import numpy as np
import pytest

from unistep import (
    InvalidTypeError,
    InvalidValueError,
    TrainOneStep,
    UnistepWarning,
    UnsupportedError,
    WithLoss,
    to_numpy,
    trainable_weights,
)
from unistep.optimizers import SGD, AdamW

pytestmark = pytest.mark.on("tensorflow", "mindspore")

Pair = collections.namedtuple("Pair", "data label")
ONES, ZEROS = np.ones((2, 1)), np.zeros((2, 1))
FACTOR = 1.0


def batch(size, seed=0):
    random = np.random.default_rng([size, seed])
    return random.normal(size=(size, 3)), random.normal(size=(size, 2))


def network(framework):
    random = np.random.default_rng(0)
    first, second = (framework.dense(random.normal(size=s), random.normal(size=s[0])) for s in ((4, 3), (2, 4)))
    return framework.module(
        lambda self, x: self.second(self.act(self.first(self.norm(x)))),
        norm=framework.batch_norm(3),
        first=first,
        act=framework.tanh_layer(),
        second=second,
    )


def identity(framework):
    return framework.dense([[1.0]], [0.0])


def still(function, weights=None, **options):
    """A step that leaves the weights alone, so that the loss can be worked out by hand."""
    return TrainOneStep(function, SGD(0.0), weights, **options)


def state(framework, model):
    return [*map(to_numpy, trainable_weights(model)), *framework.statistics(model.norm)]


def assert_close(found, expected, tolerance=2e-6):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


@pytest.fixture
def traces(autodiff, monkeypatch):
    """Gives the number of graphs that the framework has been asked to make for a step's passes."""
    if autodiff.name == "mindspore":
        from mindspore.graph.api import function_phases

        before = len(function_phases)
        return lambda: len(function_phases) - before
    from tensorflow.python.framework import func_graph

    names, original = [], func_graph.func_graph_from_py_func

    def counted(name, *args, **kwargs):
        names.append(name)
        return original(name, *args, **kwargs)

    monkeypatch.setattr(func_graph, "func_graph_from_py_func", counted)
    return lambda: names.count("passes")


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("auto", {}),
        (True, {"accumulate": 2, "loss_scale": 8.0, "ema": 0.5}),
        ("auto", {"precision": "float16", "loss_scale": 8.0}),
    ],
)
def test_a_compiled_run_equals_an_eager_one(autodiff, setting, options):
    results = []
    for choice in (False, setting):
        model = network(autodiff)
        step = TrainOneStep(WithLoss(model, autodiff.mse), SGD(0.1), compile=choice, **options)
        losses = [step(*batch(5, seed)) for seed in range(4)]
        assert step.compilation.compiled is bool(choice), step.compilation.reason
        results.append([losses, *state(autodiff, model)])
    assert_close(*results, tolerance=2e-3 if "precision" in options else 2e-6)


def test_a_new_rate_and_a_new_loss_scale_trace_nothing(autodiff, traces):
    layer = identity(autodiff)
    optimizer = SGD(0.25)
    step = TrainOneStep(WithLoss(layer, autodiff.mse), optimizer, loss_scale="dynamic")
    scale = step.loss_scale
    step(ONES * 1e17, ZEROS)
    assert (step.last.skipped, step.loss_scale) == (True, scale / 2)
    optimizer.lr = 0.125
    assert [step(ONES, ZEROS), step(ONES, ZEROS)] == [1.0, 0.25]
    assert traces() == 1


def test_batch_sizes_trace_three_times_and_leave_the_numbers_alone(autodiff, traces):
    model = network(autodiff)
    seasoned, fresh = (still(WithLoss(model, autodiff.mse)) for _ in range(2))
    for size in range(2, 14):
        loss = seasoned(*batch(size))
    assert (traces(), seasoned.compilation.compiled) == (3, True)
    assert (fresh(*batch(13)), fresh.last.grad_norm) == (loss, seasoned.last.grad_norm)


def test_code_that_reads_the_batch_size_sees_it(autodiff):
    layer = identity(autodiff)
    step = still(lambda x: autodiff.sum(layer(x)) * (2 if x.shape[0] == 4 else 1), trainable_weights(layer))
    assert [step(np.ones((size, 1))) for size in (1, 2, 3, 4)] == [1, 2, 3, 8]
    assert step.compilation.compiled


def test_every_python_value_that_the_code_reads_is_watched(autodiff, traces, monkeypatch):
    config, table, outer = types.SimpleNamespace(factor=1.0), {"factors": [1.0]}, 1.0

    def forward(self, x, factor=1.0):
        found = self.factor * config.factor * table["factors"][0] * outer * FACTOR * factor
        return autodiff.mean(self.layer(x) * self.constant) * found

    model = autodiff.module(forward, layer=identity(autodiff), factor=1.0, constant=autodiff.tensor([1.0]))
    step = still(model)
    losses = [step(ONES)]
    model.factor = 2.0
    losses.append(step(ONES))
    config.factor = 2.0
    losses.append(step(ONES))
    table["factors"][0] = 2.0
    losses.append(step(ONES))
    outer = 2.0
    losses.append(step(ONES))
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    losses.append(step(ONES))
    model.constant = autodiff.tensor([2.0])
    losses += [step(ONES), step(ONES, factor=2.0)]
    model.factor, model.epoch = float("2"), 7  # An equal number, and one that nothing reads.
    losses.append(step(ONES))
    assert losses == [1, 2, 4, 8, 16, 32, 64, 128, 64]
    assert (traces(), step.compilation.compiled) == (8, True)


def test_frozen_overwritten_and_replaced_weights_are_noticed(autodiff):
    model = autodiff.module(lambda self, x: autodiff.mean(self.layer(x)), layer=identity(autodiff))
    step = TrainOneStep(model, SGD(1.0))
    weight, bias = trainable_weights(model)
    assert [step(ONES), step(ONES)] == [1, -1]
    autodiff.set_trainable(bias, False)
    assert [step(ONES), step(ONES)] == [-3, -4]
    autodiff.overwrite(weight, [[10.0]])
    assert [step(ONES), step(ONES)] == [8, 7]
    model.layer = autodiff.dense([[5.0]], [0.0])
    assert [step(ONES), step(ONES)] == [5, 3]
    assert step.compilation.compiled


def test_a_value_that_keeps_changing_ends_compilation_with_one_warning(autodiff, traces):
    model = autodiff.module(lambda self, x: autodiff.mean(self.layer(x)) * self.heat, layer=identity(autodiff), heat=0)
    step, losses = still(model), []

    def run():
        for model.heat in range(1, 13):
            losses.append(step(ONES))

    with pytest.warns(UnistepWarning, match=r"runs eagerly.*Custom\.heat") as caught:
        run()
    assert losses == list(range(1, 13))
    assert (traces(), step.compilation.compiled) == (8, False)
    assert [each.category for each in caught].count(UnistepWarning) == 1


def test_a_value_that_changes_once_an_epoch_stays_compiled(autodiff, monkeypatch):
    monkeypatch.setattr("unistep._steps.compile.cache.MOST_TRACES", 1)
    model = autodiff.module(lambda self, x: autodiff.mean(self.layer(x)) * self.heat, layer=identity(autodiff), heat=1)
    step = still(model)
    assert {step(ONES) for _ in range(200)} == {1}
    model.heat = 2
    assert (step(ONES), step.compilation.compiled) == (2, True)


def test_an_argument_that_changes_once_an_epoch_stays_compiled(autodiff, monkeypatch):
    monkeypatch.setattr("unistep._steps.compile.cache.MOST_TRACES", 1)
    monkeypatch.setattr("unistep._steps.compile.cache.CALLS_TO_AMORTIZE", 2)
    layer = identity(autodiff)
    step = still(lambda x, heat: autodiff.mean(layer(x)) * heat, trainable_weights(layer))
    assert ([step(ONES, heat) for heat in (1, 1, 2)], step.compilation.compiled) == ([1, 1, 2], True)


def test_a_side_effect_runs_once_a_call(autodiff, traces):
    seen, layer = [], identity(autodiff)

    def loss(x):
        seen.append(1)
        return autodiff.mean(layer(x)) * len(seen)

    step = still(loss, trainable_weights(layer))
    assert [step(ONES) for _ in range(3)] == [1, 2, 3]
    assert step.compilation == (False, "loss calls append() on an object from outside")
    assert traces() == 0


def test_a_side_effect_that_a_reading_cannot_see_runs_once_too(autodiff):
    seen, layer = [], identity(autodiff)

    def loss(x):
        alias = seen
        alias += [1]
        return autodiff.mean(layer(x)) * len(seen)

    step = still(loss, trainable_weights(layer))
    assert [step(ONES) for _ in range(3)] == [1, 2, 3]
    assert step.compilation == (False, "the forward pass changes loss's seen")


def test_a_branch_on_a_tensor_follows_the_data_and_moves_the_statistics_once(autodiff):
    def forward(self, x):
        loss = autodiff.mean(self.layer(self.norm(x)) * 0 + x)
        return loss * 2 if loss > 0 else loss

    model = autodiff.module(forward, norm=autodiff.batch_norm(1), layer=identity(autodiff))
    step = still(model)
    assert [step(ONES), step(-ONES)] == [2, -1]
    np.testing.assert_allclose(autodiff.statistics(model.norm)[0], [0.1 * 0.9 - 0.1], rtol=1e-5)
    assert not step.compilation.compiled


def test_dropout_draws_a_new_mask_each_step(autodiff):
    def forward(self, x):
        dropped = self.drop(x)
        return autodiff.mean(self.layer(dropped)), dropped

    step = still(autodiff.module(forward, layer=identity(autodiff), drop=autodiff.dropout(0.5)), has_aux=True)
    masks = [to_numpy(step(np.ones((64, 1)))[1]) for _ in range(4)]
    assert step.compilation.compiled
    assert len({mask.tobytes() for mask in masks}) == 4
    assert set(np.ravel(masks)) == {0, 2}


def test_a_subclass_with_nested_arguments_and_aux_of_every_kind(autodiff):
    class Mine(WithLoss):
        def forward(self, pair, extras, *, name):
            output = self.backbone_network(pair[0]) * extras["gain"][0]
            return self.loss_fn(output, pair[1]), {"output": output, "rest": [name, None, 0.1, 3, True]}

    step = still(Mine(identity(autodiff), lambda output, label: autodiff.mse(output, label)), has_aux=True)
    for gain in (2.0, 3.0):
        loss, aux = step((ONES, ZEROS), {"gain": [ONES * gain]}, name="run")
        assert (loss, to_numpy(aux.pop("output")).tolist()) == (gain**2, [[gain], [gain]])
        assert repr(aux) == "{'rest': ['run', None, 0.1, 3, True]}"
    assert step.compilation.compiled, step.compilation.reason


def test_a_loss_that_is_an_object_or_another_with_loss_keeps_its_gradient(autodiff):
    class Squared:
        def __call__(self, output, label):
            return autodiff.mse(output, label)

    layer = identity(autodiff)
    inner = WithLoss(layer, Squared())
    for function in (inner, lambda x, y: inner(x, y) + 0):
        step = still(function, trainable_weights(layer))
        step(ONES, ZEROS)
        assert step.last.grad_norm == pytest.approx(8**0.5)


def test_a_named_tuple_as_an_argument(autodiff):
    layer = identity(autodiff)
    step = still(lambda pair: autodiff.mse(layer(pair.data), pair.label), trainable_weights(layer))
    assert [step(Pair(ONES * value, ZEROS)) for value in (1, 2)] == [1, 4]
    assert step.compilation.compiled is (autodiff.name == "tensorflow")


def test_tensors_inside_an_object_are_not_frozen(autodiff):
    @dataclasses.dataclass
    class Batch:
        data: object

    layer = identity(autodiff)
    step = still(lambda given: autodiff.mean(layer(given.data)), trainable_weights(layer))
    assert [step(Batch(autodiff.tensor(ONES * value))) for value in (1, 2)] == [1, 2]
    assert "Batch that a graph cannot take" in step.compilation.reason


@pytest.mark.parametrize("setting", ["auto", True])
def test_errors_are_those_of_an_eager_step(autodiff, setting):
    model = network(autodiff)
    raised = []
    for choice in (False, setting):
        step = TrainOneStep(WithLoss(model, autodiff.mse), SGD(), compile=choice)
        with pytest.raises(Exception, match=r"(?i)shape|broadcast") as caught:
            step(batch(5)[0], batch(4)[1])
        raised.append(caught.type)
    assert raised[0] is raised[1]
    assert not autodiff.statistics(model.norm)[0].any()
    step(*batch(5))
    assert step.compilation.compiled
    for loss, error, message in (
        (lambda output, label: output, InvalidValueError, "must be a scalar"),
        (lambda output, label: autodiff.mean(label), InvalidValueError, "depends on no weight"),
        (lambda output, label: (autodiff.mean(output), 1), InvalidTypeError, "has_aux=True"),
    ):
        with pytest.raises(error, match=message):
            TrainOneStep(WithLoss(model, loss), SGD(), compile=setting)(*batch(5))


def test_true_raises_where_it_cannot_compile_and_leaves_nothing_behind(autodiff, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network(autodiff)

    def loss(output, label):
        return autodiff.mse(output, label) * float(np.sort(output.numpy(), axis=None)[0])

    step = TrainOneStep(WithLoss(model, loss), SGD(), compile=True)
    with pytest.raises(UnsupportedError, match=r"compile=True cannot take effect.*'auto'"):
        step(*batch(5))
    assert not autodiff.statistics(model.norm)[0].any()
    assert os.listdir() == []


def test_two_steps_over_shared_networks(autodiff):
    results = []
    for choice in (False, "auto"):
        maker, critic = autodiff.dense([[2.0]], [0.5]), autodiff.dense([[-1.0]], [0.25])

        def score(x, sign, maker=maker, critic=critic):
            return sign * autodiff.mean(critic(maker(x)) ** 2)

        steps = [TrainOneStep(score, SGD(0.05), trainable_weights(net), compile=choice) for net in (maker, critic)]
        results.append([step(ONES, sign) for _ in range(3) for step, sign in zip(steps, (1, -1), strict=True)])
    assert all(step.compilation.compiled for step in steps), steps[0].compilation
    assert_close(*results)


def test_a_resumed_run_equals_an_unbroken_one(autodiff, tmp_path):
    models = [network(autodiff) for _ in range(2)]
    unbroken, resumed = (TrainOneStep(WithLoss(model, autodiff.mse), AdamW(0.1), accumulate=2) for model in models)
    for size in (4, 5, 6):
        unbroken(*batch(size))
    unbroken.save(tmp_path / "run")
    resumed(*batch(7, seed=1))  # The load must reach a graph that exists already.
    resumed.load(tmp_path / "run")
    assert [unbroken(*batch(7, seed)) for seed in range(3)] == [resumed(*batch(7, seed)) for seed in range(3)]
    assert_close(*(state(autodiff, model) for model in models), tolerance=0)


def test_dropping_a_step_frees_it_and_its_model(autodiff):
    dead = []
    for _ in range(3):
        model = autodiff.mlp([[[1.0]], [0.0]] * 2)
        step = TrainOneStep(WithLoss(model, autodiff.mse), SGD())
        step(ONES, ZEROS)
        assert step.compilation.compiled
        dead.append([weakref.ref(thing) for thing in (step, model, trainable_weights(model)[-1])])
        gc.disable()
        try:
            del step, model
            assert dead[-1][0]() is None
        finally:
            gc.enable()
    gc.collect()
    # MindSpore itself holds on to the first model that it compiles, and to the weights of the last.
    assert [reference() for reference in dead[1]] == [None] * 3


def test_a_weight_in_aux_is_the_one_from_before_the_update(autodiff):
    layer = identity(autodiff)
    step = TrainOneStep(
        lambda x: (autodiff.mean(layer(x)), layer.bias), SGD(1.0), trainable_weights(layer), has_aux=True
    )
    biases = [step(ONES)[1] for _ in range(2)]
    assert ([to_numpy(bias)[0] for bias in biases], step.compilation.compiled) == ([0, -1], True)


def test_a_default_keeps_the_value_that_it_was_defined_with(autodiff):
    layer = identity(autodiff)
    losses = [lambda x, gain=gain: autodiff.mean(layer(x)) * gain for gain in (2.0, 3.0)]
    step = still(losses[0], trainable_weights(layer))
    assert (step(ONES), step.compilation.compiled) == (2, True)


def test_a_decorator_takes_effect(autodiff):
    def doubled(function):
        return functools.wraps(function)(lambda x: 2 * function(x))

    @doubled
    def loss(x):
        return autodiff.mean(layer(x))

    layer = identity(autodiff)
    assert still(loss, trainable_weights(layer))(ONES) == 2


def test_calls_leave_no_objects_behind(autodiff):
    step = TrainOneStep(WithLoss(identity(autodiff), autodiff.mse), SGD(0.01))
    counts = []
    for _ in range(2):
        for _ in range(150):
            step(ONES, ZEROS)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 50
