"""Passes over the user's data, whatever kind of loader holds it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from unistep._model.generators import parts_of
from unistep._scores import on_host
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.trees import map_leaves

NO_BATCH: Any = object()


class Feed:
    """An iterable of batches, or a function that gives one for each pass.

    A rank's shard can be empty. Its first batch is then `NO_BATCH`.
    """

    def __init__(self, label: str, source: Any, *, is_shard: bool = False) -> None:
        is_iterable = isinstance(source, Iterable) or hasattr(type(source), "__getitem__")
        if is_one_batch(source) or isinstance(source, str | bytes | type) or not (is_iterable or callable(source)):
            raise InvalidTypeError(
                f"{label} must be an iterable of batches, such as a loader or [(data, label), ...], or a function "
                f"that returns one; not {type_name(source)}."
            )
        self.label, self.source, self._is_function = label, source, not is_iterable
        self.is_one_shot, self._is_shard = isinstance(source, Iterator), is_shard

    def length(self) -> int | None:
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):
            return None

    def require_passes(self, count: int) -> None:
        if self.is_one_shot and count > 1:
            raise InvalidValueError(
                f"{self.label} is an iterator ({type_name(self.source)}), which one pass uses up, and there are "
                f"{count} epochs to go. Pass a list, the dataset itself, or a function that makes the iterator."
            )

    def may_have_batches(self) -> bool:
        """As far as can be told without starting a loader."""
        return self.peek() is not NO_BATCH if self.is_one_shot else self.length() != 0

    def require_any(self, has_batches: Iterable[object]) -> None:
        """Takes each rank's answer."""
        if not any(has_batches):
            raise self._empty()

    def peek(self) -> Any:
        """The first batch, which the next pass gives too."""
        first, batches = self.open()
        if self.is_one_shot:
            self.source = whole(first, batches)
        return first

    def start_workers(self) -> None:
        """For a resumed run. torch's persistent workers draw a seed in their first pass, which that run has had."""
        if getattr(self.source, "persistent_workers", False):
            iter(self.source)

    def open(self, epoch: int | None = None) -> tuple[Any, Iterator[Any]]:
        """Start a pass: its first batch, and the rest."""
        loader = self.source() if self._is_function else self.source
        if self._is_function and (is_one_batch(loader) or not isinstance(loader, Iterable)):
            raise InvalidTypeError(f"{self.label}() must return an iterable of batches, not {type_name(loader)}.")
        if epoch is not None:
            for part in parts_of(loader).values():
                _call(part, "set_epoch", epoch)
            # A PyDataset shuffles here. Called as the next epoch starts, it draws from a state that can be replayed.
            if epoch:
                _call(loader, "on_epoch_end")
        _call(loader, "on_epoch_begin")
        batches = iter(loader)
        if (first := next(batches, NO_BATCH)) is NO_BATCH and not self._is_shard:
            raise self._empty()
        return first, batches

    def __iter__(self) -> Iterator[Any]:
        return whole(*self.open())

    def run_out(self, batches: Iterator[Any]) -> None:
        """Leave the loader as a whole pass would. A tf.data pass takes its seed as it starts."""
        if not hasattr(self.source, "element_spec"):
            collections.deque(batches, maxlen=0)

    def _empty(self) -> InvalidValueError:
        return InvalidValueError(
            f"{self.label} gave no batches{' on any rank' * self._is_shard}: it is empty, or it is or wraps an "
            "iterator that has been used up. Pass a list, a loader, or a function that makes a new iterator."
        )


def whole(first: Any, rest: Iterator[Any]) -> Iterator[Any]:
    return iter(()) if first is NO_BATCH else itertools.chain([first], rest)


def is_one_batch(thing: object) -> bool:
    return isinstance(thing, Mapping) or (hasattr(thing, "shape") and hasattr(thing, "dtype"))


def fingerprint(batch: Any) -> int:
    """A checksum by which a resumed run can tell that its loader gives what the saved run's did."""
    checksum = 0

    def add(leaf: Any) -> Any:
        nonlocal checksum
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Not every tensor has a NumPy form.
            host = on_host(leaf)
            if isinstance(host, np.ndarray | np.generic) and host.dtype.kind != "O":
                checksum = zlib.crc32(host.tobytes(), checksum)
            elif isinstance(host, int | float | str | bytes):
                checksum = zlib.crc32(repr(host).encode(), checksum)
        return leaf

    map_leaves(add, dict(batch) if isinstance(batch, Mapping) else batch)
    return checksum


def _call(holder: object, method: str, *args: Any) -> None:
    if callable(function := getattr(holder, method, None)):
        function(*args)
