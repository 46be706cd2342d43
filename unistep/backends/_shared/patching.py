"""Changes to a framework's objects that can be undone, for what it offers no public way to set or to observe."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from unistep.backends._interface.backend import ExtraState, Module

_ABSENT = object()
# Takes the function's name, its arguments, its keywords and its result.
Listener = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]


@contextlib.contextmanager
def patched(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """A context in which each `(instance, name, value)` is set. Afterwards the old value, or its absence, is back.

    It writes to `__dict__`, because a layer's `__setattr__` tracks its members, or refuses under a JAX transformation.
    """
    entries = [(owner.__dict__, name, owner.__dict__.get(name, _ABSENT), new) for owner, name, new in changes]
    try:
        for attributes, name, _, new in entries:
            attributes[name] = new
        yield
    finally:
        for attributes, name, old, _ in entries:
            if old is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = old


def undoable_state(
    layer: Module, holder: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], object], portable: bool = False
) -> ExtraState:
    """The state that `read(holder)` gives and `write(holder, state)` sets. To undo a write, it writes the old one."""

    def load(state: Any, undo: contextlib.ExitStack) -> None:
        undo.callback(write, holder, read(holder))
        write(holder, state)

    return ExtraState(layer, functools.partial(read, holder), load, portable)


class CallInterceptor:
    """Reports calls of some functions or methods, given as (module or class, name), where a framework has no hook.

    They are patched only while at least one thread is listening.
    """

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
        self._places = [
            (owner, name, vars(owner).get(name), self._wrapped(name, getattr(owner, name))) for owner, name in places
        ]
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        """A context in which `listener` gets this thread's calls. Nested calls, and its own, are not reported."""
        token = self._listener.set(listener)
        try:
            self._add_users(1)
            yield
        finally:
            self._listener.reset(token)
            self._add_users(-1)

    def _add_users(self, change: int) -> None:
        """The first user installs the wrappers, and the last removes them."""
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
