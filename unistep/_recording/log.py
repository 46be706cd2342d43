"""The format of the log that `step.record` writes: its records, its writer and its reader.

A log is JSON Lines: a header, a line for each step, and a last line that says why it ended. Each line ends with a
CRC-32 of itself and all earlier lines, so a line that is changed, lost or moved is detected.
"""

from __future__ import annotations

import base64
import codecs
import contextlib
import json
import math
import os
import re
import stat
import sys
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from unistep._checkpoint.codec import depth_of
from unistep._checkpoint.file import is_checkpoint
from unistep._recording.sketch import LENGTH, TensorSummary
from unistep._utils.errors import InvalidValueError
from unistep._utils.files import named_os_errors
from unistep.backends._interface.tensors import Array

VERSION = 1
LONGEST_HEADER, LONGEST_LINE, DEEPEST_LINE = 65_536, 250_000_000, 32
_START = re.compile(rb'(?:%b)?\s*\{"format":"unistep-log","version":(\d{1,9}),' % codecs.BOM_UTF8)
_ROOM_FOR_END = 64
_TAIL = len(b',"crc":"00000000"}')


class InputRecord(NamedTuple):
    """One array among a call's arguments, joined over the micro-batches."""

    shape: tuple[int, ...]
    dtype: str
    size: int
    values: TensorSummary


class WeightRecord(NamedTuple):
    """A weight in torch's layout, or a block of one that frameworks pack in different ways, such as a gate's."""

    name: str
    place: str  # Its framework-independent name: the layer's path, and the weight's role in the layer.
    shape: tuple[int, ...]
    dtype: str
    frozen: bool
    start: TensorSummary
    gradient: TensorSummary | None
    update: TensorSummary | None  # None if it is frozen.
    by_strength: tuple[float, ...]  # The update's norm in each of `sketch.magnitude_classes`.


class StepRecord(NamedTuple):
    """One attempt at an update."""

    count: int  # type: ignore[assignment]  # The optimizer's step count before it.
    loss: float | None  # None if some of its micro-batches came before the recording, and then it has no inputs.
    lr: float
    updated: bool
    loss_scale: float
    precision: str | None
    optimizer: Mapping[str, str]  # Its class under "rule", and its settings.
    inputs: list[InputRecord]
    weights: list[WeightRecord]


