"""Changes how Keras layers are called, for one forward pass.

Keras keeps a layer's mode, and clears its `add_loss` terms, in a context that each outermost call makes afresh.
A step has to reach every such call, however the user's code gets to the layer, and there is no public way: so
private methods are overridden on the instances, and put back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from unistep.backends._interface.backend import Module


def overriding(
    layers: Sequence[Module], name: str, method: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """A layer on which `name` is already overridden is left alone, so the outermost use wins."""
    return replacing(name, [layer for layer in layers if name not in vars(layer)], method)


def replacing(
    name: str, layers: Sequence[Module], method: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Unlike `overriding`, the innermost use wins."""
    return _setting(name, [(layer, functools.partial(method, layer)) for layer in layers])


@contextlib.contextmanager
def _setting(name: str, replacements: Sequence[tuple[Module, object]]) -> Iterator[None]:
    changes: list[tuple[Any, object, object]] = [
        (vars(layer), vars(layer).get(name), new) for layer, new in replacements
    ]
    try:
        for attributes, _, new in changes:
            attributes[name] = new
        yield
    finally:
        for attributes, old, _ in changes:
            if old is None:
                attributes.pop(name, None)
            else:
                attributes[name] = old


@contextlib.contextmanager
def mode_by_default(layers: Sequence[Module], training: bool) -> Iterator[None]:
    """A call of any of these layers has this mode, unless it or a layer around it is given another."""
    building = 0

    def get_call_context(layer: Module) -> Any:
        context = type(layer)._get_call_context(layer)
        if getattr(context, "training", None) is None and not building:
            context.training = training
        return context

    def without_mode(build: Callable[..., None]) -> Callable[..., None]:
        # In Keras 3.12, a Sequential keeps for good the mode that its layers had while it was built.
        @functools.wraps(build)
        def run(*args: Any, **kwargs: Any) -> None:
            nonlocal building
            building += 1
            try:
                build(*args, **kwargs)
            finally:
                building -= 1

        return run

    unbuilt = [layer for layer in layers if isinstance(layer, keras.Sequential) and not layer.built]
    with (
        replacing("_get_call_context", layers, get_call_context),
        _setting("build", [(layer, without_mode(layer.build)) for layer in unbuilt]),
    ):
        yield


def keeping_losses(layers: Sequence[Module]) -> contextlib.AbstractContextManager[None]:
    """Start with no `add_loss` terms, and keep those of every call rather than of the last."""
    for layer in layers:
        layer._clear_losses()
    return overriding(layers, "_clear_losses", lambda layer: None)
