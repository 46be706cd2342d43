"""The parts of an objective, as the user gives them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name

TOTAL = "total"


@dataclasses.dataclass(frozen=True, eq=False)
class LossTerm:
    """One part of what `minimize` lowers, which is the sum of each term's `weight` times its value.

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


def listed_terms(terms: Any) -> list[LossTerm]:
    """From a term, a function, a list of either, or a dict of either by name."""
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
