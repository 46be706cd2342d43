"""One call across a bridge: its forward pass, and its backward pass by autodiff or by the user's function."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._capabilities.bridge import Pullback
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Tensor, TensorInfo
from unistep.porting._bridge import transfer

# How the frameworks refuse a write to an argument.
_REFUSED_WRITE = re.compile(r"(?i)leaf (variable|tensor).*in-?place|modify tensor id of input|is read-only")
_WRITES = (
    "The bridged function writes to one of its arguments, which a bridge cannot pass back to the caller. "
    "Use bridge(..., copy=True) to give it copies to write to, and return whatever the caller needs."
)


class Callee(NamedTuple):
    """The function that is bridged, with its options."""

    function: Callable[..., Any]
    backend: Backend
    backward: Callable[..., Any] | None
    copy: bool
    device: str = "cpu"


class _Argument(NamedTuple):
    original: Tensor
    backend: Backend
    info: TensorInfo
    wanted: bool  # Whether the caller may ask for its gradient.


def call_across(
    callee: Callee, caller: Backend, args: Any, kwargs: Any, mirrored: Sequence[tuple[Tensor, Tensor]] = ()
) -> Any:
    """Call the function as one differentiable operation of `caller`.

    `mirrored` pairs each weight that a bridged layer holds with the callee's weight of which it is a copy.
    """
    transfer.require_eager(caller)
    transfer.require_eager(callee.backend)
    # The tensors that must cross, each once. The callee's own are passed as they are.
    arguments = {
        id(leaf): _argument(backend, caller, leaf, "An argument")
        for leaf in trees.leaves((args, kwargs))
        if (backend := transfer.backend_of(leaf)) and (backend is caller or backend is not callee.backend)
    }
    described = [(_argument(caller, caller, copy, "A weight"), weight) for copy, weight in mirrored]
    weights = [(copy, weight) for copy, weight in described if copy.wanted]
    sources = [*(argument for argument in arguments.values() if argument.wanted), *(copy for copy, _ in weights)]

    converted, unwritten, unchanged = _convert(callee, arguments, recording=bool(sources))
    call = _Forward(callee, args, kwargs, converted, [key for key, argument in arguments.items() if argument.wanted])
    pullback = call.run([weight for _, weight in weights])
    if not all(test() for test in unwritten):
        raise InvalidValueError(_WRITES)

    known = (*arguments.values(), *(copy for copy, _ in described))
    device = next((argument.info.device for argument in known if argument.backend is caller), "")
    results = trees.leaves(call.output)
    for place, (tensor, info) in call.tensors.items():
        # Always a copy: the function may keep its result, for its backward pass or as a weight or a work buffer.
        results[place] = transfer.from_host(caller, transfer.to_host(callee.backend, tensor), info.dtype, device)
    if sources and call.floats:
        infos = [call.tensors[place][1] for place in call.floats]
        backward = _in_callers_tensors(pullback, callee, caller, infos, [source.info for source in sources], unchanged)
        inputs, outputs = [source.original for source in sources], [results[place] for place in call.floats]
        for place, linked in zip(call.floats, transfer.support(caller).attach(inputs, outputs, backward), strict=True):
            results[place] = linked
    return trees.with_leaves(call.output, results)


def _argument(backend: Backend, caller: Backend, tensor: Tensor, label: str) -> _Argument:
    info = transfer.describe(backend, tensor, label)
    wanted = backend is caller and info.dtype in ITEM_SIZE and transfer.support(caller).wants_gradient(tensor)
    return _Argument(tensor, backend, info, wanted)


def _convert(
    callee: Callee, arguments: dict[int, _Argument], recording: bool
) -> tuple[dict[int, Tensor], list[Callable[[], bool]], list[Callable[[], bool]]]:
    """The callee's tensors, checks that the callee has not modified them, and checks that the caller has not."""
    converted, unwritten, unchanged = {}, [], []
    for key, (tensor, backend, info, _) in arguments.items():
        array = transfer.to_host(backend, tensor)
        if callee.copy:
            converted[key] = transfer.from_host(callee.backend, array, info.dtype, callee.device)
            continue
        if recording:
            # The backward pass will read this memory. Copy it, unless a write to it can be detected.
            if test := transfer.support(backend).watch(tensor):
                unchanged.append(test)
            else:
                array = array.copy()
        converted[key] = transfer.share(callee.backend, array, info.dtype, callee.device)
        unwritten.append(transfer.watch_copy(callee.backend, converted[key], array))
    return converted, unwritten, unchanged


