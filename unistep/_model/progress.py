"""How far a run has come, and that in a checkpoint."""

from __future__ import annotations

import dataclasses
import json
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unistep._checkpoint import codec, file, tensor_io
from unistep._distributed.process_group import digest
from unistep._model.generators import Generators, RandomState
from unistep._model.history import History
from unistep._model.run import Callback
from unistep._model.team import Team
from unistep._steps import saving
from unistep._steps.train_one_step import TrainOneStep
from unistep._utils import checks
from unistep._utils.errors import CheckpointError
from unistep.backends._interface.tensors import Array

_KEY = "unistep.Model"
_VERSION = 1
_RECORD = "run/record"  # JSON. Rank 0 has its record in the manifest.
# These grow with the run, so they are tensors, which are not encoded anew at every save.
_HISTORY, _FINGERPRINTS = "run/history", "run/fingerprints"
_SAVING = "save_checkpoint()"


@dataclasses.dataclass
class Progress:
    history: History = dataclasses.field(default_factory=History)
    batches: int = 0
    # Of the epoch that is under way:
    has_begun: bool = False
    batch: int = 0
    idle: int = 0  # How many of those batches were only the other ranks'.
    seconds: float = 0.0
    lr: float = 0.0  # That of its latest batch.
    trained: dict[str, float] | None = None  # Its figures, once only its evaluation is left.
    # Of the passes over the training data:
    fingerprints: list[int | None] = dataclasses.field(default_factory=list)  # Of each one's first batch, if known.
    random_at_pass: RandomState = dataclasses.field(default_factory=dict)  # As the last one started.
    # The state to go on from, if the generators have moved past it or may have.
    random: RandomState | None = None
    last: tuple[Any, ...] | None = None  # The step's report of the latest batch.
    # The latest event, and the callbacks that have yet to see it: one can save, or raise, before their turn.
    event: str = ""
    untold: list[str] = dataclasses.field(default_factory=list)

    @property
    def pass_is_open(self) -> bool:
        return len(self.fingerprints) > len(self.history._rows) and self.trained is None


class Saved(NamedTuple):
    """A run, apart from its step."""

    progress: Progress
    tally: dict[str, Any] | None
    callbacks: dict[str, dict[str, Any]]
    change: str = ""  # What a user should be told, if it has had to be fitted to another number of ranks.


def states_of(callbacks: dict[str, Callback]) -> dict[str, dict[str, Any]]:
    return {key: state for key, callback in callbacks.items() if (state := callback.state_dict())}


def save(step: TrainOneStep, team: Team, path: Path, of_run: Callable[[], Saved], generators: Generators) -> None:
    tensors = step._objective.backend.tensors
    with team.together(_SAVING):
        progress, tally, states, _ = of_run()
        random = progress.random or generators.read()
        # The step saves the other generators itself.
        of_loaders = {name: state for name, state in random.items() if name.startswith("loader.")}
        fields, of_epochs = _encoded(dataclasses.replace(progress, random=of_loaders), team.leads)
        apart: dict[str, dict[str, Array]] = {key: {} for key in states}
        callbacks = {
            key: codec.encode(state, f"{key}.state_dict()", tensors, apart[key], f"run/{index}")
            for index, (key, state) in enumerate(states.items())
        }
    alike = _like_rank_0(team, callbacks, apart)
    callbacks = {key: state for key, state in callbacks.items() if key not in alike}
    arrays = of_epochs | {name: array for key in callbacks for name, array in apart[key].items()}
    run = {"version": _VERSION, "ranks": _counts(team), "progress": fields, "tally": tally, "callbacks": callbacks}
    if not team.leads:
        arrays[_RECORD] = np.frombuffer(json.dumps(run | {"alike": alike}).encode(), np.uint8)
    saving.save(step, path, {_KEY: run}, arrays, random)


