"""Reading and overwriting all of a network's weights and buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from unistep import _networks
from unistep._checkpoint import extra_states, file, tensor_io
from unistep._checkpoint.convert.converter import Converter
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Stored
from unistep._distributed.buckets import Broadcast
from unistep._distributed.process_group import ProcessGroup
from unistep._model.network import Network
from unistep._steps.checkpoint import LoadReport
from unistep._steps.parallel.likeness import _can_be_written
from unistep._steps.used_models import UsedModels
from unistep._utils.errors import InvalidValueError, UnsupportedError, some, warn
from unistep._utils.signals import DeferSignals
from unistep.backends._folding import unfolded
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._saved import Saved

# TensorLayerX chooses its format by these.
_OTHER_SUFFIXES = (".h5", ".hdf5", ".npz", ".ckpt")
_EXTRA_STATES = ""  # In a copy, under the one name that no tensor has.
_SAVING, _LOADING = "save_weights()", "load_weights()"


def _tensors_of(network: Network) -> ModelTensors:
    return _used_by(network).model_tensors(with_others=_is_function(network))


def _used_by(network: Network) -> UsedModels:
    if network.step is None:
        return UsedModels(network.backend, network.function, ())
    network.step._objective.used.review()
    return network.step._objective.used


def _is_function(network: Network) -> bool:
    """Then it is made of the models that it uses. Otherwise those, such as a teacher, are no part of it."""
    return not network.backend.is_module(_networks.root(network.function))


def check_format(format: object, path_to_write: Path | None = None) -> None:
    if format not in (None, "safetensors"):
        raise UnsupportedError(f"format={format!r}: unistep's only format is 'safetensors'. Leave the argument out.")
    if format is None and path_to_write is not None and path_to_write.suffix in _OTHER_SUFFIXES:
        raise UnsupportedError(
            f"{path_to_write.name} names another format, and unistep's only one is safetensors. "
            "End the name in .safetensors, or pass format='safetensors'."
        )


def save(network: Network, path: Path, averaged: bool) -> None:
    with network.team.together(_SAVING):
        model = _tensors_of(network)
        states, of_states = extra_states.gathered(model)
        manifest = model.manifest() | states | {"step": None, "extra": None}
    with network.averaged(averaged), _unfolded(model):
        network.team.ranks.write(path, manifest, model.sources() | of_states, dict)


def load(network: Network, path: Path, fit: Converter) -> LoadReport:
    team = network.team
    with contextlib.ExitStack() as held:
        with team.together(_LOADING):
            _refuse_while_averaged(network)
            saved = held.enter_context(file.reading(path))
        team.ranks.check_same_file(saved)
        with DeferSignals(), _unfolded(_tensors_of(network)):
            with contextlib.ExitStack() as undo:
                with team.together(_LOADING), file.well_formed():
                    aligned, lost = _used_by(network).shaped(
                        team.ranks.own_part(saved), undo, by_name=fit.goes_by_name, with_others=_is_function(network)
                    )
                    contents, model, not_carried, differences = fit(aligned.contents, aligned.model)
                    model.check(contents)
                    lost, extra = aligned.lacking + lost, contents.manifest["extra"]
                undo.pop_all()
            model.fill(contents)
            _forget_old_weights(network, model)
            extra_states.run_load_hooks(model, functools.partial(model.fill, contents))
    if lost:
        warn(f"Not carried over from {path}: {some(lost)}.")
    if differences:
        warn(f"The model will not compute what the one in {path} did. It has another {', '.join(differences)}.")
    return LoadReport(extra, (*not_carried, *lost, *differences))


def outline(network: Network) -> dict[str, str]:
    """The type and shape of each weight and buffer that has been made."""
    return _outline(_tensors_of(network))


def _outline(model: ModelTensors) -> dict[str, str]:
    infos = {name: model.backend.tensors.describe(each) for name, each in model.named().items()}
    return {repr(name): f"{info.dtype} of shape {info.shape}" for name, info in infos.items()}


def share(network: Network) -> None:
    """Give every rank the values of rank 0, as a step does."""
    team, model = network.team, _tensors_of(network)
    team.require_alike("The network", _outline(copied := team.ranks.copied(model)))
    _broadcast(team.comm._wire, copied)
    if copied is not model:  # The rest is only on one rank of each pipeline.
        _broadcast(team.data_comm._wire, model)
    model.after_write()


def _broadcast(wire: ProcessGroup, model: ModelTensors) -> None:
    tensors, named = model.backend.tensors, sorted(model.named().items(), key=lambda item: item[0])
    Broadcast(wire, tensors, 0, [t for _, t in named if _can_be_written(model, t, tensors.describe(t))])()


def copy(network: Network, averaged: bool) -> dict[str, Any]:
    """On the host, where a copy takes none of a device's memory. Rank 0's is whole, so it suits any rank count."""
    model, collected = _tensors_of(network), network.team.ranks.collected
    with network.averaged(averaged), _unfolded(model):
        arrays = {name: tensor_io.to_host(network.backend.tensors, each) for name, each in model.named().items()}
    return collected(arrays) | {_EXTRA_STATES: collected(extra_states.encoded(model))}


def restore(network: Network, arrays: Mapping[str, Any]) -> None:
    model = _tensors_of(network)
    former: Collection[str] = ()
    if model.named().keys() - arrays.keys():  # The copy may have come in a checkpoint of an earlier release.
        names = _used_by(network).present_names(arrays.keys() - {_EXTRA_STATES})
        former = arrays.keys() if any(old != new for old, new in names.items()) else ()
        arrays = {**arrays, **{new: arrays[old] for old, new in names.items() if new not in arrays}}
    with DeferSignals(), _unfolded(model):
        with contextlib.ExitStack() as undo:
            extra_states.restore_form(model, functools.partial(_tensors_of, network), _misshapen(model, arrays), undo)
            _check_copy(model := _tensors_of(network), arrays, former)
            undo.pop_all()
        _fill(model, arrays, model.named())
        _forget_old_weights(network, model)
        extra_states.run_load_hooks(model, functools.partial(_fill, model, arrays))


def _misshapen(model: ModelTensors, arrays: Mapping[str, Any]) -> extra_states.SavedModel:
    """A copy's extra states, and its buffers that have had another shape since."""
    infos = {name: model.backend.tensors.describe(each.weight) for name, each in model.buffers.items()}
    stored = {
        name: (info.dtype, Stored(info.dtype, array.shape, lambda _, array=array: array))  # type: ignore[misc]
        for name, info in infos.items()
        if (array := arrays.get(name)) is not None and array.shape != info.shape and array.dtype.kind != "c"
    }
    return extra_states.SavedModel(stored, arrays.get(_EXTRA_STATES, {}), {})


