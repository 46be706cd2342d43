"""JAX's primitives, eager or under a transformation, as a `LossReader` takes them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from unistep.backends import _op_roles as roles
from unistep.backends._jax.tensors import value_of
from unistep.backends._loss_terms import MEAN, LossReader
from unistep.backends._tensors import Tensor

_FEW_OPERATIONS = 4
_CONTROL_FLOW = ("scan", "while", "cond", "remat2", "checkpoint")
# It is part of the key of jit's cache, whose hits would not reach the trace.
_IS_WATCHED = jax.make_user_context(False)


class Reader(LossReader):
    sees_graphs = True

    def __init__(self, arguments: Iterable[Any], weights: Callable[[], Sequence[Tensor]]) -> None:
        super().__init__(arguments, weights)
        self._weights = {id(value): value for value in map(value_of, weights())}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _IS_WATCHED(True), core.take_current_trace() as parent, core.set_current_trace(_Watching(parent, self)):
            yield

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, jax.Array)

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights

    def has_gradient(self, tensor: Tensor) -> bool:
        return hasattr(type(tensor), "tangent")

    def called(self, name: str, args: Sequence[Any], params: dict[str, Any], result: Any) -> None:
        role = roles.of({"max": "maximum", "min": "minimum"}.get(name, name))[0]
        self.note(role, args[1:] if role == roles.CHOOSE else args, result, params.get("axes"))


class _Watching(jax.core.Trace):  # type: ignore[misc]
    """It has no tracers of its own, and hands everything on to the trace that was current before it."""

    def __init__(self, parent: Any, reader: Reader) -> None:
        super().__init__()
        self._parent, self._reader, self.requires_low = parent, reader, parent.requires_low

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        inner: Any = params["jaxpr"] if primitive.name == "jit" else None
        is_mean = inner is not None and params["name"] == "_mean" and len(args) == 1
        if inner is not None and not is_mean and _may_matter(inner):
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(inner)(*args)
        with core.set_current_trace(self._parent):
            results = self._parent.process_primitive(primitive, args, params)
        if is_mean:
            axes = next((step.params["axes"] for step in inner.eqns if "axes" in step.params), None)
            self._reader.note(MEAN, args, results[0], axes)
        elif primitive.name in _CONTROL_FLOW:
            for result in results:
                if self._reader.is_tensor(result) and not result.ndim:
                    self._reader.note_irregular(result)
        elif self._reader.is_tensor(result := results[0] if inner is not None and len(results) == 1 else results):
            self._reader.called(primitive.name, args, params, result)
        return results

    def __eq__(self, other: object) -> bool:
        """Flax lets a variable change only under the trace that it belongs to, and this one stands for its parent."""
        return other is self or other is self._parent

    __hash__ = object.__hash__

    def __getattribute__(self, name: str) -> Any:
        if name == "process_primitive" or not name.startswith(("process_", "stage_value", "cur_qdd")):
            return super().__getattribute__(name)
        return getattr(self._parent, name)


def _may_matter(jaxpr: Any) -> bool:
    """Whether to look into a jitted function: one that gives a scalar, or one as small as most of `jax.numpy`'s."""
    gives_scalar = any(not getattr(result, "ndim", 1) and "key" not in str(result.dtype) for result in jaxpr.out_avals)
    return gives_scalar or len(jaxpr.eqns) <= _FEW_OPERATIONS
