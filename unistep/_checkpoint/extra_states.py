"""What layers keep beside their tensors: extra state, vocabularies, and further entries of their state dicts.

Restoring it can change a model's form, as the framework's own load would: a lazy layer makes its weights, and an empty
buffer gets its shape. So it comes before a load's checks, and each change pushes its reverse on an `undo` stack.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unistep._checkpoint import codec, tensor_io
from unistep._checkpoint.file import EXTRA_STATES, Contents
from unistep._checkpoint.model import OTHER, ModelTensors
from unistep._checkpoint.tensor_io import Source, Stored
from unistep._utils.errors import CheckpointError, InvalidTypeError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, CustomLoader, ExtraState, Module
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor, TensorInfo

_ENTRIES = "state_dict()"  # After a layer's name.
_SKIPPED = "_unistep_skips_extra_state"
# Values that the codec lacks are saved as dicts, whose key `$kind` names their kind.
_KIND = "$kind"
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


def skip_extra_state(layer: Any) -> None:
    """Leave a layer's extra state out of checkpoints, as for one that holds an object which a file cannot.

    Its weights and buffers are still saved, and so is the extra state of the layers inside it.
    """
    name = _registry.name_of(layer)
    if name is None or not _registry.load(name).is_module(layer):
        raise InvalidTypeError(f"skip_extra_state takes a layer or a model, not {type_name(layer)}.")
    vars(layer)[_SKIPPED] = True


class SavedModel(NamedTuple):
    """A model's state, by name."""

    tensors: Mapping[str, tuple[str, Stored]]  # Each with its type in the framework.
    states: Mapping[str, Any]
    arrays: Mapping[str, Stored]  # The arrays of `states`.

    @classmethod
    def in_file(cls, contents: Contents) -> SavedModel:
        tensors = {
            name: (contents.manifest[title][name]["dtype"], stored)
            for title in ("weights", "buffers")
            for name, stored in contents.section(title).items()
        }
        return cls(tensors, contents.manifest.get(EXTRA_STATES, {}), contents.tensors)


