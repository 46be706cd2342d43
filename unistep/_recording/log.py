"""The log's file: JSON Lines, with a header, a line for each step and a last line that says why it ended.

Each line ends with a CRC-32 of itself and of all lines before it, so a line that is changed, lost or moved shows.
"""

from __future__ import annotations

import contextlib
import json
import re
import stat
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from unistep._errors import FileError, InvalidValueError, MissingFileError
from unistep._recording.entries import Step, decoded_step, encoded

VERSION = 1
START = b'{"format":"unistep-log","version":'
_ROOM_FOR_END = 64
_TAIL = len(b',"crc":"00000000"}')


def _sealed(body: bytes, before: int) -> tuple[bytes, int]:
    checksum = zlib.crc32(body, before)
    return b'%b,"crc":"%08x"}' % (body, checksum), checksum


@contextlib.contextmanager
def _named_errors(what: str) -> Iterator[None]:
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
        with _named_errors(f"Could not record to {path}"), contextlib.ExitStack() as undo:
            if path.exists():
                _refuse_special_file(path)
            self._file = undo.enter_context(open(path, "a+b", buffering=0))
            self._file.seek(0)
            if self._file.read(len(START)) not in (b"", START):
                raise InvalidValueError(f"{path} exists and is not a unistep log. Remove it, or choose another path.")
            _lock(self._file, True)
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
        self._room, self._checksum, self._is_whole = self._room - len(line) - 1, checksum, False
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[self._file.write(rest) :]
        self._is_whole = True
        return True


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
        with _named_errors(f"Could not read {self.path}"):
            _refuse_special_file(self.path)
            with open(self.path, "rb") as file:
                self._check_start(file.read(256))
                file.seek(0)
                yield from self._parse(file)

    def _parse(self, file: IO[bytes]) -> Iterator[Step]:
        checksum = 0
        for number, whole in enumerate(file, start=1):
            if not whole.endswith(b"\n"):
                return  # The run died as it wrote this line.
            line = whole.rstrip(b"\r\n")  # Git can change the ends of lines.
            expected, checksum = _sealed(line[:-_TAIL], checksum)
            if line != expected:
                raise self._refusal(f"It is damaged or has been altered: the checksum of line {number} does not match")
            try:
                fields = json.loads(line)
                self.backend = str(fields["backend"]) if number == 1 else self.backend
                self.ending = str(fields.get("end", self.ending))
                step = decoded_step(fields["step"]) if "step" in fields else None
            except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
                raise self._refusal(f"Line {number} is malformed ({error!r})") from error
            if step is not None:
                self.count += 1
                yield step

    def _check_start(self, first: bytes) -> None:
        if not (found := re.match(re.escape(START) + rb"(\d{1,9}),", first)):
            if b'"format":"unistep",' in first:
                raise self._refusal("It is a checkpoint, not a log. `unistep inspect` shows those")
            raise self._refusal("It is not a log that step.record() wrote" if first else "It is empty")
        if (version := int(found[1])) > VERSION:
            raise self._refusal(
                f"It has the newer format version {version}, and this unistep reads up to {VERSION}. Upgrade it"
            )

    def _refusal(self, why: str) -> InvalidValueError:
        return InvalidValueError(f"Could not read {self.path}. {why}.")
