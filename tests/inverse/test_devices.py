"""Terms on several devices: TensorFlow's logical CPUs, and torch's lazy device."""

import numpy as np
import pytest

import unistep
from tests.devices import lazy
from tests.inverse.problems import squares
from unistep.inverse import LossTerm, minimize


@pytest.fixture
def devices(autodiff):
    if autodiff.name == "tensorflow":
        return ["CPU:0", "CPU:1"]
    return ["cpu", f"{lazy()}:0"]


def place(tensor, devices):
    device = str((tensor.value if type(tensor).__module__.startswith("keras") else tensor).device)
    return next(index for index, name in enumerate(devices) if device.endswith(name))


@pytest.mark.on("torch", "tensorflow")
@pytest.mark.parametrize("is_network", [False, True])
def test_terms_are_dealt_round_the_devices(autodiff, devices, is_network):
    places = {}

    def term(number, **options):
        def fn(x, target):
            x = x.bias if is_network else x
            places[number] = place(x, devices), place(target, devices)
            return autodiff.sum((x - target) ** 2)

        return LossTerm(fn, batches=[np.full(2, float(number))], **options)

    terms = [term(0), term(1, device=devices[1]), term(2), term(3), term(4)]
    x0 = autodiff.dense(np.ones((2, 1)), np.zeros(2)) if is_network else autodiff.tensor([0, 0])
    if is_network:
        autodiff.set_trainable(unistep.trainable_weights(x0)[0], False)
    result = minimize(terms, x0, devices=devices, gtol=1e-5)
    x = result.x.bias if is_network else result.x
    assert places == {0: (0, 0), 1: (1, 1), 2: (1, 1), 3: (0, 0), 4: (1, 1)}
    assert place(x, devices) == 0
    np.testing.assert_allclose(autodiff.numpy(x), [2, 2], atol=1e-5)
    assert result.loss == pytest.approx(20)


@pytest.mark.on("torch", "tensorflow")
def test_x_stays_on_the_device_of_x0(autodiff, devices):
    if autodiff.name == "torch":
        x0 = autodiff.tensor([0, 0]).to(devices[1])
    else:
        with autodiff.library.device(devices[1]):
            x0 = autodiff.library.identity(autodiff.tensor([0, 0]))
    places = set()

    def fn(x):
        places.add(place(x, devices))
        return autodiff.sum((x - 1) ** 2)

    result = minimize(fn, x0)
    assert places == {place(result.x, devices)} == {1}
    np.testing.assert_allclose(unistep.to_numpy(result.x), [1, 1], atol=1e-6)


def test_devices_are_checked(framework):
    fn, x0 = squares(framework, 1, [1], "float32"), framework.tensor([0])
    assert minimize(LossTerm(fn, device="cpu"), x0).converged
    with pytest.raises(unistep.InvalidValueError, match="'gpu:7' cannot be used"):
        minimize(fn, x0, devices=["cpu", "gpu:7"])
    with pytest.raises(unistep.InvalidValueError, match="devices cannot take effect"):
        minimize(LossTerm(fn, device="cpu"), x0, devices=["cpu"])
