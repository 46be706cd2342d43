"""The random generators in a checkpoint. Each rank saves its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from unistep._checkpoint.file import Contents, of_rank
from unistep._checkpoint.tensor_io import Source
from unistep._utils.errors import CheckpointError
from unistep._utils.random_state import RandomGenerators, from_array, to_array
from unistep.backends._interface.backend import Backend, Module


def sources(backend: Backend, modules: Mapping[str, Module], earlier: Mapping[str, Any]) -> dict[str, Source]:
    """The tensors to write. `earlier` has states to save in place of the present ones."""
    generators = RandomGenerators(backend.random_sources(modules))
    states = {**generators.read(), **earlier}
    arrays = {name: to_array(name, states[name]) for name in generators if name in states}
    return {f"random/{name}": Source.of(array) for name, array in arrays.items() if array is not None}


def restore(
    backend: Backend, modules: Mapping[str, Module], contents: Contents, undo: contextlib.ExitStack, rank: int = 0
) -> list[str]:
    """Set the generators, with the reverse pushed on `undo`. Returns the names of those that could not be set.

    A rank that the saved run did not have keeps its own state: with another's, both would draw the same numbers.
    """
    generators, stored = RandomGenerators(backend.random_sources(modules)), contents.section(of_rank("random", rank))
    undo.callback(generators.write, generators.read())
    for name in filter(stored.__contains__, generators):
        try:
            generators.write({name: from_array(name, stored[name].read())})
        except (RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise CheckpointError(
                f"The random state {name!r} does not suit this generator ({error}). Pass random_state=False."
            ) from error
    layers = [prefix + name for prefix, module in modules.items() for name in backend.unreadable_random_layers(module)]
    return [f"random/{name}" for name in stored if name not in generators] + [f"random/layers.{n}" for n in layers]
