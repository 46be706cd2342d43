"""An update as one XLA function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from unistep.backends._tensorflow import internals
from unistep.backends._tensors import Tensor


class CompiledUpdate:
    """It is traced once for each set of types. Shapes are the caller's to check, as a plan does."""

    def __init__(self, function: Callable[..., Any], detach: Callable[[Tensor], Tensor]) -> None:
        self._function, self._detach = function, detach
        self._traces: dict[tuple[object, ...], tuple[internals.FlatCall, Any]] = {}

    def __call__(self, *arguments: Any, variables: Sequence[Tensor] = ()) -> Any:
        """Any `variables` come first, as a list. They stay variables, and may be others like them in the next call."""
        flat = tf.nest.flatten(arguments)
        if not internals.are_eager(flat):
            flat = list(map(self._detach, flat))
        key = tuple(map(internals.read_type, flat))
        if (trace := self._traces.get(key)) is None:
            trace = self._traces[key] = self._traced(arguments, flat, variables)
        call, nesting = trace
        results = call(flat, variables)
        return next(iter(results), None) if nesting is None else tf.nest.pack_sequence_as(nesting, results)

    def _traced(
        self, arguments: Any, flat: Sequence[Tensor], variables: Sequence[Tensor]
    ) -> tuple[internals.FlatCall, Any]:
        function, structure, count, nestings = self._function, _emptied(arguments), len(flat), []

        def update(*tensors: Tensor) -> list[Tensor]:
            given = [tensors[count:]] if tensors[count:] else []
            result = function(*given, *tf.nest.pack_sequence_as(structure, tensors[:count]))
            nestings.append(_emptied(result))
            return [] if result is None else tf.nest.flatten(result)

        graph = tf.function(update, jit_compile=True, autograph=False).get_concrete_function(*flat, *variables)
        return internals.FlatCall(graph), nestings[-1]


def _emptied(nest: Any) -> Any:
    return tf.nest.map_structure(lambda _: None, nest)
