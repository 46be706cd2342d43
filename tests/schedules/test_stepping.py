"""Schedules that the user moves, alone and inside others."""

import math

import numpy as np
import pytest

from unistep import InvalidTypeError, InvalidValueError, UnistepError, UnistepWarning
from unistep.schedules import ExponentialDecay, Join, LambdaDecay, LinearWarmup, Manual, ReduceOnPlateau


def halving():
    return Manual(ExponentialDecay(1.0, 0.5))


def impatient(**options):
    return ReduceOnPlateau(1.0, factor=0.5, patience=0, **options)


def after_each(schedule, metrics, t=0):
    found = []
    for metric in metrics:
        schedule.step(metric)
        found.append(schedule(t))
    return found


def test_manual_ignores_the_count_of_updates():
    schedule = halving()
    assert after_each(schedule, [None] * 3, t=1000) == [0.5, 0.25, 0.125]
    assert schedule.step_count == 3


def test_plateau_with_patience_cooldown_and_a_floor():
    schedule = ReduceOnPlateau(1.0, factor=0.5, patience=1, cooldown=2, min_lr=0.2)
    assert after_each(schedule, [5.0] * 12) == [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.2, 0.2]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_flat_negative_metric_is_a_plateau(mode):
    assert after_each(impatient(mode=mode), [-2.0] * 3) == [1, 0.5, 0.25]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_metric_that_is_not_finite_warns_and_is_never_the_best(bad):
    schedule = impatient()
    with pytest.warns(UnistepWarning, match="no improvement"):
        schedule.step(bad)
    assert after_each(schedule, [3.0, 2.0, 2.0]) == [0.5, 0.5, 0.25]


@pytest.mark.parametrize("values", [2.5, [2.5], [[2.5]]])
def test_a_metric_may_be_a_tensor(framework, values):
    for metric in [framework.weight(values), *(framework.tensor(values, dtype) for dtype in framework.half_types)]:
        schedule = impatient()
        schedule.step(metric)
        assert repr(schedule.state_dict()["best"]) == "2.5"


def test_a_metric_of_several_numbers_raises(framework):
    with pytest.raises(InvalidValueError, match=r"metric must be one number, not of shape \(2,\)"):
        impatient().step(framework.tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    ("make", "args", "kwargs", "message"),
    [
        (halving, (3,), {}, "with no argument; got 3"),
        (halving, (), {"epoch": 3}, "got epoch"),
        (impatient, (), {}, r"step\(metric\).*got no metric"),
        (impatient, (1.0,), {"epoch": 3}, "got epoch"),
        (impatient, ("1.0",), {}, "metric must be a number"),
        (impatient, (np.array(True),), {}, "metric must be a number"),
        (lambda: Manual(Join([1.0, impatient()], [5])), (), {}, "got no metric"),
    ],
)
def test_a_wrong_call_raises_and_moves_nothing(make, args, kwargs, message):
    schedule = make()
    with pytest.raises(InvalidTypeError, match=message):
        schedule.step(*args, **kwargs)
    assert schedule.state_dict() == make().state_dict()


def test_a_warning_that_is_an_error_moves_nothing():
    schedule = Manual(impatient())
    with pytest.raises(UnistepWarning):
        schedule.step(math.nan)
    assert schedule.state_dict() == Manual(impatient()).state_dict()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: LinearWarmup(inner, 4, 0, 1.0),
        lambda inner: Join([0.3, inner], [4]),
        lambda inner: Join([inner, 0.3, LinearWarmup(inner, 1, 0, 1.0)], [1, 2]),
        lambda inner: LambdaDecay(1.0, inner),
        Manual,
    ],
)
def test_a_step_reaches_the_schedule_inside_once_and_is_saved(wrap):
    for make, metrics, expected in [(halving, [None] * 2, [0.5, 0.25]), (impatient, [1.0] * 3, [1, 0.5, 0.25])]:
        schedule, fresh = wrap(make()), wrap(make())
        assert after_each(schedule, metrics, t=4) == expected
        fresh.load_state_dict(schedule.state_dict())
        assert fresh(4) == 0.25


def test_a_warmup_around_manual_still_counts_updates():
    schedule = LinearWarmup(halving(), 4, 0, 1.0)
    schedule.step()
    assert [schedule(t) for t in range(6)] == [0, 0.25, 0.5, 0.75, 0.5, 0.5]


def test_inside_manual_a_piece_moves_only_while_it_is_in_use():
    # The first two metrics come from the warm-up. Had they counted, 9 would be no improvement.
    warm = Manual(LinearWarmup(impatient(), 2, 0, 1.0))
    assert after_each(warm, [1.0, 1.0, 9.0, 9.0]) == [0.5, 1, 1, 0.5]
    joined = Manual(Join([halving(), impatient(), halving()], [2, 4]))
    assert after_each(joined, [1.0, 1.0, 9.0, 9.0, 9.0]) == [0.5, 1, 1, 1, 0.5]


def test_a_join_does_not_guess_which_piece_to_move():
    first, second = halving(), halving()
    joined = Join([first, second], [5])
    with pytest.raises(InvalidTypeError, match=r"Manual\(Join"):
        joined.step()
    second.step()
    assert (joined(0), joined(5)) == (1, 0.5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.update(count=-1),
        lambda state: state.update(extra=1),
        lambda state: state.pop("schedule"),
        lambda state: state.update(schedule=[]),
        lambda state: state["schedule"]["schedules.0"].update(count=1.5),
        lambda state: state["schedule"]["schedules.1"].update(lr=-1.0),
        lambda state: state["schedule"]["schedules.1"].update(best=math.nan),
        lambda state: state["schedule"]["schedules.1"].update(bad_steps=None),
        lambda state: state["schedule"]["schedules.1"].update(cooldown_left="1"),
    ],
)
def test_a_bad_state_changes_nothing(spoil):
    moved, target, fresh = (Manual(Join([halving(), impatient()], [2])) for _ in range(3))
    after_each(moved, [1.0] * 5)
    state = moved.state_dict()
    spoil(state)
    with pytest.raises(UnistepError):
        target.load_state_dict(state)
    assert target.state_dict() == fresh.state_dict()


def test_a_plain_schedule_refuses_state():
    with pytest.raises(InvalidValueError, match="count"):
        ExponentialDecay(1.0, 0.5).load_state_dict(halving().state_dict())
