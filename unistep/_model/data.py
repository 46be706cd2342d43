"""Iterates over the user's data, whatever kind of loader holds it, and finds a resumed run's position in it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name, warn
from unistep._utils.random_state import RandomSource
from unistep.backends._interface.tensors import Array
from unistep.backends._registry import to_host

RawBatch: TypeAlias = Any  # As the loader yields it.
NO_BATCH: RawBatch = object()
LOADER_PREFIX = "loader."  # Starts the names of the loaders' own random generators.


class DataPosition(NamedTuple):
    """Where a saved run was in its training data."""

    fingerprints: Sequence[int | None]  # Of the first batch of each pass that it had started.
    batches: int | None  # How many it had read in the last pass. None if that pass had ended.
    is_exhausted: bool  # Whether this rank's shard had run out, while other ranks went on.


class DataSource:
    """An iterable of batches, or a function that returns one for each pass.

    Args:
        name: The argument that it was passed as, for messages.
        is_shard: It is one rank's part of the data, and so may be empty. Its first batch is then `NO_BATCH`.
    """

    def __init__(self, name: str, dataset: Any, *, is_shard: bool = False) -> None:
        is_iterable = isinstance(dataset, Iterable) or hasattr(type(dataset), "__getitem__")
        if is_one_batch(dataset) or isinstance(dataset, str | bytes | type) or not (is_iterable or callable(dataset)):
            raise InvalidTypeError(
                f"{name} must be an iterable of batches, such as a loader or [(data, label), ...], or a function "
                f"that returns one; not {type_name(dataset)}."
            )
        self.name, self.dataset, self.is_one_shot = name, dataset, isinstance(dataset, Iterator)
        self._is_function, self._is_shard = not is_iterable, is_shard

    def __iter__(self) -> Iterator[RawBatch]:
        return prepend(*self.open())

    def open(self, epoch: int | None = None) -> tuple[RawBatch, Iterator[RawBatch]]:
        """Start a pass, and return its first batch and the rest. Only a training pass has an `epoch`."""
        loader = self.dataset() if self._is_function else self.dataset
        if self._is_function and (is_one_batch(loader) or not isinstance(loader, Iterable)):
            raise InvalidTypeError(f"{self.name}() must return an iterable of batches, not {type_name(loader)}.")
        if epoch is not None:
            for part in _loader_parts(loader).values():
                _call_if_present(part, "set_epoch", epoch)
            # A Keras PyDataset shuffles here. At the next epoch's start, it draws from a state that a resume restores.
            if epoch:
                _call_if_present(loader, "on_epoch_end")
        _call_if_present(loader, "on_epoch_begin")
        batches = iter(loader)
        if (first := next(batches, NO_BATCH)) is NO_BATCH and not self._is_shard:
            raise self._empty_error()
        return first, batches

    def peek(self) -> RawBatch:
        """The first batch, which the next pass yields too."""
        first, rest = self.open()
        if self.is_one_shot:
            self.dataset = prepend(first, rest)
        return first

    def length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def may_have_batches(self) -> bool:
        """False if it is known to be empty without starting a loader."""
        return self.peek() is not NO_BATCH if self.is_one_shot else self.length() != 0

    def require_batches(self, has_batches_by_rank: Iterable[object]) -> None:
        if not any(has_batches_by_rank):
            raise self._empty_error()

    def require_passes(self, count: int) -> None:
        if self.is_one_shot and count > 1:
            raise InvalidValueError(
                f"{self.name} is an iterator ({type_name(self.dataset)}), which one pass uses up, and there are "
                f"{count} epochs to go. Pass a list, the dataset itself, or a function that makes the iterator."
            )

    def generators(self, role: str) -> dict[str, RandomSource]:
        """The generators that a torch loader and its samplers were given as `generator=`."""
        found = {}
        for path, part in _loader_parts(self.dataset).items():
            generator = getattr(part, "generator", None)
            if hasattr(generator, "get_state") and hasattr(generator, "initial_seed"):
                found[f"{LOADER_PREFIX}{role}{path}"] = _torch_source(generator)
        return found

    def start_workers(self) -> None:
        """torch's persistent workers draw their seed in the first pass, which a resumed run is already past."""
        if getattr(self.dataset, "persistent_workers", False):
            iter(self.dataset)

    def seek(
        self,
        position: DataPosition,
        rewind_rng: Callable[[], None],
        on_first_batch: Callable[[RawBatch], None],
        log: Callable[[str], None],
    ) -> Iterator[RawBatch] | None:
        """Replay the last pass of a saved run. Returns its remaining batches, or None if it had ended.

        Args:
            rewind_rng: Sets the random generators as they were at the start of that pass. The caller restores them.
            on_first_batch: Gets a batch before any long work is done.
            log: Prints a line.
        """
        fingerprints, last = position.fingerprints, len(position.fingerprints) - 1

        def start(epoch: int) -> tuple[RawBatch, Iterator[RawBatch]]:
            rewind_rng()
            return self.open(epoch)

        first, rest = start(last)
        found, may_have_own_rng = fingerprint(first), last == 0
        on_first_batch(first)
        if found != fingerprints[last] and not self.is_one_shot:
            if found in fingerprints:
                # That is an earlier epoch's order, so the loader has a seeded generator that only iteration advances.
                log(f"Bringing {self.name}'s own shuffling up to epoch {last + 1}")
                may_have_own_rng = True
                for epoch in range(fingerprints.index(found) + 1, last + 1):
                    self._drain(rest)
                    first, rest = start(epoch)
            else:
                del rest
                first, rest = start(last)  # With persistent workers, only the first pass draws their seed.
        if not (is_same := fingerprint(first) == fingerprints[last]):
            warn(
                f"The run will not go on exactly as it would have: {self.name} does not give the batches that it gave "
                f"in epoch {last + 1}. Its data has changed, or it draws from a generator that is unseeded or already "
                "used. Make a new, seeded loader, or give it a set_epoch(epoch) method that decides its order. Workers "
                "that draw random numbers must not be persistent."
            )
        if position.batches is not None:
            return self._skip(prepend(first, rest), position.batches, position.is_exhausted)
        if is_same and may_have_own_rng:
            self._drain(rest)
        return None

    def _skip(self, batches: Iterator[RawBatch], count: int, must_end: bool) -> Iterator[RawBatch]:
        if (found := sum(1 for _ in itertools.islice(batches, count))) < count:
            raise InvalidValueError(
                f"The run stopped after batch {count} of an epoch, and {self.name} has only {found}. "
                "Resume with the same data and batch size."
            )
        if must_end and next(batches, NO_BATCH) is not NO_BATCH:
            raise InvalidValueError(
                f"{self.name} ended after {count} batches in the run that stopped, and has more now. "
                "Resume with the same data and batch size."
            )
        return iter(()) if must_end else batches

    def _drain(self, batches: Iterator[RawBatch]) -> None:
        """Leave the loader as a whole pass would. tf.data needs nothing, as it draws a pass's seed at the start."""
        if not hasattr(self.dataset, "element_spec"):
            collections.deque(batches, maxlen=0)

    def _empty_error(self) -> InvalidValueError:
        return InvalidValueError(
            f"{self.name} gave no batches{' on any rank' * self._is_shard}: it is empty, or it is or wraps an "
            "iterator that has been used up. Pass a list, a loader, or a function that makes a new iterator."
        )


