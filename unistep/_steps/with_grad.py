"""Gradients without an update."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from unistep._steps.objective import Objective
from unistep._steps.with_loss import WithLoss
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor


class WithGrad:
    """Computes the gradients of a loss, in the order of `train_weights`, and changes no weight.

    The gradient of an unused or frozen weight is None.

    Args:
        network: With `loss_fn`, the backbone of a `WithLoss`. Without, anything that returns a scalar loss.
        loss_fn: A function of `(output, label)`, or a Keras loss.
        optimizer: Unused. TensorLayerX's signature has it.
        train_weights: A list, a generator or a dict by name. By default, the network's trainable weights.
        wrt: Positions of the call's arguments to differentiate by, instead of the weights.
        has_aux: Whether the loss function returns `(loss, aux)`.
        training: Run the network in training mode. False leaves its mode alone.
    """

    def __init__(
        self,
        network: Any,
        loss_fn: Callable[..., Any] | None = None,
        optimizer: object = None,
        *,
        train_weights: Any = None,
        wrt: int | Iterable[int] | None = None,
        has_aux: bool = False,
        training: bool = True,
    ) -> None:
        given = [] if wrt is None else list(wrt) if isinstance(wrt, Iterable) else [wrt]
        positions = [checks.integer("wrt", index, at_least=-sys.maxsize) for index in given]
        if wrt is not None and not positions:
            raise InvalidValueError("wrt is empty. Give the positions of the inputs, such as (0,), or None.")
        if positions and train_weights is not None:
            raise InvalidValueError(
                "wrt differentiates inputs instead of weights. Pass wrt or train_weights, not both."
            )
        function = network if loss_fn is None else WithLoss(network, loss_fn)
        self._objective = Objective("network", function, train_weights, has_aux, training, positions)

    @property
    def train_weights(self) -> list[Tensor]:
        """The weights that the gradients belong to."""
        return self._objective.weights()

    def __call__(self, *args: Any, **kwargs: Any) -> Gradients:
        return self.value_and_grad(*args, **kwargs)[1]

    def value_and_grad(self, *args: Any, **kwargs: Any) -> tuple[Any, Gradients]:
        """Return `(loss, grads)`, or `((loss, aux), grads)`. The loss is the framework's scalar, detached."""
        objective = self._objective
        objective.refresh((*args, *kwargs.values()))
        loss, aux, grads, _, _ = objective.differentiate(args, kwargs)
        return ((loss, aux) if objective.has_aux else loss), grads
