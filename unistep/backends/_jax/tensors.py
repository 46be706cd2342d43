"""JAX's arrays, and the `nnx.Variable`s that hold weights and state."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from operator import attrgetter, methodcaller
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.tensor_parts import (
    Bitwise,
    KernelSupport,
    TensorSharding,
    UpdateCompiler,
    Validator,
    Validators,
)
from unistep.backends._interface.tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors
from unistep.backends._jax import devices, internals, ownership
from unistep.backends._jax.internals import is_tracing, is_variable, nnx, raw_value, set_raw_value

_FUNCTIONS = "sqrt exp log tanh floor abs maximum minimum where reshape broadcast_to stack transpose"
_HALF_TYPES = ("float16", "bfloat16")
_NARROWER_INTEGER = {"int64": "int32", "uint64": "uint32"}
_HAVE_FLOAT64 = ("cpu", "gpu")
_KIND, _IS_DELETED = attrgetter("aval", "sharding", internals.LAYOUT), methodcaller("is_deleted")


def value_of(tensor: Tensor) -> Tensor:
    """A variable's array; anything else as it is."""
    if not issubclass(type(tensor), internals.VARIABLES):  # Not `is_variable`: this runs for every gradient.
        return tensor
    recording = _RECORDING.get()
    return raw_value(tensor) if recording is None else recording.get(tensor)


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


