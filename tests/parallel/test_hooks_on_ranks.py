"""Each rank's hooks take effect once in each of its backward passes, before the gradients are summed."""

import pytest

from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed
from tests.parallel.test_wrapped_ranks import ddp
from tests.steps.test_gradient_hooks import KINDS, ONES, hooked
from unistep import TrainOneStep, to_numpy
from unistep.optimizers import SGD


def trained_on_ranks(comm, framework, wrap):
    found = {}
    for kind in KINDS[framework.name]:
        model, calls, _kept = hooked(framework, kind)
        step = TrainOneStep(wrap(model), SGD(1.0), accumulate=2, batch_weight=len, comm=comm)
        for _ in range(4):
            step(ONES * (1 + 2 * comm.rank))
        found[kind] = to_numpy(model.w).tolist(), len(calls)
    return found


@scenario
def on_ranks(comm, framework):
    return trained_on_ranks(comm, framework, lambda model: model)


@scenario
def under_ddp(comm, framework):
    return trained_on_ranks(comm, framework, lambda model: ddp(lambda: model))


@pytest.mark.on(*KINDS)
@pytest.mark.long
def test_across_ranks(framework):
    assert agreed(results(on_ranks, framework, 2)) == dict.fromkeys(KINDS[framework.name], ([-12, 0], 4))


@pytest.mark.on("torch")
def test_under_ddp(framework):
    assert agreed(results(under_ddp, framework, 2, engine="torch")) == dict.fromkeys(KINDS["torch"], ([-12, 0], 4))
