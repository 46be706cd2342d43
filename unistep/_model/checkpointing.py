"""The state of a training run, and its part of a checkpoint.

The step saves the weights, the optimizer and the model's random generators. This module adds the history, the position
in the epoch, and the state of the metrics and callbacks.
"""

from __future__ import annotations

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from unistep._checkpoint import codec, file
from unistep._checkpoint.tensor_io import Stored
from unistep._distributed.process_group import digest
from unistep._model.aggregation import MetricAggregator
from unistep._model.data import LOADER_PREFIX
from unistep._model.history import EpochLog
from unistep._model.network import Network
from unistep._steps import checkpoint
from unistep._steps.state import StepReport
from unistep._utils import checks
from unistep._utils.errors import CheckpointError
from unistep._utils.random_state import RandomSource, RandomState
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.tensors import Array

SAVING = "save_checkpoint()"
_KEY, _VERSION = "unistep.Model", 1
_RECORD = "run/record"  # A rank's own record, as JSON. Rank 0's is in the manifest.
# These two grow with the run, so they are stored as tensors, which need not be encoded again for every save.
_HISTORY, _FINGERPRINTS = "run/history", "run/fingerprints"
# The other fields of `RunState`, by their keys in a checkpoint.
_FIELDS = {
    "batches": "total_batches",
    "has_begun": "epoch_started",
    "batch": "batch",
    "idle": "joined_batches",
    "seconds": "seconds",
    "lr": "lr",
    "trained": "train_logs",
    "random_at_pass": "rng_at_pass",
    "random": "rng",
    "event": "event",
    "untold": "pending_callbacks",
}


@dataclasses.dataclass
class RunState:
    """How far a run has come. A *pass* is one iteration over the training data."""

    epochs: EpochLog = dataclasses.field(default_factory=EpochLog)
    total_batches: int = 0

    # The current epoch.
    epoch_started: bool = False
    batch: int = 0
    joined_batches: int = 0  # How many of those this rank took part in after its own data ran out.
    seconds: float = 0.0
    lr: float = 0.0  # At its latest batch.
    train_logs: dict[str, float] | None = None  # Set once only its evaluation is left.

    # What a resume needs to replay the loader.
    fingerprints: list[int | None] = dataclasses.field(default_factory=list)  # Of each pass's first batch, if known.
    rng_at_pass: RandomState = dataclasses.field(default_factory=dict)  # At the start of the latest pass.
    rng: RandomState | None = None  # The state to resume from, if the generators may have moved past it.

    # The latest event, and the callbacks that have yet to get it. An earlier one can save, or raise.
    event: str = ""
    pending_callbacks: list[str] = dataclasses.field(default_factory=list)

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.epochs.rows)

    @property
    def is_mid_pass(self) -> bool:
        return len(self.fingerprints) > self.epoch and self.train_logs is None


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class LiveRun(NamedTuple):
    """The objects that hold a run's state, apart from the step and the metrics."""

    state: RunState
    callbacks: Mapping[str, Stateful]
    loader_generators: Mapping[str, RandomSource]


class SavedRun(NamedTuple):
    """A run that can be resumed."""

    state: RunState
    metrics: dict[str, Any] | None  # None if they start again.
    callbacks: dict[str, dict[str, Any]]
    path: Path | None = None  # None for a model's own latest run, whose step and metrics need no loading.
    last_report: StepReport | None = None
    warning: str = ""  # What was lost in adapting it to another number of ranks.


