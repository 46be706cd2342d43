"""Native schedules continue from where they are, at the cadence that the user names."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.porting.takeover import BEFORE, NAMESPACE, TOLERANCE, Run, maker, names
from unistep import InvalidValueError, UnistepWarning, UnsupportedError
from unistep.porting import from_native

TORCH = [
    "StepLR(o, 4, 0.7)",
    "MultiStepLR(o, [14, 3, 20], 0.5)",
    "ConstantLR(o, 0.25, 15)",
    "LinearLR(o, 0.1, 0.9, 15)",
    "ExponentialLR(o, 0.9)",
    "PolynomialLR(o, 25, 2.0)",
    "CosineAnnealingLR(o, 17, 0.01)",
    "CosineAnnealingWarmRestarts(o, 4, 2, 0.01)",
    "OneCycleLR(o, 0.5, 41, cycle_momentum=False)",
    "OneCycleLR(o, 0.5, 41, pct_start=0.35, anneal_strategy='linear', three_phase=True, cycle_momentum=False)",
    "SequentialLR(o, [LinearLR(o, 0.1, total_iters=5), StepLR(o, 3, 0.8), CosineAnnealingLR(o, 20)], [5, 15])",
    "SequentialLR(o, [ConstantLR(o), ExponentialLR(o, 0.9)], [0])",
    "LambdaLR(o, harmonic)",
]
PADDLE = [
    "NoamDecay(16, 15, 0.5)",
    "PiecewiseDecay([3, 14], [0.3, 0.2, 0.15, 0.1])",
    "NaturalExpDecay(0.1, 0.1)",
    "InverseTimeDecay(0.1, 0.2)",
    "PolynomialDecay(0.1, 13, 0.01, 2.0, cycle=True)",
    "LinearWarmup(CosineAnnealingDecay(0.1, 17, 0.01), 15, 0.01, 0.1)",
    "LinearWarmup(0.2, 15, 0.01, 0.1)",
    "ExponentialDecay(0.1, 0.9)",
    "MultiStepDecay(0.1, [3, 14], 0.5)",
    "StepDecay(0.1, 4, 0.7)",
    "LambdaDecay(0.1, harmonic)",
    "CosineAnnealingDecay(0.1, 17, 0.01)",
    "CosineAnnealingWarmRestarts(0.1, 4, 2, 0.01)",
    "LinearLR(0.1, 15, 0.1, 0.9)",
    "OneCycleLR(0.5, 41)",
    "OneCycleLR(0.5, 41, 10.0, 0.001, 0.35, 'linear', three_phase=True)",
]
KERAS = [
    "ExponentialDecay(0.1, 7, 0.5)",
    "ExponentialDecay(0.1, 7.0, 0.5, staircase=True)",
    "PiecewiseConstantDecay([0, 14], [0.3, 0.2, 0.1])",
    "PolynomialDecay(0.1, 13, 0.01, 2.0, cycle=True)",
    "PolynomialDecay(0.1, 13)",
    "InverseTimeDecay(0.1, 7, 0.5)",
    "CosineDecay(0.1, 25, 0.1, warmup_steps=5)",
    "CosineDecay(0.01, 15, 0.1, warmup_target=0.2, warmup_steps=12)",
    "CosineDecayRestarts(0.1, 4, alpha=0.1)",
]
MINDSPORE = [
    *(
        f"{kind}(0.1, 0.1, 7, {stair})"
        for kind in ("ExponentialDecayLR", "NaturalExpDecayLR")
        for stair in (True, False)
    ),
    "InverseDecayLR(0.1, 0.5, 7)",
    "CosineDecayLR(0.01, 0.1, 25)",
    "PolynomialDecayLR(0.1, 0.01, 13, 2.0, True)",
    "WarmUpLR(0.1, 15)",
]


def harmonic(t):
    return 1 / (1 + t)


def stepped(framework, code, groups="w"):
    """An SGD and its scheduler, on torch or Paddle."""
    scope = names(framework) | {"harmonic": harmonic, "w": [framework.weight(np.ones(2)) for _ in range(2)]}
    if framework.name == "paddle":
        scheduler = eval(code, scope)
        return scope["SGD"](scheduler, eval(groups, scope)), scheduler
    native = scope["SGD"](eval(groups, scope), lr=0.1)
    native.step()  # Or torch warns that the scheduler comes first.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scheduler = eval(code, scope | {"o": native})
    native.step()
    return native, scheduler


def take(framework, native, scheduler, **options):
    return from_native(native, scheduler=scheduler if framework.name == "torch" else None, **options)


def present(native):
    return native.get_lr() if hasattr(native, "get_lr") else native.param_groups[0]["lr"]


def check_stepped(framework, native, scheduler):
    for _ in range(BEFORE):
        scheduler.step()
    automatic, manual = (take(framework, native, scheduler, cadence=cadence) for cadence in ("update", "manual"))
    rebuilt = eval(repr(automatic), NAMESPACE | {"harmonic": harmonic})
    assert automatic.step_count == BEFORE
    for count in range(BEFORE, 40):
        assert_allclose([automatic.lr(count), rebuilt.lr(count), manual.current_lr], present(native), 1e-9, 1e-15)
        scheduler.step()
        manual.lr.step()


@pytest.mark.on("torch")
@pytest.mark.parametrize("code", TORCH)
def test_torch(framework, code):
    check_stepped(framework, *stepped(framework, code))


@pytest.mark.on("paddle")
@pytest.mark.parametrize("code", PADDLE)
def test_paddle(framework, code):
    check_stepped(framework, *stepped(framework, code))


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("code", KERAS)
def test_keras(framework, code):
    schedule = eval(code, names(framework))
    native = names(framework)["SGD"](schedule)
    native.iterations.assign(BEFORE)
    optimizer = from_native(native)
    rebuilt = eval(repr(optimizer), dict(NAMESPACE))
    assert optimizer.step_count == BEFORE
    assert_allclose([rebuilt.lr(t) for t in range(40)], [float(schedule(t)) for t in range(40)], 1e-5, 1e-8)


@pytest.mark.on("mindspore")
@pytest.mark.parametrize("code", MINDSPORE)
def test_mindspore(framework, code):
    schedule = eval(code, names(framework))
    rebuilt = eval(repr(from_native(names(framework)["SGD"]([framework.weight([1.0])], schedule))), dict(NAMESPACE))
    wanted = [schedule(framework.tensor(t, "int32")).item() for t in range(40)]
    assert_allclose([rebuilt.lr(t) for t in range(40)], wanted, 1e-5, 1e-8)


@pytest.mark.on("torch")
@pytest.mark.parametrize(
    "code",
    [
        "get_constant_schedule_with_warmup(o, 15)",
        "get_linear_schedule_with_warmup(o, 15, 35)",
        "get_linear_schedule_with_warmup(o, 0, 35)",
        "get_cosine_schedule_with_warmup(o, 15, 35)",
        "get_cosine_with_min_lr_schedule_with_warmup(o, 15, 35, min_lr_rate=0.1)",
    ],
)
def test_the_schedules_of_transformers_become_named_ones(framework, code):
    check_stepped(framework, *stepped(framework, f"__import__('transformers.optimization').optimization.{code}"))


PLATEAUS = {
    "torch": "ReduceLROnPlateau(o, factor=0.5, patience=2, threshold=0.05, min_lr=0.002)",
    "paddle": "ReduceOnPlateau(0.1, factor=0.5, patience=2, threshold=0.05, min_lr=0.002, cooldown=2)",
}


@pytest.mark.on("torch", "paddle")
@pytest.mark.parametrize("taken_at", range(9))
def test_a_plateau_keeps_its_best_and_its_patience(framework, taken_at):
    native, scheduler = stepped(framework, PLATEAUS[framework.name])
    metrics = [1.0, 0.9, 0.9, 0.89, 0.9, 0.95, 0.7, *[0.75] * 30]
    for metric in metrics[:taken_at]:
        scheduler.step(metric)
    optimizer = take(framework, native, scheduler)
    for metric in metrics[taken_at:]:
        scheduler.step(metric)
        optimizer.lr.step(metric)
        assert optimizer.current_lr == present(native)
    assert optimizer.current_lr == 0.002


@pytest.mark.on("torch", "paddle")
def test_a_plateau_refuses_what_it_would_not_follow(framework):
    native, scheduler = stepped(framework, PLATEAUS[framework.name])
    with pytest.raises(InvalidValueError, match="watches a metric"):
        take(framework, native, scheduler, cadence="update")
    scheduler.step(-1.0)
    with pytest.raises(UnsupportedError, match="negative metric"):
        take(framework, native, scheduler)


SCHEDULED = {
    "torch": "(o := Adam([dict(params=w[:2]), dict(params=w[2:], lr=0.01)], 0.05)), StepLR(o, 2, 0.7)",
    "paddle": "Adam(s := StepDecay(0.05, 2, 0.7), "
    "parameters=[dict(params=w[:2]), dict(params=w[2:], learning_rate=0.2)]), s",
}


@pytest.mark.on("torch", "paddle")
@pytest.mark.parametrize("period", [1, 4])
def test_groups_share_one_schedule_at_either_cadence(framework, period):
    run = Run(framework, maker(framework, SCHEDULED[framework.name]), period=period).advance(BEFORE)
    optimizer = run.take_over()
    assert repr(optimizer.groups) == "(Group('2.*', lr_scale=0.2),)"
    assert optimizer.step_count == BEFORE
    assert run.parting(optimizer) < TOLERANCE


@pytest.mark.on("torch", "paddle")
def test_the_cadence_is_never_guessed(framework):
    run = Run(framework, maker(framework, SCHEDULED[framework.name]), period=4).advance(BEFORE)
    with pytest.raises(InvalidValueError, match=r"cadence='update'.*cadence='manual'"):
        take(framework, run.native, run.scheduler)
    with pytest.warns(UnistepWarning, match="stepped 2 times in 10 updates"):
        assert take(framework, run.native, run.scheduler, cadence="update").current_lr == pytest.approx(0.035)
    assert from_native(run.native, without=["schedule"]).lr == pytest.approx(0.035)


@pytest.mark.on("torch")
def test_a_group_whose_schedule_is_no_multiple_gets_its_own(framework):
    code = SCHEDULED["torch"].replace("StepLR(o, 2, 0.7)", "CosineAnnealingLR(o, 25, 0.005)")
    run = Run(framework, maker(framework, code)).advance(BEFORE)
    with pytest.warns(UnistepWarning, match=r"Call step\(\) on that too"):
        assert take(framework, run.native, run.scheduler, cadence="manual").groups[0].lr.step_count == BEFORE
    optimizer = run.take_over()
    assert run.parting(optimizer) < TOLERANCE
    assert run.parting_from_the_start(optimizer) < TOLERANCE


@pytest.mark.on("torch")
def test_torchs_scheduler_must_be_given_and_must_explain_the_rate(framework):
    native, scheduler = stepped(framework, "StepLR(o, 4)")
    with pytest.raises(InvalidValueError, match="A scheduler is attached"):
        from_native(native)
    with pytest.raises(InvalidValueError, match="another optimizer"):
        from_native(native, scheduler=stepped(framework, "StepLR(o, 4)")[1], cadence="update")
    native.param_groups[0]["lr"] = 0.03
    with pytest.raises(UnsupportedError, match=r"a rate of 0\.03 where the schedule gives 0\.1"):
        from_native(native, scheduler=scheduler, cadence="update")


@pytest.mark.on("torch")
def test_a_cycling_momentum_raises_unless_left_out(framework):
    native, scheduler = stepped(framework, "OneCycleLR(o, 0.5, 41)")
    with pytest.raises(UnsupportedError, match=r"without=\['cycle_momentum'\]"):
        take(framework, native, scheduler, cadence="update")
    assert take(framework, native, scheduler, cadence="update", without=["cycle_momentum"]).momentum == 0.95


UNKNOWN = {
    "torch": [
        "CyclicLR(o, 0.1, 0.2)",
        "ChainedScheduler([ExponentialLR(o, 0.9)])",
        "ExponentialLR(o, 1.1)",
        "ReduceLROnPlateau(o, cooldown=1)",
        "type('Mine', (StepLR,), {'get_lr': lambda self: [0.1]})(o, 3)",
    ],
    "paddle": ["CyclicLR(0.1, 0.2, 5)", "type('Mine', (StepDecay,), {'get_lr': lambda self: 0.1})(0.1, 3)"],
    "tensorflow": ["lambda: 0.1", "InverseTimeDecay(0.1, 7, 0.5, True)", "CosineDecayRestarts(0.1, 4, m_mul=0.5)"],
    "mindspore": ["InverseDecayLR(0.1, 0.5, 7, True)"],
}


def test_other_schedules_raise_and_can_be_left_out(autodiff):
    for code in UNKNOWN[autodiff.name]:
        scheduler, options = None, {}
        if autodiff.name in ("torch", "paddle"):
            (native, scheduler), options = stepped(autodiff, code), {"cadence": "manual"}
        else:
            weights = "w, " if autodiff.name == "mindspore" else ""
            native = maker(autodiff, f"SGD({weights}{code})")([autodiff.weight([1.0])])
        with pytest.raises(UnsupportedError, match=r"without=\['schedule'\]"):
            take(autodiff, native, scheduler, **options)
        if "Plateau" not in code:  # That leaves no mark on its optimizer.
            assert from_native(native, without=["schedule"]).lr == pytest.approx(0.1)
