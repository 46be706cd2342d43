"""Gradient accumulation. The *window* is the micro-batches that make up one update."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight
from unistep._checkpoint import tensor_io
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source, Stored
from unistep._distributed.strategies.base import MicroBatch, Rerun, StepStatus
from unistep._engines.dispatch import describe_gradient
from unistep._steps.objective import Objective
from unistep._tracing.program import HALF_TYPES
from unistep._tracing.value import State, Value
from unistep._utils import checks
from unistep._utils.errors import CheckpointError, UnsupportedError
from unistep.backends._interface.backend import Backend, BufferSnapshot, Gradients, LazyMapping, WeightInfo
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.optimizers._accumulators import Accumulators, widened
from unistep.optimizers._base import Optimizer
from unistep.optimizers._parameters import overlaid

Loss: TypeAlias = "np.floating[Any]"
_SUMS, _ROWS, _VALUES, _BUFFERS = (f"window/{section}" for section in ("sums", "rows", "values", "statistics"))


class Losses(list[tuple[Any, bool]]):
    """Each micro-batch's loss, or a function that waits for it, and whether it counts. A mean over nothing does not."""

    def read(self) -> Loss:
        """Wait for any that are still on their way from a device, and return the last."""
        if len(self) > 1 or callable(self[0][0]):
            *earlier, last = [(loss() if callable(loss) else loss, counts) for loss, counts in self]
            # Of the earlier ones, only one that is not finite needs to be remembered.
            self[:] = *[(loss, True) for loss, counts in earlier if counts and not math.isfinite(loss)][:1], last
        loss: Loss = self[-1][0]
        return loss

    def are_finite(self) -> bool:
        self.read()
        return all(math.isfinite(loss) for loss, counts in self if counts)


