"""Keras chooses its framework once in a process, so each runs `cases.py` in a process of its own."""

import pytest

from tests import processes


@pytest.mark.on("tensorflow", "torch", "jax")
def test_keras_models(framework):
    arguments = ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "--backends", "numpy", "tests/keras/cases.py"]
    processes.output(*arguments, KERAS_BACKEND=framework.name)
