"""The terms of the loss: as the user gives them, and as one registry over all ranks."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight, why_not_combinable
from unistep._batches import arrays_in, batch_size
from unistep._networks import free_name
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._interface.tensors import Tensors
from unistep.inverse._stopping import LABEL, StopRequests

TOTAL = "total"  # The name of the whole loss in a history.


@dataclasses.dataclass(frozen=True, eq=False)
class LossTerm:
    """One term of the loss. `minimize` minimizes the sum of each term's `weight` times its value.

    Args:
        fn: `fn(x)`, or `fn(x, batch)` with `batches`, gives a real scalar. On NumPy it gives `(loss, gradient)`.
        weight: With 0 the term is only recorded.
        name: For the history and for messages. By default, the function's. Ranks share a term by giving it one name.
        batches: A list of sub-batches, or a count `n`, which stands for `range(n)`. Each is differentiated alone.
            NumPy arrays in one become tensors, as in a step.
        reduction: How the sub-batches combine: "mean" or "sum".
        batch_weight: A sub-batch's share in the mean, as a function of it. By default, the number of items that
            its loss is a mean over, or 1 if it has no array.
        has_aux: `fn` gives `(loss, aux)`, and `aux` goes to the callback and the result.
        device: Where `fn` gets its `x` and its sub-batches. By default, where `x0` is.
        refresh: `refresh(x)` is called between rounds, to change in place the data that `fn` or `batches` hold.
    """

    fn: Callable[..., Any]
    weight: float = 1.0
    name: str | None = None
    _: dataclasses.KW_ONLY
    batches: Any = None
    reduction: str = "mean"
    batch_weight: Callable[[Any], float] | None = None
    has_aux: bool = False
    device: Any = None
    refresh: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        check_function("fn", self.fn)
        vars(self).update(weight=checks.number("weight", self.weight), has_aux=checks.flag("has_aux", self.has_aux))
        checks.one_of("reduction", self.reduction, ("mean", "sum"))
        if not isinstance(self.name, str | None):
            raise InvalidTypeError(f"name must be a string, not {type_name(self.name)}.")
        if self.name in ("", TOTAL):
            raise InvalidValueError(f"name cannot be empty or {TOTAL!r}, which the history has for the whole loss.")
        if self.refresh is not None:
            check_function("refresh", self.refresh)
        if self.batch_weight is not None:
            check_function("batch_weight", self.batch_weight)
            if self.batches is None or self.reduction != "mean":
                raise InvalidValueError("batch_weight takes effect only with batches and reduction='mean'.")
        if isinstance(self.batches, numbers.Number):
            vars(self)["batches"] = range(checks.integer("batches", self.batches))
        elif self.batches is not None and not _is_indexed(self.batches):
            raise InvalidTypeError(
                f"batches must be a list or a count, not {type_name(self.batches)}: every evaluation must see the same "
                "ones. Pass list(batches), and use refresh to change them between rounds."
            )


def check_function(name: str, value: object) -> None:
    if not callable(value) or isinstance(value, type):
        raise InvalidTypeError(f"{name} must be a function, not {type_name(value)}.")


def _is_indexed(batches: object) -> bool:
    return hasattr(batches, "__len__") and hasattr(batches, "__getitem__") and not isinstance(batches, str | Mapping)


def as_terms(terms: Any) -> list[LossTerm]:
    """The terms in `minimize`'s argument: a term, a function, a list of either, or a dict of either by name."""
    if isinstance(terms, Mapping):
        listed = [(name, _as_term(f"terms[{name!r}]", term)) for name, term in terms.items()]
        for name, term in listed:
            if term.name not in (None, name):
                raise InvalidValueError(f"terms[{name!r}] is named {term.name!r}. Give it one name.")
        return [dataclasses.replace(term, name=name) for name, term in listed]
    if callable(terms) or not isinstance(terms, Iterable) or hasattr(terms, "shape"):
        return [_as_term("terms", terms)]
    return [_as_term(f"terms[{index}]", term) for index, term in enumerate(terms)]


def _as_term(label: str, term: Any) -> LossTerm:
    if not (isinstance(term, LossTerm) or callable(term)):
        raise InvalidTypeError(f"{label} must be a LossTerm or a function of x, not {type_name(term)}.")
    return term if isinstance(term, LossTerm) else LossTerm(term)


class _TermInfo(NamedTuple):
    """What the other ranks need to know of a term."""

    name: str
    is_named: bool
    weight: float
    reduction: str
    has_batches: bool
    refreshes: bool