class RunCheckpointer:
    """Holds a model's latest run, and moves runs to and from checkpoints. The caller holds the step's lock."""

    def __init__(self, network: Network, metrics: MetricAggregator) -> None:
        self._network, self._metrics = network, metrics
        self.latest = self._no_run = LiveRun(RunState(), {}, {})

    @property
    def has_run(self) -> bool:
        return self.latest is not self._no_run

    def snapshot(self) -> SavedRun:
        states = {key: state for key, callback in self.latest.callbacks.items() if (state := callback.state_dict())}
        return SavedRun(self.latest.state, self._metrics.training_state(), states)

    def save(self, path: Path) -> None:
        network, group = self._network, self._network.group
        self._metrics.gather_outputs()
        with group.together(SAVING):
            saved = self.snapshot()
            rng = saved.state.rng or network.random_generators(self.latest.loader_generators).read()
            # The step saves the other generators.
            of_loaders = {name: state for name, state in rng.items() if name.startswith(LOADER_PREFIX)}
            state = dataclasses.replace(saved.state, rng=of_loaders)
            fields, arrays = _encode(state, network.step_state.last, with_history=group.rank == 0)
            by_callback: dict[str, dict[str, Array]] = {key: {} for key in saved.callbacks}
            callbacks = {
                key: codec.encode(own, f"{key}.state_dict()", network.backend.tensors, by_callback[key], f"run/{index}")
                for index, (key, own) in enumerate(saved.callbacks.items())
            }
        shared = self._same_as_on_rank_0(callbacks, by_callback)
        callbacks = {key: own for key, own in callbacks.items() if key not in shared}
        arrays |= {name: array for key in callbacks for name, array in by_callback[key].items()}
        record = {"version": _VERSION, "ranks": self._sizes(), "progress": fields}
        record |= {"tally": saved.metrics, "callbacks": callbacks}
        if group.rank:
            arrays[_RECORD] = np.frombuffer(json.dumps(record | {"alike": shared}).encode(), np.uint8)
        checkpoint.save(network.step_state, path, {_KEY: record}, arrays, rng)

    def read(self, path: Path) -> SavedRun:
        """This rank's run in a checkpoint. Nothing changes until `restore`."""
        group, tensors, sizes = self._network.group, self._network.backend.tensors, self._sizes()
        with file.reading(path) as contents, file.well_formed():
            record, own = _record_in(contents.manifest), contents.tensors
            saved_sizes, callbacks = record.get("ranks", [1, 1]), dict(codec.decode(record["callbacks"], tensors, own))
            if saved_sizes == sizes and group.rank:
                own = contents.section(file.of_rank("", group.rank).removesuffix("/"))
                record = json.loads(own[_RECORD].read().tobytes())
                callbacks = {key: callbacks[key] for key in record["alike"]}
                callbacks |= codec.decode(record["callbacks"], tensors, own)
            state, last = _decode(record["progress"], contents.tensors, own)
            if saved_sizes == sizes or saved_sizes[1] == sizes[1] == 1:  # Ranks that only split layers share a loader.
                return SavedRun(state, dict(record["tally"]), callbacks, path, last)
            return SavedRun(state, None, callbacks, path, last, _restart_pass(state, saved_sizes[0], group.size))

    def restore(self, saved: SavedRun, run: LiveRun) -> None:
        """Load `saved`, and make `run`, which has its state, the latest.

        The random generators stay as they are. `run.state.rng` says what the loop must set them to.
        """
        network, generators = self._network, self._network.random_generators(run.loader_generators)
        with DeferSignals(), generators.fork():
            if saved.path is not None:
                network.require_step().load(saved.path)
                network.step_state.last = saved.last_report
                run.state.rng = generators.read() | (run.state.rng or {})
            self.latest = run
            for key in run.callbacks.keys() & saved.callbacks.keys():
                run.callbacks[key].load_state_dict(saved.callbacks[key])
            if saved.metrics is None:
                self._metrics.reset()
            elif saved.path is not None:
                self._metrics.load_state_dict(saved.metrics)
            network.step_state.resuming_from = None

    def _sizes(self) -> list[int]:
        """The number of ranks, and of shards of the data."""
        return [self._network.group.size, self._network.data_group.size]

    def _same_as_on_rank_0(self, states: Mapping[str, Any], arrays: Mapping[str, Mapping[str, Array]]) -> list[str]:
        """The callbacks whose state this rank need not save. It can be large: `EarlyStop`'s holds the weights."""
        if (group := self._network.group).size == 1:
            return []
        own = {key: digest((each, [zlib.crc32(a.data) for a in arrays[key].values()])) for key, each in states.items()}
        on_rank_0 = group.broadcast_object(SAVING, own)
        return [key for key in own if group.rank and on_rank_0.get(key) == own[key]]


def _record_in(manifest: Mapping[str, Any]) -> Any:
    extra = manifest["extra"]
    if not (isinstance(extra, dict) and _KEY in extra):
        reader = "Model.load_weights" if manifest["step"] is None else "model.step.load"
        raise CheckpointError(f"It does not say how far Model.train had come. Read it with {reader}.")
    if (version := extra[_KEY]["version"]) != _VERSION:
        raise CheckpointError(f"Its record of the run has the newer version {version}. Upgrade unistep.")
    return extra[_KEY]


def _encode(state: RunState, last: StepReport | None, *, with_history: bool) -> tuple[Any, dict[str, Array]]:
    fields = {key: getattr(state, name) for key, name in _FIELDS.items()} | {"last": last and tuple(last)}
    arrays: dict[str, Array] = {_FINGERPRINTS: np.array(state.fingerprints, np.float64)}  # None becomes NaN.
    if with_history:
        arrays[_HISTORY] = np.frombuffer(state.epochs.to_bytes(), np.uint8)
    return codec.encode(fields, "The run"), arrays


def _decode(
    encoded: Any, of_rank_0: Mapping[str, Stored], own: Mapping[str, Stored]
) -> tuple[RunState, StepReport | None]:
    fields = dict(codec.decode(encoded))
    if "history" in fields:  # Files of format version 1 have these two among the fields, and no "last".
        epochs, fingerprints = EpochLog(fields.pop("history")), fields.pop("fingerprints")
    else:
        epochs = EpochLog.from_bytes(of_rank_0[_HISTORY].read().tobytes())
        fingerprints = [None if math.isnan(each) else int(each) for each in own[_FINGERPRINTS].read().tolist()]
    last = fields.pop("last", None)
    state = RunState(epochs, fingerprints=fingerprints, **{_FIELDS[key]: value for key, value in fields.items()})
    checks.integer("The count of batches", state.batch)
    return state, StepReport(*last) if last else None


def _restart_pass(state: RunState, saved_ranks: int, ranks: int) -> str:
    """A position in the data means nothing once that is sharded differently. Returns a warning if one is lost."""
    done = state.batch if state.is_mid_pass else 0
    state.fingerprints = [None] * (len(state.fingerprints) - state.is_mid_pass)
    state.batch, state.joined_batches, state.rng_at_pass, state.rng = state.batch - done, 0, {}, {}
    if not done:
        return ""
    return (
        f"The run stopped after batch {done} of epoch {state.epoch + 1}, with its data shared out in another way: it "
        f"had {saved_ranks} rank{'s' * (saved_ranks > 1)}, and has {ranks}. That epoch starts again from the saved "
        "weights, so some of its data is trained on twice. To go on exactly, resume on the same ranks."
    )
