"""A user's rule follows a change in anything that it reads."""

import collections
import functools
import gc
import os
import types
import weakref

import numpy as np
import pytest

from unistep import UnistepWarning, UnsupportedError
from unistep.clipping import ClipByValue
from unistep.optimizers import SGD, Group, Optimizer
from unistep.optimizers._base import core_of
from unistep.transforms import Transform

GLOBAL = 1


class Configured(Optimizer):
    config: object = None

    def update(self, weight, grad, state):
        return weight - self.config["k"] * grad


class Reading(Optimizer):
    read: object = None

    def update(self, weight, grad, state):
        return weight - self.read(self) * grad


def moves(optimizer, change, weight=None, grad=None, read=float):
    """What the weight loses in two updates before the change, and in two after it."""
    weight, grad = (np.zeros(()), np.ones(())) if weight is None else (weight, grad)
    values = [0]
    for index in range(4):
        if index == 2:
            change()
        optimizer.apply_gradients([(grad, weight)])
        values.append(-read(weight))
    return np.diff(values).tolist()


def test_a_dict_that_changes_in_place(framework, engine):
    config, pair = {"k": 1}, (framework.weight([0]), framework.tensor([1]))
    optimizer = Configured(config=config, engine=engine)
    assert moves(optimizer, lambda: config.update(k=10), *pair, lambda w: framework.numpy(w)[0]) == [1, 1, 10, 10]


class Settings:
    def __init__(self):
        self._values = {"k": 1}

    @property
    def k(self):
        return self._values["k"]


class Slotted:
    __slots__ = ("k",)


def from_global(_):
    return GLOBAL


def places(monkeypatch):
    """Each is a function of the optimizer that gives 1, and one that makes that 10."""
    nested, array, spaced, settings = {"a": [1]}, np.ones(2), types.SimpleNamespace(k=1), Settings()
    slotted, mapping, module = Slotted(), collections.UserDict(k=1), types.ModuleType("settings")
    slotted.k = module.k = cell = 1
    kind, empty = type("Defaults", (), {"k": 1}), {}
    monkeypatch.setenv("RULE_K", "1")

    def rebind(_):
        nonlocal cell
        cell = 10

    return {
        "nested": (lambda _: nested["a"][0], lambda _: nested["a"].insert(0, 10)),
        "new key": (lambda _: empty.get("k", 1), lambda _: empty.update(k=10)),
        "array": (lambda _: array[1], lambda _: array.fill(10)),
        "namespace": (lambda _: spaced.k, lambda _: setattr(spaced, "k", 10)),
        "property": (lambda _: settings.k, lambda _: settings._values.update(k=10)),
        "slots": (lambda _: slotted.k, lambda _: setattr(slotted, "k", 10)),
        "mapping": (lambda _: mapping["k"], lambda _: mapping.update(k=10)),
        "module": (lambda _: module.k, lambda _: setattr(module, "k", 10)),
        "class": (lambda _: kind.k, lambda _: setattr(kind, "k", 10)),
        "closure": (lambda _: cell, rebind),
        "partial": (functools.partial(lambda values, _: values["a"][0], nested), lambda _: nested.update(a=[10])),
        "global": (from_global, lambda _: monkeypatch.setitem(globals(), "GLOBAL", 10)),
        "environment": (lambda _: float(os.environ["RULE_K"]), lambda _: monkeypatch.setenv("RULE_K", "10")),
        "private": (lambda self: getattr(self, "_k", 1), lambda self: setattr(self, "_k", 10)),
        "clip": (lambda self: self.grad_clip.clip_max, lambda self: setattr(self.grad_clip, "clip_max", 10.0)),
        "group": (lambda self: self.groups[0].lr_scale, lambda self: setattr(self.groups[0], "lr_scale", 10.0)),
    }


@pytest.mark.parametrize(
    "place",
    "nested,new key,array,namespace,property,slots,mapping,module,class,closure,partial,global,environment,private,"  # noqa: SIM905
    "clip,group".split(","),
)
def test_wherever_the_value_lies(place, monkeypatch):
    read, change = places(monkeypatch)[place]
    optimizer = Reading(read=read, grad_clip=ClipByValue(-1, 1), groups=[Group(lambda *_: True)])
    assert moves(optimizer, lambda: change(optimizer)) == [1, 1, 10, 10]


def test_in_a_group_and_in_a_transform():
    class Scaled(Transform):
        def transform(self, weight, grad, state):
            return config["k"] * grad

    config = {}
    grouped = Configured(config={"k": 0}, groups=[Group(lambda *_: True, config=config)])
    for optimizer in (grouped, SGD(lr=1, transforms=[Scaled()])):
        config["k"] = 1
        assert moves(optimizer, functools.partial(config.update, k=10)) == [1, 1, 10, 10]


@pytest.mark.on("torch")
def test_in_a_tensor(framework):
    tensor = framework.tensor(1.0)
    assert moves(Reading(read=lambda _: tensor.item()), lambda: tensor.fill_(10)) == [1, 1, 10, 10]


def test_nothing_is_traced_while_nothing_changes_and_the_optimizer_is_freed_at_once():
    traces, config = [], {"k": 1}
    optimizer = Reading(read=lambda _: traces.append(1) or config["k"])
    assert moves(optimizer, lambda: setattr(optimizer, "lr", 0.5)) == [1] * 4
    assert len(traces) == 1
    core = weakref.ref(core_of(optimizer))
    gc.disable()
    try:
        optimizer = None
        assert core() is None
    finally:
        gc.enable()


def test_a_change_before_every_update_is_followed_and_warned_of():
    config, weight = {}, np.zeros(1)
    optimizer = Configured(config=config, engine="ops")

    def train():
        for config["k"] in range(30):
            optimizer.apply_gradients([(np.ones(1), weight)])

    with pytest.warns(UnistepWarning, match="float hyperparameter"):
        train()
    assert weight == -sum(range(30))


@pytest.mark.on("jax")
def test_as_optax_raises(framework):
    from unistep.backends.jax import as_optax

    config, params = {"k": 1}, {"w": framework.tensor([1])}
    transformation = as_optax(Configured(config=config))
    _, state = transformation.update(params, transformation.init(params), params)
    config["k"] = 10
    with pytest.raises(UnsupportedError, match="a value that its rule reads"):
        transformation.update(params, state, params)
