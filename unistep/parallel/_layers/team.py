"""The ranks of a stack, for the length of one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from unistep._distributed.process_group import ProcessGroup
from unistep._utils import trees
from unistep.parallel._layers.grid import Move


class Team:
    """A rank whose work has raised must not leave the others waiting for its states.

    So it keeps to the schedule and sends None, of which nothing is computed, and at the next `gather` all ranks raise.
    """

    def __init__(self, wire: ProcessGroup, label: str, place: Callable[[Any], Any] | None = None) -> None:
        """`place` moves a tensor that has come from another rank to this one's device."""
        self._wire, self._label, self._place = wire, label, place
        self._errors: list[Exception] = []

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._errors or any(argument is None for argument in arguments):
            return None
        try:
            return function(*arguments)
        except Exception as error:
            self._errors.append(error)
            return None

    def exchange(self, moves: Iterable[Move], values: Mapping[int, Any]) -> dict[int, Any]:
        """Send some of `values`, and give what has come, by key."""
        wire, received = self._wire, {}
        for sender, receiver, key in moves:
            if sender == wire.rank:
                wire.send(values[key], receiver)
            else:
                received[key] = self._placed(wire.receive(sender))
        return received

    def check(self) -> None:
        """Raise on every rank if an attempt has failed on any."""
        with self._wire.together(self._label):
            if self._errors:
                raise self._errors.pop()

    def gather(self, value: Any) -> list[Any]:
        if self._wire.size == 1:
            self.check()
            return [value]
        failures, values = zip(*self._wire.gather(self._label, (bool(self._errors), value)), strict=True)
        if any(failures):
            self.check()
        return list(values)

    def broadcast(self, value: Any, root: int) -> Any:
        return value if self._wire.size == 1 else self._placed(self._wire.broadcast(self._label, value, root))

    def _placed(self, value: Any) -> Any:
        if self._place is None:
            return value
        leaves, structure = trees.flatten(value)
        return trees.unflatten(structure, map(self._place, leaves))
