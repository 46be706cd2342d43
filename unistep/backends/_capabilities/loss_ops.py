"""Works out how a loss reduces its batch, from the operations of its forward pass.

To combine the losses of several batches (micro-batches, ranks, an epoch), one must know whether each is a sum or a
mean, and a mean over how many items. `LossAnalyzer` finds that out by abstract interpretation:

1. A backend's subclass, in its `loss_ops` module, intercepts each operation and calls `record` with its role from
   `op_roles`: a mean, a product, a reshape and so on.
2. `record` derives what the result is from what the operands are: a constant, a function of the weights alone,
   one value per item, or a sum of `ReducedTerm`s that have each reduced the batch. The default is per item.
3. `structure(loss)` returns the terms of the loss. `_steps/weighing.py` turns those into the batch's weight.

For example, `(losses * mask).sum() / mask.sum() + 0.1 * w.square().sum()` gives a `SUM` term whose denominator is
`mask.sum()`, and a `PENALTY` term. No tensor's value is read here, so the analysis also works while a graph is traced.
"""

from __future__ import annotations

import abc
import contextlib
import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from unistep.backends._interface.backend import Capability
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import op_roles as roles

# The kinds of term.
MEAN, SUM = roles.MEAN, roles.SUM
PENALTY = "weights"  # It depends on the weights alone, so it is the same for every batch.
OPAQUE = "opaque"  # It comes from an operation whose reduction is unknown, such as a custom kernel.
UNSEEN = "unseen"  # It comes from compiled code, whose operations were not intercepted.
NONLINEAR = "nonlinear"  # Such as the root of a mean. Its value for a batch does not follow from those of its parts.


class Denominator(NamedTuple):
    """A divisor that the forward pass has computed from the batch, such as `mask.sum().clamp(min=1)`."""

    value: Tensor
    unclamped: Tensor  # Before any clamp or epsilon that keeps it from zero.
    reduction: str  # `MEAN` or `SUM`.
    has_gradient: bool


class ReducedTerm(NamedTuple):
    """One summand of a loss: a reduction, times `factors`, over `divisors` and `denominator`."""

    kind: str
    shape: tuple[Any, ...] = ()  # Of the tensor that was reduced. In a graph a size can be a tensor.
    denominator: Denominator | None = None
    divisors: tuple[Any, ...] = ()  # Constants: numbers or scalar tensors.
    factors: tuple[Any, ...] = ()
    # The next three give the term's share of the loss. `value` is the reduction's result, which already includes the
    # first `folded[0]` divisors and `folded[1]` factors. The others, and `later_denominator`, were applied after it.
    value: Tensor | None = None
    later_denominator: Tensor | None = None
    folded: tuple[int, int] = (0, 0)
    items: Tensor | None = None  # The number of items, where the denominator is a sum of class or sample weights.


class LossStructure(NamedTuple):
    """The result of the analysis."""

    terms: tuple[ReducedTerm, ...]
    has_dynamic_shapes: bool  # Whether a shape in the pass depended on values, as after a boolean index.


# What a tensor depends on. A result has the highest source among its operands.
_CONSTANT, _WEIGHTS, _BATCH = range(3)


class _Inferred(NamedTuple):
    """What the analysis knows of one tensor."""

    source: int = _BATCH
    terms: tuple[ReducedTerm, ...] = ()  # Empty unless it has reduced the batch.
    total: tuple[Tensor, str] | None = None  # If it could be a denominator: the sum or mean behind it, and which.
    # Scaling that comes before the reduction, as in `(losses / n).sum()`.
    denominator: Denominator | None = None
    divisors: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()


_PER_ITEM, _A_CONSTANT, _FROM_WEIGHTS = _Inferred(), _Inferred(_CONSTANT), _Inferred(_WEIGHTS)
_NONLINEAR, _OPAQUE, _UNSEEN = (_Inferred(terms=(ReducedTerm(kind),)) for kind in (NONLINEAR, OPAQUE, UNSEEN))
_TERMS_BY_SOURCE = {_CONSTANT: (), _WEIGHTS: (ReducedTerm(PENALTY),), _BATCH: _OPAQUE.terms}  # Of a scalar summand.


