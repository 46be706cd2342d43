"""What `inverse.minimize` needs of a framework: copies of the user's models and tensors, on any device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Backend, Capability, Module
from unistep.backends._interface.tensors import Array, Tensor


class Copier:
    """This class serves a backend that has only the CPU. Any other provides a subclass."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def device_of(self, tensor: Tensor) -> str:
        return self.backend.tensors.describe(tensor).device

    def parse_device(self, device: object) -> str:
        """A user's device as `device_of` spells it. Raises if it cannot be used."""
        if str(device).lower() != "cpu":
            raise InvalidValueError(f"The only device of the {self.backend.name} backend is 'cpu'.")
        return "cpu"

    def running_on(self, device: str) -> AbstractContextManager[object]:
        """A context for the user's code, on a framework whose operations do not run on their inputs' device."""
        return contextlib.nullcontext()

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        """Deep copies, with the same ties between weights. With no `device`, each tensor stays on its own."""
        return copy.deepcopy(list(modules))

    def make_distinct(self, weights: Sequence[Tensor]) -> None:
        """Make sure that autodiff can tell these copies from their originals."""

    def share_hooks(self, original: Tensor, weight: Tensor) -> None:
        """Give the copy of a weight the original's gradient hooks, where the framework can list them."""

    def from_host(self, array: Array, dtype: str, device: str) -> Tensor:
        """A new tensor of this type. It runs on every evaluation, so a subclass may avoid the second copy."""
        return self.backend.tensors.from_numpy(array.astype(dtype, copy=False), device)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        """Turn a new tensor into a weight that is differentiated as a module's are."""
        if self.backend.has_autodiff:
            raise UnsupportedError(f"The {self.backend.name} backend cannot fit tensors and networks together.")
        return tensor

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        """Turn a new tensor into a parameter or a variable, if `original` is one."""
        return tensor


COPIES = Capability[type[Copier]]("copy models")


def copier_for(backend: Backend) -> Copier:
    return (backend.get(COPIES) or Copier)(backend)
