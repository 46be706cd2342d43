"""Checks of the weights that a backend finds in a model, with their names and layouts."""

from __future__ import annotations

from typing import Any

from unistep._steps.weights import named_weights, trainable_weights
from unistep.backends import _registry
from unistep.backends._interface.backend import Module
from unistep.clipping import AdaptiveClip
from unistep.optimizers import SGD
from unistep.testing import _formulas
from unistep.testing._check import Subject, check, equal, numbers, require, same
from unistep.testing._regression import START, Regression, batch


def _unused(model: Module) -> Any:
    raise NotImplementedError


@check("Backend.is_module")
def models_are_recognised(subject: Subject) -> None:
    """A model is the backend's, and no other object is taken for one."""
    model = Regression(subject).model
    require(subject.backend.is_module(model), "is_module() rejects a model")
    equal("the backend found for a model", _registry.name_of(model), subject.backend.name)
    for other in (None, [1.0], {}, object(), _unused, subject.weight([1.0])):
        require(not subject.backend.is_module(other), f"is_module() accepts {other!r}")


@check("Backend.weights")
def weights_are_listed_once(subject: Subject) -> None:
    """The model's own weight objects come once each, even if tied, and in the same order on every call."""
    first, second = subject.weight([1.0]), subject.weight([2.0, 3.0])
    model, identity = subject.adapter.model(_unused, first=first, second=second, tied=first), subject.tensors.identity
    listed = [identity(info.weight) for info in subject.backend.weights(model)]
    equal("the number of weights", len(listed), 2)
    require(set(listed) == {identity(model.first), identity(model.second)}, "they are not the model's own objects")
    for what, again in (("Backend.trainable", subject.backend.trainable), ("trainable_weights", trainable_weights)):
        require(list(map(identity, again(model))) == listed, f"{what} gives other weights, or another order")


@check("Backend.weights")
def names_follow_from_the_structure(subject: Subject) -> None:
    """Two models that are built alike have the same names, no two weights share one, and dots join the levels."""

    def names() -> list[str]:
        if subject.has("autodiff"):
            members = {"left": Regression(subject).model, "right": Regression(subject).model}
        else:
            members = {"left": subject.weight([1.0]), "right": subject.weight([1.0])}
        return [info.name for info in subject.backend.weights(subject.adapter.model(_unused, **members))]

    found = names()
    equal("the number of different names", len(set(found)), 4 if subject.has("autodiff") else 2)
    equal("the list of a second model's names", names(), found)
    equal(f"the set of first words of {found}", {name.partition(".")[0] for name in found}, {"left", "right"})


def _no_weight_has_a_layout(subject: Subject) -> None:
    """With no layers, every weight must count as being in torch's layout."""
    equal("the layouts", [info.layout for info in subject.backend.weights(Regression(subject).model)], [None, None])


@check("Backend.weights, WeightInfo.layout", autodiff=_no_weight_has_a_layout)
def a_dense_layer_has_torchs_layout(subject: Subject) -> None:
    """Its layout turns a dense layer's matrix into (outputs, inputs), even when that is square."""
    for matrix in (START[0], numbers(3, 4, 4)):
        infos = subject.backend.weights(subject.adapter.dense(matrix, START[1]))
        for info, expected in zip(sorted(infos, key=lambda i: -len(i.weight.shape)), (matrix, START[1]), strict=True):
            require(info.from_layer, f"{info.name!r} lacks from_layer=True, without which no layout counts")
            values = subject.adapter.array(info.weight)
            if info.layout is not None:
                equal(f"the native shape in the layout of {info.name!r}", info.layout.native, values.shape)
                values = values.transpose(info.layout.axes).reshape(info.layout.shape)
            same(f"{info.name!r} in torch's layout", values, expected)


@check("Backend.weights, WeightInfo.layout")
def rules_see_torchs_layout(subject: Subject) -> None:
    """A clip that works on each output of a layer finds the outputs along the first axis."""
    problem = Regression(subject)
    problem.step(SGD(1.0, grad_clip=AdaptiveClip(0.25)))(*batch(0))
    grads = _formulas.regression(START, *batch(0))[1]
    problem.expect("after a step", [w - _formulas.unit_clipped(w, g, 0.25) for w, g in zip(START, grads, strict=True)])
    equal("the number of named weights", len(named_weights(problem.model)), 2)
