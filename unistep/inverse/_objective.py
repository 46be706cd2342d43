"""The value and the gradient of the sum of all terms, over all sub-batches, devices and ranks."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._batch_weight import BatchWeight, Call
from unistep._batches import as_tensors
from unistep._steps import weighing
from unistep._steps.weighing import Weigher
from unistep._utils.errors import (
    InvalidTypeError,
    InvalidValueError,
    NonFiniteError,
    UnistepError,
    some,
    type_name,
    warn,
)
from unistep._utils.trees import map_leaves
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.tensors import Array, Tensor
from unistep.inverse._stopping import StopRequests
from unistep.inverse._terms import LossTerm, TermRegistry
from unistep.inverse._unknowns import SearchSpace, Unknowns

_EPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
LOSS_ULPS = 64  # The rounding error to allow for in a loss, in units of its last place.


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """One evaluation of the loss. Only `aux` differs between ranks. Its arrays are never written to."""

    x: Array  # The free entries.
    loss: float
    gradient: Array
    norm: float  # Of `x`.
    gradient_norm: float
    values: Array  # Each term's, before its weight.
    rounding: float  # The rounding error of `loss`: one unit in the last place of each of its parts.
    aux: dict[str, Any]
    nonfinite: str  # What is not finite, in words. Empty if everything is finite.


def dot(a: Array, b: Array) -> float:
    # Not through BLAS, whose threads would go on spinning on the cores that the framework needs next.
    return float(np.einsum("i,i", a, b))


class TermResult(NamedTuple):
    """The result of one term on one sub-batch. It holds no graph."""

    loss: Tensor
    aux: Any
    grads: Gradients
    weight: BatchWeight | None  # If it was asked for.


class DeviceReplica:
    """`x` on one device, where it differentiates terms. With no device named, each tensor stays where `x0` has it."""

    def __init__(self, unknowns: Unknowns, device: str) -> None:
        self._unknowns, self._backend, self._device = unknowns, unknowns.backend, device
        self._copy = unknowns.trainable_copy(device) if unknowns.network_indices else None
        self._tensors: list[Tensor] = self._copy.tensors if self._copy else []
        self.weight_count: int | None = self._count_weights()  # None turns its check off.

    def load(self, vector: Array) -> None:
        if self._copy:
            self._unknowns.write(self._copy, vector)
            return
        self._tensors = [self._unknowns.tensor(leaf, vector, self._device) for leaf in self._unknowns.leaves]
        for tensor in self._tensors:
            if isinstance(tensor, np.ndarray):
                tensor.flags.writeable = False  # The next term gets the same one.

    def check_unwritten(self, vector: Array) -> None:
        """Raise unless `x` still equals the loaded `vector`. Autodiff does not notice a write under no_grad."""
        for leaf, tensor in zip(self._unknowns.leaves, self._tensors, strict=True):
            with np.errstate(over="ignore"):
                found, given = self._backend.tensors.read_on_host(tensor), leaf.view(vector).astype(leaf.dtype)
            if not (np.array_equal(found, given) or np.array_equal(found, given, equal_nan=True)):
                raise InvalidValueError(
                    f"A term changed {leaf.name!r} in place, so its loss belongs to another point than the search's. "
                    "Work on a copy, and use bounds in place of a clamp."
                )

    def differentiate(self, term: LossTerm, label: str, batch: Sequence[Any], *, weighs: bool = False) -> TermResult:
        """`batch` is the arguments after `x`. With `weighs`, the result says what the loss is a mean over."""
        backend, unknowns = self._backend, self._unknowns
        probe = weighing.LossProbe(backend) if weighs else None

        def forward(*inputs: Tensor) -> Any:
            output = term.fn(unknowns.nest(items or inputs), *batch)
            return output if backend.has_autodiff else self._with_listed_gradients(label, output)

        def split(output: Any) -> tuple[Tensor, Any]:
            if term.has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise InvalidTypeError(f"{label} has has_aux=True, so it must give (loss, aux): {type_name(output)}.")
            loss, aux = output if term.has_aux else (output, None)
            if isinstance(loss, int | float) and not backend.tensors.owns(loss):
                raise InvalidTypeError(f"{label} gave a Python number, which does not depend on x. Return the tensor.")
            try:
                _networks.check_loss(backend, loss)
            except UnistepError as error:
                raise type(error)(f"{label}: {error}") from None
            return loss, (aux, probe.structure(loss) if probe else None)

        with contextlib.ExitStack() as stack:
            stack.enter_context(unknowns.copier.running_on(self._device or unknowns.leaves[0].device))
            if batch:
                batch = as_tensors(backend.tensors, batch, lambda: self._tensors)
            # In training mode dropout would give another loss at each call. `differentiate` turns gradients back on.
            items = [
                stack.enter_context(backend.predicting(item)) if backend.is_module(item) else item
                for item in (self._copy.items if self._copy else ())
            ]
            probed = probe.wrap(forward, batch, lambda: self._tensors) if probe else forward
            problem = Problem(probed, split, [] if self._copy else self._tensors, lambda: self._tensors)
            loss, (aux, structure), grads = backend.differentiate(problem)
        if self._copy and self.weight_count is not None and self.weight_count != self._count_weights():
            raise InvalidValueError("A term made or froze weights of the network. Build x0 first, by calling it once.")
        tensors = backend.tensors
        weight = Weigher(tensors, term.fn, "mean", None).weigh(Call(batch, {}), structure, None) if weighs else None
        aux = map_leaves(self._snapshot, aux) if term.has_aux else None
        return TermResult(tensors.detach(loss), aux, grads, weight)

    def _snapshot(self, value: Any) -> Any:
        """A tensor in `aux` may be a view of a weight, which the next trial point overwrites."""
        tensors = self._backend.tensors
        if not tensors.owns(value) or isinstance(value, np.generic):
            return value
        return tensors.detach(value) if tensors.sparse.is_sparse(value) else tensors.snapshot(value)

    def _count_weights(self) -> int:
        items = self._copy.items if self._copy else []
        return sum(len(self._backend.trainable(item)) for item in items if self._backend.is_module(item))

    def _with_listed_gradients(self, label: str, output: Any) -> tuple[Any, Gradients]:
        """On NumPy, where a term returns its own gradient, turn that into one array for each leaf."""
        if not (isinstance(output, tuple) and len(output) == 2):
            raise InvalidTypeError(
                f"{label} gave a {type_name(output)}. x0 is NumPy's, which has no autodiff, so a term must give "
                "(loss, gradient), or ((loss, aux), gradient) with has_aux=True. For autodiff, make x0 a tensor."
            )
        leaves, given = self._unknowns.leaves, output[1]
        is_listed = isinstance(given, list) and len(given) == len(leaves) == 1
        if is_listed and np.shape(given[0]) == leaves[0].shape:  # As a step takes it.
            parts = {leaves[0].name: given[0]}
        else:
            pairs = self._unknowns.match(f"{label}: its gradient", given)
            if len(parts := {leaf.name: part for leaf, part in pairs}) < len(pairs):
                raise InvalidValueError(
                    f"{label} gave two gradients for a weight that networks share. Give their sum once."
                )
        tensors = self._backend.tensors
        parts = {name: tensors.detach(p) if tensors.owns(p) else np.asarray(p) for name, p in parts.items()}
        grads = [parts.get(leaf.name) for leaf in leaves]
        for leaf, grad in zip(leaves, grads, strict=True):
            if grad is not None and (grad.shape != leaf.shape or grad.dtype.kind not in "iuf" + "c" * leaf.is_complex):
                raise InvalidValueError(
                    f"{label} gave a {grad.dtype} gradient of shape {grad.shape} for {leaf.name!r}, which is "
                    f"{leaf.dtype} of shape {leaf.shape}."
                )
        return output[0], grads


class _Totals:
    """An evaluation's sums, as views of one buffer for a single all-reduce. `gradient` starts uninitialized."""

    def __init__(self, unknowns: Unknowns, terms: int, buffer: Array | None = None) -> None:
        sizes = (unknowns.size, terms, terms, terms, len(unknowns.leaves), 1)
        if buffer is None:
            buffer = np.empty(sum(sizes))
            buffer[unknowns.size :] = 0
        self.buffer = buffer
        parts = (self.buffer[a:b] for a, b in itertools.pairwise((0, *itertools.accumulate(sizes))))
        self.gradient, self.values, self.bad_gradients, self.dependent_terms, self.used_leaves, self.rounding = parts


