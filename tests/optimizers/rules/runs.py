"""Runs a case in unistep or in an oracle, and measures how far apart two runs are."""

import functools
from typing import NamedTuple

import numpy as np

from tests import frameworks
from tests.optimizers.rules.table import OPTIMIZERS, TINY, defaults
from unistep.optimizers import Group

STEPS, HALFWAY = 30, 15
TOLERANCE = {"float32": 1e-5, "float64": 1e-10}


def rate_factor(count):
    """Rises, falls, and is exact in float32."""
    return min(count + 4, 40 - count) / 16


class Problem(NamedTuple):
    """One weight's first value and its gradients, all exact in float32."""

    size: float
    start: np.ndarray
    grads: np.ndarray


def problems(case):
    random, found = np.random.default_rng(0), []
    for size in (1.0, TINY):
        for shape in case.shapes:
            start = 0.5 * random.normal(size=shape) * size ** case.units.get("start", 0)
            # A drift makes the weight travel, and a burst makes a largest variance differ from the last.
            grads = size * (random.normal(size=(STEPS, *shape)) + 0.5 * random.normal(size=shape))
            grads[8:11] *= 2
            found.append(Problem(size, start.astype("float32").astype(float), grads.astype("float32").astype(float)))
    return found


def steps_of(grads, lr):
    return [(count + 1, grad, lr * rate_factor(count)) for count, grad in enumerate(grads)]


@functools.cache
def expected(case, oracle):
    """The trajectory of each of the case's weights under a formula, or in a library."""
    trajectories = []
    for problem in problems(case):
        arguments = defaults(case.formula) | case.arguments_at(problem.size)
        steps = steps_of(problem.grads, arguments.pop("lr"))
        function = oracle if oracle is case.formula else functools.partial(oracle, case.name)
        trajectories.append(np.array(list(function(problem.start, steps, **arguments))))
    return trajectories


def make_optimizer(case, weights, engine):
    """One optimizer for both sizes of gradient, so that XLA compiles once. A group holds the tiny ones."""
    arguments = case.arguments_at(1.0)
    tiny = {key: value for key, value in case.arguments_at(TINY).items() if key in case.units}
    lr = arguments.pop("lr")
    group = Group(weights[len(weights) // 2 :], **tiny)
    return OPTIMIZERS[case.name](lambda count: lr * rate_factor(count), **arguments, groups=[group], engine=engine)


def advance(framework, optimizer, weights, all_grads, dtype):
    """Apply each weight's gradients in turn, and give each weight's trajectory."""
    seen = []
    for grads in zip(*all_grads, strict=True):
        optimizer.apply_gradients(zip([framework.tensor(grad, dtype) for grad in grads], weights, strict=True))
        seen.append([framework.numpy(weight) for weight in weights])
    return [np.array(trajectory) for trajectory in zip(*seen, strict=True)]


class Run(NamedTuple):
    trajectories: list
    engines: list
    state_halfway: dict


def run(framework, engine, case, dtype):
    # Where nothing is fused, both settings are the ops engine, and one run serves both.
    return _run(framework.name, engine if framework.fuses else "auto", case, dtype)


@functools.cache
def _run(backend, engine, case, dtype):
    framework, given = frameworks.load(backend), problems(case)
    weights = [framework.weight(problem.start, dtype) for problem in given]
    optimizer = make_optimizer(case, weights, engine)
    first = advance(framework, optimizer, weights, [problem.grads[:HALFWAY] for problem in given], dtype)
    state = optimizer.state_dict()
    second = advance(framework, optimizer, weights, [problem.grads[HALFWAY:] for problem in given], dtype)
    engines = [choice.engine for choice in optimizer.engines().values()]
    return Run([np.concatenate(halves) for halves in zip(first, second, strict=True)], engines, state)


def error(found, wanted, start):
    """The largest difference at any step, as a fraction of the distance that the weight travels.

    Measured against the weight itself, an update that is small beside it could be wrong unseen.
    """
    assert np.shape(found) == np.shape(wanted)
    return np.abs(np.subtract(found, wanted)).max() / np.abs(np.subtract(wanted, start)).max()


def worst_error(case, found, wanted):
    return np.max([error(a, b, problem.start) for a, b, problem in zip(found, wanted, problems(case), strict=True)])