def read(step: TrainOneStep, team: Team, path: Path) -> Saved:
    with file.reading(path) as contents, file.well_formed():
        extra, tensors = contents.manifest["extra"], step._objective.backend.tensors
        if not (isinstance(extra, dict) and _KEY in extra):
            reader = "Model.load_weights" if contents.manifest["step"] is None else "model.step.load"
            raise CheckpointError(f"It does not say how far Model.train had come. Read it with {reader}.")
        run = extra[_KEY]
        if run["version"] != _VERSION:
            raise CheckpointError(f"Its record of the run has the newer version {run['version']}. Upgrade unistep.")
        counts, callbacks = run.get("ranks", [1, 1]), dict(codec.decode(run["callbacks"], tensors, contents.tensors))
        own = contents.tensors
        if counts == _counts(team) and not team.leads:
            own = contents.section(file.of_rank("", team.comm.rank).removesuffix("/"))
            run = json.loads(own[_RECORD].read().tobytes())
            callbacks = {key: callbacks[key] for key in run["alike"]} | codec.decode(run["callbacks"], tensors, own)
        progress = _decoded(run["progress"], contents.tensors, own)
        checks.integer("The count of batches", progress.batch)
        if counts == _counts(team) or counts[1] == team.data_comm.size == 1:  # With layers alone, all have one loader.
            return Saved(progress, dict(run["tally"]), callbacks)
        return Saved(progress, None, callbacks, _fit_to_other_shards(progress, counts[0], team.comm.size))


def _encoded(progress: Progress, with_history: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    """All ranks have one history. A fingerprint that is not known becomes NaN."""
    fields = {name: value for name, value in vars(progress).items() if name not in ("history", "fingerprints")}
    arrays: dict[str, Array] = {_FINGERPRINTS: np.array(progress.fingerprints, np.float64)}
    if with_history:
        arrays[_HISTORY] = np.frombuffer(progress.history._to_bytes(), np.uint8)
    return codec.encode(fields, "The run"), arrays


def _decoded(encoded: Any, of_rank_0: Mapping[str, tensor_io.Stored], own: Mapping[str, tensor_io.Stored]) -> Progress:
    fields = codec.decode(encoded)
    if "history" in fields:  # Format version 1 had both among the fields.
        return Progress(**fields | {"history": History(fields["history"])})
    marks = [None if math.isnan(mark) else int(mark) for mark in own[_FINGERPRINTS].read().tolist()]
    return Progress(**fields, history=History._from_bytes(of_rank_0[_HISTORY].read().tobytes()), fingerprints=marks)


def _counts(team: Team) -> list[int]:
    return [team.comm.size, team.data_comm.size]


def _like_rank_0(team: Team, encoded: Mapping[str, Any], apart: Mapping[str, Mapping[str, Array]]) -> list[str]:
    """The callbacks whose state this rank need not save. That of `EarlyStop` holds a copy of the weights."""
    if team.is_alone:
        return []
    marks = {key: digest((state, [zlib.crc32(a.data) for a in apart[key].values()])) for key, state in encoded.items()}
    first = team.from_leader(_SAVING, marks)
    return [key for key, mark in marks.items() if not team.leads and first.get(key) == mark]


def _fit_to_other_shards(progress: Progress, before: int, now: int) -> str:
    """A place in one rank's loader means nothing in another's, so an unfinished pass starts again."""
    done = progress.batch if progress.pass_is_open else 0
    progress.fingerprints = [None] * (len(progress.fingerprints) - progress.pass_is_open)
    progress.batch, progress.idle, progress.random_at_pass, progress.random = progress.batch - done, 0, {}, {}
    if not done:
        return ""
    return (
        f"The run stopped after batch {done} of epoch {len(progress.history._rows) + 1}, with its data shared out in "
        f"another way: it had {before} rank{'s' * (before > 1)}, and has {now}. That epoch starts again from the "
        "saved weights, so some of its data is trained on twice. To go on exactly, resume on the same ranks."
    )
