"""The private calls that spare a step most of TensorFlow's Python. Each has a public way to fall back on."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function

from unistep.backends._interface.tensors import Array, Tensor

EAGER_TENSOR: type = getattr(tf.__internal__, "EagerTensor", tf.Tensor)
_PLAIN_VARIABLE = "ResourceVariable"
_HANDLE = attrgetter("handle")
# Of an eager tensor. The public properties make their objects in Python, and compare them there too.
read_shape: Callable[[Tensor], object] = getattr(EAGER_TENSOR, "_shape_tuple", attrgetter("shape"))
read_type: Callable[[Tensor], object] = getattr(EAGER_TENSOR, "_datatype_enum", attrgetter("dtype"))


def are_eager(tensors: Sequence[object]) -> bool:
    return set(map(type, tensors)) <= {EAGER_TENSOR}


def inner_variables(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """What each Keras variable wraps, whose own properties are slow; or else the weight itself."""
    return map(getattr, weights, itertools.repeat("_value"), weights)


def are_plain_variables(weights: Sequence[Tensor]) -> bool:
    """That each is one `tf.Variable`, or a Keras variable round one. False says nothing."""
    return all(kind.__name__ == _PLAIN_VARIABLE for kind in set(map(type, inner_variables(weights))))


def eager_tensor(array: Array, device: str) -> Tensor | None:
    """What `convert_to_tensor` ends in, for a device's full name. It may share the array's memory."""
    can = EAGER_TENSOR is not tf.Tensor and device.startswith("/job:") and context.executing_eagerly()
    return EAGER_TENSOR(array, device) if can else None


class FlatCall:
    """Runs a concrete function that takes and gives a flat list of tensors, without checking their shapes.

    Its ordinary call binds and checks each argument in Python, which takes longer than a small graph runs.
    """

    def __init__(self, function: Any, optimizes: bool = True) -> None:
        self._function, self._optimizes = function, optimizes
        self._name, self._count = function.name.decode(), len(function.graph.outputs)
        # A deferred capture, such as a mirrored variable's handle, is looked up afresh for each call.
        self.is_direct = _has_direct_call(function) and not function.graph.deferred_external_captures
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


def _has_direct_call(function: Any) -> bool:
    needs = {
        "execute": execute,
        "could_possibly_record": record,
        "InterpolateRuntimeError": atomic_function,
        "_inference_function": function,
        "deferred_external_captures": function.graph,
    }
    return all(map(hasattr, needs.values(), needs))


@functools.lru_cache(maxsize=8)
def _options(executor_type: str, serialized: bytes, optimizes: bool) -> tuple[Any, tuple[object, ...]]:
    """The public switch of the graph optimizer is for the whole process. This one is for a call."""
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    if not optimizes:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = context.FunctionCallOptions(executor_type, config)
    return options, tuple(itertools.chain(*options.as_attrs().items()))
