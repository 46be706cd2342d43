"""Reports TensorFlow's operations to the loss analysis, eagerly or in a graph, through its private op callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks

from unistep.backends._capabilities.loss_ops import MEAN, SUM, LossAnalyzer
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import op_roles as roles

_ON_THE_FIRST = (MEAN, SUM, roles.IRREGULAR, roles.SAME, roles.INDEX)  # Their other inputs are axes or shapes.
_CALLS = ("PartitionedCall", "If", "While", "Case", "PyFunc")


class TensorFlowLossAnalyzer(LossAnalyzer):
    works_while_tracing = True

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        callback = self._on_operation
        op_callbacks.add_op_callback(callback)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(callback)

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, tf.Tensor) and thing.shape.rank is not None

    def is_weight(self, tensor: Tensor) -> bool:
        # Eagerly, reading a variable triggers no callback. So a float tensor that was never recorded is such a read.
        is_unseen = tensor.dtype.is_floating and self._recorded(tensor) is None
        return bool(tensor.dtype == tf.resource or (is_unseen and (tensor.shape.rank or self.has_gradient(tensor))))

    def has_gradient(self, tensor: Tensor) -> bool:
        return bool(tensor.dtype.is_floating and record.should_record_backprop([tensor]))

    def shape_of(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape))

    @classmethod
    @contextlib.contextmanager
    def uncompiled(cls) -> Iterator[None]:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)

    def _on_operation(
        self, kind: Any, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any], *_: Any, **__: Any
    ) -> None:
        name = tf.compat.as_str(kind)
        role = roles.SELECT if name == "Where" else roles.of(name)[0]
        self.has_dynamic_shapes |= role == roles.SELECT
        operands = list(inputs[:1] if role in _ON_THE_FIRST else inputs[1:] if role == roles.CHOOSE else inputs)
        operands = operands[:-1] if name == "ConcatV2" else operands
        is_hidden = name.startswith("__") or name.endswith(_CALLS)
        is_hidden |= any(isinstance(each, tf.Tensor) and not self.is_tensor(each) for each in operands)
        for index, result in enumerate(outputs):
            if not self.is_tensor(result):
                continue
            if is_hidden:
                self.record_unseen(result)
            elif name == "IdentityN":  # tf.custom_gradient passes its results through this.
                self.record(roles.SAME, [inputs[index]], result)
            else:
                has_axes = role in (MEAN, SUM) and inputs[1:] and result.shape.rank
                axes = tf.get_static_value(inputs[1]) if has_axes else None
                self.record(role, operands, result, None if axes is None else tf.nest.flatten(axes.tolist()))