class LossAnalyzer(abc.ABC):
    """Analyses one forward pass: run it inside `intercepting()`, then call `structure(loss)`.

    A backend implements the abstract methods. `arguments` are the leaves of the batch.
    """

    works_while_tracing: ClassVar[bool] = False  # Whether it also sees a pass that the backend's compiler traces.

    def __init__(self, arguments: Iterable[Any], weights: Callable[[], Sequence[Tensor]]) -> None:
        self._values: dict[int, tuple[weakref.ref[Tensor], _Inferred]] = {}
        self.has_dynamic_shapes = False
        for tensor in filter(self.is_tensor, arguments):
            self._set(tensor, _PER_ITEM if len(tensor.shape) else _A_CONSTANT)

    @abc.abstractmethod
    def intercepting(self) -> AbstractContextManager[object]:
        """A context in which each of the framework's operations is passed to a `record` method."""

    @abc.abstractmethod
    def is_tensor(self, thing: object) -> bool: ...

    @abc.abstractmethod
    def is_weight(self, tensor: Tensor) -> bool: ...

    @abc.abstractmethod
    def has_gradient(self, tensor: Tensor) -> bool: ...

    @classmethod
    def uncompiled(cls) -> AbstractContextManager[object]:
        """A context in which functions that the user has compiled run eagerly, so their operations can be seen."""
        return contextlib.nullcontext()

    def snapshot(self, scalar: Tensor) -> Tensor:
        """The scalar's present value, which a later in-place operation cannot change."""
        return scalar

    def has_custom_gradient(self, tensor: Tensor) -> bool:
        """Whether a custom function has produced it. Such a function may have divided what is summed afterwards."""
        return False

    def shape_of(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape)

    def structure(self, loss: Tensor) -> LossStructure:
        terms = _UNSEEN.terms if self._recorded(loss) is None else self._value_of(loss).terms
        if all(term.kind == PENALTY for term in terms):
            terms = _OPAQUE.terms
        elif len(terms) == 1:  # A term's value is needed only to split the loss among several terms.
            terms = (terms[0]._replace(value=None, later_denominator=None),)
        return LossStructure(terms, self.has_dynamic_shapes)

    def record_loss(
        self, result: Tensor, kind: str, shape: Sequence[Any], count: Tensor = None, items: Tensor = None
    ) -> None:
        """Record one of the framework's own losses as a single term. With `count`, it is a sum divided by that."""
        divided = None if count is None else Denominator(count, count, SUM, has_gradient=False)
        term = ReducedTerm(SUM if divided else kind, tuple(shape), divided, value=self.snapshot(result), items=items)
        self._set(result, _Inferred(terms=(term,)))

    def record(self, role: str, operands: Sequence[Any], result: Tensor, axes: Sequence[int] | None = None) -> None:
        """Record one operation. `operands` are tensors and numbers. `axes` are a reduction's, or None for all."""
        self.has_dynamic_shapes |= role == roles.SELECT
        known = [self._value_of(operand) for operand in operands]
        if role == roles.CONSTANT or (not known and _has_one_element(result)):
            found = _A_CONSTANT
        elif known and all(each.source != _BATCH for each in known):
            found = _Inferred(max(each.source for each in known))
        elif role in (roles.ADD, roles.SUBTRACT, roles.MULTIPLY) and self._are_weights_and_target(operands, known):
            found = _FROM_WEIGHTS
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

    def record_call(self, name: str, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        """As `record`, for a call of a function or a method whose arguments follow torch's conventions."""
        if name == "__setitem__":
            self.record_assignment(args[0], args[2])
        if not self.is_tensor(result):
            return
        role, is_reflected = roles.of(name)
        given = [*args, *kwargs.values()]
        if role in (MEAN, SUM):
            self.record(role, self._tensors(given)[:1], result, roles.axes_of(args, kwargs))
        elif role in roles.BINARY and len(given) > 1:
            self.record(role, given[1::-1] if is_reflected else given[:2], result)
        elif role == roles.CHOOSE and len(given) == 3:
            self.record(role, given[1:], result)
        else:
            operands = self._tensors(given)
            if role == roles.INDEX and any("bool" in str(each.dtype).lower() for each in operands[1:]):
                role = roles.SELECT
            self.record(role, operands[:1] if role == roles.SAME else operands, result)

    def record_nonlinear(self, result: Tensor) -> None:
        self._set(result, _NONLINEAR)

    def record_unseen(self, result: Tensor) -> None:
        """Record a result of code whose operations could not be intercepted."""
        self._set(result, _PER_ITEM if len(result.shape) else _UNSEEN)

    def is_per_item(self, tensor: Tensor) -> bool:
        """Whether it has a value per item and carries no scaling. Most operations on such a tensor need no record."""
        known = self._recorded(tensor) or _PER_ITEM
        return bool(len(tensor.shape)) and known is _PER_ITEM and not self.is_weight(tensor)

    def record_assignment(self, target: Tensor, value: Any) -> None:
        """Record `target[...] = value`, with which a loop may be collecting losses."""
        before, new = self._value_of(target), self._value_of(value)
        if new.terms and (before.terms or before.source == _CONSTANT):
            self._set(target, _Inferred(terms=before.terms + new.terms))
        elif new.source > before.source or new.source == _BATCH:
            self._set(target, _Inferred(new.source))

    def is_weight_penalty(self, operands: Sequence[Tensor]) -> bool:
        """Whether a loss between these tensors is the same for every batch."""
        known = [self._value_of(operand) for operand in operands]
        return all(each.source != _BATCH for each in known) or self._are_weights_and_target(operands, known)

    def _recorded(self, tensor: Tensor) -> _Inferred | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _set(self, tensor: Tensor, known: _Inferred) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), known

    def _value_of(self, operand: Any) -> _Inferred:
        if not self.is_tensor(operand):
            return _PER_ITEM if getattr(operand, "ndim", 0) else _A_CONSTANT
        if self.is_weight(operand):
            return _FROM_WEIGHTS
        if (known := self._recorded(operand)) is not None:
            is_bare_sum = any(map(_is_bare_sum, known.terms[-1:]))
            return _OPAQUE if is_bare_sum and self.has_custom_gradient(operand) else known
        if len(operand.shape):
            return _PER_ITEM
        return _UNSEEN if self.has_gradient(operand) else _A_CONSTANT

    def _are_weights_and_target(self, operands: Sequence[Any], known: Sequence[_Inferred]) -> bool:
        """Whether the operands are weights and a fixed tensor of the same shape, as in `weight - pretrained`."""
        if len(known) != 2 or _WEIGHTS not in (known[0].source, known[1].source):
            return False
        weights, other = operands if known[0].source == _WEIGHTS else reversed(operands)
        is_fixed = self.is_tensor(other) and self._recorded(other) is None and not self.has_gradient(other)
        return is_fixed and tuple(other.shape) == tuple(weights.shape)

    def _reduced(
        self, kind: str, operand: Tensor, known: _Inferred, result: Tensor, axes: Sequence[int] | None
    ) -> _Inferred:
        rank = len(operand.shape)
        if known.terms:
            return known if not rank else _Inferred(terms=self._reduced_again(kind, operand, known.terms))
        if len(result.shape) and axes is not None and 0 not in axes and -rank not in axes:
            return known if kind == SUM else _PER_ITEM
        # The first axis is taken to be the batch, so reducing it makes a term even if other axes remain.
        term = ReducedTerm(kind, self.shape_of(operand), None, known.divisors, known.factors)
        term = _divided_by(term, known.denominator)
        if not _has_one_element(result):
            return _Inferred(terms=(term,))
        term = term._replace(value=self.snapshot(result), folded=(len(known.divisors), len(known.factors)))
        return _Inferred(terms=(term,), total=(term.value, kind))

    def _reduced_again(self, kind: str, operand: Tensor, terms: Sequence[ReducedTerm]) -> tuple[ReducedTerm, ...]:
        """A reduction of stacked scalar losses, or of the axes that an earlier reduction has left."""
        if len(terms) > 1 and tuple(operand.shape) == (len(terms),):
            return tuple(_scaled(term, divisor=len(terms)) if kind == MEAN else term for term in terms)
        if _has_one_element(operand) and all(term.value is not None for term in terms):
            return tuple(terms)
        # `losses.sum(0).mean()` is a sum over the batch, or a mean over it if time comes first.
        if kind == MEAN and any(map(_is_bare_sum, terms)):
            return _NONLINEAR.terms
        return tuple(terms)

    def _added(self, operands: Sequence[Any], known: Sequence[_Inferred], subtracts: bool) -> _Inferred:
        pairs = list(zip(operands, known, strict=True))
        if not any(each.terms for each in known) or any(_is_per_item(*pair) for pair in pairs):
            return _PER_ITEM
        terms: list[ReducedTerm] = []
        for index, each in enumerate(known):
            own = each.terms or _TERMS_BY_SOURCE[each.source]
            terms += [_scaled(term, factor=-1) for term in own] if subtracts and index else own
        # `count + 1e-6` is still a count, with an epsilon against zero. `count + 1` is not.
        is_shifted = any(isinstance(operand, numbers.Real) and abs(float(operand)) > 1e-3 for operand in operands)
        total = next((each.total for each in known if each.total and not is_shifted), None)
        return _Inferred(terms=tuple(terms), total=total)

    def _multiplied(self, operands: Sequence[Any], known: Sequence[_Inferred]) -> _Inferred:
        if len(known) < 2:
            return known[0]
        if not known[0].terms:
            operands, known = operands[::-1], known[::-1]
        (first, second), (left, right) = operands, known
        if not left.terms:
            scalars = [x for x, each in zip(operands, known, strict=True) if each.source == _CONSTANT and _is_scalar(x)]
            factors = (*left.factors, *right.factors, *map(self._constant, scalars))
            denominator, divisors = left.denominator or right.denominator, left.divisors + right.divisors
            return _Inferred(denominator=denominator, divisors=divisors, factors=factors)
        if right.source != _BATCH:
            if isinstance(second, numbers.Real) and not second:
                return _A_CONSTANT  # As in `0 * output.sum()`, which only ties the output into the graph.
            if not _is_scalar(second):
                return _without_values(left.terms)
            factor = self._constant(second)
            return left._replace(terms=tuple(_scaled(term, factor=factor) for term in left.terms))
        if _is_per_item(second, right):
            is_stack = len(left.terms) > 1 and tuple(first.shape) == tuple(second.shape) == (len(left.terms),)
            return _without_values(left.terms) if is_stack else _PER_ITEM
        if right.denominator is not None:  # As in `total * (1 / count)`.
            return _without_values(_divided_by(term, right.denominator) for term in left.terms)
        return _NONLINEAR

    def _divided(self, first: Any, second: Any, left: _Inferred, right: _Inferred) -> _Inferred:
        if right.source != _BATCH:
            if not _is_scalar(second) or right.source == _WEIGHTS:
                return _without_values(left.terms)
            divisor = self._constant(second)
            if not left.terms:
                return left._replace(divisors=(*left.divisors, divisor))
            return left._replace(terms=tuple(_scaled(term, divisor=divisor) for term in left.terms))
        if _is_per_item(second, right) or (_is_per_item(first, left) and right.total is None):
            return _PER_ITEM
        if right.total is None:
            return _NONLINEAR
        count = Denominator(self.snapshot(second), *right.total, self.has_gradient(second))
        if not left.terms and left.source == _BATCH and _is_scalar(first):
            return _Inferred(terms=(_divided_by(ReducedTerm(SUM), count),))
        if not left.terms:
            return _Inferred(denominator=count)
        terms = (_divided_by(term, count)._replace(later_denominator=count.value) for term in left.terms)
        return _Inferred(terms=tuple(terms))

    def _other(self, role: str, operands: Sequence[Any], known: Sequence[_Inferred], result: Tensor) -> _Inferred:
        with_terms = [each for each in known if each.terms]
        if role == roles.IRREGULAR and not len(result.shape):
            return _NONLINEAR
        if role in (roles.SAME, roles.NEGATE) and not with_terms:
            return known[0]
        if not with_terms or any(_is_per_item(*pair) for pair in zip(operands, known, strict=True)):
            return _PER_ITEM
        operand = next(operand for operand, each in zip(operands, known, strict=True) if each.terms)
        if role in (roles.INDEX, roles.SELECT):
            return known[0] if _has_one_element(operand) else _PER_ITEM
        if not (_has_one_element(result) if _has_one_element(operand) else len(result.shape) <= len(operand.shape)):
            return _PER_ITEM
        if role == roles.NEGATE:
            return _Inferred(terms=tuple(_scaled(term, factor=-1) for term in known[0].terms))
        if role == roles.SAME or (role == roles.CHOOSE and len(with_terms) == 1):
            return with_terms[0]
        if len(result.shape) and any(each.source == _WEIGHTS for each in known):
            return _PER_ITEM  # A layer that follows pooling over time: the mean was not the loss's.
        return _NONLINEAR._replace(total=with_terms[0].total if role in (roles.BOUND, roles.CHOOSE) else None)

    def _constant(self, operand: Any) -> Any:
        return self.snapshot(operand) if self.is_tensor(operand) else operand

    def _tensors(self, things: Iterable[Any]) -> list[Tensor]:
        items = (item for thing in things for item in (thing if isinstance(thing, list | tuple) else [thing]))
        return list(filter(self.is_tensor, items))


