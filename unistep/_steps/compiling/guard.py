"""Notices when a Python value that a graph has frozen is no longer the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class _Watch(NamedTuple):
    label: str
    read: Callable[[], Any]
    same: Callable[[Any, Any], bool]
    value: Any
    is_users: bool  # False for what only the framework reads, which keeps caches in its layers.
    restore: Callable[[], None] | None = None

    def holds(self) -> bool:
        return self.same(self.read(), self.value)


class Guard:
    """`holds` runs on every step, so nearly all that it does is compare identities."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._quick: tuple[list[Callable[[], Any]], list[Any], list[_Watch]] | None = None

    def watch(self, label: str, read: Callable[[], Any], is_users: bool) -> Any:
        """Watch one reference, and give its value."""
        self._watches.append(_Watch(label, read, _same, read(), is_users))
        return self._watches[-1].value

    def watch_equality(self, label: str, read: Callable[[], Any]) -> None:
        self._watches.append(_Watch(label, read, _equal, read(), is_users=True))

    def watch_items(self, label: str, container: Any, is_users: bool) -> None:
        """Watch which items a list, a set or a dict has."""
        read = functools.partial(_keys_and_values if isinstance(container, Mapping) else tuple, container)
        kept = dict(container) if isinstance(container, Mapping) else list(container)

        def restore() -> None:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(kept)

        self._watches.append(_Watch(label, read, _same_items, read(), is_users, restore))

    def watch_array(self, label: str, array: Any) -> None:
        kept = array.tobytes()

        def restore() -> None:
            array[...] = np.frombuffer(kept, array.dtype).reshape(array.shape)

        self._watches.append(_Watch(label, array.tobytes, _equal, kept, True, restore))

    def holds(self) -> bool:
        if self._quick is None:
            plain = [watch for watch in self._watches if watch.same is _same]
            rest = [watch for watch in self._watches if watch.same is not _same]
            self._quick = [watch.read for watch in plain], [watch.value for watch in plain], rest
        readers, values, rest = self._quick
        now = [read() for read in readers]
        if not all(map(is_, now, values)):
            if not all(map(_same, now, values)):
                return False
            values[:] = now  # A number was replaced by an equal one.
        return all(same(read(), value) for _, read, same, value, _, _ in rest)

    def first_change(self, users_only: bool = False) -> str:
        watches = (watch for watch in self._watches if watch.is_users or not users_only)
        return next((watch.label for watch in watches if not watch.holds()), "")

    def restore(self) -> None:
        """Put back the contents of the user's containers."""
        for watch in self._watches:
            if watch.is_users and watch.restore and not watch.holds():
                watch.restore()

    def settle(self) -> None:
        """Stop watching what tracing has itself changed, such as a counter, or every call would trace again."""
        self._watches = [
            watch if watch.holds() else watch._replace(value=watch.read())
            for watch in self._watches
            if not watch.is_users or watch.holds()
        ]
        self._quick = None


def _same(now: Any, then: Any) -> bool:
    # repr() tells 0.0 from -0.0, and takes NaN for itself.
    return now is then or (type(now) is type(then) and isinstance(now, SCALARS) and repr(now) == repr(then))


def _same_items(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))


def _equal(now: Any, then: Any) -> bool:
    return bool(now == then)


def _keys_and_values(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())
