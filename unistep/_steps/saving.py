"""A step's whole run in a checkpoint, and the way back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unistep._checkpoint import alignment, extra_states, file
from unistep._checkpoint import generators as random_state
from unistep._checkpoint import model as freezing
from unistep._checkpoint.codec import as_json
from unistep._checkpoint.convert.converter import Converter
from unistep._checkpoint.distributed import LOADING, SAVING
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._steps import overwriting, saved_shadows, saved_window
from unistep._utils.errors import CheckpointError, warn
from unistep._utils.lazy_array import LazyArray
from unistep._utils.signals import DeferSignals
from unistep.backends._folding import unfolded
from unistep.backends._interface.tensors import Array
from unistep.optimizers._accumulators import BufferAverages
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._legacy import _model_edits, _state_dict

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

_WAS_CAST = "loss_scale_predates_a_cast"


class LoadReport(NamedTuple):
    """What `step.load` found."""

    extra: Any  # What was given to `step.save`.
    not_carried: tuple[str, ...]  # What the saved run had that this one could not be given.


def _names_in_optimizer(step: TrainOneStep, model: ModelTensors) -> dict[str, str]:
    """They differ from the model's where `train_weights` gave others, or two models share the optimizer."""
    identity = model.backend.tensors.identity
    members = {identity(member.weight): member.name for member in step.optimizer._planner.roster.members}
    return {name: members[key] for name, info in model.weights.items() if (key := identity(info.weight)) in members}


def save(
    step: TrainOneStep,
    path: Path,
    extra: object,
    arrays: Mapping[str, Array] | None = None,
    random: Mapping[str, Any] | None = None,
) -> None:
    """A training loop gives `arrays` of its own, and the `random` state to go on from. Each rank saves its own."""
    ranks, objective = step._ranks, step._objective

    def own() -> dict[str, Source]:
        generators = random_state.sources(objective.backend, objective.used_modules(), random or {})
        return generators | {name: Source.of(array) for name, array in (arrays or {}).items()}

    with contextlib.ExitStack() as held:
        with ranks.together(SAVING):
            objective.used.review()
            held.enter_context(step._held_still("a run cannot be saved"))
            held.enter_context(unfolded(objective.backend, objective.used_modules().values()))
            step._binding.review()
            model = step._model_tensors()
            states, of_states = extra_states.gathered(model)
            manifest = model.manifest() | {"extra": as_json(extra)} | states
            overwriting.refuse_over_log(path, step._observer.path)
            if not (ranks.comm.rank or step.last or step.pending or step.optimizer.step_count):
                overwriting.refuse_over_progress(path)
        ranks.before_save(step)
        manifest["step"], of_run = _of_run(step, model)
        ranks.write(path, manifest, model.sources() | of_states | of_run, own)


