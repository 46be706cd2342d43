import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import unistep
from tests import frameworks
from unistep import InvalidValueError
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam, AdamW, Group, Momentum

NUMPY = frameworks.load("numpy")


def train(framework, optimizer, weights, seeds, dtype="float32"):
    for seed in seeds:
        random = np.random.default_rng(seed)
        optimizer.apply_gradients([(framework.tensor(random.normal(size=w.shape), dtype), w) for w in weights.values()])
    return [framework.numpy(weight) for weight in weights.values()]


def fresh(framework, values=([[1, 1, 1]] * 2, [1, 1, 1]), dtype="float32"):
    return {name: framework.weight(value, dtype) for name, value in zip("ab", values, strict=True)}


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
@pytest.mark.parametrize("when", ["before bind", "after bind", "after use"])
def test_a_resumed_run_equals_an_unbroken_one(framework, engine, dtype, when):
    def make():
        return AdamW(lambda count: 0.1 / (1 + count), amsgrad=True, grad_clip=ClipByGlobalNorm(1), engine=engine)

    weights = fresh(framework, dtype=dtype)
    first, second = make().bind(weights), make()
    middle = train(framework, first, weights, range(3), dtype)
    state = first.state_dict()
    expected = train(framework, first, weights, range(3, 6), dtype)

    weights = fresh(framework, middle, dtype)
    if when != "before bind":
        second.bind(weights)
    if when == "after use":
        train(framework, second, weights, [99], dtype)
        for weight, values in zip(weights.values(), middle, strict=True):
            framework.overwrite(weight, values)
    second.load_state_dict(state)
    assert_equal(second.state_dict(), state)
    assert_equal(train(framework, second.bind(weights), weights, range(3, 6), dtype), expected)


def test_it_is_a_copy_both_ways(framework, engine):
    weights = fresh(framework)
    optimizer = Momentum(engine=engine).bind(weights)
    train(framework, optimizer, weights, [0])
    state = optimizer.state_dict()
    kept = copy.deepcopy(state)
    train(framework, optimizer, weights, [1])
    optimizer.load_state_dict(state)
    train(framework, optimizer, weights, [2])
    assert_equal(state, kept)


def test_what_was_changed_during_the_run_is_state_and_arguments_are_not():
    def make(eps):
        return Adam(lr=1, eps=eps, grad_clip=ClipByGlobalNorm(1), groups=[Group("a", optional=True)])

    first, second = make(1e-8), make(1e-3)
    first.lr, first.amsgrad, first.grad_clip.clip_norm, first.groups[0].frozen = 0.5, True, 3, True
    second.load_state_dict(first.state_dict())
    assert (second.lr, second.amsgrad, second.grad_clip.clip_norm, second.groups[0].frozen) == (0.5, True, 3, True)
    assert second.eps == 1e-3
    assert second.state_dict() == first.state_dict()


def test_loaded_state_waits_for_a_weight_that_arrives_later():
    a, b, first, second = np.zeros(1), np.zeros(1), Momentum(1, 1), Momentum(1, 1)
    first.bind({"a": a, "b": b}).apply_gradients([(np.ones(1), a), (np.ones(1), b)])
    second.bind({"a": a}).load_state_dict(first.state_dict())
    second.apply_gradients([(np.zeros(1), a)])
    second.bind({"b": b}).apply_gradients([(np.zeros(1), b)])
    assert (a, b) == (-2, -2)


def damaged(path, value):
    def damage(state):
        target = state
        for key in path[:-1]:
            target = target[key]
        target[path[-1]] = value
        return state

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "must be a dict"),
        (lambda state: {"state": {}, "param_groups": []}, "has the keys"),
        (damaged(["version"], 2), "version 2"),
        (damaged(["optimizer"], "SGD"), "saved by SGD"),
        (damaged(["step_count"], -1), "step_count must be at least 0"),
        (damaged(["weights", "b", "state", "mean"], np.ones(4)), r"'mean' of 'b' has shape \(4,\)"),
        (damaged(["weights", "b", "state", "mean"], np.ones(3, int)), "must hold floats"),
        (damaged(["weights", "b", "state", "mean"], 1.0), "this optimizer keeps"),
        (damaged(["weights", "b", "state", "max_variance"], np.ones(3)), "this optimizer keeps"),
        (damaged(["changed", "optimizer", "beta_1"], 2.0), "beta_1 must be"),
        (damaged(["changed", "groups.0"], {"frozen": True}), "groups.0, which this optimizer lacks"),
        (damaged(["schedules", "optimizer"], {"count": 3}), "saved with a schedule"),
        (lambda state: state | {"weights": {f"net.{k}": v for k, v in state["weights"].items()}}, "for other weights"),
    ],
)
def test_a_bad_state_names_its_fault_and_changes_nothing(damage, message):
    weights = fresh(NUMPY)
    source, target = Adam().bind(weights), Adam().bind(weights)
    source.lr = 0.5
    train(NUMPY, source, weights, range(3))
    train(NUMPY, target, weights, [7])
    before = target.state_dict()
    with pytest.raises(unistep.UnistepError, match=message):
        target.load_state_dict(damage(source.state_dict()))
    assert_equal(target.state_dict(), before)
    assert target.lr == 1e-3


