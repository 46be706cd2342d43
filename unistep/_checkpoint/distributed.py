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
    group: ProcessGroup,
    path: Path,
    manifest: Mapping[str, Any],
    sources: Mapping[str, Source],
    own: Callable[[], Mapping[str, Source]],
) -> None:
    """Returns, or raises, on all ranks once the file is whole.

    A source that is `collective` is read on all ranks at once, when rank 0 requests it, so that no rank needs more
    than one whole tensor. `own` gives this rank's own tensors.
    """
    with group.sharing_errors(SAVING):
        local = {name: (each.dtype, each.shape, list(each.read())) for name, each in own().items()}
    by_rank = group.all_gather_object(SAVING, local)
    if group.rank:
        while (name := group.broadcast_object(SAVING, None)) is not None:
            for _ in sources[name].read():
                pass
        return
    everything = {name: _on_request(group, name, each) if each.collective else each for name, each in sources.items()}
    for rank, tensors in enumerate(by_rank):
        for name, (dtype, shape, blocks) in tensors.items():
            everything[of_rank(name, rank)] = Source(dtype, shape, blocks.__iter__)
    try:
        file.write(path, manifest, everything)
    except CommunicationError:  # The other ranks have had it too, and have left.
        raise
    except Exception as error:
        group.report_failure(SAVING, error)
        raise
    group.broadcast_object(SAVING, None)


def check_same(group: ProcessGroup, contents: file.Contents) -> None:
    checksums = group.all_gather_numbers(LOADING, digest(contents.checksum))[:, 0].tolist()
    if odd := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise CheckpointError(f"Rank {odd[0]} has another file there than rank 0. All ranks must load the same one.")


def _on_request(group: ProcessGroup, name: str, source: Source) -> Source:
    def read() -> Iterator[Array]:
        group.broadcast_object(SAVING, name)
        # All of it at once: the others could not tell where a failing write had stopped.
        return iter(list(source.read()))

    return source._replace(read=read)


def write_divided(
    group: ProcessGroup,
    partition: LayerPartition,
    path: Path,
    manifest: Mapping[str, Any],
    sources: Mapping[str, Source],
    own: Callable[[], Mapping[str, Source]],
) -> None:
    """Gathers the layers of a pipeline on rank 0, one tensor at a time. `group` starts with that pipeline's ranks."""
    size, sources, manifest = partition.comm.size, dict(sources), copy.deepcopy(manifest)
    with group.sharing_errors(SAVING):
        _name_extra_states(partition, manifest, sources)
        local = own()
        generators = {} if partition.comm.rank else _random_states(partition, local)
        rest = {key: source for key, source in local.items() if not key.startswith(_RANDOM)}
    held = {key: (each.dtype, each.shape) for key, each in sources.items() if partition.is_in_stack(owner_of(key))}
    parts = group.all_gather_object(SAVING, (named_tables(manifest), held) if group.rank < size else ([], {}))[:size]
    for table, columns in zip(named_tables(manifest), zip(*(tables for tables, _ in parts), strict=True), strict=True):
        merged = partition.merged(columns)
        table.clear()
        table.update(merged)
    for holder, (_, described) in enumerate(parts[1:], start=1):
        for key, (dtype, shape) in described.items():
            sources[key] = Source(dtype, shape, functools.partial(_receive, group, holder, sources.get(key)), True)
    # One rank's generators serve its whole pipeline, so that they suit a run with pipelines of another length.
    for pipeline, states in enumerate(group.all_gather_object(SAVING, generators)[::size]):
        sources |= {of_rank(key, pipeline): Source.of(state) for key, state in states.items()}
    write(group, path, manifest, sources, lambda: rest)


def _random_states(partition: LayerPartition, own: Mapping[str, Source]) -> dict[str, Array]:
    """Without those of the blocks' own generators, which are set afresh for each of their steps."""
    wanted = (key for key in own if key.startswith(_RANDOM) and not partition.is_in_stack(owner_of(key)))
    return {key: np.concatenate([*own[key].read()], axis=None).reshape(own[key].shape) for key in wanted}


def _receive(group: ProcessGroup, holder: int, source: Source | None) -> Iterator[Array]:
    if group.rank == holder and source is not None:
        group.send(list(source.read()), 0)
    return iter(group.receive(holder) if group.rank == 0 else ())


def _name_extra_states(partition: LayerPartition, manifest: Mapping[str, Any], sources: dict[str, Source]) -> None:
    """Every rank numbers the arrays in its layers' extra state from 0, so a block's get its name instead."""

    def rename(value: Any, layer: str) -> None:
        if isinstance(value, dict) and isinstance(key := value.get("tensor"), str) and key in sources:
            value["tensor"] = f"{EXTRA_STATES}/{layer}/{key.rpartition('/')[2]}"
            sources[value["tensor"]] = sources.pop(key)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                rename(item, layer)

    for layer, state in manifest.get(EXTRA_STATES, {}).items():
        if partition.is_in_stack(layer):
            rename(state, f"{layer}.")


def own_part(partition: LayerPartition, contents: file.Contents) -> file.Contents:
    return contents.without(partition.is_elsewhere)
