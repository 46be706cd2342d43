"""The processes that run one `Model`. A process on its own goes through the same calls, which then send nothing."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from unistep._checkpoint import across_ranks
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Contents
from unistep._errors import CommunicationError, InvalidValueError, OtherRankError
from unistep._interrupts import Uninterrupted
from unistep._steps.parallel.ranks import Ranks
from unistep.backends._backend import Backend, Module
from unistep.backends._tensors import Tensor

# A terminal and a launcher can both pass on one press of Ctrl-C.
_SECONDS_A_PRESS = 1.0


class Word(NamedTuple):
    """What a rank has to say at a roll call."""

    stops: float = False
    saves: float = False
    is_full: float = False  # It holds enough outputs for the metrics to be worth an exchange.
    has_more: float = False


class Readers(Ranks):
    """Ranks that have no step, and only evaluate."""

    def prepare(self, backend: Backend, modules: Sequence[Module], weights: Sequence[Tensor]) -> None:
        """As a step would. FSDP2 keeps copies of the weights after a forward pass, and a load would go to those."""
        if backend.has_part("wrappers"):
            wrapping = backend.part("wrappers", "spread a model").find(backend, modules, weights)
            if wrapping is not None:
                on_detach = contextlib.ExitStack()
                weakref.finalize(self, on_detach.close).atexit = False
                wrapping.attach(on_detach)

    def __reduce__(self) -> tuple[Any, ...]:
        return Readers, (self.comm,)  # Which refuses to be pickled.

    def write(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        across_ranks.write(self.comm._wire, path, manifest, sources, own)

    def check_same_file(self, contents: Contents) -> None:
        across_ranks.check_same(self.comm._wire, contents)


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.comm, self.data_comm = ranks, ranks.comm, ranks.data_comm
        self.is_alone, self.leads = self.comm.size == 1, self.comm.rank == 0
        self._is_interrupted = False  # All ranks have heard of a Ctrl-C.
        self._pressed_at: float | None = None
        self._depth, self.is_breaking_away = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (self.ranks,)

    def gather(self, label: str, value: Any) -> list[Any]:
        return [value] if self.is_alone else self.comm._wire.gather(label, value)

    def from_leader(self, label: str, value: Any) -> Any:
        return value if self.is_alone else self.comm._wire.broadcast(label, value)

    def require_alike(self, label: str, facts: Mapping[str, Any]) -> None:
        for rank, other in enumerate(everyones := self.gather(label, dict(facts))):
            for name in {**everyones[0], **other}:
                if (first := everyones[0].get(name, "missing")) != (found := other.get(name, "missing")):
                    raise InvalidValueError(
                        f"{label} must be alike on all ranks: {name} is {first} on rank 0 and {found} on rank {rank}."
                    )

    @contextlib.contextmanager
    def together(self, label: str) -> Iterator[None]:
        """A block that raises on all ranks if it does on one. It may communicate."""
        try:
            yield
        except Exception as error:
            if not (self.is_alone or _is_a_breakdown(error)):
                self.comm._wire._share_failure(label, error)
            raise
        if not self.is_alone:
            self.comm._wire._share_failure(label, None)

    def roll_call(self, label: str, word: Word) -> list[Word]:
        """Every rank's word. If one is in `call_off` instead, its error is raised here."""
        return [word] if self.is_alone else self._meet(label, word, None)

    def call_off(self, label: str, error: Exception) -> None:
        """Answer a roll call with an error, which the caller must then raise."""
        if not (self.is_alone or _is_a_breakdown(error)):
            self._meet(label, Word(), error)

    def _meet(self, label: str, word: Word, error: Exception | None) -> list[Word]:
        rows = self.comm._wire.meet(label, error is not None, self._pressed_at is not None, *word)
        if rows[:, 0].any():
            self.comm._wire._share_failure(label, error)
        self._is_interrupted |= bool(rows[:, 1].any())
        return [Word(*row) for row in rows[:, 2:].tolist()]

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """A block that only a second Ctrl-C gives up. With other ranks, all of `deferring_interrupts` is one."""
        return Uninterrupted(insistent=True) if self.is_alone else contextlib.nullcontext()

    @contextlib.contextmanager
    def deferring_interrupts(self, label: str) -> Iterator[None]:
        """In this block Ctrl-C goes to the next roll call, after which `raise_if_interrupted` raises on all ranks."""
        self._depth += 1
        try:
            with contextlib.nullcontext() if self.is_alone or self._depth > 1 else self._deferring(label):
                yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def _deferring(self, label: str) -> Iterator[None]:
        handler: Any = signal.getsignal(signal.SIGINT)
        can_handle = threading.current_thread() is threading.main_thread() and callable(handler)

        def defer(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except KeyboardInterrupt:
                if not self.takes_interrupt():
                    raise

        self.is_breaking_away = False
        try:
            if can_handle:
                signal.signal(signal.SIGINT, defer)
            yield
            self.roll_call(f"the end of {label}", Word())
        finally:
            if can_handle:
                signal.signal(signal.SIGINT, handler)
            is_owed = self._is_interrupted or self._pressed_at is not None
            self._is_interrupted, self._pressed_at = False, None
        if is_owed:
            raise KeyboardInterrupt

    def takes_interrupt(self) -> bool:
        """Whether a `KeyboardInterrupt` will wait for the other ranks. A second one is the way out of a hang."""
        if self._pressed_at is None and not self.is_alone:
            self._pressed_at = time.monotonic()
        elif self._pressed_at is not None and time.monotonic() - self._pressed_at > _SECONDS_A_PRESS:
            self.is_breaking_away = True
        return not (self.is_alone or self.is_breaking_away)

    def raise_if_interrupted(self) -> None:
        if self._is_interrupted and self._depth == 1:  # Ctrl-C waits for a callback that evaluates.
            raise KeyboardInterrupt


def _is_a_breakdown(error: Exception) -> bool:
    """Whether the ranks are out of step or out of touch, so that the others would not come to another meeting."""
    return isinstance(error, CommunicationError) and not isinstance(error, OtherRankError)
