"""Gives each batch its weight: from the user's arguments if there are any, and otherwise from its loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._scores import on_host
from unistep._steps.weighing import counting
from unistep._steps.weighing.weight import BatchWeight
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._loss_terms import UNSEEN, Reading
from unistep.backends._tensors import Tensors

_MOST_SHAPES = 1024
_BY_CLASS = ("CrossEntropyLoss", "NLLLoss")


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Weigher:
    def __init__(self, tensors: Tensors, function: object, reduction: object, batch_weight: object) -> None:
        self.reduction: str = checks.one_of("loss_reduction", reduction, ("auto", "mean", "sum"))
        if not (batch_weight is None or callable(batch_weight)):
            raise InvalidTypeError(
                f"batch_weight must be a function of a call's arguments, not {type_name(batch_weight)}."
            )
        if batch_weight is not None and reduction == "sum":
            raise InvalidValueError("batch_weight weighs means. Under loss_reduction='sum' the losses are only added.")
        self.reduction = self.reduction if batch_weight is None else "mean"
        self._tensors, self._function, self._batch_weight = tensors, function, batch_weight
        self.has_batch_weight = batch_weight is not None
        self.is_needed = self.has_batch_weight  # Set by whatever combines batches.
        self.asks_the_loss = batch_weight is None and reduction != "sum"
        self.note_wait: Callable[[str], None] | None = None  # Called before a read that waits for a device.
        self.forget()

    def forget(self) -> None:
        # For compiled code, by the arguments' shapes. None where the labels give the count.
        self._by_shapes: dict[object, BatchWeight | None] = {}

    @property
    def reads(self) -> bool:
        """Whether a forward pass must come with a `Reading`."""
        return self.is_needed and self.asks_the_loss

    def told(self, call: Call) -> BatchWeight:
        """The weight that the user's arguments give, if the loss is not asked."""
        if self._batch_weight is None:
            return self.by_rows(call, self.reduction == "sum")
        share = self._batch_weight(*call.args, **call.kwargs)
        if (self._tensors.owns(share) or isinstance(share, np.ndarray)) and math.prod(share.shape) == 1:
            share = self._read(share, "batch_weight gives a tensor")
        share = checks.number("The result of batch_weight", share, at_least=0)
        return BatchWeight(share, share, share)

    def by_rows(self, call: Call, is_sum: bool) -> BatchWeight:
        rows = counting.Sizes(self._tensors, *call).rows
        return BatchWeight(1.0 if is_sum else rows, rows, rows, is_sum)

    def weigh(
        self, call: Call, reading: Reading | None, read_eagerly: Callable[[], Reading | None] | None
    ) -> BatchWeight:
        """`reading` is that of the batch's forward pass. If that was compiled, `read_eagerly` makes another."""
        sizes = counting.Sizes(self._tensors, *call)
        if reading is not None and all(term.kind != UNSEEN for term in reading.terms):
            return self._of_reading(call, sizes, reading)
        key = tuple(sizes.shapes), *[leaf for leaf in trees.leaves(call) if isinstance(leaf, bool | int | str)]
        if key in self._by_shapes or read_eagerly is None:
            return self._by_shapes.get(key) or self._of_labels(call, sizes) or counting.guessed(sizes)
        if (reading := read_eagerly()) is None:
            return counting.guessed(sizes)
        weight = self._of_reading(call, sizes, reading)
        if len(self._by_shapes) >= _MOST_SHAPES:
            self._by_shapes.clear()
        if not (reading.selects or weight.is_guess or weight.parts or any(term.over for term in reading.terms)):
            self._by_shapes[key] = weight
            return weight
        of_labels = None if weight.proportions or weight.obstacle else self._of_labels(call, sizes)
        if of_labels and weight.share and math.isclose(of_labels.share, weight.share, rel_tol=1e-3):
            self._by_shapes[key], weight = None, of_labels
        return weight

    def _of_reading(self, call: Call, sizes: counting.Sizes, reading: Reading) -> BatchWeight:
        weight = counting.of_terms(reading.terms, sizes, self._read, self.reduction == "mean")
        # Where a cross-entropy is made of plain operations, its class weights look like any other count.
        is_weighted = getattr(self._cross_entropy(), "weight", None) is not None and reading.terms[0].items is None
        of_labels = self._of_labels(call, sizes) if is_weighted else None
        return weight._replace(items=of_labels.items) if of_labels else weight

    def _cross_entropy(self) -> Any:
        """The framework's loss object, if it is known to get the call's label as it is."""
        loss_fn = getattr(self._function, "_given_loss", None)
        if type(loss_fn).__name__ not in _BY_CLASS or not hasattr(loss_fn, "ignore_index"):
            return None
        is_stock = type(loss_fn).__module__.startswith(("torch.", "paddle.", "mindspore."))
        return loss_fn if is_stock and type(self._function).forward.__module__.startswith("unistep.") else None  # type: ignore[attr-defined]

    def _of_labels(self, call: Call, sizes: counting.Sizes) -> BatchWeight | None:
        loss_fn = self._cross_entropy()
        if loss_fn is None or loss_fn.reduction != "mean":
            return None
        labels = on_host(call.args[1] if call.args[1:] else call.kwargs.get("label", call.kwargs.get("labels")))
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu":
            return None
        counted = labels[labels != loss_fn.ignore_index]
        total = len(counted) if loss_fn.weight is None else on_host(loss_fn.weight)[counted].sum(dtype=np.float64)
        return BatchWeight(float(total), len(counted), sizes.rows)

    def _read(self, scalar: Any, what: str = "its loss divides by a tensor") -> float:
        tensors = self._tensors
        if tensors.owns(scalar):
            if self.note_wait and (device := tensors.describe(scalar).device) and not tensors.is_host(device):
                self.note_wait(f"{what} on {device}, where batch_weight could give a number")
            scalar = tensors.to_numpy(scalar)
        return np.asarray(scalar).item() if hasattr(scalar, "shape") else scalar  # type: ignore[no-any-return]
