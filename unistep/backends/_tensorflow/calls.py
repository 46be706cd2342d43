"""Changes how Keras layers are called, for one forward pass.

Keras keeps a layer's mode, and clears its `add_loss` terms, in a context that each outermost call makes afresh.
A step has to reach every such call, however the user's code gets to the layer, and there is no public way: so two
private methods are overridden on the instances, and put back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from unistep.backends._backend import Module


@contextlib.contextmanager
def overriding(layers: Sequence[Module], name: str, method: Callable[..., Any]) -> Iterator[None]:
    fresh = [layer for layer in layers if name not in vars(layer)]
    try:
        for layer in fresh:
            vars(layer)[name] = functools.partial(method, layer)
        yield
    finally:
        for layer in fresh:
            vars(layer).pop(name, None)


def training_by_default(layers: Sequence[Module]) -> contextlib.AbstractContextManager[None]:
    """A call of any of these layers trains, unless it or a layer around it is given `training=False`."""

    def get_call_context(layer: Module) -> Any:
        context = type(layer)._get_call_context(layer)
        if getattr(context, "training", None) is None:
            context.training = True
        return context

    return overriding(layers, "_get_call_context", get_call_context)


def keeping_losses(layers: Sequence[Module]) -> contextlib.AbstractContextManager[None]:
    """Start with no `add_loss` terms, and keep those of every call rather than of the last."""
    for layer in layers:
        layer._clear_losses()
    return overriding(layers, "_clear_losses", lambda layer: None)
