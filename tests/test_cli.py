"""The `unistep` command: compare and inspect."""

import json
import os
import re

import numpy as np
import pytest

from tests import frameworks, processes
from tests.porting.recorded import arrays, batches, mlp, record
from unistep import Model
from unistep._cli import main
from unistep.optimizers import Adam

NUMPY = frameworks.load("numpy")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    return [record(folder / f"{eps}.jsonl", mlp(NUMPY, Adam(0.01, eps=eps)), batches(4)) for eps in (1e-8, 1e-3)]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def without(folder, *packages):
    """A PYTHONPATH on which importing any of these fails."""
    for package in packages:
        (folder / f"{package}.py").write_text("raise SystemExit('imported')")
    return os.pathsep.join([str(folder), str(processes.ROOT)])


def test_compare_needs_no_framework(logs, tmp_path):
    path = without(tmp_path, "torch", "tensorflow", "keras", "paddle", "mindspore", "matplotlib")
    result = processes.run("-m", "unistep", "compare", *logs, PYTHONPATH=path)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.startswith("A (numpy) and B (numpy) part at step 1, phase 'update', weight '0.weight'.")


def test_the_script_is_declared():
    assert 'unistep = "unistep._cli:main"' in (processes.ROOT / "pyproject.toml").read_text()


def test_compare_as_json(command, logs):
    code, out, _ = command("compare", *logs, "--json")
    found = json.loads(out)
    assert (code, found["same"], found["steps"], len(found["history"])) == (1, False, 4, 4)
    assert [found["difference"][key] for key in ("step", "phase", "weight")] == [1, "update", "0.weight"]
    code, out, _ = command("compare", logs[0], logs[0], "--json", "--steps", 2)
    assert (code, json.loads(out)["difference"], json.loads(out)["steps"]) == (0, None, 2)


def test_compare_passes_its_options_on(command, logs):
    assert command("compare", *logs, "--tolerance", 1e6, "--ignore", "optimizer.eps")[0] == 0
    assert "weight '0.bias'" in command("compare", *logs, "--ignore", "*.weight", "--match", "order")[1]
    assert "has shape (6,)" in command("compare", *logs, "--map", "0.bias=2.bias", "--map", "2.bias=0.bias")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "steps must be at least 1"),
        (["--tolerance", "nan"], "tolerance must be finite"),
        (["--map", "0.bias"], "expected two names"),
        (["--map", "0.bias=0.bias", "--map", "0.bias=2.bias"], "two weights of B"),
        (["--ignore", "*"], "No weight is left"),
        (["--plot", "image.txt"], "ends in .png"),
    ],
)
def test_an_error_has_its_own_exit_code(command, logs, arguments, message):
    code, out, err = command("compare", *logs, *arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_an_error_as_json(command, logs, tmp_path):
    code, out, _ = command("compare", logs[0], tmp_path / "missing", "--json")
    assert code == 2
    assert json.loads(out)["error"].startswith("Could not read")
    assert command()[0] == 2


def test_plot(command, logs, tmp_path):
    from unistep._cli.compare import draw
    from unistep._recording.compare import compare

    assert command("compare", *logs, "--plot", tmp_path / "runs.png")[0] == 1
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
    step = mlp(NUMPY, Adam(0.01))
    loss_of_a, _, parting = draw(compare(*logs)).axes[0].lines
    np.testing.assert_allclose(loss_of_a.get_ydata(), [step(*batch) for batch in batches(4)])
    assert parting.get_xdata()[0] == 1
    assert "Could not write" in command("compare", *logs, "--plot", tmp_path / "no" / "runs.svg")[2]


def test_inspect(framework, command, tmp_path):
    step, path = mlp(framework, accumulate=2, ema=0.9), tmp_path / "run.safetensors"
    for batch in batches(5):
        step(*batch)
    step.save(path, extra={"epoch": 3})
    code, out, _ = command("inspect", path, "--json")
    found = json.loads(out)
    assert (code, found["backend"], found["extra"]) == (0, framework.name, {"epoch": 3})
    expected = {"optimizer": "Adam", "step_count": 2, "skip_count": 0, "pending": 1, "loss_scale": None, "ema": 0.9}
    assert found["run"] == expected
    assert found["section_bytes"]["weights"] == 4 * 63
    norms = [np.linalg.norm(framework.numpy(weight)) for weight in step.train_weights]
    assert [each["norm"] for each in found["weights"]] == pytest.approx(norms)
    text = command("inspect", path)[1]
    assert "63 values in 4 tensors, 63 trainable" in text
    assert re.search(rf"^2\.bias +\(3,\) +float32 +{norms[3]:.4g} +\w+, \w+", text, re.MULTILINE)


def test_inspect_a_model_alone(autodiff, command, tmp_path):
    weight, bias = arrays()[:2]
    bias[:2] = np.nan
    Model(autodiff.sequential(autodiff.dense(weight, bias), autodiff.batch_norm(6))).save_weights(tmp_path / "model")
    code, text, err = command("inspect", tmp_path / "model")
    assert code == 0, err
    assert all(part in text for part in ("only a model", "2 not finite", "54 trainable"))
    assert re.search(r"mean .*\((buffer|frozen)\)", text)


def test_inspect_refuses_other_files(command, logs, tmp_path):
    path = tmp_path / "run"
    mlp(NUMPY).save(path)
    path.write_bytes(path.read_bytes()[:-1])
    for given, message in ((path, "truncated"), (logs[0], "is a log"), (tmp_path, "regular"), ("no", "No such file")):
        code, _, err = command("inspect", given)
        assert code == 2
        assert message in err
