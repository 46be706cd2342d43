"""The checkpoint file: safetensors with a format version, a checksum and a JSON manifest.

The safetensors package validates the header when a file is read. It is not used for writing, because it needs all the
tensors on the host at once, which for a GPU's optimizer state is several times the size of the weights.

A file is written from its first byte to its last, as the mounts of object stores require, so its checksum is its last
tensor. Version 1 had it in the header.
"""

from __future__ import annotations

import contextlib
import copy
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

from unistep._checkpoint import codec, tensor_io
from unistep._checkpoint.tensor_io import Source, Stored
from unistep._utils.errors import CheckpointError, InvalidTypeError, InvalidValueError
from unistep._utils.files import atomic_write, named_os_errors
from unistep.backends._interface.tensors import Array

VERSION = 2

# Keys of the manifest.
MODELS = "models"  # The prefixes of the models that the step knew.
FROZEN_LAYERS = "frozen_layers"  # The frozen layers, where the framework has a flag for each layer.
EXTRA_STATES = "extra_states"

# What comes before the name of a weight or a layer in the key of a stored tensor.
_SECTION = re.compile(
    r"(?:weights|buffers|optimizer|ema|averaged|extra_states|window/\w+)/|(?:ranks/\d+/)?random/layers\."
)
_CHECKSUM, _CHECKSUM_BYTES = "sha256", 32
_LENGTH_BYTES = 8
_HAS_PATH = "_has_path"
_START = b'{"__metadata__":{"format":"unistep","version":"'
_FIELDS = re.compile(rb'(\d{1,9})"(?:,"sha256":"([0-9a-f]{64})")?(?:,"data_bytes":"(\d{1,20})")?')
_DAMAGED = "Its header is damaged or has been altered"
_SURROGATE = re.compile("[\ud800-\udfff]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and Keras write",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


class Contents(NamedTuple):
    """The manifest and the tensors of an open file."""

    manifest: dict[str, Any]
    tensors: dict[str, Stored]
    checksum: bytes = b""

    def section(self, name: str) -> dict[str, Stored]:
        """The tensors under `name/`, without that prefix."""
        prefix = f"{name}/"
        return {key.removeprefix(prefix): each for key, each in self.tensors.items() if key.startswith(prefix)}

    def model_tensors(self) -> dict[str, Stored]:
        return self.section("weights") | self.section("buffers")

    def without(self, is_dropped: Callable[[str], bool]) -> Contents:
        """Drop some weights and layers by name, with their optimizer state and all else that belongs to them."""
        manifest = copy.deepcopy(self.manifest)
        for table in named_tables(manifest):
            for name in list(filter(is_dropped, table)):
                del table[name]
        tensors = {key: stored for key, stored in self.tensors.items() if not is_dropped(owner_of(key))}
        return self._replace(manifest=manifest, tensors=tensors)


def owner_of(key: str) -> str:
    """The name of the weight or layer that a stored tensor belongs to, or an empty string."""
    section = _SECTION.match(key)
    return key[section.end() :] if section else ""


def named_tables(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of a manifest whose keys are names of weights or layers."""
    step = manifest["step"]
    tables = [manifest.get(title, {}) for title in ("weights", "buffers", "layers", FROZEN_LAYERS, EXTRA_STATES)]
    return [*tables, step["names"], step["optimizer"]["weights"]] if step else tables


def of_rank(name: str, rank: int) -> str:
    """The key of a tensor that each rank saves for itself. Rank 0 has the same key as a single process."""
    return f"ranks/{rank}/{name}" if rank else name


def is_checkpoint(first_bytes: bytes) -> bool:
    return first_bytes.startswith(_START, _LENGTH_BYTES)


def write(path: Path, manifest: Mapping[str, Any], sources: Mapping[str, Source]) -> None:
    # The widest types come first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(sources.items(), key=lambda item: -tensor_io.item_size(item[1].dtype))
    header = _header(manifest, ordered)
    with named_os_errors(f"Could not save {path}", "Any earlier file there is unchanged."), atomic_write(path) as file:
        checksum = hashlib.sha256(header)
        file.write(header)
        for name, source in ordered:
            left = tensor_io.byte_count(source.shape, source.dtype)
            for block in source.read():
                raw = tensor_io.encoded(block, source.dtype).data
                checksum.update(raw)
                left -= file.write(raw)
            if left:
                raise InvalidValueError(f"{name!r} changed its size while it was being saved.")
        file.write(checksum.digest())


def _header(manifest: Mapping[str, Any], sources: list[tuple[str, Source]]) -> bytes:
    """Refuses to make a header that `reading` would refuse."""
    entries, end = {}, 0
    for name, source in [*sources, (_CHECKSUM, Source("uint8", (_CHECKSUM_BYTES,), list))]:
        if not name.isascii() and _SURROGATE.search(name):
            raise InvalidValueError(f"{name!r} cannot be saved, since its name is not valid Unicode.")
        start, end = end, end + tensor_io.byte_count(source.shape, source.dtype)
        entries[name] = {"dtype": tensor_io.TYPES[source.dtype][0], "shape": source.shape, "data_offsets": [start, end]}
    metadata = {"format": "unistep", "version": str(VERSION), "data_bytes": str(end)}
    metadata["manifest"] = json.dumps(manifest, separators=(",", ":"))
    if codec.depth_of(metadata["manifest"].encode()) > codec.DEEPEST_MANIFEST:
        raise codec.too_deep("The manifest", codec.DEEPEST_MANIFEST)
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > codec.LONGEST_HEADER:
        raise InvalidValueError(
            f"The header would take {len(text):,} bytes for {len(sources):,} tensors, and can hold "
            f"{codec.LONGEST_HEADER:,}. Shorten extra, and keep large state in arrays rather than lists."
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Contents]:
    """Yields what a file holds, once every byte of it has been checked. A `CheckpointError` gains the path."""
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
        if not vars(error).get(_HAS_PATH):  # An error from another rank may have it already.
            error.args = (f"Could not load {path}, and nothing was changed. {error}",)
            vars(error)[_HAS_PATH] = True
        raise


def _contents(path: Path, file: BufferedReader) -> Contents | None:
    """None if a save replaced the file meanwhile."""
    from safetensors import SafetensorError, safe_open

    offset, in_header = _check_start(file)
    names = {code: name for name, (code, _) in tensor_io.TYPES.items()}
    try:
        with safe_open(path, "numpy") as parsed:
            manifest = parsed.metadata()["manifest"].encode()
            slices = {name: parsed.get_slice(name) for name in parsed.offset_keys()}
            described = {name: (names[each.get_dtype()], tuple(each.get_shape())) for name, each in slices.items()}
    except (SafetensorError, KeyError) as error:
        raise CheckpointError(f"{_DAMAGED} ({error}).") from None
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return None
    if codec.depth_of(manifest) > codec.DEEPEST_MANIFEST:
        raise CheckpointError(f"{_DAMAGED}: it is nested more than {codec.DEEPEST_MANIFEST} deep.")
    checksum, recorded = _checksum(file, in_header)
    if checksum != recorded:
        raise CheckpointError("It is damaged or has been altered: its checksum does not match.")
    tensors = {}
    for name, (dtype, shape) in described.items():  # safetensors allows no gaps between them.
        tensors[name] = Stored(dtype, shape, partial(_read, file, offset, dtype, shape))
        offset += tensor_io.byte_count(shape, dtype)
    tensors.pop(_CHECKSUM, None)
    with well_formed():
        return Contents(dict(json.loads(manifest)), tensors, checksum)


def _read(file: BufferedReader, offset: int, dtype: str, shape: tuple[int, ...], rows: slice | None) -> Array:
    raw = np.empty(shape if rows is None else (rows.stop - rows.start, *shape[1:]), tensor_io.TYPES[dtype][1])
    file.seek(offset + (rows.start * tensor_io.byte_count(shape[1:], dtype) if rows else 0))
    if file.readinto(raw.reshape(-1).view(np.uint8).data) != raw.nbytes:
        raise OSError("It was cut short while it was being read")
    return tensor_io.decoded(raw, dtype)


def _check_start(file: BufferedReader) -> tuple[int, bytes | None]:
    """Check a file's first bytes and its size. Returns the offset of the tensors, and version 1's checksum."""
    size, first = os.fstat(file.fileno()).st_size, file.read(256)
    length, text = int.from_bytes(first[:_LENGTH_BYTES], "little"), first[_LENGTH_BYTES:]
    if size < 256 and _START.startswith(text[: len(_START)]):
        raise CheckpointError(f"It has only {size} bytes: it is truncated, or is not a unistep checkpoint.")
    if not text.startswith(_START):
        kinds = [kind for magic, kind in _OTHER_FORMATS.items() if first.startswith(magic)]
        kind = "a safetensors file that unistep did not write" if text[:2] == b'{"' else kinds[0] if kinds else ""
        raise CheckpointError(f"It is not a unistep checkpoint{f', but {kind}' if kind else ''}.")
    fields = _FIELDS.match(text, len(_START))
    if fields and int(fields[1]) > VERSION:
        raise CheckpointError(
            f"It has the newer format version {int(fields[1])}, and this unistep reads up to {VERSION}. Upgrade it."
        )
    if not (fields and fields[3]) or (fields[1] == b"1") != bool(fields[2]):
        raise CheckpointError(f"{_DAMAGED}.")
    if length > codec.LONGEST_HEADER:
        raise CheckpointError(
            f"{_DAMAGED}: it claims to be {length:,} bytes long, and the limit is {codec.LONGEST_HEADER:,}."
        )
    expected = _LENGTH_BYTES + length + int(fields[3])
    if size != expected:
        cause = "is truncated" if size < expected else "is damaged or has been altered"
        raise CheckpointError(f"It {cause}: it has {size:,} bytes, and its header claims {expected:,}.")
    return _LENGTH_BYTES + length, fields[2]


def _checksum(file: BufferedReader, in_header: bytes | None) -> tuple[bytes, bytes]:
    """The checksum of the file's bytes, and the checksum that the file records."""
    checksum, end = hashlib.sha256(), os.fstat(file.fileno()).st_size - (0 if in_header else _CHECKSUM_BYTES)
    file.seek(0)
    if in_header:
        checksum.update(file.read(256).replace(in_header, b"0" * len(in_header), 1))
    while block := file.read(min(1 << 20, end - file.tell())):
        checksum.update(block)
    return checksum.digest(), bytes.fromhex(in_header.decode()) if in_header else file.read()


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Report errors in using a manifest as a `CheckpointError`. A valid checksum does not prove that we wrote it."""
    try:
        yield
    except CheckpointError:
        raise
    except (InvalidValueError, InvalidTypeError) as error:
        raise CheckpointError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"Its manifest is malformed ({error!r}).") from error
