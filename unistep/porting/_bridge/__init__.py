"""`bridge`: makes a function or a module of one framework differentiable inside another."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from unistep import _networks
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, type_name, warn
from unistep.backends import _registry
from unistep.backends._capabilities import attributes
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.weights import BRIDGED_PREFIX, BridgedModule, with_layouts
from unistep.porting._bridge import transfer
from unistep.porting._bridge.call import Callee, call_across


def bridge(
    fn: Callable[..., Any],
    backend: str | None = None,
    *,
    backward: Callable[..., Any] | None = None,
    copy: bool = False,
) -> Bridge:
    """Make a function from one framework differentiable inside any other.

    The result takes and gives the tensors of whichever framework calls it.

    Args:
        fn: A function or a module. It runs once per call.
        backend: The framework that `fn` is written in. A module, or a method of one, shows it by itself.
        backward: `backward(grad, output, *args, **kwargs)` gives a gradient or None for each positional argument.
            It stands in for autodiff, which NumPy lacks.
        copy: Give `fn` copies of its arguments, which it may write to or keep.
    """
    if not callable(fn) or isinstance(fn, type):
        found = f"the class {fn.__name__}" if isinstance(fn, type) else type_name(fn)
        raise InvalidTypeError(f"fn must be a function or a module, not {found}.")
    if backward is not None and not callable(backward):
        raise InvalidTypeError(f"backward must be a function, not {type_name(backward)}.")
    origin = _registry.name_of(_networks.root(fn))
    if origin is not None and not _registry.load(origin).is_module(_networks.root(fn)):
        origin = None
    if backend is None and origin is None:
        raise InvalidValueError("Say which framework fn is written in, as in bridge(fn, backend='torch').")
    callee = transfer.backend_named("backend", origin if backend is None else backend)
    if origin not in (None, callee.name):
        raise InvalidValueError(
            f"fn is a {origin} module, but backend={backend!r}. backend names the framework that fn is written in; "
            "the calling one is found from the arguments."
        )
    return Bridge(Callee(fn, callee, backward, checks.flag("copy", copy)))


class Bridge:
    """A function that any framework can call and differentiate. `bridge` makes one."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self._has_been_called = False
        self._device_weight: list[Tensor] | None = None  # The function runs on the device of its first weight.

    def __repr__(self) -> str:
        function, backend = self._callee.function, self._callee.backend
        return f"bridge({getattr(function, '__name__', type(function).__name__)}, backend={backend.name!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # MindSpore's compiler stops in this call and quotes its line, so the comment there is for the user.
        caller = transfer.find_caller(self._callee.backend, (args, kwargs))  # A bridge runs eagerly, not under jit.
        if caller is self._callee.backend and self._callee.backward is None and not self._callee.copy:
            return self._callee.function(*args, **kwargs)
        return transfer.support(caller).uncompiled(functools.partial(self._call_across, caller, args, kwargs))

    def _call_across(self, caller: Backend, args: Any, kwargs: Any) -> Any:
        backend, function = self._callee.backend, self._callee.function
        if self._device_weight is None:
            self._device_weight = [info.weight for info in _weights(backend, _reachable(function))[:1]]
        device = backend.tensors.describe(self._device_weight[0]).device if self._device_weight else "cpu"
        result = call_across(self._callee._replace(device=device), caller, args, kwargs)
        if not self._has_been_called and caller.has_autodiff:
            self._has_been_called = True
            # After the call, in which a module may have made its weights.
            things = _reachable(function) | ({} if caller is backend else {"args": args, **kwargs})
            if names := [info.name for info in _weights(backend, things) if info.trainable]:
                warn(
                    f"The bridged function has trainable {backend.name} weights ({some(names)}), which get no "
                    f"gradients through it. To train them, use bridge(module).as_layer({caller.name!r}), or pass "
                    f"them as arguments from {caller.name}. If they are meant to stay as they are, freeze them."
                )
        return result

    def as_layer(self, backend: str) -> Module:
        """The bridged module as a layer of another framework, which holds a copy of its weights and trains them.

        From then on the layer's values count: each call writes them to the module, as does `layer.write_back()`.
        """
        caller = transfer.backend_named("backend", backend)
        if (make_layer := transfer.support(caller).as_layer) is None:
            raise UnsupportedError(f"The {caller.name} backend cannot hold a bridged module as a layer.")
        return make_layer(_Mirror(self._callee, caller))


