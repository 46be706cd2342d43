"""The backend for NumPy and CuPy. They have no autodiff, so the user's function returns its own gradients."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.copies import COPIES, Copier
from unistep.backends._interface.backend import Backend, Gradients, Module, Problem, WeightInfo, lazy_provider
from unistep.backends._interface.tensors import Tensor
from unistep.backends._numpy import devices
from unistep.backends._numpy.tensors import NumpyTensors
from unistep.backends._shared.weights import merged

if TYPE_CHECKING:
    from unistep.backends._numpy import bridge


class NumpyBackend(Backend):
    name = "numpy"
    has_autodiff = False
    tensors = NumpyTensors()

    def is_module(self, thing: object) -> bool:
        """A NumPy model is any object with `trainable_weights`: a list of arrays, or a dict of them by name."""
        weights = getattr(thing, "trainable_weights", None)
        values = weights.values() if isinstance(weights, Mapping) else weights
        return isinstance(weights, Mapping | list | tuple) and all(map(_is_array, values or ()))

    def weights(self, module: Module) -> list[WeightInfo]:
        weights = module.trainable_weights
        named = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        return merged(WeightInfo(str(name), weight) for name, weight in named)

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        returned = problem.forward(*problem.inputs)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise InvalidTypeError(
                "NumPy has no autodiff, so the function must return (loss, grads), or ((loss, aux), grads) "
                f"with has_aux=True. It returned {type_name(returned)}."
            )
        output, grads = returned
        loss, aux = problem.split(_with_array_loss(output))
        expected = len(problem.inputs or problem.weights())
        if not isinstance(grads, list | tuple):
            raise InvalidTypeError(
                f"grads must be a list in the order of train_weights (or of wrt), not {type_name(grads)}."
            )
        if len(grads) != expected:
            raise InvalidValueError(
                f"The function returned {len(grads)} gradients where {expected} are needed. "
                "Give one for each, or None for one that is unused."
            )
        return loss, aux, list(grads)

    def may_merge_adapters(self, thing: object) -> bool:
        return False  # Its models have no modes.

    _copies = COPIES.provider(lambda _: NumpyCopier)
    _bridge = lazy_provider(BRIDGE, "bridge", lambda: bridge)


class NumpyCopier(Copier):
    def parse_device(self, device: object) -> str:
        return devices.named(device)

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if device in devices.HOST else devices.current(device)

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        """Only the weights move to `device`: nothing says what a model's other arrays are for."""
        backend = self.backend
        weights = [info.weight for module in modules for info in backend.weights(module)] if device else []
        moved = {
            id(weight): backend.tensors.through_host(weight, device, weight.dtype.name)
            for weight in weights
            if devices.name_of(weight) != device
        }
        return copy.deepcopy(list(modules), moved)


def _is_array(thing: object) -> bool:
    return isinstance(thing, np.ndarray) or devices.is_cupy(thing)


def _with_array_loss(output: Any) -> Any:
    if isinstance(output, tuple) and output:
        return (_with_array_loss(output[0]), *output[1:])
    return np.float64(output) if isinstance(output, int | float) else output
