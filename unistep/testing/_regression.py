"""The small problem that the checks of steps train."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unistep._steps.train_one_step import TrainOneStep
from unistep.backends._interface.backend import Module
from unistep.backends._tensors import Array, Tensor
from unistep.optimizers import Optimizer
from unistep.testing import _formulas
from unistep.testing._check import Subject, numbers, same

# The matrix, in torch's layout, and the bias.
START = (numbers(1, 4, 3), numbers(2, 4))
# A few float32 roundings in each of a few updates.
TOLERANCE = 1e-5


def batch(seed: int, rows: int = 4) -> tuple[Array, Array]:
    return numbers(100 + seed, rows, 3), numbers(200 + seed, rows, 4)


class Regression:
    """A dense layer under a squared error. `model(data, label)` gives the loss."""

    def __init__(self, subject: Subject, start: Sequence[Array] = START, **before: Module) -> None:
        """The data first passes through the layers `before`."""
        self._subject, adapter, names = subject, subject.adapter, tuple(before)
        total = adapter.sum

        def loss(model: Module, data: Tensor, label: Tensor) -> Tensor:
            for name in names:
                data = getattr(model, name)(data)
            error = model.layer(data) - label
            return total(error * error) / data.shape[0]

        def loss_and_gradients(model: Module, data: Tensor, label: Tensor) -> Any:
            arrays = [adapter.array(each) for each in (model.weight, model.bias, data, label)]
            with np.errstate(all="ignore"):
                value, grads = _formulas.regression(arrays[:2], *arrays[2:])
            return subject.tensor(value), [subject.tensor(grad) for grad in grads]

        if subject.has("autodiff"):
            self.model = adapter.model(loss, **before, layer=adapter.dense(*start))
        else:
            weight, bias = map(subject.weight, start)
            self.model = adapter.model(loss_and_gradients, weight=weight, bias=bias)

    def step(self, optimizer: Optimizer, **options: Any) -> TrainOneStep:
        options.setdefault("compile", False)
        return TrainOneStep(self.model, optimizer, **options)

    def arrays(self) -> list[Array]:
        """The weights in torch's layout. They are read from what the layer computes, so no `Layout` is trusted."""
        subject, model = self._subject, self.model
        if not subject.has("autodiff"):
            return [subject.adapter.array(model.weight), subject.adapter.array(model.bias)]
        outputs = subject.adapter.array(model.layer(subject.tensor(np.eye(4, 3))))
        return [(outputs[:3] - outputs[3]).T, outputs[3]]

    def expect(self, when: str, expected: Sequence[Array], tolerance: float = TOLERANCE) -> None:
        for name, found, wanted in zip(("matrix", "bias"), self.arrays(), expected, strict=True):
            same(f"the {name} {when}", found, wanted, tolerance)
