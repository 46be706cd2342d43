"""Which code compile="auto" takes to be pure. Each impure function would go wrong in a graph without a word."""

import collections
import contextlib
import enum
import itertools
import logging
import math
import random
import time
import typing

import numpy as np
import pytest

from unistep import TrainOneStep, WithLoss, trainable_weights
from unistep._steps.compile.purity import PurityAnalysis
from unistep.backends._registry import load
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("tensorflow", "mindspore")

CALLS = 0
HISTORY, TOTALS, COUNTER, QUEUE = [], {"sum": 0}, itertools.count(), collections.deque([1])
GENERATOR, LOGGER, OPTIMIZER = np.random.default_rng(0), logging.getLogger(__name__), SGD()


class Base:
    def factor(self):
        return random.random()


class Holder(Base):
    total = 0

    def factor(self):
        return super().factor()

    @property
    def now(self):
        return time.time()

    def __getitem__(self, index):
        self.total = index
        return 1


HOLDER, FUNCTIONS = Holder(), {"noise": [np.random.rand]}


class Output(typing.NamedTuple):
    value: float

    def jittered(self):
        return self.value * random.gauss(1, 1)


class Noise(enum.Enum):
    UNIFORM = 1

    def draw(self):
        return random.uniform(0, self.value)


WEIGHTED = {time.monotonic: 0.5}


def sets_a_global():
    global CALLS
    CALLS += 1


def sets_an_item():
    TOTALS["sum"] += 1


def sets_an_item_by_an_alias(use_own=False):
    totals = TOTALS if not use_own else {}
    totals["sum"] = 1


def make_counter():
    count = 0

    def counter():
        nonlocal count
        count += 1

    return counter


def catches():
    try:
        return 1
    except TypeError:
        return 2


def imports():
    import os

    return os.getpid()


def manages():
    with contextlib.suppress(TypeError):
        return 1


IMPURE = {
    "sets the global 'CALLS'": sets_a_global,
    "sets_an_item assigns to an item": sets_an_item,
    "alias assigns to an item": sets_an_item_by_an_alias,
    "sets the outer variable 'count'": make_counter(),
    "catches exceptions": catches,
    "imports 'os'": imports,
    "contextlib.suppress is not known": manages,
    "print is not known": lambda: print(end=""),
    "np.random.rand is not known": lambda: np.random.rand(),
    "next is not known": lambda: next(COUNTER),
    "getattr is not known": lambda: getattr(HOLDER, "no" + "w"),
    "calls append()": lambda: [HISTORY.append(each) for each in range(2)],
    "GENERATOR is a numpy.random.Generator": lambda: GENERATOR.normal(),
    "QUEUE is a collections.deque": lambda: QUEUE[0],
    "Logger.debug is not known": lambda: LOGGER.debug(""),
    "random.random is not known": lambda: HOLDER.factor(),
    "time.time is not known": lambda: HOLDER.now,
    "sets the attribute 'total'": lambda: HOLDER[0],
    "FUNCTIONS['noise'][0]": lambda: FUNCTIONS["noise"][0](),
    "OPTIMIZER is a unistep": lambda: OPTIMIZER.step_count,
    "random.gauss is not known": lambda: Output(1.0).jittered(),
    "random.uniform is not known": lambda: Noise.UNIFORM.draw(),
    "a key of": lambda: sum(weight * term() for term, weight in WEIGHTED.items()),
    "uses .__dict__": lambda: HOLDER.__dict__,
}


def impurities(framework, function):
    backend = load(framework.name)
    return PurityAnalysis(backend.compiler(), backend.tensors.owns, {"the loss": function}).impurities


@pytest.mark.parametrize("reason", IMPURE)
def test_impure_code_is_found_and_named(autodiff, reason):
    assert any(reason in impurity for impurity in impurities(autodiff, IMPURE[reason]))


