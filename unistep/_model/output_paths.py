"""Checks the files that a run may write before it starts: that they are writable, and that no two are the same."""

from __future__ import annotations

import errno
import glob
import itertools
import os
import string
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from unistep._checkpoint.file import is_checkpoint
from unistep._utils.errors import InvalidValueError
from unistep._utils.files import named_os_errors

_NUMBER = "\U000f0000"  # A placeholder from Unicode's private use area.


class OutputPath(NamedTuple):
    """A file that `writer` may write. In `path`, `_NUMBER` stands for any string of `digits`."""

    writer: str
    path: str
    digits: frozenset[str] = frozenset()

    @classmethod
    def from_template(cls, writer: str, template: str) -> OutputPath:
        """For a path with `{epoch}` or `{batches}`. Their formats decide the digits, which can include padding."""
        path, digits, formatter = "", set[str](), string.Formatter()
        for literal, name, spec, conversion in formatter.parse(template):
            path += literal + _NUMBER * (name is not None)
            if name is not None:
                field = f"{{{name}{f'!{conversion}' if conversion else ''}:{spec}}}"
                digits.update(*(field.format(epoch=number, batches=number) for number in (*range(16), 1000)))
        return cls(writer, path, frozenset(digits))

    def make_folders(self) -> None:
        """Make the folders that do not depend on a number. Raises if a file could not be written."""
        fixed, number, _ = self.path.partition(_NUMBER)
        prepare_folder(Path(os.path.dirname(fixed), "*") if number else Path(fixed))
        for each in self._existing_redirects():
            prepare_folder(Path(each.path))

    def existing_checkpoints(self) -> list[str]:
        """The checkpoints that it could overwrite."""
        found = []
        for path in filter(os.path.isfile, self.existing()):
            with named_os_errors(f"Cannot read {path}"), open(path, "rb") as file:
                found += [path] if is_checkpoint(file.read(256)) else []
        return found

    def resolved(self) -> list[OutputPath]:
        """Each real path that it may lead to."""
        return [
            each._replace(path=os.path.normcase(os.path.realpath(each.path)))
            for each in (self, *self._existing_redirects())
        ]

    def overlaps(self, other: OutputPath) -> bool:
        """Whether some numbers make the two paths equal, or one a folder of the other.

        Each is a simple regular expression, so this searches the product of their automata.
        """
        a, b = self.path + os.sep, other.path + os.sep
        waiting, seen = {(0, 0)}, set()
        while waiting:
            i, j = place = waiting.pop()
            seen.add(place)
            if i == len(a) or j == len(b):
                return True
            (in_a, after_a), (in_b, after_b) = self._step(a, i), other._step(b, j)
            if in_a & in_b:
                waiting |= set(itertools.product(after_a, after_b)) - seen
        return False

    def _step(self, path: str, index: int) -> tuple[frozenset[str], list[int]]:
        """The characters that can stand at `index`, and the indices that can follow it."""
        return (self.digits, [index, index + 1]) if path[index] == _NUMBER else (frozenset(path[index]), [index + 1])

    def existing(self) -> list[str]:
        """The existing paths that match it, as `run3` does `run{epoch}`."""
        found = glob.glob(glob.escape(self.path).replace(_NUMBER, "*"))
        return sorted(path for path in found if self.overlaps(self._replace(path=path)))

    def _existing_redirects(self) -> list[OutputPath]:
        """The existing paths that match it, and are folders or lead through a link."""
        if _NUMBER not in self.path:
            return []
        before, number, after = os.path.realpath(self.path).rpartition(_NUMBER)
        end, separator, rest = after.partition(os.sep)
        head = self._replace(path=before + number + end)
        paths = [each + separator + rest for each in head.existing()]
        return [self._replace(path=path) for path in paths if os.path.isdir(path) or os.path.realpath(path) != path]


def require_distinct(destinations: Iterable[OutputPath]) -> None:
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


def prepare_folder(path: Path) -> None:
    """Make a file's folder, and raise now whatever writing it would raise after an epoch's work."""
    with named_os_errors(f"Cannot write {path}"):
        real = Path(os.path.realpath(path))
        # A link's missing target is not made: it may be a disk that has not been mounted.
        for link, folder in ((path, real.parent), *((each, each) for each in path.parents)):
            if link.is_symlink() and not folder.exists():
                missing = os.path.realpath(folder)
                raise OSError(errno.ENOENT, f"The link {link} leads into {missing}, which does not exist")
        path.parent.mkdir(parents=True, exist_ok=True)
        if real.is_dir():
            raise OSError("It is a folder. Name a file in it")
        if os.path.lexists(real) and not real.is_file():
            raise OSError("It exists and is not a regular file")
        if not os.access(real.parent, os.W_OK | os.X_OK):
            raise OSError(f"Its folder {real.parent} is read-only")
