"""A batch's weight from the terms of its loss, or failing those from its arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from unistep._steps.inputs import arrays_in
from unistep._steps.weighing.weight import BatchWeight, Obstacle, Part, proportions_of
from unistep._utils import trees
from unistep.backends._loss_terms import MEAN, NONLINEAR, OF_WEIGHTS, SUM, Term
from unistep.backends._tensors import Tensors

_IGNORED_LABEL = -100


class Sizes:
    """What a call's arguments say of its batch."""

    def __init__(self, tensors: Tensors, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tensors, self._call = tensors, (args, kwargs)
        self._arrays = arrays_in(tensors, self._call)
        self.shapes = [tuple(array.shape) for array in self._arrays]
        self.rows = float(self.shapes[0][0]) if self.shapes else 1.0

    @functools.cached_property
    def lengths(self) -> set[int]:
        """The numbers that code could have taken for the size of the batch."""
        args, kwargs = self._call
        lengths = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)}
        return lengths.union(*map(_lengths, self.shapes))

    def candidates(self) -> list[float]:
        """Whatever a mean could be over: an array's rows or elements, the labels that are not ignored, or a mask."""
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


def guessed(sizes: Sizes) -> BatchWeight:
    rows = sizes.rows
    return BatchWeight(rows, rows, rows, proportions=proportions_of(sizes.candidates(), rows), is_guess=True)


class _Counted(NamedTuple):
    over: float | None  # What a term is a mean over, up to a constant factor. None if it is a sum.
    obstacle: Obstacle = Obstacle.NONE
    scale: float = 1.0  # The constant factor of a sum.


def of_terms(terms: Sequence[Term], sizes: Sizes, read: Callable[[Any], float], is_mean: bool) -> BatchWeight:
    """`read` gives a scalar's value. With `is_mean` the user has said that the loss is one."""
    has_penalty, rows = any(term.kind == OF_WEIGHTS for term in terms), sizes.rows
    terms = [term for term in terms if term.kind != OF_WEIGHTS]
    if any(term.kind == NONLINEAR for term in terms):
        return guessed(sizes)._replace(obstacle=Obstacle.NONE if is_mean else Obstacle.NONLINEAR)
    told = [term for term in terms if term.kind in (MEAN, SUM)]
    are_alike = len({(term.kind, len(term.shape), term.over is None) for term in terms}) == 1  # As a loop's are.
    counted = [_counted(term, sizes, read, len(terms), are_alike) for term in told]
    counts = [each.over for each in counted]
    means = [count for count in counts if count is not None]
    if not told or (is_mean and not means):
        return guessed(sizes)
    parts = _parts(terms, counts, read) if len(told) == len(terms) and (has_penalty or terms[1:]) else ()
    items = _items(told[0], counts[0], read)
    if is_guess := len(told) < len(terms):
        means += [rows, *sizes.candidates()]
    if not means:  # A factor that changes from batch to batch is no constant.
        scales = proportions_of([each.scale for each in counted], 1.0)
        return BatchWeight(1.0, items, rows, True, scales, has_penalty=has_penalty, parts=parts)
    obstacle = Obstacle.MEAN_AND_SUM if None in counts else max(each.obstacle for each in counted)
    share, obstacle = next(filter(None, means), 0.0), Obstacle.NONE if is_mean else obstacle
    return BatchWeight(share, items, rows, False, proportions_of(means, share), is_guess, obstacle, has_penalty, parts)


def _counted(term: Term, sizes: Sizes, read: Callable[[Any], float], terms: int, are_alike: bool) -> _Counted:
    shape = [int(read(size)) for size in term.shape]
    divisors = [abs(read(divisor)) for divisor in term.divisors]
    factors = [abs(factor) for factor in map(read, term.factors) if factor != -1]
    if term.kind == SUM and term.over is None:
        found = _of_sum(divisors, factors, sizes.lengths | _lengths(shape))
        # For one row, half of a sum may as well be `1 / (2 * len(data))` of it.
        if found.over is None and 1 in sizes.lengths and 0.5 in map(read, term.factors[term.early[1] :]):
            return _Counted(1 / found.scale, Obstacle.UNKNOWN_NUMBER)
        return found
    count = float(math.prod(shape) if term.kind == MEAN else 1)
    if term.over is not None:
        if not math.isfinite(value := abs(read(term.over.value))):
            return _Counted(sizes.rows)  # Its gradients are not finite either, and will skip the update.
        is_guarded = term.over.bare is not term.over.value and value <= 1 and not read(term.over.bare)
        count *= 0.0 if is_guarded else value
        if term.over.has_gradient:
            return _Counted(count, Obstacle.LEARNT_COUNT)
    if terms > 1 and terms in divisors:  # As in a mean of each item's own mean, taken in a loop.
        return _Counted(count * terms)
    rows = sizes.rows
    is_in_a_loop = are_alike and terms == rows > 1 and not (shape and shape[0] % rows == 0)
    is_rescaled = is_in_a_loop or (rows > 2 and rows in (*divisors, *factors))
    return _Counted(count, Obstacle.RESCALED if is_rescaled else Obstacle.NONE)


def _of_sum(divisors: Sequence[float], factors: Sequence[float], lengths: Set[int]) -> _Counted:
    """A Python number can be a count or a constant. Halving is mostly a constant, as is a round factor."""
    below = math.prod(divisors) / (math.prod(factors) or 1)
    if not math.isfinite(below) or not below:
        return _Counted(None)

    def is_length(number: float) -> bool:
        whole = round(number)
        return math.isclose(number, whole, rel_tol=1e-6) and (whole in lengths or (whole > 2 and whole / 2 in lengths))

    round_ones = [each for each in factors if each and math.isclose(each, float(f"{each:.1g}"), rel_tol=1e-6)]
    reciprocals = [1 / each for each in factors if 0 < each < 1 and each not in round_ones]
    if any(map(is_length, (*divisors, *reciprocals))) or (1 in factors and 1 in lengths):
        return _Counted(below)
    may_count = any(math.isclose(each, round(each), rel_tol=1e-5) for each in reciprocals)
    may_count |= any(each != 2 or 1 in lengths for each in divisors if each != 1)
    may_count |= any(is_length(1 / each) for each in round_ones if each < 0.5)
    return _Counted(below, Obstacle.UNKNOWN_NUMBER) if may_count else _Counted(None, scale=1 / below)


def _items(term: Term, count: float | None, read: Callable[[Any], float]) -> float:
    if term.items is not None:
        return read(term.items)
    return math.prod(map(read, term.shape)) if count is None else count


def _parts(terms: Sequence[Term], counts: Sequence[float | None], read: Callable[[Any], float]) -> tuple[Part, ...]:
    if any(term.value is None for term in terms):
        return ()
    values = []
    for term in terms:
        divisors, factors = term.divisors[term.early[0] :], term.factors[term.early[1] :]
        below = math.prod(read(each) for each in (*divisors, term.later_count) if each is not None)
        values.append(read(term.value) * math.prod(map(read, factors)) / below if below else 0.0)
    return tuple(map(Part, values, counts))


def _lengths(shape: Sequence[int]) -> set[int]:
    """The first size, alone or times some of the others."""
    others = (sizes for count in range(len(shape)) for sizes in itertools.combinations(shape[1:], count))
    return {shape[0] * math.prod(sizes) for sizes in others}
