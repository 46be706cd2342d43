"""Brings a loader to where a stopped run had it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from unistep._model.feed import NO_BATCH, Feed, fingerprint, whole
from unistep._model.generators import Generators
from unistep._model.progress import Progress
from unistep._utils.errors import InvalidValueError, warn


def replay(
    feed: Feed, progress: Progress, generators: Generators, on_first: Callable[[Any], None], say: Callable[[str], None]
) -> Iterator[Any] | None:
    """Start the last pass again, from the random state that it had. Gives its remaining batches, if it was open.

    It leaves the generators anywhere. `on_first` gets a batch before any long work is done.
    """
    marks, last = progress.fingerprints, len(progress.fingerprints) - 1

    def start(epoch: int) -> tuple[Any, Iterator[Any]]:
        generators.write(progress.random_at_pass)
        return feed.open(epoch)

    first, batches = start(last)
    mark, may_shuffle_alone = fingerprint(first), last == 0
    on_first(first)
    if mark != marks[last] and not feed.is_one_shot:
        if mark in marks:
            # It is on an earlier epoch's order, so it has a seeded generator of its own, which only use moves on.
            say(f"Bringing {feed.label}'s own shuffling up to epoch {last + 1}")
            may_shuffle_alone = True
            for epoch in range(marks.index(mark) + 1, last + 1):
                feed.run_out(batches)
                first, batches = start(epoch)
        else:
            del batches
            first, batches = start(last)  # With persistent workers, only the first pass draws their seed.
    is_same = fingerprint(first) == marks[last]
    if not is_same:
        warn(
            f"The run will not go on exactly as it would have: {feed.label} does not give the batches that it gave in "
            f"epoch {last + 1}. Its data has changed, or it draws from a generator that is unseeded or already used. "
            "Make a new, seeded loader, or give it a set_epoch(epoch) method that decides its order. Workers that draw "
            "random numbers must not be persistent."
        )
    if progress.pass_is_open:
        batches, done = whole(first, batches), progress.batch - progress.idle
        if (found := sum(1 for _ in itertools.islice(batches, done))) < done:
            raise InvalidValueError(
                f"The run stopped after batch {done} of an epoch, and {feed.label} has only {found}. "
                "Resume with the same data and batch size."
            )
        if progress.idle and next(batches, NO_BATCH) is not NO_BATCH:
            raise InvalidValueError(
                f"{feed.label} ended after {done} batches in the run that stopped, and has more now. "
                "Resume with the same data and batch size."
            )
        return iter(()) if progress.idle else batches
    if is_same and may_shuffle_alone:
        feed.run_out(batches)
    return None
