"""A batch's weight from the terms of its loss, or failing those from its arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep import _nests
from unistep._steps.inputs import arrays_in
from unistep._steps.weighing.weight import BatchWeight, Obstacle, Part, proportions_of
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
    def products(self) -> set[int]:
        """The numbers that code could have taken from the arguments' shapes and lengths."""
        args, kwargs = self._call
        lengths = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)}
        return lengths.union(*map(_products, self.shapes))

    def candidates(self) -> list[float]:
        """Whatever a mean could be over: an array's rows or elements, the labels that are not ignored, or a mask."""
        counts: list[float] = [count for shape in self.shapes for count in (shape[0], math.prod(shape))]
        for array in self._arrays:
            if "int" in (dtype := str(array.dtype).lower()) and "uint" not in dtype:
                counts.append(int(np.count_nonzero(self._on_host(array) != _IGNORED_LABEL)))
        for holder in (self._call[1], *self._call[0]):
            named = _nests.children(holder) or {}
            masks = arrays_in(self._tensors, [item for key, item in named.items() if "mask" in str(key)])
            counts += [int(np.count_nonzero(self._on_host(mask))) for mask in masks]
        return counts

    def _on_host(self, array: Any) -> Any:
        return array if isinstance(array, np.ndarray) else self._tensors.to_numpy(array)


def guessed(sizes: Sizes) -> BatchWeight:
    rows = sizes.rows
    return BatchWeight(rows, rows, rows, proportions=proportions_of(sizes.candidates(), rows), is_guess=True)


def of_terms(terms: Sequence[Term], sizes: Sizes, read: Callable[[Any], float], is_mean: bool) -> BatchWeight:
    """`read` gives a scalar's value. With `is_mean` the user has said that the loss is one."""
    has_penalty, rows = any(term.kind == OF_WEIGHTS for term in terms), sizes.rows
    terms = [term for term in terms if term.kind != OF_WEIGHTS]
    if any(term.kind == NONLINEAR for term in terms):
        return guessed(sizes) if is_mean else BatchWeight(rows, rows, rows, obstacle=Obstacle.NONLINEAR)
    told = [term for term in terms if term.kind in (MEAN, SUM)]
    try:
        counts = [_count(term, sizes, read, len(terms), is_mean) for term in told]
    except _UnknownNumberError:
        return BatchWeight(rows, rows, rows, obstacle=Obstacle.UNKNOWN_NUMBER)
    means = [count for count in counts if count is not None]
    if not told or (is_mean and not means):
        return guessed(sizes)
    parts = _parts(terms, counts, read) if len(told) == len(terms) and (has_penalty or terms[1:]) else ()
    items = _items(told[0], counts[0], read)
    if is_guess := len(told) < len(terms):
        means += [rows, *sizes.candidates()]
    if not means:
        return BatchWeight(1.0, items, rows, is_sum=True, has_penalty=has_penalty, parts=parts)
    is_learnt = any(term.over and term.over.has_gradient for term in told)
    obstacle = Obstacle.MEAN_AND_SUM if None in counts else Obstacle.LEARNT_COUNT if is_learnt else Obstacle.NONE
    share = next(filter(None, means), 0.0)
    proportions = proportions_of(means, share)
    return BatchWeight(
        share, items, rows, False, proportions, is_guess, Obstacle.NONE if is_mean else obstacle, has_penalty, parts
    )


class _UnknownNumberError(Exception):
    pass


def _count(term: Term, sizes: Sizes, read: Callable[[Any], float], terms: int, is_mean: bool) -> float | None:
    """What a term is a mean over, up to a constant factor. None if it is a sum."""
    shape = [int(read(size)) for size in term.shape]
    if term.over is None:
        counted = 1.0
    elif not math.isfinite(counted := abs(read(term.over.value))):
        return sizes.rows  # Its gradients are not finite either, and will skip the update.
    elif term.over.bare is not term.over.value and counted <= 1 and not read(term.over.bare):
        counted = 0.0
    if term.kind == MEAN or term.over is not None:
        # As in a mean of each item's own mean, taken in a loop.
        in_a_loop = terms > 1 and any(read(divisor) == terms for divisor in term.divisors)
        return counted * (math.prod(shape) if term.kind == MEAN else 1) * (terms if in_a_loop else 1)
    divisors = [read(divisor) for divisor in term.divisors]
    products = sizes.products | _products(shape) if divisors else set()
    if any(each in products or (each > 2 and each / 2 in products) or (is_mean and each) for each in divisors):
        return abs(math.prod(divisors))
    factors = (abs(read(factor)) for factor in term.factors)
    lengths = {length for length in (*shape[:1], math.prod(shape), sizes.rows) if length > 2}
    may_divide = any(math.isclose(factor * length, 1, rel_tol=1e-6) for factor in factors for length in lengths)
    if not is_mean and (may_divide or any(each > 2 and each == int(each) for each in divisors)):
        raise _UnknownNumberError
    return None


def _items(term: Term, count: float | None, read: Callable[[Any], float]) -> float:
    if term.items is not None:
        return read(term.items)
    return math.prod(map(read, term.shape)) if count is None else count


def _parts(terms: Sequence[Term], counts: Sequence[float | None], read: Callable[[Any], float]) -> tuple[Part, ...]:
    if any(term.value is None for term in terms):
        return ()
    values = []
    for term in terms:
        below = math.prod(read(each) for each in (*term.divisors, term.later_count) if each is not None)
        values.append(read(term.value) * math.prod(map(read, term.factors)) / below if below else 0.0)
    return tuple(map(Part, values, counts))


def _products(shape: Sequence[int]) -> set[int]:
    return {math.prod(sizes) for count in range(len(shape)) for sizes in itertools.combinations(shape, count + 1)}
