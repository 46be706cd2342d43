"""Aggregates the loss and the metrics over the batches of a pass, and over the ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Obstacle, combination_error, why_not_combinable
from unistep._model.batches import Batch, host_copy
from unistep._model.meters import Meter, MetricInput
from unistep._model.network import Network
from unistep._steps import pretrained
from unistep._utils import trees
from unistep._utils.errors import some, warn
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.tensors import Array
from unistep.backends._keras import mask_of
from unistep.backends._registry import to_host

_BYTES_PER_GATHER = 1 << 24  # From all ranks together.
_LABEL = "an exchange of metrics"
_BATCHES_TO_CONFIRM = 2  # A loss with further terms can match by chance.
_TOLERANCE = 3e-6


class MetricAggregator:
    """Accumulates the loss and the metrics over one pass, across all ranks.

    A metric that can be merged sees only this rank's batches, and `compute` merges the ranks' states. Any other is
    fed every rank's outputs and labels, in the same order on all ranks. Those are buffered on the host, and
    all-gathered many batches at a time.
    """

    def __init__(self, network: Network, meters: Sequence[Meter]) -> None:
        self._network, self.meters, self._tensors = network, meters, network.backend.tensors
        is_sharded = network.data_group.size > 1
        self._gathering = [meter for meter in meters if is_sharded and not meter.can_merge(network.backend)]
        self._merging = [meter for meter in meters if meter not in self._gathering]
        for meter in meters:
            meter.is_distributed = network.group.size > 1
        self._aligner, self.loss = LabelAligner(network), MeanLoss()
        self.nonfinite = 0  # The number of batches left out because their loss was not finite.
        self._buffer: list[MetricInput | None] = []
        self._buffer_bytes = 0
        self._suspended: list[dict[str, Any]] = []  # The states of the passes that enclose the current one.

    def settings(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {
            "metrics": [meter.name for meter in self.meters],
            "the list of metrics without merge()": [meter.name for meter in self._gathering],
        }

    def reset(self) -> None:
        self.loss, self.nonfinite, self._buffer, self._buffer_bytes = MeanLoss(), 0, [], 0
        for meter in self.meters:
            meter.reset(self._tensors)

    def update(self, batch: Batch, weight: BatchWeight, loss: float, output: Any) -> None:
        """Give the metrics one of this rank's batches, with its own weight and loss. `output` can be None."""
        items = weight.rows if self.loss.counts_rows else weight.items
        counts = items and output is not None and self.meters
        given = self._aligner.align(batch, items, output, float(loss)) if counts else None
        if self._gathering:
            self._buffer.append(host_copy(given))
            self._buffer_bytes += sum(getattr(leaf, "nbytes", 8) for leaf in trees.leaves(self._buffer[-1]))
        if given:
            for meter in self._merging:
                meter.update(given, self._network.as_tensors)

    @property
    def is_buffer_full(self) -> bool:
        return self._buffer_bytes > 0 and self._buffer_bytes * self._network.data_group.size >= _BYTES_PER_GATHER

    def gather_outputs(self) -> None:
        """Feed the metrics every rank's buffer. All ranks call it, and when they do has no effect on a result."""
        if self._gathering:
            by_rank = self._network.data_group.all_gather_object(_LABEL, self._buffer)
            self._buffer, self._buffer_bytes = [], 0
            for given in filter(None, itertools.chain(*itertools.zip_longest(*by_rank))):
                converted = given._replace(output=self._network.as_tensors(given.output))
                for meter in self._gathering:
                    meter.update(converted, self._network.as_tensors)

    def compute(self) -> dict[str, float]:
        """The loss and the metrics so far. All ranks call it, and get the same."""
        group, data_group, by_rank = self._network.group, self._network.data_group, []
        self.gather_outputs()
        if data_group.size > 1 and self._merging:
            own = {meter.name: meter.partial_state(self._tensors) for meter in self._merging if meter.has_data}
            by_rank = data_group.all_gather_object(_LABEL, own)
        found = {"loss": self.loss.value}
        with group.together(_LABEL):
            # Only a metric that has seen a batch is sure to have made its variables.
            for meter in (meter for meter in self.meters if meter.has_data):
                states = [of_rank[meter.name] for of_rank in by_rank if meter.name in of_rank]
                found[meter.name] = meter.merged_result(states, self._tensors) if states else meter.result()
        for of_rank in reversed(group.all_gather_object(_LABEL, found)):  # The lowest rank that has a value wins.
            found |= of_rank
        return {"loss": found["loss"]} | {meter.name: found.get(meter.name, math.nan) for meter in self.meters}

    def state_dict(self) -> dict[str, Any]:
        """It leaves out the buffer, so call `gather_outputs` first."""
        metrics = {
            meter.name: {"state": meter.state_dict(self._tensors), "result": _result_text(meter)}
            for meter in self.meters
            if meter.has_data
        }
        without_data = [meter.name for meter in self.meters if not meter.has_data and self._network.group.size > 1]
        return self.loss.state_dict() | {"nonfinite": self.nonfinite, "metrics": metrics, "idle": without_data}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.loss = MeanLoss.from_state_dict(state, self._network.weigher.reduction == "sum")
        self.nonfinite = state["nonfinite"]
        incomplete = []
        for meter in self.meters if self.loss.weight else ():
            if (saved := state["metrics"].get(meter.name)) is not None:
                meter.load_state_dict(saved["state"], self._tensors)
            if _result_text(meter) != saved["result"] if saved else meter.name not in state.get("idle", ()):
                incomplete.append(meter.name)
        if incomplete:
            warn(
                f"This epoch's training value of {some(incomplete)} will lack its earlier batches: the metric is new, "
                "or its state could not be saved. Give it state_dict() and load_state_dict()."
            )

    @contextlib.contextmanager
    def nested_pass(self) -> Iterator[None]:
        """Suspend the current pass for another. The metrics are the user's objects, so one set must serve both."""
        self.gather_outputs()
        depth = len(self._suspended)
        try:
            self._suspended.append(self.state_dict())
            self.reset()
            yield
        finally:
            with DeferSignals(), self._network.lock:
                while len(self._suspended) > depth:
                    self.load_state_dict(self._suspended.pop())

    def training_state(self) -> dict[str, Any]:
        """The state of the outermost pass, since a checkpoint can be saved between an evaluation's batches."""
        return self._suspended[0] if self._suspended else self.state_dict()