class TermRegistry:
    """Numbers the terms of all ranks. Ranks that give a term the same name share its row.

    Attributes:
        names: The name in each row, the same on every rank.
        weights: The weight in each row, likewise.
        terms: This rank's terms, each with its row.
    """

    def __init__(self, terms: Sequence[LossTerm], stops: StopRequests) -> None:
        self._stops, self._group = stops, stops.group
        by_rank = self._group.all_gather_object(LABEL, [_describe(term) for term in terms])
        _check_names(by_rank)
        taken = {TOTAL, *(entry.name for entries in by_rank for entry in entries if entry.is_named)}
        rows: dict[str, _TermInfo] = {}
        self.terms: list[tuple[int, LossTerm]] = []
        for rank, entries in enumerate(by_rank):
            for index, entry in enumerate(entries):
                name = entry.name if entry.is_named else free_name(entry.name, taken)
                taken.add(name)
                first = rows.setdefault(name, entry)
                if (first.weight, first.reduction) != (entry.weight, entry.reduction):
                    raise InvalidValueError(
                        f"Ranks that share the term {name!r} must agree, but rank {rank} has weight={entry.weight} and "
                        f"reduction={entry.reduction!r}, and an earlier one {first.weight} and {first.reduction!r}."
                    )
                if rank == self._group.rank:
                    self.terms.append((list(rows).index(name), terms[index]))
        self.names, self.weights = list(rows), np.array([entry.weight for entry in rows.values()])
        if not self.weights.any():
            found = "every term has weight 0" if rows else "terms is empty"
            raise InvalidValueError(f"There is nothing to minimize: {found}.")
        self.refreshes = any(entry.refreshes for entries in by_rank for entry in entries)
        self._are_means = [entry.reduction == "mean" for entry in rows.values()]

    def batch_factors(self, tensors: Tensors, weigh: Callable[[int, Any], BatchWeight] | None) -> list[list[float]]:
        """For each of this rank's terms, the factor on each sub-batch's loss and gradient. All ranks call it.

        `weigh(index in terms, batch)` asks the loss what it is a mean over, if the backend can.
        """
        weights: dict[int, list[BatchWeight]] = {}  # By row.
        with self._stops.together():
            sizes = [_default_sizes(term, self.names[row], tensors) for row, term in self.terms]
            for number, ((row, term), own) in enumerate(zip(self.terms, sizes, strict=True)):
                is_split = len(own) > 1 or self._group.size > 1
                if weigh and is_split and term.reduction == "mean" and term.batch_weight is None:
                    for index, batch in enumerate(_batches(term)):
                        if own[index] and arrays_in(tensors, batch):
                            weights.setdefault(row, []).append(weight := weigh(number, batch))
                            own[index] = weight.share
        totals = np.zeros(len(self.names))
        for (row, _), own in zip(self.terms, sizes, strict=True):
            totals[row] = sum(own)
        by_rank, totals = self._group.all_gather_object(LABEL, weights), self._group.all_reduce_buffer(totals)
        for row, name in enumerate(self.names):
            _require_one_mean(name, [weight for own in by_rank for weight in own.get(row, ()) if weight.share])
        for name, total in zip(self.names, totals, strict=True):
            if not total:
                raise InvalidValueError(f"The term {name!r} has no batches, or only ones whose batch_weight is 0.")
        return [
            [size / totals[row] if self._are_means[row] else size for size in own]
            for (row, _), own in zip(self.terms, sizes, strict=True)
        ]


def _describe(term: LossTerm) -> _TermInfo:
    own_name = str(getattr(term.fn, "__name__", ""))
    name = term.name or (own_name if own_name.isidentifier() else "term")
    return _TermInfo(name, bool(term.name), term.weight, term.reduction, term.batches is not None, bool(term.refresh))


def _check_names(by_rank: list[list[_TermInfo]]) -> None:
    first_ranks: dict[str, int] = {}
    for rank, entries in enumerate(by_rank):
        given = [entry.name for entry in entries if entry.is_named]
        for entry in entries:
            if given.count(entry.name) > 1:
                raise InvalidValueError(f"Two terms are named {entry.name!r}. Give each a name of its own.")
            is_ambiguous = not entry.is_named and entry.has_batches and entry.reduction == "mean"
            if is_ambiguous and first_ranks.setdefault(entry.name, rank) != rank:
                raise InvalidValueError(
                    f"Several ranks have a term with batches and no name ({entry.name!r}). Give it the same name on "
                    "each for one mean over all their batches, or different names for the sum of their means."
                )


def _batches(term: LossTerm) -> Iterator[Any]:
    return (term.batches[index] for index in range(len(term.batches))) if term.batches is not None else iter(())


def _require_one_mean(name: str, weights: Sequence[BatchWeight]) -> None:
    """Raise unless the sub-batches combine into one mean. Means over rows always do, even with a penalty on `x`."""
    first = next(iter(weights), NO_WEIGHT)
    if all(not each.is_guess and math.isclose(each.share * first.rows, first.share * each.rows) for each in weights):
        return
    if reason := next(filter(None, (why_not_combinable(first, each) for each in weights)), ""):
        raise InvalidValueError(
            f"The term {name!r}: {reason}. Give it a batch_weight, a function of a batch that gives the number of "
            "items in its mean, or reduction='sum'."
        )


def _default_sizes(term: LossTerm, name: str, tensors: Tensors) -> list[float]:
    if term.batches is None:
        return [1.0]
    batches = _batches(term)
    if term.reduction == "sum":
        return [1.0] * len(term.batches)
    if term.batch_weight is None:
        return [batch_size(tensors, batch) for batch in batches]
    label, weights = f"The batch_weight of the term {name!r}", map(term.batch_weight, batches)
    return [checks.number(label, tensors.to_numpy(w).item() if tensors.owns(w) else w, at_least=0) for w in weights]
