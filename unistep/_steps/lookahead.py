"""`sync=False`: the host goes on to the next batch while the device is still at work on this one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from unistep._engines.plan import FoundInf
from unistep._steps.loss_scale import LossScale
from unistep._steps.losses import Losses
from unistep._utils import checks
from unistep._utils.errors import UnsupportedError, warn
from unistep.backends._interface.backend import Backend, BufferSnapshot
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._core import UpdateReport
from unistep.optimizers._legacy import Unsettled

# By device and type: tensors, each with its earlier value, and their sizes.
_Moved = dict[tuple[str, str], list[tuple[tuple[Tensor, Tensor], int]]]


class Owed(NamedTuple):
    """What a step needs to finish a call once it may wait for it."""

    losses: Losses
    update: Unsettled | UpdateReport
    averaged: frozenset[int] = frozenset()  # The weights that had a moving average before it.

    @property
    def report(self) -> UpdateReport | None:
        return self.update.report if isinstance(self.update, Unsettled) else self.update


class Lookahead:
    def __init__(self, backend: Backend, loss_scale: LossScale) -> None:
        self._backend = backend
        # A dynamic scale depends on the last skip. And a plain read after the passes would wait for them too.
        self.settles_first = loss_scale.is_dynamic or not backend.tensors.reads_out_of_order
        self.owed: Owed | None = None
        self._waits = 0

    @classmethod
    def chosen(cls, sync: object, backend: Backend, loss_scale: LossScale, is_spread: bool) -> Lookahead | None:
        if checks.flag("sync", sync):
            return None
        if is_spread:
            raise UnsupportedError(
                "sync=False cannot take effect on several ranks or under a framework's parallel wrapper, where the "
                "host must see each loss before the update. Leave it out."
            )
        return cls(backend, loss_scale)

    def note_wait(self, why: str) -> None:
        """A model may be built or moved in one call. Only a second wait says that the step will go on waiting."""
        self._waits += 1
        if self._waits == 2:
            warn(f"In spite of sync=False this step waits for the device, because {why}. sync=True silences this.")

    def moved(self, statistics: BufferSnapshot | None, weights: Sequence[Tensor]) -> _Moved | None:
        """What `put_back_if_skipped` takes, or None if only the host can undo the window's passes."""
        if statistics is None or (statistics.pairs is None and not statistics.values):
            return {}
        tensors, pairs = self._backend.tensors, statistics.pairs() if statistics.pairs else None
        alike: _Moved = defaultdict(list)
        for tensor, old in pairs or ():
            info = tensors.describe(tensor)
            if info.size and not tensors.why_not_writable(tensor, info):
                alike[info.device, info.dtype].append(((tensor, old), info.size))
        needs_host = pairs is None or any(tensors.is_host(device) for device, _ in alike)
        if needs_host and not all(tensors.is_host(tensors.describe(weight).device) for weight in weights[:1]):
            self.note_wait("only the host can put back what its forward pass does to the model's buffers")
            return None
        return None if pairs is None else alike

    def put_back_if_skipped(self, moved: _Moved, gate: FoundInf) -> None:
        """The device decides whether each tensor is left with its earlier value."""
        tensors, where = self._backend.tensors, self._backend.tensors.library.where
        for (device, _), sized in moved.items():
            packer = tensors.multi_tensor(device)
            with tensors.evaluating(device):
                go = (gate.norm if device == gate.device else tensors.moved(gate.norm, device)) < math.inf
                packs = packer is not None and all(packer.takes(tensor) for (tensor, _), _ in sized)
                for run in packer.runs(sized) if packer and packs else [[pair] for pair, _ in sized]:
                    targets, olds = zip(*run, strict=True)
                    if packer and len(run) > 1:
                        packer.unpack(where(go, packer.pack(targets), packer.pack(olds)), targets)
                    else:
                        tensors.assign(targets[0], where(go, tensors.detach(targets[0]), olds[0]))
