"""A network's outputs for some data, as arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._model.evaluation_mode import EvaluationMode
from unistep._model.feed import NO_BATCH, Feed, is_one_batch
from unistep._model.network import Batch, Network, forward_of
from unistep._model.with_output import LABEL_KEYS, taken_apart
from unistep._scores import on_host
from unistep._steps import pretrained
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def predict(network: Network, data: Any, batch_size: int | None, averaged: bool) -> Any:
    if batch_size is not None:
        batches: Any = _split(data, checks.integer("batch_size", batch_size, at_least=1))
    else:
        batches = [data] if _is_one_batch(data) else Feed("data", data)
    read, outputs = network.reader("data", labelled=False), []
    with EvaluationMode(network, averaged) as mode:
        with mode.loading():
            batches = iter(batches)
        while True:
            with mode.loading():
                if (batch := next(batches, NO_BATCH)) is NO_BATCH:
                    break
            outputs.append(_copied(_output(network, mode.call, read(batch))))
            mode.between_batches(in_step=False)
    # transformers' collators pad each batch to its own longest sequence.
    return _joined(outputs, pads=isinstance(network.function._adapter, pretrained.Adapter))


def _output(network: Network, call: Callable[..., Any], batch: Batch) -> Any:
    """The backbone is called as in training, but gets the label only if it cannot do without."""
    backbone, adapter = network.function.backbone_network, network.function._adapter
    args, kwargs, label = taken_apart(*batch)
    is_pretrained = isinstance(adapter, pretrained.Adapter)
    if network.is_its_own_loss:
        parameters = _parameters(backbone)
        if label is not None and _needs_label(parameters, batch):
            args, kwargs = network.as_tensors(tuple(batch))
            return _without_loss(call(*args, **kwargs))
        inputs = {key: value for key, value in batch.kwargs.items() if key not in LABEL_KEYS}
        if not batch.args and (is_pretrained or inputs.keys() <= parameters.keys()):
            args, kwargs = (), inputs
        elif len(batch.args) > 2 and network.step is not None and (place := _place_of_label(parameters)):
            args = (args[0], place.default, *args[1:])
    args, kwargs = network.as_tensors((args, kwargs))
    if adapter is not None:
        args, kwargs = adapter.inputs(backbone, args, kwargs, network.as_tensors(label))
    output = call(*args, **kwargs)
    return _without_loss(output) if is_pretrained and _has_loss(output, kwargs) else output


def _has_loss(output: Any, kwargs: Mapping[str, Any]) -> bool:
    return "loss" in output if isinstance(output, Mapping) else "labels" in kwargs


def _parameters(network: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(forward_of(network)).parameters
    except ValueError:
        return {}  # It has no signature.


def _place_of_label(parameters: Mapping[str, inspect.Parameter]) -> inspect.Parameter | None:
    """In a network that takes a whole batch by position."""
    place = next(iter(list(parameters.values())[1:]), None)
    return place if place and place.kind in _POSITIONAL and place.name not in ("training", "mask") else None


def _needs_label(parameters: Mapping[str, inspect.Parameter], batch: Batch) -> bool:
    required = [name for name, each in parameters.items() if each.default is each.empty]
    if batch.args:
        return sum(parameters[name].kind in _POSITIONAL for name in required) == len(batch.args)
    return any(key in required for key in LABEL_KEYS if key in batch.kwargs)


def _without_loss(result: Any) -> Any:
    if isinstance(result, Mapping) and (rest := {key: value for key, value in result.items() if key != "loss"}):
        return rest
    if isinstance(result, tuple | list) and len(result) > 1:
        return result if _has_rows(result[0]) else result[1] if len(result) == 2 else result[1:]
    if _has_rows(result):
        return result
    raise InvalidTypeError(
        "The network needs the label, and gives only its loss, so there is nothing to predict. "
        "Have it return (loss, output), or its output alone when it gets no label."
    )


def _is_one_batch(data: Any) -> bool:
    """A dataclass too, unless it is a dataset; and a named tuple."""
    is_record = trees.is_container(type(data)) and not hasattr(data, "__iter__") and not hasattr(data, "__getitem__")
    return is_one_batch(data) or is_record or (isinstance(data, tuple) and hasattr(data, "_fields"))


def _split(data: Any, size: int) -> Iterator[Any]:
    if not _is_one_batch(data):
        raise InvalidValueError(f"batch_size splits an array or a dict of arrays, and data is a {type_name(data)}.")
    data = dict(data) if isinstance(data, Mapping) else data
    lengths = {int(leaf.shape[0]) for leaf in trees.leaves(data) if _has_rows(leaf)}
    if len(lengths) != 1:
        raise InvalidValueError(f"To be split, data needs one length along its first axis, and has {sorted(lengths)}.")

    def part(start: int) -> Any:
        return trees.map_leaves(lambda leaf: leaf[start : start + size] if _has_rows(leaf) else leaf, data)

    return map(part, range(0, max(*lengths, 1), size))


def _has_rows(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def _copied(output: Any) -> Any:
    """The tensors in an output, as arrays. Anything else, such as a language model's cache, becomes None."""
    if isinstance(output, tuple | list):
        return tuple(map(_copied, output))
    if (items := trees.children(output)) is not None:
        return {key: array for key, value in items.items() if (array := _copied(value)) is not None}
    host = on_host(output)
    if not isinstance(host, np.ndarray | np.generic | int | float):
        return None
    return np.array(host) if host is output else host


def _joined(parts: Sequence[Any], pads: bool) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts], pads) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(each, pads) for each in zip(*parts, strict=True))
    if first is None:
        return None
    if any(not isinstance(part, np.ndarray) for part in parts):
        raise InvalidTypeError("The network's output has another structure in one batch than in the first.")
    if pads and first.ndim > 1 and first.dtype.kind in "if" and len({part.ndim for part in parts}) == 1:
        longest = np.max([part.shape[1:] for part in parts], axis=0)
        gaps = [[(0, 0), *((0, gap) for gap in longest - part.shape[1:])] for part in parts]
        parts = [np.pad(part, gap, constant_values=pretrained.IGNORED) for part, gap in zip(parts, gaps, strict=True)]
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InvalidValueError(
            f"The batches' outputs cannot be joined: an item has the shapes {sorted(shapes)[:3]}. "
            "Pad them alike, or call predict on each batch."
        )
    return np.concatenate(parts) if first.ndim else np.stack(parts)
