"""The mode and the precision of a model's layers, for the length of one call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster, Module
from unistep.backends._jax import structure

MODE_FLAGS = ("deterministic", "use_running_average")  # What `Module.eval` sets.
# The attributes through which Flax's layers multiply. None in one of them stands for `dot_general`.
_PRODUCTS = ("dot_general", "conv_general_dilated", "einsum_op")

_Place = tuple[Module, str]


def _places(modules: Sequence[Module], names: Sequence[str]) -> list[_Place]:
    layers = {id(layer): layer for module in modules for layer in structure.layers(module).values()}
    return [(layer, name) for layer in layers.values() for name in names if name in vars(layer)]


@contextlib.contextmanager
def _overridden(places: Sequence[_Place], new: Callable[[Any], Any]) -> Iterator[None]:
    """Through `__dict__`, because Flax refuses to set an attribute under a transformation."""
    before = [vars(layer)[name] for layer, name in places]
    try:
        for (layer, name), old in zip(places, before, strict=True):
            layer.__dict__[name] = new(old)
        yield
    finally:
        for (layer, name), old in zip(places, before, strict=True):
            layer.__dict__[name] = old


@contextlib.contextmanager
def in_mode(module: Module, training: bool) -> Iterator[Module]:
    """A module has no flag of its own. It counts as training unless all of its layers are as `eval()` leaves them."""
    places = _places([module], MODE_FLAGS)
    if training and not all(vars(layer)[name] for layer, name in places):
        places = [(layer, name) for layer, name in places if vars(layer)[name] is None]  # Which says nothing.
    with _overridden(places, lambda _: not training):
        yield module


@contextlib.contextmanager
def mixed(dtype: str, modules: Sequence[Module]) -> Iterator[Caster]:
    """Products and convolutions run in `dtype`. Their results are widened again, so the loss stays float32."""
    places = _places(modules, _PRODUCTS)
    if not places or any(vars(layer).get("dot_general_cls") for layer, _ in places):
        raise UnsupportedError(
            f"On JAX, precision={dtype!r} narrows the products of Flax's Linear, LinearGeneral, Einsum and Conv "
            "layers, and this step sees none, or one with a dot_general_cls. Cast inside your own function."
        )
    with _overridden(places, lambda product: functools.partial(_narrowly, product or jax.lax.dot_general, dtype)):
        yield lambda forward: forward


def _narrowly(product: Callable[..., Any], dtype: str, /, *args: Any, **kwargs: Any) -> Any:
    wide = [isinstance(each, jax.Array) and each.dtype == jnp.float32 for each in args]
    result = product(*(a.astype(dtype) if is_wide else a for a, is_wide in zip(args, wide, strict=True)), **kwargs)
    return result.astype(jnp.float32) if any(wide) and result.dtype == dtype else result


def computes_in_float16(module: Module) -> bool:
    types = (vars(layer)[name] for layer, name in _places([module], ["dtype"]))
    return any(dtype is not None and jnp.dtype(dtype) == jnp.float16 for dtype in types)
