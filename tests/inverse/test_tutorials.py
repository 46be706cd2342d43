"""The tutorials of docs/guide/inverse.md. They are cut short, except on torch."""

import numpy as np
import pytest

from tests.test_tutorials import example  # noqa: F401
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD


@pytest.mark.long("mindspore")
def test_synthesis(autodiff, example, tmp_path):  # noqa: F811
    iterations, fall = (60, 1e-3) if autodiff.name == "torch" else (6, 0.2)
    result, image = example("synthesis", autodiff).main(size=32, scales=1, iterations=iterations)
    assert result.loss < fall * result.history["total"][0]
    assert (tmp_path / "runs/synthesis.png").read_bytes().startswith(b"\x89PNG")
    if autodiff.name == "torch":
        field = autodiff.numpy(result.x)
        for axis in (0, 1):  # No term measures this, and noise has 2.
            roughness = [np.diff(each, axis=axis).var() / each.var() for each in (field, image)]
            assert roughness[0] == pytest.approx(roughness[1], rel=0.3)
        assert abs(np.corrcoef(field.ravel(), image.ravel())[0, 1]) < 0.5


def test_poisson(autodiff, example, capsys):  # noqa: F811
    is_long = autodiff.name == "torch"
    rough, fine = example("poisson", autodiff).main(*((2, 40, 200) if is_long else (2, 1, 3)))
    assert fine.loss < fine.history["total"][0] == rough.loss
    assert not is_long or float(capsys.readouterr().out.split()[-1]) < 2e-2


def test_the_gradient_of_a_second_derivative(autodiff, example):  # noqa: F811
    """Against differences of the formula for u'', where u = Σ c tanh(a x + b)."""
    derivative, points = example("networks", autodiff).chosen_framework().derivative, np.linspace(-1, 1, 5)[:, None]
    start = np.array([[1.0, -1.5], [0.3, 0.6], [0.8, -0.4]])

    def formula(a, b, c):
        t = np.tanh(a * points + b)
        return np.mean((-2 * c * a**2 * t * (1 - t**2)).sum(axis=1) ** 2)

    def curvature(net, x):
        return autodiff.mean(derivative(lambda p: derivative(net, p), x) ** 2)

    net = autodiff.mlp([start[0][:, None], start[1], start[2][None], [0]], "float64")
    term = LossTerm(curvature, batches=[points])
    result = minimize(term, net, optimizer=SGD(1e-2), iterations=1, mask={"2.bias": False})
    steps = 1e-6 * np.eye(6).reshape(6, 3, 2)
    gradient = np.reshape([(formula(*start + step) - formula(*start - step)) / 2e-6 for step in steps], (3, 2))
    expected = [formula(*start), formula(*start - 1e-2 * gradient)]
    assert expected[1] < 0.99 * expected[0]
    np.testing.assert_allclose(result.history["total"], expected, rtol=1e-7)
