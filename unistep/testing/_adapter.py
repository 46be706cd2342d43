"""What a backend's author tells the suite."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor

CAPABILITIES = (
    "autodiff",
    "unused_weights",
    "recorded_graph",
    "statistics",
    "dropout",
    "random_state",
    "sparse_gradients",
    "float64",
    "float16",
    "bfloat16",
    "complex64",
    "float16_autocast",
    "bfloat16_autocast",
    "fused_engine",
    "compiler",
)


class Adapter(abc.ABC):
    """Makes and reads a framework's objects as its users would. It must not go through the backend under test.

    Attributes:
        backend: The backend's name.
        lacks: What the backend cannot do. The suite then checks that it refuses, and calls none of the methods
            below that need it.

    | Capability | Meaning |
    |---|---|
    | `autodiff` | It differentiates. Without it a function returns `(loss, grads)`, and there are no layers. |
    | `unused_weights` | An unused weight's gradient is None. Without it, that must be zeros. |
    | `recorded_graph` | `optimizer.gradient(loss, weights)` works on a loss that is already computed. |
    | `statistics`, `dropout` | The framework has such layers. |
    | `random_state` | A checkpoint can hold the generator that dropout draws from. |
    | `sparse_gradients` | An embedding's gradient can be sparse. |
    | `float64`, `float16`, `bfloat16`, `complex64` | Weights can have that type. |
    | `float16_autocast`, `bfloat16_autocast` | A step takes that `precision`. |
    | `fused_engine` | The fused engine can write to the weights' memory. |
    | `compiler` | A step takes `compile=True`. |
    """

    backend: str
    lacks: Collection[str] = ()

    @abc.abstractmethod
    def tensor(self, values: Array, dtype: str) -> Tensor:
        """A new tensor of a type such as "float32" or "int32", on the device under test."""

    @abc.abstractmethod
    def weight(self, values: Array, dtype: str) -> Tensor:
        """As `tensor`, for a trainable weight."""

    @abc.abstractmethod
    def array(self, tensor: Tensor) -> Array:
        """A copy on the host of a dense tensor or a weight, with bfloat16 as float32."""

    @abc.abstractmethod
    def model(self, forward: Callable[..., Any], **members: Any) -> Module:
        """A model with these weights and layers as attributes, whose call gives `forward(model, *args)`."""

    # With "autodiff"

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of all elements, as a scalar that can be differentiated."""
        raise self._missing("sum", "autodiff")

    def freeze(self, weight: Tensor) -> None:
        """Make a weight one that the framework does not train."""
        raise self._missing("freeze", "autodiff")

    def dense(self, weight: Array, bias: Array) -> Module:
        """The framework's float32 layer for `x @ weight.T + bias`, however it stores the matrix."""
        raise self._missing("dense", "autodiff")

    # With "statistics"

    def batch_norm(self, size: int) -> Module:
        """A layer for rows of `size` numbers. In training, its running mean goes a tenth of the way to the batch's."""
        raise self._missing("batch_norm", "statistics")

    def statistics(self, layer: Module) -> Sequence[Array]:
        """Copies of the running statistics of a `batch_norm`. The first is the mean, which starts at zero."""
        raise self._missing("statistics", "statistics")

    def set_evaluating(self, model: Module) -> None:
        """Put a model into evaluation mode. Leave this out if that is what a plain call always does."""
        return

    # With "dropout"

    def dropout(self, rate: float) -> Module:
        """The framework's layer that, in training, zeroes this share of its inputs."""
        raise self._missing("dropout", "dropout")

    # With "sparse_gradients"

    def embedding(self, table: Array) -> Module:
        """A layer that gives the rows of a float32 table by their int32 indices, and whose gradient is sparse."""
        raise self._missing("embedding", "sparse_gradients")

    def _missing(self, method: str, capability: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} must define {method}(), or have {capability!r} in `lacks`.")
