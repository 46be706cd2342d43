import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import frameworks, processes, reference
from tests.checkpoint import runs
from tests.steps import small
from tests.steps.small import assert_identical, rows
from unistep import TrainOneStep, UnistepWarning, WithLoss
from unistep._checkpoint import tensor_io
from unistep.optimizers import SGD, Adafactor, Adam, AdamW, Group, Momentum, Nadam, ScheduleFreeAdamW
from unistep.schedules import CosineAnnealingDecay, Manual, ReduceOnPlateau, StepDecay
from unistep.transforms import GradientNoise


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_run_resumed_in_mid_window_equals_an_unbroken_one(framework, path):
    np.random.seed(0)
    step, state = runs.make(framework)
    runs.advance(step, range(runs.STOP))
    assert step.pending == 2
    step.save(path)
    expected = runs.finish(step, state)
    assert step.optimizer.step_count >= 4

    assert step.load(path).not_carried == ()
    assert_identical(runs.finish(step, state), expected)

    result = path.with_name("result.npz")
    processes.output("-m", "tests.checkpoint.runs", framework.name, path, result)
    assert_identical(np.load(result).values(), expected)


def test_saving_does_not_change_the_run(framework, path):
    def run(saves):
        step, weights = small.mlp(framework, Adam(lr=0.1), accumulate=2, ema=0.5)
        random.seed(0)
        for number in range(5):
            if saves:
                step.save(path)
            step(*reference.batch(number))
        return *weights(), random.random()

    assert_identical(run(True), run(False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Nadam(lr=0.1, engine="ops"),
        lambda: Adafactor(lr=0.1, transforms=[GradientNoise(0.1, seed=3)]),
        lambda: ScheduleFreeAdamW(lr=0.1, groups=[Group("*bias", lr_scale=2)]),
    ],
    ids=["scalars", "factored", "groups"],
)
def test_every_kind_of_state_comes_back(autodiff, make, path):
    (step, expected), (resumed, found) = (small.mlp(autodiff, make()) for _ in range(2))
    for number in range(2):
        step(*reference.batch(number))
    step.save(path)
    resumed.load(path)
    for each in (step, resumed):
        each(*reference.batch(2))
    assert_identical(found(), expected())


def test_state_on_a_device_is_refilled_in_blocks(autodiff, path, monkeypatch):
    monkeypatch.setattr(tensor_io, "BLOCK_BYTES", 40)
    step, weights = small.mlp(autodiff, Adam(lr=0.1, engine="ops"))
    step(*reference.batch(0))
    step.save(path)
    results = []
    for _ in range(2):
        step(*reference.batch(1))
        results.append(weights())
        step.load(path)
    assert_identical(*results)


def test_state_is_restored(framework, path):
    (step, _), (resumed, weight) = (small.linear(framework, Momentum(lr=0.1)) for _ in range(2))
    step(rows(1))
    step.save(path)
    resumed.load(path)
    resumed(rows(1))
    assert_allclose(framework.numpy(weight), -0.29, rtol=1e-6)


def test_a_cosine_goes_on_where_it_was(path):
    numpy = frameworks.load("numpy")
    step, resumed = (small.linear(numpy, SGD(lr=CosineAnnealingDecay(1e-3, 100)))[0] for _ in range(2))
    for _ in range(45):
        step(rows(1))
    step.save(path)
    resumed.load(path)
    assert_allclose(resumed.optimizer.current_lr, 5.782172e-4, rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(lambda: Manual(StepDecay(1.0, 1)), ()), (lambda: ReduceOnPlateau(1.0, patience=1), (5.0,))],
)
def test_a_schedules_own_state_comes_back(path, make, arguments):
    step, resumed = (small.linear(frameworks.load("numpy"), SGD(lr=make()))[0] for _ in range(2))
    for _ in range(2):
        step.optimizer.lr.step(*arguments)
    step.save(path)
    resumed.load(path)
    resumed.optimizer.lr.step(*arguments)
    assert_allclose(resumed.optimizer.current_lr, 0.1 if arguments else 0.001)


