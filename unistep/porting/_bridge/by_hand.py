"""A backward function that the user has written, and the checks on what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._bridging import Pullback
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._tensors import PART_TYPE, Tensor
from unistep.porting._bridge import memory


def pullback(
    backend: Backend,
    backward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: Sequence[Tensor],
    output: Any,
    floats: Sequence[int],
) -> Pullback:
    """`inputs` are the arguments that need gradients, and `floats` the places of the output's leaves that get some."""
    tensors, places = backend.tensors, {id(tensor): place for place, tensor in enumerate(inputs)}
    for name, value in kwargs.items():
        if any(id(leaf) in places for leaf in trees.leaves(value)):
            raise InvalidValueError(
                f"The keyword argument {name!r} needs a gradient, but backward gives them for positional arguments "
                "only. Pass it by position, or cut it off from autodiff."
            )
    # The function's next call may write its result over this one.
    output = trees.map_leaves(lambda leaf: tensors.copy(leaf) if tensors.owns(leaf) else leaf, output)

    def pull(grads: Gradients) -> Gradients:
        results = trees.leaves(output)
        given: Gradients = [None] * len(results)
        for place, grad in zip(floats, grads, strict=True):
            info = tensors.describe(results[place])
            zeros = grad is None
            given[place] = memory.from_host(backend, np.zeros(info.shape), info.dtype, info.device) if zeros else grad
        returned = backward(trees.with_leaves(output, given), output, *args, **kwargs)
        if len(args) == 1 and not _is_wrapped(args[0], returned):
            returned = (returned,)
        found: Gradients = [None] * len(inputs)
        for label, argument, grad in _pairs("args", args, returned):
            if (index := places.get(id(argument))) is not None:
                grad = _checked(backend, label, argument, grad)
                found[index] = grad if found[index] is None else found[index] + grad  # It was passed twice.
        return found

    return pull


def _is_wrapped(argument: Any, returned: Any) -> bool:
    """Whether the gradient of a lone argument has come in a tuple of its own."""
    if not (isinstance(returned, tuple) and len(returned) == 1):
        return False
    return not isinstance(argument, tuple | list) or isinstance(returned[0], tuple | list)


def _members(nest: Any) -> Mapping[Any, Any] | None:
    if isinstance(nest, tuple | list):
        return dict(enumerate(nest))
    if isinstance(nest, Mapping):
        return nest
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _pairs(label: str, argument: Any, grad: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of an argument with its gradient, unless that is None."""
    if grad is None and label != "args":
        return
    if (members := _members(argument)) is None:
        yield label, argument, grad
        return
    grads = _members(grad)
    if grads is None or grads.keys() != members.keys():
        found = type_name(grad) + ("" if grads is None else f" with the entries {list(grads)}")
        raise InvalidValueError(
            f"backward must return a gradient or None for each entry of {label}, which has {list(members)}. "
            f"It returned {found}."
        )
    for key, member in members.items():
        yield from _pairs(f"{label}[{key!r}]", member, grads[key])


def _checked(backend: Backend, label: str, argument: Tensor, grad: Any) -> Tensor:
    wanted = backend.tensors.describe(argument)
    if isinstance(grad, int | float | complex):
        grad = backend.tensors.from_numpy(np.array(grad), wanted.device)
    if not backend.tensors.owns(grad):
        raise InvalidTypeError(f"backward returned {type_name(grad)} for {label}, not a {backend.name} tensor or None.")
    info = backend.tensors.describe(grad)
    if info.shape != wanted.shape:
        raise InvalidValueError(
            f"backward returned a gradient of shape {info.shape} for {label}, which has shape {wanted.shape}."
        )
    if info.dtype in PART_TYPE and wanted.dtype not in PART_TYPE:
        raise InvalidTypeError(f"backward returned a complex gradient for {label}, which is real. Take its real part.")
    return grad
