"""Globs on weights' names: those of `fnmatch`, and the shell's `{a,b}`."""

from __future__ import annotations

import fnmatch
import functools
import re

_ALTERNATIVES = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")


@functools.lru_cache(maxsize=4096)
def pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the names that any of the globs does."""
    return re.compile("|".join(fnmatch.translate(plain) for glob in globs for plain in _expanded(glob)))


def escape(name: str) -> str:
    """A glob that matches this name alone."""
    return re.sub(r"[*?\[{]", r"[\g<0>]", name)


def _expanded(glob: str) -> list[str]:
    if not (found := _ALTERNATIVES.search(glob)):
        return [glob]
    before, after = glob[: found.start()], glob[found.end() :]
    return [plain for choice in found[1].split(",") for plain in _expanded(before + choice + after)]
