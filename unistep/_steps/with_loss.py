"""A network and its loss, as one function."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import MethodType
from typing import Any, Protocol

from unistep import _networks
from unistep._batches import as_tensors, may_hold_arrays
from unistep._steps import pretrained
from unistep._utils.errors import InvalidTypeError, type_name
from unistep.backends import _keras, _registry
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor

# False while a step runs a micro-batch whose window has counted the weights' regularizers already.
WEIGHT_PENALTIES: ContextVar[bool] = ContextVar("weight_penalties", default=True)


class LossAdapter(Protocol):
    """A library's own way to split a batch between its model and a loss."""

    def inputs(self, network: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any) -> Any:
        """`(args, kwargs)` for the network, from a batch without its label."""

    def __call__(
        self, network: Any, loss_fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any
    ) -> tuple[Any, Any]:
        """The loss and the output."""


class WithLoss(_networks.Composite):
    """A network and its loss as one function.

    `with_loss(data, label, *args, **kwargs)` returns `loss_fn(backbone(data, *args, **kwargs), label)`.

    A Keras loss, or a dict or a list of them, is used as in `fit`: it gets `(label, output)` and the sample weights of
    `(x, y, sample_weight)`. Keras's `model.losses` count once. torch's losses get a transformers model's logits.

    For anything else, subclass it and override `forward`. A step trains the backbone, and also the weights of
    `loss_fn` and any other network or variable that the subclass holds as an attribute. It sets only the
    backbone's mode.

    Args:
        backbone: A model of any backend, or a function.
        loss_fn: A function of `(output, label)`, or a Keras loss. A subclass that overrides `forward` may pass None.
    """

    def __init__(self, backbone: Any, loss_fn: Any) -> None:
        backend = _registry.resolve([("The backbone", backbone), *_hints(loss_fn)])
        overridden = type(self).forward is not WithLoss.forward
        if not (callable(backbone) or (overridden and backend and backend.is_module(backbone))):
            raise InvalidTypeError(f"The backbone must be a model or a function, not {type_name(backbone)}.")
        if not (callable(loss_fn) or isinstance(loss_fn, _SEVERAL) or (overridden and loss_fn is None)):
            raise _not_a_loss(loss_fn)
        for label, given in (("The backbone", backbone), ("loss_fn", loss_fn)):
            if isinstance(given, type):
                raise InvalidTypeError(f"{label} is the class {given.__name__}. Call it to make an instance.")
        self._backbone = backbone
        self._given_loss = vars(self).get("_given_loss") if loss_fn is None else loss_fn
        self._stand_in: Any = None
        self._use(backend)

    def forward(self, data: Any, label: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss of one batch. A subclass overrides this."""
        if self._adapter is None:
            return self.loss_fn(self.backbone_network(data, *args, **kwargs), label)
        return self._adapter(self.backbone_network, self.loss_fn, (data,) + args, kwargs, label)[0]  # noqa: RUF005

    @property
    def backbone_network(self) -> Any:
        """The model."""
        return self._backbone

    @property
    def loss_fn(self) -> Any:
        """The loss as a function of `(output, label)`, even if it was given as a Keras loss.

        That also takes `sample_weight`, and `y_true` and `y_pred` by name.
        """
        return self._loss_fn

    @loss_fn.setter
    def loss_fn(self, loss_fn: Any) -> None:
        self._given_loss = loss_fn
        if "_backbone" in vars(self):
            self._use(self._backend or _registry.resolve(_hints(loss_fn)))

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
        modules = _networks.modules_of(backend, self)
        with self._standing_in(), _keras.batch_in_scope((args, kwargs)):
            return with_penalties(backend, modules, lambda: self.forward(*args, **kwargs))

    def _adopt(self, backend: Backend) -> None:
        if self._backend is None:
            self._use(backend)

    def _use(self, backend: Backend | None) -> None:
        self._backend, loss_fn = backend, self._given_loss
        of_keras = _keras.loss_adapter(backend, _networks.root(self._backbone), loss_fn) if backend else None
        model = pretrained.model_in(self._backbone) if "transformers" in sys.modules else None
        of_transformers = None if model is None else pretrained.TransformersAdapter(model)
        self._adapter: LossAdapter | None = of_keras or of_transformers
        if of_keras and of_keras.loss:
            self._loss_fn: Any = of_keras.loss
        elif backend and isinstance(loss_fn, _SEVERAL):
            raise _not_a_loss(loss_fn)
        else:
            self._loss_fn = backend.adapt_loss(loss_fn) if backend and loss_fn is not None else loss_fn

    def __unistep_members__(self, wanted: Callable[[Any], bool]) -> dict[str, Any]:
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
    def _calling(self, stand_in: Any) -> Iterator[None]:
        before = self._stand_in
        try:
            self._stand_in = None if stand_in is _networks.root(self) else stand_in
            yield
        finally:
            self._stand_in = before

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Put the stand-in of `calling_instead` in every attribute by which `forward` could reach the model."""
        model = _networks.root(self)
        names = [] if self._stand_in is None else [name for name, value in vars(self).items() if value is model]
        vars(self).update(dict.fromkeys(names, self._stand_in))
        try:
            yield
        finally:
            vars(self).update(dict.fromkeys(names, model))


_OWN_ATTRIBUTES = frozenset({"_backbone", "_given_loss", "_loss_fn", "_adapter", "_stand_in", "_backend"})
_SEVERAL = (Mapping, list, tuple)


# The step and `Model` use these. They are functions so that they are no part of the public class.


def given_loss(function: WithLoss) -> Any:
    """The loss as the user gave it, where `loss_fn` may be an adapted one."""
    return function._given_loss  # noqa: SLF001


def adapter_of(function: WithLoss) -> LossAdapter | None:
    return function._adapter  # noqa: SLF001


def adopt_backend(function: WithLoss, backend: Backend) -> None:
    """A `WithLoss` of plain functions has no backend until a step finds one from its weights."""
    function._adopt(backend)  # noqa: SLF001


def calling_instead(function: WithLoss, stand_in: Any) -> AbstractContextManager[None]:
    """Have `forward` call `stand_in` for its model. A `tf.Module` takes its mode as an argument, and needs one."""
    return function._calling(stand_in)  # noqa: SLF001


@contextlib.contextmanager
def evaluation_mode(backend: Backend, function: WithLoss) -> Iterator[Callable[..., Any]]:
    """Put all of its networks in evaluation mode. Yields what to call in the backbone's place."""
    root = called = _networks.root(function)
    with contextlib.ExitStack() as modes:
        for module in _networks.modules_of(backend, function).values():
            stand_in = modes.enter_context(backend.predicting(module))
            called = stand_in if module is root else called
        modes.enter_context(calling_instead(function, called))
        yield called if function.backbone_network is root else function.backbone_network  # type: ignore[misc]


def has_fixed_networks(backend: Backend, function: object) -> bool:
    """Whether a function trains only whole networks, which stay the same unless one of its attributes is assigned."""
    if not backend.has_autodiff:  # On NumPy any object can come to be a model.
        return False
    if not isinstance(function, WithLoss):
        return not (type(function) is MethodType and isinstance(function.__self__, WithLoss))
    others = (value for name, value in vars(function).items() if name not in _OWN_ATTRIBUTES)
    return (
        type(function).backbone_network is WithLoss.backbone_network
        and backend.is_module(function.backbone_network)
        and all(isinstance(value, bool | int | float | str | None) or backend.is_module(value) for value in others)
    )


def _hints(loss_fn: Any) -> list[tuple[str, object]]:
    losses = (
        loss_fn.values() if isinstance(loss_fn, Mapping) else loss_fn if isinstance(loss_fn, _SEVERAL) else [loss_fn]
    )
    return [("loss_fn", loss) for loss in losses]


def _not_a_loss(loss_fn: object) -> InvalidTypeError:
    advice = " Only a Keras model takes a loss for each output." if isinstance(loss_fn, _SEVERAL) else ""
    if isinstance(loss_fn, str):
        advice = f" For one of Keras's, pass keras.losses.get({loss_fn!r})."
    return InvalidTypeError(f"loss_fn must be a function of (output, label), not {type_name(loss_fn)}.{advice}")


def _members(prefix: str, value: Any, wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """`value`, or its items. This can run on every step, so a container is judged by its first item."""
    if not isinstance(value, dict | list | tuple):
        return {prefix: value}
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    if not (callable(first) or wanted(first)):
        return {}
    return {f"{prefix}{key}.": item for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}


def with_penalties(backend: Backend, modules: Mapping[str, Module], forward: Callable[[], Any]) -> Any:
    """Run `forward`, and add to its loss the modules' penalties, such as Keras's `losses`, that it does not include."""
    of_weights, tensors = WEIGHT_PENALTIES.get(), backend.tensors
    tracker = _keras.penalty_tracker(backend, modules.values(), of_weights)  # Sees those that `forward` adds itself.
    with (
        tracker.tracking() if tracker else contextlib.nullcontext(),
        backend.penalties(list(modules.values()), of_weights) as penalties,
    ):
        output = forward()
        paired = isinstance(output, tuple | list) and len(output) > 0
        loss = output[0] if paired else output
        if tracker and tensors.owns(loss):
            tracker.close(loss, lambda: forward()[0] if paired else forward())
    if not (penalties and tensors.owns(loss)):
        return output
    dtype = tensors.describe(loss).dtype
    for penalty in tracker.missing(penalties) if tracker else penalties:
        axes = tuple(range(len(penalty.shape)))
        total = tensors.library.reshape(tensors.sum(penalty, axes), ()) if axes else penalty
        loss = loss + tensors.cast(total, dtype)
    return (loss, *output[1:]) if paired else loss
