"""A network and its loss, as one function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from unistep import _networks
from unistep._errors import InvalidTypeError, type_name
from unistep._steps.inputs import as_tensors, may_hold_arrays
from unistep.backends import _registry
from unistep.backends._backend import Backend, Module
from unistep.backends._tensors import Tensor

# False while a step runs a micro-batch whose window has counted the weights' regularizers already.
WEIGHT_PENALTIES: ContextVar[bool] = ContextVar("weight_penalties", default=True)


class WithLoss(_networks.Composite):
    """`with_loss(data, label, *args, **kwargs)` gives `loss_fn(backbone(data, *args, **kwargs), label)`.

    A Keras loss is recognised and gets `(label, output)`, and Keras's `model.losses` are added.

    For anything else, subclass it and override `forward`. A step trains the backbone, and also the weights of
    `loss_fn` and any other network or variable that the subclass holds as an attribute. It sets only the
    backbone's mode.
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
        self._given_loss = vars(self).get("_given_loss") if loss_fn is None else loss_fn
        self._stand_in: Any = None
        self._use(backend)

    def forward(self, data: Any, label: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss of one batch. A subclass overrides this."""
        return self.loss_fn(self.backbone_network(data, *args, **kwargs), label)

    @property
    def backbone_network(self) -> Any:
        """The model."""
        return self._backbone

    @property
    def loss_fn(self) -> Any:
        """The loss as a function of `(output, label)`, even if it was given as a Keras loss."""
        return self._loss_fn

    @loss_fn.setter
    def loss_fn(self, loss_fn: Callable[..., Any] | None) -> None:
        self._given_loss = loss_fn
        if "_backbone" in vars(self):
            self._use(self._backend or _registry.resolve([("loss_fn", loss_fn)]))

    @property
    def trainable_weights(self) -> list[Tensor]:
        """Those of the model, the loss and a subclass's other networks, as they are now."""
        return _networks.trainable(self._backend, self) if self._backend else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        if backend is None:
            return self.forward(*args, **kwargs)
        if may_hold_arrays(args, kwargs) and _networks.modules_of(backend, self):
            args, kwargs = as_tensors(backend.tensors, (args, kwargs), lambda: self.trainable_weights)
        if self._stand_in is None and not backend.has_penalties:
            return self.forward(*args, **kwargs)
        with self._standing_in():
            return with_penalties(backend, _networks.modules_of(backend, self), lambda: self.forward(*args, **kwargs))

    def _use(self, backend: Backend | None) -> None:
        """Plain functions have no backend until a step finds one from its weights."""
        self._backend, loss_fn = backend, self._given_loss
        self._loss_fn = backend.adapt_loss(loss_fn) if backend and loss_fn is not None else loss_fn

    def _parts(self, wanted: Callable[[Any], bool]) -> dict[str, Any]:
        members = vars(self)
        if "_backbone" not in members:
            raise InvalidTypeError(f"{type(self).__name__}.__init__ must call super().__init__(backbone, loss_fn).")
        model, loss_fn = _networks.root(self.backbone_network), self._given_loss
        parts = {"": model} if wanted(model) else {}
        if wanted(loss_fn):
            parts["loss_fn."] = loss_fn
        for name, value in members.items() if len(members) > len(_OWN_ATTRIBUTES) else ():
            if name not in _OWN_ATTRIBUTES and value is not model and value is not loss_fn:
                found = _members(f"{name.lstrip('_')}.", value, wanted)
                parts.update((prefix, part) for prefix, part in found.items() if wanted(part))
        return parts

    @contextlib.contextmanager
    def _training(self, backend: Backend) -> Iterator[None]:
        model, before = _networks.root(self), self._stand_in
        with backend.training(model) if backend.is_module(model) else contextlib.nullcontext(model) as called:
            self._stand_in = None if called is model else called
            try:
                yield
            finally:
                self._stand_in = before

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """A `tf.Module` takes its mode as an argument, and `forward` may reach it by any attribute."""
        model = _networks.root(self)
        names = [] if self._stand_in is None else [name for name, value in vars(self).items() if value is model]
        vars(self).update(dict.fromkeys(names, self._stand_in))
        try:
            yield
        finally:
            vars(self).update(dict.fromkeys(names, model))


_OWN_ATTRIBUTES = frozenset({"_backbone", "_given_loss", "_loss_fn", "_stand_in", "_backend"})


def _members(prefix: str, value: Any, wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """`value`, or its items. This runs on every step, so a container of plain data is judged by its first."""
    if not isinstance(value, dict | list | tuple):
        return {prefix: value}
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    if not (callable(first) or wanted(first)):
        return {}
    return {f"{prefix}{key}.": item for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}


def with_penalties(backend: Backend, modules: Mapping[str, Module], forward: Callable[[], Any]) -> Any:
    """The result of `forward`, a loss or `(loss, aux)`, with what the modules ask to add to the loss."""
    with backend.penalties(list(modules.values()), WEIGHT_PENALTIES.get()) as penalties:
        output = forward()
    paired = isinstance(output, tuple | list) and len(output) > 0
    loss, tensors = output[0] if paired else output, backend.tensors
    if not (penalties and tensors.owns(loss)):
        return output
    dtype = tensors.describe(loss).dtype
    for penalty in penalties:
        axes = tuple(range(len(penalty.shape)))
        total = tensors.library.reshape(tensors.sum(penalty, axes), ()) if axes else penalty
        loss = loss + tensors.cast(total, dtype)
    return (loss, *output[1:]) if paired else loss
