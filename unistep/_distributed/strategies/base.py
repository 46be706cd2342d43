"""The hooks that a strategy runs during a step, the values that they exchange, and the single-process strategy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from unistep._batch_weight import BatchWeight, Call
from unistep._checkpoint import distributed, file
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.communicator import Communicator, group_of, single_process
from unistep._transform import Clip
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Backend, BufferSnapshot, Gradients, Module
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._base import Optimizer

Reduced: TypeAlias = tuple[Gradients, float | None]  # Gradients, and any `grad_scale` that they still need.


class LocalResult(NamedTuple):
    """What this rank's forward and backward passes gave."""

    loss: Tensor
    aux: Any
    grads: Gradients
    weights: list[Tensor]
    loss_scale: float  # The factor that `grads` carry. `loss` is without it.
    batch_weight: BatchWeight

    def as_micro_batch(self, loss: Any, buffers: BufferSnapshot) -> MicroBatch:
        share = self.batch_weight.share
        return MicroBatch(loss, self.grads, self.weights, self.loss_scale, self.batch_weight, share, share, buffers)


class MicroBatch(NamedTuple):
    """One call's contribution to an update. `Strategy.gather_batch` extends `loss` and `batch_weight` to all ranks."""

    loss: Any  # A NumPy scalar, or a function that waits for one.
    grads: Gradients
    weights: list[Tensor]
    loss_scale: float
    batch_weight: BatchWeight
    share: float  # What `grads` count for in the weighted sum over micro-batches and ranks.
    local_share: float  # What this rank's own batch counts for, and so its buffers.
    buffers: BufferSnapshot  # From before the forward pass.


class Rerun(NamedTuple):
    """In place of a `MicroBatch`: all ranks must run their batch again. The strategy has restored the buffers."""

    is_sum: bool = False  # The loss has turned out to be a sum, so only one rank may add the weight penalties.


class Joined(NamedTuple):
    """What a rank without a batch has learnt from one `Strategy.join`."""

    number: int  # The number of the next strategy to join.
    batch: MicroBatch | Rerun | None = None  # What the other ranks' call has come to, if it has ended.


class StepStatus(NamedTuple):
    """Where a step stands before a micro-batch."""

    pending: int  # Micro-batches in the accumulation window.
    loss_scale: float
    is_sum: bool  # Whether the loss is known to be a sum over its batch.
    needs_penalties: bool  # False once the window has a sum that includes the weight penalties.
    batch_weight: BatchWeight | None  # None if it is known only after the forward pass.


class Passes(Protocol):
    """Runs one batch's forward and backward passes on this rank."""

    def run(self, call: Call, weight: BatchWeight | None, loss_scale: float, penalties: bool) -> LocalResult:
        """`weight` is the batch's, or None to find it out. `penalties` adds the weight penalties to the loss."""


class LocalPasses(Passes, Protocol):
    """`Passes` on a single device. A `copy.copy` of it has graphs of its own."""

    def run_weighted(
        self, call: Call, scale_for: Callable[[BatchWeight], float], penalties: bool, may_repeat: bool
    ) -> LocalResult:
        """Ask `scale_for` for the loss scale, once, between the passes. `may_repeat` allows a second forward pass."""


class LocalModel(Protocol):
    """This rank's networks."""

    backend: Backend
    has_aux: bool

    @property
    def models_digest(self) -> float:
        """Differs between ranks whose losses use different sets of models."""

    def weights(self) -> list[Tensor]:
        """The weights that are being trained."""

    def modules(self) -> dict[str, Module]:
        """The networks that are being trained."""

    def running_statistics(self) -> list[Tensor]:
        """The buffers that a forward pass moves, such as BatchNorm's averages, each once."""

    def model_tensors(self) -> ModelTensors:
        """All weights and buffers, by name."""

    def snapshot_buffers(self) -> BufferSnapshot:
        """A snapshot that can undo what a forward pass does to the buffers."""


class Replica(NamedTuple):
    """What this rank trains, and how. Data-parallel ranks must agree on all of it."""

    model: LocalModel
    passes: LocalPasses
    optimizer: Optimizer
    clip: Clip | None  # The step's own.
    accumulate: int
    options: Mapping[str, Any]  # The step's other options, by the name that an error should use.


