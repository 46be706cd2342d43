"""Saves and loads a step: the model, the optimizer, the random generators and each of the step's stateful parts.

The caller is inside `StepState.between_calls`. With several ranks, all call these, and all raise if one does.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from unistep._checkpoint import alignment, extra_states, file, generators
from unistep._checkpoint.codec import as_json
from unistep._checkpoint.convert.converter import Converter
from unistep._checkpoint.distributed import LOADING, SAVING
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors, frozen_otherwise, restore_frozen
from unistep._checkpoint.tensor_io import Source
from unistep._networks import adapters_unmerged
from unistep._steps.state import StepState
from unistep._utils.errors import CheckpointError, FileError, InvalidValueError, warn
from unistep._utils.lazy_array import LazyArray
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.tensors import Array


class LoadReport(NamedTuple):
    """What a load found.

    Attributes:
        extra: What was given to `step.save`.
        not_carried: The parts of the saved run that this one could not be given.
    """

    extra: Any
    not_carried: tuple[str, ...]


class _Stateful(Protocol):
    """A part of a step that a checkpoint holds. `model` gives the names by which the file knows the weights."""

    def state_dict(self, model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
        """Its entries in the manifest's "step", and its tensors."""

    def check_state_dict(self, model: ModelTensors, contents: Contents) -> list[str]:
        """Raise unless `load_state_dict` will succeed. Returns what that will leave out."""

    def load_state_dict(self, model: ModelTensors, contents: Contents) -> None:
        """Take its state from a file that has been checked."""


def _parts(state: StepState) -> tuple[_Stateful, ...]:
    return state.loss_scale, state.averages, state.window


def save(
    state: StepState,
    path: Path,
    extra: object,
    arrays: Mapping[str, Array] | None = None,
    random: Mapping[str, Any] | None = None,
) -> None:
    """A training loop adds `arrays` of its own, and the `random` state to resume from. Each rank saves its own."""
    strategy, objective = state.strategy, state.objective

    def own() -> dict[str, Source]:
        of_generators = generators.sources(objective.backend, objective.used_modules(), random or {})
        return of_generators | {name: Source.of(array) for name, array in (arrays or {}).items()}

    with contextlib.ExitStack() as held:
        with strategy.group.together(SAVING):
            objective.used.rescan()
            held.enter_context(_frozen(state, "a run cannot be saved"))
            held.enter_context(adapters_unmerged(objective.backend, objective.used_modules().values()))
            state.rebind()
            model = objective.model_tensors()
            of_layers, layer_sources = extra_states.gathered(model)
            manifest = model.manifest() | {"extra": as_json(extra)} | of_layers
            _refuse_to_overwrite(state, path)
        if strategy.data_group.size > 1 and state.window.weight.share:
            _move_window_to_first_rank(state)
        optimizer, sources = _optimizer_state(state)
        manifest["step"] = {"optimizer": optimizer, "names": _names_in_optimizer(state, model)}
        for part in _parts(state):
            entries, tensors = part.state_dict(model)
            manifest["step"] |= entries
            sources |= tensors
        strategy.write_checkpoint(path, manifest, model.sources() | layer_sources | sources, own)


def load(state: StepState, path: Path, convert: Converter, restores_random_state: bool) -> LoadReport:
    """Check everything, and only then write. What the checks have to change is undone if one fails."""
    objective, strategy = state.objective, state.strategy
    objective.used.rescan()
    with contextlib.ExitStack() as held:
        with strategy.group.together(LOADING):
            held.enter_context(_frozen(state, "a run cannot be loaded"))
            contents = held.enter_context(file.reading(path))
        strategy.check_same_file(contents)
        with contextlib.ExitStack() as undo:
            with strategy.group.together(LOADING), file.well_formed():
                if contents.manifest["step"] is None:
                    raise CheckpointError("It holds a model's weights, but no run to resume. Use Model.load_weights.")
                held.enter_context(DeferSignals())
                held.enter_context(adapters_unmerged(objective.backend, objective.used_modules().values()))
                state.rebind()
                undo.callback(state.core.binding_undo())
                model, contents, optimizer, dropped = _fit(state, strategy.local_part(contents), convert, undo)
                extra = contents.manifest["extra"]
                if restores_random_state:
                    rank = strategy.data_group.rank
                    dropped += generators.restore(model.backend, objective.used_modules(), contents, undo, rank)
            with file.well_formed():
                # This is both the last check and the first write: it takes all of its state, or raises and takes none.
                state.optimizer.load_state_dict(optimizer)
            undo.pop_all()
        dropped += state.core.inexact_entries(optimizer)
        state.rebind()
        for part in _parts(state):
            part.load_state_dict(model, contents)
        model.fill(contents)
        state.last = None
        extra_states.run_load_hooks(model, functools.partial(model.fill, contents))
        state.window.local_share /= strategy.data_group.size
        if strategy.has_local_sums and strategy.data_group.rank:
            state.window.sums.clear()
        strategy.after_load()
    if dropped:
        shown = ", ".join(dropped[:8]) + (f" and {len(dropped) - 8} more" if dropped[8:] else "")
        warn(f"The run will not go on exactly as it would have. Not carried over from {path}: {shown}.")
    return LoadReport(extra, tuple(dropped))


