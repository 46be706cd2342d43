"""Models in a closure, and averaged statistics, on several ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed, error_of
from unistep import TrainOneStep, named_weights
from unistep.optimizers import SGD


@scenario
def in_a_closure(comm, framework):
    net, teacher, mode = framework.batch_norm(1), framework.batch_norm(1), {}
    if framework.name == "tensorflow":
        mode = {"training": True}
    else:
        framework.set_training(net, True)
        framework.set_training(teacher, True)

    def loss(x):
        return framework.mse(net(x, **mode), teacher(x, **mode))

    step = TrainOneStep(loss, SGD(), list(named_weights(net).values()), comm=comm, ema=0.5, compile=False)
    for _ in range(2):
        step(np.full((6, 1), 12.0) if comm.rank else np.full((2, 1), 4.0))
    means = [framework.statistics(each)[0] for each in (net, teacher)]
    with step.averaged_weights():
        return [*means, framework.statistics(net)[0]]


def test_statistics_are_those_of_all_ranks_and_so_is_their_average(autodiff):
    assert_allclose(agreed(results(in_a_closure, autodiff, 2)), [[1.9], [1.9], [(1 + 1.9) / 2]], rtol=1e-5)


@scenario
def on_one_rank_alone(comm, framework):
    net, teacher = framework.batch_norm(1), abs
    step = TrainOneStep(lambda x: (net(x) * teacher(x)).mean(), SGD(), net.parameters(), comm=comm)
    step(np.ones((2, 1)))
    teacher = framework.batch_norm(1) if comm.rank else abs
    return error_of(step, np.ones((2, 1)))


@pytest.mark.on("torch")
def test_a_model_that_one_rank_alone_comes_to_use_raises_on_all(framework):
    for error in results(on_one_rank_alone, framework, 2):
        assert "'other#1.running_mean' is missing on rank 0" in str(error)
