"""The value and the gradient of the sum of all terms, over all sub-batches, devices and ranks."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unistep._batch_weight import BatchWeight
from unistep._steps import weighing
from unistep._utils.errors import InvalidTypeError, InvalidValueError, NonFiniteError, some, type_name, warn
from unistep.backends._interface.tensors import Array
from unistep.inverse._ledger import Ledger
from unistep.inverse._passes import Pass, Replica
from unistep.inverse._space import Space
from unistep.inverse._team import Team
from unistep.inverse._terms import LossTerm
from unistep.inverse._unknowns import Unknowns

_EPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """An evaluation. Only `aux` differs between ranks. Its arrays are never written."""

    x: Array  # The entries that may move.
    loss: float
    gradient: Array
    length: float  # The norm of `x`.
    steepness: float  # The norm of `gradient`.
    values: Array  # Each term's, before its weight.
    rounding: float  # The sum of the last places of the parts of `loss`.
    aux: dict[str, Any]
    defect: str  # What is not finite. Empty if all is.


def dot(a: Array, b: Array) -> float:
    # Not through BLAS, whose threads would go on spinning on the cores that the framework needs next.
    return float(np.einsum("i,i", a, b))


class _Sums:
    """Views of one buffer, which the ranks add in one call. A leaf's gradient starts unwritten."""

    def __init__(self, unknowns: Unknowns, terms: int, buffer: Array | None = None) -> None:
        sizes = (unknowns.size, terms, terms, terms, len(unknowns.leaves), 1)
        if buffer is None:
            buffer = np.empty(sum(sizes))
            buffer[unknowns.size :] = 0
        self.buffer = buffer
        parts = (self.buffer[a:b] for a, b in itertools.pairwise((0, *itertools.accumulate(sizes))))
        self.gradient, self.values, self.bad_gradients, self.dependent_terms, self.used_leaves, self.rounding = parts


