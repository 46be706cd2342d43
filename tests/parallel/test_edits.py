"""A weight that is resized while its state is shared out among ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.parallel.jobs import results, scenario
from unistep import TrainOneStep
from unistep.optimizers import Adam


class Table:
    def __init__(self):
        self.trainable_weights = {"table": np.arange(400_000.0).reshape(-1, 8) / 400_000}

    def __call__(self):
        table = self.trainable_weights["table"]
        return np.sum(table**2), [2 * table]


@scenario
def resized_run(comm, framework):
    found = []
    for options in ({"comm": comm, "shard_state": True}, {}):
        step = TrainOneStep(net := Table(), Adam(0.1), batch_weight=lambda: 1, **options)
        step()
        net.trainable_weights["table"] = np.concatenate([net.trainable_weights["table"], np.ones((3, 8))])
        step()
        step()
        found.append(step.optimizer.state_dict()["weights"]["table"]["state"]["mean"][::7001])
    return found


@pytest.mark.on("numpy")
def test_sharded_state_is_resized_as_whole_state_is(framework):
    for sharded, whole in results(resized_run, framework, 2):
        assert_allclose(sharded, whole, rtol=1e-12)