LOSS_OPS = Capability[type[LossAnalyzer]]("analyse a loss")


def _has_one_element(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape)


def _is_scalar(operand: Any) -> bool:
    return not len(getattr(operand, "shape", ()))


def _is_per_item(operand: Any, known: _Inferred) -> bool:
    return known.source == _BATCH and not known.terms and bool(len(operand.shape))


def _is_bare_sum(term: ReducedTerm) -> bool:
    return term.kind == SUM and not (term.denominator or term.divisors)


def _without_values(terms: Iterable[ReducedTerm]) -> _Inferred:
    """For terms whose shares of the loss are unknown."""
    return _Inferred(terms=tuple(term._replace(value=None) for term in terms))


def _scaled(term: ReducedTerm, factor: Any = None, divisor: Any = None) -> ReducedTerm:
    if divisor is None:
        return term._replace(factors=(*term.factors, factor))
    return term._replace(divisors=(*term.divisors, divisor))


def _divided_by(term: ReducedTerm, count: Denominator | None) -> ReducedTerm:
    """A sum over a sum, or a mean over a mean, is a weighted mean of the items. Any other ratio is nonlinear."""
    if count is None:
        return term
    is_weighted_mean = term.denominator is None and term.kind == count.reduction
    return term._replace(denominator=count) if is_weighted_mean else ReducedTerm(NONLINEAR)