class _Forward:
    """The callee's side of a forward pass."""

    def __init__(self, callee: Callee, args: Any, kwargs: Any, converted: dict[int, Tensor], wanted: list[int]) -> None:
        self._callee, self._given, self._converted, self._wanted = callee, (args, kwargs), converted, wanted
        self.output: Any = None
        self.tensors: dict[int, tuple[Tensor, TensorInfo]] = {}  # By their place among the output's leaves.
        self.floats: list[int] = []

    def run(self, weights: Sequence[Tensor]) -> Pullback:
        callee, inputs = self._callee, [self._converted[key] for key in self._wanted]
        if callee.backward is None:
            return transfer.support(callee.backend).record(self._forward, inputs, weights)
        transfer.support(callee.backend).record(self._forward, [], [])
        if not inputs:
            return lambda grads: []
        args, kwargs = self._with(self._converted)
        return _custom_pullback(callee.backend, callee.backward, args, kwargs, inputs, self.output, self.floats)

    def _with(self, converted: dict[int, Tensor]) -> Any:
        return trees.map_leaves(lambda leaf: converted.get(id(leaf), leaf), self._given)

    def _forward(self) -> list[Tensor]:
        callee, converted = self._callee, self._converted
        if callee.copy:
            # What is being differentiated, or is kept for a backward function, must itself stay as it is.
            kept = converted if callee.backward and self._wanted else self._wanted
            converted = converted | {key: callee.backend.tensors.copy(converted[key]) for key in kept}
        args, kwargs = self._with(converted)
        try:
            output = callee.function(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if not callee.copy and _REFUSED_WRITE.search(str(error)):
                raise InvalidValueError(f"{_WRITES} {callee.backend.name} said: {error}") from error
            raise
        self.output = trees.map_leaves(self._result, output)
        for place, leaf in enumerate(trees.leaves(self.output)):
            if callee.backend.tensors.owns(leaf):
                self.tensors[place] = leaf, transfer.describe(callee.backend, leaf, "A result")
        self.floats = [place for place, (_, info) in self.tensors.items() if info.dtype in ITEM_SIZE]
        return [self.tensors[place][0] for place in self.floats]

    def _result(self, leaf: Any) -> Any:
        backend = self._callee.backend
        if isinstance(leaf, float) and self._callee.backward:
            return backend.tensors.from_numpy(np.array(leaf), self._callee.device)  # It has a gradient too.
        if leaf is None or backend.tensors.owns(leaf) or isinstance(leaf, numbers.Number | np.generic | str | bytes):
            return leaf
        raise InvalidTypeError(
            f"The bridged function returned {type_name(leaf)}. With backend={backend.name!r} it must return that "
            "framework's tensors, numbers, strings or None, alone or in tuples, lists, dicts or dataclasses."
        )


def _in_callers_tensors(
    pullback: Pullback,
    callee: Callee,
    caller: Backend,
    outputs: list[TensorInfo],
    inputs: list[TensorInfo],
    unchanged: list[Callable[[], bool]],
) -> Pullback:
    """The result must not refer to the caller's tensors, which will refer to it and so form a cycle."""
    backend, device = callee.backend, callee.device

    def backward(grads: Gradients) -> Gradients:
        transfer.require_eager(caller)
        if all(grad is None for grad in grads):
            return [None] * len(inputs)
        if not all(test() for test in unchanged):
            raise UnsupportedError(
                "An argument of a bridged function was changed in place between the call and its backward pass, "
                "which may read the same memory. Change it afterwards, or use bridge(..., copy=True)."
            )
        shared = [
            None if grad is None else transfer.share(backend, transfer.to_host(caller, grad), info.dtype, device)
            for grad, info in zip(grads, outputs, strict=True)
        ]
        # Copies, since two gradients can be one buffer and the caller will add to each in place.
        return [
            None if grad is None else transfer.from_host(caller, transfer.to_host(backend, grad), to.dtype, to.device)
            for grad, to in zip(pullback(shared), inputs, strict=True)
        ]

    return backward


def _custom_pullback(
    backend: Backend,
    backward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: Sequence[Tensor],
    output: Any,
    floats: Sequence[int],
) -> Pullback:
    """The user's `backward` as a pullback, with checks on what it returns.

    `inputs` are the arguments that need gradients. `floats` are the indices of the output's floating-point leaves.
    """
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
            given[place] = transfer.from_host(backend, np.zeros(info.shape), info.dtype, info.device) if zeros else grad
        returned = backward(trees.with_leaves(output, given), output, *args, **kwargs)
        if len(args) == 1 and not _is_wrapped(args[0], returned):
            returned = (returned,)
        found: Gradients = [None] * len(inputs)
        for label, argument, grad in _pairs("args", args, returned):
            if (index := places.get(id(argument))) is not None:
                grad = _checked_gradient(backend, label, argument, grad)
                found[index] = grad if found[index] is None else found[index] + grad  # It was passed twice.
        return found

    return pull


def _is_wrapped(argument: Any, returned: Any) -> bool:
    """Whether the gradient of a lone argument has come in a tuple of its own."""
    is_single = isinstance(returned, tuple) and len(returned) == 1
    return is_single and (not isinstance(argument, tuple | list) or isinstance(returned[0], tuple | list))


def _members(tree: Any) -> Mapping[Any, Any] | None:
    """A container's items. Those of a named tuple go by position, so that a plain tuple can hold its gradients."""
    return dict(enumerate(tree)) if isinstance(tree, tuple) else trees.children(tree)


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


def _checked_gradient(backend: Backend, label: str, argument: Tensor, grad: Any) -> Tensor:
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
