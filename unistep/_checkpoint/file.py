"""A safetensors file with a format version, a checksum and a JSON manifest.

The safetensors package checks the header of a file to be read. It does not write ours: it needs all the tensors
on the host at once, which for a GPU's optimizer state is several copies of the weights.

A file is written from its first byte to its last, as the mounts of object stores require, so its checksum is its last
tensor. Version 1 had it in the header.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unistep._checkpoint import atomic, blocks, limits
from unistep._checkpoint.blocks import Source
from unistep._utils.errors import (
    CheckpointError,
    FileError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    type_name,
)
from unistep._utils.lazy_array import LazyArray
from unistep.backends._tensors import Array

VERSION = 2
_CHECKSUM, _CHECKSUM_BYTES = "sha256", 32
_LENGTH_BYTES = 8
_START = b'{"__metadata__":{"format":"unistep","version":"'
_FIELDS = re.compile(rb'(\d{1,9})"(?:,"sha256":"([0-9a-f]{64})")?(?:,"data_bytes":"(\d{1,20})")?')
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, as torch.save and Keras write",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"path must be a string or a Path, not {type_name(path)}.")
    return Path(path)


def is_checkpoint(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_START, _LENGTH_BYTES)


def write(path: Path, manifest: Mapping[str, Any], sources: Mapping[str, Source]) -> None:
    # The widest types come first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(sources.items(), key=lambda item: -blocks.item_size(item[1].dtype))
    header = _header(manifest, ordered)
    with (
        named_os_errors(f"Could not save {path}", "Any earlier file there is unchanged."),
        atomic.replacing(path) as file,
    ):
        checksum = hashlib.sha256(header)
        file.write(header)
        for name, source in ordered:
            left = blocks.byte_count(source.shape, source.dtype)
            for block in source.read():
                raw = blocks.encoded(block, source.dtype).data
                checksum.update(raw)
                left -= file.write(raw)
            if left:
                raise InvalidValueError(f"{name!r} changed its size while it was being saved.")
        file.write(checksum.digest())


def _header(manifest: Mapping[str, Any], sources: list[tuple[str, Source]]) -> bytes:
    """Raises for one that could not be read again."""
    entries, end = {}, 0
    for name, source in [*sources, (_CHECKSUM, Source("uint8", (_CHECKSUM_BYTES,), list))]:
        if not name.isascii() and _HALF_A_CHARACTER.search(name):
            raise InvalidValueError(f"{name!r} cannot be saved, since its name is not valid Unicode.")
        start, end = end, end + blocks.byte_count(source.shape, source.dtype)
        entries[name] = {"dtype": blocks.TYPES[source.dtype][0], "shape": source.shape, "data_offsets": [start, end]}
    metadata = {"format": "unistep", "version": str(VERSION), "data_bytes": str(end)}
    metadata["manifest"] = json.dumps(manifest, separators=(",", ":"))
    if limits.depth_of(metadata["manifest"].encode()) > limits.DEEPEST_MANIFEST:
        raise limits.too_deep("The manifest", limits.DEEPEST_MANIFEST)
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.LONGEST_HEADER:
        raise InvalidValueError(
            f"The header would take {len(text):,} bytes for {len(sources):,} tensors, and can hold "
            f"{limits.LONGEST_HEADER:,}. Shorten extra, and keep large state in arrays rather than lists."
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class Stored(NamedTuple):
    """A tensor in an open file."""

    dtype: str
    shape: tuple[int, ...]
    reader: Callable[[slice | None], Array]

    def read(self, rows: slice | None = None) -> Array:
        """A range of the first axis, or all; with bfloat16 as float32."""
        return self.reader(rows)

    def deferred(self) -> LazyArray:
        ranges = [rows for rows in blocks.row_blocks(self.shape, self.dtype) if rows is not None]
        by_blocks = (lambda: ((rows, self.read(rows)) for rows in ranges)) if ranges else None
        return LazyArray(self.shape, self.dtype, self.read, by_blocks)


def _read(file: BufferedReader, offset: int, dtype: str, shape: tuple[int, ...], rows: slice | None) -> Array:
    raw = np.empty(shape if rows is None else (rows.stop - rows.start, *shape[1:]), blocks.TYPES[dtype][1])
    file.seek(offset + (rows.start * blocks.byte_count(shape[1:], dtype) if rows else 0))
    if file.readinto(raw.reshape(-1).view(np.uint8).data) != raw.nbytes:
        raise OSError("It was cut short while it was being read")
    return blocks.decoded(raw, dtype)


class Contents(NamedTuple):
    manifest: dict[str, Any]
    tensors: dict[str, Stored]
    checksum: bytes = b""

    def section(self, name: str) -> dict[str, Stored]:
        """The tensors under `name/`, without that prefix."""
        prefix = f"{name}/"
        return {key.removeprefix(prefix): each for key, each in self.tensors.items() if key.startswith(prefix)}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Contents]:
    """Yields what a file holds, once every byte of it has been checked. A `CheckpointError` gains its path."""
    try:
        with named_os_errors(f"Could not load {path}"):
            contents = None
            while contents is None:
                if not stat.S_ISREG(path.stat().st_mode):
                    raise OSError("It is not a regular file")
                with open(path, "rb") as file:
                    if (contents := _contents(path, file)) is not None:
                        yield contents
    except CheckpointError as error:
        if "nothing was changed" not in str(error):  # One from another rank may have its path already.
            error.args = (f"Could not load {path}, and nothing was changed. {error}",)
        raise


def _contents(path: Path, file: BufferedReader) -> Contents | None:
    """None if a save replaced the file meanwhile."""
    from safetensors import SafetensorError, safe_open

    offset, in_header = _check_start(file)
    names = {code: name for name, (code, _) in blocks.TYPES.items()}
    try:
        with safe_open(path, "numpy") as parsed:
            manifest = parsed.metadata()["manifest"].encode()
            slices = {name: parsed.get_slice(name) for name in parsed.offset_keys()}
            described = {name: (names[each.get_dtype()], tuple(each.get_shape())) for name, each in slices.items()}
    except (SafetensorError, KeyError) as error:
        raise CheckpointError(f"Its header is damaged or has been altered ({error}).") from None
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return None
    if limits.depth_of(manifest) > limits.DEEPEST_MANIFEST:
        raise CheckpointError(
            f"Its header is damaged or has been altered: it is nested more than {limits.DEEPEST_MANIFEST} deep."
        )
    checksum, recorded = _checksum(file, in_header)
    if checksum != recorded:
        raise CheckpointError("It is damaged or has been altered: its checksum does not match.")
    tensors = {}
    for name, (dtype, shape) in described.items():  # safetensors allows no gaps between them.
        tensors[name] = Stored(dtype, shape, partial(_read, file, offset, dtype, shape))
        offset += blocks.byte_count(shape, dtype)
    tensors.pop(_CHECKSUM, None)
    with well_formed():
        return Contents(dict(json.loads(manifest)), tensors, checksum)


def _check_start(file: BufferedReader) -> tuple[int, bytes | None]:
    """Judge a file by its first bytes and its size. Gives the offset of the tensors, and version 1's checksum."""
    size, first = os.fstat(file.fileno()).st_size, file.read(256)
    length, text = int.from_bytes(first[:_LENGTH_BYTES], "little"), first[_LENGTH_BYTES:]
    if size < 256 and _START.startswith(text[: len(_START)]):
        raise CheckpointError(f"It has only {size} bytes: it is truncated, or is not a unistep checkpoint.")
    if not text.startswith(_START):
        kinds = [kind for magic, kind in _FOREIGN.items() if first.startswith(magic)]
        kind = "a safetensors file that unistep did not write" if text[:2] == b'{"' else kinds[0] if kinds else ""
        raise CheckpointError(f"It is not a unistep checkpoint{f', but {kind}' if kind else ''}.")
    fields = _FIELDS.match(text, len(_START))
    if fields and int(fields[1]) > VERSION:
        raise CheckpointError(
            f"It has the newer format version {int(fields[1])}, and this unistep reads up to {VERSION}. Upgrade it."
        )
    if not (fields and fields[3]) or (fields[1] == b"1") != bool(fields[2]):
        raise CheckpointError("Its header is damaged or has been altered.")
    if length > limits.LONGEST_HEADER:
        raise CheckpointError(
            f"Its header is damaged or has been altered: it claims to be {length:,} bytes long, and the limit is "
            f"{limits.LONGEST_HEADER:,}."
        )
    expected = _LENGTH_BYTES + length + int(fields[3])
    if size != expected:
        cause = "is truncated" if size < expected else "is damaged or has been altered"
        raise CheckpointError(f"It {cause}: it has {size:,} bytes, and its header claims {expected:,}.")
    return _LENGTH_BYTES + length, fields[2]


def _checksum(file: BufferedReader, in_header: bytes | None) -> tuple[bytes, bytes]:
    """The one that the file's bytes give, and the one that it records."""
    checksum, end = hashlib.sha256(), os.fstat(file.fileno()).st_size - (0 if in_header else _CHECKSUM_BYTES)
    file.seek(0)
    if in_header:
        checksum.update(file.read(256).replace(in_header, b"0" * len(in_header), 1))
    while block := file.read(min(1 << 20, end - file.tell())):
        checksum.update(block)
    return checksum.digest(), bytes.fromhex(in_header.decode()) if in_header else file.read()


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """A context for reading a manifest. Another program may have written it, checksum and all."""
    try:
        yield
    except CheckpointError:
        raise
    except (InvalidValueError, InvalidTypeError) as error:
        raise CheckpointError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"Its manifest is malformed ({error!r}).") from error


@contextlib.contextmanager
def named_os_errors(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        message = f"{what}: {error.strerror or error}. {advice}".rstrip()
        raise (kind(error.errno, message) if error.errno else kind(message)) from error
