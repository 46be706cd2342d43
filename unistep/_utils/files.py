"""Paths, errors that name the file, and atomic writes."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from unistep._utils.errors import FileError, InvalidTypeError, MissingFileError, type_name

_SUFFIX = ".partial"
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"path must be a string or a Path, not {type_name(path)}.")
    return Path(path)


@contextlib.contextmanager
def named_os_errors(what: str, advice: str = "") -> Iterator[None]:
    """Raise an `OSError` of the block as a `FileError` that says what failed."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        message = f"{what}: {error.strerror or error}. {advice}".rstrip()
        raise (kind(error.errno, message) if error.errno else kind(message)) from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` atomically, so that a crash leaves either the old contents or the new.

    Yields a temporary file beside `path`. It is renamed to `path` if the block succeeds, and removed otherwise.
    """
    path = Path(os.path.realpath(path))  # A symbolic link must still point at the file afterwards.
    if path.exists() and not path.is_file():
        raise OSError(errno.EISDIR if path.is_dir() else errno.EINVAL, "It exists and is not a regular file")
    stem = f".{path.name[:60]}."  # Cut, so that the temporary name is not too long for the system.
    for leftover in path.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}{_SUFFIX}"):
        _remove_if_abandoned(leftover)
    partial = path.with_name(f"{stem}{secrets.token_hex(4)}{_SUFFIX}")
    try:
        with open(partial, "xb") as file:
            _lock(file)
            if path.exists() and path.stat().st_mode != partial.stat().st_mode:  # Some mounts refuse any chmod.
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # There an open file cannot be renamed.
            is_renamed = _rename(partial, path)
        if not is_renamed:
            _copy_to_new_file(partial, path)
    finally:
        _remove(partial)
    _sync_folder(path.parent)


def _rename(partial: Path, path: Path) -> bool:
    """False if the file system cannot, as on Mountpoint for S3."""
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _copy_to_new_file(partial: Path, path: Path) -> None:
    """Refuses to copy over an existing file, which a crash would leave half overwritten."""
    if path.exists():
        raise OSError(
            errno.EEXIST,
            "It exists, and its file system cannot rename, so it cannot be replaced safely. "
            "Use a new name each time, as a Checkpoint does with {batches} in its path",
        )
    with contextlib.ExitStack() as undo:
        with open(partial, "rb") as source, open(path, "xb") as file:
            undo.callback(_remove, path)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        undo.pop_all()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _lock(file: IO[bytes]) -> bool:
    """Mark a file as in use until it is closed. False if it is locked already, or the file system has no locks."""
    if sys.platform != "win32":  # There an open file cannot be removed anyway.
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _remove_if_abandoned(partial: Path) -> None:
    """A save that was killed leaves its file behind. An empty one may be about to be locked."""
    with contextlib.suppress(OSError):
        with open(partial, "r+b") as file:
            abandoned = bool(file.read(1)) and _lock(file)
        if abandoned:
            partial.unlink()


def _sync_folder(folder: Path) -> None:
    """Make the rename outlive a power cut, where the system can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
