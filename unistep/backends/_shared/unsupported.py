"""The kinds of model that unistep does not understand. They are refused, so that none is half trained."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import NamedTuple

from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._capabilities.layers import LAYERS, stock_name
from unistep.backends._interface.backend import Backend, Module

_AS_OPTAX = "Use unistep.backends.jax.as_optax in a step of your own"
_KERAS_2 = "Build it with Keras 3 (`import keras`), and copy its weights over with get_weights and set_weights."


class _Kind(NamedTuple):
    title: str
    advice: str
    holds_weights: bool = True  # False if it only describes a computation, whose weights lie elsewhere.


# By the start of the name of a class's module, and the name of the class.
_REFUSED = {
    ("tf_keras.", "Layer"): _Kind("tf_keras (Keras 2)", _KERAS_2),
    ("tensorflow.python.keras.", "Layer"): _Kind("Keras 2", _KERAS_2),
    ("keras.src.engine.", "Layer"): _Kind("Keras 2", _KERAS_2),
    ("equinox.", "Module"): _Kind("Equinox", f"{_AS_OPTAX}."),
    ("haiku.", "Module"): _Kind("Haiku", f"{_AS_OPTAX}.", False),
    ("haiku.", "Transformed"): _Kind("Haiku", f"{_AS_OPTAX}.", False),
    ("haiku.", "TransformedWithState"): _Kind("Haiku", f"{_AS_OPTAX}.", False),
    ("flax.linen.", "Module"): _Kind("Flax Linen", f"{_AS_OPTAX}, or wrap it in nnx.bridge.ToNNX.", False),
}
# Keras and Flax NNX both run on JAX, but neither can find the weights inside the other's layers.
_KERAS = {("keras.src.layers.", "Layer"): _Kind("Keras", "Keep the two apart, as members of a WithLoss.")}
_NNX = {("flax.nnx.", "Module"): _Kind("Flax NNX", "Keep the two apart, as members of a WithLoss.")}
_TABLES = {"": _REFUSED, "keras": _REFUSED | _NNX, "nnx": _REFUSED | _KERAS}


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: type, holder: str) -> _Kind | None:
    found = (
        described
        for base in kind.__mro__
        for (start, name), described in _TABLES[holder].items()
        if base.__name__ == name and f"{base.__module__}.".startswith(start)
    )
    return next(found, None)


def refuse(thing: object) -> None:
    if kind := _kind_of(type(thing), ""):  # type: ignore[arg-type]
        raise UnsupportedError(
            f"{type_name(thing)} is a model of {kind.title}, whose weights, state and modes unistep does not "
            f"understand. {kind.advice}"
        )


def refuse_members(holder: str, members: Iterable[tuple[str, object]]) -> None:
    """Raise if a model holds an unsupported one. `holder` is "keras" or "nnx", and `members` are by name."""
    for name, member in members:
        if (kind := _kind_of(type(member), holder)) and kind.holds_weights:  # type: ignore[arg-type]
            raise UnsupportedError(
                f"The model holds {name!r}, a {type_name(member)} of {kind.title}, which unistep cannot train as a "
                f"part of it. {kind.advice}"
            )


def refuse_to_copy(backend: Backend, modules: Iterable[Module]) -> None:
    """Raise if copying a step would lose its state. Keras copies a model by saving and loading it."""
    if "keras" not in sys.modules or (inspector := backend.get(LAYERS)) is None:
        return
    if any(stock_name(layer, "keras") for module in modules for layer in inspector.named_layers(module).values()):
        raise UnsupportedError(
            "Keras pickles and copies a model by making new variables, so a copy of this step would lose its "
            "optimizer's state. Use step.save and step.load."
        )
