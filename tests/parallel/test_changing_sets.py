"""Each rank's batch reaches other weights, and others again on the next step."""

import pytest

from tests.engines.test_changing_sets import (
    FIRST_SETS,
    by_hand,
    clipped,
    compilations,
    experts,
    gradients,
    mean_of,
    random_sets,
)
from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed, assert_close

# Two for each step. The first steps have every weight, since each rank's share of one can be of a kind of its own.
BATCHES = gradients([*FIRST_SETS, (4, 5), (6, 7), (0, 1, 2, 3), (4, 5, 6, 7), *random_sets(12)])


@scenario
def with_experts(comm, framework):
    found = []
    for shard_state in (False, True):
        step, weights = experts(framework, clipped(), comm=comm, shard_state=shard_state)
        for batch in BATCHES[comm.rank : -12 : 2]:
            step(batch)
        with compilations(framework) as compiled:
            for batch in BATCHES[-12:][comm.rank :: 2]:
                step(batch)
        found.append((list(map(framework.numpy, weights)), len(compiled)))
    return found


@pytest.mark.long
def test_ranks_compile_nothing_for_a_new_set(framework):
    expected, _ = by_hand(list(map(mean_of, BATCHES[::2], BATCHES[1::2])))
    for weights, compiled in agreed(results(with_experts, framework, 2)):
        assert_close(weights, expected)
        assert compiled == 0
