"""Gives each layer random numbers of its own, which do not depend on the rank that holds it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from unistep.backends import _registry
from unistep.backends._interface.backend import Backend


@functools.cache
def stack_part(backend: Backend) -> Any:
    return backend.part("stack", "hold the blocks of a LayerParallel")


def mixed(*numbers: int) -> int:
    """A seed that is unrelated to that of any other numbers."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=4).digest(), "little") >> 1


def seed(part: Any, number: int) -> None:
    part.seed(number)
    random.seed(number)
    np.random.seed(number)


@contextlib.contextmanager
def preserved(backends: Iterable[Backend]) -> Iterator[None]:
    """The global generators are afterwards as they were before, whatever this rank's layers have drawn."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for backend in backends:
            for source in backend.random_sources({}).values():
                if (state := source.read()) is not None:
                    undo.callback(source.write, state)
        yield


def draw_for_weights() -> dict[str, int]:
    """Which framework makes the blocks shows only once one is made. So each generator gives a seed for itself."""
    drawn = {"python": random.getrandbits(31), "numpy": int(np.random.randint(2**31 - 1))}
    with preserved(()):
        return drawn | {each.name: stack_part(each).draw() for each in _registry.imported() if each.has_part("stack")}


@contextlib.contextmanager
def making_weights(drawn: dict[str, int], *key: int) -> Iterator[None]:
    backends = [backend for backend in _registry.imported() if backend.name in drawn and backend.has_part("stack")]
    with preserved(backends), contextlib.ExitStack() as stack:
        for backend in backends:
            stack_part(backend).seed(number := mixed(drawn[backend.name], *key))
            stack.enter_context(stack_part(backend).initializing(number))
        random.seed(mixed(drawn["python"], *key))
        np.random.seed(mixed(drawn["numpy"], *key))
        yield