class AccumulationWindow:
    """Sums the micro-batches' gradients, each weighted by its batch. A window of size 1 only holds on to them."""

    def __init__(self, objective: Objective, optimizer: Optimizer, size: object, reduction: str) -> None:
        self.size = checks.integer("accumulate", size, at_least=1)
        self.reduction = reduction  # "auto", unless the user's arguments say.
        self.is_sum = reduction == "sum"  # As the last batch has shown, or else as the user has said.
        self.last_weight = NO_WEIGHT  # That of the last micro-batch, even after its update.
        self.sums = GradientSums(objective.backend)
        self._objective, self._optimizer = objective, optimizer
        self.clear()

    def clear(self, *, restore_buffers: bool = False) -> None:
        """Empty the window. `restore_buffers` also undoes what its forward passes did to the model."""
        buffers = self.buffers if restore_buffers else None
        self.count, self.weight, self.losses = 0, NO_WEIGHT, Losses()
        self.local_share = 0.0  # The part of `weight.share` that is this rank's.
        self.weighs_by_rows = False  # It was loaded from a file of a format that weighted batches by their rows.
        self.buffers: BufferSnapshot | None = None  # From before the first micro-batch.
        self._is_edited = False  # Whether the model may have gained layers that `buffers` lacks.
        self._only: MicroBatch | None = None
        if self.size > 1:
            self.sums.clear()
        if buffers is not None:
            buffers.undo()

    def __getstate__(self) -> object:
        if self.count:  # The buffer snapshot belongs to the original model.
            raise UnsupportedError("A step cannot be copied in mid-window. Call flush() first, or save and load it.")
        return vars(self)

    @property
    def divisor(self) -> float:
        """What turns a sum over the micro-batches, weighted by their shares, into the whole batch's value."""
        return 1.0 if self.is_sum else self.weight.share or 1.0

    def status(self, loss_scale: float, batch_weight: BatchWeight | None) -> StepStatus:
        # One large batch would count each weight penalty once. A mean of the micro-batches does that by itself.
        needs_penalties = not (self.is_sum and self.weight.share)
        return StepStatus(self.count, loss_scale, self.is_sum, needs_penalties, batch_weight)

    def track(self, infos: Sequence[WeightInfo]) -> None:
        """After an edit of the model, which has these weights."""
        self.sums.track(infos)
        self._is_edited = self.buffers is not None

    def add(self, batch: MicroBatch | Rerun) -> None:
        """Take a micro-batch in whole, or raise and stay as before. Of a `Rerun`, take only what it has shown."""
        if isinstance(batch, Rerun):
            self.is_sum |= batch.is_sum
            return
        weight = self.weight.combined(batch.batch_weight)
        if not batch.share:
            batch.buffers.undo()  # A mean over no items is NaN, and even 0 × NaN would spoil the sums.
        else:
            if self.size == 1:
                self._only = batch
            else:
                self.sums.add(batch.grads, batch.weights, batch.share / batch.loss_scale, self._optimizer.engine)
            if self.buffers is None:
                self.buffers = batch.buffers
            elif self._is_edited:
                self.buffers, self._is_edited = _merged(self.buffers, batch.buffers), False
        self.losses.append((batch.loss, bool(batch.batch_weight.share)))
        self.count, self.local_share = self.count + 1, self.local_share + batch.local_share
        self.weight, self.last_weight = weight, batch.batch_weight
        self.is_sum = weight.is_sum if weight.share else self.is_sum

    def gradients(self) -> tuple[Gradients, list[Tensor], float | None]:
        """The gradients, their weights, and any `grad_scale` that makes them the unscaled ones of the whole batch.

        With other ranks, it makes them this rank's term in that.
        """
        if (only := self._only) is not None:
            grad_scale = (1 if self.is_sum else only.share / only.batch_weight.share) / only.loss_scale
            return only.grads, only.weights, None if grad_scale == 1 else grad_scale
        weights, is_mean = self._objective.weights(), not self.is_sum and self.weight.share
        return self.sums.totals(weights, self._optimizer.engine), weights, 1 / self.weight.share if is_mean else None

    def state_dict(self, model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
        if not self.count:
            return {"window": None}, {}
        manifest = {
            "count": self.count,
            "reduction": "sum" if self.is_sum else "mean",
            "total_share": self.weight.share,
            "weight": None if self.weighs_by_rows else self.weight.numbers(),
            "loss": float(self.losses.read()),
            "losses_are_finite": self.losses.are_finite(),
        }
        sources, named = self.sums.sources(model), model.named()
        # The model goes back to these if a later micro-batch makes the update be skipped.
        for name, value in (self.buffers.values if self.buffers else {}).items():
            if name in named and tuple(value.shape) == tuple(named[name].shape):
                sources[f"{_BUFFERS}/{name}"] = tensor_io.source(model.backend.tensors, name, value)
        return {"window": manifest}, sources

    def check_state_dict(self, model: ModelTensors, contents: Contents) -> list[str]:
        if (saved := contents.manifest["step"]["window"]) is None:
            return []
        count = checks.integer("The window's count", saved["count"], at_least=1)
        reduction = checks.one_of("Its reduction", saved["reduction"], ("mean", "sum"))
        if count >= self.size or self.reduction not in ("auto", reduction):
            raise CheckpointError(
                f"It was saved {count} micro-batches into an accumulation window with loss_reduction={reduction!r}. "
                f"This step, with accumulate={self.size} and loss_reduction={self.reduction!r}, cannot finish that."
            )
        checks.number("The window's share", saved["total_share"], at_least=0)
        checks.flag("The window's flag", saved["losses_are_finite"])
        float(saved["loss"]), _saved_weight(saved)  # Each raises if it is malformed.
        self.sums.check(model, contents)
        named = model.named()
        for name, stored in contents.section(_BUFFERS).items():
            info = model.backend.tensors.describe(named[name])
            tensor_io.check_fit(name, _cast_like(stored, info), info)
        return []

    def load_state_dict(self, model: ModelTensors, contents: Contents) -> None:
        """This leaves the model with its buffers from the window's start, so the model must be loaded afterwards."""
        self.clear()
        if (saved := contents.manifest["step"]["window"]) is None:
            return
        self.count, self.is_sum = saved["count"], saved["reduction"] == "sum"
        self.weight, self.weighs_by_rows = _saved_weight(saved), saved.get("weight") is None
        self.local_share = self.weight.share
        self.losses = Losses([(math.nan, not saved["losses_are_finite"]), (np.float64(saved["loss"]), False)])
        self.sums.load(model, contents)
        if not self.weight.share:
            return
        tensors, named, at_start = model.backend.tensors, model.named(), contents.section(_BUFFERS)
        for name in named.keys() & (at_start.keys() | dict(self._objective.snapshot_buffers().values.items()).keys()):
            section = _BUFFERS if name in at_start else "weights" if name in model.weights else "buffers"
            stored = _cast_like(contents.tensors[f"{section}/{name}"], tensors.describe(named[name]))
            tensor_io.fill(tensors, named[name], stored)
        self.buffers = self._objective.snapshot_buffers()


def _merged(earlier: BufferSnapshot, later: BufferSnapshot) -> BufferSnapshot:
    """A snapshot in which each buffer has the earliest value that is known of it."""

    def undo() -> None:
        later.undo()
        earlier.undo()

    return BufferSnapshot(LazyMapping(lambda: dict(later.values.items()) | dict(earlier.values.items())), undo)


def _saved_weight(saved: Mapping[str, Any]) -> BatchWeight:
    share = float(saved["total_share"])
    if saved.get("weight") is None:
        return BatchWeight(share, share, share, saved["reduction"] == "sum")
    return BatchWeight.from_numbers(saved["weight"])._replace(share=share)


def _cast_like(stored: Stored, info: TensorInfo) -> Stored:
    """The model may have been cast to another floating-point type since the window began."""
    if stored.dtype == info.dtype or not {stored.dtype, info.dtype} <= {"float32", "float64", *HALF_TYPES}:
        return stored
    held = "float32" if info.dtype == "bfloat16" else info.dtype
    return Stored(info.dtype, stored.shape, lambda rows: stored.read(rows).astype(held))


# The sums are written by rules, as weights are, so that they too run on the fused kernels.


class _StartSum(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        result: Value = self.lr * grad
        return result


class _AddToSum(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        result: Value = weight + self.lr * grad
        return result


class GradientSums:
    """A weighted sum of gradients for each weight. A sum of sparse gradients stays sparse, for lazy updates."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._accumulators = backend, Accumulators(backend, are_sums=True)
        # Both by the weight's identity.
        self._dense: set[int] = set()  # Those whose accumulator holds a sum.
        self._sparse: dict[int, Tensor] = {}

    def clear(self) -> None:
        self._dense, self._sparse = set(), {}

    def track(self, infos: Sequence[WeightInfo]) -> None:
        """Hand the sums of replaced weights to their successors, and drop those of weights that have gone."""
        successors = self._accumulators.track(infos, others=self._sparse.keys())
        self._dense.update(successors[key] for key in self._dense & successors.keys())
        self._dense &= self._accumulators.by_identity.keys()
        self._sparse.update({successors[key]: self._sparse[key] for key in self._sparse.keys() & successors.keys()})
        known = {self._backend.tensors.identity(info.weight) for info in infos}
        self._sparse = {key: total for key, total in self._sparse.items() if key in known}

    def add(self, grads: Gradients, weights: Sequence[Tensor], scale: float, engine: str = "auto") -> None:
        """Add `scale` times all of the gradients, or raise and add none. `engine` is the optimizer's."""
        tensors = self._backend.tensors
        given = {tensors.identity(w): (grad, w) for grad, w in zip(grads, weights, strict=True) if grad is not None}
        dense = {key: pair for key, pair in given.items() if not tensors.sparse.is_sparse(pair[0])}
        self._follow([weight for _, weight in dense.values()], weights)
        sparse = {key: self._sparse_sum(*pair, scale) for key, pair in given.items() if key not in dense}
        # New sums come first: if adding to the others then raises, they are not yet listed in `_dense`.
        for rule, has_sum in ((_StartSum, False), (_AddToSum, True)):
            pairs = [pair for key, pair in dense.items() if (key in self._dense) == has_sum]
            self._accumulators.apply(rule, scale, [grad for grad, _ in pairs], [w for _, w in pairs], engine=engine)
        self._dense.update(dense)
        self._sparse.update(sparse)

    def totals(self, weights: Sequence[Tensor], engine: str = "auto") -> Gradients:
        """None for a weight that has had no gradient."""
        keys, dense, sparse = list(map(self._backend.tensors.identity, weights)), self._dense, self._sparse
        self._follow([w for key, w in zip(keys, weights, strict=True) if key in dense], weights)
        both = {key: w for key, w in zip(keys, weights, strict=True) if key in dense and key in sparse}
        self._accumulators.apply(_AddToSum, 1.0, [sparse.pop(key) for key in both], list(both.values()), engine=engine)
        return [self._accumulators.by_identity[key].tensor if key in dense else sparse.get(key) for key in keys]

    def sources(self, model: ModelTensors) -> dict[str, Source]:
        tensors, weights = self._backend.tensors, [info.weight for info in model.weights.values()]
        self._follow([weight for weight in weights if tensors.identity(weight) in self._dense], weights)
        sources = section_sources(_SUMS, model, self._accumulators, self._dense)
        for name, info in model.weights.items():
            if (total := self._sparse.get(tensors.identity(info.weight))) is not None:
                rows, values = tensors.sparse.rows(total)
                sources[f"{_ROWS}/{name}"] = Source.of(tensors.to_numpy(rows).astype(np.int64))
                sources[f"{_VALUES}/{name}"] = tensor_io.source(tensors, name, values)
        return sources

    def check(self, model: ModelTensors, contents: Contents) -> None:
        check_section(_SUMS, model, contents)
        for name, stored in contents.section(_ROWS).items():
            info, rows = widened(self._backend.tensors.describe(model.weights[name].weight)), stored.read()
            if not (stored.dtype == "int64" and rows.ndim == 1 and ((rows >= 0) & (rows < info.shape[0])).all()):
                raise CheckpointError(f"The sparse gradient of {name!r} names rows that its weight lacks.")
            wanted = info._replace(shape=(len(rows), *info.shape[1:]))
            tensor_io.check_fit(name, contents.tensors[f"{_VALUES}/{name}"], wanted)

    def load(self, model: ModelTensors, contents: Contents) -> None:
        tensors = self._backend.tensors
        self._dense.update(
            map(tensors.identity, load_section(_SUMS, model, self._accumulators, contents, model.weights))
        )
        for name, stored in contents.section(_ROWS).items():
            weight = model.weights[name].weight
            info = widened(tensors.describe(weight))
            with tensors.evaluating(info.device):
                values = tensor_io.as_tensor(tensors, contents.tensors[f"{_VALUES}/{name}"].read(), info)
                part = tensors.from_numpy(stored.read(), info.device), values
                self._sparse[tensors.identity(weight)] = tensors.sparse.from_rows([part], info.shape)

    def _follow(self, dense: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Give `dense` accumulators, and fit all sums to their weights' present shapes, types and devices."""
        tensors = self._backend.tensors
        for weight in weights if self._sparse else ():
            if (total := self._sparse.get(tensors.identity(weight))) is not None:
                found, wanted = tensors.describe(total), widened(tensors.describe(weight))
                if found[:2] != wanted[:2] or found.device not in ("", wanted.device):
                    del self._sparse[tensors.identity(weight)]
                    if len(found.shape) == len(wanted.shape):
                        self._sparse[tensors.identity(weight)] = self._converted(total, wanted)
        self._accumulators.follow(dense)

    def _sparse_sum(self, grad: Tensor, weight: Tensor, scale: float) -> Tensor:
        tensors = self._backend.tensors
        info = tensors.describe(weight)
        describe_gradient(self._backend, self._accumulators.name(weight), info, grad)  # Raises unless it fits.
        with tensors.evaluating(info.device):
            rows, values = tensors.sparse.rows(grad)
            parts = [(rows, tensors.cast(values, widened(info).dtype) * scale)]
            if (before := self._sparse.get(tensors.identity(weight))) is not None:
                parts.append(tensors.sparse.rows(before))  # Which merges repeated rows, so that they never pile up.
            return tensors.sparse.from_rows(parts, info.shape)

    def _converted(self, total: Tensor, wanted: TensorInfo) -> Tensor:
        tensors = self._backend.tensors
        with tensors.evaluating(wanted.device):
            rows, values = map(tensors.to_numpy, tensors.sparse.rows(total))
            kept = rows < wanted.shape[0]
            values = overlaid(np.zeros((kept.sum(), *wanted.shape[1:]), wanted.dtype), values[kept])
            part = tensors.from_numpy(rows[kept], wanted.device), tensors.from_numpy(values, wanted.device)
            return tensors.sparse.from_rows([part], wanted.shape)


# Accumulators, for sums and for averages, as one section of a checkpoint.


def section_sources(
    section: str, model: ModelTensors, accumulators: Accumulators, identities: Container[int]
) -> dict[str, Source]:
    tensors = model.backend.tensors
    return {
        f"{section}/{name}": tensor_io.source(tensors, name, accumulators[tensor])
        for name, tensor in model.named().items()
        if tensors.identity(tensor) in identities
    }


def check_section(section: str, model: ModelTensors, contents: Contents) -> None:
    named = model.named()
    for name, stored in contents.section(section).items():
        tensor_io.check_fit(f"{section}/{name}", stored, widened(model.backend.tensors.describe(named[name])))


def load_section(
    section: str, model: ModelTensors, accumulators: Accumulators, contents: Contents, names: Container[str]
) -> list[Tensor]:
    """Replace all accumulators by the section's entries among `names`. Returns the tensors that they belong to."""
    stored = contents.section(section)
    owners = {name: tensor for name, tensor in model.named().items() if name in stored and name in names}
    accumulators.keep_only(set(map(model.backend.tensors.identity, owners.values())))
    accumulators.follow(list(owners.values()))
    for name, owner in owners.items():
        tensor_io.fill(model.backend.tensors, accumulators[owner], stored[name])
    return list(owners.values())
