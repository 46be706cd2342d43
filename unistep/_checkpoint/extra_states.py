"""What layers keep beside their tensors: extra state, vocabularies, and the further entries of their state dicts."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from unistep._checkpoint import codec, state_values
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.model import OTHER, ModelTensors
from unistep._utils.errors import CheckpointError, InvalidTypeError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import ExtraState, Module, CustomLoader
from unistep.backends._tensors import Array

KEY = "extra_states"
_ENTRIES = "state_dict()"  # After a layer's name.
_SKIPPED = "_unistep_skips_extra_state"


def skip_extra_state(layer: Any) -> None:
    """Leave a layer's extra state out of checkpoints, as for one that holds an object which a file cannot.

    Its weights and buffers are still saved, and so is the extra state of the layers inside it.
    """
    name = _registry.name_of(layer)
    if name is None or not _registry.load(name).is_module(layer):
        raise InvalidTypeError(f"skip_extra_state takes a layer or a model, not {type_name(layer)}.")
    vars(layer)[_SKIPPED] = True


def gathered(model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
    """Its part of a manifest, and its tensors."""
    arrays: dict[str, Array] = {}
    return {KEY: encoded(model, arrays)}, {name: Source.of(array) for name, array in arrays.items()}


def encoded(model: ModelTensors, apart: dict[str, Array] | None = None) -> dict[str, Any]:
    """By name. Raises for state that only a pickle could hold, unless it is a teacher's."""
    states = {name: (each.layer, each.read()) for name, each in _holders(model).items()}
    states |= {entries_name(path): (each.layer, found) for path, each in loaders(model).items() if (found := _of(each))}
    result = {}
    for name, (layer, state) in states.items():
        label = f"The extra state of {name or type(layer).__name__!r}"
        try:
            plain = state_values.plain(model.backend, state)
            result[name] = codec.encode(plain, label, model.backend.tensors, apart, KEY)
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
    apart: Mapping[str, Any],
    undo: contextlib.ExitStack,
    *,
    only_portable: bool = False,
) -> set[str]:
    """Set the states that need no `CustomLoader`, and leave the way back on `undo`. Gives their names."""
    done = set()
    for name, holder in _holders(model, states).items():
        if name in states and (holder.is_portable or not only_portable):
            with refusing(name, holder.layer):
                holder.write(decoded(model, states[name], apart), undo)
            done.add(name)
    return done


def decoded(model: ModelTensors, state: Any, apart: Mapping[str, Any]) -> Any:
    return state_values.rebuilt(model.backend, codec.decode(state, model.backend.tensors, apart))


def not_carried(model: ModelTensors, saved: Collection[str], done: Collection[str]) -> list[str]:
    """What the file has and the model was not given, and what the model has and the file lacks."""
    skipped = {name for name, each in _all_holders(model, saved).items() if is_skipped(each.layer)}
    skipped |= {entries_name(path) for path, each in loaders(model).items() if is_skipped(each.layer)}
    wanted = [name for name, each in _holders(model).items() if name not in done and each.read() is not None]
    wanted += [name for path, each in loaders(model).items() if (name := entries_name(path)) not in done and _of(each)]
    lost = dict.fromkeys(name for name in (*saved, *wanted) if name not in done and name not in skipped)
    return [f"extra state of {name or 'the model'}" for name in lost]


@contextlib.contextmanager
def refusing(name: str, layer: Module, what: str = "extra state") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{name or type(layer).__name__!r} cannot take its saved {what} ({error!r}).") from error


def loaders(model: ModelTensors) -> dict[str, CustomLoader]:
    return {
        (prefix + path).rstrip("."): loader
        for prefix, module in model.modules.items()
        for path, loader in model.backend.own_loaders(module).items()
    }


def entries_name(path: str) -> str:
    return f"{path}.{_ENTRIES}" if path else _ENTRIES


def is_skipped(layer: Module) -> bool:
    return _SKIPPED in vars(layer)


def _of(loader: CustomLoader) -> dict[str, Any]:
    return {} if is_skipped(loader.layer) else loader.entries()


def _holders(model: ModelTensors, saved: Collection[str] = ()) -> dict[str, ExtraState]:
    return {name: each for name, each in _all_holders(model, saved).items() if not is_skipped(each.layer)}


def _all_holders(model: ModelTensors, saved: Collection[str]) -> dict[str, ExtraState]:
    found: dict[str, ExtraState] = {}
    for prefix, module in model.modules.items():
        own = {name.removeprefix(prefix) for name in saved if name.startswith(prefix)}
        found |= {(prefix + name).rstrip("."): each for name, each in model.backend.extra_states(module, own).items()}
    return found
