"""The Python values that a traced graph has frozen, and a fast check that they are still the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from operator import eq, is_
from typing import Any, NamedTuple

import numpy as np

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class _Frozen(NamedTuple):
    label: str
    read: Callable[[], Any]
    same: Callable[[Any, Any], bool]
    value: Any
    is_user_value: bool  # False if only the framework reads it, as with the caches in its layers.
    restore: Callable[[], None] | None = None

    def is_current(self) -> bool:
        return self.same(self.read(), self.value)


class FrozenValues:
    """Each entry has a label for messages, a function that reads the value, and the value at the time of tracing."""

    def __init__(self) -> None:
        self._entries: list[_Frozen] = []
        self._fast_path: tuple[list[Callable[[], Any]], list[Any], list[_Frozen]] | None = None

    def add(self, label: str, read: Callable[[], Any], is_user_value: bool = True) -> Any:
        """Track which object `read` returns, and return it."""
        self._entries.append(_Frozen(label, read, _same, read(), is_user_value))
        return self._entries[-1].value

    def add_by_equality(self, label: str, read: Callable[[], Any]) -> None:
        """Track a value that `read` builds anew each time."""
        self._entries.append(_Frozen(label, read, eq, read(), is_user_value=True))

    def add_items(self, label: str, container: Any, is_user_value: bool) -> None:
        """Track which items a list, a set or a dict has."""
        read = functools.partial(_keys_and_values if isinstance(container, Mapping) else tuple, container)
        kept = dict(container) if isinstance(container, Mapping) else list(container)

        def restore() -> None:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(kept)

        self._entries.append(_Frozen(label, read, _same_items, read(), is_user_value, restore))

    def add_array(self, label: str, array: Any) -> None:
        kept = array.tobytes()

        def restore() -> None:
            array[...] = np.frombuffer(kept, array.dtype).reshape(array.shape)

        self._entries.append(_Frozen(label, array.tobytes, eq, kept, True, restore))

    def is_current(self) -> bool:
        """Whether nothing has changed. It runs on every step, so it mostly compares identities."""
        if self._fast_path is None:
            plain = [entry for entry in self._entries if entry.same is _same]
            rest = [entry for entry in self._entries if entry.same is not _same]
            self._fast_path = [entry.read for entry in plain], [entry.value for entry in plain], rest
        readers, values, rest = self._fast_path
        now = [read() for read in readers]
        if not all(map(is_, now, values)):
            if not all(map(_same, now, values)):
                return False
            values[:] = now  # A number was replaced by an equal one.
        return all(same(read(), value) for _, read, same, value, _, _ in rest)

    def first_change(self, users_only: bool = False) -> str:
        """The label of a value that has changed, if any has."""
        entries = (entry for entry in self._entries if entry.is_user_value or not users_only)
        return next((entry.label for entry in entries if not entry.is_current()), "")

    def restore(self) -> None:
        """Put back the contents of the user's containers and arrays."""
        for entry in self._entries:
            if entry.is_user_value and entry.restore and not entry.is_current():
                entry.restore()

    def accept_traced_changes(self) -> None:
        """Ignore what tracing itself has changed, such as a counter. Otherwise every call would trace again."""
        self._entries = [
            entry if entry.is_current() else entry._replace(value=entry.read())
            for entry in self._entries
            if not entry.is_user_value or entry.is_current()
        ]
        self._fast_path = None


def _same(now: Any, then: Any) -> bool:
    # repr() tells 0.0 from -0.0, and takes NaN for itself.
    return now is then or (type(now) is type(then) and isinstance(now, SCALARS) and repr(now) == repr(then))


def _same_items(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))


def _keys_and_values(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())
