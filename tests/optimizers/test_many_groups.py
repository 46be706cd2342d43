"""Costs grow no faster than the number of groups and weights. They are counted in lines of Python that run."""

import collections
import fnmatch
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unistep
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import SGD, Group, Optimizer
from unistep.optimizers._groups import GlobIndex, escape_glob
from unistep.porting import from_native

PACKAGE, FEW, MANY = str(Path(unistep.__file__).parent), 25, 100


def lines_run(action):
    counts = collections.Counter()

    def count(frame, *_):
        counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        action()
    finally:
        sys.settrace(before)
    return counts


def assert_linear(actions_for):
    """No line runs over six times as often for four times the layers. A quadratic one would sixteen times."""
    few, many = ({name: lines_run(action) for name, action in actions_for(size).items()} for size in (FEW, MANY))
    for name, counts in many.items():
        assert counts.total() > MANY, name
        growing = [line for line, count in counts.items() if count > max(6 * few[name][line], MANY**2 / 4)]
        assert [line for line in growing if few[name][line]] == [], name


class Damped(Optimizer):
    damping: float = 1.0

    def update(self, weight, grad, state):
        return weight - self.lr * self.damping * grad


OPTIMIZERS = {
    "prefixes": lambda layers: SGD(groups=[Group(f"net.{i}.*", lr_scale=i) for i in range(len(layers))]),
    "wildcards": lambda layers: SGD(groups=[Group(f"*.{i}.{{w,b,c,d,e,f}}") for i in range(len(layers))]),
    "lists": lambda layers: SGD(groups=[Group(layer, momentum=0.5) for layer in layers]),
    "partners": lambda layers: SGD(groups=[*(Group(each, nesterov=True) for each in layers), Group("*", momentum=0.9)]),
    "custom": lambda layers: Damped(groups=[Group(layer, damping=0.5) for layer in layers]),
}


def life(make, size):
    layers = [[np.zeros(2), np.zeros(1)] for _ in range(size)]
    named = {f"net.{i}.{name}": w for i, layer in enumerate(layers) for name, w in zip("wb", layer, strict=True)}
    optimizer, pairs = functools.cache(lambda: make(layers)), [(np.ones_like(w), w) for w in named.values()]

    def edit():
        for group in optimizer().groups:
            group.lr_scale = 0.5
        optimizer().apply_gradients(pairs)

    return {
        "make": optimizer,
        "bind": lambda: optimizer().bind(named),
        "update": lambda: optimizer().apply_gradients(pairs),
        "edit": edit,
        "new set": lambda: optimizer().apply_gradients(pairs[::3]),
        "describe": lambda: optimizer().describe(),
        "save and load": lambda: optimizer().load_state_dict(optimizer().state_dict()),
    }


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_with_a_group_for_each_layer(kind):
    assert_linear(functools.partial(life, OPTIMIZERS[kind]))


def test_a_new_plan_asks_no_predicate_again_unless_a_weight_has_changed():
    asked, weights = [], {"a": np.zeros(2), "b": np.zeros((2, 1))}
    matrices = Group(lambda name, weight: asked.append(name) or weight.ndim == 2, lr_scale=2)
    optimizer = SGD(1.0, groups=[matrices, Group("a", optional=True)]).bind(weights)
    for weight in weights.values():
        optimizer.apply_gradients([(np.ones_like(weight), weight)])
    optimizer.load_state_dict(optimizer.state_dict())
    assert (asked, weights["a"].tolist(), weights["b"].tolist()) == (["a", "b"], [-1, -1], [[-2], [-2]])
    weights["a"].resize((2, 1), refcheck=False)
    assert optimizer.describe()["a"]["lr"] == 2


def dense_layers(framework, size):
    return [framework.dense(np.ones((1, 1)), np.zeros(1)) for _ in range(size)]


@pytest.mark.long("tensorflow", "mindspore")
def test_a_step_with_a_group_for_each_layer(autodiff, tmp_path):
    def actions(size):
        layers = dense_layers(autodiff, size)
        optimizer = SGD(momentum=0.5, groups=[Group(layer, lr_scale=0.5) for layer in layers])
        model = WithLoss(autodiff.sequential(*layers), autodiff.mse)
        step = functools.cache(lambda: TrainOneStep(model, optimizer, compile=False, accumulate=2, ema=0.5))
        return {
            "make": step,
            "call": lambda: step()(np.ones((1, 1)), np.ones((1, 1))),
            "save": lambda: step().save(tmp_path / "step.safetensors"),
            "load": lambda: step().load(tmp_path / "step.safetensors"),
        }

    assert_linear(actions)


@pytest.mark.on("torch", "paddle", "mindspore")
@pytest.mark.long("mindspore")
def test_from_native_with_a_group_for_each_layer(framework):
    def actions(size):
        layers, library = dense_layers(framework, size), sys.modules[framework.name]
        groups = [{"params": [each.weight, each.bias], "weight_decay": 1 / (1 + i)} for i, each in enumerate(layers)]
        model = framework.sequential(*layers)
        if framework.name == "torch":
            native = library.optim.AdamW(groups)
        elif framework.name == "paddle":
            native = library.optimizer.AdamW(parameters=groups)
        else:
            native = library.nn.AdamWeightDecay(groups)

        def take_over():
            rows = from_native(native, model).describe().values()
            assert [row["weight_decay"] for row in rows] == pytest.approx(np.repeat(1 / np.arange(1, size + 1), 2))

        return {"from_native": take_over}

    assert_linear(actions)


@given(
    st.lists(st.text("ab.[]!\0\n", max_size=5), max_size=8),
    st.lists(st.text("ab.*?[]!\0", max_size=6), min_size=1, max_size=8),
)
def test_the_index_of_names_finds_what_fnmatch_does(names, globs):
    index = GlobIndex(names)
    for _ in range(2):
        for glob in (*globs, *map(escape_glob, names), *(f"*{escape_glob(name[1:])}" for name in names)):
            assert index.matching(glob) == {name for name in names if fnmatch.fnmatchcase(name, glob)}
        for _ in range(40):  # After which it has sorted the suffixes.
            index.matching("*")
