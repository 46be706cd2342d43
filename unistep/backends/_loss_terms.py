"""Follows the operations of a forward pass, to learn how its loss reduces the batch.

A loss is taken apart into terms, each a mean or a sum over some tensor. A backend's `loss_ops` module reports the
operations as they run, and `LossReader` works out what each result is from what its operands are. It reads no values,
so it works inside a graph too. A tensor that it knows nothing about is taken to hold the batch's items.
"""

from __future__ import annotations

import abc
import contextlib
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from unistep.backends import _op_roles as roles
from unistep.backends._tensors import Tensor

MEAN, SUM = "mean", "sum"
OF_WEIGHTS = "weights"  # Such as a penalty on their size. It is the same for every batch.
OPAQUE = "opaque"  # An operation that says nothing of how it reduces has made it.
UNSEEN = "unseen"  # It has come out of compiled code.
NONLINEAR = "nonlinear"  # Such as the root of a mean. The whole batch's does not follow from those of its parts.


class Count(NamedTuple):
    """A divisor that the pass has worked out from the batch, such as `mask.sum().clamp(min=1)`."""

    value: Tensor
    bare: Tensor  # Before any guard against zero.
    reduction: str
    has_gradient: bool


class Term(NamedTuple):
    kind: str
    shape: tuple[Any, ...] = ()  # Of what was reduced. In a graph a size can be a tensor.
    over: Count | None = None
    divisors: tuple[Any, ...] = ()  # The constants that it has been divided by since.
    factors: tuple[Any, ...] = ()  # Likewise multiplied by.
    # Times its factors, and over its divisors and `later_count`, this is its part of the loss.
    value: Tensor | None = None
    later_count: Tensor | None = None
    early: tuple[int, int] = (0, 0)  # How many of the divisors and the factors are in `value` already.
    items: Tensor | None = None  # How many items count, if the term weighs them by class.


class Reading(NamedTuple):
    terms: tuple[Term, ...]
    selects: bool  # Whether a shape in the pass depended on values, as after a boolean index.


_CONSTANT, _WEIGHTS, _BATCH = range(3)


class _Known(NamedTuple):
    source: int = _BATCH
    terms: tuple[Term, ...] = ()  # If it has reduced the batch.
    total: tuple[Tensor, str] | None = None  # If it could serve as a count: the sum or the mean that it comes from.
    # If it has been divided ahead of its reduction, as in `(losses / n).sum()`.
    over: Count | None = None
    divisors: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()


_ITEMS, _A_CONSTANT, _OF_WEIGHTS = _Known(), _Known(_CONSTANT), _Known(_WEIGHTS)
_NONLINEAR = (Term(NONLINEAR),)


