"""The random generators in a checkpoint: the framework's, NumPy's global one and Python's."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from unistep._checkpoint import across_ranks
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Contents
from unistep._utils.errors import CheckpointError
from unistep.backends._interface.backend import Backend, Module, RandomSource
from unistep.backends._tensors import Array


def _generators(backend: Backend, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
    # Python's comes last, because making a framework's generator can draw from it.
    shared = {"numpy": RandomSource(_read_numpy, _write_numpy), "python": RandomSource(_read_python, _write_python)}
    return backend.random_sources(modules) | shared


def sources(backend: Backend, modules: Mapping[str, Module], earlier: Mapping[str, Any]) -> dict[str, Source]:
    """`earlier` has states to save in place of the present ones: NumPy's and Python's as those two give them."""
    packers: dict[str, Any] = {"numpy": _read_numpy, "python": _read_python}
    states = {
        name: packers.get(name, np.asarray)(earlier[name]) if name in earlier else generator.read()
        for name, generator in _generators(backend, modules).items()
    }
    return {f"random/{name}": Source.of(state) for name, state in states.items() if state is not None}


def restore(
    backend: Backend, modules: Mapping[str, Module], contents: Contents, undo: contextlib.ExitStack, rank: int = 0
) -> list[str]:
    """Set the generators, and leave the way back on `undo`. Gives those that could not be set.

    A rank that the saved run did not have keeps its own: with another's, the two would draw the same numbers.
    """
    generators, stored = _generators(backend, modules), contents.section(across_ranks.of_rank("random", rank))
    for generator in generators.values():
        if (before := generator.read()) is not None:
            undo.callback(generator.write, before)
    for name in (name for name in generators if name in stored):
        try:
            generators[name].write(stored[name].read())
        except (RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise CheckpointError(
                f"The random state {name!r} does not suit this generator ({error}). Pass random_state=False."
            ) from error
    layers = [prefix + name for prefix, module in modules.items() for name in backend.unreadable_random_layers(module)]
    return [f"random/{name}" for name in stored if name not in generators] + [f"random/layers.{n}" for n in layers]


def _read_numpy(state: Any = None) -> Array | None:
    state = state or np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    return np.array([*state["state"]["key"], state["state"]["pos"], state["gauss"] if state["has_gauss"] else math.nan])


def _write_numpy(state: Array) -> None:
    words, normal = _twister(state)
    np.random.set_state(("MT19937", np.array(words[:-1], np.uint32), words[-1], normal is not None, normal or 0.0))


def _read_python(state: Any = None) -> Array:
    _, words, normal = state or random.getstate()
    return np.array([*words, math.nan if normal is None else normal])


def _write_python(state: Array) -> None:
    random.setstate((3, *_twister(state)))


def _twister(state: Array) -> tuple[tuple[int, ...], float | None]:
    """A Mersenne Twister's 624 words with its place among them, and the normal number that it has in hand."""
    if state.shape != (626,) or not 0 <= state[-2] <= 624:
        raise ValueError("it is not the state of a Mersenne Twister")
    return tuple(map(int, state[:-1])), None if math.isnan(state[-1]) else float(state[-1])
