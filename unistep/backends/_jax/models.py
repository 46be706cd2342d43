"""What a step does with a Flax NNX module besides calling it: modes, precision, buffers, saved state and copies."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import Copier
from unistep.backends._interface.backend import BufferSnapshot, Caster, ExtraState, LazyMapping, Module
from unistep.backends._interface.tensors import Array, Tensor, Tensors
from unistep.backends._jax import devices, structure
from unistep.backends._jax.internals import is_variable, nnx, raw_value, set_raw_value
from unistep.backends._jax.tensors import is_array
from unistep.backends._shared.patching import patched, undoable_state

MODE_FLAGS = ("deterministic", "use_running_average")  # What `Module.eval` sets.
# The attributes through which Flax's layers multiply. None in one of them stands for `dot_general`.
_PRODUCTS = ("dot_general", "conv_general_dilated", "einsum_op")

_Place = tuple[Module, str]


def _places(modules: Sequence[Module], names: Sequence[str]) -> list[_Place]:
    layers = {id(layer): layer for module in modules for layer in structure.layers(module).values()}
    return [(layer, name) for layer in layers.values() for name in names if name in vars(layer)]


@contextlib.contextmanager
def in_mode(module: Module, training: bool) -> Iterator[Module]:
    """Flax has a flag per layer, not per model. In training, the flags stay unless all are as `eval()` leaves them."""
    places = _places([module], MODE_FLAGS)
    if training and not all(vars(layer)[name] for layer, name in places):
        places = [(layer, name) for layer, name in places if vars(layer)[name] is None]  # Flags that are unset.
    with patched([(layer, name, not training) for layer, name in places]):
        yield module


@contextlib.contextmanager
def mixed_precision(dtype: str, modules: Sequence[Module]) -> Iterator[Caster]:
    """Products and convolutions run in `dtype`. Their results are widened again, so the loss stays float32."""
    places = _places(modules, _PRODUCTS)
    if not places or any(vars(layer).get("dot_general_cls") for layer, _ in places):
        raise UnsupportedError(
            f"On JAX, precision={dtype!r} narrows the products of Flax's Linear, LinearGeneral, Einsum and Conv "
            "layers, and this step sees none, or one with a dot_general_cls. Cast inside your own function."
        )
    products = [(layer, name, vars(layer)[name] or jax.lax.dot_general) for layer, name in places]
    with patched([(layer, name, functools.partial(_narrowly, product, dtype)) for layer, name, product in products]):
        yield lambda forward: forward


def _narrowly(product: Callable[..., Any], dtype: str, /, *args: Any, **kwargs: Any) -> Any:
    wide = [isinstance(each, jax.Array) and each.dtype == jnp.float32 for each in args]
    result = product(*(a.astype(dtype) if is_wide else a for a, is_wide in zip(args, wide, strict=True)), **kwargs)
    return result.astype(jnp.float32) if any(wide) and result.dtype == dtype else result


def computes_in_float16(module: Module) -> bool:
    types = (vars(layer)[name] for layer, name in _places([module], ["dtype"]))
    return any(dtype is not None and jnp.dtype(dtype) == jnp.float16 for dtype in types)


def snapshot_buffers(module: Module, tensors: Tensors) -> BufferSnapshot:
    variables = structure.cached_buffers(module)
    values = {name: raw_value(variable) for name, variable in variables.items()}  # Arrays are immutable, so no copies.

    def undo() -> None:
        for name, variable in variables.items():
            value, now = values[name], raw_value(variable)
            is_statistic = issubclass(type(variable), nnx.BatchStat)
            if not is_statistic or (value.shape, value.dtype) == (now.shape, now.dtype):
                set_raw_value(variable, value)
            elif value.shape == now.shape:  # The model has been cast since. If it has been resized, they stay.
                set_raw_value(variable, tensors.cast(value, str(now.dtype)))

    def by_present_name() -> dict[str, Tensor]:
        known = {id(variable): values[name] for name, variable in variables.items()}
        found = ((name, each, known.get(id(each))) for name, each in structure.buffers(module).items())
        return {name: value for name, each, value in found if value is not None and value.shape == each.shape}

    def pairs() -> list[tuple[Tensor, Tensor]] | None:
        found = [(variable, values[name]) for name, variable in variables.items()]
        return found if all(jax.typeof(raw_value(each)) == jax.typeof(value) for each, value in found) else None

    return BufferSnapshot(LazyMapping(by_present_name), undo, pairs)


def random_sources(modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    """The keys and the counts of the models' random streams. JAX has no global generator."""
    return {
        f"layers.{prefix}{name}": RandomSource(
            functools.partial(_read_random, variable), functools.partial(_write_random, variable)
        )
        for prefix, module in modules.items()
        for name, variable in structure.by_first_name(structure.variables(module, nnx.RngState)).items()
    }