class _Mirror:
    """The `ModuleMirror` of `Bridge.as_layer`.

    The layer's copies of the weights are inputs of the bridged operation. So the caller's autodiff, optimizer, loss
    scale, clip and checkpoints all work on the module, with no code for bridges in any of them.
    """

    def __init__(self, callee: Callee, caller: Backend) -> None:
        backend, module = callee.backend, callee.function
        if not (backend.has_autodiff and backend.is_module(module)) or callee.backward is not None:
            raise InvalidTypeError(
                f"as_layer needs a framework's module and no backward function, but fn is {type_name(module)}"
                f"{' and has one' if callee.backward else ''}. Pass a function its weights as arguments instead."
            )
        self._callee, self._caller = callee, caller
        # The caller's optimizer sees only the copies, which have no constraints and no per-weight settings.
        if _networks.has_constraint(backend, module):
            raise UnsupportedError(
                f"A weight of the module has a constraint, which training in {caller.name} would not apply. "
                "Remove the constraint, or freeze the weight."
            )
        self.names: list[str] = []
        for info in self._state():
            if info.trainable and attributes.reader(backend)(info.name, info.weight) != attributes.NO_ATTRIBUTES:
                raise UnsupportedError(
                    f"Weight {info.name!r} has a learning_rate, a regularizer or need_clip=False, which training in "
                    f"{caller.name} would not apply. Remove it and use a Group, or freeze the weight."
                )
            # The frameworks give a meaning to dots and slashes. The prefix keeps clear of a layer's attributes.
            name = BRIDGED_PREFIX + re.sub(r"\W", "_", info.name)
            while name in self.names:
                name += "_"
            self.names.append(name)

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

    def copies(self) -> list[tuple[str, Tensor, bool]]:
        backend, found = self._callee.backend, []
        for name, info in zip(self.names, self._state(), strict=True):
            dtype = transfer.describe(backend, info.weight, f"Weight {info.name!r}").dtype
            value = transfer.from_host(self._caller, transfer.to_host(backend, info.weight), dtype, "")
            found.append((name, value, info.trainable))
        return found

    def write(self, copies: Sequence[Tensor]) -> list[WeightInfo]:
        state = self._checked_state()
        for copy, info in zip(copies, state, strict=True):
            _sync(self._callee.backend, info.weight, self._caller, copy)
        return state

    def call(self, copies: Sequence[Tensor], training: bool, args: Any, kwargs: Any) -> Any:
        return transfer.support(self._caller).uncompiled(functools.partial(self._call, copies, training, args, kwargs))

    def _call(self, copies: Sequence[Tensor], training: bool, args: Any, kwargs: Any) -> Any:
        backend, module, caller = self._callee.backend, self._callee.function, self._caller
        found = transfer.find_caller(backend, (args, kwargs))
        if found.has_autodiff and found not in (caller, backend):
            raise InvalidTypeError(f"This layer was made for {caller.name}, but is given a {found.name} tensor.")
        transfer.require_eager(caller)
        state = self.write(copies)
        pairs = [(copy, info.weight) for copy, info in zip(copies, state, strict=True) if info.trainable]
        device = backend.tensors.describe(state[0].weight).device if state else "cpu"
        with (
            backend.penalties([module], True) as penalties,
            (backend.training if training else backend.predicting)(module) as function,
        ):
            result = call_across(self._callee._replace(function=function, device=device), caller, args, kwargs, pairs)
        if penalties and training:
            raise UnsupportedError(
                f"The bridged module has regularizers or add_loss terms, which cannot reach a loss in {caller.name}. "
                "Remove them, and use Group(..., weight_decay=...) or return the terms as results."
            )
        for copy, info in zip(copies, self._checked_state(), strict=True):
            if not info.trainable:  # Such as BatchNorm's averages.
                _sync(caller, copy, backend, info.weight)
        return result


def _sync(backend: Backend, target: Tensor, source_backend: Backend, source: Tensor) -> None:
    """Give `target` the value of `source`. A needless write would invalidate earlier calls' graphs."""
    array = transfer.to_host(source_backend, source)
    if not transfer.equal(transfer.to_host(backend, target), array):
        tensors, info = backend.tensors, backend.tensors.describe(target)
        with tensors.evaluating(info.device):
            tensors.assign(target, transfer.from_host(backend, array, info.dtype, info.device))


def _weights(backend: Backend, things: dict[str, Any]) -> list[WeightInfo]:
    """The weights of a framework among some things, and in the modules among them."""
    found: list[WeightInfo] = []
    for label, thing in things.items():
        try:
            leaves = trees.leaves(thing)
        except RecursionError:  # An outer variable may contain itself.
            continue
        for leaf in leaves:
            if backend.is_module(module := _networks.root(leaf)):
                found += (info._replace(name=f"{label}.{info.name}") for info in backend.weights(module))
            elif backend.is_trainable(leaf):
                found.append(WeightInfo(label, leaf))
    return found


def _reachable(function: Any) -> dict[str, Any]:
    """A function and what it visibly uses: its object's attributes, and the outer variables that it names."""
    if isinstance(function, functools.partial):
        return _reachable(function.func) | {"args": function.args} | function.keywords
    found, holder = {"fn": function}, _networks.root(function)
    if _registry.name_of(holder) is None:
        found |= getattr(holder, "__dict__", {})
    if inspect.isfunction(inner := inspect.unwrap(getattr(function, "__func__", function))):
        with contextlib.suppress(ValueError):  # An outer variable has no value yet.
            outer = inspect.getclosurevars(inner)
            found |= {**outer.globals, **outer.nonlocals}
    return found