def _of_run(step: TrainOneStep, model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
    ema = step._ema
    sources: dict[str, Source] = {}
    optimizer = _state_dict.state_dict(step.optimizer, deferred=True)
    for name, saved in optimizer["weights"].items():
        for entry, value in saved["state"].items():
            if isinstance(value, LazyArray | np.ndarray):
                sources[f"optimizer/{name}/{entry}"] = Source.of(value)
                saved["state"][entry] = {"tensor": f"optimizer/{name}/{entry}"}
    as_json(optimizer["schedules"], "The schedules' state")
    manifest = {
        "optimizer": optimizer,
        "names": _names_in_optimizer(step, model),
        "loss_scale": step._loss_scale.as_json(),
        _WAS_CAST: step._loss_scale.predates_a_cast(step._objective),
        "ema": ema and ema.decay,
        "window": saved_window.manifest(step._window),
    }
    for section, averages in _buffer_averages(step).items():
        averages.averages()
        sources |= saved_shadows.sources(section, model, averages.accumulators, averages.accumulators.by_identity)
    if ema is not None:
        ema.include(())
        sources |= saved_shadows.sources("ema", model, ema.accumulators, ema.accumulators.by_identity)
    sources |= saved_window.sources(step._window, model)
    return manifest, sources


def _buffer_averages(step: TrainOneStep) -> dict[str, BufferAverages]:
    """By their section of a file."""
    found = {} if step._ema is None else {"ema": step._ema.buffers}
    if isinstance(step.optimizer, AveragingOptimizer):
        found["averaged"] = step.optimizer._buffer_averages()
    return found


def _restore_averages(step: TrainOneStep, model: ModelTensors, contents: Contents) -> None:
    identity, of_weights = model.backend.tensors.identity, set(model.weights)
    for section, averages in _buffer_averages(step).items():
        averages.watch(step._objective.modules())
        buffers = set(map(identity, averages.buffers()))
        names = {name for name, tensor in model.named().items() if identity(tensor) in buffers}
        saved_shadows.restore(section, model, averages.accumulators, contents, names)
        of_weights -= names
    if step._ema is not None:
        saved_shadows.restore("ema", model, step._ema.accumulators, contents, of_weights)


def load(step: TrainOneStep, path: Path, fit: Converter, restores_random_state: bool) -> LoadReport:
    objective, ranks, used = step._objective, step._ranks, step._objective.used
    used.review()
    with contextlib.ExitStack() as held:
        with ranks.together(LOADING):
            held.enter_context(step._held_still("a run cannot be loaded"))
            original = held.enter_context(file.reading(path))
        ranks.check_same_file(original)
        with contextlib.ExitStack() as undo:
            with ranks.together(LOADING), file.well_formed():
                if original.manifest["step"] is None:
                    raise CheckpointError("It holds a model's weights, but no run to resume. Use Model.load_weights.")
                held.enter_context(DeferSignals())
                held.enter_context(unfolded(objective.backend, objective.used_modules().values()))
                step._binding.review()
                undo.callback(_model_edits.remembered(step.optimizer))
                aligned, dropped = used.shaped(ranks.own_part(original), undo, by_name=fit.goes_by_name)
                original, model = aligned.contents, aligned.model
                step._binding.review_optimizer()  # The file may have shown whose the weights are, or made some.
                names = _names_in_optimizer(step, model)
                contents, model, not_fitted, differences = fit(original, model, names)
                dropped = [*not_fitted, *differences, *aligned.lacking, *aligned.spare, *dropped]
                saved, extra = contents.manifest["step"], contents.manifest["extra"]
                _check(step, model, contents, saved)
                if contents is original:
                    dropped += _freeze_as_saved(step, model, contents, undo)
                    saved = alignment.with_optimizer_names(saved, names)
                loss_scale = step._loss_scale.restored(saved["loss_scale"], predates_a_cast=bool(saved.get(_WAS_CAST)))
                optimizer = _with_tensors(saved["optimizer"], contents)
                dropped += ["loss_scale"] if saved["loss_scale"] and not loss_scale.is_dynamic else []
                if restores_random_state:
                    shard = ranks.data_comm.rank
                    dropped += random_state.restore(model.backend, objective.used_modules(), contents, undo, shard)
            with file.well_formed():
                # The last check and the first write for good: it takes all of its state, or raises and takes none.
                step.optimizer.load_state_dict(optimizer)
            undo.pop_all()
        dropped += _state_dict.inexact(step.optimizer, optimizer)
        step._binding.review()
        saved_window.restore(step._window, model, contents, objective.snapshot_buffers)
        model.fill(contents)
        _restore_averages(step, model, contents)
        step._loss_scale, step._last = loss_scale, None
        extra_states.run_load_hooks(model, functools.partial(model.fill, contents))
        ranks.after_load(step)
    if dropped:
        shown = ", ".join(dropped[:8]) + (f" and {len(dropped) - 8} more" if dropped[8:] else "")
        warn(f"The run will not go on exactly as it would have. Not carried over from {path}: {shown}.")
    return LoadReport(extra, tuple(dropped))


def _check(step: TrainOneStep, model: ModelTensors, contents: Contents, saved: Mapping[str, Any]) -> None:
    model.check(contents)
    if saved["ema"] is not None and step._ema is None:
        raise CheckpointError(f"It has averaged weights, which this step would lose. Pass ema={saved['ema']}.")
    saved_shadows.check("ema", model, contents)
    saved_shadows.check("averaged", model, contents)
    saved_window.check(step._window, model, contents)


def _freeze_as_saved(
    step: TrainOneStep, model: ModelTensors, contents: Contents, undo: contextlib.ExitStack
) -> list[str]:
    """Gives what could not be frozen or thawed, and decides which weights train: `train_weights` says for itself."""
    if not freezing.restore_frozen(model, contents.manifest, undo):
        return []
    step._binding.review_optimizer()
    return [] if step._objective._given else freezing.frozen_otherwise(step._model_tensors(), contents.manifest)


def _with_tensors(state: Mapping[str, Any], contents: Contents) -> dict[str, Any]:
    def resolved(value: Any) -> Any:
        return contents.tensors[value["tensor"]].deferred() if isinstance(value, dict) else value

    weights = {
        name: saved | {"state": {entry: resolved(value) for entry, value in saved["state"].items()}}
        for name, saved in state["weights"].items()
    }
    return {**state, "weights": weights}
