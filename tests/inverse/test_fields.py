"""Tensors as x, on every backend."""

import numpy as np
import pytest
import scipy.optimize

import unistep
from tests.inverse.problems import least_squares, squares, valley
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD, Adam


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-6), ("float64", 1e-11)])
def test_least_squares_reaches_its_closed_form(framework, dtype, error):
    terms, x0, expected = least_squares(framework, (32, 32), dtype)
    result = minimize(terms, x0)
    assert np.abs(framework.numpy(result.x) - expected).max() < error
    assert (result.converged, result.reason) == (True, "precision")
    assert dtype in result.message
    assert (type(result.x), result.x.dtype, tuple(result.x.shape)) == (type(x0), x0.dtype, (32, 32))
    assert not framework.numpy(x0).any()
    history = result.history
    assert len(history["total"]) == result.iterations + 1
    np.testing.assert_allclose(history["total"], np.add(history["first"], np.multiply(history["second"], 0.25)))
    assert (result.loss, result.terms["second"]) == (history["total"][-1], history["second"][-1])


def test_rosenbrock_follows_scipy(framework):
    def rosenbrock(x):
        return framework.sum(100 * (x[1:] - x[:-1] * x[:-1]) ** 2 + (1 - x[:-1]) ** 2)

    start, tolerances, theirs, ours = np.array([-1.2, 1.0]), {"ftol": 2.2e-9, "gtol": 1e-5}, [], []
    expected = scipy.optimize.minimize(
        valley, start, jac=True, method="L-BFGS-B", options=tolerances, callback=lambda x: theirs.append(x.copy())
    )
    fn = valley if framework.name == "numpy" else rosenbrock
    result = minimize(fn, framework.tensor(start, "float64"), callback=ours.append, **tolerances)
    assert (result.iterations, result.evaluations, result.converged) == (expected.nit, expected.nfev, True)
    np.testing.assert_allclose([framework.numpy(state.x) for state in ours], theirs, atol=1e-7)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_gradients_point_uphill(framework, dtype):
    """The real and the imaginary part weigh differently, so that a conjugate or a swap would show."""
    start, target = np.array([1 + 2j, 3 - 1j]), np.array([0.5 - 1j, -2 + 0.25j])
    parts = np if framework.name == "numpy" else getattr(framework.library, "math", None)
    parts = parts if hasattr(parts, "real") else framework.library
    real, imaginary = (framework.tensor(part, np.finfo(dtype).dtype) for part in (target.real, target.imag))

    def fn(z):
        a, b = parts.real(z) - real, parts.imag(z) - imaginary
        loss = framework.sum(a * a + 3 * b * b)
        return (loss, 2 * a + 6j * b) if framework.name == "numpy" else loss

    x0 = framework.tensor(start, dtype)
    gradient = 2 * (start - target).real + 6j * (start - target).imag
    stepped = minimize(fn, x0, optimizer=SGD(0.1), iterations=1).x
    np.testing.assert_allclose(framework.numpy(stepped), start - 0.1 * gradient, rtol=1e-6)
    result = minimize(fn, x0, mask=[True, False], bounds=(-9 - 0.5j, None), gtol=1e-6)
    np.testing.assert_allclose(framework.numpy(result.x), [0.5 - 0.5j, start[1]], atol=1e-6)
    assert result.x.dtype == x0.dtype


@pytest.mark.on("torch", "tensorflow", "paddle")  # MindSpore cannot differentiate a complex product.
def test_complex_products(autodiff):
    gain, data = np.array([2 - 1j, 1j, 0.5 + 0.5j]), np.array([1 + 1j, 2 - 3j, -1j])
    a, b = (autodiff.tensor(each, "complex128") for each in (gain, data))
    result = minimize(lambda z: autodiff.sum(autodiff.library.abs(a * z - b) ** 2), b, gtol=1e-9)
    np.testing.assert_allclose(autodiff.numpy(result.x), data / gain, atol=1e-8)


def test_a_nest_keeps_its_form(framework):
    x0 = {"map": framework.weight(np.zeros((2, 2))), "rest": (framework.tensor(5.0, "float64"),)}
    first, second = squares(framework, 1, [[1, 2], [3, 4]], "float32"), squares(framework, 1, -1)

    def on(key, fn):
        def term(x):
            output = fn(x[key] if key == "map" else x[key][0])
            if framework.name != "numpy":
                return output
            return output[0], {key: output[1] if key == "map" else [output[1]]}

        return term

    result = minimize({"a": on("map", first), "b": on("rest", second)}, x0, bounds=({"rest": 0}, {"map": 3}))
    assert (list(result.x), type(result.x["rest"])) == (["map", "rest"], tuple)
    assert type(result.x["map"]) is type(x0["map"])
    np.testing.assert_allclose(framework.numpy(result.x["map"]), [[1, 2], [3, 3]], atol=1e-6)
    scalar = framework.numpy(result.x["rest"][0])
    assert (scalar.shape, scalar.dtype, scalar) == ((), "float64", 0)
    assert not framework.numpy(x0["map"]).any()


