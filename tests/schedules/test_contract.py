"""What holds for every schedule."""

import copy
import inspect
import json
import math
import pickle

import numpy as np
import pytest

from tests.schedules import examples
from tests.schedules.examples import TABLE, arguments, build, rates
from unistep import InvalidAttributeError, InvalidTypeError, InvalidValueError, UnistepError, schedules
from unistep.schedules import LambdaDecay, Manual, Schedule

STEPPED = ("Manual", "ReduceOnPlateau")
every = pytest.mark.parametrize("name", TABLE)
every_plain = pytest.mark.parametrize("name", [name for name in TABLE if name not in STEPPED])
every_argument = pytest.mark.parametrize(("name", "argument"), [(name, each) for name in TABLE for each in TABLE[name]])


def test_the_table_has_every_schedule_and_argument():
    public = {name: getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"}
    assert {name: list(inspect.signature(kind).parameters) for name, kind in public.items()} == {
        name: list(row) for name, row in TABLE.items()
    }


@every_argument
def test_every_argument_changes_the_result(name, argument):
    other = build(name, **{argument: TABLE[name][argument][1]})
    assert np.abs(np.subtract(rates(build(name)), rates(other))).max() > 1e-3


@every_argument
@pytest.mark.parametrize("bad", [None, "0.1", -1, math.nan, math.inf, {}])
def test_a_bad_argument_is_named(name, argument, bad):
    with pytest.raises(UnistepError, match=f"{name}: {argument} "):
        build(name, **{argument: bad})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("StepDecay", {"step_size": 0}, "step_size must be at least 1"),
        ("StepDecay", {"step_size": 2.5}, "step_size must be an integer"),
        ("ExponentialDecay", {"gamma": 1.01}, "gamma must be at least 0 and at most 1"),
        ("MultiStepDecay", {"milestones": [5, 5]}, "milestones must be strictly increasing"),
        ("MultiStepDecay", {"milestones": []}, "milestones is empty"),
        ("MultiStepDecay", {"milestones": [1, 2.5]}, r"milestones\[1\] must be an integer"),
        ("PiecewiseDecay", {"values": [0.1, 0.2]}, "values must have one more item than boundaries, so 3, not 2"),
        ("PiecewiseDecay", {"values": [0.1] * 4}, "so 3, not 4"),
        ("PiecewiseDecay", {"boundaries": [0, 4]}, r"boundaries\[0\] must be at least 1"),
        ("Join", {"boundaries": [3]}, "schedules must have one more item"),
        ("LinearWarmup", {"start_lr": 0.9}, "start_lr must be at most end_lr"),
        ("WarmupCosine", {"total_steps": 5}, "total_steps includes the warm-up"),
        ("WarmupCosine", {"warmup_steps": 0}, "start_lr has no effect"),
        ("WarmupCosine", {"end_lr": 0.6}, "end_lr must be at most learning_rate"),
        ("WarmupStableDecay", {"start_lr": 0.6}, "start_lr must be at most learning_rate"),
        ("WarmupStableDecay", {"decay_steps": 26}, r"at least warmup_steps \+ decay_steps \(31\)"),
        ("OneCycle", {"pct_start": 0.01}, "pct_start"),
        ("OneCycle", {"pct_start": 0.6}, "above 1 and below 21"),
        ("OneCycle", {"cycle_momentum": True}, "no argument 'cycle_momentum'"),
        ("OneCycle", {"learning_rate": 0.1}, "Did you mean max_lr"),
        ("StepDecay", {"lr": 0.1}, "Did you mean learning_rate"),
        ("ReduceOnPlateau", {"factor": 1}, "factor must be at least 0 and below 1"),
        ("ReduceOnPlateau", {"min_lr": 0.6}, "min_lr must be at most learning_rate"),
        ("Manual", {"schedule": 0.1}, "schedule must be a schedule"),
        ("Manual", {"schedule": schedules.StepDecay}, "is the class StepDecay"),
    ],
)
def test_arguments_that_do_not_fit(name, changes, message):
    with pytest.raises(UnistepError, match=message):
        build(name, **changes)


