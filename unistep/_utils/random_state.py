"""Snapshots of the random generators that a run draws from: a framework's, NumPy's global one and Python's."""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unistep._utils.signals import DeferSignals

# By the generator's name. NumPy's and Python's states stay in their own form, since a loop reads them for every batch.
RandomState: TypeAlias = dict[str, Any]


class RandomSource(NamedTuple):
    """A random generator whose state can be read and written."""

    read: Callable[[], NDArray[Any] | None]
    """Returns the state, or None if the generator has not been made yet."""
    write: Callable[[NDArray[Any]], None]
    """Sets the state to one that `read` returned."""


_GLOBAL: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "numpy": (functools.partial(np.random.get_state, legacy=False), np.random.set_state),
    "python": (random.getstate, random.setstate),  # Last, because making a framework's generator can draw from it.
}


class RandomGenerators:
    """The given generators, with NumPy's global one and Python's."""

    def __init__(self, sources: Mapping[str, RandomSource] | None = None) -> None:
        self._sources: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {**(sources or {}), **_GLOBAL}

    def __iter__(self) -> Iterator[str]:
        """The names, in the order in which the generators must be written."""
        return iter(self._sources)

    def read(self) -> RandomState:
        return {name: state for name, (read, _) in self._sources.items() if (state := read()) is not None}

    def write(self, states: RandomState) -> None:
        """Set the generators that `states` names. A signal cannot leave only some of them set."""
        with DeferSignals():
            for name, (_, write) in self._sources.items():
                if name in states:
                    write(states[name])

    @contextlib.contextmanager
    def fork(self, states: RandomState | None = None) -> Iterator[None]:
        """Run a block, from `states` if they are given, and then put the generators back as they were."""
        before = self.read()
        try:
            if states:
                self.write(states)
            yield
        finally:
            self.write(before)


def seed_globals(*, python: int, numpy: int) -> None:
    random.seed(python)
    np.random.seed(numpy)


def to_array(name: str, state: Any) -> NDArray[Any] | None:
    """A generator's state as a checkpoint stores it. None if NumPy's global generator is not a Mersenne Twister.

    A Mersenne Twister is stored as its 624 words, its position among them, and its spare normal number or NaN.
    """
    if name == "python":
        _, words, normal = state
        return np.array([*words, math.nan if normal is None else normal])
    if name != "numpy":
        return np.asarray(state)
    if state["bit_generator"] != "MT19937":
        return None
    return np.array([*state["state"]["key"], state["state"]["pos"], state["gauss"] if state["has_gauss"] else math.nan])


def from_array(name: str, array: NDArray[Any]) -> Any:
    """The inverse of `to_array`."""
    if name not in _GLOBAL:
        return array
    if array.shape != (626,) or not 0 <= array[-2] <= 624:
        raise ValueError("it is not the state of a Mersenne Twister")
    words, normal = tuple(map(int, array[:-1])), None if math.isnan(array[-1]) else float(array[-1])
    if name == "python":
        return 3, words, normal
    return "MT19937", np.array(words[:-1], np.uint32), words[-1], normal is not None, normal or 0.0
