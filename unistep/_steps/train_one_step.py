"""One forward pass, one backward pass, one update."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._errors import InvalidTypeError, InvalidValueError, type_name
from unistep._steps.objective import Objective
from unistep.backends._tensors import Tensor
from unistep.clipping import Clip, ClipByGlobalNorm
from unistep.optimizers._base import Optimizer, check_clip

_DEFAULT_CLIP = ClipByGlobalNorm(0.1)


class StepReport(NamedTuple):
    """What the last call of a step did."""

    loss: np.floating[Any]
    grad_norm: float  # Before clipping.
    lr: float
    updated: bool
    skipped: bool  # Whether a gradient that was not finite stopped the update.


class TrainOneStep:
    """A call trains on one batch, and returns the loss as a NumPy scalar, or `(loss, aux)`.

    Args:
        net_with_loss: A `WithLoss`, or any model or function that returns a scalar loss. It gets all of the
            call's arguments, with NumPy arrays turned into tensors.
        optimizer: An optimizer from `unistep.optimizers`.
        train_weights: A list, a generator or a dict by name. By default, the model's trainable weights at the
            time of each call.
        has_aux: The loss comes as `(loss, aux)`.
        training: Run the model in training mode. False leaves its mode alone.

    If a gradient is not finite or the call raises, the model's normalisation statistics are put back too.
    """

    __slots__ = ("__weakref__", "_bound", "_clip", "_last", "_objective", "_optimizer")

    def __init__(
        self,
        net_with_loss: Any,
        optimizer: Optimizer,
        train_weights: Any = None,
        *,
        has_aux: bool = False,
        training: bool = True,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            found = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type_name(optimizer)
            raise InvalidTypeError(f"optimizer must be one from unistep.optimizers, such as AdamW(), not {found}.")
        self._objective = Objective("net_with_loss", net_with_loss, train_weights, has_aux, training)
        self._optimizer = optimizer
        self._clip: Clip | None = None
        self._last: StepReport | None = None
        self._bound: Sequence[Tensor] = ()
        if self._objective.is_built():
            self._bind(self._objective.weights())

    @property
    def net_with_loss(self) -> Any:
        return self._objective.function

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def train_weights(self) -> list[Tensor]:
        return self._objective.weights()

    @property
    def last(self) -> StepReport | None:
        """The report of the last call that returned, or None before the first."""
        return self._last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        objective, optimizer = self._objective, self._optimizer
        _refuse_two_clips(self._clip, optimizer)
        count, undos = optimizer.step_count, objective.remember_statistics()
        keep_statistics = False
        try:
            loss, aux, grads, weights = objective.differentiate(args, kwargs)
            value: Any = objective.backend.tensors.to_numpy(loss)[()]
            self._bind(weights)
            update = optimizer._apply(grads, weights, self._clip, measure=True)
            keep_statistics = not update.skipped
        finally:
            if not keep_statistics and optimizer.step_count == count:
                for undo in undos:
                    undo()
        assert update.grad_norm is not None
        self._last = StepReport(value, update.grad_norm, update.lr, update.updated, update.skipped)
        return (value, aux) if objective.has_aux else value

    def _bind(self, weights: Sequence[Tensor]) -> None:
        if len(weights) != len(self._bound) or not all(map(is_, weights, self._bound)):
            objective = self._objective
            self._optimizer._bind(objective.backend, objective.describe_weights(), _networks.root(objective.function))
            self._bound = weights


class TrainOneStepWithGradientClipping(TrainOneStep):
    """`TrainOneStep` with a clip of its own, as TensorLayerX spells it. The optimizer must have none."""

    __slots__ = ()

    def __init__(
        self,
        net_with_loss: Any,
        optimizer: Optimizer,
        train_weights: Any = None,
        gradient_clipping: Clip = _DEFAULT_CLIP,
        **options: Any,
    ) -> None:
        clip = check_clip("gradient_clipping", gradient_clipping)
        if clip is None:
            raise InvalidTypeError("gradient_clipping is None. For a step without a clip, use TrainOneStep.")
        _refuse_two_clips(clip, optimizer)
        super().__init__(net_with_loss, optimizer, train_weights, **options)
        self._clip = copy.deepcopy(clip) if clip is _DEFAULT_CLIP else clip

    @property
    def gradient_clipping(self) -> Clip:
        assert self._clip is not None
        return self._clip


def _refuse_two_clips(clip: Clip | None, optimizer: object) -> None:
    if clip is not None and (other := getattr(optimizer, "grad_clip", None)) is not None:
        raise InvalidValueError(f"The step clips with {clip!r} and the optimizer with {other!r}. Keep one of the two.")