class Objective:
    def __init__(self, unknowns: Unknowns, space: Space, ledger: Ledger, team: Team, devices: Any) -> None:
        self.unknowns, self.space, self.ledger, self._team = unknowns, space, ledger, team
        with team.together():
            self._devices = _dealt(unknowns, [term for _, term in ledger.terms], devices)
            self._replicas = {device: Replica(unknowns, device) for device in dict.fromkeys(self._devices)}
        self._shares: list[list[float]] | None = None  # Found at the start of each round.
        self._count = 0  # Of evaluations.
        self._eps: dict[int, float] = {}

    def evaluate(self, x: Array) -> Point:
        ledger, aux = self.ledger, dict[str, Any]()
        if not (math.isfinite(length := math.sqrt(dot(x, x))) or np.isfinite(x).all()):
            values = np.full(len(ledger.names), np.nan)
            return Point(x, math.nan, x, length, length, values, 0.0, aux, "the search's own arithmetic overflowed")
        sums, vector = _Sums(self.unknowns, len(ledger.names)), self.space.whole(x)
        self._count += 1
        if self._shares is None:
            self._shares = self._shares_at(vector)
        with self._team.together():
            for row, term, share, done in self._passes(vector, self._shares):
                self._add(sums, row, share, done)
                if term.has_aux and term.batches is None:
                    aux[ledger.names[row]] = done.aux
                elif term.has_aux:
                    aux.setdefault(ledger.names[row], []).append(done.aux)
                del done
            for leaf, used in zip(self.unknowns.leaves, sums.used_leaves, strict=True):
                if not used:
                    sums.gradient[leaf.place] = 0
            # It costs a copy from the device, so it is done early and then now and again.
            for replica in self._replicas.values() if self._count in (1, 2, 4, 8) or self._count % 16 == 0 else ():
                replica.check_unwritten(vector)
        if self._team.size > 1:
            sums = _Sums(self.unknowns, len(ledger.names), self._team.sum(sums.buffer))
        gradient = sums.gradient[self.space.free]
        pairs = zip(ledger.weights.tolist(), sums.values.tolist(), strict=True)
        loss = sum(weight * value for weight, value in pairs if weight)
        steepness = math.sqrt(dot(gradient, gradient))
        is_finite = math.isfinite(loss) and (math.isfinite(steepness) or np.isfinite(gradient).all())
        defect = "" if is_finite else self._defect(sums)
        if self._count == 1:
            self._check_start(sums, defect)
        return Point(x, loss, gradient, length, steepness, sums.values.copy(), float(sums.rounding[0]), aux, defect)

    def refresh(self, x: Array) -> None:
        with self._team.together():
            for _, term in self.ledger.terms:
                if term.refresh is not None:
                    term.refresh(self.unknowns.values(self.space.whole(x)))
        self._shares = None

    def _shares_at(self, vector: Array) -> list[list[float]]:
        unmoved = dict(self._replicas)

        def weigh(number: int, batch: Any) -> BatchWeight:
            (row, term), device = self.ledger.terms[number], self._devices[number]
            if unmoved.pop(device, None):
                self._replicas[device].move_to(vector)
            weight = self._replicas[device].differentiate(term, self._label(row), (batch,), weighs=True).weight
            assert weight is not None
            return weight

        backend = self.unknowns.backend
        return self.ledger.shares(backend.tensors, weigh if weighing.analyzer_class(backend) else None)

    def _label(self, row: int) -> str:
        return f"The term {self.ledger.names[row]!r}"

    def _passes(self, vector: Array, all_shares: list[list[float]]) -> Iterator[tuple[int, LossTerm, float, Pass]]:
        """Reading a result waits for its device. So that the others work meanwhile, results come a few passes late."""
        for replica in self._replicas.values():
            replica.move_to(vector)
        waiting: collections.deque[tuple[int, LossTerm, float, Pass]] = collections.deque()
        for (row, term), device, shares in zip(self.ledger.terms, self._devices, all_shares, strict=True):
            label = self._label(row)
            if term.batches is not None and len(term.batches) != len(shares):
                raise InvalidValueError(f"{label} changed its number of batches within a round. Do that in refresh.")
            for index, share in enumerate(shares):
                if self._team.interrupted:
                    return
                if share:  # The mean of an empty batch is NaN.
                    batch = () if term.batches is None else (term.batches[index],)
                    waiting.append((row, term, share, self._replicas[device].differentiate(term, label, batch)))
                if len(waiting) == len(self._replicas):
                    yield waiting.popleft()
        yield from waiting

    def _add(self, sums: _Sums, row: int, share: float, done: Pass) -> None:
        unknowns, tensors = self.unknowns, self.unknowns.backend.tensors
        value, factor = tensors.read_on_host(done.loss).item(), share * self.ledger.weights[row]
        with np.errstate(all="ignore"):
            sums.values[row] += share * value
            if not factor:
                return
            if row not in self._eps:  # A loss can be coarser than x.
                self._eps[row] = max(unknowns.eps, _EPS[tensors.describe(done.loss).dtype])
            sums.rounding[0] += abs(factor * value) * self._eps[row]
            for number, (leaf, grad) in enumerate(zip(unknowns.leaves, done.grads, strict=True)):
                if grad is None:
                    continue
                # Every framework gives d/dRe + i d/dIm for a complex tensor, which is the gradient of its pairs.
                array = tensors.to_numpy(grad) if tensors.sparse.is_sparse(grad) else tensors.read_on_host(grad)
                total = leaf.within(sums.gradient)
                if sums.used_leaves[number]:
                    total += array if factor == 1 else np.multiply(array, factor, dtype=total.dtype)
                elif factor == 1:
                    total[...] = array
                else:
                    np.multiply(array, factor, total, dtype=total.dtype)
                sums.dependent_terms[row] = sums.used_leaves[number] = 1
                if not np.isfinite(array).all():
                    alone = np.zeros(unknowns.size)
                    leaf.within(alone)[...] = array
                    sums.bad_gradients[row] += not np.isfinite(alone[self.space.free]).all()

    def _defect(self, sums: _Sums) -> str:
        ledger = self.ledger
        for name, weight, value, bad in zip(ledger.names, ledger.weights, sums.values, sums.bad_gradients, strict=True):
            if weight and not np.isfinite(value):
                return f"the term {name!r} is {value}"
            if bad:
                return f"the gradient of the term {name!r} is not finite"
        return "the sum of the terms is beyond the range of float64"

    def _check_start(self, sums: _Sums, defect: str) -> None:
        ledger = self.ledger
        if defect:
            raise NonFiniteError(
                f"At x0, {defect}. Start from another point, and look for a root, a logarithm or a division at 0."
            )
        for name, weight, depends in zip(ledger.names, ledger.weights, sums.dependent_terms, strict=True):
            if weight and not depends:
                raise InvalidValueError(
                    f"The term {name!r} does not depend on x. It must use its argument, which is a copy of x0, and not "
                    "x0 itself. Look also for a detach, a stop_gradient, a trip through NumPy or an argmax."
                )
        if unused := [leaf.name for leaf, used in zip(self.unknowns.leaves, sums.used_leaves, strict=True) if not used]:
            is_free = np.zeros(self.unknowns.size, bool)
            is_free[self.space.free] = True
            if unused := [
                leaf.name for leaf in self.unknowns.leaves if leaf.name in unused and is_free[leaf.place].any()
            ]:
                warn(f"No term depends on {some(unused)} in x0. If that is meant, freeze or mask it.")
        for replica in self._replicas.values():
            replica.settle()


def _dealt(unknowns: Unknowns, terms: Sequence[LossTerm], devices: Any) -> list[str]:
    """Each term's device. Those without their own take `devices` in turn."""

    def named(label: str, device: object) -> str:
        try:
            return unknowns.copies.parse_device(device)
        except Exception as error:  # Each framework has its own kinds.
            raise InvalidValueError(f"{label} {device!r} cannot be used. {error}") from error

    if devices is not None:
        if not isinstance(devices, list | tuple):
            raise InvalidTypeError(f"devices must be a list of devices, not {type_name(devices)}.")
        if not devices:
            raise InvalidValueError("devices is empty. Name some, or leave it out.")
        if terms and all(term.device is not None for term in terms):
            raise InvalidValueError("Every term has a device of its own, so devices cannot take effect.")
    turns = itertools.cycle([named("In devices,", device) for device in devices] if devices else [""])
    return [next(turns) if term.device is None else named("A term's device", term.device) for term in terms]
