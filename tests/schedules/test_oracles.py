"""The schedules against Paddle's and torch's own, run here."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.schedules.examples import METRICS, arguments, build, harmonic, rates
from unistep import schedules
from unistep.schedules import Join, LinearWarmup, ReduceOnPlateau, WarmupCosine, WarmupStableDecay

TOLERANCE = {"rtol": 1e-12, "atol": 1e-16}
FORMULAS = [
    "StepDecay",
    "MultiStepDecay",
    "ExponentialDecay",
    "NaturalExpDecay",
    "InverseTimeDecay",
    "PolynomialDecay",
    "CosineAnnealingDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "LinearWarmup",
    "LambdaDecay",
]
NOISY = (3 + np.random.default_rng(0).normal(0, 0.3, 200) + np.sin(np.arange(200) / 15)).tolist()
MODES = [(mode, threshold_mode) for mode in ("min", "max") for threshold_mode in ("rel", "abs")]


def paddle_rates(scheduler, count=60):
    found = []
    for _ in range(count):
        found.append(scheduler())
        scheduler.step()
    return found


def torch_rates(make, count=60, metrics=None):
    """`make` takes torch's module of schedulers and an optimizer whose rate is 0.5."""
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler, found = make(torch.optim.lr_scheduler, optimizer), []
    for t in range(count):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*([] if metrics is None else [metrics[t]]))
    return found