def gathered(model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
    """The extra states as entries of a manifest, and the arrays in them as tensors to write."""
    arrays: dict[str, Array] = {}
    return {EXTRA_STATES: encoded(model, arrays)}, {name: Source.of(array) for name, array in arrays.items()}


def encoded(model: ModelTensors, arrays: dict[str, Array] | None = None) -> dict[str, Any]:
    """The states by layer. Raises for one that only a pickle could hold, unless its model is not trained."""
    states = {name: (each.layer, each.read()) for name, each in _holders(model).items()}
    for path, loader in _loaders(model).items():
        if entries := _entries(loader):
            states[_entries_name(path)] = loader.layer, entries
    result = {}
    for name, (layer, state) in states.items():
        label = f"The extra state of {name or type(layer).__name__!r}"
        try:
            plain = _to_plain(model.backend, state)
            result[name] = codec.encode(plain, label, model.backend.tensors, arrays, EXTRA_STATES)
        except (InvalidTypeError, RecursionError) as error:
            cause = f"{label} contains itself." if isinstance(error, RecursionError) else error
            if not name.startswith(OTHER):
                raise InvalidTypeError(
                    f"{cause} To go without it, pass the {type(layer).__name__} to unistep.skip_extra_state."
                ) from None
    return result


def restore(
    model: ModelTensors,
    states: Mapping[str, Any],
    arrays: Mapping[str, Any],
    undo: contextlib.ExitStack,
    *,
    only_portable: bool = False,
) -> set[str]:
    """Set the states that need no load hook, and return their names."""
    done = set()
    for name, holder in _holders(model, states).items():
        if name in states and (holder.is_portable or not only_portable):
            with _naming_failures(name, holder.layer):
                holder.write(_decode(model, states[name], arrays), undo)
            done.add(name)
    return done


def restore_form(
    model: ModelTensors, look_up: Callable[[], ModelTensors], saved: SavedModel, undo: contextlib.ExitStack
) -> set[str]:
    """Give a model its saved extra states and tensor shapes, and return the names of the states that were set.

    `look_up` lists the model's tensors again, after a change.
    """
    done = restore(model, saved.states, saved.arrays, undo)
    model = look_up() if done else model
    mismatched, has_loaded = _mismatched(model, saved), False
    for path, loader in _loaders(model).items():
        prefix, name = f"{path}." if path else "", _entries_name(path)
        own = {key.removeprefix(prefix): make for key, make in mismatched.items() if key.startswith(prefix)}
        has_entries = name in saved.states and not _is_skipped(loader.layer)
        if own or has_entries:
            with _naming_failures(path, loader.layer, "state"):
                entries = _decode(model, saved.states[name], saved.arrays) if has_entries else None
                loader.load(entries, {key: make() for key, make in own.items()}, undo)
            done, has_loaded = done | {name}, True
    model = look_up() if has_loaded else model
    mismatched = _mismatched(model, saved) if has_loaded else mismatched
    for prefix, module in model.modules.items():
        if own := {key.removeprefix(prefix): make for key, make in mismatched.items() if key.startswith(prefix)}:
            model.backend.reshape_buffers(module, own, undo)
    if mismatched:
        look_up()
    return done


def run_load_hooks(model: ModelTensors, fill: Callable[[Collection[str]], None]) -> None:
    """Run the layers' own load code once the values are in place. `fill` writes the named tensors again."""
    for path, loader in _loaders(model).items():
        try:
            loader.replay()
        finally:  # A hook may have rounded them.
            fill({name for name in model.named() if not path or name.startswith(f"{path}.")})


def not_carried(model: ModelTensors, saved: Collection[str], done: Collection[str]) -> list[str]:
    """What the file has and the model was not given, and what the model has and the file lacks."""
    skipped = {name for name, each in _all_holders(model, saved).items() if _is_skipped(each.layer)}
    loaders = {_entries_name(path): each for path, each in _loaders(model).items()}
    skipped |= {name for name, each in loaders.items() if _is_skipped(each.layer)}
    wanted = [name for name, each in _holders(model).items() if name not in done and each.read() is not None]
    wanted += [name for name, each in loaders.items() if name not in done and _entries(each)]
    lost = dict.fromkeys(name for name in (*saved, *wanted) if name not in done and name not in skipped)
    return [f"extra state of {name or 'the model'}" for name in lost]


@contextlib.contextmanager
def _naming_failures(name: str, layer: Module, what: str = "extra state") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{name or type(layer).__name__!r} cannot take its saved {what} ({error!r}).") from error


def _loaders(model: ModelTensors) -> dict[str, CustomLoader]:
    return {
        (prefix + path).rstrip("."): loader
        for prefix, module in model.modules.items()
        for path, loader in model.backend.custom_loaders(module).items()
    }


def _entries_name(path: str) -> str:
    return f"{path}.{_ENTRIES}" if path else _ENTRIES


def _is_skipped(layer: Module) -> bool:
    return _SKIPPED in vars(layer)


def _entries(loader: CustomLoader) -> dict[str, Any]:
    return {} if _is_skipped(loader.layer) else loader.entries()


def _holders(model: ModelTensors, saved: Collection[str] = ()) -> dict[str, ExtraState]:
    return {name: each for name, each in _all_holders(model, saved).items() if not _is_skipped(each.layer)}


def _all_holders(model: ModelTensors, saved: Collection[str]) -> dict[str, ExtraState]:
    found: dict[str, ExtraState] = {}
    for prefix, module in model.modules.items():
        own = {name.removeprefix(prefix) for name in saved if name.startswith(prefix)}
        found |= {(prefix + name).rstrip("."): each for name, each in model.backend.extra_states(module, own).items()}
    return found


def _mismatched(model: ModelTensors, saved: SavedModel) -> dict[str, Callable[[], Tensor]]:
    """The saved tensors that the model lacks, or has in another shape or type. Each is read only if it is wanted."""
    tensors, named = model.backend.tensors, model.named()
    home = next((tensors.describe(each).device for each in named.values()), "")

    def make(stored: Stored, like: TensorInfo) -> Tensor:
        with tensors.evaluating(like.device):
            return tensor_io.as_tensor(tensors, stored.read(), like)

    found: dict[str, Callable[[], Tensor]] = {}
    for name, (dtype, stored) in saved.tensors.items():
        info = tensors.describe(named[name]) if name in named else None
        if info is None or (info.dtype, tensor_io.as_stored(info)[1]) != (dtype, stored.shape):
            shape = stored.shape[:-1] if dtype in PART_TYPE else stored.shape
            found[name] = partial(make, stored, TensorInfo(shape, dtype, info.device if info else home))
    return found


def _decode(model: ModelTensors, state: Any, arrays: Mapping[str, Any]) -> Any:
    return _from_plain(model.backend, codec.decode(state, model.backend.tensors, arrays))


def _to_plain(backend: Backend, value: Any) -> Any:
    """A value of an unknown type is left as it is, and the codec then refuses it."""
    kind, tensors = type(value), backend.tensors
    if kind in (list, tuple):
        return kind(_to_plain(backend, item) for item in value)
    if kind in _MAPPINGS.values():
        items = {key: _to_plain(backend, item) for key, item in value.items()}
        return items if kind is dict and _KIND not in items else {_KIND: kind.__name__, "items": list(items.items())}
    if kind in _SETS.values():
        return {_KIND: kind.__name__, "items": _to_plain(backend, list(value))}
    if kind in _BYTES.values():
        return {_KIND: kind.__name__, "array": np.frombuffer(value, np.uint8)}
    if (data := backend.as_data(value)) is not None:
        return {_KIND: "framework", "data": _to_plain(backend, data)}
    if tensors.owns(value) and tensor_io.bits_type((info := tensors.describe(value)).dtype):
        return {_KIND: "bits", "array": tensors.to_bits(value), "device": info.device, "dtype": info.dtype}
    return value


def _from_plain(backend: Backend, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_from_plain(backend, item) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind is None or kind in _MAPPINGS:
        items = value.items() if kind is None else value["items"]
        return _MAPPINGS[kind or "dict"]((key, _from_plain(backend, item)) for key, item in items)
    if kind in _SETS:
        return _SETS[kind](_from_plain(backend, value["items"]))
    if kind in _BYTES:
        return _BYTES[kind](value["array"].tobytes())
    if kind == "bits":
        return backend.tensors.from_bits(value["array"], value["device"], value["dtype"])
    return backend.from_data(_from_plain(backend, value["data"]))
