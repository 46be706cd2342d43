"""Passes over data that change nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep import _checks
from unistep._errors import InvalidTypeError, InvalidValueError, type_name
from unistep._model import weights
from unistep._model.feed import NO_BATCH, Feed, is_one_batch
from unistep._model.lending import any_batch
from unistep._model.network import Batch, Network
from unistep._model.tally import Tally
from unistep._model.team import Word
from unistep._scores import on_host
from unistep._steps.inputs import map_leaves

_LABEL = "an evaluation"


def evaluate(
    network: Network, tally: Tally, feed: Feed, averaged: bool, after_batch: Callable[[Tally], None] | None = None
) -> dict[str, float]:
    """The ranks go in step, so that Ctrl-C finds them all at one batch.

    A forward pass can need every rank, as with FSDP2. So one that has run out repeats a batch while it waits.
    """
    read, team = network.reader(feed.label), network.team
    shards = team.data_comm.gather(team.comm.rank) if team.data_comm.size > 1 else [team.comm.rank]
    with tally.set_aside(), network.evaluating(averaged):
        with team.together(_LABEL):
            given, rest = feed.open()
        feed.require_any(team.gather(_LABEL, given is not NO_BATCH))
        batch = read(any_batch(network, given))
        if not team.is_alone:
            _build_alike(network, batch)
        while True:
            weight, (loss, output) = 0.0, network.loss_and_output(batch)
            if given is not NO_BATCH:
                tally.measure(batch, weight := network.window.weigh(*batch), output)
                if (given := next(rest, NO_BATCH)) is not NO_BATCH:
                    batch = read(given)
            del output
            own = Word(is_full=tally.is_full, has_more=given is not NO_BATCH, weight=weight, loss=loss)
            words = team.roll_call(_LABEL, own)
            team.raise_if_interrupted()
            for rank in shards:
                tally.count(words[rank].weight, words[rank].loss)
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
        network.loss_and_output(batch)
        if any(network.team.gather(_LABEL, weights.outline(network) != before)):
            weights.share(network)


def predict(network: Network, data: Any, batch_size: int | None, averaged: bool) -> Any:
    if batch_size is not None:
        batches: Any = _split(data, _checks.integer("batch_size", batch_size, at_least=1))
    else:
        batches = [data] if is_one_batch(data) else Feed("data", data)
    read, outputs = network.reader("data", labelled=False), []
    with network.evaluating(averaged) as call:
        for batch in batches:
            args, kwargs = network.as_tensors(tuple(network.inputs_of(read(batch))))
            outputs.append(_copied(call(*args, **kwargs)))
    return _joined(outputs)


def _split(data: Any, size: int) -> Iterator[Any]:
    if not is_one_batch(data):
        raise InvalidValueError(f"batch_size splits an array or a dict of arrays, and data is a {type_name(data)}.")
    data, lengths = dict(data) if isinstance(data, Mapping) else data, set()
    map_leaves(lambda leaf: lengths.add(int(leaf.shape[0])) if _has_rows(leaf) else None, data)
    if len(lengths) != 1:
        raise InvalidValueError(f"To be split, data needs one length along its first axis, and has {sorted(lengths)}.")

    def part(start: int) -> Any:
        return map_leaves(lambda leaf: leaf[start : start + size] if _has_rows(leaf) else leaf, data)

    return map(part, range(0, max(*lengths, 1), size))


def _has_rows(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def _copied(output: Any) -> Any:
    """The tensors in an output, as arrays. Anything else, such as a language model's cache, becomes None."""
    if isinstance(output, Mapping):
        return {key: array for key, value in output.items() if (array := _copied(value)) is not None}
    if isinstance(output, tuple | list):
        return tuple(map(_copied, output))
    host = on_host(output)
    if not isinstance(host, np.ndarray | np.generic | int | float):
        return None
    return np.array(host) if host is output else host


def _joined(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*parts, strict=True)))
    if first is None:
        return None
    if any(not isinstance(part, np.ndarray) for part in parts):
        raise InvalidTypeError("The network's output has another structure in one batch than in the first.")
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InvalidValueError(
            f"The batches' outputs cannot be joined: an item has the shapes {sorted(shapes)[:3]}. "
            "Pad them alike, or call predict on each batch."
        )
    return np.concatenate(parts) if first.ndim else np.stack(parts)