@pytest.mark.on("paddle")
class TestPaddle:
    @pytest.fixture
    def lr(self, framework):
        import paddle

        return paddle.optimizer.lr

    @pytest.mark.parametrize(
        ("name", "changes"), [*((name, {}) for name in FORMULAS), ("PolynomialDecay", {"cycle": False})]
    )
    def test_same_arguments_give_the_same_rates(self, lr, name, changes):
        theirs = getattr(lr, name)(**arguments(name, **changes))
        assert_allclose(rates(build(name, **changes)), paddle_rates(theirs), **TOLERANCE)

    @pytest.mark.parametrize("name", [*FORMULAS, "ReduceOnPlateau"])
    def test_same_names_order_and_defaults(self, lr, name):
        ours, theirs = (
            [(each.name, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
            for module in (schedules, lr)
        )
        assert ours == [pair for pair in theirs if pair[0] not in ("last_epoch", "verbose")]

    def test_warmup_before_a_schedule(self, lr):
        ours = LinearWarmup(build("PolynomialDecay"), 6, 0.1, 0.5)
        theirs = lr.LinearWarmup(lr.PolynomialDecay(**arguments("PolynomialDecay")), 6, 0.1, 0.5)
        assert_allclose(rates(ours), paddle_rates(theirs), **TOLERANCE)

    def test_restarts(self, lr):
        theirs = lr.CosineAnnealingWarmRestarts(**arguments("CosineRestarts"))
        assert_allclose(rates(build("CosineRestarts")), paddle_rates(theirs), **TOLERANCE)

    @pytest.mark.parametrize("metrics", [METRICS, NOISY], ids=["climbing", "noisy"])
    @pytest.mark.parametrize(("mode", "threshold_mode"), MODES)
    def test_plateau(self, lr, mode, threshold_mode, metrics):
        given = arguments("ReduceOnPlateau", mode=mode, threshold_mode=threshold_mode, factor=0.9)
        ours, theirs = ReduceOnPlateau(**given), lr.ReduceOnPlateau(**given)
        for metric in metrics:
            ours.step(metric)
            theirs.step(metric)
            assert ours(0) == theirs()
        assert ours(0) < 0.5


@pytest.mark.on("torch")
class TestTorch:
    @pytest.mark.parametrize(
        ("name", "changes", "make"),
        [
            ("StepDecay", {}, lambda lr, sgd: lr.StepLR(sgd, 7, 0.6)),
            ("MultiStepDecay", {}, lambda lr, sgd: lr.MultiStepLR(sgd, [3, 10, 11], 0.6)),
            ("ExponentialDecay", {}, lambda lr, sgd: lr.ExponentialLR(sgd, 0.9)),
            ("PolynomialDecay", {"end_lr": 0, "cycle": False}, lambda lr, sgd: lr.PolynomialLR(sgd, 13, 1.7)),
            ("CosineAnnealingDecay", {}, lambda lr, sgd: lr.CosineAnnealingLR(sgd, 17, 0.03)),
            ("CosineRestarts", {}, lambda lr, sgd: lr.CosineAnnealingWarmRestarts(sgd, 4, 3, 0.03)),
            ("CosineRestarts", {"T_mult": 1}, lambda lr, sgd: lr.CosineAnnealingWarmRestarts(sgd, 4, 1, 0.03)),
            ("LambdaDecay", {}, lambda lr, sgd: lr.LambdaLR(sgd, harmonic)),
            ("LinearWarmup", {"end_lr": 0.5}, lambda lr, sgd: lr.LinearLR(sgd, 0.2, 1.0, 6)),
            ("Manual", {}, lambda lr, sgd: lr.StepLR(sgd, 3, 0.6)),
        ],
    )
    def test_counterparts(self, framework, name, changes, make):
        assert_allclose(rates(build(name, **changes)), torch_rates(make), **TOLERANCE)

    @pytest.mark.parametrize(
        "given",
        [
            {"max_lr": 0.5, "total_steps": 41},
            arguments("OneCycle"),
            arguments("OneCycle", anneal_strategy="cos"),
            arguments("OneCycle", three_phase=False),
        ],
    )
    def test_one_cycle(self, framework, given):
        theirs = torch_rates(lambda lr, sgd: lr.OneCycleLR(sgd, cycle_momentum=False, **given), 41)
        assert_allclose(rates(schedules.OneCycle(**given), 41), theirs, **TOLERANCE)

    @pytest.mark.parametrize(
        ("ours", "pieces", "boundaries"),
        [
            (
                WarmupCosine(0.5, 5, 30, end_lr=0.01, start_lr=0.1),
                lambda lr, sgd: [lr.LinearLR(sgd, 0.2, 1.0, 5), lr.CosineAnnealingLR(sgd, 25, 0.01)],
                [5],
            ),
            (
                WarmupStableDecay(0.5, 5, 30, 10, end_lr=0.01, start_lr=0.1, decay="cosine"),
                lambda lr, sgd: [lr.LinearLR(sgd, 0.2, 1.0, 5), lr.CosineAnnealingLR(sgd, 10, 0.01)],
                [20],
            ),
            (
                WarmupStableDecay(0.5, 5, 30, 10, end_lr=0.05, start_lr=0.1),
                lambda lr, sgd: [lr.LinearLR(sgd, 0.2, 1.0, 5), lr.LinearLR(sgd, 1.0, 0.1, 10)],
                [20],
            ),
            (
                Join([build("ExponentialDecay"), build("StepDecay"), build("LambdaDecay")], [4, 21]),
                lambda lr, sgd: [lr.ExponentialLR(sgd, 0.9), lr.StepLR(sgd, 7, 0.6), lr.LambdaLR(sgd, harmonic)],
                [4, 21],
            ),
        ],
    )
    def test_sequences(self, framework, ours, pieces, boundaries):
        theirs = torch_rates(lambda lr, sgd: lr.SequentialLR(sgd, pieces(lr, sgd), boundaries), 31)
        assert_allclose(rates(ours, 31), theirs, **TOLERANCE)

    @pytest.mark.parametrize(("mode", "threshold_mode"), MODES)
    def test_plateau(self, framework, mode, threshold_mode):
        # No cooldown: torch looks for a new best during one, and Paddle and unistep do not.
        given = {"mode": mode, "threshold_mode": threshold_mode, "factor": 0.9, "patience": 3, "threshold": 0.05}
        theirs = torch_rates(lambda lr, sgd: lr.ReduceLROnPlateau(sgd, min_lr=0.02, **given), len(NOISY), NOISY)
        ours = ReduceOnPlateau(0.5, min_lr=0.02, **given)
        for metric, expected in zip(NOISY, theirs, strict=True):
            assert ours(0) == expected
            ours.step(metric)
        assert ours(0) < 0.5
