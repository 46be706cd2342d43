"""A network and its loss, as one function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unistep import _networks
from unistep._errors import InvalidTypeError, type_name
from unistep._steps.inputs import as_tensors
from unistep.backends import _registry
from unistep.backends._backend import Backend, Module
from unistep.backends._tensors import Tensor


class WithLoss(_networks.Composite):
    """`with_loss(data, label, *args, **kwargs)` gives `loss_fn(backbone(data, *args, **kwargs), label)`.

    A Keras loss is recognised and gets `(label, output)`, and Keras's `model.losses` are added.

    For anything else, subclass it and override `forward`. A step trains the backbone, and also the weights of
    `loss_fn` and of any other network that the subclass holds as an attribute. It sets only the backbone's mode.
    """

    def __init__(self, backbone: Any, loss_fn: Callable[..., Any] | None) -> None:
        backend = _registry.resolve([("The backbone", backbone), ("loss_fn", loss_fn)])
        overridden = type(self).forward is not WithLoss.forward
        if not (callable(backbone) or (overridden and backend and backend.is_module(backbone))):
            raise InvalidTypeError(f"The backbone must be a model or a function, not {type_name(backbone)}.")
        if not (callable(loss_fn) or (overridden and loss_fn is None)):
            raise InvalidTypeError(f"loss_fn must be a function of (output, label), not {type_name(loss_fn)}.")
        for label, given in (("The backbone", backbone), ("loss_fn", loss_fn)):
            if isinstance(given, type):
                raise InvalidTypeError(f"{label} is the class {given.__name__}. Call it to make an instance.")
        self._backbone = backbone
        self._given_loss = loss_fn
        self._stand_in = None
        self._use(backend)

    def forward(self, data: Any, label: Any, *args: Any, **kwargs: Any) -> Any:
        return self.loss_fn(self.backbone_network(data, *args, **kwargs), label)

    @property
    def backbone_network(self) -> Any:
        return self._backbone

    @property
    def loss_fn(self) -> Any:
        """The loss as a function of `(output, label)`, even if it was given as a Keras loss."""
        return self._loss_fn

    @property
    def trainable_weights(self) -> list[Tensor]:
        backend = self._backend
        return _networks.trainable(backend, _networks.modules_of(backend, self)) if backend else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        if backend is None:
            return self.forward(*args, **kwargs)
        modules = _networks.modules_of(backend, self)
        if modules:
            args, kwargs = as_tensors(backend.tensors, (args, kwargs), lambda: _networks.trainable(backend, modules))
        if self._stand_in is None:
            return add_penalties(backend, modules, self.forward(*args, **kwargs))
        # Keras takes its mode as an argument. A subclass may reach the backbone by any attribute of its own.
        backbone = self._backbone
        names = [name for name, value in vars(self).items() if value is backbone]
        vars(self).update(dict.fromkeys(names, self._stand_in))
        try:
            output = self.forward(*args, **kwargs)
        finally:
            vars(self).update(dict.fromkeys(names, backbone))
        return add_penalties(backend, modules, output)

    def _use(self, backend: Backend | None) -> None:
        """Plain functions have no backend until a step finds one from its weights."""
        self._backend, loss_fn = backend, self._given_loss
        self._loss_fn = backend.adapt_loss(loss_fn) if backend and loss_fn is not None else loss_fn

    def _parts(self) -> dict[str, Any]:
        attributes = vars(self)
        if "_given_loss" not in attributes:
            raise InvalidTypeError(f"{type(self).__name__}.__init__ must call super().__init__(backbone, loss_fn).")
        parts = {"": self._backbone, "loss_fn.": self._given_loss}
        for name, value in attributes.items():
            if name not in _OWN_ATTRIBUTES:
                members = (
                    value.items()
                    if isinstance(value, dict)
                    else enumerate(value)
                    if isinstance(value, list | tuple)
                    else ()
                )
                for suffix, member in (("", value), *((f"{key}.", item) for key, item in members)):
                    if not any(member is part for part in (self._backbone, self._given_loss)):
                        parts[f"{name.lstrip('_')}.{suffix}"] = member
        return parts

    @contextlib.contextmanager
    def _training(self, backend: Backend) -> Iterator[WithLoss]:
        backbone, before = self._backbone, self._stand_in
        with backend.training(backbone) if backend.is_module(backbone) else contextlib.nullcontext(backbone) as called:
            self._stand_in = None if called is backbone else called
            try:
                yield self
            finally:
                self._stand_in = before


_OWN_ATTRIBUTES = frozenset({"_backbone", "_given_loss", "_loss_fn", "_stand_in", "_backend"})


def add_penalties(backend: Backend, modules: Mapping[str, Module], output: Any) -> Any:
    """`output`, a loss or `(loss, aux)`, with what the modules ask to add to the loss."""
    penalties = {id(penalty): penalty for module in modules.values() for penalty in backend.penalties(module)}
    loss = output[0] if isinstance(output, tuple) and output else output
    if not (penalties and backend.tensors.owns(loss)):
        return output
    tensors = backend.tensors
    dtype = tensors.describe(loss).dtype
    for penalty in penalties.values():
        axes = tuple(range(len(penalty.shape)))
        loss = loss + tensors.cast(tensors.library.reshape(tensors.sum(penalty, axes), ()) if axes else penalty, dtype)
    return (loss, *output[1:]) if isinstance(output, tuple) else loss
