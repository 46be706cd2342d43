"""Schedules as the rate of a real optimizer. With a gradient of 1, SGD moves a weight by exactly the rate."""

import numpy as np
import pytest

from unistep import NonFiniteWarning, UnistepError
from unistep.optimizers import SGD, Group, Momentum
from unistep.schedules import (
    CosineAnnealingDecay,
    ExponentialDecay,
    LinearWarmup,
    Manual,
    PiecewiseDecay,
    ReduceOnPlateau,
    WarmupCosine,
)


def moves(optimizer, weight, count=1):
    found = []
    for _ in range(count):
        weight[...] = 0
        optimizer.apply_gradients([(np.ones_like(weight), weight)])
        found.append(-weight.item())
    return found


def test_cosine_on_resume():
    first, second = (SGD(lr=CosineAnnealingDecay(1e-3, T_max=100)) for _ in range(2))
    moves(first, np.zeros(1), 45)
    second.load_state_dict(first.state_dict())
    assert second.current_lr == pytest.approx(5.782172e-4, abs=5e-11)
    assert moves(second, np.zeros(1)) == pytest.approx([5.782172e-4], abs=5e-11)


@pytest.mark.parametrize(
    "schedule", [WarmupCosine(1e-3, 20, 300), LinearWarmup(CosineAnnealingDecay(1e-3, 280), 20, 0, 1e-3)]
)
def test_end_of_warmup(schedule):
    found = moves(SGD(lr=schedule), np.zeros(1), 22)
    assert found[20] == 1e-3
    assert found[19] == pytest.approx(9.5e-4, rel=1e-14)
    assert found[21] < 1e-3


def test_a_skipped_update_does_not_move_the_schedule():
    optimizer, weight = SGD(lr=PiecewiseDecay([1], [0.1, 0.01])), np.zeros(1)
    with pytest.warns(NonFiniteWarning):
        optimizer.apply_gradients([(np.array([np.inf]), weight)])
    assert moves(optimizer, weight, 2) == [0.1, 0.01]


def plateau():
    return ReduceOnPlateau(1.0, factor=0.5, patience=1, cooldown=1)


@pytest.mark.parametrize("stop", range(8))
@pytest.mark.parametrize(
    ("make", "metric", "expected"),
    [
        (lambda: Manual(ExponentialDecay(1.0, 0.5)), None, [0.5**n for n in range(8)]),
        (plateau, 1.0, [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (lambda: LinearWarmup(plateau(), 2, 0, 1.0), 1.0, [0, 0.5, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (lambda: Manual(LinearWarmup(plateau(), 2, 0, 1.0)), 1.0, [0, 0.5, 1, 1, 1, 0.5, 0.5, 0.5]),
    ],
    ids=["manual", "plateau", "warm-up by updates", "warm-up by hand"],
)
def test_resuming_at_any_point_gives_the_same_run(make, metric, expected, stop):
    optimizer, weight, found = SGD(lr=make()), np.zeros(1), []
    for epoch in range(8):
        if epoch == stop:
            state, optimizer = optimizer.state_dict(), SGD(lr=make())
            optimizer.load_state_dict(state)
        found += moves(optimizer, weight)
        optimizer.lr.step(metric)
    assert found == expected


def test_the_schedule_of_a_group_is_resumed():
    first, second = (SGD(groups=[Group("w", lr=Manual(ExponentialDecay(1.0, 0.5)))]) for _ in range(2))
    first.groups[0].lr.step()
    second.load_state_dict(first.state_dict())
    weight = np.zeros(1)
    assert moves(second.bind({"w": weight}), weight) == [0.5]


@pytest.mark.parametrize("fault", ["schedule", "weight", "kind"])
def test_a_failed_load_leaves_the_schedule_and_the_count_alone(fault):
    saved, weight = Momentum(lr=Manual(plateau())), np.zeros(1)
    moves(saved.bind({"w": weight}), weight, 2)
    for _ in range(3):
        saved.lr.step(1.0)
    state = saved.state_dict()
    if fault == "schedule":
        state["schedules"]["optimizer"]["count"] = -3
    target = Momentum(lr=plateau() if fault == "kind" else Manual(plateau()))
    # The weights go in after the schedule, so a wrong shape makes the optimizer take the schedule's state back.
    target.bind({"w": np.zeros(2 if fault == "weight" else 1)})
    before = target.lr.state_dict()
    with pytest.raises(UnistepError):
        target.load_state_dict(state)
    assert (target.lr.state_dict(), target.current_lr, target.step_count) == (before, 1.0, 0)