def test_named_state_is_not_lost_on_unbound_weights():
    weight, first, second = np.zeros(1), Momentum(1, 1), Momentum(1, 1)
    first.bind({"w": weight}).apply_gradients([(np.ones(1), weight)])
    second.load_state_dict(first.state_dict())
    with pytest.raises(InvalidValueError, match="for other weights"):
        second.apply_gradients([(np.zeros(1), weight)])
    second.bind({"w": weight}).apply_gradients([(np.zeros(1), weight)])
    assert weight == -2


def test_a_skipped_first_update_leaves_no_state(framework, engine):
    weight, optimizer = framework.weight([1], "float16"), SGD(lr=1, engine=engine)
    with pytest.warns(unistep.NonFiniteWarning):
        optimizer.apply_gradients([(framework.tensor([np.nan], "float16"), weight)])
    assert optimizer.state_dict()["weights"] == {
        "weight_0": {"position": 0, "step": 0, "state": {}, "backend": "", "axes": []}
    }
    assert_array_equal(framework.numpy(weight), 1)


def test_an_object_assigned_during_the_run_must_be_assigned_again():
    first, second = SGD(), SGD()
    first.lr, first.grad_clip = unistep.schedules.ExponentialDecay(0.1, 0.5), ClipByGlobalNorm(1)
    first.grad_clip.clip_norm = 2
    second.grad_clip = ClipByGlobalNorm(1)
    with pytest.raises(InvalidValueError, match=r"optimizer\.lr was set to ExponentialDecay.*Set it before loading"):
        second.load_state_dict(first.state_dict())
    assert second.grad_clip.clip_norm == 1
    second.lr = unistep.schedules.ExponentialDecay(0.1, 0.5)
    second.load_state_dict(first.state_dict())
    assert second.grad_clip.clip_norm == 2


def test_loading_an_earlier_state_takes_back_later_changes():
    weight, group = np.zeros(1), Group(lambda name, weight: True)
    optimizer = Momentum(1, 0.5, groups=[group])
    optimizer.apply_gradients([(np.ones(1), weight)])
    state = optimizer.state_dict()
    optimizer.lr, optimizer.grad_clip, group.frozen, group.lr = 5, ClipByGlobalNorm(0.1), True, 7
    optimizer.load_state_dict(state)
    assert_equal(optimizer.state_dict(), state)
    optimizer.apply_gradients([(np.ones(1), weight)])
    assert weight == -2.5


@pytest.mark.parametrize(("before", "after", "expected"), [(0, 0.5, -2), (0.5, 0, -2), (0.5, 0.25, -2.25)])
def test_a_state_saved_just_after_a_change_of_formula_loads(before, after, expected):
    weight, first, second = np.zeros(1), SGD(1, before), SGD(1, before)
    first.apply_gradients([(np.ones(1), weight)])
    first.momentum = after
    second.load_state_dict(first.state_dict())
    second.apply_gradients([(np.ones(1), weight)])
    assert weight == expected


@pytest.mark.on("tensorflow", "paddle")
def test_a_square_matrixs_state_is_never_transposed_by_mistake(framework):
    layer = framework.dense(np.zeros((2, 2)), np.zeros(2))
    weights, first = unistep.named_weights(layer), Momentum().bind(layer)
    train(framework, first, weights, [0])
    with pytest.raises(InvalidValueError, match="known on one side only"):
        Momentum().bind(dict(weights)).load_state_dict(first.state_dict())
    second = Momentum().bind(weights)
    second.load_state_dict(first.state_dict())
    assert_equal(second.state_dict(), first.state_dict())


def test_a_state_of_two_models_with_equal_names_warns_when_one_is_bound():
    first = Momentum()
    for weight in np.zeros((2, 1)):
        first.bind({"w": weight}).apply_gradients([(np.ones(1), weight)])
    with pytest.warns(unistep.UnistepWarning, match="'w#2' will wait"):
        Momentum().bind({"w": np.zeros(1)}).load_state_dict(first.state_dict())