def prepend(first: RawBatch, rest: Iterator[RawBatch]) -> Iterator[RawBatch]:
    return iter(()) if first is NO_BATCH else itertools.chain([first], rest)


def is_one_batch(thing: object) -> bool:
    return isinstance(thing, Mapping) or (hasattr(thing, "shape") and hasattr(thing, "dtype"))


def fingerprint(batch: RawBatch) -> int:
    """A checksum by which a resumed run can tell whether its loader yields what the saved run's did."""
    checksum = 0
    for leaf in trees.leaves(dict(batch) if isinstance(batch, Mapping) else batch):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Not every tensor converts to NumPy.
            host = to_host(leaf)
            if isinstance(host, np.ndarray | np.generic) and host.dtype.kind != "O":
                checksum = zlib.crc32(host.tobytes(), checksum)
            elif isinstance(host, int | float | str | bytes):
                checksum = zlib.crc32(repr(host).encode(), checksum)
    return checksum


def _loader_parts(loader: object) -> dict[str, Any]:
    """A loader and the objects in it that decide the order of its items, by attribute path."""
    parts = {"": loader} | {f".{name}": getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")}
    parts[".batch_sampler.sampler"] = getattr(parts[".batch_sampler"], "sampler", None)
    return {path: part for path, part in parts.items() if part is not None}


def _torch_source(generator: Any) -> RandomSource:
    def write(state: Array) -> None:
        tensor = generator.get_state()
        tensor.numpy()[...] = state
        generator.set_state(tensor)

    return RandomSource(lambda: generator.get_state().numpy(), write)


def _call_if_present(holder: object, method: str, *args: Any) -> None:
    if callable(function := getattr(holder, method, None)):
        function(*args)
