"""The processes that run one `Model`. A process on its own goes through the same calls, which then send nothing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unistep._checkpoint import distributed
from unistep._checkpoint.file import Contents
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.process_group import TERMINATING
from unistep._model.feed import NO_BATCH
from unistep._steps.parallel.ranks import Ranks
from unistep._utils.errors import CommunicationError, InvalidValueError, OtherRankError
from unistep._utils.signals import DeferAcrossRanks, Terminated, is_terminating
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor

_A_SIGNAL = "a signal's handler"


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
        distributed.write(self.comm._wire, path, manifest, sources, own)

    def check_same_file(self, contents: Contents) -> None:
        distributed.check_same(self.comm._wire, contents)


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.comm, self.data_comm = ranks, ranks.comm, ranks.data_comm
        self.is_alone, self.leads = self.comm.size == 1, self.comm.rank == 0
        self._block, self._depth = DeferAcrossRanks(), 0
        self._signals = 0  # Those that all ranks have heard of, as bits.
        self._has_raised = self._is_interrupted = False  # A callback's KeyboardInterrupt: here, and known to all.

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
            if not (self.is_alone or is_a_breakdown(error)):
                self.comm._wire._share_failure(label, error)
            raise
        if not self.is_alone:
            self.comm._wire._share_failure(label, None)

    def roll_call(self, label: str, word: Word) -> list[Word]:
        """Every rank's word. If one is in `call_off` instead, its error is raised here."""
        return [word] if self.is_alone else self._meet(label, word, None)

    def call_off(self, label: str, error: Exception) -> None:
        """Answer a roll call with an error, which the caller must then raise."""
        if not (self.is_alone or is_a_breakdown(error)):
            self._meet(label, Word(), error)

    def _meet(self, label: str, word: Word, error: Exception | None) -> list[Word]:
        rows = self.comm._wire.all_gather_numbers(
            label, error is not None, self._has_raised, self._block.waiting(), *word
        )
        if rows[:, 0].any():
            self.comm._wire._share_failure(label, error)
        self._is_interrupted |= bool(rows[:, 1].any())
        self._signals |= int(np.bitwise_or.reduce(rows[:, 2].astype(int)))
        return [Word(*row) for row in rows[:, 3:].tolist()]

    @contextlib.contextmanager
    def deferring_signals(self, label: str) -> Iterator[None]:
        """In this block a signal goes to the next roll call, after which `handle_signals` runs it on all ranks."""
        self._depth += 1
        try:
            with contextlib.nullcontext() if self.is_alone or self._depth > 1 else self._deferring(label):
                yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def _deferring(self, label: str) -> Iterator[None]:
        self._block, self._signals, self._has_raised, self._is_interrupted = DeferAcrossRanks(), 0, False, False
        with self._block:
            yield
            self.roll_call(f"the end of {label}", Word())
            self.handle_signals()

    @property
    def is_breaking_away(self) -> bool:
        """Whether a second Ctrl-C has come, after which this rank waits for no other."""
        return self._block.is_breaking_away

    def takes_interrupt(self) -> bool:
        """Whether a callback's `KeyboardInterrupt` will wait for the other ranks."""
        self._has_raised = not (self.is_alone or self.is_breaking_away)
        return self._has_raised

    @property
    def has_signals(self) -> bool:
        """Whether `handle_signals` has work. Signals wait for a callback that evaluates."""
        return bool(self._signals or self._is_interrupted) and self._depth == 1

    def handle_signals(self) -> None:
        """Run the handlers on all ranks, where they can save together. If one raises, all ranks do."""
        if not self.has_signals:
            return
        end: BaseException | None = KeyboardInterrupt() if self._is_interrupted else None
        with self.together(_A_SIGNAL):
            try:
                self._block.run(self._signals)
            except BaseException as error:
                if isinstance(error, Exception) or self.is_breaking_away:
                    raise
                end = error
            finally:
                self._signals, self._has_raised, self._is_interrupted = 0, False, False
        if ends := [each for each in self.gather(_A_SIGNAL, end) if each is not None]:
            raise end or ends[0]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Round a loader, which fails if SIGTERM has ended its workers. The run can still be saved."""
        try:
            yield
        except Exception:
            if not is_terminating():
                raise
            if not self.is_alone:
                self.comm._wire.all_gather_numbers(TERMINATING)
            raise Terminated from None

    def next(self, batches: Iterator[Any]) -> Any:
        with self.loading():
            return next(batches, NO_BATCH)


def is_a_breakdown(error: Exception) -> bool:
    """Whether the ranks are out of step or out of touch, so that the others would not come to another meeting."""
    return isinstance(error, CommunicationError) and not isinstance(error, OtherRankError)
