"""Inputs on which a rule's formula, taken as it is printed, goes wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import frameworks
from tests.optimizers.rules import formulas, runs
from tests.optimizers.rules.table import CASES, OPTIMIZERS
from unistep import trainable_weights
from unistep.optimizers import AdaBound, Adafactor, Ftrl, Group, Muon, RMSprop, RMSpropGraves

RATES = [0.0, 0.0, 0.1, 0.05, 0.0, 0.1, 0.1, 0.1]  # Long enough for RAdam to start rectifying.
# Each is a first weight and the gradient that it gets every time.
DEGENERATE = {
    "all zero": (np.zeros((2, 3)), np.zeros((2, 3))),
    "zero weight": (np.zeros((2, 3)), np.eye(2, 3)),
    "zero gradient": (np.ones((2, 3)), np.zeros((2, 3))),
    "no axes": (np.array(0.5), np.array(2.0)),
    "one element": (np.array([0.5]), np.array([2.0])),
    "empty vector": (np.zeros(0), np.zeros(0)),
    "empty matrix": (np.zeros((3, 0)), np.zeros((3, 0))),
}


def assert_survives_degenerate_inputs(framework, optimizer):
    optimizer.lr = RATES.__getitem__
    weights = [framework.weight(start) for start, _ in DEGENERATE.values()]
    grads = [[grad] * len(RATES) for _, grad in DEGENERATE.values()]
    found = dict(zip(DEGENERATE, runs.advance(framework, optimizer, weights, grads, "float32"), strict=True))
    assert optimizer.step_count == len(RATES)
    for label, (start, _) in DEGENERATE.items():
        assert np.isfinite(found[label]).all(), label
        assert_array_equal(found[label][1], start, f"{label}: moved at a rate of 0")
    for saved in optimizer.state_dict()["weights"].values():
        assert all(np.isfinite(entry).all() for entry in saved["state"].values())
    assert_array_equal(found["all zero"], 0)
    assert (found["zero weight"][-1].diagonal() < 0).all()
    assert found["no axes"][-1] < 0.5
    assert_allclose(found["no axes"], found["one element"][:, 0], atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_degenerate_inputs_at_the_defaults(framework, engine, name):
    assert_survives_degenerate_inputs(framework, OPTIMIZERS[name](engine=engine))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_degenerate_inputs_with_other_arguments(engine, case):
    assert_survives_degenerate_inputs(frameworks.load("numpy"), OPTIMIZERS[case.name](**case.arguments, engine=engine))


@pytest.mark.parametrize("lr_power", [-0.5, -0.25])
def test_ftrl_with_an_empty_accumulator(framework, engine, lr_power):
    assert_survives_degenerate_inputs(framework, Ftrl(lr_power=lr_power, initial_accumulator_value=0, engine=engine))


def after(framework, optimizer, start, grads, dtype="float32"):
    return runs.advance(framework, optimizer, [framework.weight(start, dtype)], [grads], dtype)[0]


def test_rmsprops_epsilon(framework, engine):
    found = after(framework, RMSprop(lr=1, rho=0.9, eps=0.01, engine=engine), [0], [[0.1]])
    assert_allclose(found, -2.402531, rtol=1e-6)  # Inside the root, it would be 0.953463.


@pytest.mark.parametrize(("kind", "arguments"), [(RMSprop, {"centered": True}), (RMSpropGraves, {})])
def test_a_steady_gradient_gives_no_negative_variance(framework, engine, kind, arguments):
    grads = [np.linspace(100, 200, 50)] * 60
    assert np.isfinite(after(framework, kind(rho=0.6, **arguments, engine=engine), np.zeros(50), grads)).all()


def test_ftrl_passes_over_a_rate_of_zero(engine):
    numpy, grads = frameworks.load("numpy"), np.random.default_rng(0).normal(size=(4, 3))
    arguments = {"l2_shrinkage_regularization_strength": 0.1, "weight_decay": 0.1, "engine": engine}
    found = after(numpy, Ftrl([0.0, 0.1, 0.0, 0.2].__getitem__, **arguments), np.ones(3), grads)
    assert_array_equal(found[1::2], after(numpy, Ftrl([0.1, 0.2].__getitem__, **arguments), np.ones(3), grads[1::2]))


def test_adabound_takes_its_base_from_the_first_rate_above_zero(engine):
    numpy, grads = frameworks.load("numpy"), np.random.default_rng(0).normal(size=(len(RATES), 3))
    wanted = formulas.adabound(
        np.ones(3), [(t + 1, *pair) for t, pair in enumerate(zip(grads, RATES, strict=True))], gamma=1, base_lr=0.1
    )
    found = after(numpy, AdaBound(RATES.__getitem__, gamma=1, engine=engine), np.ones(3), grads, "float64")
    assert runs.error(found, list(wanted), 1) < 1e-10


@pytest.mark.parametrize(("kind", "formula"), [(Muon, formulas.muon), (Adafactor, formulas.adafactor)])
def test_shapes_are_seen_in_torchs_layout(autodiff, kind, formula):
    """Keras and Paddle store a dense weight transposed, which would change Muon's scale and Adafactor's state."""
    random = np.random.default_rng(0)
    start, grads = random.normal(size=(8, 3)), random.normal(size=(5, 8, 3))
    layer = autodiff.dense(start, np.zeros(8), "float64")
    optimizer, weight = kind(lr=0.1).bind(layer), trainable_weights(layer)[0]
    for grad in grads:
        native = grad if tuple(weight.shape) == grad.shape else grad.T.copy()
        optimizer.apply_gradients([(autodiff.tensor(native, "float64"), weight)])
    *_, wanted = formula(start, [(t + 1, grad, 0.1) for t, grad in enumerate(grads)])
    assert runs.error(autodiff.dense_arrays(layer)[0], wanted, start) < 1e-10
    if kind is Adafactor:
        state = next(saved["state"] for saved in optimizer.state_dict()["weights"].values() if saved["step"])
        assert {name: entry.shape for name, entry in state.items()} == {
            "row_variance": (8, 1),
            "column_variance": (1, 3),
        }


def test_a_group_sends_an_embedding_from_muon_to_adamw():
    grad = np.random.default_rng(0).normal(size=(6, 3))
    weights = {"embedding": np.ones((6, 3)), "hidden": np.ones((6, 3))}
    optimizer = Muon(lr=0.1, groups=[Group("embedding", adamw=True)]).bind(weights)
    optimizer.apply_gradients([(grad, weight) for weight in weights.values()])
    assert_allclose(weights["embedding"], 0.99 - 0.1 * np.sign(grad), rtol=1e-6)
    assert_allclose(weights["hidden"], next(formulas.muon(np.ones((6, 3)), [(1, grad, 0.1)])), rtol=1e-10)
