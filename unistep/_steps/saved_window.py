"""An open accumulation window in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unistep._batch_weight import BatchWeight
from unistep._checkpoint import tensor_io
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source, Stored
from unistep._steps import saved_shadows
from unistep._steps.losses import Losses
from unistep._steps.window import Window
from unistep._tracing.program import HALF_TYPES
from unistep._utils import checks
from unistep._utils.errors import CheckpointError
from unistep.backends._interface.backend import BufferSnapshot
from unistep.backends._interface.tensors import TensorInfo
from unistep.optimizers._accumulators import widened

_SUMS, _ROWS, _VALUES, _STATISTICS = (f"window/{part}" for part in ("sums", "rows", "values", "statistics"))
_REDUCTIONS = ("mean", "sum")


def manifest(window: Window) -> dict[str, Any] | None:
    if not window.count:
        return None
    return {
        "count": window.count,
        "reduction": "sum" if window.is_sum else "mean",
        "total_share": window.total_share,
        "weight": None if window.counts_rows else window.weight.numbers(),
        "loss": float(window.losses.last),
        "losses_are_finite": window.losses.are_finite,
    }


def _weight(saved: Mapping[str, Any]) -> BatchWeight:
    share = float(saved["total_share"])
    if saved.get("weight") is None:
        return BatchWeight(share, share, share, saved["reduction"] == "sum")
    return BatchWeight.from_numbers(saved["weight"])._replace(share=share)


def sources(window: Window, model: ModelTensors) -> dict[str, Source]:
    tensors, sums, named = model.backend.tensors, window.sums, model.named()
    weights = [info.weight for info in model.weights.values()]
    sums.follow([weight for weight in weights if tensors.identity(weight) in sums.dense], weights)
    found = saved_shadows.sources(_SUMS, model, sums.accumulators, sums.dense)
    for name, info in model.weights.items():
        if (total := sums.sparse.get(tensors.identity(info.weight))) is not None:
            rows, values = tensors.sparse.rows(total)
            found[f"{_ROWS}/{name}"] = Source.of(tensors.to_numpy(rows).astype(np.int64))
            found[f"{_VALUES}/{name}"] = tensor_io.source(tensors, name, values)
    # They are what the model goes back to if a later micro-batch spoils the window.
    for name, value in (window.statistics.values if window.statistics else {}).items():
        if name in named and tuple(value.shape) == tuple(named[name].shape):
            found[f"{_STATISTICS}/{name}"] = tensor_io.source(tensors, name, value)
    return found


def check(window: Window, model: ModelTensors, contents: Contents) -> None:
    saved, tensors, named = contents.manifest["step"]["window"], model.backend.tensors, model.named()
    if saved is None:
        return
    count, reduction = checks.integer("The window's count", saved["count"], at_least=1), saved["reduction"]
    if count >= window.size or window.reduction not in (
        "auto",
        checks.one_of("Its reduction", reduction, _REDUCTIONS),
    ):
        raise CheckpointError(
            f"It was saved {count} micro-batches into an accumulation window with loss_reduction={reduction!r}. "
            f"This step, with accumulate={window.size} and loss_reduction={window.reduction!r}, cannot finish that."
        )
    checks.number("The window's share", saved["total_share"], at_least=0)
    checks.flag("The window's flag", saved["losses_are_finite"])
    float(saved["loss"])
    _weight(saved)
    saved_shadows.check(_SUMS, model, contents)
    for name, stored in contents.section(_STATISTICS).items():
        tensor_io.check_fit(name, _as_type_of(stored, info := tensors.describe(named[name])), info)
    for name, stored in contents.section(_ROWS).items():
        info, rows = widened(tensors.describe(model.weights[name].weight)), stored.read()
        if not (stored.dtype == "int64" and rows.ndim == 1 and ((rows >= 0) & (rows < info.shape[0])).all()):
            raise CheckpointError(f"The sparse gradient of {name!r} names rows that its weight lacks.")
        wanted = info._replace(shape=(len(rows), *info.shape[1:]))
        tensor_io.check_fit(name, contents.tensors[f"{_VALUES}/{name}"], wanted)


def restore(window: Window, model: ModelTensors, contents: Contents, remember: Callable[[], BufferSnapshot]) -> None:
    """It leaves the model with the statistics from the window's start, so the model's own must be loaded after."""
    saved, tensors, named = contents.manifest["step"]["window"], model.backend.tensors, model.named()
    window.clear()
    if saved is None:
        return
    window.count = saved["count"]
    window.weight, window.counts_rows = _weight(saved), saved.get("weight") is None
    window.own_share, window.is_sum = window.total_share, saved["reduction"] == "sum"
    window.losses = Losses(np.float64(saved["loss"]), saved["losses_are_finite"])
    summed = saved_shadows.restore(_SUMS, model, window.sums.accumulators, contents)
    window.sums.dense.update(map(tensors.identity, summed))
    for name, stored in contents.section(_ROWS).items():
        weight = model.weights[name].weight
        info = widened(tensors.describe(weight))
        with tensors.evaluating(info.device):
            values = tensor_io.as_tensor(tensors, contents.tensors[f"{_VALUES}/{name}"].read(), info)
            part = tensors.from_numpy(stored.read(), info.device), values
            window.sums.sparse[tensors.identity(weight)] = tensors.sparse.from_rows([part], info.shape)
    if window.total_share:
        statistics = contents.section(_STATISTICS)
        for name in named.keys() & (statistics.keys() | dict(remember().values.items()).keys()):
            section = _STATISTICS if name in statistics else "weights" if name in model.weights else "buffers"
            stored = _as_type_of(contents.tensors[f"{section}/{name}"], tensors.describe(named[name]))
            tensor_io.fill(tensors, named[name], stored)
        window.statistics = remember()


def _as_type_of(stored: Stored, info: TensorInfo) -> Stored:
    """The model may have been cast since the window began."""
    if stored.dtype == info.dtype or not {stored.dtype, info.dtype} <= {"float32", "float64", *HALF_TYPES}:
        return stored
    held = "float32" if info.dtype == "bfloat16" else info.dtype
    return Stored(info.dtype, stored.shape, lambda rows: stored.read(rows).astype(held))
