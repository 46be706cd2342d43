"""The log's file: JSON Lines, with a header, a line for each step and a last line that says why it ended.

Each line ends with a CRC-32 of itself and of all lines before it, so a line that is changed, lost or moved shows.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from unistep._checkpoint.codec import depth_of
from unistep._checkpoint.file import is_checkpoint
from unistep._recording.entries import Step, decoded_step, encoded
from unistep._utils.errors import FileError, InvalidValueError, MissingFileError

VERSION = 1
LONGEST_HEADER, LONGEST_LINE, DEEPEST_LINE = 65_536, 250_000_000, 32
_START = re.compile(rb'(?:%b)?\s*\{"format":"unistep-log","version":(\d{1,9}),' % codecs.BOM_UTF8)
_ROOM_FOR_END = 64
_TAIL = len(b',"crc":"00000000"}')


def is_log(first_bytes: bytes) -> bool:
    return bool(_START.match(first_bytes))


def _sealed(body: bytes, before: int) -> tuple[bytes, int]:
    checksum = zlib.crc32(body, before)
    return b'%b,"crc":"%08x"}' % (body, checksum), checksum


@contextlib.contextmanager
def named_os_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        message = f"{what}: {error.strerror or error}."
        raise (kind(error.errno, message) if error.errno else kind(message)) from error


def _refuse_special_file(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait for ever.
        raise OSError("It is not a regular file")


class Writer:
    """Replaces an earlier log or an empty file, and nothing else. Each line goes to the system at once."""

    def __init__(self, path: Path, header: Mapping[str, Any], max_bytes: int) -> None:
        self._room, self._checksum, self._is_whole = max_bytes - _ROOM_FOR_END, 0, True
        with named_os_errors(f"Could not record to {path}"), contextlib.ExitStack() as undo:
            if path.exists():
                _refuse_special_file(path)
                with open(path, "rb") as file:
                    first = file.read(256)
                if first and not is_log(first):
                    raise InvalidValueError(
                        f"{path} exists and is not a unistep log. Remove it, or choose another path."
                    )
            self._file = undo.enter_context(open(path, "wb", buffering=0, opener=_without_truncating))
            _lock(self._file, True)
            if os.fstat(self._file.fileno()).st_size:
                self._file.truncate(0)
            self._write({"format": "unistep-log", "version": VERSION, **header}, self._room)
            undo.pop_all()

    def add(self, step: Step) -> bool:
        """False if there is no room for it."""
        return self._write({"step": encoded(step)}, self._room)

    def close(self, reason: str) -> None:
        with self._file:
            if self._is_whole:  # Half a line is forgiven only at the end of a file.
                self._write({"end": reason}, _ROOM_FOR_END)
            _lock(self._file, False)  # A forked data loader would keep it.

    def _write(self, fields: Mapping[str, Any], room: int) -> bool:
        body = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()[:-1]
        line, checksum = _sealed(body, self._checksum)
        if len(line) >= room:
            return False
        if len(line) > LONGEST_LINE:
            raise InvalidValueError(f"It takes {len(line):,} bytes, and a line can have {LONGEST_LINE:,}")
        self._room, self._checksum, self._is_whole = self._room - len(line) - 1, checksum, False
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[self._file.write(rest) :]
        self._is_whole = True
        return True


def _without_truncating(path: str, flags: int) -> int:
    """Another run may hold the file. Append mode would do, but the mounts of object stores refuse it."""
    return os.open(path, flags & ~os.O_TRUNC, 0o666)


def _lock(file: IO[bytes], held: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
        except BlockingIOError:
            raise OSError("Another run is recording to it") from None
        except OSError:
            pass  # This file system has no locks.


class Reader:
    """Holds one step at a time. `ending` and `count` are known once `steps` is used up."""

    def __init__(self, path: Path) -> None:
        self.path, self.count, self.backend = path, 0, ""
        self.ending = "cut off"  # Or "finished", "limit", "error" or "failed".

    def steps(self) -> Generator[Step, None, None]:
        with named_os_errors(f"Could not read {self.path}"):
            _refuse_special_file(self.path)
            with open(self.path, "rb") as file:
                self._check_start(file.read(256))
            with open(self.path, encoding="utf-8-sig", errors="replace") as text:
                yield from self._parse(text)

    def _lines(self, file: IO[str]) -> Iterator[tuple[int, bytes]]:
        """With their numbers. Editors and Git change the ends of lines, and add empty ones."""
        checksum, longest, number = 0, LONGEST_HEADER, 0
        while whole := file.readline(longest + 1):
            number += 1
            if len(whole.removesuffix("\n")) > longest:
                raise self._refusal(f"Line {number} is longer than the limit of {longest:,} bytes")
            if line := whole.strip().encode():
                expected, checksum = _sealed(line[:-_TAIL], checksum)
                if line != expected and not whole.endswith("\n"):
                    return  # The run died as it wrote this line.
                if line != expected:
                    raise self._refusal(
                        f"It is damaged or has been altered: the checksum of line {number} does not match"
                    )
                if depth_of(line) > DEEPEST_LINE:
                    raise self._refusal(f"Line {number} is nested more than {DEEPEST_LINE} deep")
                yield number, line
                longest = LONGEST_LINE

    def _parse(self, file: IO[str]) -> Iterator[Step]:
        for index, (number, line) in enumerate(self._lines(file)):
            try:
                fields = json.loads(line)
                self.backend = self.backend if index else str(fields["backend"])
                self.ending = str(fields.get("end", self.ending))
                step = decoded_step(fields["step"]) if "step" in fields else None
            except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
                raise self._refusal(f"Line {number} is malformed ({error!r})") from error
            if step is not None:
                self.count += 1
                yield step

    def _check_start(self, first: bytes) -> None:
        if not (found := _START.match(first)):
            if is_checkpoint(first):
                raise self._refusal("It is a checkpoint, not a log. `unistep inspect` shows those")
            if b"unistep-log" in first.replace(b"\0", b""):
                raise self._refusal(
                    "It is a log that is damaged, reformatted or in another encoding than UTF-8. Use the original"
                )
            raise self._refusal("It is not a log that step.record() wrote" if first else "It is empty")
        if (version := int(found[1])) > VERSION:
            raise self._refusal(
                f"It has the newer format version {version}, and this unistep reads up to {VERSION}. Upgrade it"
            )

    def _refusal(self, why: str) -> InvalidValueError:
        return InvalidValueError(f"Could not read {self.path}. {why}.")
