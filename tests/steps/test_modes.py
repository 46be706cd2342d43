import types

import numpy as np
import pytest

from unistep import NonFiniteWarning, TrainOneStep, WithGrad, WithLoss
from unistep.optimizers import SGD

DATA, LABEL = np.array([[1.0], [3.0]]), np.zeros((2, 1))


def moved(framework, norm):
    """Whether a BatchNorm has run in training mode."""
    return bool(framework.statistics(norm)[0].any())


def two_norms(framework):
    members = {"first": framework.batch_norm(1), "second": framework.batch_norm(1)}
    return framework.module(lambda self, x: self.first(x) + self.second(x), **members)


@pytest.fixture(params=["step", "grad"])
def run(request):
    def call(function, **options):
        make = (lambda: TrainOneStep(function, SGD(), **options)) if request.param == "step" else None
        (make() if make else WithGrad(function, **options))(DATA, LABEL)

    return call


def test_a_new_model_trains(autodiff, run):
    model = two_norms(autodiff)
    run(WithLoss(model, autodiff.mse))
    assert moved(autodiff, model.first)


def test_a_model_that_returns_its_loss_trains(autodiff, run):
    model = autodiff.module(lambda self, x, y: autodiff.mse(self.norm(x), y), norm=autodiff.batch_norm(1))
    run(model)
    assert moved(autodiff, model.norm)


def test_a_subclass_trains_the_backbone_by_whichever_attribute(autodiff, run):
    class Mine(WithLoss):
        def __init__(self, net):
            super().__init__(net, None)
            self.net = net

        def forward(self, data, label):
            return autodiff.mse(self.net.first(data), label) + autodiff.mse(self.backbone_network.second(data), label)

    model = two_norms(autodiff)
    with_loss = Mine(model)
    run(with_loss)
    assert moved(autodiff, model.first)
    assert moved(autodiff, model.second)
    assert with_loss.net is with_loss.backbone_network is model


def test_training_false_leaves_the_mode_alone(autodiff, run):
    model = two_norms(autodiff)
    if autodiff.name != "tensorflow":
        autodiff.set_training(model, False)
    run(WithLoss(model, autodiff.mse), training=False)
    assert not moved(autodiff, model.first)


@pytest.mark.on("torch", "paddle", "mindspore")
def test_submodules_modes_are_respected_under_a_training_root(autodiff, run):
    model = two_norms(autodiff)
    autodiff.set_training(model, True)
    autodiff.set_training(model.second, False)
    run(WithLoss(model, autodiff.mse))
    assert (moved(autodiff, model.first), moved(autodiff, model.second)) == (True, False)


@pytest.mark.on("torch", "paddle", "mindspore")
@pytest.mark.parametrize("fails", [False, True])
def test_under_an_evaluating_root_all_trains_and_modes_come_back(autodiff, run, fails):
    model = two_norms(autodiff)
    autodiff.set_training(model, False)
    autodiff.set_training(model.second, True)
    if fails:
        with pytest.raises(ZeroDivisionError):
            run(WithLoss(model, lambda output, label: 1 / 0))
    else:
        run(WithLoss(model, autodiff.mse))
        assert (moved(autodiff, model.first), moved(autodiff, model.second)) == (True, True)
    assert [autodiff.is_training(layer) for layer in (model, model.first, model.second)] == [False, False, True]


def test_a_method_of_a_model_is_trained_and_guarded_like_the_model(autodiff):
    model = two_norms(autodiff)
    step = TrainOneStep(types.MethodType(lambda self, x, y: autodiff.mse(self.first(x), y), model), SGD())
    with pytest.warns(NonFiniteWarning):
        step(DATA * np.nan, LABEL)
    assert not moved(autodiff, model.first)
    step(DATA, LABEL)
    assert moved(autodiff, model.first)
