"""Makes a place for a file that a run will write."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from unistep._utils.files import named_os_errors


def with_folder(path: Path) -> None:
    """Raises now what a write would raise after an epoch's work."""
    with named_os_errors(f"Cannot write {path}"):
        real = Path(os.path.realpath(path))
        # What a link lacks is not made: it may be a disk that has not been mounted.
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