def test_the_step_says_what_was_found(autodiff):
    layer = autodiff.dense([[1.0]], [0.0])

    def noisy(x):
        return autodiff.mean(layer(x)) * np.random.rand()

    step = TrainOneStep(noisy, SGD(0.0), trainable_weights(layer))
    assert step.compilation == (False, "the first call will decide")
    assert len({step(np.ones((1, 1))) for _ in range(3)}) == 3
    assert step.compilation == (False, "noisy's np.random.rand is not known to be pure")


def test_ordinary_python_is_pure(autodiff):
    point = collections.namedtuple("Point", "x y")

    def ordinary(x, **options):
        outputs, by_name = [], {}
        for index, (low, high) in enumerate(zip(range(3), range(1, 4), strict=True)):
            outputs.append(x * math.sqrt(high) / np.sqrt(2 * np.pi) + low)
            by_name[index] = outputs[-1]
        if isinstance(x, Holder) or options.pop("strict", False):
            raise ValueError(f"{len(outputs)} is too many")
        return point(sum(each for each in outputs), max(by_name))

    assert impurities(autodiff, ordinary) == []


@pytest.mark.on("tensorflow")
def test_impure_code_is_found_wherever_keras_calls_it(autodiff):
    import keras

    def noisy(x, *_):
        return x * random.random()

    class Noisy(keras.Layer):
        def call(self, x):
            return noisy(x)

    class NoisyLoss(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return noisy(y_pred)

    class NoisyCell(keras.layers.SimpleRNNCell):
        def get_initial_state(self, batch_size=None):
            return [noisy(super().get_initial_state(batch_size)[0])]

    class NoisyOperation(keras.Operation):
        def call(self, x):
            return noisy(x)

        def compute_output_spec(self, x):
            return keras.KerasTensor(x.shape)

    layers, data = keras.layers, keras.Input((2, 2))
    places = [Noisy(), layers.Lambda(noisy), layers.Dense(1, noisy), keras.Sequential([Noisy()])]
    places += [layers.Dense(1, kernel_regularizer=noisy), layers.Dense(1, activity_regularizer=noisy)]
    places += [layers.GRU(1, recurrent_activation=noisy), layers.RNN(NoisyCell(1)), NoisyOperation()]
    models = [keras.Model(data, layer(data)) for layer in places]
    wrapped = [keras.remat(noisy), autodiff.library.recompute_grad(noisy), autodiff.library.function(noisy)]
    for function in (*models, *wrapped, autodiff.library.custom_gradient(noisy), WithLoss(abs, NoisyLoss())):
        assert impurities(autodiff, function) == ["noisy's random.random is not known to be pure"], function


@pytest.mark.on("mindspore")
def test_impure_code_is_found_wherever_mindspore_calls_it(autodiff):
    import mindspore
    from mindspore import nn

    def noisy(x):
        return x * random.random()

    class Noisy(nn.Cell):
        def construct(self, x):
            return noisy(x)

    class NoisyBackwards(nn.Cell):
        def bprop(self, x, output, grad):
            return (noisy(grad),)

    places = [nn.SequentialCell([Noisy()]), nn.Dense(1, 1, activation=Noisy()), NoisyBackwards(), mindspore.jit(noisy)]
    places += [mindspore.ops.InsertGradientOf(noisy), mindspore.ops.constexpr(noisy)]
    for function in places:
        assert impurities(autodiff, function) == ["noisy's random.random is not known to be pure"], function


def test_values_that_change_by_unusual_routes_are_watched(autodiff):
    class Defaults:
        gain = 1.0

    class Config(Defaults):
        pass

    config = Config()

    def loss(x, first=1.0, *, second=1.0):
        return x * config.gain * loss.beta * first * second

    loss.beta, backend = 1.0, load(autodiff.name)
    for change in (
        lambda: setattr(Config, "gain", 2.0),
        lambda: setattr(loss, "beta", 2.0),
        lambda: setattr(loss, "__defaults__", (2.0,)),
        lambda: loss.__kwdefaults__.update(second=2.0),
    ):
        analysis = PurityAnalysis(backend.compiler(), backend.tensors.owns, {"the loss": loss})
        assert (analysis.impurities, analysis.frozen.is_current()) == ([], True)
        change()
        assert not analysis.frozen.is_current()
