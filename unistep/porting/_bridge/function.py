"""`bridge`, and the callable that it gives."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from unistep import _networks
from unistep._utils import checks, trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, some, type_name, warn
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._tensors import Tensor
from unistep.porting._bridge import sides
from unistep.porting._bridge.crossing import Callee, cross
from unistep.porting._bridge.mirror import Mirror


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
    callee = sides.named("backend", origin if backend is None else backend)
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
        self._has_crossed = False
        self._home: list[Tensor] | None = None  # A weight, if it has any, on whose device the function runs.

    def __repr__(self) -> str:
        function = self._callee.function
        return (
            f"bridge({getattr(function, '__name__', type(function).__name__)}, backend={self._callee.backend.name!r})"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # MindSpore's compiler stops in this call and quotes its line, so the comment there is for the user.
        caller = sides.find_caller(self._callee.backend, (args, kwargs))  # A bridge runs eagerly, not under jit.
        if caller is self._callee.backend and self._callee.backward is None and not self._callee.copy:
            return self._callee.function(*args, **kwargs)
        return sides.side(caller).uncompiled(functools.partial(self._cross, caller, args, kwargs))

    def _cross(self, caller: Backend, args: Any, kwargs: Any) -> Any:
        backend, function = self._callee.backend, self._callee.function
        if self._home is None:
            self._home = [info.weight for info in _weights(backend, _in_sight(function))[:1]]
        device = backend.tensors.describe(self._home[0]).device if self._home else "cpu"
        result = cross(self._callee._replace(device=device), caller, args, kwargs)
        if not self._has_crossed and caller.has_autodiff:
            self._has_crossed = True
            # After the call, in which a module may have made its weights.
            things = _in_sight(function) | ({} if caller is backend else {"args": args, **kwargs})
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
        caller = sides.named("backend", backend)
        return caller.part("bridge_layer", "hold a bridged module as a layer").BridgedLayer(
            Mirror(self._callee, caller)
        )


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


def _in_sight(function: Any) -> dict[str, Any]:
    """A function, and what it can be seen to use: its object's attributes, and the outer variables that it names."""
    if isinstance(function, functools.partial):
        return _in_sight(function.func) | {"args": function.args} | function.keywords
    found, holder = {"fn": function}, _networks.root(function)
    if _registry.name_of(holder) is None:
        found |= getattr(holder, "__dict__", {})
    if inspect.isfunction(inner := inspect.unwrap(getattr(function, "__func__", function))):
        with contextlib.suppress(ValueError):  # An outer variable has no value yet.
            outer = inspect.getclosurevars(inner)
            found |= {**outer.globals, **outer.nonlocals}
    return found
