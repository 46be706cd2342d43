"""A CNN with BatchNorm, logged on every framework. Its convolution's bias has a gradient of rounding noise alone."""

import itertools

import pytest

from tests import frameworks
from tests.porting.recorded import cnn, images, place, record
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
