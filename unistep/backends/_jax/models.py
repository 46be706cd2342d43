"""What a step does with a Flax NNX module besides calling it: modes, precision, buffers, saved state and copies."""

from __future__ import annotations

import contextlib
import functools
import operator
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
from unistep.backends._jax.internals import held, hold, is_variable, nnx
from unistep.backends._jax.tensors import is_array
from unistep.backends._shared.patching import patched

MODE_FLAGS = ("deterministic", "use_running_average")  # What `Module.eval` sets.
# The attributes through which Flax's layers multiply. None in one of them stands for `dot_general`.
_PRODUCTS = ("dot_general", "conv_general_dilated", "einsum_op")

_Place = tuple[Module, str]


def _places(modules: Sequence[Module], names: Sequence[str]) -> list[_Place]:
    layers = {id(layer): layer for module in modules for layer in structure.layers(module).values()}
    return [(layer, name) for layer in layers.values() for name in names if name in vars(layer)]


def _overridden(places: Sequence[_Place], new: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return patched([(layer, name, new(vars(layer)[name])) for layer, name in places])


@contextlib.contextmanager
def in_mode(module: Module, training: bool) -> Iterator[Module]:
    """Flax has a flag per layer, not per model. In training, the flags stay unless all are as `eval()` leaves them."""
    places = _places([module], MODE_FLAGS)
    if training and not all(vars(layer)[name] for layer, name in places):
        places = [(layer, name) for layer, name in places if vars(layer)[name] is None]  # Flags that are unset.
    with _overridden(places, lambda _: not training):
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
    with _overridden(places, lambda product: functools.partial(_narrowly, product or jax.lax.dot_general, dtype)):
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
    values = {name: held(variable) for name, variable in variables.items()}  # Arrays are immutable, so no copies.

    def undo() -> None:
        for name, variable in variables.items():
            value, now = values[name], held(variable)
            is_statistic = issubclass(type(variable), nnx.BatchStat)
            if not is_statistic or (value.shape, value.dtype) == (now.shape, now.dtype):
                hold(variable, value)
            elif value.shape == now.shape:  # The model has been cast since. If it has been resized, they stay.
                hold(variable, tensors.cast(value, str(now.dtype)))

    def by_present_name() -> dict[str, Tensor]:
        known = {id(variable): values[name] for name, variable in variables.items()}
        found = ((name, each, known.get(id(each))) for name, each in structure.buffers(module).items())
        return {name: value for name, each, value in found if value is not None and value.shape == each.shape}

    def pairs() -> list[tuple[Tensor, Tensor]] | None:
        found = [(variable, values[name]) for name, variable in variables.items()]
        return found if all(jax.typeof(held(each)) == jax.typeof(value) for each, value in found) else None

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
    return np.array(jax.random.key_data(held(variable)) if _is_key(held(variable)) else held(variable))


def _write_random(variable: Any, state: Array) -> None:
    present = _read_random(variable)
    if (state.shape, state.dtype) != (present.shape, present.dtype):
        raise ValueError(f"it is {state.dtype}{list(state.shape)}, not {present.dtype}{list(present.shape)}")
    value = jax.device_put(np.array(state))
    if _is_key(held(variable)):
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(held(variable)))
    hold(variable, value)


def extra_states(module: Module, saved: Container[str]) -> dict[str, ExtraState]:
    """What `nnx.state` has besides variables that hold arrays: other values in variables, and bare arrays."""
    found = {}
    for name, _, thing, owner in structure.walk(module):
        if is_variable(thing):
            if structure.is_buffer(thing) and (name in saved or not is_array(held(thing))):
                found[name] = ExtraState(owner, functools.partial(held, thing), functools.partial(_set_value, thing))
        elif isinstance(thing, nnx.Pytree | list | dict):
            for key, member in structure.members(thing):
                if is_array(member) and not _is_key(member):
                    read, write = functools.partial(_member, thing, key), functools.partial(_set_member, thing, key)
                    found[f"{name}.{key}".lstrip(".")] = ExtraState(owner, read, write)
    return found


def reshape_buffers(module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack) -> None:
    """`nnx.update` gives a variable an array of any shape."""
    for each in structure.walk(module):
        if each.name in saved and is_variable(each.thing) and structure.is_buffer(each.thing):
            _set_value(each.thing, saved[each.name](), undo)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _set_value(variable: Any, value: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(hold, variable, held(variable))
    hold(variable, value)


def _member(holder: Any, key: str) -> Any:
    return dict(structure.members(holder))[key]


def _set_member(holder: Any, key: str, value: Any, undo: contextlib.ExitStack) -> None:
    before = _member(holder, key)
    if isinstance(holder, dict):
        put = functools.partial(operator.setitem, holder, next(each for each in holder if str(each) == key))
    elif isinstance(holder, list | nnx.List):
        put = functools.partial(operator.setitem, holder, int(key))
    else:
        put = functools.partial(operator.setitem, vars(holder), key)
    undo.callback(put, before)
    put(value)


class JaxCopier(Copier):
    def parse_device(self, device: object) -> str:
        known = [devices.name_of(each) for each in (*jax.local_devices(), *jax.local_devices(backend="cpu"))]
        given: Any = devices.name_of(device) if isinstance(device, jax.Device) else str(device).lower()
        name = {"cpu:0": "cpu", "gpu": "gpu:0", "cuda": "gpu:0"}.get(given) or str(given).replace("cuda", "gpu")
        if name not in known:
            raise InvalidValueError(f"JAX's devices are {', '.join(dict.fromkeys(known))}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        if not device:
            return super().running_on(device)
        context: AbstractContextManager[object] = jax.default_device(devices.named(device))
        return context

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        # In one call, since `deepcopy` takes each module alone and would untie what they share.
        copied: list[Module] = nnx.clone(list(modules), graph=True)
        for module in copied if device else ():
            for each in structure.variables(module):
                hold(each.thing, jax.device_put(held(each.thing), devices.named(device), may_alias=False))
        return copied

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return nnx.Param(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        return original.copy(tensor) if is_variable(original) else tensor
