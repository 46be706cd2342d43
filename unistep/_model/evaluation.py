"""The loss and the metrics over some data, in evaluation mode."""

from __future__ import annotations

from collections.abc import Callable

from unistep._batch_weight import NO_WEIGHT, BatchWeight
from unistep._model import weights
from unistep._model.evaluation_mode import EvaluationMode
from unistep._model.feed import NO_BATCH, Feed
from unistep._model.lending import any_batch
from unistep._model.network import Batch, Network
from unistep._model.tally import Tally
from unistep._model.team import Word

_LABEL = "an evaluation"


def evaluate(
    network: Network, tally: Tally, feed: Feed, averaged: bool, after_batch: Callable[[Tally], None] | None = None
) -> dict[str, float]:
    """The ranks go in step, so that a signal finds them all at one batch.

    A forward pass can need every rank, as with FSDP2. So one that has run out repeats a batch while it waits.
    """
    read, team = network.reader(feed.label), network.team
    shards = team.data_comm.gather(team.comm.rank) if team.data_comm.size > 1 else [team.comm.rank]
    with EvaluationMode(network, averaged) as mode, tally.set_aside():
        with team.together(_LABEL), mode.loading(), team.loading():
            given, rest = feed.open()
        feed.require_any(team.gather(_LABEL, given is not NO_BATCH))
        batch = read(any_batch(network, given))
        if not team.is_alone:
            _build_alike(network, batch)
        while True:
            loss, output, weight = network.evaluated(batch)
            if given is NO_BATCH:
                weight = NO_WEIGHT
            else:
                tally.measure(batch, weight, loss, output)
                with mode.loading():
                    given = team.next(rest)
                if given is not NO_BATCH:
                    batch = read(given)
            del output
            words = team.roll_call(_LABEL, Word(is_full=tally.is_full, has_more=given is not NO_BATCH))
            mode.between_batches(in_step=True)
            losses = team.gather(_LABEL, (weight.numbers(), list(map(tuple, weight.parts)), loss))
            for numbers, parts, loss in map(losses.__getitem__, shards):
                tally.count(BatchWeight.from_numbers(numbers, parts), loss)
            if after_batch is not None:
                after_batch(tally)
            if not any(word.has_more for word in words):
                return tally.figures()
            if any(word.is_full for word in words):
                tally.exchange()


def _build_alike(network: Network, batch: Batch) -> None:
    """If this is the network's first call, each rank would otherwise evaluate weights of its own."""
    is_trained = network.step is not None and network.step.optimizer.step_count
    if not all(network.team.gather(_LABEL, bool(is_trained or network.is_built()))):
        before = weights.outline(network)
        network.evaluated(batch)
        if any(network.team.gather(_LABEL, weights.outline(network) != before)):
            weights.share(network)
