"""Finds each batch's weight, so that the losses of unequal batches can be combined exactly.

In order of preference, the weight comes from:

1. the user's `batch_weight` or `loss_reduction="sum"`;
2. the terms of the loss, which a `LossProbe` collects in the forward pass (see `backends/_capabilities/loss_ops.py`);
3. the length of the batch's first array, as a guess.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from unistep._batch_weight import BatchWeight, Call, Obstacle, TermValue, proportions_of
from unistep._batches import arrays_in
from unistep._steps.with_loss import WithLoss, given_loss
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _keras
from unistep.backends._capabilities.loss_ops import (
    LOSS_OPS,
    MEAN,
    NONLINEAR,
    PENALTY,
    SUM,
    UNSEEN,
    LossAnalyzer,
    LossStructure,
    ReducedTerm,
)
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor, Tensors
from unistep.backends._registry import to_host

_IGNORED_LABEL = -100
_MOST_SHAPES = 1024
_BY_CLASS = ("CrossEntropyLoss", "NLLLoss")


def analyzer_class(backend: Backend) -> type[LossAnalyzer] | None:
    """None for NumPy and for plug-ins, whose operations cannot be intercepted."""
    return backend.get(LOSS_OPS)


class LossProbe:
    """Runs one forward pass under the backend's loss analysis, if it has one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._analyzer: LossAnalyzer | None = None

    def wrap(
        self, forward: Callable[..., Any], arguments: Any, weights: Callable[[], Sequence[Tensor]]
    ) -> Callable[..., Any]:
        """`forward`, with its operations recorded. `arguments` is a tree that holds the batch."""
        if (kind := analyzer_class(self._backend)) is None:
            return forward

        def analyzed(*args: Any) -> Any:
            analyzer = self._analyzer = kind(trees.leaves(arguments), weights)
            with _keras.reporting_losses(analyzer, self._backend.name), analyzer.intercepting():
                return forward(*args)

        return analyzed

    def structure(self, loss: Tensor) -> LossStructure | None:
        """The terms of the loss that the wrapped pass has returned."""
        analyzer, self._analyzer = self._analyzer, None
        return None if analyzer is None else analyzer.structure(loss)