class _JaxValidators(Validators):
    def for_gradients(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        read = raw_value if all(map(is_variable, tensors)) else value_of
        kinds = _kinds(read, tensors)
        return lambda others: kinds is not None and _kinds(read, others) == kinds


class _JaxSharding(TensorSharding):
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


class _JaxKernels(KernelSupport):
    def prepare_addresses(self, tensors: Sequence[Tensor]) -> object:
        return ownership.VariableBatch([tensor for tensor in tensors if is_variable(tensor)])


class _JaxXla(UpdateCompiler):
    name = "XLA"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _JittedUpdate(function)

    def compile_for_any(self, function: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
        def update(arrays: list[Tensor], arguments: Any) -> Any:
            placeholders = [nnx.Variable(None, hijax=False, ref=False) for _ in arrays]
            recording = _UpdateTrace(dict(zip(map(id, placeholders), arrays, strict=True)))
            result = _recorded(function, recording, (placeholders, *arguments))
            return (list(map(recording.get, placeholders)), result) if writes else result

        if writes:
            donating = jax.jit(update, donate_argnums=0, keep_unused=True)
            return lambda variables, *arguments: ownership.replace(variables, donating, _values(arguments))
        reading = jax.jit(update)
        return lambda variables, *arguments: reading(list(map(raw_value, variables)), _values(arguments))

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Uses `where`, which XLA fuses into the update. `lax.cond` would make a GPU wait for the host."""
        recording = _RECORDING.get()
        assert recording is not None
        outer = recording.condition
        recording.condition = condition if outer is None else outer & condition
        try:
            action()
        finally:
            recording.condition = outer


class _UpdateTrace:
    """The variables' values, by `id`, while an update is traced. The variables themselves are not changed."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        self._values = values
        self.condition: Tensor | None = None  # If set, an assignment takes effect only where it holds.
        self.read: dict[int, Any] = {}
        self.written: dict[int, Any] = {}

    def get(self, variable: Any) -> Tensor:
        self.read[id(variable)] = variable
        if id(variable) not in self._values:
            self._values[id(variable)] = jnp.zeros_like(raw_value(variable))  # Only while finding the variables.
        return self._values[id(variable)]

    def set(self, variable: Any, value: Tensor) -> None:
        before = self.get(variable)
        self.written[id(variable)], value = variable, devices.partitioned_like(before, value)
        self._values[id(variable)] = value if self.condition is None else jnp.where(self.condition, value, before)


_RECORDING: ContextVar[_UpdateTrace | None] = ContextVar("recording", default=None)


def _recorded(function: Callable[..., Any], recording: _UpdateTrace, arguments: Any) -> Any:
    token = _RECORDING.set(recording)
    try:
        return function(*arguments)
    finally:
        _RECORDING.reset(token)


def _values(arguments: Any) -> Any:
    # Variables are treated as leaves, because flattening one runs Python code.
    leaves, structure = jax.tree.flatten(arguments, is_leaf=is_variable)
    return structure.unflatten([raw_value(leaf) if is_variable(leaf) else leaf for leaf in leaves])


class _JittedUpdate:
    """A function that reads and assigns variables, as a jitted one that donates the arrays which it overwrites.

    JAX's caches get no reference to the variables, so dropping this object frees them at once.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.written: list[Any] = []
        self.read: list[Any] = []
        self._jitted: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        arguments = _values(arguments)
        if self._jitted is None:
            self._jitted = self._compiled(arguments)
        return ownership.replace(self.written, self._jitted, list(map(raw_value, self.read)), arguments)

    def _compiled(self, arguments: Any) -> Callable[..., Any]:
        function, found = weakref.proxy(self._function), _UpdateTrace({})
        found_weakly, this = weakref.proxy(found), weakref.proxy(self)
        jax.eval_shape(lambda arguments: _recorded(function, found_weakly, arguments), arguments)
        self.written = list(found.written.values())
        self.read = [variable for key, variable in found.read.items() if key not in found.written]

        def update(written: list[Tensor], read: list[Tensor], arguments: Any) -> Any:
            recording = _UpdateTrace(dict(zip(map(id, this.written + this.read), written + read, strict=True)))
            result = _recorded(function, recording, arguments)
            return list(map(recording.get, this.written)), result

        # `keep_unused` lets an old value that the update does not read still donate its memory.
        jitted: Callable[..., Any] = jax.jit(update, donate_argnums=0, keep_unused=True)
        return jitted


class JaxTensors(Tensors):
    library = types.SimpleNamespace(
        # By default a GPU multiplies float32 matrices with ten bits of precision.
        matmul=functools.partial(jnp.matmul, precision="highest"),
        concat=jnp.concatenate,
        **{name: getattr(jnp, name) for name in _FUNCTIONS.split()},
    )
    loses_nan = frozenset({"maximum", "minimum", "max", "exp"})  # Under XLA on the CPU, at some sizes.

    sharding, kernels, compiler = _JaxSharding(), _JaxKernels(), _JaxXla()
    validators_class = _JaxValidators
    reads_out_of_order = dispatches_asynchronously = True

    def owns(self, thing: object) -> bool:
        return is_array(raw_value(thing)) if is_variable(thing) else isinstance(thing, jax.Array)

    def describe(self, tensor: Tensor) -> TensorInfo:
        array = raw_value(tensor) if is_variable(tensor) else tensor
        if isinstance(array, np.ndarray):
            array = ownership.copied(array)
        shape, dtype = tuple(array.shape), str(array.dtype)
        if isinstance(array, jax.core.Tracer):
            return TensorInfo(shape, dtype, "")
        if array.is_deleted():
            defect = "has been deleted, as by a jitted function that it was donated to"
            return TensorInfo(shape, dtype, "", defect=defect)
        if (device := devices.holding(array)) != "cpu":
            return TensorInfo(shape, dtype, device, obstacle="" if device else "it is spread over several devices")
        if not internals.is_row_major(array):
            return TensorInfo(shape, dtype, device, obstacle="it has a layout of its own")
        strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        return TensorInfo(shape, dtype, device, strides)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Each variable gets memory that no other array shares, until its array is next read."""
        if variables := {id(tensor): tensor for tensor in tensors if issubclass(type(tensor), internals.VARIABLES)}:
            ownership.make_exclusive(list(variables.values()))
            tensors = [raw_value(tensor) if id(tensor) in variables else tensor for tensor in tensors]
        return [array.block_until_ready().unsafe_buffer_pointer() for array in tensors]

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
        # XLA drops a cast to a half type that a cast back follows, but master weights rely on that rounding.
        return jax.lax.optimization_barrier(result) if dtype in _HALF_TYPES and is_tracing() else result

    def copy(self, tensor: Tensor) -> Tensor:
        array = value_of(tensor)
        return array if isinstance(array, jax.core.Tracer) else ownership.copied(array)

    def assign(self, target: Tensor, value: Tensor) -> None:
        value = self.detach(value)
        if recording := _RECORDING.get():
            recording.set(target, value)
            return
        if getattr(raw_value(target), "committed", False):
            with jax.enable_x64(True):
                value = jax.device_put(value, raw_value(target).sharding, may_alias=False)
        set_raw_value(target, value)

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
    """JAX itself would silently wrap a number around."""
    narrow = array.astype(_NARROWER_INTEGER[array.dtype.name])
    if not np.array_equal(narrow, array):
        raise InvalidValueError(
            f"An array of {array.dtype} has the value {array[narrow != array].flat[0]}, which does not fit JAX's "
            f"{narrow.dtype}. Turn on jax_enable_x64."
        )
    return narrow