def _result_text(meter: Meter) -> str | None:
    """The result in a form in which NaN equals NaN."""
    try:
        return repr(meter.result())
    except Exception:
        return None


class MeanLoss:
    """The loss of a pass, as if all its batches were one.

    For most losses that is a weighted mean. If a loss's terms are means over different counts, each is accumulated
    separately.
    """

    def __init__(self) -> None:
        self._total = self.weight = 0.0
        self._first = NO_WEIGHT
        self._why_inexact = ""  # Why `_total` does not give the loss of the whole pass.
        # For each term, its total and its count, which is None for a sum. The last is what is left of the loss.
        self._terms: list[list[Any]] | None = []
        self.counts_rows = False  # Set for an old checkpoint, which weighted each batch by its rows.

    def add(self, weight: BatchWeight, loss: float, *, exact: bool = True) -> None:
        """If the whole pass's loss cannot be known, `exact` raises. Otherwise the weighted mean stands in for it."""
        if self.counts_rows:
            is_sum = self._first.is_sum
            weight = BatchWeight(1.0 if is_sum else weight.rows, weight.rows, weight.rows, is_sum)
        if not weight.share:
            return
        terms, reason = self._with_terms(weight, loss), self._why_inexact
        reason = reason or (why_not_combinable(self._first, weight) if self._first.share else "")
        # If the weight is only guessed from the batch's shapes, or a sum meets a mean, even that mean is unknown.
        is_unknown = weight.is_sum != self._first.is_sum or (weight.is_guess and not weight.obstacle)
        if reason and terms is None and (exact or is_unknown):
            raise combination_error(reason)
        self._first, self._terms, self._why_inexact = self._first if self._first.share else weight, terms, reason
        self._total += loss * (1 if weight.is_sum else weight.share)
        self.weight += weight.share

    def _with_terms(self, weight: BatchWeight, loss: float) -> list[list[Any]] | None:
        if self._terms is None or not weight.parts or weight.obstacle in (Obstacle.UNKNOWN_NUMBER, Obstacle.RESCALED):
            return None
        parts = [*weight.parts, (loss - sum(part.value for part in weight.parts), weight.rows)]
        own = [[value if count is None else value * count, count] for value, count in parts]
        if not self._terms:
            return own
        if [count is None for _, count in own] != [count is None for _, count in self._terms]:
            return None
        return [[a + b, None if m is None else m + n] for (a, m), (b, n) in zip(self._terms, own, strict=True)]

    @property
    def value(self) -> float:
        if not self.weight:
            return math.nan
        if self._terms and (self._why_inexact or self._first.is_sum):
            return float(sum(total if count is None else total / (count or 1) for total, count in self._terms))
        return self._total if self._first.is_sum else self._total / self.weight

    def state_dict(self) -> dict[str, Any]:
        first = None if self.counts_rows else self._first.numbers()
        rest = {"first": first, "why_apart": self._why_inexact, "terms": self._terms}
        return {"total": self._total, "weight": self.weight, **rest}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], is_sum: bool) -> MeanLoss:
        """`is_sum` is for an old checkpoint, which does not record that."""
        loss = cls()
        loss._total, loss.weight = state["total"], state["weight"]
        if state.get("first") is not None:
            loss._first = BatchWeight.from_numbers(state["first"])
            loss._why_inexact, loss._terms = state["why_apart"], state["terms"]
        elif loss.weight:
            loss._first, loss._terms, loss.counts_rows = BatchWeight(1.0, 1.0, 1.0, is_sum), None, True
        return loss


