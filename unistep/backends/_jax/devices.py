"""Names for JAX's devices: "cpu" for the host's first, "gpu:0" and so on for the rest."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.experimental.shard_alike import shard_alike

from unistep.backends._interface.tensors import Tensor


def name_of(device: Any) -> str:
    index = jax.local_devices(backend=device.platform).index(device)
    return "cpu" if (device.platform, index) == ("cpu", 0) else f"{device.platform}:{index}"


@functools.cache
def named(name: str) -> Any:
    platform, _, index = name.partition(":")
    return jax.local_devices(backend=platform)[int(index or 0)]


def holding(array: Tensor) -> str:
    """Empty for an array that is spread over several, which XLA moves the rest to."""
    first, *others = array.sharding.device_set
    return "" if others else name_of(first)


def sharding_beside(weight: Tensor, shape: tuple[int, ...]) -> Any:
    """For an array of this shape that belongs to a weight on several devices. Unless it starts with the weight's
    shape, each device has all of it."""
    sharding = weight.sharding
    if shape[: weight.ndim] == weight.shape:
        return sharding
    return jax.NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, jax.NamedSharding) else None


def cut_like(old: Tensor, new: Tensor) -> Tensor:
    """Inside `jit`. Left to itself, XLA cuts a result as the gradient is, which each device may have all of."""
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.reshard(new, sharding)
    return shard_alike(old, new)[1] if sharding.mesh.auto_axes else new


def placed(array: Tensor, name: str) -> Tensor:
    """An array on the default device is not tied to it, as JAX's own are not: `jit` compiles anew for one that is."""
    is_default = not name or (jax.config.jax_default_device is None and named(name) is _default())
    return jax.device_put(array, None if is_default else named(name))


@functools.cache
def _default() -> Any:
    return jax.local_devices()[0]