class Strategy:
    """The hooks, in the order in which a step calls them. Each default is right for a process on its own.

    Used as it is, it serves ranks that only evaluate, save and load.
    """

    splits_batches = False  # Whether arguments can arrive in one part for each device. See `whole_batch`.
    splits_layers = False  # Whether the ranks hold different layers, so that a forward pass needs them all.
    has_local_sums = False  # Whether accumulated gradients are only this rank's until `all_reduce`.
    trains_how = ""  # Completes "A step that trains", for one that cannot be copied.
    number = -1  # Its place among the data-parallel strategies of its group, which is the same on every rank.
    bucket_views: Mapping[int, Tensor] | None = None  # By weight, where the backward pass may write its gradient.

    def __init__(self, comm: Communicator | None = None, data_comm: Communicator | None = None) -> None:
        self.comm = comm or single_process()  # All ranks of the step.
        self.data_comm = data_comm or self.comm  # One rank for each shard of the data, including this one.
        self.group, self.data_group = group_of(self.comm), group_of(self.data_comm)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.trains_how:
            raise UnsupportedError(f"A step that trains {self.trains_how} cannot be copied. Save and load it.")
        return Strategy, (self.comm,) if self.group.size > 1 else ()

    def setup(self, replica: Replica) -> None:
        """Once, when the step has been made."""

    def whole_batch(self, call: Call) -> Call:
        """Join the arguments that come in parts. Called only if `splits_batches`."""
        return call

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        """Run this rank's batch."""
        return passes.run(call, status.batch_weight, status.loss_scale, status.needs_penalties)

    def gather_batch(self, batch: MicroBatch, status: StepStatus) -> MicroBatch | Rerun:
        """Give a micro-batch the loss and the weight of all ranks' batches."""
        return batch

    def all_reduce(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> Reduced:
        """Sum `grad_scale * grads` over the ranks."""
        return grads, grad_scale

    def sync_buffers(self, fraction: float) -> None:
        """After an update, make the ranks' buffers equal. This rank had `fraction` of the data."""

    def join(self, flushing: int, weights: list[Tensor], status: StepStatus) -> Joined | None:
        """Answer the other ranks' next collective without a batch. None once all are in the same `flush()`.

        `flushing` is the `number` of the step that this rank is flushing, which may be another than this one's.
        """
        return None

    # Checkpoints.

    def sum_local(self, sums: Gradients, weights: list[Tensor]) -> Gradients:
        """The total of the data-parallel ranks' accumulated gradients. Called only if `has_local_sums`."""
        return sums

    def write_checkpoint(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        """Write one file for all ranks. `own` returns the small tensors that each rank saves for itself."""
        if self.group.size == 1:
            file.write(path, manifest, {**sources, **own()})
        else:
            distributed.write(self.group, path, manifest, sources, own)

    def check_same_file(self, contents: file.Contents) -> None:
        """Raise unless all ranks have opened the same checkpoint."""
        if self.group.size > 1:
            distributed.check_same(self.group, contents)

    def local_part(self, contents: file.Contents) -> file.Contents:
        """A checkpoint without the layers that only other ranks have."""
        return contents

    def replicated(self, model: ModelTensors) -> ModelTensors:
        """The part of a model of which every rank has a copy."""
        return model

    def gather_to_first(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """Values by the names of weights or layers. Rank 0 also gets those of the layers that only others have."""
        return by_name

    def after_load(self) -> None:
        """Every rank has loaded a checkpoint."""


class SingleProcess(Strategy):
    """One process, one device and no communication."""


class StrategyWrapper(Strategy):
    """Adds something to another strategy, to which it forwards the hooks of training."""

    trains_how = "with other ranks"

    def __init__(self, inner: Strategy, comm: Communicator | None = None) -> None:
        super().__init__(comm or inner.comm, inner.data_comm)
        self.inner, self.has_local_sums, self.splits_batches = inner, inner.has_local_sums, inner.splits_batches

    def setup(self, replica: Replica) -> None:
        self.inner.setup(replica)
        self.number, self.bucket_views = self.inner.number, self.inner.bucket_views

    def whole_batch(self, call: Call) -> Call:
        return self.inner.whole_batch(call)

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        return self.inner.forward_backward(passes, call, status)

    def gather_batch(self, batch: MicroBatch, status: StepStatus) -> MicroBatch | Rerun:
        return self.inner.gather_batch(batch, status)

    def all_reduce(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> Reduced:
        return self.inner.all_reduce(grads, weights, grad_scale)

    def sync_buffers(self, fraction: float) -> None:
        self.inner.sync_buffers(fraction)

    def join(self, flushing: int, weights: list[Tensor], status: StepStatus) -> Joined | None:
        return self.inner.join(flushing, weights, status)

    def sum_local(self, sums: Gradients, weights: list[Tensor]) -> Gradients:
        return self.inner.sum_local(sums, weights)

    def after_load(self) -> None:
        self.inner.after_load()
