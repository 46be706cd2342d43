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
    """The name of an array's device, or an empty one if it is sharded over several."""
    first, *others = array.sharding.device_set
    return "" if others else name_of(first)


def sharding_beside(weight: Tensor, shape: tuple[int, ...]) -> Any:
    """For a sharded weight's state: the weight's own sharding if `shape` starts with its shape, or else replicated."""
    sharding = weight.sharding
    if shape[: weight.ndim] == weight.shape:
        return sharding
    return jax.NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, jax.NamedSharding) else None


def partitioned_like(old: Tensor, new: Tensor) -> Tensor:
    """Shard `new` like `old`, inside `jit`. XLA would otherwise follow the gradient, which may be replicated."""
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.reshard(new, sharding)
    return shard_alike(old, new)[1] if sharding.mesh.auto_axes else new


def placed(array: Tensor, name: str) -> Tensor:
    """Put it on a device. On the default one it stays uncommitted, since `jit` recompiles for a committed array."""
    is_default = not name or (jax.config.jax_default_device is None and named(name) is _default())
    return jax.device_put(array, None if is_default else named(name))


@functools.cache
def _default() -> Any:
    return jax.local_devices()[0]
