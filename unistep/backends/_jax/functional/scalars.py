"""The numbers that the engines leave to the host, such as rates and bias corrections, from a traced count."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unistep._engines.interpreter import Interpreter, script
from unistep._tracing.graph import Node, Nodes, host_inputs
from unistep._tracing.host import host_function
from unistep._tracing.value import Level
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._jax.tensors import JaxTensors
from unistep.optimizers._recipes import rate_at
from unistep.schedules import Schedule

TENSORS = JaxTensors()


def wide() -> str:
    return TENSORS.widest_type("")


def constant(value: float) -> Tensor:
    return jnp.asarray(value, wide())


def as_bits(scalar: Tensor) -> Tensor:
    """The form in which a float64 can leave a jitted function while jax_enable_x64 is off."""
    return jax.lax.bitcast_convert_type(scalar, jnp.uint32)


def from_bits(bits: Tensor) -> Tensor:
    return jax.lax.bitcast_convert_type(bits, wide())


def from_host(function: Callable[[int], Array | float], count: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    """What a Python function gives for the count, whenever the compiled code runs."""
    words = (*shape, 2) if dtype == "float64" else shape

    def call(count: Any) -> Array:
        return np.array(function(int(count)), dtype).reshape(-1).view(np.uint32).reshape(words)

    bits = jax.pure_callback(call, jax.ShapeDtypeStruct(words, jnp.uint32), count, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype)


def rate(schedule: Any, count: Tensor) -> Tensor:
    """A schedule that JAX can trace, as it can optax's, becomes part of the graph. Any other is called on the host."""
    if not callable(schedule):
        return constant(schedule)
    if not isinstance(schedule, Schedule):
        try:
            return jnp.reshape(jax.jit(lambda count: schedule(count))(count), ()).astype(wide())
        except (TypeError, IndexError):  # JAX's errors for a traced value that Python needs.
            pass
    return from_host(functools.partial(rate_at, schedule), count, (), wide())


def evaluate(
    nodes: Nodes, outputs: Sequence[int], hyperparameters: Mapping[str, float], given: Mapping[object, Tensor]
) -> list[Tensor]:
    """`given` has "lr", "step", and the scalar state under `("scalar", name)`."""
    # As if they came from tensors, so that the interpreter takes them. What is fixed stays with the host.
    lifted = [node._replace(level=Level.REDUCED) if node.level is Level.HOST else node for node in nodes]
    graph = (*lifted, *(Node("broadcast", (index,), Level.TENSOR, ()) for index in outputs))
    inputs = host_inputs(graph)
    fixed = dict(zip(inputs, map(constant, host_function(graph, inputs)(hyperparameters, 0, 0, {})), strict=True))

    def read(node: Node) -> Tensor:
        return given[(node.operation, node.attribute) if node.operation == "scalar" else node.operation]

    return Interpreter(TENSORS, "", wide(), fixed).run(script(graph, tuple(range(len(nodes), len(graph)))), read, ())
