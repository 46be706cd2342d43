"""Finds which of `model.losses` a forward pass has added to its loss by itself, so that each counts once."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras

from unistep._utils.errors import UnsupportedError
from unistep.backends import _libraries
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.models import KerasModels

_CURRENT: ContextVar[Reads | None] = ContextVar("reads", default=None)


def dependence() -> Any:
    """The module that asks the autodiff of Keras's framework what depends on what."""
    return importlib.import_module(f"unistep.backends._{keras.backend.backend()}.dependence")


def reads_of(backend: Backend, modules: Iterable[Module], of_weights: bool) -> Reads | None:
    served = ((_libraries.serving(backend, module), module) for module in modules)
    found = (models.walker.keras_layers([module]) for models, module in served if isinstance(models, KerasModels))
    layers = list({id(layer): layer for each in found for layer in each}.values())
    return Reads(layers, of_weights) if layers else None


class Reads:
    """Notes the terms that code gets from a layer's `losses`. There is no public way, so it overrides private methods.

    Code can read the terms only to report them, so the framework is asked whether the loss depends on them.
    """

    def __init__(self, layers: Sequence[Module], of_weights: bool) -> None:
        self._layers, self._of_weights, self._stack = layers, of_weights, contextlib.ExitStack()
        self._regularizers: dict[int, Tensor] = {}  # By variable, so that every reader gets the same tensor.
        self._read: dict[int, Tensor] = {}
        self._added: dict[int, Tensor] = {}
        self._probe: Callable[[Tensor], Tensor] | None = None
        self._watch: Any = None
        self._is_open, self._graph = True, dependence().current_graph()
        self._outer = _CURRENT.get()  # As when a step's function calls a `WithLoss`.

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        methods: dict[str, Callable[..., Any]] = {
            "_get_own_losses": self._own_losses,
            "_get_regularization_losses": self._regularization_losses,
            "_aggregate_additional_loss": self._aggregate,
        }
        with contextlib.ExitStack() as stack:
            stack.callback(_CURRENT.reset, _CURRENT.set(self))
            for layer in self._layers:
                own: Any = vars(layer)
                for name in filter(functools.partial(hasattr, layer), methods):
                    stack.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name, None)))
                    own[name] = functools.partial(methods[name], layer, getattr(layer, name))
            stack.enter_context(self._stack)
            yield

    def close(self, loss: Tensor, compute_loss: Callable[[], Tensor]) -> None:
        """The forward pass is over. `compute_loss` repeats it, for a framework that has no graph to ask."""
        self._is_open, read = False, list(self._read.values())
        if self._read.keys() - self._added.keys():
            used = self._watch.used(loss, read, functools.partial(self._probed, compute_loss))
            self._added.update((id(term), term) for term in used)

    def _probed(self, compute_loss: Callable[[], Tensor], probes: Sequence[Tensor]) -> Tensor:
        """The loss with a probe added to each term, in the order of reading. No variable changes."""
        rest, probed = iter(probes), {}

        def probe(term: Tensor) -> Tensor:
            if id(term) not in probed:
                probed[id(term)] = term, term + next(rest, 0)
            return probed[id(term)][1]

        self._probe = probe
        try:
            with keras.StatelessScope(collect_losses=True):
                return compute_loss()
        finally:
            self._probe = None

    def missing(self, terms: Sequence[Tensor]) -> list[Tensor]:
        """Those of `terms` that the caller has yet to add."""
        if self._outer is not None:
            self._outer._added.update((id(term), term) for term in terms)
        return [term for term in terms if id(term) not in self._added]

    def _noted(self, terms: list[Tensor]) -> list[Tensor]:
        if self._probe is not None:
            return list(map(self._probe, terms))
        if self._is_open and terms:
            if dependence().current_graph() is not self._graph:
                raise UnsupportedError(
                    "model.losses is read inside a graph of its own, where the step cannot see whether the loss has "
                    "those terms. Remove that tf.function: the step compiles by itself."
                )
            self._watch = self._watch or self._stack.enter_context(dependence().Watch())
            self._watch.add(terms)
            self._read.update((id(term), term) for term in terms)
        return terms

    def _own_losses(self, layer: Module, method: Callable[[], list[Tensor]]) -> list[Tensor]:
        return self._noted(method())

    def _regularization_losses(self, layer: Module, method: Callable[[], list[Tensor]]) -> list[Tensor]:
        weights = [weight for weight in layer.trainable_weights if weight.regularizer is not None]
        if any(id(weight) not in self._regularizers for weight in weights):
            for weight, term in zip(weights, method(), strict=True):
                # An earlier micro-batch of a sum has counted them already.
                self._regularizers.setdefault(id(weight), term if self._of_weights else keras.ops.zeros_like(term))
        return self._noted([self._regularizers[id(weight)] for weight in weights])

    def _aggregate(self, model: Module, method: Callable[[Tensor], Tensor], term: Tensor) -> Tensor:
        """`compute_loss` calls it for each term that it adds."""
        self._added[id(term)] = term
        return method(term)
