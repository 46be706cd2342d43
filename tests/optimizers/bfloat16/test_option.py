"""What `state_dtype` halves and what it leaves, and what changing it does."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import frameworks
from tests.optimizers.bfloat16.definition import LARGEST, Keep, assert_same, draw, held_bytes, is_bfloat16, states
from tests.optimizers.rules import runs
from tests.optimizers.rules.table import CASES
from unistep import UnistepError, UnsupportedError
from unistep.maths import where
from unistep.optimizers import Adafactor, Adagrad, AdamW, Ftrl, Group, Muon, ScheduleFreeAdamW


def advance(optimizer, weight, seeds):
    for seed in seeds:
        optimizer.apply_gradients([(draw(weight.shape, seed).astype(weight.dtype), weight)])
    return optimizer


@pytest.mark.long(unless=lambda engine, **_: engine == "auto")
def test_the_state_takes_half_the_memory(framework, engine):
    optimizer = AdamW(state_dtype="bfloat16", engine=engine)
    optimizer.apply_gradients([(framework.tensor(draw((30, 10))), framework.weight(draw((30, 10))))])
    assert held_bytes(optimizer) == 2 * 2 * 300
    assert all(entry.dtype == "float32" and is_bfloat16(entry) for entry in states(optimizer)[0].values())


@pytest.mark.parametrize("case", [case for case in CASES if case.name != "Ftrl"], ids=str)
def test_every_rule_stays_near_its_formula(case):
    problems = runs.problems(case)
    weights = [problem.start.astype("float32") for problem in problems]
    optimizer = runs.make_optimizer(case, weights, "ops")
    optimizer.state_dtype = "bfloat16"
    found = runs.advance(frameworks.load("numpy"), optimizer, weights, [p.grads for p in problems], "float32")
    # One rounding is off by up to 0.8%. Lion's sign can turn on less, and then costs two of its 30 steps.
    assert runs.worst_error(case, found, runs.expected(case, case.formula)) < (0.15 if case.name == "Lion" else 0.03)


@pytest.mark.parametrize(
    ("make", "dtype", "rounded", "whole"),
    [
        (AdamW, "float16", {"mean", "variance"}, {"master.weight"}),
        (ScheduleFreeAdamW, "float32", {"variance"}, {"iterate"}),
        (Adafactor, "float32", set(), {"row_variance", "column_variance"}),
        (Muon, "float32", {"mean"}, set()),
    ],
)
def test_copies_of_the_weight_and_small_state_stay_in_float32(engine, make, dtype, rounded, whole):
    optimizer = advance(make(state_dtype="bfloat16", engine=engine), draw((6, 8)).astype(dtype), range(2))
    arrays = {name: entry for name, entry in states(optimizer)[0].items() if isinstance(entry, np.ndarray)}
    assert {name: is_bfloat16(entry) for name, entry in arrays.items()} == {n: n in rounded for n in rounded | whole}
    assert held_bytes(optimizer) == sum(entry.size * (2 if name in rounded else 4) for name, entry in arrays.items())


def test_averaged_weights_leave_the_state_as_it_is():
    weight = draw(20)
    optimizer = advance(ScheduleFreeAdamW(state_dtype="bfloat16"), weight, range(3))
    before, start = states(optimizer)[0], weight.copy()
    with optimizer.averaged_weights():
        np.testing.assert_allclose(weight, (start - 0.1 * before["iterate"]) / 0.9, atol=1e-6)
    np.testing.assert_equal(states(optimizer)[0], before)
    assert held_bytes(optimizer) == 20 * (2 + 4)


def test_a_first_value_is_rounded_to_nearest(engine):
    weight, optimizer = draw(4), Adagrad(initial_accumulator_value=0.1, state_dtype="bfloat16", engine=engine)
    optimizer.apply_gradients([(0 * weight, weight)])
    assert_array_equal(states(optimizer)[0]["sum_of_squares"], 205 / 2048)


class Hold(Keep):
    """Keeps its first gradient."""

    def update(self, weight, grad, state):
        state.first = where(state.step == 1, grad, state.first)
        return weight


@pytest.mark.long
@pytest.mark.parametrize("how", ["assigned", "loaded"])
def test_state_of_the_other_type_is_converted(framework, engine, how):
    given = np.array([1 + 1 / 256, 1 + 3 / 256, -1 - 1.1 / 256, 3.4028e38, -np.inf, np.nan], "float32")
    nearest = np.array([1, 1 + 4 / 256, -1 - 2 / 256, LARGEST, -np.inf, np.nan], "float32")
    weight, optimizer = framework.weight(np.zeros(6)), Hold(engine=engine, on_nonfinite="ignore")
    optimizer.apply_gradients([(framework.tensor(given), weight)])
    for state_dtype, size in (("bfloat16", 2), (None, 4)):
        if how == "assigned":
            optimizer.state_dtype = state_dtype
        else:
            saved, optimizer = (
                optimizer.state_dict(),
                Hold(engine=engine, on_nonfinite="ignore", state_dtype=state_dtype),
            )
            optimizer.load_state_dict(saved)
        optimizer.apply_gradients([(framework.tensor(np.zeros(6)), weight)])
        assert_array_equal(states(optimizer)[0]["first"], nearest)
        assert held_bytes(optimizer) == 3 * 6 * size


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_alike_even_on_the_other_engine(duplicate):
    weight = draw(33)
    optimizer = advance(AdamW(state_dtype="bfloat16"), weight, range(2))
    twin, twins_weight = duplicate((optimizer, weight))
    twin.engine = "ops"
    assert_same(states(advance(twin, twins_weight, [2]))[0], states(advance(optimizer, weight, [2]))[0])
    assert_array_equal(twins_weight, weight)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_double_precision_weight_raises_until_a_group_exempts_it(dtype):
    weights = {"single": draw(4), "double": draw(4).astype(dtype)}
    pairs, optimizer = [(1 + w, w) for w in weights.values()], AdamW(state_dtype="bfloat16").bind(weights)
    with pytest.raises(UnsupportedError, match=f"is {dtype}. Cast it, or put it in a Group with state_dtype=None"):
        optimizer.apply_gradients(pairs)
    assert_array_equal(weights["single"], draw(4))
    optimizer.groups = [Group("double", state_dtype=None)]
    optimizer.apply_gradients(pairs)
    assert held_bytes(optimizer) == 2 * (4 * 2 + weights["double"].nbytes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdamW(state_dtype="float16"), "state_dtype must be one of None, 'bfloat16'; got 'float16'"),
        (lambda: AdamW(state_dtype="bfloat16", rounding_seed=-1), "rounding_seed must be at least 0"),
        (lambda: AdamW(rounding_seed=1), "rounding_seed=1 has no effect without state_dtype"),
        (lambda: AdamW(groups=[Group("*", rounding_seed=1)]), "cannot override 'rounding_seed'"),
        (lambda: Ftrl(state_dtype="bfloat16"), "Ftrl solves for the weights from its state"),
        (lambda: Ftrl(groups=[Group("*", state_dtype="bfloat16")]), "Ftrl solves for the weights from its state"),
    ],
)
def test_what_cannot_take_effect_raises(make, message):
    with pytest.raises(UnistepError, match=message):
        make()