def test_weights_and_state_go_by_name_not_position(path):
    def make(names):
        weights = {name: np.zeros(1) for name in names}
        grads = [np.array([{"a": 1.0, "b": 10.0}[name]]) for name in names]
        return TrainOneStep(lambda: (0.0, grads), Momentum(lr=0.1), weights), weights

    (step, _), (resumed, weights) = make("ab"), make("ba")
    step()
    step.save(path)
    resumed.load(path)
    resumed()
    assert_allclose([weights["a"], weights["b"]], [[-0.29], [-2.9]])


def test_a_half_weights_master_is_not_rounded(framework, path):
    for dtype in framework.half_types:
        (step, _), (resumed, weight) = (small.linear(framework, SGD(1.0), 1, dtype, loss_scale=1) for _ in range(2))
        step(rows(-(2**-12)))
        step.save(path)
        resumed.load(path)
        assert framework.numpy(weight) == 1
        assert resumed.optimizer.state_dict()["weights"]["w"]["state"]["master.weight"] == 1 + 2**-12


@pytest.mark.parametrize("block_bytes", [24, 1 << 22])
def test_every_type_and_shape_comes_back_bit_for_bit(framework, path, monkeypatch, block_bytes):
    monkeypatch.setattr(tensor_io, "BLOCK_BYTES", block_bytes)
    kinds = [(dtype, (7, 3)) for dtype in ("float32", "float64", "complex64", *framework.half_types)]
    kinds += [("float32", ()), ("complex128", ()), ("float32", (0, 2)), ("float32", (33,)), ("float32", (1, 4, 5))]

    def make(seed):
        generator, weights = np.random.default_rng(seed), []
        for dtype, shape in kinds:
            values = generator.normal(size=shape)
            weights.append(framework.weight(values + 1j * values**2 if "complex" in dtype else values, dtype))
        return TrainOneStep(lambda: None, SGD(), weights), lambda: list(map(framework.numpy, weights))

    (step, expected), (resumed, found) = make(0), make(1)
    step.save(path)
    resumed.load(path)
    assert_identical(found(), expected())


@pytest.mark.on("torch", "tensorflow", "paddle")
def test_an_open_window_of_sparse_gradients_stays_sparse(autodiff, path):
    def make():
        table = autodiff.embedding(np.arange(12).reshape(6, 2) / 10, sparse=True)
        return TrainOneStep(WithLoss(table, autodiff.mse), Adam(lr=0.1, lazy=True), accumulate=3)

    step, resumed = make(), make()
    for ids in ([5, 4], [4, 4], [3, 3], [0, 1], [1, 2]):
        step(np.array(ids), np.ones((2, 2)))
    step.save(path)
    resumed.load(path)
    for each in (step, resumed):
        each(np.array([0, 3]), np.ones((2, 2)))
    assert_identical(map(autodiff.numpy, resumed.train_weights), map(autodiff.numpy, step.train_weights))


def test_loading_an_earlier_checkpoint_drops_what_came_after(framework, path):
    step, weight = small.linear(framework, Momentum(lr=1.0), accumulate=2, ema=0.5)
    step.save(path)
    for _ in range(3):
        step(rows(100))
    step.load(path)
    assert (step.pending, step.last, step.optimizer.step_count) == (0, None, 0)
    for _ in range(2):
        step(rows(-8))
    with step.averaged_weights():
        assert framework.numpy(weight) == 4


def test_two_steps_over_shared_networks_train_their_own_and_resume(autodiff, path):
    class Critic(WithLoss):
        def forward(self, noise, real):
            scores = [autodiff.mean(self.backbone_network(each)) for each in (self.maker(noise), real)]
            return scores[0] - scores[1]

    def make():
        maker, critic = autodiff.dense([[1.0]], [0.0]), autodiff.dense([[2.0]], [0.0])
        with_loss = Critic(critic, None)
        with_loss.maker = maker
        steps = [TrainOneStep(with_loss, Momentum(0.1), unistep.trainable_weights(net)) for net in (maker, critic)]
        return steps, lambda: [autodiff.dense_arrays(net)[0].item() for net in (maker, critic)]

    (steps, expected), (resumed, found) = make(), make()
    steps[0](rows(1), rows(3))
    assert_allclose(expected(), [0.8, 2], rtol=1e-6)
    steps[1](rows(1), rows(3))
    assert_allclose(expected(), [0.8, 2.24], rtol=1e-6)
    for step, twin in zip(steps, resumed, strict=True):
        step.save(path)
        twin.load(path)
    for step in (*steps, *resumed):
        step(rows(1), rows(3))
    assert found() == expected()