def is_square(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell what kind it is."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait for ever.
        raise OSError("It is not a regular file")
    with open(path, "rb") as file:
        return file.read(256)


def is_log(first: bytes) -> bool:
    return bool(_START.match(first))


class LogWriter:
    """Replaces an earlier log or an empty file, and nothing else. Each line goes to the system at once."""

    def __init__(self, path: Path, header: Mapping[str, Any], max_bytes: int) -> None:
        self._room, self._checksum, self._is_whole = max_bytes - _ROOM_FOR_END, 0, True
        with named_os_errors(f"Could not record to {path}"), contextlib.ExitStack() as undo:
            if path.exists() and (first := first_bytes(path)) and not is_log(first):
                raise InvalidValueError(f"{path} exists and is not a unistep log. Remove it, or choose another path.")
            self._file = undo.enter_context(open(path, "wb", buffering=0, opener=_without_truncating))
            _lock(self._file, True)
            if os.fstat(self._file.fileno()).st_size:
                self._file.truncate(0)
            self._write({"format": "unistep-log", "version": VERSION, **header}, self._room)
            undo.pop_all()

    def add(self, step: StepRecord) -> bool:
        """False if there is no room for it."""
        return self._write({"step": _encoded(step)}, self._room)

    def close(self, reason: str) -> None:
        with self._file:
            if self._is_whole:  # A reader accepts a partial line only at the very end of the file.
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


class LogReader:
    """Holds one step at a time. `ending` and `count` are known once `steps` is used up."""

    def __init__(self, path: Path) -> None:
        self.path, self.count, self.backend = path, 0, ""
        self.ending = "cut off"  # Or "finished", "limit", "error" or "failed".

    def steps(self) -> Generator[StepRecord, None, None]:
        with named_os_errors(f"Could not read {self.path}"):
            self._check_start(first_bytes(self.path))
            with open(self.path, encoding="utf-8-sig", errors="replace") as text:
                yield from self._parse(text)

    def _lines(self, file: IO[str]) -> Iterator[tuple[int, bytes]]:
        """With their numbers. Editors and Git change the ends of lines, and add empty ones."""
        checksum, longest, number = 0, LONGEST_HEADER, 0
        while whole := file.readline(longest + 1):
            number += 1
            if len(whole.removesuffix("\n")) > longest:
                raise self._refusal(f"Line {number} is longer than the limit of {longest:,} bytes")
            if not (line := whole.strip().encode()):
                continue
            expected, checksum = _sealed(line[:-_TAIL], checksum)
            if line != expected and not whole.endswith("\n"):
                return  # The run died as it wrote this line.
            if line != expected:
                raise self._refusal(f"It is damaged or has been altered: the checksum of line {number} does not match")
            if depth_of(line) > DEEPEST_LINE:
                raise self._refusal(f"Line {number} is nested more than {DEEPEST_LINE} deep")
            yield number, line
            longest = LONGEST_LINE

    def _parse(self, file: IO[str]) -> Iterator[StepRecord]:
        for index, (number, line) in enumerate(self._lines(file)):
            try:
                fields = json.loads(line)
                self.backend = self.backend if index else str(fields["backend"])
                self.ending = str(fields.get("end", self.ending))
                step = _decoded_step(fields["step"]) if "step" in fields else None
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


def _sealed(body: bytes, before: int) -> tuple[bytes, int]:
    """Finish a line with its checksum, which continues from the checksum `before`."""
    checksum = zlib.crc32(body, before)
    return b'%b,"crc":"%08x"}' % (body, checksum), checksum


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


# Records as JSON


def _encoded(thing: Any) -> Any:
    """As strict JSON, which has no NaN."""
    if isinstance(thing, TensorSummary):
        sketches = {name: _packed(each, thing.norm) for name, each in {"sketch": thing.sketch, **thing.views}.items()}
        return {"norm": thing.norm, "total": thing.total, "nonfinite": thing.nonfinite, **sketches}
    if isinstance(thing, StepRecord | WeightRecord | InputRecord):
        return {name: _encoded(value) for name, value in thing._asdict().items()}
    if isinstance(thing, list):
        return list(map(_encoded, thing))
    return str(thing) if isinstance(thing, float) and not math.isfinite(thing) else thing


def _decoded_step(fields: Mapping[str, Any]) -> StepRecord:
    """Fields that it does not know are passed over, so that later releases can add some."""
    return StepRecord(
        int(fields["count"]),
        None if fields["loss"] is None else float(fields["loss"]),
        float(fields["lr"]),
        bool(fields["updated"]),
        float(fields["loss_scale"]),
        fields["precision"] and str(fields["precision"]),
        {str(name): str(value) for name, value in fields["optimizer"].items()},
        list(map(_input, fields["inputs"])),
        list(map(_weight, fields["weights"])),
    )


def _input(fields: Mapping[str, Any]) -> InputRecord:
    examples, *rest = map(int, fields["shape"])
    values = _summary(fields["values"], ["channels_first"] * (len(rest) > 1))
    return InputRecord((examples, *rest), str(fields["dtype"]), int(fields["size"]), values)


def _weight(fields: Mapping[str, Any]) -> WeightRecord:
    shape = tuple(map(int, fields["shape"]))
    views = ["rows"] * (len(shape) == 2)
    return WeightRecord(
        str(fields["name"]),
        str(fields["place"]),
        shape,
        str(fields["dtype"]),
        bool(fields["frozen"]),
        _summary(fields["start"], views + ["columns"] * is_square(shape)),
        None if fields["gradient"] is None else _summary(fields["gradient"], views),
        None if fields["update"] is None else _summary(fields["update"], views),
        tuple(map(float, fields["by_strength"])),
    )


def _summary(fields: Mapping[str, Any], views: Sequence[str]) -> TensorSummary:
    norm = float(fields["norm"])
    sketch, others = _unpacked(fields["sketch"], norm), {name: _unpacked(fields[name], norm) for name in views}
    return TensorSummary(norm, float(fields["total"]), int(fields["nonfinite"]), sketch, others)


def _packed(sketch: Array, norm: float) -> str:
    """In units of the norm, so that float32 holds it whatever the tensor's range."""
    return base64.b64encode((sketch / (norm or 1)).astype("<f4").tobytes()).decode()


def _unpacked(text: str, norm: float) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(LENGTH).astype(np.float64) * norm
