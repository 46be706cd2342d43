"""JAX's arrays, and the `nnx.Variable`s that hold weights and state."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter, methodcaller
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._bitwise import Bitwise
from unistep.backends._jax import devices, internals, ownership
from unistep.backends._jax.internals import held, hold, is_tracing, is_variable, nnx
from unistep.backends._jax.updates import RECORDING, CompiledForAny, CompiledUpdate
from unistep.backends._tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors

_FUNCTIONS = "sqrt exp log tanh floor abs maximum minimum where reshape broadcast_to stack transpose"
_HALF_TYPES = ("float16", "bfloat16")
_NARROWER_INTEGER = {"int64": "int32", "uint64": "uint32"}
_HAVE_FLOAT64 = ("cpu", "gpu")
_KIND, _IS_DELETED = attrgetter("aval", "sharding", internals.LAYOUT), methodcaller("is_deleted")


def value_of(tensor: Tensor) -> Tensor:
    """A variable's array; anything else as it is."""
    if not issubclass(type(tensor), internals.VARIABLES):  # Not `is_variable`: this runs for every gradient.
        return tensor
    recording = RECORDING.get()
    return held(tensor) if recording is None else recording.get(tensor)


def is_array(thing: object) -> bool:
    return isinstance(thing, jax.Array | np.ndarray)


class _Storage(nnx.Variable):  # type: ignore[misc]
    """An entry of state, a sum of gradients or an average."""

    __slots__ = ("__weakref__",)


def _on_host(tensor: Tensor, copy: bool) -> Array:
    array = value_of(tensor)
    if isinstance(array, jax.core.Tracer):
        array = jax.lax.stop_gradient(array)  # In a pass that is not compiled, this has a value.
    return (np.array if copy else np.asarray)(array, np.float32 if array.dtype == jnp.bfloat16 else None)


