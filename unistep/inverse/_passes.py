"""One term or sub-batch, differentiated on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._batch_weight import BatchWeight, Call
from unistep._batches import as_tensors
from unistep._steps import weighing
from unistep._steps.weighing import Weigher
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnistepError, type_name
from unistep._utils.trees import map_leaves
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.tensors import Array, Tensor
from unistep.inverse._terms import LossTerm
from unistep.inverse._unknowns import Unknowns


class Pass(NamedTuple):
    """It holds no graph."""

    loss: Tensor
    aux: Any
    grads: Gradients
    weight: BatchWeight | None  # If it was asked for.


class Replica:
    """`x` on one device. An empty name leaves each tensor where `x0` has it."""

    def __init__(self, unknowns: Unknowns, device: str) -> None:
        self._unknowns, self._backend, self._device = unknowns, unknowns.backend, device
        self._copy = unknowns.working_copy(device) if unknowns.has_networks else None
        self._tensors: list[Tensor] = self._copy.tensors if self._copy else []
        self._weight_count: int | None = self._count_weights()

    def move_to(self, vector: Array) -> None:
        if self._copy:
            self._unknowns.write(self._copy, vector)
            return
        self._tensors = [self._unknowns.tensor(leaf, vector, self._device) for leaf in self._unknowns.leaves]
        for tensor in self._tensors:
            if isinstance(tensor, np.ndarray):
                tensor.flags.writeable = False  # The next term gets the same one.

    def check_unwritten(self, vector: Array) -> None:
        """`vector` is where it was moved to. Autodiff does not notice a write under `no_grad`."""
        for leaf, tensor in zip(self._unknowns.leaves, self._tensors, strict=True):
            with np.errstate(over="ignore"):
                found, given = self._backend.tensors.read_on_host(tensor), leaf.within(vector).astype(leaf.dtype)
            if not (np.array_equal(found, given) or np.array_equal(found, given, equal_nan=True)):
                raise InvalidValueError(
                    f"A term changed {leaf.name!r} in place, so its loss belongs to another point than the search's. "
                    "Work on a copy, and use bounds in place of a clamp."
                )

    def differentiate(self, term: LossTerm, label: str, batch: Sequence[Any], *, weighs: bool = False) -> Pass:
        """`batch` is the arguments after `x`. With `weighs`, the loss is asked what it is a mean over."""
        backend, unknowns = self._backend, self._unknowns
        watch = weighing.Watch(backend) if weighs else None

        def forward(*inputs: Tensor) -> Any:
            output = term.fn(unknowns.nest(things or inputs), *batch)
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
            return loss, (aux, watch.reading(loss) if watch else None)

        with contextlib.ExitStack() as stack:
            stack.enter_context(unknowns.copies.running_on(self._device or unknowns.leaves[0].device))
            if batch:
                batch = as_tensors(backend.tensors, batch, lambda: self._tensors)
            # In training mode dropout would give another loss at each call. `differentiate` turns gradients back on.
            things = [
                stack.enter_context(backend.predicting(thing)) if backend.is_module(thing) else thing
                for thing in (self._copy.things if self._copy else ())
            ]
            watched = watch.around(forward, batch, lambda: self._tensors) if watch else forward
            problem = Problem(watched, split, [] if self._copy else self._tensors, lambda: self._tensors)
            loss, (aux, reading), grads = backend.differentiate(problem)
        self._check_built()
        weight = None
        if weighs:
            weight = Weigher(backend.tensors, term.fn, "mean", None).weigh(Call(batch, {}), reading, None)
        return Pass(backend.tensors.detach(loss), map_leaves(self._kept, aux) if term.has_aux else None, grads, weight)

    def _kept(self, value: Any) -> Any:
        """It may be a view of a weight, which the next trial point overwrites."""
        tensors = self._backend.tensors
        if not tensors.owns(value) or isinstance(value, np.generic):
            return value
        return tensors.detach(value) if tensors.sparse.is_sparse(value) else tensors.snapshot(value)

    def _count_weights(self) -> int:
        things = self._copy.things if self._copy else []
        return sum(len(self._backend.trainable(thing)) for thing in things if self._backend.is_module(thing))

    def _check_built(self) -> None:
        if self._copy and not (self._weight_count is None or self._weight_count == self._count_weights()):
            raise InvalidValueError("A term made or froze weights of the network. Build x0 first, by calling it once.")

    def settle(self) -> None:
        """Every term has run once, so no more weights will appear, and looking for them is slow."""
        self._weight_count = None

    def _with_listed_gradients(self, label: str, output: Any) -> tuple[Any, Gradients]:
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
            pairs = self._unknowns.spread(f"{label}: its gradient", given)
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
