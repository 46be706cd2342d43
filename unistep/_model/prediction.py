"""A network's outputs for some data, as arrays."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep import _checks
from unistep._errors import InvalidTypeError, InvalidValueError, type_name
from unistep._model.feed import Feed, is_one_batch
from unistep._model.network import Batch, Network, forward_of
from unistep._model.with_output import LABEL_KEYS
from unistep._scores import on_host
from unistep._steps.inputs import map_leaves


def predict(network: Network, data: Any, batch_size: int | None, averaged: bool) -> Any:
    if batch_size is not None:
        batches: Any = _split(data, _checks.integer("batch_size", batch_size, at_least=1))
    else:
        batches = [data] if is_one_batch(data) else Feed("data", data)
    read, outputs = network.reader("data", labelled=False), []
    with network.evaluating(averaged) as call:
        for batch in batches:
            args, kwargs = network.as_tensors(tuple(_inputs(network, read(batch))))
            outputs.append(_copied(call(*args, **kwargs)))
    return _joined(outputs)


def _inputs(network: Network, batch: Batch) -> Batch:
    """A batch without its label, as the backbone gets it in training."""
    inputs = {key: value for key, value in batch.kwargs.items() if key not in LABEL_KEYS}
    if len(inputs) == 1 and not (network.is_its_own_loss and _names(network.function.backbone_network, *inputs)):
        return Batch(tuple(inputs.values()), {})
    return Batch(batch.args[:1] + batch.args[2:], inputs)


def _names(network: Any, argument: str) -> bool:
    try:
        return argument in inspect.signature(forward_of(network)).parameters
    except ValueError:
        return False  # It has no signature.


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
