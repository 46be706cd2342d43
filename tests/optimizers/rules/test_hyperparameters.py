"""Every hyperparameter takes effect or raises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import frameworks
from tests.optimizers.rules import runs
from tests.optimizers.rules.table import CASES, OPTIMIZERS, defaults
from unistep import InvalidTypeError, InvalidValueError
from unistep.optimizers import Group

EVERY = [(name, key) for name, kind in OPTIMIZERS.items() for key in defaults(kind)]
NUMBERS = [(name, key) for name, key in EVERY if type(defaults(OPTIMIZERS[name])[key]) in (float, int, type(None))]


def nudged(value, default):
    """A number is off by 1%, which is far less than a dead term. Anything else goes back to its default."""
    return 1.01 * value if isinstance(value, float) else default


@pytest.mark.parametrize(("name", "key"), [pair for pair in EVERY if pair[1] != "lazy"])
def test_it_changes_the_result(name, key):
    """In a case that the oracles check, and by far more than their tolerance."""
    default, numpy = defaults(OPTIMIZERS[name])[key], frameworks.load("numpy")
    cases = [case for case in CASES if case.name == name and case.arguments.get(key, default) != default]
    assert cases, f"No case in the table gives {name} a {key} other than its default."

    def change(case):
        other = case.but("nudged", **{key: nudged(case.arguments[key], default)})
        return runs.worst_error(
            case, *(runs.run(numpy, "auto", each, "float64").trajectories for each in (other, case))
        )

    assert any(change(case) > 10 * runs.TOLERANCE["float32"] for case in cases)


@pytest.mark.on("torch")
@pytest.mark.parametrize("name", [name for name, key in EVERY if key == "lazy"])
def test_lazy_changes_the_result(framework, engine, name):
    def after(lazy):
        weight = framework.weight(np.ones((2, 3)))
        optimizer = OPTIMIZERS[name](lr=0.1, weight_decay=0.5, lazy=lazy, engine=engine)
        optimizer.apply_gradients([(framework.tensor([[1, 2, 3], [0, 0, 0]]).to_sparse(1), weight)])
        return framework.numpy(weight)

    assert_allclose(after(False), 0.9, rtol=1e-6)
    assert_allclose(after(True)[0], 0.9, rtol=1e-6)
    assert_array_equal(after(True)[1], 1)


@pytest.mark.parametrize(("name", "key"), NUMBERS)
def test_numbers_have_a_range(name, key):
    wrong_sign = 1 if key in ("lr_power", "beta_2_decay") else -1
    with pytest.raises(InvalidValueError, match=f"{name}: {key} must be"):
        OPTIMIZERS[name](**{key: wrong_sign})
    for value in (np.nan, np.inf):
        with pytest.raises((InvalidValueError, InvalidTypeError), match=key):
            OPTIMIZERS[name](**{key: value})


@pytest.mark.parametrize(("name", "key"), EVERY)
def test_types_are_checked(name, key):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=f"{name}: {key} must be"):
        OPTIMIZERS[name](**{key: "1"})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SGD", {"nesterov": True}, "need a momentum"),
        ("Momentum", {"nesterov": True, "dampening": 0.1}, "needs dampening=0"),
        ("LARS", {"nesterov": True, "momentum": 0}, "needs a momentum"),
        ("Muon", {"momentum": 0}, "nesterov=False"),
        ("Muon", {"ns_coefficients": (1, 2)}, "three numbers"),
        ("Muon", {"ns_coefficients": (1, 2, np.nan)}, "finite"),
        ("Muon", {"ns_steps": 0}, "at least 1"),
        ("RMSprop", {"centered": True, "rho": 0}, "needs a rho"),
        ("RMSprop", {"lr_in_momentum": True}, "needs a momentum"),
        ("RMSprop", {"initial_variance": 1, "rho": 0}, "needs a rho"),
        ("SGD", {"lr_in_momentum": True}, "need a momentum"),
        ("RAdam", {"beta_2": 0.6}, "never used"),
        ("AdEMAMix", {"alpha": 0}, "above 0"),
        ("AdEMAMix", {"warmup_steps": 5, "beta_3": 0.5}, "beta_1 <= beta_3"),
        ("Ftrl", {"lr_power": 0, "initial_accumulator_value": 1}, "no effect"),
        ("Lion", {"beta_1": 0}, "above 0"),
        ("ScheduleFreeAdamW", {"beta_1": 0}, "above 0"),
        ("Adam", {"eps": 0}, "above 0"),
        ("Adam", {"beta_2": 1}, "below 1"),
    ],
)
def test_what_cannot_take_effect_raises(name, arguments, message):
    with pytest.raises(InvalidValueError, match=message):
        OPTIMIZERS[name](**arguments)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rule_can_leave_biases_undecayed(case):
    def bias_after(**arguments):
        weights = [np.ones((2, 2)), np.ones(2)]
        OPTIMIZERS[case.name](**case.arguments | arguments).apply_gradients([(-0.3 * w, w) for w in weights])
        return weights[1]

    assert_array_equal(bias_after(groups=[Group.no_decay()]), bias_after(weight_decay=0))


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("SGD", "lr momentum weight_decay"),
        ("Momentum", "lr momentum nesterov weight_decay"),
        ("Adadelta", "lr rho eps weight_decay"),
        ("Adagrad", "lr initial_accumulator_value eps weight_decay"),
        ("RMSprop", "lr rho momentum eps centered weight_decay"),
        *((name, "lr beta_1 beta_2 eps weight_decay") for name in ("Adam", "Adamax", "Nadam", "Lamb")),
        (
            "Ftrl",
            "lr lr_power initial_accumulator_value l1_regularization_strength l2_regularization_strength beta "
            "l2_shrinkage_regularization_strength weight_decay",
        ),
    ],
)
def test_positions_are_tensorlayerxs(name, order):
    assert list(defaults(OPTIMIZERS[name]))[: len(order.split())] == order.split()
