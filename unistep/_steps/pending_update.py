"""`sync=False`: the host goes on to the next batch while the device is still working on this one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple, TypeAlias

from unistep._engines.plan import FoundInf
from unistep._steps.accumulation import Losses
from unistep._utils.errors import warn
from unistep.backends._interface.backend import Backend, BufferSnapshot
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._core import UpdateResult

# By device and type: `((buffer, its value before the window), its size)`.
Rollback: TypeAlias = dict[tuple[str, str], list[tuple[tuple[Tensor, Tensor], int]]]


class PendingCall(NamedTuple):
    """What is needed to report a call, once the host may wait for it."""

    losses: Losses
    result: UpdateResult
    averaged: Set[int] | None  # The weights that had a moving average before it.


class AsyncUpdates:
    """Holds the call that has not been reported yet, and has the device restore the buffers if it skips an update."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._waits = backend, 0
        self.pending: PendingCall | None = None

    def note_wait(self, why: str) -> None:
        """Warn at the second wait for the device. One wait may only mean that the model was being built or moved."""
        self._waits += 1
        if self._waits == 2:
            warn(f"In spite of sync=False this step waits for the device, because {why}. sync=True silences this.")

    def plan_rollback(self, buffers: BufferSnapshot | None, weights: Sequence[Tensor]) -> Rollback | None:
        """What the device must restore after a skip. None if only the host can, so that the update must wait."""
        if buffers is None or (buffers.pairs is None and not buffers.values):
            return {}
        tensors, pairs = self._backend.tensors, buffers.pairs() if buffers.pairs else None
        rollback: Rollback = defaultdict(list)
        for tensor, old in pairs or ():
            info = tensors.describe(tensor)
            if info.size and not tensors.why_not_writable(tensor, info):
                rollback[info.device, info.dtype].append(((tensor, old), info.size))
        needs_host = pairs is None or any(tensors.is_host(device) for device, _ in rollback)
        if needs_host and not all(tensors.is_host(tensors.describe(weight).device) for weight in weights[:1]):
            self.note_wait("only the host can put back what its forward pass does to the model's buffers")
            return None
        return None if pairs is None else rollback

    def restore_if_skipped(self, rollback: Rollback, found_inf: FoundInf) -> None:
        """Queue `buffer = where(norm is finite, buffer, old value)`, on flat buckets where the backend has them."""
        tensors, where = self._backend.tensors, self._backend.tensors.library.where
        for (device, _), sized in rollback.items():
            multi = tensors.multi_tensor(device)
            with tensors.evaluating(device):
                norm = found_inf.norm if device == found_inf.device else tensors.moved(found_inf.norm, device)
                is_finite = norm < math.inf
                flattens = multi is not None and all(multi.accepts(tensor) for (tensor, _), _ in sized)
                for bucket in multi.buckets(sized) if multi and flattens else [[pair] for pair, _ in sized]:
                    targets, olds = zip(*bucket, strict=True)
                    if multi and len(bucket) > 1:
                        multi.unflatten_into(where(is_finite, multi.flatten(targets), multi.flatten(olds)), targets)
                    else:
                        tensors.assign(targets[0], where(is_finite, tensors.detach(targets[0]), olds[0]))
