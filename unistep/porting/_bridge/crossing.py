"""One call across a bridge, and its backward pass."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._bridging import Pullback
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._tensors import ITEM_SIZE, Tensor, TensorInfo
from unistep.porting._bridge import by_hand, memory
from unistep.porting._bridge.sides import owner, require_eager, side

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


def cross(
    callee: Callee, caller: Backend, args: Any, kwargs: Any, mirrored: Sequence[tuple[Tensor, Tensor]] = ()
) -> Any:
    """Call the function. `mirrored` pairs weights of the caller with those of the callee that they stand for."""
    require_eager(caller)
    require_eager(callee.backend)
    arguments = _arguments(callee.backend, caller, (args, kwargs))
    described = [(_argument(caller, caller, twin, "A weight"), weight) for twin, weight in mirrored]
    weights = [(twin, weight) for twin, weight in described if twin.wanted]
    sources = [*(argument for argument in arguments.values() if argument.wanted), *(twin for twin, _ in weights)]

    handed, unwritten, unchanged = _hand_over(callee, arguments, recording=bool(sources))
    call = _Call(callee, args, kwargs, handed, [key for key, argument in arguments.items() if argument.wanted])
    pullback = call.run([weight for _, weight in weights])
    if not all(test() for test in unwritten):
        raise InvalidValueError(_WRITES)

    known = (*arguments.values(), *(twin for twin, _ in described))
    device = next((argument.info.device for argument in known if argument.backend is caller), "")
    results = trees.leaves(call.output)
    for place, (tensor, info) in call.tensors.items():
        # Always a copy: the function may keep its result, for its backward pass or as a weight or a work buffer.
        results[place] = memory.from_host(caller, memory.on_host(callee.backend, tensor), info.dtype, device)
    if sources and call.floats:
        infos = [call.tensors[place][1] for place in call.floats]
        backward = _Backward(callee, caller, pullback, infos, [source.info for source in sources], unchanged)
        inputs, outputs = [source.original for source in sources], [results[place] for place in call.floats]
        for place, linked in zip(call.floats, side(caller).attach(inputs, outputs, backward), strict=True):
            results[place] = linked
    return trees.with_leaves(call.output, results)


def _arguments(callee: Backend, caller: Backend, nest: Any) -> dict[int, _Argument]:
    """The tensors that must cross, each once, by identity. The callee's own are passed as they are."""
    return {
        id(leaf): _argument(backend, caller, leaf, "An argument")
        for leaf in trees.leaves(nest)
        if (backend := owner(leaf)) and (backend is caller or backend is not callee)
    }


def _argument(backend: Backend, caller: Backend, tensor: Tensor, label: str) -> _Argument:
    info = memory.checked(backend, tensor, label)
    wanted = backend is caller and info.dtype in ITEM_SIZE and side(caller).wants_gradient(tensor)
    return _Argument(tensor, backend, info, wanted)


def _hand_over(
    callee: Callee, arguments: dict[int, _Argument], recording: bool
) -> tuple[dict[int, Tensor], list[Callable[[], bool]], list[Callable[[], bool]]]:
    """The callee's tensors, tests that it has not written to them, and tests that the caller has not."""
    handed, unwritten, unchanged = {}, [], []
    for key, (tensor, lender, info, _) in arguments.items():
        array = memory.on_host(lender, tensor)
        if callee.copy:
            handed[key] = memory.from_host(callee.backend, array, info.dtype, callee.device)
            continue
        if recording:
            # The backward pass will read this memory, so a write until then must be either seen or harmless.
            if test := side(lender).watch(tensor):
                unchanged.append(test)
            else:
                array = array.copy()
        handed[key] = memory.lend(callee.backend, array, info.dtype, callee.device)
        unwritten.append(memory.watch_copy(callee.backend, handed[key], array))
    return handed, unwritten, unchanged


class _Call:
    """The callee's side of a forward pass."""

    def __init__(self, callee: Callee, args: Any, kwargs: Any, handed: dict[int, Tensor], wanted: list[int]) -> None:
        self._callee, self._given, self._handed, self._wanted = callee, (args, kwargs), handed, wanted
        self.output: Any = None
        self.tensors: dict[int, tuple[Tensor, TensorInfo]] = {}  # By their place among the output's leaves.
        self.floats: list[int] = []

    def run(self, weights: Sequence[Tensor]) -> Pullback:
        callee, inputs = self._callee, [self._handed[key] for key in self._wanted]
        if callee.backward is None:
            return side(callee.backend).record(self._forward, inputs, weights)
        side(callee.backend).record(self._forward, [], [])
        if not inputs:
            return lambda grads: []
        args, kwargs = self._with(self._handed)
        return by_hand.pullback(callee.backend, callee.backward, args, kwargs, inputs, self.output, self.floats)

    def _with(self, handed: dict[int, Tensor]) -> Any:
        return trees.map_leaves(lambda leaf: handed.get(id(leaf), leaf), self._given)

    def _forward(self) -> list[Tensor]:
        callee, handed = self._callee, self._handed
        if callee.copy:
            # What is being differentiated, or is kept for a backward function, must itself stay as it is.
            kept = handed if callee.backward and self._wanted else self._wanted
            handed = handed | {key: callee.backend.tensors.copy(handed[key]) for key in kept}
        args, kwargs = self._with(handed)
        try:
            output = callee.function(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if not callee.copy and _REFUSED_WRITE.search(str(error)):
                raise InvalidValueError(f"{_WRITES} {callee.backend.name} said: {error}") from error
            raise
        self.output = trees.map_leaves(self._result, output)
        for place, leaf in enumerate(trees.leaves(self.output)):
            if callee.backend.tensors.owns(leaf):
                self.tensors[place] = leaf, memory.checked(callee.backend, leaf, "A result")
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


class _Backward:
    """The pullback in the caller's tensors. It holds none of those that it belongs to, which would be a cycle."""

    def __init__(
        self,
        callee: Callee,
        caller: Backend,
        pullback: Pullback,
        outputs: list[TensorInfo],
        inputs: list[TensorInfo],
        unchanged: list[Callable[[], bool]],
    ) -> None:
        self._callee, self._device, self._caller, self._pullback = callee.backend, callee.device, caller, pullback
        self._outputs, self._inputs, self._unchanged = outputs, inputs, unchanged

    def __call__(self, grads: Gradients) -> Gradients:
        callee, caller = self._callee, self._caller
        require_eager(caller)
        if all(grad is None for grad in grads):
            return [None] * len(self._inputs)
        if not all(test() for test in self._unchanged):
            raise UnsupportedError(
                "An argument of a bridged function was changed in place between the call and its backward pass, "
                "which may read the same memory. Change it afterwards, or use bridge(..., copy=True)."
            )
        lent = [
            None if grad is None else memory.lend(callee, memory.on_host(caller, grad), info.dtype, self._device)
            for grad, info in zip(grads, self._outputs, strict=True)
        ]
        # Copies, since two gradients can be one buffer and the caller will add to each in place.
        return [
            None if grad is None else memory.from_host(caller, memory.on_host(callee, grad), info.dtype, info.device)
            for grad, info in zip(self._pullback(lent), self._inputs, strict=True)
        ]