def _check_copy(model: ModelTensors, arrays: Mapping[str, Any], former: Collection[str]) -> None:
    refusal, named = "The best weights cannot be restored, and nothing was changed", model.named()
    gone = [name for name in arrays if name not in named and name != _EXTRA_STATES and name not in former]
    if gone and (new := [name for name in named if name not in arrays]):
        raise InvalidValueError(f"{refusal}: the model had {some(gone)} then, and has {some(new)} instead.")
    if added := [name for name, info in model.weights.items() if info.trainable and not (former or name in arrays)]:
        raise InvalidValueError(f"{refusal}: the model has gained {some(added)} since.")
    for name, target in named.items():
        if name not in arrays:
            continue
        shape = model.backend.tensors.describe(target).require_readable(f"{refusal}: {name!r}").shape
        if arrays[name].shape != shape:
            raise InvalidValueError(f"{refusal}: {name!r} had shape {arrays[name].shape} then, and has {shape} now.")


def _fill(model: ModelTensors, arrays: Mapping[str, Any], names: Collection[str]) -> None:
    tensors = model.backend.tensors
    for name, target in model.named().items():
        if name in names and (array := arrays.get(name)) is not None:
            if (shard := tensors.sharding.shard(target)) is not None:
                target, array = shard.local, array[(*shard.block, ...)].copy()
            if (info := tensors.describe(target)).size:
                with tensors.evaluating(info.device):  # The model may have been cast since.
                    tensors.assign(target, tensors.cast(tensor_io.from_host(tensors, array, info), info.dtype))
    model.after_write()


def _unfolded(model: ModelTensors) -> contextlib.AbstractContextManager[None]:
    return unfolded(model.backend, model.modules.values())


def _refuse_while_averaged(network: Network) -> None:
    if network.step is not None:
        network.step._refuse_while_averaged("weights cannot be loaded")


def _forget_old_weights(network: Network, model: ModelTensors) -> None:
    """Drop what was made from the weights that have been overwritten, and would bring them back.

    An evaluation would swap their averages in, an averaging optimizer would pull towards its own copy of them, and
    an open window would apply their gradients, or put back their statistics.
    """
    if (step := network.step) is None:
        return
    step._binding.review()
    identity, optimizer = network.backend.tensors.identity, step.optimizer
    overwritten = set(map(identity, model.named().values()))
    step._window.clear()
    if step._ema is not None:
        step._ema.accumulators.keep_only(step._ema.accumulators.by_identity.keys() - overwritten)
        step._ema.buffers.forget(overwritten)
    if isinstance(optimizer, AveragingOptimizer):
        optimizer._buffer_averages().forget(overwritten)
        with (planner := optimizer._planner).lock:
            fresh = {m.name: Saved(m.position) for m in planner.roster.members if identity(m.weight) in overwritten}
            planner.deliver(optimizer, planner.roster, planner.waiting | fresh, replace=False)
