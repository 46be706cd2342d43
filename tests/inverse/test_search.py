"""How a search goes and ends. None of this depends on the backend."""

import gc
import signal
import weakref

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import unistep
from tests import frameworks
from tests.inverse.problems import least_squares, towards, valley
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD, Adam, ScheduleFreeAdamW

NUMPY = frameworks.load("numpy")
START = np.array([-1.2, 1.0])
DRIVERS = pytest.mark.parametrize("driver", [lambda: None, lambda: SGD(1e-3)], ids=["lbfgs", "sgd"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("unit", [1e-17, 1e-6, 1e6])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_units_do_not_matter(dtype, unit, limit):
    terms, x0, expected = least_squares(NUMPY, dtype=dtype, unit=unit)
    bounds = limit and (-limit * unit, limit * unit)
    result = minimize(terms, x0, bounds=bounds)
    assert result.converged
    assert np.abs(result.x - (expected.clip(*bounds) if limit else expected)).max() < 1e-6 * unit
    assert minimize(terms, result.x, bounds=bounds).converged


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from(["float32", "float64"]))
def test_masked_and_bounded_least_squares_agree_with_scipys_own_solver(seed, size, dtype):
    random = np.random.default_rng(seed)
    matrix = np.r_[random.normal(size=(4, size)), np.eye(size)].astype(dtype)
    data, x0 = random.normal(size=len(matrix)).astype(dtype), random.normal(size=size).astype(dtype)
    free = (random.random(size) < 0.7) | (np.arange(size) == 0)
    lower = np.where(random.random(size) < 0.5, -np.inf, -random.random(size))
    upper = np.where(random.random(size) < 0.5, np.inf, random.random(size))
    factors = random.uniform(0.5, 2, len(matrix))

    def row(x, index):
        error = matrix[index] @ x - data[index]
        return error * error, 2 * error * matrix[index]

    term = LossTerm(row, batches=len(matrix), batch_weight=lambda index: factors[index] ** 2)
    result = minimize(term, x0, mask=free, bounds=(lower, upper))
    rest = data - matrix[:, ~free].astype("float64") @ x0[~free]
    expected = scipy.optimize.lsq_linear(
        matrix[:, free] * factors[:, None], rest * factors, (lower[free], upper[free]), "bvls", tol=1e-14
    )
    assert result.converged, result.message
    np.testing.assert_allclose(result.x[free], expected.x, atol=2e-6 if dtype == "float32" else 1e-10)
    assert result.x[~free].tobytes() == x0[~free].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("units", [(1e3, 1e-3, 1), (2e11, 0.3, 8e3), (1e9, 1, 1e-9), (1, 1e-15, 1)])
@pytest.mark.parametrize("constant", [0, 1])
def test_entries_in_different_units_all_converge(dtype, units, constant):
    """The stiffest entry settles first, and its rounding then fills the gradient."""
    units, coupling = np.array(units, dtype), (np.eye(3) + 0.3).astype(dtype)

    def fn(x):
        error = x / units - 1
        return error @ coupling @ error + constant, 2 * coupling @ error / units

    result = minimize(fn, units * np.array([2, 0.3, 3], dtype), bounds=(0, None) if constant else None)
    assert result.converged, result.message
    np.testing.assert_allclose(result.x, units, rtol=5e-3)  # The root of the rounding of a float32 loss.


def test_a_start_without_a_slope_is_pointed_out():
    assert "may be a saddle" in minimize(lambda x: (np.cos(x).sum(), -np.sin(x)), np.zeros(2)).message


def test_a_tolerance_speaks_for_the_point_that_is_returned():
    def well(x):
        return -np.exp(-x @ x), 2 * x * np.exp(-x @ x)

    result = minimize(well, np.ones(1), optimizer=SGD(20), gtol=1e-6, ftol=1e-9, iterations=3)  # It jumps far out.
    assert (result.reason, result.x[0]) == ("iterations", 1)
    result = minimize(towards(1), np.zeros(1), optimizer=SGD(lambda t: 0.5 if t else 0), ftol=1e-9)  # A warm-up.
    assert (result.reason, result.x[0]) == ("ftol", 1)


def test_a_constant_in_the_loss_costs_no_digits():
    result = minimize(lambda x: (np.float32(valley(x)[0] + 1e3), valley(x)[1]), START.astype("float32"))
    np.testing.assert_allclose(result.x, 1, atol=1e-6)


def test_a_minimum_at_zero_converges():
    weights = np.linspace(1, 5, 20)
    result = minimize(lambda x: (weights @ x**2, 2 * weights * x), np.ones(20))
    assert result.converged
    assert np.abs(result.x).max() < 1e-15


def test_limits():
    for options, reason in [({"iterations": 3}, "iterations"), ({"ftol": 1e-2}, "ftol"), ({"gtol": 1e-2}, "gtol")]:
        result = minimize(valley, START, **options)
        tolerances = {"ftol": 0, "gtol": 0} | {key.replace("iterations", "maxiter"): v for key, v in options.items()}
        expected = scipy.optimize.minimize(valley, START, jac=True, method="L-BFGS-B", options=tolerances)
        assert (result.reason, result.converged, result.iterations) == (reason, expected.success, expected.nit)
        np.testing.assert_array_equal(result.x, expected.x)
    expected = scipy.optimize.minimize(valley, START, jac=True, method="L-BFGS-B", options={"maxiter": 9, "maxcor": 2})
    np.testing.assert_array_equal(minimize(valley, START, iterations=9, memory=2).x, expected.x)
    assert minimize(valley, START, iterations=0).history == {"total": [valley(START)[0]], "valley": [valley(START)[0]]}
    assert minimize(towards(1), np.zeros(2), bounds=(0, 0)).converged
    result = minimize(towards(1), np.zeros(2), optimizer=SGD(0.25), gtol=0.13)  # The gradient halves, from 2.
    assert (result.reason, result.iterations) == ("gtol", 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_failed_line_search_is_not_convergence(dtype):
    random = np.random.default_rng(0)
    for fn, hint in [
        (lambda x: (x @ x, -2 * x), "gradient is wrong"),
        (lambda x: (x @ x, 2 * x + 1), "gradient is wrong"),
        (lambda x: towards(random.normal(size=2))(x), "two values at the same x"),
    ]:
        result = minimize(fn, np.ones(2, dtype), iterations=1000)
        assert (result.reason, result.converged) == ("line_search", False)
        assert hint in result.message


def barrier(x):
    with np.errstate(all="ignore"):
        return np.sum(100 * x - np.log(x)), 100 - 1 / x


@pytest.mark.parametrize("driver", [lambda: None, lambda: SGD(lambda t: 1e-4 if t else 1)], ids=["lbfgs", "sgd"])
def test_the_search_steps_back_from_a_nan(driver):
    result = minimize(barrier, np.array([1.0, 2.0]), optimizer=driver(), iterations=400)
    np.testing.assert_allclose(result.x, 0.01, atol=1e-9)
    assert result.nonfinite > 0
    assert f"stepped back from {result.nonfinite} points" in result.message
    assert np.isfinite(result.history["total"]).all()


@pytest.mark.parametrize("driver", [lambda: None, lambda: SGD(0.3)], ids=["lbfgs", "sgd"])
@pytest.mark.parametrize("part", ["loss", "gradient"])
@pytest.mark.parametrize("ftol", [None, 1e-4])
def test_a_wall_of_nans_is_the_reason(driver, part, ftol):
    def wall(x):
        beyond = np.nan if x[0] < 0.5 else 0
        return x[0] + (beyond if part == "loss" else 0), np.ones(1) + (beyond if part == "gradient" else 0)

    with pytest.warns(unistep.NonFiniteWarning, match="the term 'wall' is"):
        result = minimize(wall, np.array([3.0]), optimizer=driver(), ftol=ftol)
    assert (result.reason, result.converged) == ("nonfinite", False)
    assert 0.5 <= result.x[0] == result.loss < 0.501


def test_an_unbounded_loss_does_not_converge():
    with np.errstate(all="ignore"), pytest.warns(unistep.NonFiniteWarning):
        assert not minimize(lambda x: (-np.exp(x).sum(), -np.exp(x)), np.ones(20), iterations=1000).converged


def test_no_term_sees_an_x_that_has_overflowed():
    def fn(x):
        assert np.isfinite(x).all()
        return 1e10 * np.tanh(x[0]), 1e10 / np.cosh(x) ** 2

    with np.errstate(all="ignore"), pytest.warns(unistep.NonFiniteWarning, match="arithmetic overflowed"):
        assert minimize(fn, np.zeros(1), optimizer=SGD(1e300)).x == 0


def test_an_optimizer_that_should_raise_does():
    with pytest.raises(unistep.NonFiniteError, match="'barrier' is nan"):
        minimize(barrier, np.ones(1), optimizer=SGD(1, on_nonfinite="raise"))


@DRIVERS
def test_nans_in_masked_entries_and_in_recorded_terms_do_no_harm(driver):
    terms = [lambda x: (np.nansum((x - 1) ** 2), 2 * (x - 1)), LossTerm(lambda x: (np.nan, x), 0, "watched")]
    result = minimize(terms, np.array([0, np.nan]), mask=[True, False], optimizer=driver())
    assert 0.1 < result.x[0] <= 1
    assert np.isnan([result.x[1], result.terms["watched"]]).all()
    assert result.nonfinite == 0


def test_an_optimizer_makes_its_own_updates_and_the_best_is_returned():
    weight, optimizer, path = START.copy(), Adam(0.3), [START]
    for _ in range(10):
        optimizer.apply_gradients([(valley(weight)[1], weight)])
        path.append(weight.copy())
    losses = [valley(x)[0] for x in path]
    result = minimize(valley, START, optimizer=Adam(0.3), iterations=10)
    assert np.argmin(losses) < 10
    np.testing.assert_allclose(result.history["total"], losses, rtol=1e-12)
    np.testing.assert_allclose(result.x, path[np.argmin(losses)], rtol=1e-12)


def test_a_used_optimizer_raises_and_its_state_can_be_handed_on():
    first, second, fn = Adam(0.01), Adam(0.01), towards(np.array([1.0, 5.0]))
    with pytest.raises(unistep.NonFiniteError):
        minimize(lambda x: (np.nan, x), START, optimizer=first)  # That does not use it up.
    half = minimize(fn, START, optimizer=first, iterations=5)
    with pytest.raises(unistep.InvalidValueError, match="has been used"):
        minimize(fn, half.x, optimizer=first)
    second.load_state_dict(first.state_dict())
    whole = minimize(fn, START, optimizer=Adam(0.01), iterations=10)
    np.testing.assert_array_equal(minimize(fn, half.x, optimizer=second, iterations=5).x, whole.x)


def test_an_averaging_optimizer_offers_its_average():
    fn, weight, optimizer = towards(1), np.zeros(1), ScheduleFreeAdamW(0.7)
    for _ in range(4):
        optimizer.apply_gradients([(fn(weight)[1], weight)])
    result = minimize(fn, np.zeros(1), optimizer=ScheduleFreeAdamW(0.7), iterations=4)
    with optimizer.averaged_weights():
        np.testing.assert_allclose(result.x, weight, rtol=1e-12)
    assert result.loss < min(result.history["total"])


def test_each_round_starts_afresh():
    """The second round's losses are all above the first's, so a best point kept from that would show."""
    shift, given = [0], []

    def fn(x):
        loss, gradient = valley(x - shift[0])
        return loss + 1000 * shift[0], gradient

    def refresh(x):
        given.append(x)
        shift[0] += 1

    result = minimize(LossTerm(fn, refresh=refresh), START, iterations=6, rounds=2)
    second = scipy.optimize.minimize(fn, given[0], jac=True, method="L-BFGS-B", options={"maxiter": 6})
    np.testing.assert_array_equal(given, [minimize(valley, START, iterations=6).x])
    np.testing.assert_array_equal(result.x, second.x)
    assert (result.loss, result.iterations, result.round_starts) == (second.fun, 12, [0, 7])


def test_rounds_under_an_optimizer_read_the_batches_again():
    batches = [np.zeros(1)]
    term = LossTerm(lambda x, b: towards(b)(x), batches=batches, refresh=lambda x: batches.append(np.full(1, 10.0)))
    result = minimize(term, np.ones(1), optimizer=SGD(0.5), iterations=1, rounds=2)
    assert (result.x[0], result.history["total"]) == (5, [1, 0, 50, 25])


def test_a_refresh_that_spoils_the_loss_keeps_the_round_before():
    target = np.ones(1)
    with pytest.warns(unistep.NonFiniteWarning, match="best point of round 1"):
        result = minimize(LossTerm(towards(target), refresh=lambda x: target.fill(np.nan)), np.zeros(1), rounds=3)
    assert (result.x[0], result.loss, result.reason) == (1, 0, "nonfinite")


@DRIVERS
def test_callbacks(driver):
    states = []

    def third(state):
        states.append(state)
        return np.bool_(True) if state.iteration == 3 else "anything else"

    def stop_iteration(state):
        raise StopIteration

    result = minimize(LossTerm(valley, 2), START, optimizer=driver(), callback=third)
    assert (result.reason, result.iterations, result.converged) == ("callback", 3, False)
    assert [state.loss for state in states] == result.history["total"][1:]
    for state in states:
        loss, gradient = valley(state.x)
        assert (state.round, state.terms, state.max_gradient) == (1, {"valley": loss}, 2 * np.abs(gradient).max())
    assert minimize(valley, START, optimizer=driver(), callback=stop_iteration).iterations == 1


@DRIVERS
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_returns_the_best_point(driver, presses):
    calls, finished = [], []

    def fn(x):
        calls.append(x)
        for _ in range(presses if len(calls) == 6 else 0):
            signal.raise_signal(signal.SIGINT)
        finished.append(x)
        return valley(x)

    result = minimize(fn, START, optimizer=driver())
    assert (result.reason, len(calls), len(finished)) == ("interrupted", 6, 7 - presses)
    assert result.loss == valley(result.x)[0] == min(valley(x)[0] for x in calls[:5])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_before_there_is_a_point_is_raised():
    with pytest.raises(KeyboardInterrupt):
        minimize(lambda x: signal.raise_signal(signal.SIGINT) or valley(x), START)


@DRIVERS
def test_nothing_is_left_to_the_collector(driver):
    minimize(valley, START, optimizer=driver(), iterations=2)
    gc.disable()
    try:
        term = LossTerm(valley)
        alive = weakref.ref(term)
        result = minimize(term, START, optimizer=driver(), callback=lambda state: state.iteration == 3)
        del term
        assert (alive(), result.iterations) == (None, 3)
    finally:
        gc.enable()


@pytest.mark.on("torch")
def test_only_one_graph_is_alive(autodiff):
    torch, saved, counts = autodiff.library, weakref.WeakSet(), []

    class Held:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.add(self)

    def fn(x, batch):
        counts.append(len(saved))
        return (x * x).sum(), (x * x).exp()  # No backward pass frees the second's graph.

    with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        minimize([LossTerm(fn, batches=2, has_aux=True)] * 3, torch.ones(2), iterations=1)
    assert len(counts) >= 12
    assert not any(counts)
