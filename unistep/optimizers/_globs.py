"""Globs on weights' names: those of `fnmatch`, and the shell's `{a,b}`."""

from __future__ import annotations

import bisect
import fnmatch
import functools
import re
from collections.abc import Iterable

_SPECIAL = re.compile(r"[*?\[{]")
_ALTERNATIVES = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")
_NOT_LITERAL = re.compile(r"\[.*\]|[*?\[]", re.DOTALL)
_EDGE = "\0"  # Stands for the start and the end of a name.
_SCANS_BEFORE_INDEXING = 30  # Trying all names this often takes about as long as sorting their suffixes.


class Names:
    """Finds what a glob matches without trying every name, which with a glob for each layer would be quadratic.

    Only names that begin as the glob does are tried. If that leaves many, as for "*.7.*", the names' suffixes are
    sorted too, and only those names are tried that hold the rarest of the glob's literal parts.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._texts = sorted((f"{_EDGE}{name}{_EDGE}", name) for name in set(names))
        self._has_suffixes, self._tries_left = False, _SCANS_BEFORE_INDEXING * len(self._texts)

    def matching(self, glob: str) -> set[str]:
        if self._tries_left < 0 and not self._has_suffixes:
            self._texts = sorted((text[start:], name) for text, name in self._texts for start in range(len(text)))
            self._has_suffixes = True
        tried: set[str] = set()
        for plain in _expanded(glob):
            parts = _NOT_LITERAL.split(f"{_EDGE}{plain}{_EDGE}")
            places = min(map(self._beginning_with, parts if self._has_suffixes else parts[:1]), key=len)
            tried.update(self._texts[place][1] for place in places)
            self._tries_left -= len(places)
        return set(filter(pattern(glob).match, tried))

    def _beginning_with(self, part: str) -> range:
        def start(entry: tuple[str, str]) -> str:
            return entry[0][: len(part)]

        return range(bisect.bisect_left(self._texts, part, key=start), bisect.bisect(self._texts, part, key=start))


@functools.lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _expanded(glob))))


def escape(name: str) -> str:
    """A glob that matches this name alone."""
    return _SPECIAL.sub(r"[\g<0>]", name)


def _expanded(glob: str) -> list[str]:
    if not (found := _ALTERNATIVES.search(glob)):
        return [glob]
    before, after = glob[: found.start()], glob[found.end() :]
    return [plain for choice in found[1].split(",") for plain in _expanded(before + choice + after)]
