"""How a batch reaches the network and its loss: its form as arguments, its checks, and the `WithLoss` that takes it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unistep._steps.with_loss import WithLoss
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.trees import map_leaves
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensors
from unistep.backends._registry import to_host

LABEL_KEYS = ("label", "labels")
_FORWARD_NAMES = ("construct", "forward", "call")


class Batch(NamedTuple):
    """A batch as the arguments of a step."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def label(self) -> Any:
        return split_label(*self)[2]


def as_batch(raw: Any, tensors: Tensors, device: str) -> Batch:
    """What a loader yields, with its tensors moved from the CPU to `device`.

    The step converts NumPy arrays itself, so another framework's tensors become those.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf
        if not tensors.owns(leaf):
            return to_host(leaf)
        if device in ("", "cpu") or (info := tensors.describe(leaf)).device != "cpu" or info.sparse:
            return leaf
        return tensors.through_host(leaf, device, info.dtype)

    if isinstance(raw, Mapping):
        return Batch((), map_leaves(convert, dict(raw)))
    return Batch(map_leaves(convert, tuple(raw) if isinstance(raw, tuple | list) else (raw,)), {})


def check_label(name: str, given: Any, batch: Batch) -> None:
    if isinstance(given, Mapping):
        if sum(key in given for key in LABEL_KEYS) != 1 or len(given) < 2:
            raise InvalidValueError(
                f"A batch of {name} has the keys {list(given)}. For loss_fn it needs either 'label' or 'labels', "
                "beside the network's inputs. Rename that entry, or give batches of (data, label)."
            )
    elif len(batch.args) < 2:
        length = f" of length {len(given)}" if isinstance(given, tuple | list) else ""
        raise InvalidTypeError(
            f"A batch of {name} must be (data, label) or a dict, not a {type_name(given)}{length}. "
            "To use all of the data as one batch, pass [(data, label)]."
        )


def check_signature(name: str, network: Any, batch: Batch) -> None:
    """Without this check, a forgotten loss_fn shows as the framework's complaint about an extra argument."""
    try:
        inspect.signature(forward_method(network)).bind_partial(*batch.args, **batch.kwargs)
    except ValueError:
        return  # It has no signature.
    except TypeError as error:
        raise InvalidTypeError(
            f"This Model has no loss_fn, so its network must take a whole batch of {name} and return the loss. "
            f"It cannot take this one ({error}). Pass loss_fn."
        ) from None


def forward_method(network: Any) -> Any:
    return next((found for name in _FORWARD_NAMES if callable(found := getattr(network, name, None))), network)


def host_copy(tree: Any) -> Any:
    """`tree` with each tensor replaced by a NumPy array that nothing else can write to."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else to_host(leaf), tree)


def split_label(args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """A batch as the network's `args`, its `kwargs` and the label.

    MindSpore cannot compile this function, so `_WithLossFn.forward` repeats it.
    """
    if args:
        return args[:1] + args[2:], named, args[1] if len(args) > 1 else None
    label = next((named[key] for key in LABEL_KEYS if key in named), None)
    inputs = {key: value for key, value in named.items() if key not in LABEL_KEYS}
    return (tuple(inputs.values()), {}, label) if len(inputs) == 1 else ((), inputs, label)


def wrap_with_loss(backend: Backend, network: Any, loss_fn: Any, returns_output: bool) -> WithLoss:
    """The function that a `Model` trains. None of its classes changes Python state, so a step can compile them."""
    if loss_fn is None:
        return (ReturnsOwnLoss if backend.has_autodiff else _ReturnsOwnLossAndGradients)(network, returns_output)
    return (_WithLossFn if backend.has_autodiff else _WithLossFnAndGradients)(network, loss_fn, returns_output)


class _WithLossFn(WithLoss):
    """Takes a batch as `(data, label, *more)` or as keywords. With `returns_output`, it returns `(loss, output)`."""

    def __init__(self, backbone: Any, loss_fn: Any, returns_output: bool) -> None:
        super().__init__(backbone, loss_fn)
        self._returns_output = returns_output

    def forward(self, *args: Any, **named: Any) -> Any:
        if self._adapter is not None:
            args, named, label = split_label(args, named)
            loss, output = self._adapter(self.backbone_network, self.loss_fn, args, named, label)
            return (loss, output) if self._returns_output else loss
        if args:
            output, label = self.backbone_network(args[0], *args[2:], **named), args[1]
        else:
            label = named["label"] if "label" in named else named["labels"]
            inputs = {key: value for key, value in named.items() if key not in LABEL_KEYS}
            output = self.backbone_network(*inputs.values()) if len(inputs) == 1 else self.backbone_network(**inputs)
        loss = self.loss_fn(output, label)
        return (loss, output) if self._returns_output else loss


class _WithLossFnAndGradients(_WithLossFn):
    """Without autodiff, `loss_fn` returns `(loss, grads)`, and a step takes `((loss, output), grads)`."""

    def forward(self, *args: Any, **named: Any) -> Any:
        result = super().forward(*args, **named)
        if self._returns_output and isinstance(result[0], tuple) and len(result[0]) == 2:
            (loss, grads), output = result
            return (loss, output), grads
        return result[0] if self._returns_output else result


class ReturnsOwnLoss(WithLoss):
    """For a network that returns its loss, `(loss, output)`, or a mapping with "loss" and "logits"."""

    def __init__(self, backbone: Any, returns_output: bool) -> None:
        super().__init__(backbone, None)
        self._returns_output = returns_output

    def forward(self, *args: Any, **named: Any) -> Any:
        result = self.backbone_network(*args, **named)
        if isinstance(result, dict) and "loss" in result:
            output = result["logits"] if "logits" in result else result  # noqa: SIM401
            return (result["loss"], output) if self._returns_output else result["loss"]
        return result[0] if isinstance(result, tuple) and not self._returns_output else result


class _ReturnsOwnLossAndGradients(ReturnsOwnLoss):
    def forward(self, *args: Any, **named: Any) -> Any:
        result = self.backbone_network(*args, **named)
        if isinstance(result, tuple) and isinstance(result[0], tuple) and not self._returns_output:
            return (result[0][0], *result[1:])
        return result