@pytest.mark.parametrize("driver", ["lbfgs", "adam"])
def test_masks_and_bounds_hold(framework, driver):
    start, mask = np.array([0, 0, -0.0, 1e-42, 7, 7], "float32"), np.array([1, 1, 0, 0, 0, 1])
    options = {"optimizer": Adam(0.5, weight_decay=0.01), "iterations": 6} if driver == "adam" else {}
    fn, seen = squares(framework, 1, [5, -5, 1, 1, 1, 1], "float32"), []

    def watched(x):
        seen.append(unistep.to_numpy(x))
        return fn(x)

    result = minimize(watched, framework.tensor(start), mask=framework.tensor(mask), bounds=(-0.1, 0.1), **options)
    for x in [*seen, framework.numpy(result.x)]:
        assert x[2:5].tobytes() == start[2:5].tobytes()
        assert np.abs(x[mask == 1].astype("float64")).max() <= 0.1  # The nearest float32 is above 0.1.
    np.testing.assert_allclose(framework.numpy(result.x)[mask == 1], [0.1, -0.1, 0.1], rtol=1e-6)


def test_sub_batches_of_unequal_size_give_the_whole_mean(framework):
    data, kinds = np.random.default_rng(0).normal(size=(7, 3)), set()

    def fn(x, batch):
        kinds.add((type(batch), batch.dtype))
        loss = framework.mean((x - batch) ** 2)
        output = loss, {"rows": len(batch), "twice": 2 * x}
        return (output, 2 * (x - batch).mean(0) / 3) if framework.name == "numpy" else output

    x0, states = framework.tensor(np.ones(3)), []
    term = LossTerm(fn, 3, batches=[data[:5], data[:0], data[5:]], has_aux=True)
    result = minimize(term, x0, optimizer=SGD(0.1), iterations=1, callback=states.append)
    expected = 1 - 0.1 * 3 * 2 * (1 - data).mean(0) / 3
    np.testing.assert_allclose(framework.numpy(result.x), expected, rtol=1e-6)
    np.testing.assert_allclose(result.history["total"], [3 * np.mean((x - data) ** 2) for x in (1, expected)], 1e-6)
    assert kinds == {(type(x0), x0.dtype)}
    for aux in (states[0].aux["fn"], result.aux["fn"]):
        assert [each["rows"] for each in aux] == [5, 2]
        np.testing.assert_allclose(framework.numpy(aux[1]["twice"]), 2 * expected, rtol=1e-6)


def test_gradients_of_gathers_are_made_dense(autodiff):
    rows, library = autodiff.tensor([2, 0, 2], "int64"), autodiff.library
    gather = {
        "torch": lambda x: library.nn.functional.embedding(rows, x, sparse=True),
        "paddle": lambda x: library.nn.functional.embedding(rows, x, sparse=True),
        "tensorflow": lambda x: library.gather(x, rows),
        "mindspore": lambda x: library.gather(x, rows, 0),
    }[autodiff.name]
    fn = squares(autodiff, 1, [[1], [2], [5]], "float32")
    result = minimize(lambda x: fn(gather(x)), autodiff.tensor([[9], [9], [9]]), gtol=1e-6)
    np.testing.assert_allclose(autodiff.numpy(result.x), [[2], [9], [3]], atol=1e-6)


def test_a_start_that_is_not_finite_names_the_term(autodiff):
    x0, fine = autodiff.tensor([0, 1]), squares(autodiff, 1, [1, 1], "float32")
    with pytest.raises(unistep.NonFiniteError, match="the term 'entropy' is -inf"):
        minimize({"fine": fine, "entropy": lambda x: autodiff.sum(-1 / x)}, x0)
    with pytest.raises(unistep.NonFiniteError, match="gradient of the term 'root'"):
        minimize({"fine": fine, "root": lambda x: autodiff.sum(x**0.5)}, x0)


def test_a_term_that_does_not_depend_on_x_raises(autodiff):
    x0, fine = autodiff.tensor([2, 1]), squares(autodiff, 1, [1, 1], "float32")
    for fn in (lambda x: fine(x0), lambda x: fine(autodiff.stop_gradient(x)), lambda x: 3.0):
        with pytest.raises(unistep.UnistepError, match=r"'idle'.* does not depend on x"):
            minimize({"fine": fine, "idle": fn}, x0)
    with pytest.raises(unistep.InvalidValueError, match=r"'wide': The loss must be a scalar"):
        minimize({"wide": lambda x: x * x}, x0)


@pytest.mark.on("torch")
def test_a_term_that_clamps_x_in_place_raises(autodiff):
    def clamping(x):
        x.data.clamp_(0, 1)  # At the start it changes nothing.
        return ((x - 3) ** 2).sum()

    with pytest.raises(unistep.InvalidValueError, match="changed 'x' in place"):
        minimize(clamping, autodiff.tensor([0.5, 0.5]))


@pytest.mark.on("torch")
def test_a_view_with_a_graph_under_no_grad(autodiff):
    base = autodiff.library.ones(3, 4, requires_grad=True)
    x0 = (2 * base).T[::2]
    with autodiff.library.no_grad():
        result = minimize(lambda x: ((x[0] - 1) ** 2 + (x[1] - 5) ** 2).sum(), [x0, x0])
    np.testing.assert_allclose([each.numpy() for each in result.x], np.full((2, 3, 2), [1, 5]).transpose(2, 0, 1), 1e-6)
    assert base.grad is None
    assert (x0 == 2).all()


def test_ctrl_c_inside_a_term_leaves_the_framework_working(framework):
    (first, second), x0, _ = least_squares(framework, (3,))
    calls = []

    def impatient(x):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return first.fn(x)

    result = minimize([impatient, second], x0)
    assert (result.reason, result.converged) == ("interrupted", False)
    assert result.loss == min(result.history["total"]) < result.history["total"][0]
    assert minimize([first, second], result.x, iterations=0).loss == result.loss