def _read_random(variable: Any) -> Array:
    value = raw_value(variable)
    return np.array(jax.random.key_data(value) if _is_key(value) else value)


def _write_random(variable: Any, state: Array) -> None:
    present = _read_random(variable)
    if (state.shape, state.dtype) != (present.shape, present.dtype):
        raise ValueError(f"it is {state.dtype}{list(state.shape)}, not {present.dtype}{list(present.shape)}")
    value = jax.device_put(np.array(state))
    if _is_key(raw_value(variable)):
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(raw_value(variable)))
    set_raw_value(variable, value)


def extra_states(module: Module, saved: Container[str]) -> dict[str, ExtraState]:
    """What `nnx.state` has besides variables that hold arrays: other values in variables, and bare arrays."""
    found = {}
    for name, _, thing, owner in structure.walk(module):
        if is_variable(thing):
            if structure.is_buffer(thing) and (name in saved or not is_array(raw_value(thing))):
                found[name] = undoable_state(owner, thing, raw_value, set_raw_value)
        elif isinstance(thing, nnx.Pytree | list | dict):
            for key, member in structure.members(thing):
                if is_array(member) and not _is_key(member):
                    found[f"{name}.{key}".lstrip(".")] = undoable_state(owner, (thing, key), _member, _set_member)
    return found


def reshape_buffers(module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack) -> None:
    """`nnx.update` gives a variable an array of any shape."""
    for name, _, thing, _ in structure.walk(module):
        if name in saved and is_variable(thing) and structure.is_buffer(thing):
            undo.callback(set_raw_value, thing, raw_value(thing))
            set_raw_value(thing, saved[name]())


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _member(place: _Place) -> Any:
    holder, key = place
    return dict(structure.members(holder))[key]


def _set_member(place: _Place, value: Any) -> None:
    holder, key = place
    if isinstance(holder, dict):
        holder[next(each for each in holder if str(each) == key)] = value
    elif isinstance(holder, list | nnx.List):
        holder[int(key)] = value
    else:
        holder.__dict__[key] = value


class JaxCopier(Copier):
    def parse_device(self, device: object) -> str:
        known = [devices.name_of(each) for each in (*jax.local_devices(), *jax.local_devices(backend="cpu"))]
        given: Any = devices.name_of(device) if isinstance(device, jax.Device) else str(device).lower()
        name = {"cpu:0": "cpu", "gpu": "gpu:0", "cuda": "gpu:0"}.get(given) or str(given).replace("cuda", "gpu")
        if name not in known:
            raise InvalidValueError(f"JAX's devices are {', '.join(dict.fromkeys(known))}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return jax.default_device(devices.named(device)) if device else super().running_on(device)

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        # In one call, since `deepcopy` takes each module alone and would untie what they share.
        copied: list[Module] = nnx.clone(list(modules), graph=True)
        for module in copied if device else ():
            for each in structure.variables(module):
                set_raw_value(each.thing, jax.device_put(raw_value(each.thing), devices.named(device), may_alias=False))
        return copied

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return nnx.Param(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        return original.copy(tensor) if is_variable(original) else tensor