class Weigher:
    """Gives each batch of `function` its weight. `reduction` and `batch_weight` are the user's arguments."""

    def __init__(self, tensors: Tensors, function: object, reduction: object, batch_weight: object) -> None:
        chosen: str = checks.one_of("loss_reduction", reduction, ("auto", "mean", "sum"))
        if not (batch_weight is None or callable(batch_weight)):
            raise InvalidTypeError(
                f"batch_weight must be a function of a call's arguments, not {type_name(batch_weight)}."
            )
        if batch_weight is not None and reduction == "sum":
            raise InvalidValueError("batch_weight weighs means. Under loss_reduction='sum' the losses are only added.")
        self.reduction = chosen if batch_weight is None else "mean"
        self._tensors, self._function, self._batch_weight = tensors, function, batch_weight
        self.has_batch_weight = batch_weight is not None
        self.is_needed = self.has_batch_weight  # Whatever combines batches sets this.
        self.analyzes_loss = batch_weight is None and reduction != "sum"
        self.note_wait: Callable[[str], None] | None = None  # Told why, before a read blocks on a device.
        # The weights of a compiled loss, by the arguments' shapes. None where the labels give the count.
        self._by_shapes: dict[object, BatchWeight | None] = {}

    def copy(self) -> Weigher:
        """One with the same settings and an empty cache, for passes in another mode."""
        copied = copy.copy(self)
        copied._by_shapes = {}  # noqa: SLF001
        return copied

    @property
    def needs_structure(self) -> bool:
        """Whether each forward pass must run under a `LossProbe`."""
        return self.is_needed and self.analyzes_loss

    def from_arguments(self, call: Call) -> BatchWeight:
        """The weight that `batch_weight` or `loss_reduction="sum"` gives. For use unless `analyzes_loss`."""
        if self._batch_weight is None:
            return self.by_rows(call, self.reduction == "sum")
        share = self._batch_weight(*call.args, **call.kwargs)
        if (self._tensors.owns(share) or isinstance(share, np.ndarray)) and math.prod(share.shape) == 1:
            share = self._read(share, "batch_weight gives a tensor")
        share = checks.number("The result of batch_weight", share, at_least=0)
        return BatchWeight(share, share, share)

    def by_rows(self, call: Call, is_sum: bool) -> BatchWeight:
        rows = _ArgumentSizes(self._tensors, *call).rows
        return BatchWeight(1.0 if is_sum else rows, rows, rows, is_sum)

    def weigh(
        self, call: Call, structure: LossStructure | None, analyze_eagerly: Callable[[], LossStructure | None] | None
    ) -> BatchWeight:
        """The weight of a batch whose forward pass has given `structure`.

        A compiled pass hides its operations, so `analyze_eagerly` runs another one. Its result is cached by the
        arguments' shapes wherever those, or the labels of a cross-entropy, determine the count.
        """
        sizes = _ArgumentSizes(self._tensors, *call)
        if structure is not None and all(term.kind != UNSEEN for term in structure.terms):
            return self._of_structure(call, sizes, structure)
        key = tuple(sizes.shapes), *[leaf for leaf in trees.leaves(call) if isinstance(leaf, bool | int | str)]
        if key in self._by_shapes or analyze_eagerly is None:
            return self._by_shapes.get(key) or self._of_labels(call, sizes) or _guessed(sizes)
        if (structure := analyze_eagerly()) is None:
            return _guessed(sizes)
        weight = self._of_structure(call, sizes, structure)
        if len(self._by_shapes) >= _MOST_SHAPES:
            self._by_shapes.clear()
        depends_on_values = structure.has_dynamic_shapes or any(term.denominator for term in structure.terms)
        if not (depends_on_values or weight.is_guess or weight.parts):
            self._by_shapes[key] = weight
            return weight
        of_labels = None if weight.proportions or weight.obstacle else self._of_labels(call, sizes)
        if of_labels and weight.share and math.isclose(of_labels.share, weight.share, rel_tol=1e-3):
            self._by_shapes[key], weight = None, of_labels
        return weight

    def _of_structure(self, call: Call, sizes: _ArgumentSizes, structure: LossStructure) -> BatchWeight:
        weight = _weight_of_terms(structure.terms, sizes, self._read, self.reduction == "mean")
        # Where a cross-entropy is made of plain operations, its class weights look like any other count.
        is_weighted = getattr(self._cross_entropy(), "weight", None) is not None and structure.terms[0].items is None
        of_labels = self._of_labels(call, sizes) if is_weighted else None
        return weight._replace(items=of_labels.items) if of_labels else weight

    def _cross_entropy(self) -> Any:
        """The framework's own cross-entropy object, if that is the loss and gets the call's label unchanged."""
        function = self._function
        if not (isinstance(function, WithLoss) and type(function).forward.__module__.startswith("unistep.")):
            return None
        kind = type(loss_fn := given_loss(function))
        is_native = kind.__name__ in _BY_CLASS and kind.__module__.startswith(("torch.", "paddle.", "mindspore."))
        return loss_fn if is_native and hasattr(loss_fn, "ignore_index") else None

    def _of_labels(self, call: Call, sizes: _ArgumentSizes) -> BatchWeight | None:
        loss_fn = self._cross_entropy()
        if loss_fn is None or loss_fn.reduction != "mean":
            return None
        labels = to_host(call.args[1] if call.args[1:] else call.kwargs.get("label", call.kwargs.get("labels")))
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu":
            return None
        counted = labels[labels != loss_fn.ignore_index]
        total = len(counted) if loss_fn.weight is None else to_host(loss_fn.weight)[counted].sum(dtype=np.float64)
        return BatchWeight(float(total), len(counted), sizes.rows)

    def _read(self, scalar: Any, what: str = "its loss divides by a tensor") -> float:
        tensors = self._tensors
        if tensors.owns(scalar):
            if self.note_wait and (device := tensors.describe(scalar).device) and not tensors.is_host(device):
                self.note_wait(f"{what} on {device}, where batch_weight could give a number")
            scalar = tensors.to_numpy(scalar)
        return np.asarray(scalar).item() if hasattr(scalar, "shape") else scalar  # type: ignore[no-any-return]


