"""One forward and one backward pass through a model that keeps its state in variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax.internals import held, is_frozen, is_variable
from unistep.backends._jax.lending import Parcel, lent, values_in
from unistep.backends._jax.reach import reach_of
from unistep.backends._jax.tensors import value_of


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    weights = list(problem.weights())
    targets = list(problem.inputs) or weights
    active = targets if problem.inputs else list(filter(_has_gradient, weights))
    reach = reach_of(problem.forward, weights)
    refuse_narrowing([*map(value_of, active), *map(held, reach.variables)])
    known = set(map(id, [*reach.variables, *reach.modules]))
    used: set[int] = set()

    def forward(values: list[Tensor]) -> tuple[Tensor, Parcel]:
        values = _noting_use(used)(values)
        with lent(reach, {} if problem.inputs else dict(zip(map(id, active), values, strict=True))) as changes:
            loss, aux = values_in(problem.split(problem.forward(*(values if problem.inputs else ()))))
        return loss.reshape(()), Parcel.of((loss, aux, changes), known)

    grads, parcel = jax.grad(forward, has_aux=True)([jnp.asarray(value_of(each)) for each in active])
    loss, aux, changes = parcel.opened()
    changes.apply(reach)
    if not problem.inputs and len(problem.weights()) != len(weights):
        raise UnsupportedError("The forward pass has made or removed a weight. On JAX, make all weights beforehand.")
    # JAX's gradient by a complex number is the conjugate of the direction of ascent.
    found = [grad.conj() if index in used else None for index, grad in enumerate(grads)]
    by_weight = dict(zip(map(id, active), found, strict=True))
    return loss, aux, found if problem.inputs else [by_weight.get(id(weight)) for weight in weights]


def refuse_narrowing(values: Iterable[Any]) -> None:
    if jax.config.jax_enable_x64:
        return
    for value in values:
        if str(getattr(value, "dtype", "")) in ("float64", "complex128"):
            raise UnsupportedError(
                f"A variable or an argument of shape {value.shape} is {value.dtype}, and JAX would compute with half "
                "its digits. Turn on jax_enable_x64, or cast it."
            )


def _has_gradient(weight: Tensor) -> bool:
    if not is_variable(weight):
        raise UnsupportedError(
            "A weight is a plain array, which cannot be differentiated in place. Make it an nnx.Param, or pass it as "
            "an argument and name it with wrt."
        )
    return not is_frozen(weight) and bool(jnp.issubdtype(held(weight).dtype, jnp.inexact))


def _noting_use(used: set[int]) -> Callable[[list[Tensor]], list[Tensor]]:
    """The identity, whose backward pass notes which of its values the loss depends on. JAX gives the others zeros."""

    def backward(_: None, grads: list[Any]) -> tuple[Gradients]:
        used.update(i for i, grad in enumerate(grads) if not isinstance(grad, jax.custom_derivatives.SymbolicZero))
        return ([grad if index in used else None for index, grad in enumerate(grads)],)

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(lambda values: ([each.value for each in values], None), backward, symbolic_zeros=True)
    result: Callable[[list[Tensor]], list[Tensor]] = identity
    return result
