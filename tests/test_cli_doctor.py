"""`unistep doctor`, on real frameworks and on packages that break as theirs do."""

import importlib.metadata
import json
import os

import pytest

from tests import processes


def doctor(*arguments, folder=None, **variables):
    paths = [str(folder)] * bool(folder) + [str(processes.ROOT)]
    return processes.run("-m", "unistep", "doctor", *arguments, PYTHONPATH=os.pathsep.join(paths), **variables)


@pytest.mark.long("tensorflow")
def test_a_real_step(framework, tmp_path):
    result = doctor(framework.name, "--json", "--timeout", 500, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    (found,) = json.loads(result.stdout)["backends"]
    assert (found["status"], found["engine"]) == ("ok", "fused" if framework.fuses else "ops")
    distribution = {"paddle": "paddlepaddle"}.get(framework.name, framework.name)
    assert found["versions"][distribution] == importlib.metadata.version(distribution)
    assert list(tmp_path.iterdir()) == []


def test_each_broken_framework_is_reported_and_the_rest_are_still_tried(tmp_path):
    sources = {
        "torch": "raise ImportError('libtorch.so: undefined symbol')",
        "tensorflow": "import os; print('last words', flush=True); os.kill(os.getpid(), 9)",
        "keras": "import tensorflow",
        "paddle": "import os; os._exit(3)",
        "mindspore": "import os; os._exit(0)",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    result = doctor(folder=tmp_path, UNISTEP_BACKEND="numpy")
    assert result.returncode == 1
    assert [line.split()[1] for line in result.stdout.splitlines()[3:8]] == ["broken"] * 4 + ["ok"]
    for words in ("ImportError: libtorch.so", "signal 9", "last words", "exited with code 3", "before the step did"):
        assert words in result.stdout


def test_a_hang(tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    result = doctor("pytorch", "--timeout", 0.5, folder=tmp_path)
    assert result.returncode == 1
    assert "did not finish within 0.5 seconds" in result.stdout


PLUG_IN = """
from unistep.backends._numpy import NumpyBackend, NumpyTensors

class Doubling(NumpyTensors):
    def to_numpy(self, tensor):
        return 2 * tensor

class Backend(NumpyBackend):
    tensors = Doubling()
"""


def test_a_plug_in_that_gives_wrong_numbers(tmp_path):
    (tmp_path / "doubling.py").write_text(PLUG_IN)
    (info := tmp_path / "doubling-1.5.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: doubling\nVersion: 1.5\n")
    (info / "entry_points.txt").write_text("[unistep.backends]\ndoubling = doubling:Backend\n")
    result = doctor("doubling", "--json", folder=tmp_path)
    (found,) = json.loads(result.stdout)["backends"]
    assert (result.returncode, found["status"], found["versions"]) == (1, "broken", {"doubling": "1.5"})
    assert "not 5.0 and [0.9, 1.4, 0.1]" in found["problem"]


@pytest.mark.parametrize(("names", "code"), [([], 0), (["torch"], 1), (["jacks"], 2)])
def test_a_missing_framework_is_a_fault_only_if_it_was_named(names, code):
    hidden = "dict.fromkeys(['torch', 'tensorflow', 'paddle', 'mindspore'])"
    program = f"import sys; sys.modules.update({hidden}); from unistep._cli import main; sys.exit(main())"
    result = processes.run("-c", program, "doctor", *names)
    assert result.returncode == code, result.stdout + result.stderr
    assert ("not installed", "pip install 'unistep[torch]'", "not a backend")[code] in result.stdout + result.stderr
