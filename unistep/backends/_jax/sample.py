"""A layer on which `unistep doctor` tries a step."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array


def dense(weight: Array, bias: Array) -> Module:
    """`weight` is in torch's layout."""
    kernel, offset = jnp.array(weight.T, "float32"), jnp.array(bias, "float32")
    return nnx.Linear(*kernel.shape, kernel_init=lambda *_: kernel, bias_init=lambda *_: offset, rngs=nnx.Rngs(0))
