"""Reports JAX's primitives to the loss analysis, eagerly or under a transformation, through a custom trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from unistep.backends._capabilities.loss_ops import MEAN, LossAnalyzer
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax.tensors import value_of
from unistep.backends._shared import op_roles as roles

_FEW_OPERATIONS = 4
_CONTROL_FLOW = ("scan", "while", "cond", "remat2", "checkpoint")
# This becomes part of jit's cache key. Otherwise a cache hit would bypass the trace.
_IS_INTERCEPTED = jax.make_user_context(False)


class JaxLossAnalyzer(LossAnalyzer):
    works_while_tracing = True

    def __init__(self, arguments: Iterable[Any], weights: Callable[[], Sequence[Tensor]]) -> None:
        super().__init__(arguments, weights)
        self._weights = {id(value): value for value in map(value_of, weights())}

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with (
            _IS_INTERCEPTED(True),
            core.take_current_trace() as parent,
            core.set_current_trace(_InterceptingTrace(parent, self)),
        ):
            yield

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, jax.Array)

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights

    def has_gradient(self, tensor: Tensor) -> bool:
        return hasattr(type(tensor), "tangent")


class _InterceptingTrace(jax.core.Trace):  # type: ignore[misc]
    """Has no tracers of its own. It reports each primitive, and delegates to the trace that was current before it."""

    def __init__(self, parent: Any, analyzer: JaxLossAnalyzer) -> None:
        super().__init__()
        self._parent, self._analyzer, self.requires_low = parent, analyzer, parent.requires_low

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
            self._analyzer.record(MEAN, args, results[0], axes)
        elif primitive.name in _CONTROL_FLOW:
            for result in results:
                if self._analyzer.is_tensor(result) and not result.ndim:
                    self._analyzer.record_nonlinear(result)
        elif self._analyzer.is_tensor(result := results[0] if inner is not None and len(results) == 1 else results):
            role = roles.of(roles.ELEMENTWISE.get(primitive.name, primitive.name))[0]
            self._analyzer.record(role, args[1:] if role == roles.CHOOSE else args, result, params.get("axes"))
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
