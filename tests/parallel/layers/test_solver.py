"""The solver alone, on NumPy arrays."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parallel.jobs import results, scenario
from tests.parallel.layers import tanh
from tests.parallel.layers.tanh import error, flat
from unistep.parallel._mgrit import CoarseWeights, Grid, Worker, critical_path

# The gradient's relative error after 1 to 4 iterations, from a prototype that matches TorchBraid: 256 layers of width
# 16, 4 levels, the worst of 3 seeds. By (whether the weights are smooth in depth, final time, mean coarse weights).
TABLE = {
    (True, 2, False): [0.4, 2e-2, 5e-4, 8e-6],
    (False, 2, False): [0.8, 0.1, 2e-2, 2e-3],
    (False, 2, True): [7e-2, 3e-3, 7e-5, 2e-6],
    (False, 5, False): [3, 1, 0.3, 9e-2],
    (False, 5, True): [0.2, 2e-2, 1e-3, 6e-5],
}


@pytest.mark.parametrize(("smooth", "final_time", "mean"), TABLE)
def test_the_errors_are_those_of_the_prototype(smooth, final_time, mean):
    problems = [(*tanh.draw(256, 16, seed, smooth=smooth), final_time) for seed in range(3)]
    for iterations, expected in enumerate(TABLE[smooth, final_time, mean], start=1):
        method = tanh.method(4, iterations)
        worst = max(error(flat(tanh.solved(*p, 4, method, mean=mean)[2]), flat(tanh.exact(*p)[2])) for p in problems)
        assert expected / 3 < worst < expected * 3


@pytest.mark.parametrize(("steps", "coarsening"), [(16, 4), (18, 4), (9, 2)])
def test_two_levels_are_exact_after_as_many_iterations_as_intervals(steps, coarsening):
    problem, intervals = (*tanh.draw(steps), 8), -(-steps // coarsening)
    exact = tanh.exact(*problem)

    def errors(iterations):
        found = tanh.solved(*problem, 2, tanh.method(2, iterations), coarsening, mean=False)
        return error(found[0], exact[0]), error(found[1], exact[1]), error(flat(found[2]), flat(exact[2]))

    assert max(errors(intervals)) < 1e-14
    assert min(errors(intervals - 2)) > 1e-9


def halve(state, level):
    return (state[::2] + state[1::2]) / 2


def double(state, level):
    return np.repeat(state, 2, axis=0)


@st.composite
def cases(draw):
    levels, coarsening = draw(st.integers(1, 4)), draw(st.integers(2, 4))
    steps = draw(st.integers(max(5, coarsening ** max(levels - 2, 0) + 1), 40))
    options = {
        "relaxations": tuple(draw(st.integers(0, 2)) for _ in range(levels - 1)),
        "skip_down_cycle": draw(st.booleans()),
        "full_multigrid": draw(st.booleans()),
        "spatial": draw(st.sampled_from([None, (halve, double)])),
    }
    return steps, levels, coarsening, options, draw(st.booleans())


@given(cases())
@settings(max_examples=60)
def test_every_method_converges_to_the_serial_result(case):
    steps, levels, coarsening, options, mean = case
    problem = (*tanh.draw(steps, batch=8), 1)
    found = tanh.solved(*problem, levels, tanh.method(levels, 60, tolerance=1e-14, **options), coarsening, mean)
    exact = tanh.exact(*problem)
    assert max(error(found[0], exact[0]), error(found[1], exact[1]), error(flat(found[2]), flat(exact[2]))) < 1e-12


def test_more_work_in_an_iteration_leaves_less_error():
    problem = (*tanh.draw(256, 8), 5)

    def residual(**options):
        return tanh.solved(*problem, 4, tanh.method(4, 3, **options), mean=False)[3].residuals[-1]

    assert residual(relaxations=(0, 0, 0)) > residual() > residual(relaxations=(1, 1, 1))
    assert residual(full_multigrid=True) < residual() / 2


def test_a_residual_is_the_jump_at_the_c_points():
    layers, data, target = tanh.draw(8)
    coarse = [data]
    for first in (0, 4):
        coarse.append(tanh.advance(layers[first], coarse[-1], 1.0))
    fine = coarse[:2]
    for index in range(8):
        fine[index // 4] = tanh.advance(layers[index], fine[index // 4], 0.25)
    found = tanh.solved(layers, data, target, 2, 2, tanh.method(2, 1), mean=False)[3]
    assert found.residuals == pytest.approx([error(np.array(coarse[1:]), np.array(fine))], rel=1e-12)


def test_a_tolerance_stops_at_the_first_residual_below_it():
    problem = (*tanh.draw(64), 2, 3)
    unlimited = tanh.solved(*problem, tanh.method(3, 6))[3].residuals
    stopped = tanh.solved(*problem, tanh.method(3, 6, tolerance=unlimited[2] * 1.01))[3]
    assert len(unlimited) == 6
    assert stopped.residuals == unlimited[:3]
    assert np.array_equal(stopped.end, tanh.solved(*problem, tanh.method(3, 3))[0])


@pytest.mark.parametrize(("ranks", "expected"), [(2, 2432), (16, 328), (64, 118), (256, 79)])
def test_the_critical_path_is_that_of_the_prototype(ranks, expected):
    grid = Grid(1024, 5, 4, ranks, None)
    counts = (critical_path(grid, tanh.method(5, 2 - backward), backward=backward) for backward in (False, True))
    assert sum(counts) == expected


def test_no_message_waits_behind_more_than_one_other():
    """If each send waits for its receiver, a wave's messages still take two turns, and not one a rank."""
    for backward in (False, True):
        for level in range(3):
            waves = [Grid(64, 3, 4, 64, rank).sweeps(level, backward).everywhere for rank in range(64)]
            queues, turns = [collections.deque(wave.before + wave.after) for wave in waves], 0
            while heads := collections.Counter(queue[0] for queue in queues if queue):
                ready, turns = [move for move, count in heads.items() if count == 2], turns + 1
                assert ready
                for move in ready:
                    queues[move.sender].popleft(), queues[move.receiver].popleft()
            assert turns == 2


