"""What unistep 0.1 wrote on each backend loads whole, and goes on as it did there, in a model with other weights."""

import json

import pytest
from numpy.testing import assert_allclose, assert_equal

from tests import frameworks
from tests.checkpoint import release_0_1 as old
from unistep import Model
from unistep._cli import main
from unistep.porting import compare

pytestmark = pytest.mark.filterwarnings("error::unistep.UnistepWarning")


@pytest.fixture
def folder(framework):
    return old.FOLDER / framework.name


def assert_as_before(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


def test_a_step_goes_on_from_mid_window_as_its_log_says(framework, folder, tmp_path):
    net, step = old.stepping(framework, seed=1)
    report = step.load(folder / "step.safetensors")
    assert (report.not_carried, report.extra, step.pending) == ((), {"epoch": 3}, 1)
    assert_as_before(old.go_on(net, step, tmp_path / "log"), old.read(folder / "expected.json")["step"])
    result = compare(folder / "log.jsonl", tmp_path / "log")
    assert (result.same, len(result.history)) == (True, 2), result


def test_weights_and_a_state_dict(framework, folder):
    net, step = old.stepping(framework, seed=1)
    expected, state = old.read(folder / "expected.json"), old.read(folder / "optimizer.json")
    assert Model(net).load_weights(folder / "weights.safetensors").not_carried == ()
    assert_allclose(old.output(net), expected["step"]["output"], atol=1e-4)
    step.optimizer.bind(net).load_state_dict(state)
    assert_equal(step.optimizer.state_dict()["weights"], state["weights"])
    updated = old.update_with_ones(framework, net, step.optimizer, step.train_weights)
    assert_allclose(updated, expected["updated"], atol=1e-4)


def test_a_model_goes_on_from_mid_epoch(framework, folder, tmp_path):
    found = old.fit(framework, 1, tmp_path, resume=folder / "fit.safetensors")
    assert_as_before(found, old.read(folder / "expected.json")["fit"])
    assert found["seen"].tolist() == [old.EPOCHS] * 3
    assert not list(tmp_path.iterdir())  # The Checkpoint remembers that the first epoch had the highest rate.


@pytest.mark.parametrize("backend", frameworks.ALL)
def test_the_command_reads_them_without_the_framework(backend, capsys):
    for name, updates in (("step", 1), ("fit", 4), ("weights", None)):
        assert main(["inspect", "--json", str(old.FOLDER / backend / f"{name}.safetensors")]) == 0
        shown = json.loads(capsys.readouterr().out)
        assert (shown["backend"], shown["run"] and shown["run"]["step_count"]) == (backend, updates)
    assert main(["compare", *[str(old.FOLDER / backend / "log.jsonl")] * 2]) == 0
