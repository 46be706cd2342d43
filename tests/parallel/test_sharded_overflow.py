"""All ranks skip an update that would overflow in one rank's share of the state."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.parallel.jobs import results, scenario
from unistep import TrainOneStep
from unistep.optimizers import Adam


@scenario
def huge_gradients(comm, framework):
    found = []
    for size in (1, 100_000):  # Some ranks have no part in the first, and all have one in the second.
        weight, optimizer = np.zeros(size, "float32"), Adam(lr=1)
        step = TrainOneStep(lambda grad: (np.float32(0), [grad]), optimizer, [weight], comm=comm, shard_state=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for last in (1e20, 1e18, 1e18):
                step(np.append(np.ones(size - 1), last).astype("float32"))
        found.append((optimizer.skip_count, weight[[0, -1]]))
    return found


@pytest.mark.on("numpy")
def test_the_ranks_agree(framework):
    for found in results(huge_gradients, framework, 2):
        for skips, ends in found:
            assert skips == 1
            assert_allclose(ends, -2, rtol=1e-5)
