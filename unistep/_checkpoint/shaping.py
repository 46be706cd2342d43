"""Lets a model take the form that it had when it was saved, as the framework's own load would.

A lazy layer makes its weights, a buffer that was empty gets its shape, and extra state is set. All of it can be taken
back, and comes before a load's checks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from unistep._checkpoint import extra_states, transfer
from unistep._checkpoint.file import Contents, Stored
from unistep._checkpoint.model import ModelTensors
from unistep.backends._tensors import PART_TYPE, Tensor, TensorInfo


class Saved(NamedTuple):
    """A model's state, by name."""

    tensors: Mapping[str, tuple[str, Stored]]  # Each with its type in the framework.
    states: Mapping[str, Any]
    apart: Mapping[str, Stored]  # The arrays of `states`.

    @classmethod
    def in_file(cls, contents: Contents) -> Saved:
        tensors = {
            name: (contents.manifest[title][name]["dtype"], stored)
            for title in ("weights", "buffers")
            for name, stored in contents.section(title).items()
        }
        return cls(tensors, contents.manifest.get(extra_states.KEY, {}), contents.tensors)


def shape(
    model: ModelTensors, look_up: Callable[[], ModelTensors], saved: Saved, undo: contextlib.ExitStack
) -> set[str]:
    """`look_up` is called after any change, and gives the model anew. Gives the extra states that have been set."""
    done = extra_states.restore(model, saved.states, saved.apart, undo)
    model = look_up() if done else model
    misfits, has_loaded = _misfits(model, saved), False
    for path, loader in extra_states.loaders(model).items():
        prefix, name = f"{path}." if path else "", extra_states.entries_name(path)
        own = {key.removeprefix(prefix): make for key, make in misfits.items() if key.startswith(prefix)}
        has_entries = name in saved.states and not extra_states.is_skipped(loader.layer)
        if own or has_entries:
            with extra_states.refusing(path, loader.layer, "state"):
                entries = extra_states.decoded(model, saved.states[name], saved.apart) if has_entries else None
                loader.load(entries, {key: make() for key, make in own.items()}, undo)
            done, has_loaded = done | {name}, True
    model = look_up() if has_loaded else model
    misfits = _misfits(model, saved) if has_loaded else misfits
    for prefix, module in model.modules.items():
        if own := {key.removeprefix(prefix): make for key, make in misfits.items() if key.startswith(prefix)}:
            model.backend.reshape_buffers(module, own, undo)
    if misfits:
        look_up()
    return done


def replay(model: ModelTensors, fill: Callable[[Collection[str]], None]) -> None:
    """Once the values are in, let the layers' own load code see them. `fill` writes some of them again."""
    for path, loader in extra_states.loaders(model).items():
        try:
            loader.replay()
        finally:  # A hook may have rounded them on their way.
            fill({name for name in model.named() if not path or name.startswith(f"{path}.")})


def _misfits(model: ModelTensors, saved: Saved) -> dict[str, Callable[[], Tensor]]:
    """The saved tensors that the model lacks, or has in another shape or type. Each is read only if it is wanted."""
    tensors, named = model.backend.tensors, model.named()
    home = next((tensors.describe(each).device for each in named.values()), "")
    found: dict[str, Callable[[], Tensor]] = {}
    for name, (dtype, stored) in saved.tensors.items():
        info = tensors.describe(named[name]) if name in named else None
        if info is None or (info.dtype, transfer.as_stored(info)[1]) != (dtype, stored.shape):
            like = TensorInfo(
                stored.shape[:-1] if dtype in PART_TYPE else stored.shape, dtype, info.device if info else home
            )

            def make(stored: Stored = stored, like: TensorInfo = like) -> Tensor:
                with tensors.evaluating(like.device):
                    return transfer.as_tensor(tensors, stored.read(), like)

            found[name] = make
    return found
