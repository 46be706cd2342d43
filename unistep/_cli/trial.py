"""The step that `unistep doctor` runs in each framework's process."""

from __future__ import annotations

import json
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from unistep import TrainOneStep, WithLoss
from unistep._utils import files
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import SGD

# A dense layer gives 1.5 and 4.5, so the errors are 1 and 3, and their mean square is 5.
_WEIGHT, _BIAS = np.array([[1, 2]], "float32"), np.array([0.5], "float32")
_DATA, _LABEL = np.array([[1.0, 0.0], [0.0, 2.0]]), np.array([[0.5], [1.5]])
_LOSS, _GRADIENTS, _RATE, _UPDATED = 5.0, ([[1, 6]], [4]), 0.1, [0.9, 1.4, 0.1]


def main(name: str, report: str) -> None:
    try:
        result = _try(_registry.load(name))
    except Exception as error:
        traceback.print_exc()
        result = {"problem": f"{type(error).__name__}: {error}"}
    with files.atomic_write(Path(report)) as file:
        file.write(json.dumps(result).encode())


def _try(backend: Backend) -> dict[str, Any]:
    tensors, optimizer = backend.tensors, SGD(_RATE)
    if (layer := backend.dense_layer(_WEIGHT, _BIAS)) is None:  # NumPy has no layers, and a plug-in need not offer one.
        weights = [tensors.new_weight(tensors.from_numpy(array, ""), "") for array in (_WEIGHT, _BIAS)]
        grads = [tensors.from_numpy(np.array(grad, "float32"), "") for grad in _GRADIENTS]
        optimizer.apply_gradients(zip(grads, weights, strict=True))
        loss = _LOSS
    else:

        def mean_square(output: Tensor, label: Tensor) -> Tensor:
            return tensors.sum((output - label) ** 2, (0, 1)) / len(_LABEL)

        step = TrainOneStep(WithLoss(layer, mean_square), optimizer)
        loss, weights = float(step(_DATA, _LABEL)), step.train_weights
    found = [float(value) for weight in weights for value in tensors.to_numpy(weight).ravel()]
    engine, reason = next(iter(optimizer.engines().values()))
    result = {"engine": engine, "engine_reason": reason, "device": tensors.describe(weights[0]).device or "default"}
    if not np.allclose([loss, *found], [_LOSS, *_UPDATED], rtol=0, atol=1e-5):
        result["problem"] = f"One step gave the loss {loss} and the weights {found}, not {_LOSS} and {_UPDATED}."
    return result
