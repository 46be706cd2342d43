"""`minimize` on a 256×256 field, against the SciPy glue that a user would write: its time, and its peak memory."""

import importlib

import numpy as np
import scipy.optimize

from benchmarks import memory, timing
from unistep.inverse import LossTerm, minimize

FRAMEWORKS = ("torch", "tensorflow", "paddle", "mindspore")
SHAPE, ITERATIONS, TIME_LIMIT, TOLERANCE = (256, 256), 20, 1.1, 1e-4
FEW, MANY, DEPTH, MEMORY_LIMIT = 2, 16, 100, 1.25  # The limit leaves room for the allocator's scatter.


def _value_and_grad(framework, fn, x):
    if framework.name == "mindspore":
        return importlib.import_module("mindspore").value_and_grad(fn)(x)
    if framework.name == "tensorflow":
        with framework.library.GradientTape() as tape:
            tape.watch(x)
            loss = fn(x)
        return loss, tape.gradient(loss, x)
    framework.set_trainable(x, True)
    loss = fn(x)
    loss.backward()
    return loss, x.grad


def _glue(framework, terms, iterations):
    """One graph and one backward pass for all the terms, and no checks."""

    def objective(vector):
        x = framework.tensor(vector.reshape(SHAPE))
        loss, grad = _value_and_grad(framework, lambda x: sum(term.weight * term.fn(x) for term in terms), x)
        return framework.numpy(loss).item(), framework.numpy(grad).astype("float64").ravel()

    options = {"maxiter": iterations, "ftol": 0, "gtol": 0}
    found = scipy.optimize.minimize(objective, np.zeros(np.prod(SHAPE)), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(SHAPE), found.nfev


def _ours(framework, terms, iterations):
    result = minimize(terms, framework.tensor(np.zeros(SHAPE)), iterations=iterations)
    return framework.numpy(result.x), result.evaluations


def _time(framework, rounds):
    """Two cheap terms, so that overhead shows. Neither side is near the minimum when it stops."""
    random = np.random.default_rng(0)
    weights, data = framework.tensor(10 ** random.uniform(-3, 0, SHAPE)), framework.tensor(random.normal(size=SHAPE))
    terms = [
        LossTerm(lambda x: framework.sum(weights * (x - data) ** 2)),
        LossTerm(lambda x: framework.sum((x[1:] - x[:-1]) ** 2), 0.01),
    ]
    (ours, count), (theirs, their_count) = (side(framework, terms, ITERATIONS) for side in (_ours, _glue))
    if count != their_count or np.abs(ours - theirs).max() > TOLERANCE:
        raise RuntimeError(f"The sides differ: {count} and {their_count} evaluations, {np.abs(ours - theirs).max()}")
    sides = [
        timing.Side(side, lambda number: None, lambda side=side: side(framework, terms, ITERATIONS), None)
        for side in (_ours, _glue)
    ]
    ours, theirs = timing.in_turns(sides, rounds).values()
    ratio = timing.Spread.of([a / b for a, b in zip(ours, theirs, strict=True)])
    cells = [f"{np.median(times) * 1e3:.0f}" for times in (ours, theirs)]
    return [*cells, f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"], ratio.median <= TIME_LIMIT


def _memory(framework):
    def deep(x):
        for _ in range(DEPTH):
            x = framework.library.tanh(x)
        return framework.sum((x - 0.01) ** 2)

    def peak(side, count):
        return memory._peak_above_start(lambda: side(framework, [LossTerm(deep)] * count, 1))

    peak(_ours, FEW)  # The framework's first allocations are not the terms'.
    few, many, glue = peak(_ours, FEW), peak(_ours, MANY), peak(_glue, MANY)
    # A framework that keeps freed memory in a pool shows almost no peak, so allow at least a share of one graph.
    graph = DEPTH * 4e-6 * np.prod(SHAPE)
    return [f"{each:.0f}" for each in (few, many, glue)], many - few <= (MEMORY_LIMIT - 1) * max(few, graph)


def inverse(name, options):
    framework = importlib.import_module("tests.frameworks").load(name)
    peaks = f"Peak MB, {FEW} terms | {MANY} terms | Glue, {MANY} terms"
    yield f"| Backend | `minimize`, ms | Glue, ms | Ratio (quartiles) | {peaks} | Targets |", True
    yield "|---|--:|--:|--:|--:|--:|--:|--:|", True
    (sizes, is_flat), (times, is_quick) = _memory(framework), _time(framework, options.rounds)
    verdict = f"{TIME_LIMIT}×{'' if is_quick else ' MISSED'}, flat{'' if is_flat else ' MISSED'}"
    yield f"| {name} | {' | '.join([*times, *sizes])} | {verdict} |", is_quick and is_flat
