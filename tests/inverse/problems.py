"""Objectives whose minima are known, for every backend."""

import numpy as np

from unistep.inverse import LossTerm


def squares(framework, weights, target, dtype="float64"):
    """Σ weights (x − target)², with its gradient on NumPy."""
    weights, target = framework.tensor(weights, dtype), framework.tensor(target, dtype)

    def fn(x):
        error = x - target
        loss = framework.sum(weights * error * error)
        return (loss, 2 * weights * error) if framework.name == "numpy" else loss

    return fn


def least_squares(framework, shape=(6, 6), dtype="float64", unit=1.0):
    """Two terms that pull a field to different data, a start, and the closed form."""
    random = np.random.default_rng(0)
    weights = random.uniform(0.5, 2, (2, *shape)).astype(dtype).astype("float64")
    data = (random.normal(size=(2, *shape)) * unit).astype(dtype).astype("float64")
    terms = [
        LossTerm(squares(framework, weights[0], data[0], dtype), name="first"),
        LossTerm(squares(framework, weights[1], data[1], dtype), 0.25, "second"),
    ]
    weights[1] *= 0.25
    return terms, framework.tensor(np.zeros(shape), dtype), (weights * data).sum(0) / weights.sum(0)


def towards(target):
    """For NumPy."""
    return lambda x: (np.sum((x - target) ** 2), 2 * (x - target))


def valley(x):
    """Rosenbrock's function for NumPy, which takes many iterations."""
    from scipy.optimize import rosen, rosen_der

    return rosen(x), rosen_der(x)
