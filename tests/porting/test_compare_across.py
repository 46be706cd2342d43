"""A CNN with BatchNorm, logged on every framework. Its convolution's bias has a gradient of rounding noise alone."""

import itertools

import numpy as np
import pytest

from tests import frameworks
from tests.porting import layers
from tests.porting.recorded import cnn, images, place, record
from unistep import TrainOneStep, WithLoss
from unistep._recording.compare import compare
from unistep.optimizers import AdamW
from unistep.schedules import WarmupCosine

pytestmark = pytest.mark.across
NAMES = frameworks.NAMES[1:]
SCHEDULE = WarmupCosine(3e-3, warmup_steps=5, total_steps=50)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def recorded(name, steps, optimizer=None, **options):
        step = cnn(frameworks.load(name), optimizer or AdamW(SCHEDULE), **options)
        return record(tmp_path_factory.mktemp(name) / "log", step, images(steps, channels_last=name == "tensorflow"))

    return recorded


@pytest.fixture(scope="module")
def logs(run):
    return {name: run(name, 40) for name in NAMES}


@pytest.mark.parametrize(("a", "b"), list(itertools.permutations(NAMES, 2)))
def test_a_true_port_passes(logs, a, b):
    result = compare(logs[a], logs[b])
    assert result, result
    assert "The gradient of '0.bias' is only rounding noise" in str(result)
    assert ("come in another order" in str(result)) == ("tensorflow" in (a, b))
    assert "too far apart" not in str(result)


def test_keras_default_epsilon_in_batch_norm(logs, run):
    result = compare(logs["torch"], run("tensorflow", 1, norm_eps=1e-3))
    assert place(result) == (1, "forward", None)
    assert "a norm's epsilon" in str(result)


def test_a_dense_layer_whose_inputs_were_not_permuted(logs, run):
    result = compare(logs["torch"], run("tensorflow", 1, permutes=False))
    assert place(result) == (1, "forward", None)
    assert "'5.weight'" in result.difference.hints[0]


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_fault_that_starts_late_shows_through_the_noise(logs, run, name):
    def schedule(t):
        if t == 12:
            optimizer.eps = 1e-4
        return SCHEDULE(t)

    optimizer = AdamW(schedule)
    result = compare(logs["torch"], run(name, 14, optimizer))
    assert place(result)[:2] == (13, "update")
    assert "0.bias" not in result.difference.weights


@pytest.mark.filterwarnings("ignore:The run will not go on exactly")
@pytest.mark.parametrize(
    ("kind", "name"), [("attention", "paddle"), ("attention", "tensorflow"), ("GRU", "tensorflow")]
)
def test_packed_weights_are_compared_block_by_block(kind, name, tmp_path):
    """torch packs attention's three projections into one matrix, and Keras has a GRU's gates in another order."""
    width, copies = (4, 3) if kind == "attention" else (3, 1)
    data = np.random.default_rng(0).normal(size=(3, 2, 2, 5, width))

    def make(name):
        def forward(self, x):
            output = self.layer(*[x] * copies)
            return output[0] if isinstance(output, tuple) else output

        layer = layers.attention(name) if kind == "attention" else layers.recurrent(name, kind)
        layers.output(name, layer, data[0, 0], copies=copies)
        framework = frameworks.load(name)
        model = framework.module(forward, layer=layers.randomise(name, layer, 0))
        return TrainOneStep(WithLoss(model, framework.mse), AdamW())

    original, port = make("torch"), make(name)
    original.save(tmp_path / "start")
    port.load(tmp_path / "start")
    a, b = record(tmp_path / "a", original, data), record(tmp_path / "b", port, data)
    for match in ("name", "order"):
        assert (result := compare(a, b, match=match)), result
    original.load(tmp_path / "start")
    original.train_weights[0].data[width : 2 * width].neg_()
    block = "in_proj_weight:key.weight" if kind == "attention" else "weight_ih_l0:input_weight.z"
    assert compare(record(a, original, data), b).difference.weights == (f"layer.{block}",)
