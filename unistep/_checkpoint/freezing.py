"""Which weights a run had frozen when it was saved."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from unistep._checkpoint.model import FROZEN_LAYERS, ModelTensors


def restore(model: ModelTensors, manifest: Mapping[str, Any], undo: contextlib.ExitStack) -> bool:
    """Freeze and thaw the weights as a file has them, and leave the way back on `undo`. False if all were so."""
    backend, saved, layers = model.backend, manifest["weights"], manifest.get(FROZEN_LAYERS)
    differs = False
    for prefix, module in model.modules.items():
        own = {backend.tensors.identity(info.weight) for info in backend.weights(module)}
        infos = {name: info for name, info in model.weights.items() if backend.tensors.identity(info.weight) in own}
        before = [(info.weight, info.trainable) for info in infos.values()], backend.frozen_layers(module)
        flags = [(info.weight, bool(saved[name]["trainable"])) for name, info in infos.items()]
        frozen = (
            None
            if layers is None
            else {f"{n}.".removeprefix(prefix)[:-1] for n in layers if f"{n}.".startswith(prefix)}
        )
        is_alike = frozen in (None, set(before[1])) and all(a[1] == b[1] for a, b in zip(flags, before[0], strict=True))
        if not is_alike:
            differs = True
            undo.callback(backend.set_trainable, module, *before)
            backend.set_trainable(module, flags, frozen)
    return differs


def not_carried(model: ModelTensors, manifest: Mapping[str, Any]) -> list[str]:
    """The weights whose flags the framework does not let change, such as a plain `tf.Variable`."""
    saved = manifest["weights"]
    return [
        f"{'freezing' if info.trainable else 'thawing'} of {name}"
        for name, info in model.weights.items()
        if name in saved and saved[name]["trainable"] != info.trainable
    ]
