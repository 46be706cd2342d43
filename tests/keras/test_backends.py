"""Keras chooses its framework once in a process, so each runs `cases.py` in a process of its own."""

import pytest
from numpy.testing import assert_allclose

from tests import processes

PYTEST = ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "--backends", "numpy"]


@pytest.mark.on("tensorflow", "torch", "jax")
def test_keras_models(framework, pytestconfig):
    arguments = [*PYTEST, "tests/keras/cases.py", "tests/keras/state_cases.py"]
    processes.output(*arguments, *["--long"] * pytestconfig.getoption("--long"), KERAS_BACKEND=framework.name)


@pytest.mark.across
@pytest.mark.long
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_lookup_layers_beside_tensorflow(name):
    processes.output(*PYTEST, "tests/keras/state_cases.py", "-k", "vocabulary", KERAS_BACKEND=name)


@pytest.mark.across
def test_a_run_goes_on_from_framework_to_framework(tmp_path):
    """The first file is saved in the middle of a window."""
    losses, source = [], "-"
    for name in ("tensorflow", "torch", "jax"):
        printed = processes.output("-m", "tests.keras.relay", source, tmp_path / name, KERAS_BACKEND=name)
        losses.append(list(map(float, printed.split())))
        source = tmp_path / name
    assert_allclose(losses[1][:3] + losses[2][:3], losses[0][3:], rtol=1e-4)
