"""A graph's results as a list of plain tensors, which is all that a direct call can give."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from unistep.backends._interface.tensors import Tensor

_PLAIN = object()


class FlatResults:
    """Each result is None, a tensor, a variable or a composite such as `IndexedSlices`. It keeps none of them."""

    def __init__(self) -> None:
        self._forms: list[Any] = []
        self._are_plain = True

    def taken_apart(self, results: Sequence[Any]) -> list[Tensor]:
        results = [
            tf.convert_to_tensor(each) if isinstance(each, keras.Variable | tf.Variable) else each for each in results
        ]
        self._forms = list(map(_form, results))
        self._are_plain = all(form is _PLAIN for form in self._forms)
        return [part for part in tf.nest.flatten(results, expand_composites=True) if part is not None]

    def put_together(self, parts: list[Tensor]) -> list[Any]:
        if self._are_plain:
            return parts
        rest = iter(parts)
        return [next(rest) if form is _PLAIN else form and _composite(rest, *form) for form in self._forms]


def _form(result: Any) -> Any:
    if result is None:
        return None
    if isinstance(result, tf.Tensor):
        return _PLAIN
    return tf.type_spec_from_value(result), len(tf.nest.flatten(result, expand_composites=True))


def _composite(parts: Iterator[Tensor], spec: Any, count: int) -> Any:
    own = list(itertools.islice(parts, count))
    if isinstance(spec, tf.IndexedSlicesSpec):  # Every embedding's gradient, so it is spared the general way.
        return tf.IndexedSlices(*own)
    return tf.nest.pack_sequence_as(spec, own, expand_composites=True)
