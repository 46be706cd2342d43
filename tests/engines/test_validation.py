"""The compiled loop that validates a plan's tensors sees every change that Python would."""

import numpy as np
import pytest

from unistep import InvalidTypeError, InvalidValueError
from unistep.backends import _registry
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("torch", "paddle")
COUNTS = [2, 70]


def warmed(framework, count):
    weights, optimizer = [framework.weight(np.zeros((2, 2))) for _ in range(count)], SGD(1.0)
    grads = [framework.tensor(np.zeros((2, 2))) for _ in weights]
    for _ in range(2):
        optimizer.apply_gradients(zip(grads, weights, strict=True))
    return optimizer, grads, weights


@pytest.mark.parametrize("count", COUNTS)
def test_it_is_in_use_and_finds_the_addresses(framework, count):
    tensors = _registry.load(framework.name).tensors
    first, second = ([framework.tensor(np.ones((3, 2)))[1:] for _ in range(count)] for _ in range(2))
    validator = tensors.validators.native(first, list(map(tensors.describe, first)))
    assert validator(second)
    assert validator.addresses.tolist() == [tensor.data_ptr() for tensor in second]
    assert not validator(second[1:])


@pytest.mark.parametrize("count", COUNTS)
def test_a_last_gradient_of_another_kind_is_noticed(framework, count):
    optimizer, grads, weights = warmed(framework, count)
    for bad, error in [
        (framework.tensor(np.zeros(4)), InvalidValueError),
        (framework.tensor(np.zeros((2, 2) + (1,) * 5)), InvalidValueError),
        (framework.tensor(np.zeros((2, 2)), "float64"), InvalidTypeError),
        (framework.tensor(np.zeros((2, 2)), "int32"), InvalidTypeError),
        (np.zeros((2, 2), "float32"), InvalidTypeError),
        (object(), InvalidTypeError),
    ]:
        optimizer.apply_gradients(zip(grads, weights, strict=True))
        with pytest.raises(error):
            optimizer.apply_gradients(zip([*grads[:-1], bad], weights, strict=True))
    values = framework.tensor([[1, 2], [3, 4]])
    sparse = values.to_sparse() if framework.name == "torch" else values.to_sparse_coo(2)
    for unusual in (framework.transpose(values, (1, 0)), sparse, None):
        optimizer.apply_gradients(zip(grads, weights, strict=True))
        optimizer.apply_gradients(zip([*grads[:-1], unusual], weights, strict=True))
    assert framework.numpy(weights[-1]).tolist() == [[-2, -5], [-5, -8]]


@pytest.mark.on("torch")
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("victim", ["gradient", "weight"])
def test_a_storage_that_has_shrunk_is_noticed(framework, count, size, victim):
    optimizer, grads, weights = warmed(framework, count)
    (grads if victim == "gradient" else weights)[-1] = shrunk = framework.library.zeros(2, 2)
    optimizer.apply_gradients(zip(grads, weights, strict=True))
    shrunk.untyped_storage().resize_(size)
    with pytest.raises(InvalidValueError, match="freed or shrunk"):
        optimizer.apply_gradients(zip(grads, weights, strict=True))
