"""What a bridge needs of each framework, and which two frameworks a call joins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, UnsupportedError, type_name
from unistep.backends import _registry
from unistep.backends._bridging import Pullback
from unistep.backends._interface.backend import Backend
from unistep.backends._tensors import Array, Tensor


class Side(Protocol):
    """The `bridge` module in a backend's folder."""

    def view(self, tensor: Tensor) -> Array:
        """A dense tensor's values on the host, in its own memory if possible. Read-only if nobody may write there."""

    def borrow(self, array: Array, device: str) -> Tensor | None:
        """A tensor in the memory of an aligned array that is not empty, or None if that is not safe."""

    def watch(self, tensor: Tensor) -> Callable[[], bool] | None:
        """A test that the tensor has not been written to since now. None if the framework cannot tell."""

    def wants_gradient(self, tensor: Tensor) -> bool:
        """Whether the framework is recording what is done to this floating-point tensor."""

    def uncompiled(self, function: Callable[[], Any]) -> Any:
        """Call `function` out of the sight of a compiler that reads Python's bytecode."""

    def attach(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
        """`outputs` as one operation on `inputs`. Differentiating its gradients must raise."""

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Pullback:
        """Call `function` once. The pullback goes from what it gave to `inputs` and `weights`, any number of times."""


@functools.cache
def side(backend: Backend) -> Side:
    found: Side = backend.part("bridge", "be bridged")
    return found


def named(label: str, given: object) -> Backend:
    """The backend of that name, whichever one UNISTEP_BACKEND selects."""
    if not isinstance(given, str):
        raise InvalidTypeError(f"{label} must be a framework's name, such as 'torch', not {type_name(given)}.")
    return _registry.load(_registry.installed_name(label, given))


def owner(leaf: object) -> Backend | None:
    """The backend of a tensor or an array. NumPy's scalars count as plain numbers."""
    name = None if isinstance(leaf, np.generic) else _registry.name_of(leaf)
    if name is None:
        return None
    backend = _registry.load(name)
    if backend.tensors.owns(leaf):
        return backend
    if hasattr(leaf, "dtype") and not callable(leaf):
        raise UnsupportedError(
            f"A bridge needs dense tensors with values, not {type_name(leaf)}. "
            "It runs eagerly, so it cannot be part of a symbolic or static graph."
        )
    return None


def find_caller(callee: Backend, arguments: Any) -> Backend:
    """The framework that a call comes from."""
    found = {backend for leaf in trees.leaves(arguments) if (backend := owner(leaf))}
    foreign = [backend for backend in found if backend.has_autodiff and backend is not callee]
    if len(foreign) > 1:
        names = " and ".join(sorted(backend.name for backend in foreign))
        raise InvalidTypeError(f"The arguments mix tensors from {names}. Call a bridge from one framework at a time.")
    if foreign or callee in found:
        return foreign[0] if foreign else callee
    return found.pop() if found else _registry.load(_registry.SELECTED or callee.name)


def require_eager(backend: Backend) -> None:
    try:
        backend.tensors.require_eager()
    except UnsupportedError:
        raise UnsupportedError(
            f"A bridge runs eagerly, but {backend.name} is tracing a graph. Call it outside the compiled function, "
            "and give a step compile=False."
        ) from None