# Steps, levels, coarsening and options. Some leave ranks without a point on a coarse level, or with one layer.
SPREAD = [
    (5, 1, 4, {}),
    (5, 3, 2, {}),
    (64, 4, 4, {}),
    (23, 3, 4, {"full_multigrid": True}),
    (23, 2, 16, {"relaxations": (1,), "skip_down_cycle": False}),
    (37, 4, 3, {"spatial": (halve, double)}),
    (50, 3, 4, {"tolerance": 1e-3}),
]


def spread(group):
    found = []
    for steps, levels, coarsening, options in SPREAD:
        for dtype, mean in (("float32", True), ("float64", True), ("float64", False)):
            layers, *batch = tanh.draw(steps, batch=8)
            layers = [[each.astype(dtype) for each in layer] for layer in layers]
            # States this large are past what MPI buffers, so each send waits for its receiver.
            batch = [np.tile(each, (64, 1)).astype(dtype) for each in batch]
            method, log = tanh.method(levels, 4 if "tolerance" in options else 2, **options), []
            *values, there, back = tanh.solved(layers, *batch, 3, levels, method, coarsening, mean, group, log)
            found.append(
                (*values, there.residuals + back.residuals, there.critical_path + back.critical_path, len(log))
            )
    return found


@scenario
def on_each_count(comm, framework):
    groups = [comm.split(comm.rank < count) for count in range(2, comm.size + 1)]
    return {count: spread(group._group) for count, group in enumerate(groups, start=2) if comm.rank < count}


@pytest.mark.on("numpy")
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_the_rank_count_changes_no_bit(framework, count):
    by_rank = [each[count] for each in results(on_each_count, framework, 5)[:count]]
    for alone, *ranks in zip(spread(None), *by_rank, strict=True):
        for output, of_input, _, residuals, path, taken in ranks:
            assert np.array_equal(output, alone[0])
            assert np.array_equal(of_input, alone[1])
            assert residuals == alone[3]
            assert taken <= path == ranks[0][4] <= alone[4]
        assert np.array_equal(flat({i: grads for rank in ranks for i, grads in rank[2].items()}), flat(alone[2]))
        assert sum(rank[5] for rank in ranks) == alone[5] == alone[4]


@scenario
def means(comm, framework):
    grid = Grid(23, 4, 3, comm.size, comm.rank)
    return CoarseWeights(grid).average(
        {index: [np.array(float(index**2))] for index in grid.layers}, Worker(comm._group, "means")
    )


@pytest.mark.on("numpy")
def test_a_mean_reaches_across_ranks(framework):
    found = {step: mean for each in results(means, framework, 5) for step, (mean,) in each.items()}
    assert len(found) == 8 + 3 + 1
    assert found == {step: np.mean(np.arange(step.first, step.stop) ** 2) for step in found}
