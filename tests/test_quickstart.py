import re
import shutil
import subprocess
import sys

import pytest

from tests import processes

QUICKSTART = processes.ROOT / "examples/quickstart.py"


def check(output, engine):
    assert "epoch 15" in output
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    assert output.splitlines()[-1].startswith(f"Engine: {engine} ")


def test_it_learns_the_digits(framework):
    output = processes.output(QUICKSTART, UNISTEP_BACKEND=framework.name, PYTHONPATH=str(processes.ROOT))
    check(output, "fused" if framework.fuses else "ops")


def test_it_says_how_to_choose_a_backend():
    result = processes.run(QUICKSTART, PYTHONPATH=str(processes.ROOT))
    assert result.returncode == 1
    assert "Set UNISTEP_BACKEND" in result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout(tmp_path, source):
    """From a copy of the sources, so that uncommitted work is tested and no git history is needed."""
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(processes.ROOT / "unistep", project / "unistep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(processes.ROOT / name, project)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        processes.output("-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("unistep-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--message", "Sources"]):
            subprocess.run(["git", *identity, *command], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    processes.output(
        "-m", "pip", "install", *options, "--no-compile", "--ignore-installed", "--target", site, requirement
    )
    shutil.rmtree(project)
    shutil.copy(QUICKSTART, tmp_path)

    outside = {"cwd": tmp_path, "python": sys.executable, "PYTHONPATH": str(site)}
    assert processes.output("-c", "import unistep; print(unistep.__file__)", **outside).startswith(str(site))
    assert (site / "unistep/py.typed").exists()
    check(processes.output("quickstart.py", UNISTEP_BACKEND="numpy", **outside), "fused")
