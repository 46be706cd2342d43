"""Figures worked by hand, and properties of the curves."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from unistep import schedules as s

RATES = st.floats(1e-9, 10)
SHARES = st.floats(0, 1)
LENGTHS = st.integers(1, 40)
quick = settings(max_examples=40)


@pytest.mark.parametrize(
    ("schedule", "figures"),
    [
        (s.StepDecay(2, 10), {9: 2, 10: 0.2, 29: 0.02}),
        (s.MultiStepDecay(2, [0, 5]), {0: 0.2, 4: 0.2, 5: 0.02, 10**400: 0.02}),
        (s.ExponentialDecay(2, 0.9), {2: 1.62, 10**400: 0}),
        (s.ExponentialDecay(2, 1), {10**400: 2}),
        (s.NaturalExpDecay(2, 0.1), {10: 0.7357588823428847, 10**400: 0}),
        (s.NaturalExpDecay(2, 0), {10**400: 2}),
        (s.InverseTimeDecay(2, 0.5), {8: 0.4}),
        (s.PolynomialDecay(1, 10), {5: 0.50005, 10: 1e-4, 11: 1e-4}),
        (s.PolynomialDecay(1, 10, 0.2, 2, True), {10: 0.2, 15: 0.25, 20: 0.2, 24: 0.232}),
        (s.CosineAnnealingDecay(1, 6, 0.2), {2: 0.8, 6: 0.2, 9: 0.6, 12 * 10**30 + 2: 0.8}),
        (s.NoamDecay(16, 100), {0: 0, 50: 0.0125, 100: 0.025, 400: 0.0125}),
        (s.PiecewiseDecay([2], [0.3, 0.1]), {1: 0.3, 2: 0.1}),
        (s.LinearWarmup(0.3, 4, 0.1, 0.5), {0: 0.1, 3: 0.4, 4: 0.3}),
        (s.LambdaDecay(2, lambda t: t + 1), {0: 2, 3: 8}),
        (s.WarmupCosine(1, 4, 10, 0.2, 0.6), {0: 0.6, 1: 0.7, 4: 1, 6: 0.8, 10: 0.2, 16: 0.2}),
        (s.WarmupCosine(1, 0, 6), {0: 1, 3: 0.5}),
        (s.WarmupStableDecay(1, 2, 20, 4, 0.2, decay="sqrt"), {1: 0.5, 16: 1, 17: 0.6, 20: 0.2, 99: 0.2}),
        (s.WarmupStableDecay(1, 2, 6, 4), {2: 1, 3: 0.75}),
        # Cycles of 2, 6, 18, ... start at 3^n - 1.
        (s.CosineRestarts(1, 2, 3), {1: 0.5, 2: 1, 4: 0.75, 8: 1, 3**5 - 1: 1, 3**60 - 1: 1, 2 * 3**60 - 1: 0.5}),
        (s.OneCycle(1, 10), {0: 0.04, 1: 0.52, 2: 1, 9: 4e-6, 10: 4e-6, 10**400: 4e-6}),
        (s.Join([1, lambda t: t, s.StepDecay(3, 2)], [2, 5]), {1: 1, 2: 0, 4: 2, 5: 3, 6: 3, 7: 0.3}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_figures(schedule, figures):
    assert_allclose([schedule(t) for t in figures], list(figures.values()), rtol=1e-14)


def falls(values):
    return all(later <= earlier * (1 + 1e-15) for earlier, later in itertools.pairwise(values))


@quick
@given(RATES, SHARES, LENGTHS, st.floats(0.1, 5))
def test_decays_start_at_their_rate_and_never_rise(rate, share, length, power):
    for schedule in (
        s.StepDecay(rate, length, share),
        s.MultiStepDecay(rate, [length, 2 * length], share),
        s.ExponentialDecay(rate, share),
        s.NaturalExpDecay(rate, power),
        s.InverseTimeDecay(rate, power),
        s.PolynomialDecay(rate, length, rate * share, power),
    ):
        assert schedule(0) == rate
        assert falls([schedule(t) for t in [*range(90), 10**9, 10**400]])


@quick
@given(RATES, SHARES, SHARES, LENGTHS, LENGTHS, st.sampled_from(["linear", "cosine", "sqrt"]))
def test_warmups_meet_their_three_rates_exactly(peak, first, last, warmup, length, decay):
    total, ends = warmup + length + 3, {"start_lr": peak * first, "end_lr": peak * last}
    for schedule in (
        s.WarmupCosine(peak, warmup, total, **ends),
        s.WarmupStableDecay(peak, warmup, total, length, decay=decay, **ends),
    ):
        values = [schedule(t) for t in range(total + 2)]
        assert (values[0], values[warmup], values[total], values[-1]) == (peak * first, peak, *[peak * last] * 2)
        assert max(values) == peak
        assert falls(values[warmup::-1])
        assert falls(values[warmup:])


@quick
@given(RATES, LENGTHS, st.integers(1, 5), st.integers(0, 50))
def test_restarts_fall_exactly_on_the_sums_of_the_cycles(rate, first, factor, cycles):
    start = sum(first * factor**n for n in range(cycles))
    assert s.CosineRestarts(rate, first, factor)(start) == rate


@quick
@given(st.lists(LENGTHS, min_size=1, max_size=5))
def test_each_joined_piece_counts_from_its_own_start(lengths):
    joined = s.Join([lambda t: t] * (len(lengths) + 1), list(itertools.accumulate(lengths)))
    expected = [t for length in [*lengths, 3] for t in range(length)]
    assert [joined(t) for t in range(len(expected))] == expected
