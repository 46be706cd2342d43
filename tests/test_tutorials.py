"""The scripts in examples/ do what docs/guide/getting-started.md says."""

import csv
import importlib
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import unistep
from tests import processes

EXAMPLES = processes.ROOT / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports a script into this process, which saves starting a framework for each."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def load(name, framework):
        monkeypatch.setattr(unistep, "BACKEND", framework.name)
        return importlib.import_module(name)

    return load


def rows(path):
    with open(path) as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def test_cnn(autodiff, example, capsys, tmp_path):
    example("cnn", autodiff).main()
    assert float(re.search(r"Validation accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
    assert rows("runs/cnn.csv")[0]["epoch"] == "1"
    assert (tmp_path / "runs/cnn.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "runs/cnn.safetensors").exists()


@pytest.mark.long("mindspore")
def test_gan(autodiff, example, capsys):
    example("gan", autodiff).main()
    figures = [float(figure) for figure in re.findall(r"-?[\d.]+", capsys.readouterr().out.splitlines()[-1])]
    np.testing.assert_allclose(figures[:2], [2, -1], atol=0.3)
    np.testing.assert_allclose(figures[2:], [0.5, 0.5], atol=0.25)


@pytest.mark.long
def test_stop_and_resume(autodiff, example, capsys, tmp_path, monkeypatch):
    """Ctrl-C reaches another process at a moment that nothing chooses, and this one goes on from its file."""
    environment = os.environ | {
        "UNISTEP_BACKEND": autodiff.name,
        "PYTHONPATH": f"{processes.ROOT}{os.pathsep}{EXAMPLES}",
    }
    # It must not be able to finish before the signal comes, however busy the machine is.
    program = """if True:
        import resume, time, unistep
        unistep.callbacks.CSVLog.on_batch_end = lambda self, run: run.epoch == 3 and time.sleep(5)
        resume.main()
    """
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **options) as process:
        seen = "".join(iter(lambda: "" if (line := process.stdout.readline()).startswith("epoch 1/") else line, ""))
        process.send_signal(signal.SIGINT)
        seen += process.stdout.read()
    assert "Stopped. Run this again" in seen

    resume, log = example("resume", autodiff), f"runs/resume-{autodiff.name}.csv"
    resume.main()
    resumed, resumed_log = capsys.readouterr().out, rows(log)
    (tmp_path / "unbroken").mkdir()
    monkeypatch.chdir("unbroken")
    resume.main()
    unbroken = capsys.readouterr().out
    assert "Resuming after" in resumed
    assert "Resuming after" not in unbroken
    assert resumed.splitlines()[-1].startswith("Digest")
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert resumed_log == rows(log)


@pytest.mark.on("torch")
def test_distilgpt2_matches_a_torch_loop_on_the_whole_batch(framework, example, capsys):
    import torch

    finetune = example("finetune", framework)
    losses = finetune.main()["loss"]
    assert "Her cat is named Turnip" in capsys.readouterr().out

    net, tokenizer = finetune.load()
    batch, weights, expected = finetune.encode(tokenizer, finetune.SENTENCES), list(net.train().parameters()), []
    groups = [
        {"params": [weight for weight in weights if weight.ndim >= 2], "weight_decay": 0.1},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    for _ in range(10):
        optimizer.zero_grad()
        loss = net(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        expected.append(loss.item())
    print(f"Largest difference: {np.abs(np.subtract(losses, expected)).max():.2e}")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)


def test_they_say_how_to_choose_a_backend():
    result = processes.run(EXAMPLES / "gan.py", PYTHONPATH=str(processes.ROOT))
    assert result.returncode == 1
    assert "Set UNISTEP_BACKEND" in result.stderr
