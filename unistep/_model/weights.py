"""Reading and overwriting all of a network's weights and buffers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from unistep._checkpoint import file
from unistep._checkpoint.carrying.fitting import Fit
from unistep._checkpoint.model import ModelTensors
from unistep._errors import UnsupportedError, warn
from unistep._interrupts import Uninterrupted
from unistep._model.network import Network
from unistep._steps.saving import LoadReport
from unistep.backends._tensors import Array

# TensorLayerX chooses its format by these.
_OTHER_SUFFIXES = (".h5", ".hdf5", ".npz", ".ckpt")


def _tensors_of(network: Network) -> ModelTensors:
    others = network.step._objective.describe_weights() if network.step else ()
    return ModelTensors.of(network.backend, network.function, others)


def check_format(format: object, path_to_write: Path | None = None) -> None:
    if format not in (None, "safetensors"):
        raise UnsupportedError(f"format={format!r}: unistep's only format is 'safetensors'. Leave the argument out.")
    if format is None and path_to_write is not None and path_to_write.suffix in _OTHER_SUFFIXES:
        raise UnsupportedError(
            f"{path_to_write.name} names another format, and unistep's only one is safetensors. "
            "End the name in .safetensors, or pass format='safetensors'."
        )


def save(network: Network, path: Path, averaged: bool) -> None:
    model = _tensors_of(network)
    manifest = model.manifest() | {"step": None, "extra": None}
    with network.averaged(averaged):
        file.write(path, manifest, model.sources())


def load(network: Network, path: Path, fit: Fit) -> LoadReport:
    _refuse_while_averaged(network)
    with file.reading(path) as saved:
        with file.well_formed():
            contents, model, not_carried, differences = fit(saved, _tensors_of(network))
            model.check(contents)
            extra = contents.manifest["extra"]
        with Uninterrupted():
            model.fill(contents)
            _forget_averages(network)
    if differences:
        warn(f"The model will not compute what the one in {path} did. It has another {', '.join(differences)}.")
    return LoadReport(extra, (*not_carried, *differences))


def copy(network: Network, averaged: bool) -> dict[str, Array]:
    """On the host, where a copy takes none of a device's memory."""
    with network.averaged(averaged):
        return {name: network.backend.tensors.to_numpy(each) for name, each in _tensors_of(network).named().items()}


def restore(network: Network, arrays: Mapping[str, Array]) -> None:
    model, tensors = _tensors_of(network), network.backend.tensors
    with Uninterrupted():
        for name, target in model.named().items():
            if name in arrays and (info := tensors.describe(target)).size:
                with tensors.evaluating(info.device):
                    value = tensors.from_numpy(arrays[name], info.device)
                    tensors.assign(target, tensors.cast(value, info.dtype) if info.dtype == "bfloat16" else value)
        tensors.after_write([info.weight for info in model.weights.values()])
        _forget_averages(network)


def _refuse_while_averaged(network: Network) -> None:
    if network.step is not None:
        network.step._refuse_while_averaged("weights cannot be loaded")


def _forget_averages(network: Network) -> None:
    """They are of the old weights, and an evaluation would swap them in over the new."""
    if (step := network.step) is not None:
        network.overwritten_at = step.optimizer.step_count
        if step._ema is not None:
            step._ema.shadows.keep_only(set())
