"""`Model.eval` and `Model.predict`: passes over some data in evaluation mode."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight
from unistep._model import weights
from unistep._model.aggregation import MetricAggregator
from unistep._model.batches import LABEL_KEYS, Batch, forward_method, split_label
from unistep._model.data import NO_BATCH, DataSource, is_one_batch
from unistep._model.network import Network
from unistep._model.signals import Flags
from unistep._steps import pretrained
from unistep._steps.with_loss import adapter_of, evaluation_mode
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.signals import DeferSignals, DeferUserHandlers, signal_atomic
from unistep.backends._registry import to_host

_LABEL = "an evaluation"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def evaluate(
    network: Network,
    metrics: MetricAggregator,
    data: DataSource,
    averaged: bool,
    after_batch: Callable[[MetricAggregator], None] | None = None,
) -> dict[str, float]:
    """The loss and the metrics over the data of all ranks.

    The ranks run in lockstep, so that a signal finds them all at the same batch. A forward pass can need every rank,
    as with FSDP2, so one that has run out of data repeats a batch, uncounted, until all have.
    """
    convert, group, data_group = network.converter(data.name), network.group, network.data_group
    one_rank_per_shard = data_group.all_gather_object(_LABEL, group.rank)
    with _EvalMode(network, averaged) as mode, metrics.nested_pass():
        with group.together(_LABEL), mode.loading(), network.signals.around_loader():
            raw, rest = data.open()
        data.require_batches(group.all_gather_object(_LABEL, raw is not NO_BATCH))
        batch = convert(network.own_or_dummy(raw))
        if group.size > 1:
            _build_and_broadcast(network, batch)
        while True:
            loss, output, weight = network.eval_batch(batch)
            if raw is NO_BATCH:
                weight = NO_WEIGHT
            else:
                metrics.update(batch, weight, loss, output)
                with mode.loading():
                    raw = network.next_batch(rest)
                if raw is not NO_BATCH:
                    batch = convert(raw)
            del output
            own = Flags(gather_outputs=metrics.is_buffer_full, has_more=raw is not NO_BATCH)
            flags = network.signals.any_rank(_LABEL, own)
            mode.between_batches(on_all_ranks=True)
            losses = group.all_gather_object(_LABEL, (weight.numbers(), list(map(tuple, weight.parts)), loss))
            for numbers, parts, loss in map(losses.__getitem__, one_rank_per_shard):
                metrics.loss.add(BatchWeight.from_numbers(numbers, parts), loss)
            if after_batch is not None:
                after_batch(metrics)
            if not flags.has_more:
                return metrics.compute()
            if flags.gather_outputs:
                metrics.gather_outputs()


def _build_and_broadcast(network: Network, batch: Batch) -> None:
    """If the first call of a lazy network makes weights, give every rank those of rank 0."""
    is_trained = network.step is not None and network.step.optimizer.step_count
    if not all(network.group.all_gather_object(_LABEL, bool(is_trained or network.is_built()))):
        before = weights.signature(network)
        network.eval_batch(batch)
        if any(network.group.all_gather_object(_LABEL, weights.signature(network) != before)):
            weights.broadcast(network)


class _EvalMode:
    """Evaluation mode, with the averaged weights swapped in, for one pass over some data.

    The model is not fit to be saved in that state, so other threads and signal handlers wait. Between batches and
    while the loader runs, it is switched back for them.
    """

    backbone: Callable[..., Any]  # To be called in place of the network's own.

    def __init__(self, network: Network, averaged: bool) -> None:
        self._network, self._averaged, self._lock = network, averaged, network.lock
        self._signals, self._modes = DeferUserHandlers(), contextlib.ExitStack()
        self._is_alone = network.group.size == 1

    @signal_atomic
    def __enter__(self) -> _EvalMode:
        self._signals.__enter__()
        try:
            self._lock.__enter__()
        except BaseException:
            self._signals.__exit__()
            raise
        # Training or evaluating on another thread would add its batches to this pass's metrics.
        self._reserved_before, self._lock.reserved_for = self._lock.reserved_for, threading.get_ident()
        try:
            self._set_modes()
        except BaseException:
            self.__exit__()
            raise
        return self

    @signal_atomic
    def __exit__(self, *_: object) -> None:
        try:
            self._modes.close()
        finally:
            self._lock.reserved_for = self._reserved_before
            self._lock.__exit__()
            self._signals.__exit__()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """For calls of the loader, which can block for long. Signal handlers run at once here."""
        # Swapping in a sharded average is a collective, so one rank cannot do it alone.
        suspend = self._suspended if self._is_alone else contextlib.nullcontext
        with self._lock.running("an evaluation's loader"), self._signals.admitting(suspend):
            yield

    def between_batches(self, *, on_all_ranks: bool) -> None:
        """Let waiting signal handlers run, or a waiting thread save."""
        if on_all_ranks and self._network.signals.are_due:
            with self._suspended():
                self._network.signals.run_handlers()
        elif self._is_alone and self._lock.is_wanted_for_a_save:
            with self._suspended(), DeferSignals():
                self._lock.__exit__()
                self._lock.__enter__()

    def _set_modes(self) -> None:
        with contextlib.ExitStack() as modes:
            modes.enter_context(self._network.averaged(self._averaged))
            self.backbone = modes.enter_context(evaluation_mode(self._network.backend, self._network.with_loss))
            self._modes.push(modes.pop_all())

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        with DeferSignals():
            self._modes.close()
        try:
            yield
        finally:
            with DeferSignals():
                self._set_modes()


def predict(network: Network, data: Any, batch_size: int | None, averaged: bool) -> Any:
    """This rank's outputs for `data`, as arrays."""
    if batch_size is not None:
        batches: Any = _split(data, checks.integer("batch_size", batch_size, at_least=1))
    else:
        batches = [data] if _is_one_batch(data) else DataSource("data", data)
    convert, outputs = network.converter("data", labelled=False), []
    with _EvalMode(network, averaged) as mode:
        with mode.loading():
            batches = iter(batches)
        while True:
            with mode.loading():
                if (batch := next(batches, NO_BATCH)) is NO_BATCH:
                    break
            outputs.append(_to_arrays(_predict_batch(network, mode.backbone, convert(batch))))
            mode.between_batches(on_all_ranks=False)
    # transformers' collators pad each batch to its own longest sequence.
    return _concatenate(outputs, pads=isinstance(adapter_of(network.with_loss), pretrained.TransformersAdapter))


