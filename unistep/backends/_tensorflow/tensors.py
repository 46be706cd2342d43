"""TensorFlow's tensors and variables."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.tensor_parts import (
    Bitwise,
    SparseGradients,
    UpdateCompiler,
    Validator,
    Validators,
    same_traits,
)
from unistep.backends._interface.tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors
from unistep.backends._keras.variables import why_not_trainable
from unistep.backends._tensorflow import internals
from unistep.backends._tensorflow.mirrors import copies

_FUNCTIONS = "sqrt exp tanh floor abs maximum minimum where matmul reshape broadcast_to concat stack transpose"
_SPARSE = (tf.IndexedSlices, tf.SparseTensor)
_CONSTRAINT, _SHAPE_AND_TYPE = attrgetter("constraint"), attrgetter("shape", "dtype")
# A raw write also changes the constant that a variable started from, and other variables that started from it.
_COPY_ON_WRITE = "TensorFlow shares buffers between tensors, so only its own operations may write to them"


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tf.Variable inside a Keras variable or a mirrored one; anything else as it is."""
    return copies(tensor)[0]


def _value(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, (tf.Tensor, *_SPARSE)) else tf.convert_to_tensor(unwrap(tensor))


class _TensorFlowValidators(Validators):
    traits = (_SHAPE_AND_TYPE,)

    def for_gradients(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        if internals.are_eager(tensors):
            return same_traits(tensors, (type, internals.read_shape, internals.read_type))
        return super().for_gradients(tensors, infos)

    def for_weights(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Callable[[], bool]:
        def read() -> list[object]:
            return list(map(_SHAPE_AND_TYPE, internals.inner_variables(tensors)))

        seen = read()
        return lambda: read() == seen  # A variable keeps its shape's object, and lists compare identities first.


class _TensorFlowSparse(SparseGradients):
    is_supported = True

    def is_sparse(self, thing: object) -> bool:
        return isinstance(thing, _SPARSE)

    def to_dense(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, tf.SparseTensor):
            return tf.scatter_nd(tensor.indices, tensor.values, tensor.dense_shape)
        return tf.math.unsorted_segment_sum(tensor.values, _checked_rows(tensor), _height(tensor))

    def rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(tensor, tf.SparseTensor):
            rows = tf.unique(tensor.indices[:, 0]).y
            return rows, tf.gather(self.to_dense(tensor), rows)
        rows, places = tf.unique(_checked_rows(tensor))
        return rows, tf.math.unsorted_segment_sum(tensor.values, places, tf.size(rows))

    def from_rows(self, parts: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> Tensor:
        rows = tf.concat([tf.cast(rows, tf.int64) for rows, _ in parts], 0)
        return tf.IndexedSlices(tf.concat([values for _, values in parts], 0), rows, tf.constant(shape, tf.int64))

    def take_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return unwrap(tensor).sparse_read(rows)

    def assign_rows(self, target: Tensor, rows: Tensor, values: Tensor) -> None:
        unwrap(target).scatter_update(tf.IndexedSlices(values, rows))


class _TensorFlowXla(UpdateCompiler):
    name = "XLA"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _XlaFunction(function)

    def compile_for_any(self, function: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
        update = _XlaFunction(function)
        return lambda variables, *arguments: update(*arguments, variables=list(map(unwrap, variables)))

    def when(self, condition: Tensor, action: Callable[[], None]) -> None:
        tf.cond(condition, action, lambda: None)


class _XlaFunction:
    """An update as one XLA function, traced once for each set of types. The caller checks shapes, as a plan does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[tuple[object, ...], tuple[internals.FlatCall, Any]] = {}

    def __call__(self, *arguments: Any, variables: Sequence[Tensor] = ()) -> Any:
        """The function gets `variables`, if any, as its first argument. A later call may pass others like them."""
        flat = tf.nest.flatten(arguments)
        if not internals.are_eager(flat):
            flat = list(map(_value, flat))
        key = tuple(map(internals.read_type, flat))
        if (trace := self._traces.get(key)) is None:
            trace = self._traces[key] = self._traced(arguments, flat, variables)
        call, nesting = trace
        results = call(flat, variables)
        return next(iter(results), None) if nesting is None else tf.nest.pack_sequence_as(nesting, results)

    def _traced(
        self, arguments: Any, flat: Sequence[Tensor], variables: Sequence[Tensor]
    ) -> tuple[internals.FlatCall, Any]:
        function, structure, count, nestings = self._function, _structure_of(arguments), len(flat), []

        def update(*tensors: Tensor) -> list[Tensor]:
            given = [tensors[count:]] if tensors[count:] else []
            result = function(*given, *tf.nest.pack_sequence_as(structure, tensors[:count]))
            nestings.append(_structure_of(result))
            return [] if result is None else tf.nest.flatten(result)

        graph = tf.function(update, jit_compile=True, autograph=False).get_concrete_function(*flat, *variables)
        return internals.FlatCall(graph), nestings[-1]


def _structure_of(nest: Any) -> Any:
    return tf.nest.map_structure(lambda _: None, nest)


class TensorFlowTensors(Tensors):
    library = types.SimpleNamespace(log=tf.math.log, **{name: getattr(tf, name) for name in _FUNCTIONS.split()})
    validators_class = _TensorFlowValidators
    sparse, compiler = _TensorFlowSparse(), _TensorFlowXla()
    loses_nan = frozenset({"maximum", "minimum", "max", "exp"})  # Under XLA on the CPU.

    def owns(self, thing: object) -> bool:
        return isinstance(thing, (tf.Tensor, tf.Variable, keras.Variable, *_SPARSE))

    def describe(self, tensor: Tensor) -> TensorInfo:
        tensor = unwrap(tensor)
        if isinstance(tensor, tf.IndexedSlices):
            if tensor.dense_shape is None:
                return TensorInfo((), tensor.dtype.name, "", defect="is an IndexedSlices without a dense_shape")
            shape = (_height(tensor), *tensor.values.shape[1:])
        elif isinstance(tensor, tf.Variable) and not tensor.shape.is_fully_defined():
            shape = tuple(tensor.read_value().shape)
        else:
            shape = tuple(tensor.shape)
        device = tensor.device if isinstance(tensor, tf.Variable) else ""
        return TensorInfo(shape, tensor.dtype.name, device, None, _COPY_ON_WRITE, isinstance(tensor, _SPARSE))

    def identity(self, weight: Tensor) -> int:
        return id(unwrap(weight))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        return "" if isinstance(unwrap(weight), tf.Variable) else "is a constant; make it a tf.Variable"

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        return why_not_trainable(weight) or super().why_not_trainable(weight, info)

    def after_write(self, weights: Sequence[Tensor]) -> None:
        if internals.are_plain_variables(weights):
            return
        for first, *others in map(copies, weights):
            for other in others:
                other.assign(first, read_value=False)

    def after_update(self, weights: Sequence[Tensor]) -> None:
        self.after_write(weights)
        for weight in _constrained(weights):
            weight.assign(weight.constraint(weight))

    def after_queued_update(self, weights: Sequence[Tensor], norm: Tensor) -> None:
        self.after_write(weights)
        for weight in _constrained(weights):
            weight.assign(tf.where(norm < np.inf, weight.constraint(weight), self.detach(weight)))

    def moved(self, scalar: Tensor, device: str) -> Tensor:
        with self.evaluating(device):
            return tf.identity(scalar)

    def require_eager(self) -> None:
        if not tf.executing_eagerly():
            raise UnsupportedError(
                "unistep cannot run inside tf.function, where its counts and schedules would freeze. "
                "Call it eagerly: it compiles the update itself."
            )
        if tf.distribute.has_strategy() and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise UnsupportedError(
                "unistep cannot run inside strategy.scope() or strategy.run(), where Keras scales its losses and each "
                "new variable is mirrored. Build the model in the scope, and call the step outside it."
            )

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = self.sparse.to_dense(tensor) if isinstance(tensor, _SPARSE) else unwrap(tensor)
        return np.array((tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor).numpy())

    def item(self, scalar: Tensor) -> Any:
        is_plain = internals.are_eager([scalar]) and scalar.dtype is not tf.bfloat16
        return scalar.numpy() if is_plain else super().item(scalar)

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        return functools.partial(self.item, self.detach(scalar))  # Tensors never change.

    def upload(self, array: Array, device: str) -> Tensor:
        tensor = internals.eager_tensor(np.array(array, order="C"), device)
        return self.from_numpy(array, device) if tensor is None else tensor

    def read_on_host(self, tensor: Tensor) -> Array:
        tensor = self.detach(tensor)
        is_plain = "CPU" in tensor.device and tensor.dtype in (tf.float32, tf.float64)
        return np.asarray(memoryview(tensor)) if is_plain else self.to_numpy(tensor)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        with self.evaluating(device):
            return tf.convert_to_tensor(np.array(array))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.cast(tensor, dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tf.identity(tensor)  # Tensors never change, so sharing the memory is as good.

    def assign(self, target: Tensor, value: Tensor) -> None:
        # A compiled update is for one device. `after_update` copies its results to the others.
        for copy in copies(target)[: None if tf.executing_eagerly() else 1]:
            copy.assign(value, read_value=False)

    def assign_block(self, target: Tensor, block: Block, value: Tensor) -> None:
        # Slicing a variable reads it, and while that read lives a write copies the whole buffer.
        bounds = {"begin": [s.start for s in block], "end": [s.stop for s in block], "strides": [1] * len(block)}
        tf.raw_ops.ResourceStridedSliceAssign(ref=unwrap(target).handle, value=value, **bounds)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return tf.complex(tensor[..., 0], tensor[..., 1])

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        return tf.reduce_sum(tensor, axes, keepdims=True)

    def max(self, tensor: Tensor, axes: Axes) -> Tensor:
        return tf.reduce_max(tensor, axes, keepdims=True)

    def bitwise(self, device: str) -> Bitwise:
        return Bitwise(tf.bitcast, tf.range, shift=tf.bitwise.right_shift)

    def detach(self, tensor: Tensor) -> Tensor:
        return _value(tensor)

    def variable(self, tensor: Tensor, device: str) -> Tensor:
        with self.evaluating(device):
            return tf.Variable(tensor, trainable=False)

    def evaluating(self, device: str) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = tf.device(device) if device else contextlib.nullcontext()
        return context


def _constrained(weights: Sequence[Tensor]) -> list[Tensor]:
    if list(map(_CONSTRAINT, weights)).count(None) == len(weights):
        return []
    return [weight for weight in weights if weight.constraint is not None]


def _height(slices: Tensor) -> int:
    return int(np.asarray(slices.dense_shape)[0])  # Indexing a tensor takes four of TensorFlow's operations.


def _checked_rows(slices: Tensor) -> Tensor:
    """TensorFlow would silently drop a negative row."""
    rows, height = slices.indices, _height(slices)
    values, is_any = (np.asarray(rows), np.any) if "CPU" in rows.device else (rows, tf.reduce_any)
    if is_any((values < 0) | (values >= height)):
        raise InvalidValueError(f"A sparse gradient names a row outside 0 to {height - 1}.")
    return rows
