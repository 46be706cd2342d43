"""Solves Poisson's equation on a square with a network: Adam on fresh points, and then L-BFGS.

    −Δu = (π²/2) cos(πx/2) cos(πy/2) for −1 < x, y < 1, and u = 0 on the edge

UNISTEP_BACKEND=torch python poisson.py      # or tensorflow, paddle, mindspore, jax
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from networks import chosen_framework

from unistep import to_numpy
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import Adam


def exact(points):
    return np.cos(np.pi / 2 * points).prod(axis=1)


def main(rounds=5, adam_iterations=40, lbfgs_iterations=500):
    framework, random = chosen_framework(), np.random.default_rng(0)
    derivative, mean = framework.derivative, framework.mean
    side = np.linspace(-1, 1, 32)
    edge = np.concatenate([np.stack([side, np.full(32, end)], axis=1) for end in (-1, 1)])
    edge, inside = np.concatenate([edge, edge[:, ::-1]]), []

    def draw_points(net=None):
        points = random.uniform(-1, 1, (400, 2))
        inside[:] = [(points, np.pi**2 / 2 * exact(points))]

    def equation(net, batch):
        points, source = batch
        u_xx, u_yy = (derivative(lambda p, i=i: derivative(net, p)[:, i], points)[:, i] for i in (0, 1))
        return mean((u_xx + u_yy + source) ** 2)

    def boundary(net, points):
        return mean(net(points) ** 2)

    draw_points()
    terms = [LossTerm(equation, batches=inside, refresh=draw_points), LossTerm(boundary, weight=10, batches=[edge])]
    net = framework.smooth_mlp(20)
    rough = minimize(terms, net, optimizer=Adam(0.01), iterations=adam_iterations, rounds=rounds, verbose=True)
    fine = minimize(terms, rough.x, iterations=lbfgs_iterations, memory=50, verbose=True)

    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 64)] * 2), axis=-1).reshape(-1, 2).astype("float32")
    after_adam, solution = (to_numpy(result.x(framework.tensor(grid)))[:, 0] for result in (rough, fine))
    errors = {"error after Adam": after_adam - exact(grid), "error after L-BFGS": solution - exact(grid)}
    for title, error in errors.items():
        print(f"Largest {title}: {np.abs(error).max():.1e}")
    draw({"solution": solution, **errors})
    fine.plot("runs/poisson-history.png")
    return rough, fine


def draw(fields):
    figure = Figure(figsize=(8.4, 2.4), layout="constrained")
    for panel, (title, values) in zip(figure.subplots(1, len(fields)), fields.items(), strict=True):
        limit = np.abs(values).max()
        picture = panel.imshow(values.reshape(64, 64), "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
        figure.colorbar(picture)
        panel.set(title=title, xticks=[], yticks=[])
    Path("runs").mkdir(exist_ok=True)
    figure.savefig("runs/poisson.png")


if __name__ == "__main__":
    main()
