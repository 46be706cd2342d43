"""`match` and `mapping` within one framework, and their errors."""

import numpy as np
import pytest

import unistep
from tests import reference
from tests.steps.small import assert_identical
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import Adam
from unistep.porting import FeatureMap, register_layout


def make(framework, names, seed, outputs=3):
    arrays = reference.mlp_arrays(seed, (4, 6, outputs))
    first, second = framework.dense(*arrays[:2]), framework.dense(*arrays[2:])
    model = framework.module(lambda self, data: second(first(data)), **dict(zip(names, (first, second), strict=True)))
    step = TrainOneStep(WithLoss(model, framework.mse), Adam(0.1), compile=False)
    return step, lambda: framework.dense_arrays(first) + framework.dense_arrays(second)


@pytest.fixture
def saved(autodiff, tmp_path):
    step, weights = make(autodiff, ["body", "head"], 0)
    step(*reference.batch())
    step.save(tmp_path / "run")
    return step, weights, tmp_path / "run"


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["a", "b"], {"match": "order"}),
        (["trunk", "head"], {"mapping": {"body": "trunk"}}),
        (["head", "body"], {"mapping": {"body": "head"}, "match": "order"}),
    ],
)
def test_a_renamed_model_goes_on_alike(autodiff, saved, names, options):
    (step, expected, path), (renamed, found) = saved, make(autodiff, names, 1)
    assert renamed.load(path, **options).not_carried == ()
    for each in (step, renamed):
        each(*reference.batch(1))
    assert_identical(found(), expected())


def test_a_new_head_is_left_out(autodiff, saved):
    (_, expected, path), (step, found) = saved, make(autodiff, ["body", "head"], 1, outputs=5)
    head = found()[2:]
    step.load(path, mapping={"head": None})
    assert_identical(found(), expected()[:2] + head)
    assert [each["step"] for each in step.optimizer.state_dict()["weights"].values()] == [1, 1, 0, 0]


@pytest.mark.on("torch")
def test_a_feature_map_permutes_weights_and_state(autodiff, saved):
    (step, _, path), (other, _) = saved, make(autodiff, ["body", "head"], 1)
    other.load(path, mapping={"body": ["body", FeatureMap(2, "last")]})
    data, label = reference.batch(1)
    last = data.reshape(8, 2, 2).swapaxes(1, 2).reshape(8, 4)
    np.testing.assert_allclose([other(last, label) for _ in "abc"], [step(data, label) for _ in "abc"], rtol=1e-5)


@pytest.mark.on("torch")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "shape"}, "match must be one of"),
        ({"mapping": ["body"]}, "mapping must be a dict"),
        ({"mapping": {"body": 3}}, "mapping has 'body': 3"),
        ({"mapping": {"body": ["a", "b"]}}, "says two things"),
        ({"mapping": {"bodi": "body"}}, "names 'bodi', which the file lacks"),
        ({"mapping": {"body": "bodi"}}, "sends 'body' to 'bodi', but this model has no unmatched layer"),
        ({"mapping": {"body.bias": "bias"}}, "no unmatched tensor"),
        ({"mapping": {"body": "head", "head": "body"}}, r"'head.weight' needs \(3, 6\)"),
        ({"mapping": {"bodi": FeatureMap(2, "last")}}, "FeatureMap for the input of 'bodi'"),
        ({"mapping": {"body": FeatureMap(3, "last")}}, "4 features of 'body' are not a map of 3 channels"),
        ({"mapping": {"body": FeatureMap(2, "last", span=(2, 6))}}, "not a map of 2 channels from 2 to 6"),
    ],
)
def test_a_bad_mapping_changes_nothing(autodiff, saved, options, message):
    step, weights = make(autodiff, ["body", "head"], 1)
    with pytest.raises(unistep.UnistepError, match=message):
        step.load(saved[2], **options)
    assert_identical(weights(), reference.mlp_arrays(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FeatureMap(4), "to must be one of 'first', 'last'"),
        (lambda: FeatureMap(0, "last"), "channels must be at least 1"),
        (lambda: FeatureMap(3, "last", span=(2, 6)), "holds no map of 3 channels"),
        (lambda: FeatureMap(3, "last", span=6), "span must be a tuple"),
        (lambda: register_layout(object(), "w"), "must be a class"),
        (lambda: register_layout(type("Mine", (), {}), "a.w"), "own weights"),
        (lambda: register_layout(type("Mine", (), {}), "w", (0, 0)), "each axis once"),
        (lambda: register_layout(type("Mine", (), {}), "w", reshape=(3,)), "function of a shape"),
    ],
)
def test_bad_declarations(call, message):
    with pytest.raises(unistep.UnistepError, match=message):
        call()