@every
def test_last_epoch_and_verbose_say_what_to_do(name):
    with pytest.raises(InvalidTypeError, match=r"'last_epoch'.*state_dict"):
        build(name, last_epoch=4)
    with pytest.raises(InvalidTypeError, match=r"'verbose'.*current_lr"):
        build(name, verbose=True)
    with pytest.raises(InvalidTypeError, match="no last_epoch or verbose"):
        getattr(schedules, name)(*arguments(name).values(), -1)


@every
@pytest.mark.parametrize("t", [0, 7, np.int32(2**31 - 1), 2**63, 10**400], ids=["0", "7", "int32", "2^63", "10^400"])
def test_the_rate_is_a_plain_finite_float(name, t):
    value = build(name)(t)
    assert type(value) is float
    assert 0 <= value <= 1


@every
def test_a_bad_count_raises(name):
    for t, error in [(-1, InvalidValueError), (1.5, InvalidTypeError), (True, InvalidTypeError)]:
        with pytest.raises(error, match="the count t"):
            build(name)(t)


@every
def test_a_call_changes_nothing(name):
    schedule = build(name)
    for t in (50, 3, 3, 1000, 0):
        schedule(t)
    assert rates(schedule) == rates(build(name))


@every_argument
def test_arguments_cannot_be_changed(name, argument):
    schedule = build(name)
    with pytest.raises(InvalidAttributeError, match=r"optimizer\.lr"):
        setattr(schedule, argument, TABLE[name][argument][1])
    with pytest.raises(InvalidAttributeError):
        delattr(schedule, argument)


def test_an_attribute_of_tensorlayerx_cannot_be_set_unnoticed():
    with pytest.raises(InvalidAttributeError, match="last_epoch"):
        build("StepDecay").last_epoch = 4


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_list_is_copied(kind):
    milestones = kind([2, 4])
    schedule = schedules.MultiStepDecay(1, milestones)
    milestones[0] = 3
    assert repr(schedule) == "MultiStepDecay(learning_rate=1.0, milestones=[2, 4], gamma=0.1)"


@every
def test_a_repr_rebuilds_the_schedule(name):
    rebuilt = eval(repr(build(name)), vars(schedules) | {"harmonic": examples.harmonic})
    assert rates(rebuilt) == rates(build(name))


@every
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_from_the_same_place(name, clone):
    schedule = build(name)
    rates(schedule, 15)
    cloned = clone(schedule)
    assert rates(cloned) == rates(schedule)
    with pytest.raises(InvalidAttributeError):
        cloned.learning_rate = 1


@every
def test_state_is_json_and_empty_unless_stepped(name):
    schedule, fresh = build(name), build(name)
    rates(schedule, 15)
    assert bool(fresh.state_dict()) == (name in STEPPED)
    fresh.load_state_dict(json.loads(json.dumps(schedule.state_dict(), allow_nan=False)))
    assert rates(fresh) == rates(schedule)


@every_plain
def test_stepping_a_plain_schedule_names_manual(name):
    for args, kwargs in [((), {}), ((0.3,), {}), ((), {"epoch": 3})]:
        with pytest.raises(InvalidTypeError, match=rf"Manual\({name}\("):
            build(name).step(*args, **kwargs)


@pytest.mark.parametrize("result", [-0.1, math.nan, math.inf, None, np.ones(2)])
@pytest.mark.parametrize("wrap", [Manual, lambda function: LambdaDecay(1.0, function)])
def test_a_bad_rate_from_a_function_raises(wrap, result):
    with pytest.raises(UnistepError, match=r"gives for update 3|lr_lambda"):
        wrap(lambda t: result)(3)


def test_a_function_may_give_a_tensor(framework):
    for schedule in (Manual(lambda t: framework.tensor(0.25)), LambdaDecay(0.5, lambda t: framework.tensor(0.5))):
        assert type(schedule(0)) is float
        assert schedule(0) == 0.25


def test_a_subclass_may_have_its_own_constructor():
    class Scaled(Schedule):
        def __init__(self, scale, offset):
            super().__init__()
            self.scale, self.offset = scale, offset

        def rate(self, t):
            return self.scale * t + self.offset

    assert repr(Scaled(2, 1)(3)) == "7.0"
