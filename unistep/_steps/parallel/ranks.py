"""The moments of a step at which other processes can have a say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unistep._batch_weight import BatchWeight, Call
from unistep._checkpoint import file
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import Single
from unistep._steps.objective import Differentiated
from unistep._steps.window import MicroBatch
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

# The passes' result, the factor that their gradients carry, and the batch's weight.
Passed = tuple[Differentiated, float, BatchWeight]


class Ranks:
    """This one is a process on its own. The methods take the step, since holding it would make a reference cycle."""

    def __init__(self, comm: Communicator | None = None) -> None:
        self.comm = comm or Communicator(Single())  # All the processes that make the step.
        # This rank and one for each other shard of the data: fewer, where several ranks work on the same batches.
        self.data_comm = self.comm

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, ()

    def begin(self, step: TrainOneStep) -> None:
        """The step has been made."""

    def counts_penalties(self, step: TrainOneStep) -> bool:
        """Whether this rank's next loss must include the weights' regularizers."""
        return step._window.wants_weight_penalties

    def differentiate(self, step: TrainOneStep, call: Call, told: BatchWeight | None) -> Passed:
        """This rank's passes. `told` is the batch's weight, unless its loss must tell that."""
        scale = step._loss_scale.value
        result, found = step._passes.differentiate(*call, scale, self.counts_penalties(step))
        weight = told or found
        assert weight is not None
        return result, scale, weight

    def pooled(self, step: TrainOneStep, batch: MicroBatch) -> MicroBatch | None:
        """The micro-batch with the loss of all ranks. None if the model has changed, and it must be run again."""
        return batch

    def stand_by(self, step: TrainOneStep) -> None:
        """Take part in the other ranks' calls, without a batch, until they too have none left."""
        while self.stand_by_once(step):
            pass

    def stand_by_once(self, step: TrainOneStep) -> bool:
        """Take part in the other ranks' next call of this step, without a batch. False if they have none left."""
        return False

    def summed(
        self, step: TrainOneStep, grads: Gradients, weights: list[Tensor], factor: float | None
    ) -> tuple[Gradients, float | None]:
        """From this rank's part of the window's gradients and its factor, the whole."""
        return grads, factor

    def after_update(self, step: TrainOneStep) -> None:
        """An update has been applied, and its window is still open."""

    def together(self, label: str) -> AbstractContextManager[None]:
        """A block that raises on all ranks if it does on one."""
        return contextlib.nullcontext()

    def before_save(self, step: TrainOneStep) -> None:
        """Leave rank 0 with all that a checkpoint holds once."""

    def write(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        """Write one checkpoint. `own` gives the small tensors that each rank saves for itself."""
        file.write(path, manifest, {**sources, **own()})

    def check_same_file(self, contents: file.Contents) -> None:
        """Raise unless all ranks have opened the same checkpoint."""

    def own_part(self, contents: file.Contents) -> file.Contents:
        """A checkpoint without the layers that only other ranks have."""
        return contents

    def copied(self, model: ModelTensors) -> ModelTensors:
        """The part of a model of which every rank has a copy."""
        return model

    def collected(self, by_name: dict[str, Any]) -> dict[str, Any]:
        """Values by the names of weights or layers. The first rank also gets those of layers that only others have."""
        return by_name

    def after_load(self, step: TrainOneStep) -> None:
        """Every rank has taken all of the checkpoint."""
