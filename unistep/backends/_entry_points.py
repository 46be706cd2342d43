"""Backends that other packages declare as entry points, and what can be wrong with one."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from unistep._utils.errors import InvalidTypeError, InvalidValueError, MissingFrameworkError, type_name
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensors

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "unistep.backends"


class PlugIn(NamedTuple):
    """The entry points of one name. There should be only one."""

    name: str
    points: list[EntryPoint]

    def __str__(self) -> str:
        return f"The backend {self.name!r} ({'; '.join(map(_origin, self.points))})"

    def require_one(self) -> None:
        if len(self.points) > 1:
            raise InvalidValueError(f"{self} is declared by several packages. Uninstall all but one.")

    def load(self) -> Backend:
        self.require_one()
        kind, error = _imported(self.points[0])
        if error is not None:
            raise MissingFrameworkError(
                f"{self} cannot be imported: {type(error).__name__}: {error}. Repair its package, or uninstall it."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            found = f"the class {kind.__name__}" if isinstance(kind, type) else f"an object of type {type_name(kind)}"
            raise InvalidTypeError(f"{self} must be a subclass of unistep.backends.Backend, not {found}.")
        if (own := vars(kind).get("name", self.name)) != self.name:
            raise InvalidValueError(f"{self} calls itself {own!r}. Set its `name` to {self.name!r}, or leave that out.")
        try:
            backend = kind()
        except Exception as failure:
            raise InvalidTypeError(f"{self} cannot be made: {type(failure).__name__}: {failure}.") from failure
        if not isinstance(getattr(backend, "tensors", None), Tensors):
            raise InvalidTypeError(f"{self} must have an instance of unistep.backends.Tensors as its `tensors`.")
        vars(backend)["name"] = self.name
        return backend


@functools.cache
def declared() -> dict[str, PlugIn]:
    """By name. Scanning the installed packages is slow, so it waits until a name or an object is not built in."""
    from importlib.metadata import entry_points

    points: dict[str, dict[str, EntryPoint]] = defaultdict(dict)
    for point in entry_points(group=GROUP):
        points[point.name.lower()].setdefault(point.value, point)
    return {name: PlugIn(name, list(points[name].values())) for name in sorted(points)}


@functools.cache
def _imported(point: EntryPoint) -> tuple[object, Exception | None]:
    """A failure is kept too: Python would run the broken module again for every object that is looked at."""
    try:
        return point.load(), None
    except Exception as error:
        return None, error


def _origin(point: EntryPoint) -> str:
    return f"{point.value}, from {point.dist.name}" if point.dist else point.value
