"""One checkpoint for many ranks. Rank 0 writes it, and every rank reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from unistep._checkpoint import file
from unistep._checkpoint.blocks import Source
from unistep._communication.wire import Wire, digest
from unistep._utils.errors import CheckpointError, CommunicationError
from unistep.backends._tensors import Array

SAVING, LOADING = "step.save()", "step.load()"


def of_rank(name: str, rank: int) -> str:
    """Where a file has what each rank saves for itself. Rank 0's is where a single process has it."""
    return f"ranks/{rank}/{name}" if rank else name


def write(
    wire: Wire,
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
        called = {name: _called_for(wire, name, each) if each.collective else each for name, each in sources.items()}
        for rank, tensors in enumerate(everyones):
            for name, (dtype, shape, blocks) in tensors.items():
                called[of_rank(name, rank)] = Source(dtype, shape, blocks.__iter__)
        try:
            file.write(path, manifest, called)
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


def check_same(wire: Wire, contents: file.Contents) -> None:
    checksums = wire.meet(LOADING, digest(contents.checksum))[:, 0].tolist()
    if odd := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise CheckpointError(f"Rank {odd[0]} has another file there than rank 0. All ranks must load the same one.")


def _called_for(wire: Wire, name: str, source: Source) -> Source:
    def read() -> Iterator[Array]:
        wire.broadcast(SAVING, name)
        # All of it at once: the others could not tell where a failing write had stopped.
        return iter(list(source.read()))

    return source._replace(read=read)
