"""Installs the package of docs/writing-a-backend.md with pip, and uses it from new processes."""

import os
import re
import shutil
import textwrap

import pytest

from tests import processes
from tests.conformance import toy_package
from unistep import backends, testing


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs Python beside the page's scripts, where only the installed copy of the package can be found."""
    source, site = toy_package.write(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    options = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    processes.output("-m", "pip", "install", *options, "--disable-pip-version-check", "--target", site, source)
    shutil.rmtree(source / "toy")
    path = os.pathsep.join(map(str, (site, processes.ROOT)))
    return lambda *arguments, **variables: processes.output(*arguments, cwd=source, PYTHONPATH=path, **variables)


@pytest.mark.parametrize(("variables", "selected"), [({"UNISTEP_BACKEND": " Toy"}, "toy"), ({}, "None")])
def test_it_trains(run, variables, selected):
    # The backend's module comes first, and so is the one that imports unistep.
    script = "import toy.backend, train, unistep; print(unistep.BACKEND, train.step.optimizer.engines()['bias'].engine)"
    assert run("-c", script, **variables).splitlines() == ["[[2.0], [-3.0]] [1.0]", f"{selected} fused"]


def test_it_passes_the_suite_under_its_own_pytest(run):
    report = run(
        "-m", "pytest", "--quiet", "-p", "no:cacheprovider", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS=""
    )
    assert report.splitlines()[-1].startswith(f"{len(testing.CHECKS)} passed in ")


def test_its_checkpoint_crosses_to_another_backend(run):
    script = """
        import numpy as np, toy, unistep
        from unistep.optimizers import Adam

        net = toy.Dense(np.arange(6).reshape(3, 2), np.zeros(2))
        unistep.TrainOneStep(unistep.WithLoss(net, print), Adam()).save("run.safetensors")
        arrays = {"weight": np.zeros((2, 3), "float32"), "bias": np.ones(2, "float32")}
        names = {name: name for name in arrays}
        unistep.TrainOneStep(print, Adam(), arrays).load("run.safetensors", mapping=names, random_state=False)
        print(arrays["weight"].tolist(), arrays["bias"].tolist())
    """
    assert run("-c", textwrap.dedent(script)) == "[[0.0, 2.0, 4.0], [1.0, 3.0, 5.0]] [0.0, 0.0]"


def test_the_page_needs_only_the_contract_that_it_lists():
    contract = toy_package.PAGE.partition("## The contract")[2].partition("## Testing it")[0]
    rows = re.findall(r"^\| (`.*?) \|", contract, re.MULTILINE)
    listed = {name for row in rows for name in re.findall(r"`(\w+)", row)}
    members = {*dir(backends.Backend), *dir(backends.Tensors), "tensors", "library", "name", *backends.__all__}
    assert listed <= members
    assert backends.Backend.__abstractmethods__ | backends.Tensors.__abstractmethods__ <= listed
    assert set(re.findall(r"^    def (\w+)\(self", toy_package.FILES["toy/backend.py"], re.MULTILINE)) <= listed
    assert not re.search(r"unistep[\w.]*\._", "".join(toy_package.FILES.values()))
