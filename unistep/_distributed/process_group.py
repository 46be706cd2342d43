"""The process group: the collectives that all of unistep's distributed code uses.

Communication libraries match collectives by their order alone. If the ranks make different calls, they hang or return
garbage. So every exchange starts with the same collective: an all-gather of one 128-byte *header* from each rank.

    label (31 bytes) | failed (1 byte) | payload (96 bytes)

- The label names the operation. If the ranks' labels differ, all raise an error that says where each rank is.
- A rank whose work has raised sets `failed`, and then broadcasts the error, which every other rank raises too.
- The payload carries small metadata, such as flags or a message's length, at no further cost.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import pickle
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from unistep._distributed import serialization
from unistep._distributed.watchdog import WATCHDOG
from unistep._utils.errors import CommunicationError, InvalidValueError, OtherRankError, UnistepError
from unistep._utils.signals import Terminated
from unistep.backends._capabilities.transport import Buffer, Transport, padded
from unistep.backends._interface.tensors import ITEM_SIZE, Array

_LABEL_BYTES, _PAYLOAD_BYTES = 31, 96
_PAYLOAD_START = _LABEL_BYTES + 1
_HEADER = struct.Struct(f"={_LABEL_BYTES}s?{_PAYLOAD_BYTES}s")
_SEND_MAGIC = 0x756E6973746570  # Starts each `send`, since some libraries can match a `receive` with a collective.
_AT_EXIT = "the end of its program"
_ON_SIGTERM = "its exit on SIGTERM"
_Value = TypeVar("_Value")


class Traffic(NamedTuple):
    """What a communicator has handed to its communication library so far.

    Attributes:
        calls: The number of collectives, sends and receives.
        bytes: The total size of their buffers. What crosses the network depends on the library's algorithm.
    """

    calls: int
    bytes: int


class Mismatch(NamedTuple):
    """A value on which the ranks disagree."""

    name: str
    ranks: list[int]  # Those whose value differs from rank 0's.
    expected: Any  # Rank 0's value.
    found: Any  # The value on the first of `ranks`.


class ProcessGroup:
    """Some or all of a job's processes. Every rank must call the same collectives in the same order.

    A `label` names the operation in error messages, completing "rank 1 is in ...". In a group of one rank, the
    collectives on objects return their argument, and copy nothing unless asked to.
    """

    def __init__(self, transport: Transport | None = None, parent: ProcessGroup | None = None) -> None:
        """Without a transport, the group is this process alone. `parent` is the group that it was split from."""
        self.transport = transport or _SingleProcess("", (0,), 0)
        self.rank, self.size, self.parent = self.transport.rank, self.transport.size, parent
        self._calls = self._bytes = 0
        self._label = "connect()"  # The last header's, which also describes the buffer collectives that follow it.
        self._last_failure: weakref.ref[CommunicationError] | None = None
        if self.size > 1:
            WATCHDOG.register(self.transport, functools.partial(_barrier_at_exit, self.transport))

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._calls, self._bytes)

    def split(self, label: str, color: object, key: int) -> ProcessGroup:
        """The group of the ranks that pass an equal `color`, ordered by `key` and then by rank."""
        choices = self.all_gather_object(label, (color, key))
        groups: dict[object, list[int]] = {}
        for rank in sorted(range(self.size), key=lambda rank: choices[rank][1]):
            groups.setdefault(choices[rank][0], []).append(rank)
        transport = WATCHDOG.call(self.transport, label, None, self.transport.split, list(groups.values()))
        group = ProcessGroup(transport, parent=self)
        group.transport.local_rank, group.transport.timeout = self.transport.local_rank, self.transport.timeout
        return group

    # Metadata: each of these is one header.

    def barrier(self, label: str) -> None:
        self._exchange_headers(label)

    def all_gather_numbers(self, label: str, *numbers: float) -> Array:
        """Up to 12 numbers from every rank, as one float64 row for each rank."""
        return self.all_gather_record(label, struct.pack(f"={len(numbers)}d", *numbers)).view(np.float64)

    def all_gather_record(self, label: str, record: bytes) -> Array:
        """Up to 96 bytes from every rank, as one uint8 row for each rank."""
        assert len(record) <= _PAYLOAD_BYTES
        return self._exchange_headers(label, record)[:, _PAYLOAD_START : _PAYLOAD_START + len(record)].copy()

    # Errors: one rank's failure is raised on all.

    @contextlib.contextmanager
    def together(self, label: str) -> Iterator[None]:
        """A block that raises on every rank if it raises on any. It ends with a barrier."""
        with self.sharing_errors(label):
            yield
        if self.size > 1:
            self.barrier(label)

    @contextlib.contextmanager
    def sharing_errors(self, label: str) -> Iterator[None]:
        """Like `together`, but free: the barrier's place is taken by a collective with `label`, which must follow."""
        try:
            yield
        except Exception as error:
            if not self.is_out_of_sync(error):
                self.report_failure(label, error)
            raise

    def report_failure(self, label: str, error: Exception) -> None:
        """Call this in place of the next collective, which then raises on the other ranks. The caller raises here."""
        if self.size > 1:
            self._exchange_headers(label, error=error)

    def out_of_sync(self, message: str) -> CommunicationError:
        """The error that every rank raises when one of this group's exchanges shows that they have diverged."""
        error = CommunicationError(message)
        self._last_failure = weakref.ref(error)  # Its traceback will refer to this group.
        return error

    def is_out_of_sync(self, error: Exception) -> bool:
        """Whether the other ranks cannot be told of an error: they have raised it too, or contact is lost."""
        return WATCHDOG.has_failed or (self._last_failure is not None and self._last_failure() is error)

    def announce_sigterm(self) -> None:
        """Call this in place of any collective, which then raises `Terminated` on the other ranks."""
        if self.size > 1:
            self.barrier(_ON_SIGTERM)

    # Agreement.

    def find_mismatch(self, label: str, values: Mapping[str, Any]) -> Mismatch | None:
        """The first of `values` that is not equal on all ranks. Every rank gets the same answer."""
        by_rank = self.all_gather_object(label, dict(values))
        for name in {name: None for each in by_rank for name in each}:
            found = [each.get(name, "missing") for each in by_rank]
            if ranks := [rank for rank in range(1, self.size) if found[rank] != found[0]]:
                return Mismatch(name, ranks, found[0], found[ranks[0]])
        return None

    def require_same(self, label: str, values: Mapping[str, Any]) -> None:
        """Raise on every rank unless all have equal `values`."""
        if mismatch := self.find_mismatch(label, values):
            raise InvalidValueError(
                f"{label} must be alike on all ranks: {mismatch.name} is {mismatch.expected} on rank 0 and "
                f"{mismatch.found} on rank {mismatch.ranks[0]}."
            )

    # Objects: tensors, and anything that can be pickled.

    def all_gather_object(self, label: str, value: _Value, *, copy: bool = False) -> list[_Value]:
        """Every rank's value, in rank order. `copy` makes the result a new object even in a group of one."""
        if self.size == 1 and not copy:
            return [value]
        with self.sharing_errors(label):
            message = serialization.pack(value, self.transport)
        lengths = self.all_gather_numbers(label, len(message.data))[:, 0].astype(int)
        rows = self.all_gather_buffer(padded(message.data, lengths.max()))
        loaders = [self._unpack(rows[rank, : lengths[rank]], message, rank) for rank in range(self.size)]
        return [load() for load in loaders]

    def broadcast_object(self, label: str, value: Any, root: int = 0, *, copy: bool = False) -> Any:
        """The root's value. The other ranks' are ignored."""
        if self.size == 1 and not copy:
            return value
        with self.sharing_errors(label):
            message = serialization.pack(value if self.rank == root else None, self.transport)
        lengths, roots = self.all_gather_numbers(label, len(message.data), root).T.astype(int)
        if (roots != root).any():
            raise self.out_of_sync(f"The ranks name different roots for a broadcast: {sorted(set(roots.tolist()))}.")
        data = message.data if self.rank == root else np.empty(lengths[root], np.uint8)
        return self._unpack(self.broadcast_buffer(data, root), message, root)()

    def send(self, value: object, rank: int) -> None:
        message = serialization.pack(value, self.transport)
        self._label = "comm.send()"
        prefix = np.array([_SEND_MAGIC, len(message.data)], np.int64)
        for buffer in (prefix.view(np.uint8), message.data, *message.out_of_band):
            self._call(self.transport.send, buffer, rank, peer=rank)

    def receive(self, rank: int) -> Any:
        def fill(buffer: Buffer) -> Buffer:
            return self._call(self.transport.receive, buffer, rank, peer=rank)

        self._label = "comm.receive()"
        magic, length = fill(np.empty(16, np.uint8)).view(np.int64)
        if magic != _SEND_MAGIC:
            raise WATCHDOG.fail(f"Rank {self.rank} is in comm.receive(), but rank {rank} is not sending to it.")
        return serialization.unpack(fill(np.empty(length, np.uint8)), self.transport, fill)()

    # Flat buffers. These send no header, so they must follow a collective that does. They may work in place.

    def all_reduce_buffer(self, buffer: Buffer) -> Buffer:
        """The sum over the ranks of a flat array, or of a flat tensor that the transport `accepts`."""
        if isinstance(buffer, np.ndarray) and buffer.dtype.kind == "c":
            return self.all_reduce_buffer(buffer.view(buffer.real.dtype)).view(buffer.dtype)
        return self._call(self.transport.all_reduce, buffer) if buffer.shape[0] else buffer

    def broadcast_buffer(self, buffer: Buffer, root: int) -> Buffer:
        if isinstance(buffer, np.ndarray) and buffer.dtype != np.uint8:
            return self.broadcast_buffer(buffer.view(np.uint8), root).view(buffer.dtype)
        return self._call(self.transport.broadcast, buffer, root) if buffer.shape[0] else buffer

    def all_gather_buffer(self, array: Array) -> Array:
        """Every rank's uint8 array, as rows. All must have one length."""
        rows: Array = self._call(self.transport.all_gather, array)
        return rows

    def _exchange_headers(self, label: str, payload: bytes = b"", error: Exception | None = None) -> Array:
        self._label = label
        header = _HEADER.pack(label.encode(), error is not None, payload)
        rows = self.all_gather_buffer(np.frombuffer(bytearray(header), np.uint8))
        if error is None and (rows[:, :_PAYLOAD_START] == rows[0, :_PAYLOAD_START]).all():
            return rows
        if (rows[:, :_LABEL_BYTES] != rows[0, :_LABEL_BYTES]).any():
            self._raise_out_of_sync([bytes(row[:_LABEL_BYTES]).rstrip(b"\0").decode(errors="replace") for row in rows])
        failed = np.flatnonzero(rows[:, _LABEL_BYTES]).tolist()
        kind, arguments, attributes = self.broadcast_object(label, error and _remote_error(error, failed), failed[0])
        if error is None:
            raise _rebuilt(kind, arguments, attributes)
        return rows

    def _raise_out_of_sync(self, labels: Sequence[str]) -> NoReturn:
        if _AT_EXIT in labels and self._label != _AT_EXIT:
            raise WATCHDOG.fail(f"Rank {labels.index(_AT_EXIT)} has ended while rank {self.rank} is in {self._label}.")
        if _ON_SIGTERM in labels:
            raise Terminated
        ranks_by_label: dict[str, list[int]] = {}
        for rank, label in enumerate(labels):
            ranks_by_label.setdefault(label, []).append(rank)
        places = "; ".join(f"{format_ranks(ranks)} in {label}" for label, ranks in ranks_by_label.items())
        raise self.out_of_sync(
            f"The ranks are at different places: {places}. Every rank must make the same calls in the same order, "
            "save() too, and one that has run out of batches must first call step.flush()."
        )

    def _unpack(self, data: Array, own: serialization.Message, root: int) -> Callable[[], Any]:
        tensors = iter(own.out_of_band)

        def fill(empty: Buffer) -> Buffer:
            return self.broadcast_buffer(next(tensors) if root == self.rank else empty, root)

        return serialization.unpack(data, self.transport, fill)

    def _call(self, method: Callable[..., Any], buffer: Buffer, *more: int, peer: int | None = None) -> Any:
        self._calls += 1
        self._bytes += buffer.nbytes if isinstance(buffer, np.ndarray) else _tensor_bytes(buffer)
        return WATCHDOG.call(self.transport, self._label, peer, method, buffer, *more)


