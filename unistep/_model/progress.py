"""How far a run has come, and that in a checkpoint."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from unistep import _checks
from unistep._checkpoint import codec, file
from unistep._errors import CheckpointError
from unistep._model.generators import Generators, RandomState
from unistep._model.history import History
from unistep._model.run import Callback
from unistep._steps import saving
from unistep._steps.train_one_step import TrainOneStep
from unistep.backends._tensors import Array

_KEY = "unistep.Model"
_VERSION = 1


@dataclasses.dataclass
class Progress:
    history: History = dataclasses.field(default_factory=History)
    batches: int = 0
    # Of the epoch that is under way:
    has_begun: bool = False
    batch: int = 0
    seconds: float = 0.0
    lr: float = 0.0  # That of its latest batch.
    trained: dict[str, float] | None = None  # Its figures, once only its evaluation is left.
    # Of the passes over the training data:
    fingerprints: list[int] = dataclasses.field(default_factory=list)  # Of each one's first batch.
    random_at_pass: RandomState = dataclasses.field(default_factory=dict)  # As the last one started.
    # The state to go on from, if the generators have moved past it or may have.
    random: RandomState | None = None

    @property
    def pass_is_open(self) -> bool:
        return len(self.fingerprints) > len(self.history._rows) and self.trained is None


class Saved(NamedTuple):
    """A run, apart from its step."""

    progress: Progress
    tally: dict[str, Any]
    callbacks: dict[str, dict[str, Any]]


def states_of(callbacks: dict[str, Callback]) -> dict[str, dict[str, Any]]:
    return {key: state for key, callback in callbacks.items() if (state := callback.state_dict())}


def save(step: TrainOneStep, path: Path, saved: Saved, generators: Generators) -> None:
    progress, tensors = saved.progress, step._objective.backend.tensors
    random = progress.random or generators.read()
    # The step saves the other generators itself.
    of_loaders = {name: state for name, state in random.items() if name.startswith("loader.")}
    arrays: dict[str, Array] = {}
    run = {
        "version": _VERSION,
        "progress": codec.encode(vars(progress) | {"history": progress.history.rows, "random": of_loaders}, "The run"),
        "tally": saved.tally,
        "callbacks": {k: codec.encode(v, f"{k}.state_dict()", tensors, arrays) for k, v in saved.callbacks.items()},
    }
    with generators.set_to(random):
        saving.save(step, path, {_KEY: run}, arrays)


def read(step: TrainOneStep, path: Path) -> Saved:
    with file.reading(path) as contents, file.well_formed():
        extra = contents.manifest["extra"]
        if not (isinstance(extra, dict) and _KEY in extra):
            reader = "Model.load_weights" if contents.manifest["step"] is None else "model.step.load"
            raise CheckpointError(f"It does not say how far Model.train had come. Read it with {reader}.")
        run = extra[_KEY]
        if run["version"] != _VERSION:
            raise CheckpointError(f"Its record of the run has the newer version {run['version']}. Upgrade unistep.")
        fields = codec.decode(run["progress"])
        progress = Progress(**fields | {"history": History(fields["history"])})
        _checks.integer("The count of batches", progress.batch)
        callbacks = codec.decode(run["callbacks"], step._objective.backend.tensors, contents.tensors)
        return Saved(progress, dict(run["tally"]), dict(callbacks))
