"""A transport as the rest of unistep uses it: counted, for any tensor, and with a roll call before each exchange."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from unistep._communication import messages
from unistep._communication.job import JOB
from unistep._utils.errors import CommunicationError, OtherRankError, UnistepError
from unistep._utils.signals import Terminated
from unistep.backends._tensors import ITEM_SIZE, Array
from unistep.backends._transport import Buffer, Transport, padded

_LABEL_BYTES, _DATA_BYTES = 32, 96
_ROLL_CALL = struct.Struct(f"={_LABEL_BYTES}s{_DATA_BYTES}s")
_MESSAGE = 0x756E6973746570  # Starts each message, for engines that can mistake another call for a send.
_THE_END = "the end of its program"
TERMINATING = "its exit on SIGTERM"  # In place of any other roll call, it brings all ranks there.
_Result = TypeVar("_Result")


class Traffic(NamedTuple):
    """What a communicator has handed to its engine so far."""

    calls: int
    bytes: int  # The buffers' sizes. What crosses the network depends on the engine's algorithm.


def digest(value: object) -> float:
    """A number that is equal on two ranks if their values' reprs are."""
    return float(int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "little"))


def ranks_text(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:4])) + (f" and {len(ranks) - 4} more" if ranks[4:] else "")
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


class Wire:
    """Engines match calls by their order alone, and give rubbish or hang if the ranks make different ones.

    So every exchange starts with `meet`, which is the same call whatever follows it.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport, self.rank, self.size = transport, transport.rank, transport.size
        self._calls = self._bytes = 0
        self._label = "connect()"  # Of the last roll call, and so of the exchange that it began.
        if self.size > 1:
            JOB.join(transport, functools.partial(_meet_at_exit, transport))

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._calls, self._bytes)

    def meet(self, label: str, *numbers: float) -> Array:
        """Every rank's numbers, as rows. Raises on all ranks unless all are doing what `label` says."""
        return self.meet_with(label, struct.pack(f"={len(numbers)}d", *numbers)).view(np.float64)

    def meet_with(self, label: str, data: bytes) -> Array:
        """As `meet`, for up to 96 bytes."""
        assert len(data) <= _DATA_BYTES
        self._label = label
        own = _ROLL_CALL.pack(label.encode(), data)
        rows = self.gather_bytes(np.frombuffer(bytearray(own), np.uint8))
        labels = rows[:, :_LABEL_BYTES]
        if (labels != labels[0]).any():
            places = [bytes(row).rstrip(b"\0").decode(errors="replace") for row in labels]
            if _THE_END in places and label != _THE_END:
                raise JOB.fail(f"Rank {places.index(_THE_END)} has ended while rank {self.rank} is in {label}.")
            if TERMINATING in places:
                raise Terminated
            raise CommunicationError(_out_of_step(places))
        return rows[:, _LABEL_BYTES : _LABEL_BYTES + len(data)].copy()

    def prepared(self, label: str, prepare: Callable[[], tuple[_Result, Sequence[float]]]) -> tuple[_Result, Array]:
        """As `meet`, with the numbers that `prepare` gives beside its result. If it raises, so do all ranks."""
        try:
            result, numbers = prepare()
        except Exception as error:
            self.meet(label, True)
            self._share_failure(label, error)
            raise
        rows = self.meet(label, False, *numbers)
        if rows[:, 0].any():
            self._share_failure(label, None)
        return result, rows[:, 1:]

    def gather(self, label: str, value: object) -> list[Any]:
        """Every rank's value, on every rank."""
        message, numbers = self.prepared(label, lambda: self._packed(value))
        lengths = numbers[:, 0].astype(int)
        rows = self.gather_bytes(padded(message.data, lengths.max()))
        loads = [self._fetched(rows[rank, : lengths[rank]], message, rank) for rank in range(self.size)]
        return [load() for load in loads]

    def broadcast(self, label: str, value: object, root: int = 0) -> Any:
        message, numbers = self.prepared(label, lambda: self._packed(value if self.rank == root else None, root))
        lengths, roots = numbers.T.astype(int)
        if (roots != root).any():
            raise CommunicationError(f"The ranks name different roots for a broadcast: {sorted(set(roots.tolist()))}.")
        data = message.data if self.rank == root else np.empty(lengths[root], np.uint8)
        return self._fetched(self.broadcast_buffer(data, root), message, root)()

    def send(self, value: object, rank: int) -> None:
        message = messages.pack(value, self.transport)
        self._label = "comm.send()"
        header = np.array([_MESSAGE, len(message.data)], np.int64)
        for buffer in (header.view(np.uint8), message.data, *message.apart):
            self._call(self.transport.send, buffer, rank, peer=rank)

    def receive(self, rank: int) -> Any:
        def fetch(buffer: Buffer) -> Buffer:
            return self._call(self.transport.receive, buffer, rank, peer=rank)

        self._label = "comm.receive()"
        mark, length = fetch(np.empty(16, np.uint8)).view(np.int64)
        if mark != _MESSAGE:
            raise JOB.fail(f"Rank {self.rank} is in comm.receive(), but rank {rank} is not sending to it.")
        return messages.fetched(fetch(np.empty(length, np.uint8)), self.transport, fetch)()

    def split(self, groups: Sequence[Sequence[int]]) -> Transport | None:
        own: Transport | None = JOB.call(self.transport, self._label, None, self.transport.split, groups)
        return own

    @contextlib.contextmanager
    def together(self, label: str) -> Iterator[None]:
        """If the block, which must not communicate, raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self._share_failure(label, error)
            raise
        self._share_failure(label, None)

    # These have no roll call of their own. An empty buffer costs no call.

    def sum_buffer(self, buffer: Buffer) -> Buffer:
        """The sum of a flat array, or of a flat tensor that the transport takes. It may be in place."""
        if isinstance(buffer, np.ndarray) and buffer.dtype.kind == "c":
            return self.sum_buffer(buffer.view(buffer.real.dtype)).view(buffer.dtype)
        return self._call(self.transport.sum, buffer) if buffer.shape[0] else buffer

    def broadcast_buffer(self, buffer: Buffer, root: int) -> Buffer:
        if isinstance(buffer, np.ndarray) and buffer.dtype != np.uint8:
            return self.broadcast_buffer(buffer.view(np.uint8), root).view(buffer.dtype)
        return self._call(self.transport.broadcast, buffer, root) if buffer.shape[0] else buffer

    def gather_bytes(self, array: Array) -> Array:
        rows: Array = self._call(self.transport.gather, array)
        return rows

    def _call(self, method: Callable[..., Any], buffer: Buffer, *more: int, peer: int | None = None) -> Any:
        self._calls, self._bytes = self._calls + 1, self._bytes + _byte_count(buffer)
        return JOB.call(self.transport, self._label, peer, method, buffer, *more)

    def _packed(self, value: object, *more: int) -> tuple[messages.Message, Sequence[float]]:
        message = messages.pack(value, self.transport)
        return message, (len(message.data), *more)

    def _fetched(self, data: Array, own: messages.Message, root: int) -> Callable[[], Any]:
        apart = iter(own.apart)
        return messages.fetched(
            data, self.transport, lambda empty: self.broadcast_buffer(next(apart) if root == self.rank else empty, root)
        )

    def _share_failure(self, label: str, error: Exception | None) -> None:
        failed = np.flatnonzero(self.meet(label, error is not None)[:, 0]).tolist()
        if not failed:
            return
        kind, arguments = self.broadcast(label, error and _for_other_ranks(error, failed), failed[0])
        if error is None:
            raise kind(*arguments)


def _meet_at_exit(transport: Transport) -> None:
    transport.timeout = math.inf  # The others may have hours of their own work left.
    Wire(transport).meet(_THE_END)


def _for_other_ranks(error: Exception, failed: Sequence[int]) -> tuple[type[Exception], tuple[Any, ...]]:
    """Our own errors keep their class, so that one `except` catches them on every rank."""
    where = f"On {ranks_text(failed)}: "
    if isinstance(error, UnistepError) and error.args and isinstance(error.args[-1], str):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            kind = OtherRankError if isinstance(error, CommunicationError) else type(error)
            found = kind, (*error.args[:-1], where + error.args[-1])
            pickle.dumps(found)
            return found
    return OtherRankError, (f"{where}{type(error).__name__}: {error}",)


def _out_of_step(labels: Sequence[str]) -> str:
    by_label: dict[str, list[int]] = {}
    for rank, label in enumerate(labels):
        by_label.setdefault(label, []).append(rank)
    places = "; ".join(f"{ranks_text(ranks)} in {label}" for label, ranks in by_label.items())
    return (
        f"The ranks are at different places: {places}. Every rank must make the same calls in the same order, "
        "save() too, and one that has run out of batches must first call step.flush()."
    )


def _byte_count(buffer: Buffer) -> int:
    if isinstance(buffer, np.ndarray):
        return buffer.nbytes
    backend = messages.backend_of(buffer)
    assert backend is not None
    dtype = backend.tensors.describe(buffer).dtype
    return math.prod(buffer.shape) * (ITEM_SIZE.get(dtype) or np.dtype(dtype).itemsize)
