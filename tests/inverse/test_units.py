"""Unknowns in different units. Each problem is an easy one in x / units, whose solution is known."""

import numpy as np
import pytest
import scipy.optimize

from tests.inverse.problems import valley
from unistep.inverse import minimize


def random_units(random, size, decades, dtype="float64"):
    return (10 ** (decades * (random.permutation(np.r_[0, 1, random.random(size - 2)]) - 0.5))).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("decades", [3, 12, 24])
@pytest.mark.parametrize("size", [2, 3, 10, 200])
def test_random_quadratics_converge_from_near_and_from_zero(dtype, decades, size):
    for seed in range(8):
        random = np.random.default_rng([size, decades, seed])
        units, diagonal = random_units(random, size, decades, dtype), random.uniform(0.5, 2, size).astype(dtype)
        mixing = (random.normal(size=(size, 3)) / size**0.5).astype(dtype)
        constant, is_bounded, starts_at_zero = seed & 1, seed & 2, seed & 4

        def fn(x, units=units, diagonal=diagonal, mixing=mixing, constant=constant):
            error = x / units - 1
            pull = diagonal * error + mixing @ (error @ mixing)
            return error @ pull + constant, 2 * pull / units

        x0 = (units * (0 if starts_at_zero else random.uniform(0.2, 3, size))).astype(dtype)
        with np.errstate(over="ignore"):  # A trial point can lie far out.
            result = minimize(fn, x0, bounds=(0, None) if is_bounded else None)
        assert result.converged, (seed, result.message)
        # The root of the rounding of a loss of 1.
        np.testing.assert_allclose(result.x, units, rtol=5e-3 if dtype == "float32" else 2e-7, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(4))
def test_a_curved_valley_in_different_units(seed):
    random = np.random.default_rng(seed)
    units = random_units(random, 10, 12)

    def fn(x):
        loss, gradient = valley(x / units)
        return loss, gradient / units

    result = minimize(fn, units * random.uniform(0.3, 1.2, 10), iterations=400)
    assert result.converged, result.message
    np.testing.assert_allclose(result.x, units, rtol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_bounds_that_hold_entries_back_are_never_crossed(seed):
    random = np.random.default_rng(seed)
    units, matrix = random_units(random, 8, 18), np.r_[random.normal(size=(4, 8)), np.eye(8)]
    data, lower, upper = 3 * random.normal(size=12), -random.random(8), random.random(8)

    def fn(x):
        assert ((lower * units <= x) & (x <= upper * units)).all()
        error = matrix @ (x / units) - data
        return error @ error, 2 * error @ matrix / units

    result = minimize(fn, np.zeros(8), bounds=(lower * units, upper * units))
    expected = scipy.optimize.lsq_linear(matrix, data, (lower, upper), "bvls", tol=1e-14)
    assert result.converged, result.message
    assert expected.active_mask.any()
    np.testing.assert_allclose(result.x / units, expected.x, atol=1e-6)


def test_a_small_entry_is_not_taken_for_zero_when_a_large_one_vanishes():
    units, target = np.array([1e9, 1e-9, 1e-12]), np.array([0, 2, 3])
    coupling = np.array([[1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]])

    def fn(x):
        error = x / units - target
        return error @ coupling @ error, 2 * coupling @ error / units

    np.testing.assert_allclose(minimize(fn, units).x / units, target, atol=1e-9)


def test_measuring_the_units_does_not_disturb_a_search_that_they_would_not_help():
    """One entry starts at its solution, so the gradient's entries differ in size, but their curvatures do not."""
    start = np.array([-1.2, 1, 1e-9])

    def fn(x):
        loss, gradient = valley(x[:2])
        return loss + 100 * x[2] ** 2, np.r_[gradient, 200 * x[2]]

    result = minimize(fn, start, iterations=20)
    expected = scipy.optimize.minimize(fn, start, jac=True, method="L-BFGS-B", options={"maxiter": 20})
    np.testing.assert_array_equal(result.x, expected.x)
    assert expected.nfev < result.evaluations <= expected.nfev + 16
