"""A tensor that the kernel cannot vouch for raises or takes the ops engine. A mistake here would end the process."""

import pytest

from tests import processes


@pytest.mark.on("numpy", "torch", "paddle", "mindspore", "jax")  # TensorFlow has no kernel of ours.
def test_the_cases(framework, pytestconfig):
    options = ["-v", "-p", "no:cacheprovider", "--backends", framework.name, *["--long"] * pytestconfig.option.long]
    result = processes.run("-m", "pytest", *options, "tests/engines/unsound_cases.py", KERAS_BACKEND=framework.name)
    assert result.returncode == 0, result.stdout + result.stderr
