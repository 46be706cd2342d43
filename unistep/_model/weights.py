"""Saves, loads, snapshots and broadcasts all of a network's weights and buffers, without the optimizer's state."""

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
from unistep._distributed.strategies.replica_check import can_broadcast
from unistep._model.network import Network
from unistep._steps.checkpoint import LoadReport
from unistep._steps.used_models import UsedModels
from unistep._utils.errors import InvalidValueError, UnsupportedError, some, warn
from unistep._utils.signals import DeferSignals

# TensorLayerX chooses its format by these.
_OTHER_SUFFIXES = (".h5", ".hdf5", ".npz", ".ckpt")
_EXTRA_STATES = ""  # Their key in a snapshot: the one name that no tensor has.
SAVING, LOADING = "save_weights()", "load_weights()"


def check_format(format: object, path_to_write: Path | None = None) -> None:
    if format not in (None, "safetensors"):
        raise UnsupportedError(f"format={format!r}: unistep's only format is 'safetensors'. Leave the argument out.")
    if format is None and path_to_write is not None and path_to_write.suffix in _OTHER_SUFFIXES:
        raise UnsupportedError(
            f"{path_to_write.name} names another format, and unistep's only one is safetensors. "
            "End the name in .safetensors, or pass format='safetensors'."
        )


def save(network: Network, path: Path, averaged: bool) -> None:
    with network.group.together(SAVING):
        model = _tensors_of(network)
        states, of_states = extra_states.gathered(model)
        manifest = model.manifest() | states | {"step": None, "extra": None}
    with network.averaged(averaged), _unmerged(model):
        network.strategy.write_checkpoint(path, manifest, model.sources() | of_states, dict)


def load(network: Network, path: Path, converter: Converter) -> LoadReport:
    group, strategy = network.group, network.strategy
    with contextlib.ExitStack() as held:
        with group.together(LOADING):
            if network.step is not None:
                network.step_state.refuse_while_averaged("weights cannot be loaded")
            saved = held.enter_context(file.reading(path))
        strategy.check_same_file(saved)
        with DeferSignals(), _unmerged(_tensors_of(network)):
            with contextlib.ExitStack() as undo:
                with group.together(LOADING), file.well_formed():
                    used, own = _used_models(network), strategy.local_part(saved)
                    by_name, with_others = converter.goes_by_name, _is_function(network)
                    aligned, lost = used.match_file(own, undo, by_name=by_name, with_others=with_others)
                    contents, model, not_carried, differences = converter(aligned.contents, aligned.model)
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


def snapshot(network: Network, averaged: bool) -> dict[str, Any]:
    """A copy on the host, which takes no device memory. Rank 0's is complete, so any number of ranks can restore it."""
    model, gather = _tensors_of(network), network.strategy.gather_to_first
    with network.averaged(averaged), _unmerged(model):
        arrays = {name: tensor_io.to_host(network.backend.tensors, each) for name, each in model.named().items()}
    return gather(arrays) | {_EXTRA_STATES: gather(extra_states.encoded(model))}


def restore(network: Network, arrays: Mapping[str, Any]) -> None:
    """Load a `snapshot`. One that does not fit raises and changes nothing."""
    model = _tensors_of(network)
    old_names: Collection[str] = ()
    if model.named().keys() - arrays.keys():  # A snapshot from an earlier release's checkpoint may use other names.
        names = _used_models(network).present_names(arrays.keys() - {_EXTRA_STATES})
        old_names = arrays.keys() if any(old != new for old, new in names.items()) else ()
        arrays = {**arrays, **{new: arrays[old] for old, new in names.items() if new not in arrays}}
    with DeferSignals(), _unmerged(model):
        with contextlib.ExitStack() as undo:
            rescan = functools.partial(_tensors_of, network)
            extra_states.restore_form(model, rescan, _reshaped_state(model, arrays), undo)
            _check_snapshot(model := _tensors_of(network), arrays, old_names)
            undo.pop_all()
        _fill(model, arrays, model.named())
        _forget_old_weights(network, model)
        extra_states.run_load_hooks(model, functools.partial(_fill, model, arrays))


def broadcast(network: Network) -> None:
    """Give every rank the values of rank 0, as a step does."""
    model = _tensors_of(network)
    replicated = network.strategy.replicated(model)
    network.group.require_same("The network", _signature(replicated))
    _broadcast(network.group, replicated)
    if replicated is not model:  # The other layers are on only one rank of each pipeline.
        _broadcast(network.data_group, model)
    model.after_write()


def signature(network: Network) -> dict[str, str]:
    """The dtype and shape of each weight and buffer that exists so far."""
    return _signature(_tensors_of(network))


def _tensors_of(network: Network) -> ModelTensors:
    return _used_models(network).model_tensors(with_others=_is_function(network))


def _used_models(network: Network) -> UsedModels:
    if network.step is None:
        return UsedModels(network.backend, network.with_loss, ())
    used = network.step_state.objective.used
    used.rescan()
    return used


def _is_function(network: Network) -> bool:
    """Whether the network is a plain function, and so consists of the models that it calls.

    A module's weights leave out such models, like a teacher that only its loss uses.
    """
    return not network.backend.is_module(_networks.root(network.with_loss))


def _signature(model: ModelTensors) -> dict[str, str]:
    infos = {name: model.backend.tensors.describe(each) for name, each in model.named().items()}
    return {repr(name): f"{info.dtype} of shape {info.shape}" for name, info in infos.items()}


def _broadcast(group: ProcessGroup, model: ModelTensors) -> None:
    tensors, named = model.backend.tensors, sorted(model.named().items(), key=lambda item: item[0])
    Broadcast(group, tensors, 0, [t for _, t in named if can_broadcast(model, t, tensors.describe(t))])()


def _reshaped_state(model: ModelTensors, arrays: Mapping[str, Any]) -> extra_states.SavedModel:
    """A snapshot's extra states, and those of its buffers whose shape has changed since."""
    infos = {name: model.backend.tensors.describe(each.weight) for name, each in model.buffers.items()}
    stored = {
        name: (info.dtype, Stored(info.dtype, array.shape, lambda _, array=array: array))  # type: ignore[misc]
        for name, info in infos.items()
        if (array := arrays.get(name)) is not None and array.shape != info.shape and array.dtype.kind != "c"
    }
    return extra_states.SavedModel(stored, arrays.get(_EXTRA_STATES, {}), {})


def _check_snapshot(model: ModelTensors, arrays: Mapping[str, Any], old_names: Collection[str]) -> None:
    refusal, named = "The best weights cannot be restored, and nothing was changed", model.named()
    gone = [name for name in arrays if name not in named and name != _EXTRA_STATES and name not in old_names]
    if gone and (new := [name for name in named if name not in arrays]):
        raise InvalidValueError(f"{refusal}: the model had {some(gone)} then, and has {some(new)} instead.")
    if added := [name for name, info in model.weights.items() if info.trainable and not (old_names or name in arrays)]:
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


def _unmerged(model: ModelTensors) -> contextlib.AbstractContextManager[None]:
    return _networks.adapters_unmerged(model.backend, model.modules.values())


def _forget_old_weights(network: Network, model: ModelTensors) -> None:
    """Drop the averages and the accumulated gradients of the overwritten weights, which would bring them back."""
    if network.step is not None:
        network.step_state.forget_weights(set(map(network.backend.tensors.identity, model.named().values())))