class TotalLoss:
    """Evaluates the weighted sum of the terms and its gradient. All ranks call its methods together."""

    def __init__(
        self, unknowns: Unknowns, space: SearchSpace, registry: TermRegistry, stops: StopRequests, devices: Any
    ) -> None:
        self.unknowns, self.space, self.registry, self.stops = unknowns, space, registry, stops
        with stops.together():
            self._devices = _assign_devices(unknowns, [term for _, term in registry.terms], devices)
            self._replicas = {device: DeviceReplica(unknowns, device) for device in dict.fromkeys(self._devices)}
        self._factors: list[list[float]] | None = None  # On each term's sub-batches, for this round.
        self._count = 0  # Of evaluations.
        self._eps: dict[int, float] = {}

    def evaluate(self, x: Array) -> Point:
        registry, aux = self.registry, dict[str, Any]()
        if not (math.isfinite(norm := math.sqrt(dot(x, x))) or np.isfinite(x).all()):
            values = np.full(len(registry.names), np.nan)
            return Point(x, math.nan, x, norm, norm, values, 0.0, aux, "the search's own arithmetic overflowed")
        totals, vector = _Totals(self.unknowns, len(registry.names)), self.space.whole(x)
        self._count += 1
        if self._factors is None:
            self._factors = self._batch_factors(vector)
        with self.stops.together():
            for row, term, share, result in self._term_results(vector, self._factors):
                self._add(totals, row, share, result)
                if term.has_aux and term.batches is None:
                    aux[registry.names[row]] = result.aux
                elif term.has_aux:
                    aux.setdefault(registry.names[row], []).append(result.aux)
                del result
            for leaf, used in zip(self.unknowns.leaves, totals.used_leaves, strict=True):
                if not used:
                    totals.gradient[leaf.span] = 0
            # This costs a copy from the device, so it runs early on, and then only occasionally.
            for replica in self._replicas.values() if self._count in (1, 2, 4, 8) or self._count % 16 == 0 else ():
                replica.check_unwritten(vector)
        if self.stops.group.size > 1:
            totals = _Totals(self.unknowns, len(registry.names), self.stops.group.all_reduce_buffer(totals.buffer))
        gradient = totals.gradient[self.space.free]
        pairs = zip(registry.weights.tolist(), totals.values.tolist(), strict=True)
        loss = sum(weight * value for weight, value in pairs if weight)
        gradient_norm = math.sqrt(dot(gradient, gradient))
        is_finite = math.isfinite(loss) and (math.isfinite(gradient_norm) or np.isfinite(gradient).all())
        nonfinite = "" if is_finite else self._what_is_not_finite(totals)
        if self._count == 1:
            self._check_start(totals, nonfinite)
        rounding = float(totals.rounding[0])
        return Point(x, loss, gradient, norm, gradient_norm, totals.values.copy(), rounding, aux, nonfinite)

    def refresh(self, x: Array) -> None:
        with self.stops.together():
            for _, term in self.registry.terms:
                if term.refresh is not None:
                    term.refresh(self.space.values(x))
        self._factors = None

    def _batch_factors(self, vector: Array) -> list[list[float]]:
        unloaded = dict(self._replicas)

        def weigh(number: int, batch: Any) -> BatchWeight:
            (row, term), device = self.registry.terms[number], self._devices[number]
            if unloaded.pop(device, None):
                self._replicas[device].load(vector)
            weight = self._replicas[device].differentiate(term, self._label(row), (batch,), weighs=True).weight
            assert weight is not None
            return weight

        backend = self.unknowns.backend
        return self.registry.batch_factors(backend.tensors, weigh if weighing.analyzer_class(backend) else None)

    def _label(self, row: int) -> str:
        return f"The term {self.registry.names[row]!r}"

    def _term_results(
        self, vector: Array, factors: list[list[float]]
    ) -> Iterator[tuple[int, LossTerm, float, TermResult]]:
        """Reading a result waits for its device, so results are yielded a few passes late to keep all devices busy."""
        for replica in self._replicas.values():
            replica.load(vector)
        waiting: collections.deque[tuple[int, LossTerm, float, TermResult]] = collections.deque()
        for (row, term), device, shares in zip(self.registry.terms, self._devices, factors, strict=True):
            label = self._label(row)
            if term.batches is not None and len(term.batches) != len(shares):
                raise InvalidValueError(f"{label} changed its number of batches within a round. Do that in refresh.")
            for index, share in enumerate(shares):
                if self.stops.interrupted:
                    return
                if share:  # The mean of an empty batch is NaN.
                    batch = () if term.batches is None else (term.batches[index],)
                    waiting.append((row, term, share, self._replicas[device].differentiate(term, label, batch)))
                if len(waiting) == len(self._replicas):
                    yield waiting.popleft()
        yield from waiting

    def _add(self, totals: _Totals, row: int, share: float, result: TermResult) -> None:
        unknowns, tensors = self.unknowns, self.unknowns.backend.tensors
        value, factor = tensors.read_on_host(result.loss).item(), share * self.registry.weights[row]
        with np.errstate(all="ignore"):
            totals.values[row] += share * value
            if not factor:
                return
            if row not in self._eps:  # A loss can have a coarser type than x.
                self._eps[row] = max(unknowns.eps, _EPS[tensors.describe(result.loss).dtype])
            totals.rounding[0] += abs(factor * value) * self._eps[row]
            for number, (leaf, grad) in enumerate(zip(unknowns.leaves, result.grads, strict=True)):
                if grad is None:
                    continue
                # Every framework gives d/dRe + i d/dIm for a complex tensor, which is the gradient of its pairs.
                array = tensors.to_numpy(grad) if tensors.sparse.is_sparse(grad) else tensors.read_on_host(grad)
                total = leaf.view(totals.gradient)
                if totals.used_leaves[number]:
                    total += array if factor == 1 else np.multiply(array, factor, dtype=total.dtype)
                elif factor == 1:
                    total[...] = array
                else:
                    np.multiply(array, factor, total, dtype=total.dtype)
                totals.dependent_terms[row] = totals.used_leaves[number] = 1
                if not np.isfinite(array).all():
                    alone = np.zeros(unknowns.size)
                    leaf.view(alone)[...] = array
                    totals.bad_gradients[row] += not np.isfinite(alone[self.space.free]).all()

    def _what_is_not_finite(self, totals: _Totals) -> str:
        registry = self.registry
        rows = zip(registry.names, registry.weights, totals.values, totals.bad_gradients, strict=True)
        for name, weight, value, bad in rows:
            if weight and not np.isfinite(value):
                return f"the term {name!r} is {value}"
            if bad:
                return f"the gradient of the term {name!r} is not finite"
        return "the sum of the terms is beyond the range of float64"

    def _check_start(self, totals: _Totals, nonfinite: str) -> None:
        registry = self.registry
        if nonfinite:
            raise NonFiniteError(
                f"At x0, {nonfinite}. Start from another point, and look for a root, a logarithm or a division at 0."
            )
        for name, weight, depends in zip(registry.names, registry.weights, totals.dependent_terms, strict=True):
            if weight and not depends:
                raise InvalidValueError(
                    f"The term {name!r} does not depend on x. It must use its argument, which is a copy of x0, and not "
                    "x0 itself. Look also for a detach, a stop_gradient, a trip through NumPy or an argmax."
                )
        is_free = np.zeros(self.unknowns.size, bool)
        is_free[self.space.free] = True
        leaves = zip(self.unknowns.leaves, totals.used_leaves, strict=True)
        if unused := [leaf.name for leaf, used in leaves if not used and is_free[leaf.span].any()]:
            warn(f"No term depends on {some(unused)} in x0. If that is meant, freeze or mask it.")
        for replica in self._replicas.values():
            replica.weight_count = None  # Every term has run, so no more weights will appear, and counting is slow.


def _assign_devices(unknowns: Unknowns, terms: Sequence[LossTerm], devices: Any) -> list[str]:
    """Each term's device. Those without their own take `devices` in turn."""

    def named(label: str, device: object) -> str:
        try:
            return unknowns.copier.parse_device(device)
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
