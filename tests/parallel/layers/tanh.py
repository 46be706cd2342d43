"""A stack of f(u) = tanh(u Wᵀ + b) in NumPy: its exact passes, and the same through the solver."""

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep.parallel._mgrit import CoarseWeights, Dynamics, Grid, Solver, SolverOptions, Worker


def draw(steps, width=4, seed=0, *, smooth=False, batch=5):
    """Each layer's [W, b], an input and a target."""
    random = np.random.default_rng(seed)
    count = 3 if smooth else steps
    w, b = random.normal(size=(count, width, width)) / np.sqrt(width), random.normal(size=(count, width)) / 10
    if smooth:
        angles = 2 * np.pi * np.arange(steps) / steps
        mix = np.stack([np.ones(steps), np.cos(angles), np.sin(angles)], 1) / np.sqrt(2)
        w, b = np.tensordot(mix, w, 1), mix @ b
    return list(map(list, zip(w, b, strict=True))), *random.normal(size=(2, batch, width))


def advance(layer, u, dt):
    return u + dt * np.tanh(u @ layer[0].T + layer[1])


def pull_back(layer, u, dt, grad):
    """The gradients of the input and of [W, b]."""
    inner = dt * grad / np.cosh(u @ layer[0].T + layer[1]) ** 2
    return grad + inner @ layer[0], [inner.T @ u, inner.sum(0)]


def exact(layers, data, target, final_time):
    """The output, and the gradients of half the squared error for the input and by layer."""
    dt, states, grads = final_time / len(layers), [data], {}
    for layer in layers:
        states.append(advance(layer, states[-1], dt))
    grad = states[-1] - target
    for index in reversed(range(len(layers))):
        grad, grads[index] = pull_back(layers[index], states[index], dt, grad)
    return states[-1], grad, grads


def method(levels, iterations, **options):
    return SolverOptions(iterations, **{"relaxations": (0, *[1] * levels)[: levels - 1]} | options)


def squares(states):
    return [float(np.sum(np.square(state, dtype=float))) for state in states]


def solved(layers, data, target, final_time, levels, method, coarsening=4, mean=True, group=None, log=None):
    """As `exact`, with this rank's layers, and then the two solutions."""
    group = group or ProcessGroup()
    grid, worker = Grid(len(layers), levels, coarsening, group.size, group.rank), Worker(group, "test")
    means = CoarseWeights(grid).average({index: layers[index] for index in grid.layers}, worker) if mean else {}
    dt, inputs, grads = final_time / len(layers), {}, {}

    def setting(step):
        if log is not None:
            log.append(step)
        return means.get(step, layers[step.first]), dt * (step.stop - step.first)

    def forward(step, u):
        layer, size = setting(step)
        return advance(layer, u, size)

    def close_forward(step, u):
        inputs[step.first] = u
        return forward(step, u)

    def backward(step, grad, closing=False):
        (layer, size), u = setting(step), inputs[step.first]
        for level in range(step.level if method.spatial else 0):
            u = method.spatial[0](u, level)
        grad, of_layer = pull_back(layer, u, size, grad)
        if closing:
            grads[step.first] = of_layer
        return grad

    there = Solver(grid, method, Dynamics(forward, close_forward, squares), worker, backward=False).solve(data)
    dynamics = Dynamics(backward, lambda step, grad: backward(step, grad, closing=True), squares)
    back = Solver(grid, method, dynamics, worker, backward=True).solve(there.end - target)
    return there.end, back.end, grads, there, back


def flat(grads):
    return np.concatenate([each for index in sorted(grads) for each in grads[index]], axis=None)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