def _predict_batch(network: Network, call: Callable[..., Any], batch: Batch) -> Any:
    """The backbone is called as in training, but gets the label only if it cannot do without."""
    backbone, adapter = network.with_loss.backbone_network, adapter_of(network.with_loss)
    args, kwargs, label = split_label(*batch)
    is_pretrained = isinstance(adapter, pretrained.TransformersAdapter)
    if network.returns_own_loss:
        parameters = _parameters(backbone)
        if label is not None and _needs_label(parameters, batch):
            args, kwargs = network.as_tensors(tuple(batch))
            return _without_loss(call(*args, **kwargs))
        inputs = {key: value for key, value in batch.kwargs.items() if key not in LABEL_KEYS}
        if not batch.args and (is_pretrained or inputs.keys() <= parameters.keys()):
            args, kwargs = (), inputs
        elif len(batch.args) > 2 and network.step is not None and (parameter := _label_parameter(parameters)):
            args = (args[0], parameter.default, *args[1:])
    args, kwargs = network.as_tensors((args, kwargs))
    if adapter is not None:
        args, kwargs = adapter.inputs(backbone, args, kwargs, network.as_tensors(label))
    output = call(*args, **kwargs)
    has_loss = "loss" in output if isinstance(output, Mapping) else "labels" in kwargs
    return _without_loss(output) if is_pretrained and has_loss else output


def _parameters(network: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(forward_method(network)).parameters
    except ValueError:
        return {}  # It has no signature.


def _label_parameter(parameters: Mapping[str, inspect.Parameter]) -> inspect.Parameter | None:
    """The parameter that takes the label, in a network that takes a whole batch by position."""
    second = list(parameters.values())[1:2]
    return next((each for each in second if each.kind in _POSITIONAL and each.name not in ("training", "mask")), None)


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
    """For `predict`, a named tuple is one batch too, and so is a dataclass that is not a dataset."""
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


def _to_arrays(output: Any) -> Any:
    """The tensors in an output, as arrays. Anything else, such as a language model's cache, becomes None."""
    if isinstance(output, tuple | list):
        return tuple(map(_to_arrays, output))
    if (items := trees.children(output)) is not None:
        return {key: array for key, value in items.items() if (array := _to_arrays(value)) is not None}
    host = to_host(output)
    if not isinstance(host, np.ndarray | np.generic | int | float):
        return None
    return np.array(host) if host is output else host


def _concatenate(parts: Sequence[Any], pads: bool) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _concatenate([part[key] for part in parts], pads) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenate(each, pads) for each in zip(*parts, strict=True))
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
