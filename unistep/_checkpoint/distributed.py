"""One checkpoint for many ranks. Rank 0 writes it, and every rank reads it.

The file is the one that a single process would write, also when the model's layers are divided among the ranks.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unistep._checkpoint import file
from unistep._checkpoint.file import EXTRA_STATES, named_tables, of_rank, owner_of
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.layer_partition import LayerPartition
from unistep._distributed.process_group import ProcessGroup, digest
from unistep._utils.errors import CheckpointError, CommunicationError
from unistep.backends._interface.tensors import Array

_RANDOM = "random/"
SAVING, LOADING = "step.save()", "step.load()"


def write(
    wire: ProcessGroup,
    path: Path,
    manifest: Mapping[str, Any],
    sources: Mapping[str, Source],
    own: Callable[[], Mapping[str, Source]],
) -> None:
    """Returns, or raises, on all ranks once the file is whole.

    A source that is `collective` is read on all ranks at once, when rank 0 calls for it, so that no rank needs more
    than one whole tensor. `own` gives this rank's own tensors.
    """
    with wire.together(SAVING):
        mine = {name: (each.dtype, each.shape, list(each.read())) for name, each in own().items()}
    everyones = wire.gather(SAVING, mine)
    failure: Exception | None = None
    if wire.rank:
        while (name := wire.broadcast(SAVING, None)) is not None:
            for _ in sources[name].read():
                pass
    else:
        requested = {name: _on_request(wire, name, each) if each.collective else each for name, each in sources.items()}
        for rank, tensors in enumerate(everyones):
            for name, (dtype, shape, blocks) in tensors.items():
                requested[of_rank(name, rank)] = Source(dtype, shape, blocks.__iter__)
        try:
            file.write(path, manifest, requested)
        except CommunicationError:
            raise
        except Exception as error:
            failure = error
        wire.broadcast(SAVING, None)
    try:
        with wire.together(SAVING):
            if failure is not None:
                raise failure
    finally:
        failure = None  # Its traceback holds this frame.


def check_same(wire: ProcessGroup, contents: file.Contents) -> None:
    checksums = wire.all_gather_numbers(LOADING, digest(contents.checksum))[:, 0].tolist()
    if odd := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise CheckpointError(f"Rank {odd[0]} has another file there than rank 0. All ranks must load the same one.")


def _on_request(wire: ProcessGroup, name: str, source: Source) -> Source:
    def read() -> Iterator[Array]:
        wire.broadcast(SAVING, name)
        # All of it at once: the others could not tell where a failing write had stopped.
        return iter(list(source.read()))

    return source._replace(read=read)


def write_divided(
    wire: ProcessGroup,
    division: LayerPartition,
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
        generators = {} if division.comm.rank else _random_states(division, mine)
        rest = {key: source for key, source in mine.items() if not key.startswith(_RANDOM)}
    held = {key: (each.dtype, each.shape) for key, each in sources.items() if division.is_in_stack(owner_of(key))}
    parts = wire.gather(SAVING, (named_tables(manifest), held) if wire.rank < size else None)[:size]
    for table, by_rank in zip(named_tables(manifest), zip(*(tables for tables, _ in parts), strict=True), strict=True):
        merged = division.merged(by_rank)
        table.clear()
        table.update(merged)
    for holder, (_, described) in enumerate(parts[1:], start=1):
        for key, (dtype, shape) in described.items():
            sources[key] = Source(dtype, shape, functools.partial(_receive, wire, holder, sources.get(key)), True)
    # One rank's generators serve its whole pipeline, so that they suit a run with pipelines of another length.
    for pipeline, states in enumerate(wire.gather(SAVING, generators)[::size]):
        sources |= {of_rank(key, pipeline): Source.of(state) for key, state in states.items()}
    write(wire, path, manifest, sources, lambda: rest)


def _random_states(division: LayerPartition, own: Mapping[str, Source]) -> dict[str, Array]:
    """Without those of the blocks' own generators, which are set afresh for each of their steps."""
    wanted = (key for key in own if key.startswith(_RANDOM) and not division.is_in_stack(owner_of(key)))
    return {key: np.concatenate([*own[key].read()], axis=None).reshape(own[key].shape) for key in wanted}


def _receive(wire: ProcessGroup, holder: int, source: Source | None) -> Iterator[Array]:
    if wire.rank == holder and source is not None:
        wire.send(list(source.read()), 0)
    return iter(wire.receive(holder) if wire.rank == 0 else ())


def _name_extra_states(division: LayerPartition, manifest: Mapping[str, Any], sources: dict[str, Source]) -> None:
    """Every rank numbers the arrays in its layers' extra state from 0, so a block's get its name instead."""

    def rename(value: Any, layer: str) -> None:
        if isinstance(value, dict) and isinstance(key := value.get("tensor"), str) and key in sources:
            value["tensor"] = f"{EXTRA_STATES}/{layer}/{key.rpartition('/')[2]}"
            sources[value["tensor"]] = sources.pop(key)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                rename(item, layer)

    for layer, state in manifest.get(EXTRA_STATES, {}).items():
        if division.is_in_stack(layer):
            rename(state, f"{layer}.")


def own_part(division: LayerPartition, contents: file.Contents) -> file.Contents:
    """A file without the other ranks' blocks."""
    return contents.without(division.is_elsewhere)
