"""All that the backend uses of TensorFlow's private parts, mostly to spare a step the cost of its Python layer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops import stateful_random_ops

from unistep.backends._interface.tensors import Array, Tensor

EAGER_TENSOR: type = tf.__internal__.EagerTensor
_PLAIN_VARIABLE = "ResourceVariable"
_HANDLE = attrgetter("handle")
# For an eager tensor. The public properties build, and compare, their objects in Python.
read_shape: Callable[[Tensor], object] = tf.__internal__.EagerTensor._shape_tuple
read_type: Callable[[Tensor], object] = tf.__internal__.EagerTensor._datatype_enum


def are_eager(tensors: Sequence[object]) -> bool:
    return set(map(type, tensors)) <= {EAGER_TENSOR}


def inner_variables(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """What each Keras variable wraps, whose own properties are slow; or else the weight itself."""
    return map(getattr, weights, itertools.repeat("_value"), weights)


def are_plain_variables(weights: Sequence[Tensor]) -> bool:
    """A fast test that each is a single `tf.Variable`, or a Keras variable around one. False is inconclusive."""
    return all(kind.__name__ == _PLAIN_VARIABLE for kind in set(map(type, inner_variables(weights))))


def eager_tensor(array: Array, device: str) -> Tensor | None:
    """What `convert_to_tensor` ends in, or None unless `device` is a full name. It may share the array's memory."""
    return EAGER_TENSOR(array, device) if device.startswith("/job:") and context.executing_eagerly() else None


def seeding() -> Any:
    """An object that each `tf.random.set_seed` replaces, or None before the first."""
    return getattr(context.context(), "_rng", None)


def tensorflow_global_generator(make: bool) -> Any:
    """TensorFlow's global `Generator`, or None if it has not been created. Creating it would change the run."""
    if make and stateful_random_ops.global_generator is None:
        tf.random.set_global_generator(tf.random.Generator.from_seed(0))
    return stateful_random_ops.global_generator


def clone_function(function: Any, python_function: Callable[..., Any]) -> Any:
    """A `tf.function` with the same options, another body and no traces."""
    return function._clone(python_function)


def table_contents(table: Any) -> list[Tensor]:
    """The keys and the values of a mutable hash table."""
    keys, values = table.export()
    if isinstance(table, tf.lookup.experimental.DenseHashTable):
        # It exports its vacant buckets too, with an axis more. Special keys mark those.
        marks = [tf.reshape(mark, [-1]) for mark in (table._empty_key, table._deleted_key)]
        used = ~tf.reduce_any([tf.reduce_all(keys == mark, -1) for mark in marks], 0)
        keys = tf.reshape(keys[used], [-1, *tf.shape(table._empty_key)])
        values = tf.reshape(values[used], [-1, *table._default_value.shape])
    return [keys, values]


class FlatCall:
    """Runs a concrete function that takes and gives a flat list of tensors, without checking their shapes.

    Its ordinary call binds and checks each argument in Python, which takes longer than a small graph runs.
    """

    def __init__(self, function: Any, optimizes: bool = True) -> None:
        self._function, self._optimizes = function, optimizes
        self._name, self._count = function.name.decode(), len(function.graph.outputs)
        # A deferred capture, such as a mirrored variable's handle, is looked up afresh for each call.
        self.is_direct = not function.graph.deferred_external_captures
        self._captured: list[Tensor] = function.captured_inputs if self.is_direct else []

    def __call__(self, inputs: Sequence[Tensor], variables: Sequence[Tensor] = ()) -> list[Tensor]:
        """`variables` are its last arguments."""
        eager = context.context()
        before = eager.function_call_options
        options, attributes = _options(before.executor_type, before.config_proto_serialized, self._optimizes)
        if self.is_direct and not record.could_possibly_record():
            # It adds to an error the lines of the user's code that made the failing operation.
            with atomic_function.InterpolateRuntimeError(self._function._inference_function):
                arguments = [*inputs, *map(_HANDLE, variables), *self._captured]
                return execute.execute(self._name, self._count, arguments, attributes, eager) or []
        eager.function_call_options = options
        try:
            return list(self._function(*inputs, *variables) or ())
        finally:
            eager.function_call_options = before


@functools.lru_cache(maxsize=8)
def _options(executor_type: str, serialized: bytes, optimizes: bool) -> tuple[Any, tuple[object, ...]]:
    """The public switch of the graph optimizer is for the whole process. This one is for a call."""
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    if not optimizes:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = context.FunctionCallOptions(executor_type, config)
    return options, tuple(itertools.chain(*options.as_attrs().items()))
