"""Makes each of `model.losses` count once, whether or not the user's loss adds it.

A step adds Keras's regularizers and `add_loss` terms to the loss, as `fit` does. But a custom loop's loss often has
`sum(model.losses)` in it already. A `PenaltyTracker` finds out which terms the forward pass has added by itself.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras

from unistep._utils.errors import UnsupportedError
from unistep.backends import _libraries
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.models import DependenceProbe, KerasBackend
from unistep.backends._shared.patching import patched

_CURRENT: ContextVar[PenaltyTracker | None] = ContextVar("penalty_tracker", default=None)


def tracker_for(backend: Backend, modules: Iterable[Module], of_weights: bool) -> PenaltyTracker | None:
    """None if `modules` have no Keras layers. `of_weights` is as in `Backend.penalties`."""
    layers: dict[int, Module] = {}
    for module in modules:
        if isinstance(serving := _libraries.serving(backend, module), KerasBackend):
            layers.update((id(layer), layer) for layer in serving.walker.keras_layers([module]))
            probe_class = serving.dependence_probe
    return PenaltyTracker(list(layers.values()), of_weights, probe_class) if layers else None


class PenaltyTracker:
    """Records the terms that code reads from a layer's `losses`, by overriding private methods, for one forward pass.

    Code may read them only to log them, so autodiff is asked whether the loss depends on each.
    """

    def __init__(self, layers: Sequence[Module], of_weights: bool, probe_class: type[DependenceProbe]) -> None:
        self._layers, self._of_weights, self._stack = layers, of_weights, contextlib.ExitStack()
        self._regularizers: dict[int, Tensor] = {}  # By variable, so that every reader gets the same tensor.
        self._read: dict[int, Tensor] = {}  # The terms that the user's code has read, by identity.
        self._added: dict[int, Tensor] = {}  # Those that are known to be in the loss.
        self._offset: Callable[[Tensor], Tensor] | None = None
        self._probe_class = probe_class
        self._probe: DependenceProbe | None = None  # Started by the first read.
        self._is_open, self._graph = True, probe_class.current_graph()
        self._outer = _CURRENT.get()  # As when a step's function calls a `WithLoss`.

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """A context for the forward pass."""
        methods: dict[str, Callable[..., Any]] = {
            "_get_own_losses": self._own_losses,
            "_get_regularization_losses": self._regularization_losses,
            "_aggregate_additional_loss": self._aggregate,
        }
        changes = [
            (layer, name, functools.partial(method, layer, getattr(layer, name)))
            for layer in self._layers
            for name, method in methods.items()
            if hasattr(layer, name)
        ]
        token = _CURRENT.set(self)
        try:
            with patched(changes), self._stack:
                yield
        finally:
            _CURRENT.reset(token)

    def close(self, loss: Tensor, compute_loss: Callable[[], Tensor]) -> None:
        """Call it inside `tracking`, when the forward pass has given `loss`. `compute_loss` repeats that pass."""
        self._is_open, read = False, list(self._read.values())
        if self._probe is not None and self._read.keys() - self._added.keys():
            self.mark_added(self._probe.used(loss, read, functools.partial(self._recompute, compute_loss)))

    def _recompute(self, compute_loss: Callable[[], Tensor], offsets: Sequence[Tensor]) -> Tensor:
        """The loss with an offset added to each term, in the order of reading. No variable changes."""
        rest, shifted = iter(offsets), {}

        def with_offset(term: Tensor) -> Tensor:
            if id(term) not in shifted:
                shifted[id(term)] = term, term + next(rest, 0)
            return shifted[id(term)][1]

        self._offset = with_offset
        try:
            with keras.StatelessScope(collect_losses=True):
                return compute_loss()
        finally:
            self._offset = None

    def mark_added(self, terms: Iterable[Tensor]) -> None:
        self._added.update((id(term), term) for term in terms)

    def missing(self, terms: Sequence[Tensor]) -> list[Tensor]:
        """Those of `terms` that are not in the loss yet. The caller must add them."""
        if self._outer is not None:
            self._outer.mark_added(terms)
        return [term for term in terms if id(term) not in self._added]

    def _record_reads(self, terms: list[Tensor]) -> list[Tensor]:
        if self._offset is not None:
            return list(map(self._offset, terms))
        if self._is_open and terms:
            if self._probe_class.current_graph() is not self._graph:
                raise UnsupportedError(
                    "model.losses is read inside a graph of its own, where the step cannot see whether the loss has "
                    "those terms. Remove that tf.function: the step compiles by itself."
                )
            if self._probe is None:
                self._probe = self._probe_class()
                self._stack.enter_context(self._probe.recording())
            self._probe.watch(terms)
            self._read.update((id(term), term) for term in terms)
        return terms

    def _own_losses(self, layer: Module, method: Callable[[], list[Tensor]]) -> list[Tensor]:
        return self._record_reads(method())

    def _regularization_losses(self, layer: Module, method: Callable[[], list[Tensor]]) -> list[Tensor]:
        weights = [weight for weight in layer.trainable_weights if weight.regularizer is not None]
        if any(id(weight) not in self._regularizers for weight in weights):
            for weight, term in zip(weights, method(), strict=True):
                # Without `of_weights`, an earlier micro-batch of a summed loss has counted them.
                self._regularizers.setdefault(id(weight), term if self._of_weights else keras.ops.zeros_like(term))
        return self._record_reads([self._regularizers[id(weight)] for weight in weights])

    def _aggregate(self, model: Module, method: Callable[[Tensor], Tensor], term: Tensor) -> Tensor:
        """`Model.compute_loss` calls this for each term that it adds."""
        self._added[id(term)] = term
        return method(term)