class LabelAligner:
    """Finds which labels a batch's loss has scored, against which outputs, so that the metrics measure the same."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._verdicts: list[bool | None] = []  # For the latest batches: was it a next-token loss? None if unknown.

    def align(self, batch: Batch, weight: float, output: Any, loss: float) -> MetricInput:
        scores, target = pretrained.logits_of(output), batch.kwargs.get("shift_labels")
        label = to_host(batch.label if target is None else target)
        padding = None if (mask := mask_of(scores)) is None else np.asarray(to_host(mask), bool)
        mask, is_shifted = padding, False
        if _are_classes(scores, label):
            ignored = self._ignored_label()
            is_shifted = target is None and self._is_shifted(batch, scores, label, ignored, loss)
            mask = (label[:, 1:] if is_shifted else label.reshape(label.shape[: len(scores.shape) - 1])) != ignored
            if padding is not None and padding.shape == mask.shape[: padding.ndim]:
                mask &= padding.reshape(padding.shape + (1,) * (mask.ndim - padding.ndim))
        is_given = self._network.weigher.has_batch_weight
        return MetricInput(output, batch.label, weight, is_given, padding, target, is_shifted, mask)

    def _ignored_label(self) -> int:
        loss_fn = self._network.with_loss.loss_fn
        settings = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
        ignored = settings.get("ignore_index", getattr(loss_fn, "ignore_index", None))
        return ignored if isinstance(ignored, int) else pretrained.IGNORED

    def _is_shifted(self, batch: Batch, scores: Any, label: Array, ignored: int, loss: float) -> bool:
        """Whether the loss is a next-token cross-entropy, as judged by its value.

        The model's class cannot tell: BART's and XLNet's language models take labels that are already shifted.
        """
        if len(scores.shape) != 3 or tuple(scores.shape[:2]) != label.shape or label.dtype.kind not in "iu":
            return False
        if len(self._verdicts) < _BATCHES_TO_CONFIRM or len(set(self._verdicts)) > 1:
            same, following = _matches(to_host(scores), label, ignored, loss)
            if not (same and following) and math.isfinite(loss):
                self._verdicts = [*self._verdicts[1 - _BATCHES_TO_CONFIRM :], following if same or following else None]
        if self._verdicts and self._verdicts[-1] is not None:
            return self._verdicts[-1]
        # The value matches neither: the loss has further terms, such as a router's, or low precision.
        model = pretrained.model_in(self._network.with_loss.backbone_network)
        if model is None or not pretrained.is_causal(model):
            return False
        return self._network.returns_own_loss or _repeats_the_tokens(batch, label, ignored)


def _are_classes(scores: Any, label: Any) -> bool:
    """Whether the labels are indices, each with several scores."""
    shape = getattr(scores, "shape", ())
    if not isinstance(label, np.ndarray) or math.prod(shape) <= label.size:
        return False
    return label.ndim == len(shape) - 1 or label.shape == (*shape[:-1], 1)


def _matches(logits: Array, label: Array, ignored: int, loss: float) -> tuple[bool, bool]:
    """Whether `loss` is the cross-entropy with each position's own label, and with the next position's."""
    with np.errstate(all="ignore"):
        tops = logits.max(axis=-1).astype(float)
        totals = tops + np.log([np.exp(row - top[:, None]).sum(axis=-1) for row, top in zip(logits, tops, strict=True)])

        def matches(targets: Array) -> bool:
            rows, places = np.nonzero((targets != ignored) & (targets >= 0) & (targets < logits.shape[-1]))
            total = float((totals[rows, places] - logits[rows, places, targets[rows, places]]).sum())
            return any(math.isclose(total / max(count, 1), loss, rel_tol=_TOLERANCE) for count in (len(rows), 1))

        return matches(label), matches(label[:, 1:])


def _repeats_the_tokens(batch: Batch, label: Array, ignored: int) -> bool:
    """Nobody trains a causal model to give the token that it has just read, so the loss must shift such labels."""
    data = batch.args[0] if batch.args else batch.kwargs
    tokens = to_host(data.get("input_ids") if hasattr(data, "get") else data)
    return getattr(tokens, "shape", None) == label.shape and bool(((tokens == label) | (label == ignored)).all())