def test_extra_comes_back(path):
    step, _ = small.linear(frameworks.load("numpy"), SGD())
    step.save(path)
    assert step.load(path).extra is None
    step.save(str(path), {"épocas": (1, np.int64(2)), "best": np.float32(0.5), "worst": np.inf, "done": False})
    assert step.load(str(path)).extra == {"épocas": [1, 2], "best": 0.5, "worst": np.inf, "done": False}


def test_the_random_state_can_be_left_alone(path):
    step, _ = small.linear(frameworks.load("numpy"), SGD())
    random.gauss(0, 1), np.random.normal()  # Each now has a second number in hand.
    step.save(path)
    first = random.gauss(0, 1), np.random.normal(), random.random(), np.random.random()
    step.load(path, random_state=False)
    assert random.gauss(0, 1) != first[0]
    step.load(path)
    assert (random.gauss(0, 1), np.random.normal(), random.random(), np.random.random()) == first


@pytest.mark.on("tensorflow")
def test_the_global_generators_of_keras_and_tensorflow_come_back(framework, path):
    import keras
    import tensorflow as tf

    def draw():
        return keras.random.normal([2]), tf.random.get_global_generator().normal([2])

    step, _ = small.linear(framework, SGD())
    draw()
    step.save(path)
    expected = draw()
    step.load(path)
    assert_identical(draw(), expected)


@pytest.mark.on("mindspore")
def test_dropout_that_cannot_be_restored_is_reported(framework, path):
    step, _ = small.normalised(framework, SGD(), dropout=0.5)
    step.save(path)
    with pytest.warns(UnistepWarning, match="will not go on exactly"):
        assert step.load(path).not_carried == ("random/layers.2",)


@pytest.mark.on("torch")
def test_a_dynamic_scale_that_the_step_does_not_have_is_reported(framework, path):
    small.linear(framework, SGD(), loss_scale="dynamic")[0].save(path)
    with pytest.warns(UnistepWarning, match="loss_scale"):
        assert small.linear(framework, SGD())[0].load(path).not_carried == ("loss_scale",)


@pytest.mark.on("torch", "paddle", "mindspore")
def test_buffers_come_back_but_not_transient_ones(framework, path):
    def make(value):
        model = framework.module(lambda self, data: self.dense(data), dense=framework.dense([[1.0]], [0.0]))
        model.register_buffer("count", framework.tensor([value], "int64"))
        model.register_buffer("mask", framework.tensor([value], "bool"))
        model.register_buffer("cache", framework.tensor([value] * (value + 1)), False)
        return TrainOneStep(WithLoss(model, framework.mse), AdamW()), model

    (step, _), (resumed, model) = make(3), make(0)
    step.save(path)
    resumed.load(path)
    assert [framework.numpy(each).tolist() for each in (model.count, model.mask, model.cache)] == [[3], [True], [0]]


@pytest.mark.on("torch")
def test_a_load_keeps_memory_formats_and_ties_and_stops_older_graphs(framework, path):
    import torch

    def make():
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.Conv2d(2, 2, 2))
        model[1].bias = model[0].bias
        return model

    saved, model = make(), make().to(memory_format=torch.channels_last)
    TrainOneStep(WithLoss(torch.compile(saved, backend="eager"), framework.mse), SGD()).save(path)
    loss = model(torch.ones(1, 2, 3, 3)).sum()
    TrainOneStep(WithLoss(model, framework.mse), SGD()).load(path)
    assert_identical(model.state_dict().values(), saved.state_dict().values())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