@contextlib.contextmanager
def _frozen(state: StepState, what: str) -> Iterator[None]:
    """No update is pending or can start, and the optimizer knows all of the model's present weights."""
    with state.core.lock:
        for each in (state, *state.partners):
            each.refuse_while_averaged(what)
        state.synchronize()
        if weights := state.objective.weights():
            state.bind(weights)
        yield


def _names_in_optimizer(state: StepState, model: ModelTensors) -> dict[str, str]:
    """By the model's names. They differ where `train_weights` gave others, or two models share the optimizer."""
    identity = model.backend.tensors.identity
    known = {identity(parameter.weight): parameter.name for parameter in state.core.parameters}
    return {name: known[key] for name, info in model.weights.items() if (key := identity(info.weight)) in known}


def _refuse_to_overwrite(state: StepState, path: Path) -> None:
    """Refuse the saves that would replace a valuable file by a worthless one, as from a handler during start-up."""
    target = os.path.realpath(path)
    if state.resuming_from is not None and path.exists() and target == os.path.realpath(state.resuming_from):
        raise CheckpointError(
            f"train() did not get as far as loading {path}, and this save would put another run in its place. "
            "Save to another path."
        )
    if (log := state.log_path) is not None and target == os.path.realpath(log):
        raise InvalidValueError(f"step.record is writing {log}, which this save would destroy. Choose another path.")
    has_progress = state.last or state.window.count or state.optimizer.step_count
    if not (has_progress or state.strategy.group.rank) and (updates := _updates_in(path)):
        raise CheckpointError(
            f"{path} holds a run of {updates} updates, and this step has neither trained nor loaded. To put it in "
            "that run's place, delete the file first."
        )


def _updates_in(path: Path) -> int:
    """0 unless the file is a step's checkpoint."""
    try:
        with file.reading(path) as contents, file.well_formed():
            saved = contents.manifest["step"]
            updates: int = saved["optimizer"]["step_count"] if saved else 0
    except (CheckpointError, FileError):
        return 0
    return updates


def _move_window_to_first_rank(state: StepState) -> None:
    """A file holds one open window. The live run keeps the merged one too, so that it and a resumed run agree."""
    window, strategy, engine = state.window, state.strategy, state.optimizer.engine
    with DeferSignals():
        if strategy.has_local_sums:
            weights = [info.weight for info in state.objective.describe_weights()]  # A frozen one can have a sum too.
            totals = strategy.sum_local(window.sums.totals(weights, engine), weights)
            window.sums.clear()
            if not strategy.data_group.rank:
                window.sums.add(totals, weights, 1.0, engine)
        window.buffers = window.buffers or state.objective.snapshot_buffers()
        strategy.sync_buffers(window.local_share / window.weight.share)
        window.local_share = window.weight.share / strategy.data_group.size


def _optimizer_state(state: StepState) -> tuple[dict[str, Any], dict[str, Source]]:
    """The optimizer's state dict with a reference in place of each tensor, and those tensors."""
    optimizer, sources = state.core.state_dict(deferred=True), {}
    for name, saved in optimizer["weights"].items():
        for entry, value in saved["state"].items():
            if isinstance(value, LazyArray | np.ndarray):
                sources[key := f"optimizer/{name}/{entry}"] = Source.of(value)
                saved["state"][entry] = {"tensor": key}
    as_json(optimizer["schedules"], "The schedules' state")
    return optimizer, sources


def _with_tensors(optimizer: Mapping[str, Any], contents: Contents) -> dict[str, Any]:
    """The inverse of `_optimizer_state`."""

    def resolved(value: Any) -> Any:
        return contents.tensors[value["tensor"]].deferred() if isinstance(value, dict) else value

    weights = {
        name: saved | {"state": {entry: resolved(value) for entry, value in saved["state"].items()}}
        for name, saved in optimizer["weights"].items()
    }
    return {**optimizer, "weights": weights}


def _fit(
    state: StepState, contents: Contents, convert: Converter, undo: contextlib.ExitStack
) -> tuple[ModelTensors, Contents, dict[str, Any], list[str]]:
    """Bring a file and the step's model into line with each other, and raise unless the step can then load it.

    Returns the model's tensors, the file in their names and layouts, the optimizer's state dict, and what is lost.
    """
    objective = state.objective
    aligned, of_layers = objective.used.match_file(contents, undo, by_name=convert.goes_by_name)
    state.rebind_optimizer()  # The file may have shown which model the weights belong to, or have made some.
    names = _names_in_optimizer(state, aligned.model)
    contents, model, not_converted, differences = convert(aligned.contents, aligned.model, names)
    dropped = [*not_converted, *differences, *aligned.lacking, *aligned.spare, *of_layers]
    model.check(contents)
    of_parts = [name for part in _parts(state) for name in part.check_state_dict(model, contents)]
    saved = contents.manifest["step"]
    if contents is aligned.contents:  # It needed no conversion, so its layers are this model's.
        if restore_frozen(model, contents.manifest, undo):
            state.rebind_optimizer()
            if not objective.has_fixed_weights:  # Otherwise `train_weights` says which weights train.
                dropped += frozen_otherwise(objective.model_tensors(), contents.manifest)
        saved = alignment.with_optimizer_names(saved, names)
    return model, contents, _with_tensors(saved["optimizer"], contents), dropped + of_parts