class _ArgumentSizes:
    """The sizes that a call's arguments show."""

    def __init__(self, tensors: Tensors, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tensors, self._call = tensors, (args, kwargs)
        self._arrays = arrays_in(tensors, self._call)
        self.shapes = [tuple(array.shape) for array in self._arrays]
        self.rows = float(self.shapes[0][0]) if self.shapes else 1.0

    @functools.cached_property
    def lengths(self) -> set[int]:
        """The numbers that the loss may have used as the batch's size, as in `losses.sum() / len(data)`."""
        args, kwargs = self._call
        lengths = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)}
        return lengths.union(*map(_lengths, self.shapes))

    def candidates(self) -> list[float]:
        """What a mean could be over: an array's rows or elements, the labels other than -100, or a mask's sum."""
        counts: list[float] = [count for shape in self.shapes for count in (shape[0], math.prod(shape))]
        for array in self._arrays:
            if "int" in (dtype := str(array.dtype).lower()) and "uint" not in dtype:
                counts.append(int(np.count_nonzero(self._on_host(array) != _IGNORED_LABEL)))
        for holder in (self._call[1], *self._call[0]):
            named = trees.children(holder) or {}
            masks = arrays_in(self._tensors, [item for key, item in named.items() if "mask" in str(key)])
            counts += [int(np.count_nonzero(self._on_host(mask))) for mask in masks]
        return counts

    def _on_host(self, array: Any) -> Any:
        return array if isinstance(array, np.ndarray) else self._tensors.to_numpy(array)


def _guessed(sizes: _ArgumentSizes) -> BatchWeight:
    """For a loss that cannot be analysed: a mean over rows, if all other counts are in proportion to those."""
    rows = sizes.rows
    return BatchWeight(rows, rows, rows, proportions=proportions_of(sizes.candidates(), rows), is_guess=True)


class _TermCount(NamedTuple):
    denominator: float | None  # What a term is a mean over, up to a constant factor. None if it is a sum.
    obstacle: Obstacle = Obstacle.NONE
    scale: float = 1.0  # The constant factor of a sum.


def _weight_of_terms(
    terms: Sequence[ReducedTerm], sizes: _ArgumentSizes, read: Callable[[Any], float], is_mean: bool
) -> BatchWeight:
    """`read` gives a scalar tensor's value. `is_mean` says that the user has passed `loss_reduction="mean"`."""
    has_penalty, rows = any(term.kind == PENALTY for term in terms), sizes.rows
    terms = [term for term in terms if term.kind != PENALTY]
    if any(term.kind == NONLINEAR for term in terms):
        return _guessed(sizes)._replace(obstacle=Obstacle.NONE if is_mean else Obstacle.NONLINEAR)
    reductions = [term for term in terms if term.kind in (MEAN, SUM)]
    are_alike = len({(term.kind, len(term.shape), term.denominator is None) for term in terms}) == 1  # As from a loop.
    counted = [_count_term(term, sizes, read, len(terms), are_alike) for term in reductions]
    counts = [each.denominator for each in counted]
    means = [count for count in counts if count is not None]
    if not reductions or (is_mean and not means):
        return _guessed(sizes)
    parts = _term_values(terms, counts, read) if len(reductions) == len(terms) and (has_penalty or terms[1:]) else ()
    items = _metric_items(reductions[0], counts[0], read)
    if is_guess := len(reductions) < len(terms):
        means += [rows, *sizes.candidates()]
    if not means:  # A sum. Its scale must be the same in every batch, or it may be a count.
        scales = proportions_of([each.scale for each in counted], 1.0)
        return BatchWeight(1.0, items, rows, True, scales, has_penalty=has_penalty, parts=parts)
    obstacle = Obstacle.MEAN_AND_SUM if None in counts else max(each.obstacle for each in counted)
    share, obstacle = next(filter(None, means), 0.0), Obstacle.NONE if is_mean else obstacle
    return BatchWeight(share, items, rows, False, proportions_of(means, share), is_guess, obstacle, has_penalty, parts)