class LossReader(abc.ABC):
    """It serves one forward pass. `note` takes the operations, and then `reading` takes the loss."""

    sees_graphs: ClassVar[bool] = False  # Whether it works while the backend's compiler traces a pass.

    def __init__(self, arguments: Iterable[Any], weights: Callable[[], Sequence[Tensor]]) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], _Known]] = {}
        self.selects = False  # Whether an operation has given a shape that depends on values.
        for tensor in filter(self.is_tensor, arguments):
            self._set(tensor, _ITEMS if len(tensor.shape) else _A_CONSTANT)

    @abc.abstractmethod
    def watching(self) -> AbstractContextManager[object]:
        """A context in which the framework's operations reach `note`."""

    @abc.abstractmethod
    def is_tensor(self, thing: object) -> bool: ...

    @abc.abstractmethod
    def is_weight(self, tensor: Tensor) -> bool: ...

    @abc.abstractmethod
    def has_gradient(self, tensor: Tensor) -> bool: ...

    @classmethod
    def uncompiled(cls) -> AbstractContextManager[object]:
        """A context in which what the user has compiled runs eagerly."""
        return contextlib.nullcontext()

    def kept(self, scalar: Tensor) -> Tensor:
        """Its value, out of reach of an operation in place."""
        return scalar

    def is_untrusted(self, tensor: Tensor) -> bool:
        """Whether it has a gradient of the user's own, so that a sum among its operations may be a mean."""
        return False

    def shape_of(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape)

    def reading(self, loss: Tensor) -> Reading:
        return Reading(self._terms(loss), self.selects)

    def _terms(self, loss: Tensor) -> tuple[Term, ...]:
        if self._get(loss) is None:
            return (Term(UNSEEN),)
        found = self._of(loss).terms
        if all(term.kind == OF_WEIGHTS for term in found):
            return (Term(OPAQUE),)
        # Values serve only to tell several terms apart.
        return found if found[1:] else (found[0]._replace(value=None, later_count=None),)

    def declare(
        self, result: Tensor, kind: str, shape: Sequence[Any], count: Tensor = None, items: Tensor = None
    ) -> None:
        """One of the framework's losses has given a scalar. With `count`, it is a sum that was divided by that."""
        divided = None if count is None else Count(count, count, SUM, has_gradient=False)
        term = Term(kind if count is None else SUM, tuple(shape), divided, value=self.kept(result), items=items)
        self._set(result, _Known(terms=(term,)))

    def note(self, role: str, operands: Sequence[Any], result: Tensor, axes: Sequence[int] | None = None) -> None:
        """`operands` are tensors and numbers. `axes` are those of a reduction, and None stands for all."""
        self.selects |= role == roles.SELECT
        known = [self._of(operand) for operand in operands]
        if role == roles.CONSTANT or (not known and _is_single(result)):
            found = _A_CONSTANT
        elif known and all(each.source != _BATCH for each in known):
            found = _Known(max(each.source for each in known))
        elif role in (roles.ADD, roles.SUBTRACT, roles.MULTIPLY) and self._is_anchor(operands, known):
            found = _OF_WEIGHTS
        elif role == roles.CONTRACT and not len(result.shape) and not any(each.terms for each in known):
            place = next(place for place, each in enumerate(known) if each.source == _BATCH)
            found = self._reduced(SUM, operands[place], self._multiplied(operands[:2], known[:2]), result, None)
        elif role in (MEAN, SUM):
            found = self._reduced(role, operands[0], known[0], result, axes)
        elif role in (roles.ADD, roles.SUBTRACT, roles.STACK):
            found = self._added(operands, known, role == roles.SUBTRACT)
        elif role == roles.MULTIPLY and len(known) <= 2:
            found = self._multiplied(operands, known)
        elif role == roles.DIVIDE and len(known) == 2:
            found = self._divided(*operands, *known)
        else:
            found = self._other(role, operands, known, result)
        self._set(result, found)

    def note_irregular(self, result: Tensor) -> None:
        self._set(result, _Known(terms=_NONLINEAR))

    def note_unseen(self, result: Tensor) -> None:
        """It has come out of code that could not be watched."""
        self._set(result, _ITEMS if len(result.shape) else _Known(terms=(Term(UNSEEN),)))

    def is_plain(self, tensor: Tensor) -> bool:
        """Quickly, that it holds items and nothing else is known of it."""
        return bool(len(tensor.shape)) and (self._get(tensor) or _ITEMS) is _ITEMS and not self.is_weight(tensor)

    def note_assignment(self, target: Tensor, value: Any) -> None:
        """Of a part of `target`, which may be collecting losses."""
        before, new = self._of(target), self._of(value)
        if new.terms and (before.terms or before.source == _CONSTANT):
            self._set(target, _Known(terms=before.terms + new.terms))
        elif new.source > before.source or new.source == _BATCH:
            self._set(target, _Known(new.source))

    def is_of_weights(self, operands: Sequence[Tensor]) -> bool:
        """Whether a loss between these tensors is the same for every batch."""
        known = [self._of(operand) for operand in operands]
        return all(each.source != _BATCH for each in known) or self._is_anchor(operands, known)

    def _get(self, tensor: Tensor) -> _Known | None:
        entry = self._known.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _set(self, tensor: Tensor, known: _Known) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), known

    def _of(self, operand: Any) -> _Known:
        if not self.is_tensor(operand):
            return _ITEMS if getattr(operand, "ndim", 0) else _A_CONSTANT
        if self.is_weight(operand):
            return _OF_WEIGHTS
        if (known := self._get(operand)) is not None:
            is_bare_sum = any(term.kind == SUM and not (term.over or term.divisors) for term in known.terms[-1:])
            return _Known(terms=(Term(OPAQUE),)) if is_bare_sum and self.is_untrusted(operand) else known
        if len(operand.shape):
            return _ITEMS
        return _Known(terms=(Term(UNSEEN),)) if self.has_gradient(operand) else _A_CONSTANT

    def _is_anchor(self, operands: Sequence[Any], known: Sequence[_Known]) -> bool:
        """Whether weights meet a fixed tensor of their own shape, as in `weight - pretrained`."""
        if len(known) != 2 or _WEIGHTS not in (known[0].source, known[1].source):
            return False
        weights, other = operands if known[0].source == _WEIGHTS else reversed(operands)
        is_fixed = self.is_tensor(other) and self._get(other) is None and not self.has_gradient(other)
        return is_fixed and tuple(other.shape) == tuple(weights.shape)

    def _reduced(self, kind: str, operand: Tensor, known: _Known, result: Tensor, axes: Sequence[int] | None) -> _Known:
        rank = len(operand.shape)
        if known.terms:
            return known if not rank else _Known(terms=self._reduced_again(kind, operand, known.terms))
        if len(result.shape) and axes is not None and 0 not in axes and -rank not in axes:
            return known if kind == SUM else _ITEMS
        # A reduction of the first axis alone has reduced the batch, unless that lies along another.
        value = self.kept(result) if _is_single(result) else None
        term = _with_count(Term(kind, self.shape_of(operand), None, known.divisors, known.factors), known.over)
        if value is None:
            return _Known(terms=(term,))
        term = term._replace(value=value, early=(len(known.divisors), len(known.factors)))
        return _Known(terms=(term,), total=(value, kind))

    def _reduced_again(self, kind: str, operand: Tensor, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Of stacked scalars, or of the axes that an earlier reduction has left."""
        if len(terms) > 1 and tuple(operand.shape) == (len(terms),):
            return tuple(_scaled(term, divisor=len(terms)) if kind == MEAN else term for term in terms)
        if _is_single(operand) and all(term.value is not None for term in terms):
            return tuple(terms)
        # `losses.sum(0).mean()` is a sum over the batch, or a mean over it if time comes first.
        if kind == MEAN and any(term.kind == SUM and not (term.over or term.divisors) for term in terms):
            return _NONLINEAR
        return tuple(terms)

    def _added(self, operands: Sequence[Any], known: Sequence[_Known], subtracts: bool) -> _Known:
        pairs = list(zip(operands, known, strict=True))
        if not any(each.terms for each in known) or any(_holds_items(*pair) for pair in pairs):
            return _ITEMS
        terms: list[Term] = []
        for index, each in enumerate(known):
            own = each.terms or {_CONSTANT: (), _WEIGHTS: (Term(OF_WEIGHTS),), _BATCH: (Term(OPAQUE),)}[each.source]
            terms += [_scaled(term, factor=-1) for term in own] if subtracts and index else own
        # A count plus 1 is no count. Less than this is a guard against zero.
        is_shifted = any(isinstance(operand, numbers.Real) and abs(float(operand)) > 1e-3 for operand in operands)
        total = next((each.total for each in known if each.total and not is_shifted), None)
        return _Known(terms=tuple(terms), total=total)

    def _multiplied(self, operands: Sequence[Any], known: Sequence[_Known]) -> _Known:
        if len(known) < 2:
            return known[0]
        if not known[0].terms:
            operands, known = operands[::-1], known[::-1]
        (first, second), (left, right) = operands, known
        if not left.terms:
            scalars = [x for x, each in zip(operands, known, strict=True) if each.source == _CONSTANT and _is_number(x)]
            factors = (*left.factors, *right.factors, *map(self._constant, scalars))
            return _Known(over=left.over or right.over, divisors=left.divisors + right.divisors, factors=factors)
        if right.source != _BATCH:
            if isinstance(second, numbers.Real) and not second:
                return _A_CONSTANT  # As in `0 * output.sum()`, which only ties the output into the graph.
            if len(getattr(second, "shape", ())):
                return _Known(terms=tuple(term._replace(value=None) for term in left.terms))
            factor = self._constant(second)
            return left._replace(terms=tuple(_scaled(term, factor=factor) for term in left.terms))
        if _holds_items(second, right):
            is_stack = len(left.terms) > 1 and tuple(first.shape) == tuple(second.shape) == (len(left.terms),)
            return _Known(terms=tuple(term._replace(value=None) for term in left.terms)) if is_stack else _ITEMS
        if right.over is not None:  # As in `total * (1 / count)`.
            return _Known(terms=tuple(_with_count(term, right.over)._replace(value=None) for term in left.terms))
        return _Known(terms=_NONLINEAR)

    def _divided(self, first: Any, second: Any, left: _Known, right: _Known) -> _Known:
        if right.source != _BATCH:
            if len(getattr(second, "shape", ())) or right.source == _WEIGHTS:
                return _Known(terms=tuple(term._replace(value=None) for term in left.terms))
            divisor = self._constant(second)
            if not left.terms:
                return left._replace(divisors=(*left.divisors, divisor))
            return left._replace(terms=tuple(_scaled(term, divisor=divisor) for term in left.terms))
        if _holds_items(second, right) or (_holds_items(first, left) and right.total is None):
            return _ITEMS
        if right.total is None:
            return _Known(terms=_NONLINEAR)
        count = Count(self.kept(second), *right.total, self.has_gradient(second))
        if not left.terms and left.source == _BATCH and _is_number(first):
            return _Known(terms=(_with_count(Term(SUM), count),))
        if not left.terms:
            return _Known(over=count)
        return _Known(terms=tuple(_with_count(term, count)._replace(later_count=count.value) for term in left.terms))

    def _other(self, role: str, operands: Sequence[Any], known: Sequence[_Known], result: Tensor) -> _Known:
        with_terms = [each for each in known if each.terms]
        if role == roles.IRREGULAR and not len(result.shape):
            return _Known(terms=_NONLINEAR)
        if role in (roles.SAME, roles.NEGATE) and not with_terms:
            return known[0]
        if not with_terms or any(_holds_items(*pair) for pair in zip(operands, known, strict=True)):
            return _ITEMS
        operand = next(operand for operand, each in zip(operands, known, strict=True) if each.terms)
        if role in (roles.INDEX, roles.SELECT):
            return known[0] if _is_single(operand) else _ITEMS
        if not (_is_single(result) if _is_single(operand) else len(result.shape) <= len(operand.shape)):
            return _ITEMS
        if role == roles.NEGATE:
            return _Known(terms=tuple(_scaled(term, factor=-1) for term in known[0].terms))
        if role == roles.SAME or (role == roles.CHOOSE and len(with_terms) == 1):
            return with_terms[0]
        if len(result.shape) and any(each.source == _WEIGHTS for each in known):
            return _ITEMS  # A layer, after pooling over time.
        return _Known(terms=_NONLINEAR, total=with_terms[0].total if role in (roles.BOUND, roles.CHOOSE) else None)

    def _constant(self, operand: Any) -> Any:
        return self.kept(operand) if self.is_tensor(operand) else operand

    def note_call(self, name: str, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """As `note`, for a function or a method that takes its arguments as torch's do."""
        if name == "__setitem__":
            self.note_assignment(args[0], args[2])
        if not self.is_tensor(result):
            return
        role, is_reflected = roles.of(name)
        given = [*args, *kwargs.values()]
        if role in (MEAN, SUM):
            self.note(role, list(self._tensors(given))[:1], result, roles.axes_of(args, kwargs))
        elif role in roles.BINARY and len(given) > 1:
            self.note(role, given[1::-1] if is_reflected else given[:2], result)
        elif role == roles.CHOOSE and len(given) == 3:
            self.note(role, given[1:], result)
        else:
            operands = list(self._tensors(given))
            if role == roles.INDEX and any("bool" in str(each.dtype).lower() for each in operands[1:]):
                role = roles.SELECT
            self.note(role, operands[:1] if role == roles.SAME else operands, result)

    def _tensors(self, things: Iterable[Any]) -> Iterator[Tensor]:
        for thing in things:
            if self.is_tensor(thing):
                yield thing
            elif isinstance(thing, list | tuple):
                yield from filter(self.is_tensor, thing)


def _is_single(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape)


def _is_number(operand: Any) -> bool:
    return not len(getattr(operand, "shape", ()))


def _holds_items(operand: Any, known: _Known) -> bool:
    return known.source == _BATCH and not known.terms and bool(len(operand.shape))


def _scaled(term: Term, factor: Any = None, divisor: Any = None) -> Term:
    if divisor is None:
        return term._replace(factors=(*term.factors, factor))
    return term._replace(divisors=(*term.divisors, divisor))


def _with_count(term: Term, count: Count | None) -> Term:
    """Only a sum over a sum, or a mean over a mean, is a mean over items."""
    if count is None:
        return term
    return term._replace(over=count) if term.over is None and term.kind == count.reduction else Term(NONLINEAR)
