"""Makes a place for a file that a run will write."""

from __future__ import annotations

import os
from pathlib import Path

from unistep._checkpoint.file import _named_errors


def with_folder(path: Path) -> None:
    """Raises now what a write would raise after an epoch's work."""
    with _named_errors(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise OSError("It is a folder. Name a file in it")
        if not os.access(path.parent, os.W_OK):
            raise OSError("Its folder is read-only")
