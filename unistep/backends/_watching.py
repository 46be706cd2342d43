"""Watches calls of a framework's functions, where it has no hook for that."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

# Takes the function's name, its arguments, its keywords and its result.
Listener = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]


class Watched:
    """Some attributes of modules or classes. They are replaced only while a thread is listening."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
        self._places = [
            (owner, name, vars(owner).get(name), self._wrapped(name, getattr(owner, name))) for owner, name in places
        ]
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def by(self, listener: Listener) -> Iterator[None]:
        """The listener hears of this thread's calls, but not of those that one of them or it itself makes."""
        token = self._listener.set(listener)
        try:
            self._count(1)
            yield
        finally:
            self._listener.reset(token)
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            for owner, name, original, wrapper in self._places if self._users == max(change, 0) else ():
                if self._users or original is not None:
                    setattr(owner, name, wrapper if self._users else original)
                elif name in vars(owner):
                    delattr(owner, name)

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        variable = self._listener

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (listener := variable.get()) is None:
                return function(*args, **kwargs)
            token = variable.set(None)
            try:
                result = function(*args, **kwargs)
                listener(name, args, kwargs, result)
            finally:
                variable.reset(token)
            return result

        return wrapper
