"""`minimize` on a 256×256 field, against the SciPy glue that a user would write: its time, and its peak memory."""

import ctypes
import functools
import importlib

import numpy as np
import scipy.optimize

from benchmarks import memory, timing
from unistep.inverse import LossTerm, minimize

FRAMEWORKS = ("torch", "tensorflow", "paddle", "mindspore")
SHAPE, ITERATIONS, TIME_LIMIT, TOLERANCE = (256, 256), 20, 1.1, 1e-4
FEW, MANY, DEPTH, MEMORY_LIMIT = 2, 16, 100, 1.25  # The limit leaves room for the allocator's scatter.
M_MMAP_THRESHOLD = -3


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


def _glue(framework, terms, iterations, one_graph=False):
    """With no checks. One graph for all the terms saves backward passes, and takes the memory of them all."""

    def weighted(term):
        return term.fn if term.weight == 1 else lambda x: term.weight * term.fn(x)

    parts = [lambda x: sum(weighted(term)(x) for term in terms)] if one_graph else list(map(weighted, terms))

    def objective(vector):
        total, gradient = 0.0, None
        for part in parts:
            loss, grad = _value_and_grad(framework, part, framework.tensor(vector.reshape(SHAPE)))
            total, grad = total + framework.numpy(loss).item(), framework.numpy(grad).astype("float64").ravel()
            gradient = grad if gradient is None else gradient + grad
        return total, gradient

    options = {"maxiter": iterations, "ftol": 0, "gtol": 0}
    found = scipy.optimize.minimize(objective, np.zeros(np.prod(SHAPE)), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(SHAPE), found.nfev


_one_graph = functools.partial(_glue, one_graph=True)


def _ours(framework, terms, iterations):
    result = minimize(terms, framework.tensor(np.zeros(SHAPE)), iterations=iterations)
    return framework.numpy(result.x), result.evaluations


def _cases(framework):
    """Cheap terms, so that overhead shows. No side is near the minimum when it stops."""
    random = np.random.default_rng(0)
    weights, data = framework.tensor(10 ** random.uniform(-3, 0, SHAPE)), framework.tensor(random.normal(size=SHAPE))
    fit = LossTerm(lambda x: framework.sum(weights * (x - data) ** 2))
    smooth = LossTerm(lambda x: framework.sum((x[1:] - x[:-1]) ** 2), 0.01)
    yield "one term", [LossTerm(lambda x: fit.fn(x) + 0.01 * smooth.fn(x))], _glue, TIME_LIMIT
    yield "two terms", [fit, smooth], _glue, TIME_LIMIT
    yield "two terms, the glue's in one graph", [fit, smooth], _one_graph, None


def _time(framework, terms, glue, rounds):
    runs = [functools.partial(side, framework, terms, ITERATIONS) for side in (_ours, glue)]
    (ours, count), (theirs, their_count) = (run() for run in runs)
    if count != their_count or np.abs(ours - theirs).max() > TOLERANCE:
        raise RuntimeError(f"The sides differ: {count} and {their_count} evaluations, {np.abs(ours - theirs).max()}")
    ours, theirs = timing.in_turns([timing.Side(run, lambda number: None, run, None) for run in runs], rounds).values()
    return np.median(ours), np.median(theirs), timing.Spread.of([a / b for a, b in zip(ours, theirs, strict=True)])


def _memory(framework):
    def deep(x):
        for _ in range(DEPTH):
            x = framework.library.tanh(x)
        return framework.sum((x - 0.01) ** 2)

    def peak(side, count):
        return memory._peak_above_start(lambda: side(framework, [LossTerm(deep)] * count, 1))

    # glibc would move this threshold as it goes, and scatter the peak by a third. It stays set, so timings come first.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
    peak(_ours, FEW)  # The framework's first allocations are not the terms'.
    few, many, glue = peak(_ours, FEW), peak(_ours, MANY), peak(_one_graph, MANY)
    # A framework that keeps freed memory in a pool shows almost no peak, so allow at least a share of one graph.
    graph = DEPTH * 4e-6 * np.prod(SHAPE)
    return [f"{each:.0f}" for each in (few, many, glue)], many - few <= (MEMORY_LIMIT - 1) * max(few, graph)


def inverse(name, options):
    framework = importlib.import_module("tests.frameworks").load(name)
    yield "| Case | `minimize`, ms | Glue, ms | Ratio (quartiles) | Target |\n|---|--:|--:|--:|--:|", True
    for case, terms, glue, limit in _cases(framework):
        ours, theirs, ratio = _time(framework, terms, glue, options.rounds)
        reached = limit is None or ratio.median <= limit
        verdict = f"at most {limit}{'' if reached else ' MISSED'}" if limit else ""
        spread = f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
        yield f"| {name}, {case} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {spread} | {verdict} |", reached
    sizes, is_flat = _memory(framework)
    yield f"\n| Backend | Peak MB, {FEW} terms | {MANY} terms | {MANY} terms in one graph | Target |", True
    yield "|---|--:|--:|--:|--:|", True
    yield f"| {name} | {' | '.join(sizes)} | flat{'' if is_flat else ' MISSED'} |", is_flat
