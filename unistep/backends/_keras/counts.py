"""What a Keras loss divides by. Under a mask it scales each item first, which its operations alone would not show."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keras import ops
from keras.src.losses import loss

from unistep.backends._capabilities.loss_ops import MEAN, SUM, LossAnalyzer
from unistep.backends._shared.patching import CallInterceptor

_REDUCTION = CallInterceptor([(loss, "reduce_weighted_values")])  # Which is private. Every loss ends in it.
_PARAMETERS = ("values", "sample_weight", "mask", "reduction")


def telling(analyzer: LossAnalyzer) -> AbstractContextManager[None]:
    return _REDUCTION.reporting_to(functools.partial(_tell, analyzer))


def _tell(analyzer: LossAnalyzer, _: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    given = dict(zip(_PARAMETERS, args, strict=False)) | dict(kwargs)
    values, weights, mask, reduction = given["values"], *map(given.get, _PARAMETERS[1:])
    # A loss whose `call` has reduced its values already is known by its operations.
    if not (analyzer.is_tensor(result) and analyzer.is_tensor(values)) or len(result.shape) or not len(values.shape):
        return
    items = None if mask is None else ops.sum(mask := ops.cast(mask, "float32"))
    count = items
    if reduction == "mean_with_sample_weight" and weights is not None:
        weights = ops.stop_gradient(ops.cast(ops.convert_to_tensor(weights), "float32"))
        count = ops.sum(weights if mask is None else ops.multiply(*loss.squeeze_or_expand_to_same_rank(mask, weights)))
        items = ops.size(values) if items is None else items
    is_sum = reduction == "sum"
    analyzer.record_loss(result, SUM if is_sum else MEAN, analyzer.shape_of(values), None if is_sum else count, items)
