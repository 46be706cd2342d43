"""The terms of all ranks under their names, and each sub-batch's share of its term."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight, why_not_combinable
from unistep._batches import arrays_in, batch_size
from unistep._networks import free_name
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensors import Tensors
from unistep.inverse._team import Team
from unistep.inverse._terms import TOTAL, LossTerm

Weigh: TypeAlias = Callable[[int, Any], BatchWeight]  # Takes a term's place among this rank's, and one of its batches.


class _Entry(NamedTuple):
    """What the other ranks need to know of a term."""

    name: str
    is_named: bool
    weight: float
    reduction: str
    has_batches: bool
    refreshes: bool


class Ledger:
    """`names` and `weights` are the same on every rank. `terms` are this rank's, each with its row in those."""

    def __init__(self, terms: Sequence[LossTerm], team: Team) -> None:
        everyone = team.gather([_entry(term) for term in terms])
        _check_names(everyone)
        taken = {TOTAL, *(entry.name for entries in everyone for entry in entries if entry.is_named)}
        rows: dict[str, _Entry] = {}
        self.terms: list[tuple[int, LossTerm]] = []
        for rank, entries in enumerate(everyone):
            for index, entry in enumerate(entries):
                name = entry.name if entry.is_named else free_name(entry.name, taken)
                taken.add(name)
                first = rows.setdefault(name, entry)
                if (first.weight, first.reduction) != (entry.weight, entry.reduction):
                    raise InvalidValueError(
                        f"Ranks that share the term {name!r} must agree, but rank {rank} has weight={entry.weight} and "
                        f"reduction={entry.reduction!r}, and an earlier one {first.weight} and {first.reduction!r}."
                    )
                if rank == team.rank:
                    self.terms.append((list(rows).index(name), terms[index]))
        self.names, self.weights = list(rows), np.array([entry.weight for entry in rows.values()])
        if not self.weights.any():
            found = "every term has weight 0" if rows else "terms is empty"
            raise InvalidValueError(f"There is nothing to minimize: {found}.")
        self.refreshes = any(entry.refreshes for entries in everyone for entry in entries)
        self._are_means = [entry.reduction == "mean" for entry in rows.values()]
        self._team = team

    def shares(self, tensors: Tensors, weigh: Weigh | None) -> list[list[float]]:
        """For each of this rank's terms, the factor on each sub-batch. The value and the gradient both use it."""
        totals, told = np.zeros(len(self.names)), dict[int, list[BatchWeight]]()
        with self._team.together():
            sizes = [_sizes(term, self.names[row], tensors) for row, term in self.terms]
            for number, ((row, term), own) in enumerate(zip(self.terms, sizes, strict=True)):
                is_split = len(own) > 1 or self._team.size > 1
                if weigh and is_split and term.reduction == "mean" and term.batch_weight is None:
                    for index, batch in enumerate(_batches(term)):
                        if own[index] and arrays_in(tensors, batch):
                            told.setdefault(row, []).append(weight := weigh(number, batch))
                            own[index] = weight.share
                totals[row] = sum(own)
        everyone, totals = self._team.gather(told), self._team.sum(totals)
        for row, name in enumerate(self.names):
            _require_one_mean(name, [weight for own in everyone for weight in own.get(row, ()) if weight.share])
        for name, total in zip(self.names, totals, strict=True):
            if not total:
                raise InvalidValueError(f"The term {name!r} has no batches, or only ones whose batch_weight is 0.")
        return [
            [size / totals[row] if self._are_means[row] else size for size in own]
            for (row, _), own in zip(self.terms, sizes, strict=True)
        ]


def _entry(term: LossTerm) -> _Entry:
    own_name = str(getattr(term.fn, "__name__", ""))
    name = term.name or (own_name if own_name.isidentifier() else "term")
    return _Entry(name, bool(term.name), term.weight, term.reduction, term.batches is not None, bool(term.refresh))


def _check_names(everyone: list[list[_Entry]]) -> None:
    holders: dict[str, int] = {}
    for rank, entries in enumerate(everyone):
        given = [entry.name for entry in entries if entry.is_named]
        for entry in entries:
            if given.count(entry.name) > 1:
                raise InvalidValueError(f"Two terms are named {entry.name!r}. Give each a name of its own.")
            is_ambiguous = not entry.is_named and entry.has_batches and entry.reduction == "mean"
            if is_ambiguous and holders.setdefault(entry.name, rank) != rank:
                raise InvalidValueError(
                    f"Several ranks have a term with batches and no name ({entry.name!r}). Give it the same name on "
                    "each for one mean over all their batches, or different names for the sum of their means."
                )


def _batches(term: LossTerm) -> Iterator[Any]:
    return (term.batches[index] for index in range(len(term.batches))) if term.batches is not None else iter(())


def _require_one_mean(name: str, weights: Sequence[BatchWeight]) -> None:
    """A loss that counts its batches' rows is taken at its word, whatever it adds that `x` alone decides."""
    first = next(iter(weights), NO_WEIGHT)
    if all(not each.is_guess and math.isclose(each.share * first.rows, first.share * each.rows) for each in weights):
        return
    if reason := next(filter(None, (why_not_combinable(first, each) for each in weights)), ""):
        raise InvalidValueError(
            f"The term {name!r}: {reason}. Give it a batch_weight, a function of a batch that gives the number of "
            "items in its mean, or reduction='sum'."
        )


def _sizes(term: LossTerm, name: str, tensors: Tensors) -> list[float]:
    if term.batches is None:
        return [1.0]
    batches = _batches(term)
    if term.reduction == "sum":
        return [1.0] * len(term.batches)
    if term.batch_weight is None:
        return [batch_size(tensors, batch) for batch in batches]
    label, weights = f"The batch_weight of the term {name!r}", map(term.batch_weight, batches)
    return [checks.number(label, tensors.to_numpy(w).item() if tensors.owns(w) else w, at_least=0) for w in weights]
