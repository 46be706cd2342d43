"""The checkpoint of a model whose layers lie on several ranks. It is the file that one process would write."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unistep._checkpoint import across_ranks, extra_states
from unistep._checkpoint.across_ranks import SAVING
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import FROZEN_LAYERS
from unistep._communication.division import Division
from unistep._communication.wire import Wire
from unistep.backends._tensors import Array

# What comes before the name of a weight or a layer in that of a stored tensor.
_SECTION = re.compile(
    r"(?:weights|buffers|optimizer|ema|averaged|extra_states|window/\w+)/|(?:ranks/\d+/)?random/layers\."
)
_RANDOM = "random/"


def subject(key: str) -> str:
    section = _SECTION.match(key)
    return key[section.end() :] if section else ""


def _tables(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of a manifest that go by the names of weights or layers."""
    step = manifest["step"]
    tables = [manifest.get(title, {}) for title in ("weights", "buffers", "layers", FROZEN_LAYERS, extra_states.KEY)]
    return [*tables, step["names"], step["optimizer"]["weights"]] if step else tables


def own_part(division: Division, contents: Contents) -> Contents:
    """A file without the other ranks' blocks."""
    return without(contents, division.is_elsewhere)


def without(contents: Contents, is_dropped: Callable[[str], bool]) -> Contents:
    """A file without some weights and layers, by name, and without all that belongs to those."""
    manifest = copy.deepcopy(contents.manifest)
    for table in _tables(manifest):
        for name in list(filter(is_dropped, table)):
            del table[name]
    tensors = {key: stored for key, stored in contents.tensors.items() if not is_dropped(subject(key))}
    return contents._replace(manifest=manifest, tensors=tensors)


def write(
    wire: Wire,
    division: Division,
    path: Path,
    manifest: Mapping[str, Any],
    sources: Mapping[str, Source],
    own: Callable[[], Mapping[str, Source]],
) -> None:
    """`wire` has all ranks, and starts with those of one division, in their order. One tensor travels at a time."""
    size, sources, manifest = division.comm.size, dict(sources), copy.deepcopy(manifest)
    with wire.together(SAVING):
        _name_extra_states(division, manifest, sources)
        mine = own()
        generators = {} if division.comm.rank else _states(division, mine)
        rest = {key: source for key, source in mine.items() if not key.startswith(_RANDOM)}
    held = {key: (each.dtype, each.shape) for key, each in sources.items() if division.is_in_stack(subject(key))}
    parts = wire.gather(SAVING, (_tables(manifest), held) if wire.rank < size else None)[:size]
    for table, by_rank in zip(_tables(manifest), zip(*(tables for tables, _ in parts), strict=True), strict=True):
        merged = division.merged(by_rank)
        table.clear()
        table.update(merged)
    for holder, (_, described) in enumerate(parts[1:], start=1):
        for key, (dtype, shape) in described.items():
            sources[key] = Source(dtype, shape, functools.partial(_fetched, wire, holder, sources.get(key)), True)
    # One rank's generators serve its whole pipeline, so that they suit a run with pipelines of another length.
    for pipeline, states in enumerate(wire.gather(SAVING, generators)[::size]):
        sources |= {across_ranks.of_rank(key, pipeline): Source.of(state) for key, state in states.items()}
    across_ranks.write(wire, path, manifest, sources, lambda: rest)


def _states(division: Division, own: Mapping[str, Source]) -> dict[str, Array]:
    """Without those of the blocks' own generators, which are set afresh for each of their steps."""
    wanted = (key for key in own if key.startswith(_RANDOM) and not division.is_in_stack(subject(key)))
    return {key: np.concatenate([*own[key].read()], axis=None).reshape(own[key].shape) for key in wanted}


def _fetched(wire: Wire, holder: int, source: Source | None) -> Iterator[Array]:
    if wire.rank == holder and source is not None:
        wire.send(list(source.read()), 0)
    return iter(wire.receive(holder) if wire.rank == 0 else ())


def _name_extra_states(division: Division, manifest: Mapping[str, Any], sources: dict[str, Source]) -> None:
    """Every rank numbers the arrays in its layers' extra state from 0, so a block's get its name instead."""

    def rename(value: Any, layer: str) -> None:
        if isinstance(value, dict) and isinstance(key := value.get("tensor"), str) and key in sources:
            value["tensor"] = f"{extra_states.KEY}/{layer}/{key.rpartition('/')[2]}"
            sources[value["tensor"]] = sources.pop(key)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                rename(item, layer)

    for layer, state in manifest.get(extra_states.KEY, {}).items():
        if division.is_in_stack(layer):
            rename(state, f"{layer}.")