class JaxTensors(Tensors):
    library = types.SimpleNamespace(
        # By default a GPU multiplies float32 matrices with ten bits of precision.
        matmul=functools.partial(jnp.matmul, precision="highest"),
        concat=jnp.concatenate,
        **{name: getattr(jnp, name) for name in _FUNCTIONS.split()},
    )
    loses_nan = frozenset({"maximum", "minimum", "max", "exp"})  # Under XLA on the CPU, at some sizes.

    def owns(self, thing: object) -> bool:
        return is_array(held(thing)) if is_variable(thing) else isinstance(thing, jax.Array)

    def describe(self, tensor: Tensor) -> TensorInfo:
        array = held(tensor) if is_variable(tensor) else tensor
        if isinstance(array, np.ndarray):
            array = ownership.copied(array)
        shape, dtype = tuple(array.shape), str(array.dtype)
        if isinstance(array, jax.core.Tracer):
            return TensorInfo(shape, dtype, "")
        if array.is_deleted():
            return TensorInfo(
                shape, dtype, "", defect="has been deleted, as by a jitted function that it was donated to"
            )
        if (device := devices.holding(array)) != "cpu":
            return TensorInfo(shape, dtype, device, obstacle="" if device else "it is spread over several devices")
        if not internals.is_row_major(array):
            return TensorInfo(shape, dtype, device, obstacle="it has a layout of its own")
        strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        return TensorInfo(shape, dtype, device, strides)

    def watch_gradients(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool]:
        read = held if all(map(is_variable, tensors)) else value_of
        kinds = _kinds(read, tensors)
        return lambda others: kinds is not None and _kinds(read, others) == kinds

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """A variable's memory is its own from here on, until someone reads it."""
        if variables := {id(tensor): tensor for tensor in tensors if issubclass(type(tensor), internals.VARIABLES)}:
            ownership.make_exclusive(list(variables.values()))
            tensors = [held(tensor) if id(tensor) in variables else tensor for tensor in tensors]
        return [array.block_until_ready().unsafe_buffer_pointer() for array in tensors]

    def prepare_addresses(self, tensors: Sequence[Tensor]) -> object:
        return ownership.Batch([tensor for tensor in tensors if is_variable(tensor)])

    def is_spread(self, weight: Tensor) -> bool:
        array = value_of(weight)
        return not isinstance(array, np.ndarray | jax.core.Tracer) and array.sharding.num_devices > 1

    def spread_like(self, weight: Tensor, value: Tensor | Array) -> Tensor:
        array = value_of(value)  # From the host, each device gets only its part.
        with jax.enable_x64(True):
            return jax.device_put(array, devices.sharding_beside(value_of(weight), array.shape))

    def lies_like(self, weight: Tensor, tensor: Tensor) -> bool:
        whole, array = value_of(weight), value_of(tensor)
        if array.shape[: whole.ndim] != whole.shape:
            return bool(array.sharding.device_set == whole.sharding.device_set)
        return bool(array.sharding.is_equivalent_to(whole.sharding, array.ndim))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        advice = "is an array, which cannot change; make it an nnx.Param, or use unistep.backends.jax.as_optax"
        return "" if is_variable(weight) else advice

    def require_eager(self) -> None:
        if is_tracing():
            raise UnsupportedError(
                "unistep cannot run inside jit or another JAX transformation, where its counts and schedules would "
                "freeze. Call it outside: it compiles by itself. Inside, use unistep.backends.jax.as_optax."
            )

    def to_numpy(self, tensor: Tensor) -> Array:
        return _on_host(tensor, copy=True)

    def item(self, scalar: Tensor) -> Any:
        return self.read_on_host(scalar)[()]

    def read_on_host(self, tensor: Tensor) -> Array:
        return _on_host(tensor, copy=False)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        if array.dtype.itemsize < 8 or jax.config.jax_enable_x64:
            return devices.placed(np.array(array), device)  # On the CPU, JAX may keep the memory that it is given.
        if array.dtype.name in _NARROWER_INTEGER:
            return devices.placed(_narrowed(array), device)
        with jax.enable_x64(True):
            return devices.placed(np.array(array), device)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        array = self.detach(tensor)
        if array.dtype == dtype and not array.weak_type:
            return array
        with jax.enable_x64(True):
            result = array.astype(dtype)
        # XLA drops a cast to a half type that a cast back follows, and a master weight is told by that rounding.
        return jax.lax.optimization_barrier(result) if dtype in _HALF_TYPES and is_tracing() else result

    def copy(self, tensor: Tensor) -> Tensor:
        array = value_of(tensor)
        return array if isinstance(array, jax.core.Tracer) else ownership.copied(array)

    def assign(self, target: Tensor, value: Tensor) -> None:
        value = self.detach(value)
        if recording := RECORDING.get():
            recording.set(target, value)
            return
        if getattr(held(target), "committed", False):
            with jax.enable_x64(True):
                value = jax.device_put(value, held(target).sharding, may_alias=False)
        hold(target, value)

    def assign_block(self, target: Tensor, block: Block, value: Tensor) -> None:
        self.assign(target, self.detach(target).at[block].set(value))

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return jnp.stack([tensor.real, tensor.imag], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return jax.lax.complex(tensor[..., 0], tensor[..., 1])

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        return jnp.sum(tensor, axes, keepdims=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        return jnp.max(tensor, axes, keepdims=True)

    def bitwise(self, device: str) -> Bitwise:
        return Bitwise(jax.lax.bitcast_convert_type, functools.partial(jnp.arange, dtype=jnp.int32), np.int32)

    def detach(self, tensor: Tensor) -> Tensor:
        array = value_of(tensor)
        return ownership.copied(array) if isinstance(array, np.ndarray) else array

    def variable(self, tensor: Tensor, device: str) -> Tensor:
        with jax.enable_x64(True):
            return _Storage(devices.placed(self.copy(tensor), device), hijax=False, ref=False)

    def widest_type(self, device: str) -> str:
        return "float64" if (device.partition(":")[0] or jax.default_backend()) in _HAVE_FLOAT64 else "float32"

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        # For this thread and this block alone. Norms and the host's scalars are float64, as on every backend.
        context: AbstractContextManager[object] = jax.enable_x64(True)
        return context if self.widest_type(device) == "float64" else contextlib.nullcontext()

    @property
    def compiler(self) -> str:
        return "XLA"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return CompiledUpdate(function)

    def compile_for_any(self, function: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
        return CompiledForAny(function, writes)

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        recording = RECORDING.get()
        (super().when if recording is None else recording.when)(condition, action)

    reads_out_of_turn = passes_run_behind = True

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        array = value_of(scalar)
        array.copy_to_host_async()
        return lambda: _on_host(array, copy=True)[()]  # type: ignore[return-value]


def _kinds(read: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Any] | None:
    """The shapes, types, devices and layouts, or None unless `read` gives JAX arrays that have values."""
    try:
        arrays = list(map(read, tensors))
        return None if any(map(_IS_DELETED, arrays)) else list(map(_KIND, arrays))
    except (AttributeError, jax.errors.ConcretizationTypeError):
        return None


def _narrowed(array: Array) -> Array:
    """JAX itself would wrap a number around without a word."""
    narrow = array.astype(_NARROWER_INTEGER[array.dtype.name])
    if not np.array_equal(narrow, array):
        raise InvalidValueError(
            f"An array of {array.dtype} has the value {array[narrow != array].flat[0]}, which does not fit JAX's "
            f"{narrow.dtype}. Turn on jax_enable_x64."
        )
    return narrow
