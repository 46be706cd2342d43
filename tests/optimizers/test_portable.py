"""What lets one piece of code build the same optimizer on every backend."""

import math

import numpy as np
import pytest

from unistep import InvalidValueError, clipping, optimizers
from unistep.clipping import ClipByValue
from unistep.optimizers import SGD, AdamW, Group


@pytest.mark.parametrize(
    ("glob", "selected"),
    [
        ("a.{weight,kernel}", ["a.kernel"]),
        ("{a,b}.{weight,kernel}", ["a.kernel", "b.weight"]),
        ("{a.{b,k}*,c}", ["a.kernel", "a.bias"]),
        ("{x}", ["{x}"]),
        ("[{]y,z}", ["{y,z}"]),
    ],
)
def test_a_glob_has_alternatives(glob, selected):
    weights = {name: np.zeros(1) for name in ("a.kernel", "a.bias", "b.weight", "{x}", "{y,z}")}
    SGD(groups=[Group(glob, frozen=True)]).bind(weights).apply_gradients([(np.ones(1), w) for w in weights.values()])
    assert [name for name, weight in weights.items() if not weight] == selected


def test_a_glob_with_no_matching_alternative_raises():
    with pytest.raises(InvalidValueError, match="selects no weight"):
        SGD(groups=[Group("{a,b}")]).bind({"c": np.zeros(1)})


def test_groups_and_infinite_bounds_print_as_code():
    groups = [Group(list("abcdef"), lr_scale=0.5), Group.no_decay(frozen=True), Group.no_decay()]
    groups[2].weight_decay = 0.25
    text = repr(AdamW(groups=groups, grad_clip=ClipByValue(-math.inf, 1)))
    assert "Group(['a', 'b', 'c', 'd', 'e', 'f'], lr_scale=0.5), Group.no_decay(frozen=True)" in text
    rebuilt = eval(text, vars(optimizers) | vars(clipping))
    assert (rebuilt.groups[2].weight_decay, rebuilt.grad_clip.clip_min) == (0.25, -math.inf)


@pytest.mark.on("paddle")
def test_weight_attributes_can_be_turned_off_and_on(framework, engine):
    weight = framework.weight([0.0])
    weight.optimize_attr["learning_rate"] = 0.25
    optimizer, seen = SGD(lr=1, weight_attributes=False, engine=engine), []
    for following in (True, False, False):
        optimizer.apply_gradients([(framework.tensor([-1.0]), weight)])
        seen.append(weight.item())
        optimizer.weight_attributes = following
    assert seen == [1, 1.25, 2.25]
