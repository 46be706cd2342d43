"""The files that a run may write, so that two writers of one file are refused before either has begun."""

from __future__ import annotations

import glob
import itertools
import os
import string
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from unistep._model.folders import with_folder
from unistep._utils.errors import InvalidValueError

_NUMBER = "\U000f0000"  # From Unicode's private area.


class Destination(NamedTuple):
    """A path, in which `_NUMBER` stands for any run of `digits`."""

    writer: str
    path: str
    digits: frozenset[str] = frozenset()

    @classmethod
    def of_template(cls, writer: str, template: str) -> Destination:
        """The fields' formats decide the digits, which can include padding and separators."""
        path, digits, formatter = "", set[str](), string.Formatter()
        for literal, name, spec, conversion in formatter.parse(template):
            path += literal + _NUMBER * (name is not None)
            if name is not None:
                field = f"{{{name}{f'!{conversion}' if conversion else ''}:{spec}}}"
                digits.update(*(field.format(epoch=number, batches=number) for number in (*range(16), 1000)))
        return cls(writer, path, frozenset(digits))

    def make_folders(self) -> None:
        """As far as they do not depend on a number. Raises if a file could not be written."""
        fixed, number, _ = self.path.partition(_NUMBER)
        with_folder(Path(os.path.dirname(fixed), "*") if number else Path(fixed))
        for each in self._unusual():
            with_folder(Path(each.path))

    def resolved(self) -> list[Destination]:
        """Each place that it may lead to."""
        return [each._replace(path=os.path.normcase(os.path.realpath(each.path))) for each in (self, *self._unusual())]

    def overlaps(self, other: Destination) -> bool:
        """Whether some numbers make the two one path, or one a folder of the other. It reads both in step."""
        a, b = self.path + os.sep, other.path + os.sep
        waiting, seen = {(0, 0)}, set()
        while waiting:
            i, j = place = waiting.pop()
            seen.add(place)
            if i == len(a) or j == len(b):
                return True
            if self._letters(a[i]) & other._letters(b[j]):
                waiting |= set(itertools.product(_onward(a, i), _onward(b, j))) - seen
        return False

    def _letters(self, letter: str) -> frozenset[str]:
        return self.digits if letter == _NUMBER else frozenset(letter)

    def _unusual(self) -> list[Destination]:
        """The paths that fit it, as `run3` does `run{epoch}`, and are folders or go through a link of their own."""
        if _NUMBER not in self.path:
            return []
        before, number, after = os.path.realpath(self.path).rpartition(_NUMBER)
        end, separator, rest = after.partition(os.sep)
        head = self._replace(path=before + number + end)
        found = glob.glob(glob.escape(head.path).replace(_NUMBER, "*"))
        paths = [each + separator + rest for each in found if head.overlaps(self._replace(path=each))]
        return [self._replace(path=path) for path in paths if os.path.isdir(path) or os.path.realpath(path) != path]


def _onward(path: str, index: int) -> tuple[int, ...]:
    return (index, index + 1) if path[index] == _NUMBER else (index + 1,)


def require_apart(destinations: Iterable[Destination]) -> None:
    for first, second in itertools.combinations([each.resolved() for each in destinations], 2):
        for pair in itertools.product(first, second):
            a, b = sorted(pair, key=lambda each: (each.path.count(os.sep), each.path.count(_NUMBER)))
            if not a.overlaps(b):
                continue
            place = a.path.replace(_NUMBER, "*")
            if a.path.count(os.sep) < b.path.count(os.sep):
                raise InvalidValueError(
                    f"Cannot write {place}: it is a folder for {b.writer}, so {a.writer} must name a file in it."
                )
            raise InvalidValueError(
                f"{a.writer} and {b.writer} could both write {place}, and one would destroy the other's file. "
                "Give each a path of its own."
            )
