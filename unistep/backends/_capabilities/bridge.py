"""What `bridge` and `LayerParallel` need of a framework to join its autodiff, and code that the frameworks share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Capability, Gradients
from unistep.backends._interface.tensors import Array, Tensor

# From the gradients of some outputs, the gradients of the inputs. None stands for one that is unused.
Pullback = Callable[[Gradients], Gradients]
Attach = Callable[[Sequence[Tensor], Sequence[Tensor], Pullback], list[Tensor]]
FIRST_ORDER = "A bridge or a LayerParallel gives first derivatives only, in reverse mode. Port it, or use to_serial()."


class ModuleMirror(Protocol):
    """Keeps a bridged module equal to the copies of its weights and buffers that a layer of the caller holds."""

    names: list[str]  # The layer's attribute for each copy.

    def copies(self) -> list[tuple[str, Tensor, bool]]:
        """For each weight and buffer: its attribute, its value as the caller's tensor, and whether it trains."""

    def write(self, copies: Sequence[Tensor]) -> object:
        """Give the module the values of the layer's copies."""

    def call(self, copies: Sequence[Tensor], training: bool, args: Any, kwargs: Any) -> Any:
        """Write the copies, and call the module as one differentiable operation on them and the arguments."""


class BridgeSupport(Protocol):
    """A backend's support for `bridge`, as the caller or as the callee."""

    def view(self, tensor: Tensor) -> Array:
        """A dense tensor's values on the host, sharing its memory if possible. Read-only if the tensor is."""

    def borrow(self, array: Array, device: str) -> Tensor | None:
        """A tensor that shares the memory of an aligned, non-empty array. None if that is not safe."""

    def watch(self, tensor: Tensor) -> Callable[[], bool] | None:
        """A function that says whether the tensor is still unmodified. None if the framework cannot tell."""

    def wants_gradient(self, tensor: Tensor) -> bool:
        """Whether autodiff is recording the operations on this floating-point tensor."""

    def uncompiled(self, function: Callable[[], Any]) -> Any:
        """Call `function`, hidden from a compiler that reads Python's bytecode."""

    def attach(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
        """Make `outputs` the results of one custom operation on `inputs`. A second derivative must raise."""

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Pullback:
        """Call `function` once. Returns its reusable vector-Jacobian product, for `inputs` and then `weights`."""

    @property
    def as_layer(self) -> Callable[[ModuleMirror], Any] | None:
        """Makes a layer that holds a mirror's copies, and calls the mirror. None if the framework has no layers."""


BRIDGE = Capability[BridgeSupport]("be bridged")


class BridgedLayerMixin:
    """For a layer whose attributes hold copies of the weights and buffers of another framework's module."""

    _mirror: ModuleMirror

    def _copies(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._mirror.names]

    def write_back(self) -> None:
        """Give the bridged module this layer's weights, as each call does first."""
        self._mirror.write(self._copies())


def attached_forward(context: Any, outputs: Callable[[], Any], pullback: Pullback, *inputs: Tensor) -> Any:
    """The `forward` of `attach`'s custom operation, for torch's `autograd.Function` and the frameworks that copy it."""
    context.pullback = pullback
    context.save_for_backward(*inputs)
    context.set_materialize_grads(False)
    return outputs()


def first_order_only(attach: Attach, found: Gradients, sources: Sequence[Tensor | None]) -> Gradients:
    """The gradients `found`, tied to the `sources` that they came from, so that differentiating them raises."""
    if not (live := [grad for grad in found if grad is not None]):
        return found
    guarded = iter(attach([source for source in sources if source is not None], live, _refuse))
    return [None if grad is None else next(guarded) for grad in found]


def _refuse(grads: Gradients) -> Gradients:
    raise UnsupportedError(FIRST_ORDER)
