"""Keras chooses its framework once in a process, so each runs `loss_cases.py` in a process of its own."""

import pytest

from tests import processes
from unistep import InvalidTypeError, TrainOneStep, WithLoss
from unistep.optimizers import SGD


@pytest.mark.on("tensorflow", "torch", "jax")
def test_keras_losses(framework):
    arguments = ["--quiet", "-p", "no:cacheprovider", "--backends", "numpy", "tests/keras/loss_cases.py"]
    processes.output("-m", "pytest", *arguments, KERAS_BACKEND=framework.name)


@pytest.mark.on("torch", "numpy")
def test_only_keras_takes_several_losses(framework):
    with pytest.raises(InvalidTypeError, match="Only a Keras model"):
        TrainOneStep(WithLoss(print, [framework.mse]), SGD(), [framework.weight([1.0])])
