"""All that unistep uses of the private parts of Keras's layers, each behind a small function.

Keras keeps a layer's mode, and clears its `add_loss` terms, in a context that each outermost call creates afresh. A
step has to affect every such call, however the user's code gets to the layer, and there is no public way. So private
methods are overridden on the instances for the length of a forward pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.random import seed_generator

from unistep.backends._interface.backend import Module
from unistep.backends._interface.compilers import NotBuiltError
from unistep.backends._interface.tensor_info import Tensor
from unistep.backends._shared.patching import patched


def replacing(layers: Iterable[Module], name: str, method: Callable[..., Any]) -> AbstractContextManager[None]:
    """A context in which these layers have `method` under `name`. Of nested uses, the innermost wins."""
    return patched([(layer, name, functools.partial(method, layer)) for layer in layers])


def overriding(layers: Iterable[Module], name: str, method: Callable[..., Any]) -> AbstractContextManager[None]:
    """Like `replacing`, but the outermost use wins."""
    return replacing([layer for layer in layers if name not in vars(layer)], name, method)


@contextlib.contextmanager
def mode_by_default(layers: Sequence[Module], training: bool) -> Iterator[None]:
    """A context in which these layers are called in this mode, unless they or a parent are passed another."""
    building = 0

    def get_call_context(layer: Module) -> Any:
        context = type(layer)._get_call_context(layer)
        if getattr(context, "training", None) is None and not building:
            context.training = training
        return context

    def without_mode(build: Callable[..., None]) -> Callable[..., None]:
        # In Keras 3.12, a Sequential permanently keeps the mode that its layers had while it was built.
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
        replacing(layers, "_get_call_context", get_call_context),
        patched([(layer, "build", without_mode(layer.build)) for layer in unbuilt]),
    ):
        yield


def clear_losses(layers: Iterable[Module]) -> None:
    """Drop the terms from `add_loss`."""
    for layer in layers:
        layer._clear_losses()


def keeping_losses(layers: Sequence[Module]) -> AbstractContextManager[None]:
    """A context that starts with no `add_loss` terms, and keeps those of every call rather than only the last."""
    clear_losses(layers)
    return overriding(layers, "_clear_losses", lambda layer: None)


def refusing_to_build(layers: Iterable[Module]) -> AbstractContextManager[None]:
    """A context for tracing. `build` can run any code, and create layers that the purity analysis has not seen."""

    def refuse(layer: Module, call_spec: object) -> None:
        raise NotBuiltError(f"the layer {layer.name!r} is not built")

    return replacing([layer for layer in layers if not layer.built], "_maybe_build", refuse)


def around_builds(
    layers: Iterable[Module], before: Callable[[], None], after: Callable[[], None]
) -> AbstractContextManager[None]:
    """A context in which each build of one of these layers runs between two callbacks. `before` must exit it."""

    def build(layer: Module, *args: Any, **kwargs: Any) -> None:
        before()
        try:
            layer._maybe_build(*args, **kwargs)
        finally:
            after()

    return overriding([layer for layer in layers if not layer.built], "_maybe_build", build)


def sublayers(layer: Module) -> list[Module]:
    """The layers that it tracks, in the order in which they were set."""
    return list(layer._layers)


def tracked(layer: Module) -> tuple[Any, ...]:
    """Its own layers and variables, including those that no attribute holds."""
    return (*layer._layers, *layer._trainable_variables, *layer._non_trainable_variables)


def state_variables(layer: Module) -> list[Tensor]:
    """Its own variables that were created as not trainable, such as moving averages."""
    return list(layer._non_trainable_variables)


def nodes(model: Module) -> list[Any]:
    """The calls in a functional model's graph."""
    return [node for at_depth in model._nodes_by_depth.values() for node in at_depth]


def producer(tensor: Any) -> Any:
    """The layer or operation whose output a symbolic tensor is."""
    return tensor._keras_history.operation


def rekey_nodes(model: Module, memo: Mapping[int, Any]) -> None:
    """For the copy of a functional model, whose node keys, such as "140520582930640_ib-0", hold the original's ids."""
    keys = (key.partition("_") for key in model._nodes)
    model.__dict__["_nodes"] = {f"{id(memo[int(address)])}_{rest}" for address, _, rest in keys}


def set_tokens(layer: Module, tokens: Any) -> None:
    """Set a lookup layer's vocabulary. `set_vocabulary` takes no bytes, no empty vocabulary and no new width."""
    size = len(tokens) + layer._token_start_index()
    if layer.max_tokens is not None and size > layer.max_tokens:
        raise ValueError(f"it has {size} tokens, and max_tokens is {layer.max_tokens}")
    layer.lookup_table = layer._lookup_table_from_tokens(tokens) if len(tokens) else layer._uninitialized_lookup_table()
    layer._frozen_vocab_size = size if len(tokens) else None


def keras_global_generator(make: bool) -> Any:
    """Keras's global `SeedGenerator`, or None if it has not been created. Creating it would change the run."""
    if make:
        return seed_generator.global_seed_generator()
    return seed_generator.global_state.get_global_attribute("global_seed_generator")