class _SingleProcess(Transport):
    engine = "single"

    def all_reduce(self, buffer: Buffer) -> Buffer:
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        return buffer

    def all_gather(self, array: Array) -> Array:
        return array[None]


def digest(value: object) -> float:
    """A hash of `repr(value)` that fits in a float, for comparing a value across ranks without sending it."""
    return float(int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little"))


def format_ranks(ranks: Sequence[int]) -> str:
    """For a message: "rank 1", or "ranks 1, 2, 3, 4 and 2 more"."""
    shown = ", ".join(map(str, ranks[:4])) + (f" and {len(ranks) - 4} more" if ranks[4:] else "")
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def _remote_error(error: Exception, failed: Sequence[int]) -> tuple[type[Exception], tuple[Any, ...], dict[str, Any]]:
    """The class, the arguments and the attributes of what the other ranks raise.

    unistep's errors keep their class, so that one `except` clause catches them on every rank.
    """
    prefix = f"On {format_ranks(failed)}: "
    if isinstance(error, UnistepError) and error.args and isinstance(error.args[-1], str):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            kind = OtherRankError if isinstance(error, CommunicationError) else type(error)
            remote = kind, (*error.args[:-1], prefix + error.args[-1]), vars(error)
            pickle.dumps(remote)
            return remote
    return OtherRankError, (f"{prefix}{type(error).__name__}: {error}",), {}


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind(*arguments)
    vars(error).update(attributes)
    return error


def _barrier_at_exit(transport: Transport) -> None:
    transport.timeout = math.inf  # The other ranks may have hours of work left.
    ProcessGroup(transport).barrier(_AT_EXIT)


def _tensor_bytes(tensor: Buffer) -> int:
    backend = serialization.backend_of(tensor)
    assert backend is not None
    dtype = backend.tensors.describe(tensor).dtype
    return math.prod(tensor.shape) * (ITEM_SIZE.get(dtype) or np.dtype(dtype).itemsize)