def _count_term(
    term: ReducedTerm, sizes: _ArgumentSizes, read: Callable[[Any], float], terms: int, are_alike: bool
) -> _TermCount:
    """How many items one of the loss's `terms` terms is a mean over."""
    shape = [int(read(size)) for size in term.shape]
    divisors = [abs(read(divisor)) for divisor in term.divisors]
    factors = [abs(factor) for factor in map(read, term.factors) if factor != -1]
    if term.kind == SUM and term.denominator is None:
        found = _count_scaled_sum(divisors, factors, sizes.lengths | _lengths(shape))
        # For one row, half of a sum may as well be `1 / (2 * len(data))` of it.
        if found.denominator is None and 1 in sizes.lengths and 0.5 in map(read, term.factors[term.folded[1] :]):
            return _TermCount(1 / found.scale, Obstacle.UNKNOWN_NUMBER)
        return found
    count = float(math.prod(shape) if term.kind == MEAN else 1)
    if (below := term.denominator) is not None:
        if not math.isfinite(value := abs(read(below.value))):
            return _TermCount(sizes.rows)  # Its gradients are not finite either, and will skip the update.
        is_clamped_zero = below.unclamped is not below.value and value <= 1 and not read(below.unclamped)
        count *= 0.0 if is_clamped_zero else value
        if below.has_gradient:
            return _TermCount(count, Obstacle.LEARNT_COUNT)
    if terms > 1 and terms in divisors:  # As in a mean of each item's own mean, taken in a loop.
        return _TermCount(count * terms)
    rows = sizes.rows
    is_in_a_loop = are_alike and terms == rows > 1 and not (shape and shape[0] % rows == 0)
    is_rescaled = is_in_a_loop or (rows > 2 and rows in (*divisors, *factors))
    return _TermCount(count, Obstacle.RESCALED if is_rescaled else Obstacle.NONE)


def _count_scaled_sum(divisors: Sequence[float], factors: Sequence[float], lengths: Set[int]) -> _TermCount:
    """Decide whether a sum's Python scaling is a count, which makes it a mean, or a constant.

    A number that matches a length of the batch is a count. One half, or a round factor such as 0.01, is a constant.
    Anything else is ambiguous, and becomes an obstacle.
    """
    below = math.prod(divisors) / (math.prod(factors) or 1)
    if not math.isfinite(below) or not below:
        return _TermCount(None)

    def is_length(number: float) -> bool:
        whole = round(number)
        return math.isclose(number, whole, rel_tol=1e-6) and (whole in lengths or (whole > 2 and whole / 2 in lengths))

    round_ones = [each for each in factors if each and math.isclose(each, float(f"{each:.1g}"), rel_tol=1e-6)]
    reciprocals = [1 / each for each in factors if 0 < each < 1 and each not in round_ones]
    if any(map(is_length, (*divisors, *reciprocals))) or (1 in factors and 1 in lengths):
        return _TermCount(below)
    may_count = any(math.isclose(each, round(each), rel_tol=1e-5) for each in reciprocals)
    may_count |= any(each != 2 or 1 in lengths for each in divisors if each != 1)
    may_count |= any(is_length(1 / each) for each in round_ones if each < 0.5)
    return _TermCount(below, Obstacle.UNKNOWN_NUMBER) if may_count else _TermCount(None, scale=1 / below)


def _metric_items(term: ReducedTerm, count: float | None, read: Callable[[Any], float]) -> float:
    if term.items is not None:
        return read(term.items)
    return math.prod(map(read, term.shape)) if count is None else count


def _term_values(
    terms: Sequence[ReducedTerm], counts: Sequence[float | None], read: Callable[[Any], float]
) -> tuple[TermValue, ...]:
    """Each term's share of the loss, so that a metric can average the terms separately. Empty if one is unknown."""
    if any(term.value is None for term in terms):
        return ()
    values = []
    for term in terms:
        divisors, factors = term.divisors[term.folded[0] :], term.factors[term.folded[1] :]
        below = math.prod(read(each) for each in (*divisors, term.later_denominator) if each is not None)
        values.append(read(term.value) * math.prod(map(read, factors)) / below if below else 0.0)
    return tuple(map(TermValue, values, counts))


def _lengths(shape: Sequence[int]) -> set[int]:
    """The first dimension, and its products with any of the others."""
    others = (sizes for count in range(len(shape)) for sizes in itertools.combinations(shape[1:], count))
    return {shape[0] * math.prod(sizes) for sizes in others}
