"""Globs on weights' names: those of `fnmatch`, and the shell's `{a,b}`."""

from __future__ import annotations

import fnmatch
import functools
import re

_SPECIAL = re.compile(r"[*?\[{]")
_ALTERNATIVES = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")


@functools.lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _expanded(glob))))


def literal_start(glob: str) -> str:
    """What every name that it matches begins with."""
    return _SPECIAL.split(glob, maxsplit=1)[0]


def escape(name: str) -> str:
    """A glob that matches this name alone."""
    return _SPECIAL.sub(r"[\g<0>]", name)


def _expanded(glob: str) -> list[str]:
    if not (found := _ALTERNATIVES.search(glob)):
        return [glob]
    before, after = glob[: found.start()], glob[found.end() :]
    return [plain for choice in found[1].split(",") for plain in _expanded(before + choice + after)]
