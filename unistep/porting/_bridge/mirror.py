"""Keeps a bridged module equal to the copy of its weights that a layer of the calling framework holds.

With the copy as an input of the bridged operation, the caller's own autodiff, optimizer, loss scale, clip and
checkpoints all reach the module, and none has to know of it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._capabilities import attributes
from unistep.backends._constraints import has_constraint
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._registered import TWIN_PREFIX, BridgedModule, with_layouts
from unistep.backends._tensors import Tensor
from unistep.porting._bridge import memory, sides
from unistep.porting._bridge.crossing import Callee, cross


class Mirror:
    """What a backend's `BridgedLayer` calls. The layer owns the twins, and passes them in the order of `names`."""

    def __init__(self, callee: Callee, caller: Backend) -> None:
        backend, module = callee.backend, callee.function
        if not (backend.has_autodiff and backend.is_module(module)) or callee.backward is not None:
            raise InvalidTypeError(
                f"as_layer needs a framework's module and no backward function, but fn is {type_name(module)}"
                f"{' and has one' if callee.backward else ''}. Pass a function its weights as arguments instead."
            )
        self._callee, self._caller = callee, caller
        self._require_plain_weights()
        self.names: list[str] = []
        for info in self._state():
            # The frameworks give a meaning to dots and slashes. The prefix keeps clear of a layer's attributes.
            name = TWIN_PREFIX + re.sub(r"\W", "_", info.name)
            while name in self.names:
                name += "_"
            self.names.append(name)

    def _require_plain_weights(self) -> None:
        """The caller's optimizer sees only the twins, and so not what the module's own weights ask of it."""
        backend, read = self._callee.backend, attributes.reader(self._callee.backend)
        if has_constraint(backend, self._callee.function):
            raise UnsupportedError(
                f"A weight of the module has a constraint, which training in {self._caller.name} would not apply. "
                "Remove the constraint, or freeze the weight."
            )
        for info in self._state():
            if info.trainable and read(info.name, info.weight) != attributes.NO_ATTRIBUTES:
                raise UnsupportedError(
                    f"Weight {info.name!r} has a learning_rate, a regularizer or need_clip=False, which training in "
                    f"{self._caller.name} would not apply. Remove it and use a Group, or freeze the weight."
                )

    def _state(self) -> list[WeightInfo]:
        """Found afresh each time, since a module may replace a tensor."""
        backend, module = self._callee.backend, self._callee.function
        buffers = backend.buffers(module).items()
        return [*backend.weights(module), *(WeightInfo(*each, trainable=False, from_layer=True) for each in buffers)]

    def bridged(self) -> BridgedModule:
        backend, module = self._callee.backend, self._callee.function
        state = with_layouts(backend, module, self._checked_state())
        return BridgedModule(backend, module, dict(zip(self.names, state, strict=True)))

    def _checked_state(self) -> list[WeightInfo]:
        if len(state := self._state()) != len(self.names):
            raise InvalidValueError(
                f"The bridged module had {len(self.names)} weights and buffers when its layer was made, and has "
                f"{len(state)} now. Build the module by calling it once, and then call as_layer."
            )
        return state

    def twins(self) -> list[tuple[str, Tensor, bool]]:
        """For each weight and buffer: a name, its value as the caller's tensor, and whether it trains."""
        backend, found = self._callee.backend, []
        for name, info in zip(self.names, self._state(), strict=True):
            dtype = memory.checked(backend, info.weight, f"Weight {info.name!r}").dtype
            value = memory.from_host(self._caller, memory.on_host(backend, info.weight), dtype, "")
            found.append((name, value, info.trainable))
        return found

    def write(self, twins: Sequence[Tensor]) -> list[WeightInfo]:
        state = self._checked_state()
        for twin, info in zip(twins, state, strict=True):
            _follow(self._callee.backend, info.weight, self._caller, twin)
        return state

    def call(self, twins: Sequence[Tensor], training: bool, args: Any, kwargs: Any) -> Any:
        return sides.side(self._caller).uncompiled(functools.partial(self._call, twins, training, args, kwargs))

    def _call(self, twins: Sequence[Tensor], training: bool, args: Any, kwargs: Any) -> Any:
        backend, module, caller = self._callee.backend, self._callee.function, self._caller
        found = sides.find_caller(backend, (args, kwargs))
        if found.has_autodiff and found not in (caller, backend):
            raise InvalidTypeError(f"This layer was made for {caller.name}, but is given a {found.name} tensor.")
        sides.require_eager(caller)
        state = self.write(twins)
        pairs = [(twin, info.weight) for twin, info in zip(twins, state, strict=True) if info.trainable]
        device = backend.tensors.describe(state[0].weight).device if state else "cpu"
        with (
            backend.penalties([module], True) as penalties,
            (backend.training if training else backend.predicting)(module) as function,
        ):
            result = cross(self._callee._replace(function=function, device=device), caller, args, kwargs, pairs)
        if penalties and training:
            raise UnsupportedError(
                f"The bridged module has regularizers or add_loss terms, which cannot reach a loss in {caller.name}. "
                "Remove them, and use Group(..., weight_decay=...) or return the terms as results."
            )
        for twin, info in zip(twins, self._checked_state(), strict=True):
            if not info.trainable:  # Such as BatchNorm's averages.
                _follow(caller, twin, backend, info.weight)
        return result


def _follow(backend: Backend, target: Tensor, source_backend: Backend, source: Tensor) -> None:
    """Give `target` the value of `source`. A needless write would spoil the graph of an earlier call."""
    array = memory.on_host(source_backend, source)
    if not memory.same(memory.on_host(backend, target), array):
        tensors, info = backend.tensors, backend.tensors.describe(target)
        with tensors.evaluating(info.device):
            tensors.assign(target, memory.from_host(backend, array, info.dtype, info.device))
