"""The keys and the counts of a model's random streams. JAX has no global generator."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array
from unistep.backends._jax import structure
from unistep.backends._jax.internals import held, hold, nnx


def sources(modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    return {
        f"layers.{prefix}{name}": RandomSource(functools.partial(_read, variable), functools.partial(_write, variable))
        for prefix, module in modules.items()
        for name, variable in structure.once(structure.variables(module, nnx.RngState)).items()
    }


def _is_key(variable: Any) -> bool:
    return bool(jax.dtypes.issubdtype(held(variable).dtype, jax.dtypes.prng_key))


def _read(variable: Any) -> Array:
    return np.array(jax.random.key_data(held(variable)) if _is_key(variable) else held(variable))


def _write(variable: Any, state: Array) -> None:
    present = _read(variable)
    if (state.shape, state.dtype) != (present.shape, present.dtype):
        raise ValueError(f"it is {state.dtype}{list(state.shape)}, not {present.dtype}{list(present.shape)}")
    value = jax.device_put(np.array(state))
    if _is_key(variable):
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(held(variable)))
    hold(variable, value)
