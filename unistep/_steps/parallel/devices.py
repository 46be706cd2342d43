"""The passes of a model that has a copy on each of this process's devices, as under MirroredStrategy.

Each device gets some of the batch's rows. What the rest of the step sees is one batch and the first device's weights.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Call, joined
from unistep._steps import masks
from unistep._steps.inputs import batch_size
from unistep._steps.objective import Differentiated, Objective
from unistep._steps.passes import Passes
from unistep._steps.weighing import Weigher
from unistep._utils import trees
from unistep._utils.errors import UnsupportedError
from unistep._utils.trees import map_leaves
from unistep.backends._interface.tensors import Tensor, Tensors
from unistep.backends._wrapping import Wrapping


class PassesOnDevices(Passes):
    def __init__(self, objective: Objective, setting: object, weigher: Weigher, wrapping: Wrapping) -> None:
        super().__init__(objective, setting, weigher)
        weigher.is_needed, self._wrapping = True, wrapping
        # A graph holds one copy's weights.
        self._others = [Passes(objective, setting, weigher) for _ in wrapping.devices[1:]]

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A step that trains on several devices cannot be copied. Save and load it.")

    def whole_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        concat = self._objective.backend.tensors.library.concat

        def whole(leaf: Any) -> Any:
            parts = self._wrapping.parts_of(leaf)
            return leaf if parts is None else concat(list(parts), 0)

        result: tuple[Any, Any] = map_leaves(whole, (args, kwargs))
        return result

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool
    ) -> tuple[Differentiated, BatchWeight | None]:
        objective = self._objective
        backend, tensors = objective.backend, objective.backend.tensors
        sizes, calls = _split(tensors, (args, kwargs), len(self._wrapping.devices))
        statistics = [
            each for module in objective.used_modules().values() for each in backend.running_statistics(module)
        ]
        before, moved = list(map(tensors.snapshot, statistics)), []
        runs: list[Callable[..., Any]] = [super().differentiate, *(each.differentiate for each in self._others)]
        results: list[Differentiated] = []
        weights: list[BatchWeight] = []
        for index, call in enumerate(calls):
            penalties = weight_penalties and not any(weight.is_sum for weight in weights)
            told = None if self._weigher.reads else self._weigher.told(Call(*call))
            with self._wrapping.on_device(index):
                result, found = runs[index](*call, loss_scale, penalties)
            results.append(result)
            weights.append(told or found or NO_WEIGHT)
            # Each device starts from the same statistics, as each rank does.
            moved.append(list(map(tensors.snapshot, statistics)))
            for target, value in zip(statistics, before, strict=True):
                tensors.assign(target, value)
        whole = functools.reduce(joined, weights)
        if not whole.share:
            return results[0]._replace(aux=_joined_aux(tensors, results, sizes, [1.0] + [0.0] * len(calls[1:]))), whole
        counts = [max(size, 1) for size in sizes] if whole.is_sum else [weight.share for weight in weights]
        fractions = [count / sum(counts) for count in counts]
        factors = [1.0] * len(calls) if whole.is_sum else fractions
        with tensors.evaluating(self._wrapping.devices[0]):
            for target, old, values in zip(statistics, before, zip(*moved, strict=True), strict=True):
                tensors.assign(target, old + _weighted([value - old for value in values], fractions))
            result = Differentiated(
                _weighted([result.loss for result in results], factors),
                _joined_aux(tensors, results, sizes, factors),
                [_total(tensors, grads, factors) for grads in zip(*(each.grads for each in results), strict=True)],
                results[0].weights,
            )
        return result, whole._replace(share=1.0) if whole.is_sum else whole


def _split(tensors: Tensors, call: Any, devices: int) -> tuple[list[int], list[Any]]:
    """The number of rows and the arguments of each device that gets any. Arrays of another length go to all."""
    size = batch_size(tensors, call)
    count = max(1, min(devices, size))
    ranges = list(itertools.pairwise(-(-size * index // count) for index in range(count + 1)))

    def part(start: int, stop: int) -> Any:
        return map_leaves(
            lambda leaf: _rows(tensors, leaf, start, stop) if _length(tensors, leaf) == size else leaf, call
        )

    return [stop - start for start, stop in ranges], [call] if count == 1 else list(itertools.starmap(part, ranges))


def _rows(tensors: Tensors, leaf: Any, start: int, stop: int) -> Any:
    if tensors.sparse.is_sparse(leaf):
        raise UnsupportedError("A sparse argument cannot be shared out among devices. Pass it dense.")
    return leaf[start:stop]


def _length(tensors: Tensors, leaf: Any) -> int | None:
    """Ragged tensors are no tensors to a backend, but have rows too."""
    is_array = isinstance(leaf, np.ndarray) or tensors.owns(leaf) or hasattr(leaf, "nrows")
    return int(leaf.shape[0]) if is_array and len(leaf.shape) else None


def _weighted(values: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
    first, *rest = (value * factor for value, factor in zip(values, factors, strict=True) if factor)
    return sum(rest, first)


def _total(tensors: Tensors, grads: Sequence[Tensor | None], factors: Sequence[float]) -> Tensor | None:
    # A part that counts for nothing may have gradients that are not finite.
    given = [(grad, factor) for grad, factor in zip(grads, factors, strict=True) if grad is not None and factor]
    if not given:
        return None
    if all(tensors.sparse.is_sparse(grad) for grad, _ in given):
        parts = [(rows, values * factor) for grad, factor in given for rows, values in [tensors.sparse.rows(grad)]]
        return tensors.sparse.from_rows(parts, tensors.describe(given[0][0]).shape)
    dense = [tensors.sparse.to_dense(grad) if tensors.sparse.is_sparse(grad) else grad for grad, _ in given]
    return _weighted(dense, [factor for _, factor in given])


def _joined_aux(
    tensors: Tensors, results: Sequence[Differentiated], sizes: Sequence[int], factors: Sequence[float]
) -> Any:
    """Rows are joined, other floats are combined as the loss is, and other integers are added."""

    def one(*leaves: Any) -> Any:
        if len(leaves) == 1 or not tensors.owns(leaves[0]):
            return leaves[0]
        if [_length(tensors, leaf) for leaf in leaves] == list(sizes):
            return tensors.library.concat(list(leaves), 0)
        dtype = tensors.describe(leaves[0]).dtype
        if len({tuple(leaf.shape) for leaf in leaves}) > 1 or not ("float" in dtype or "int" in dtype):
            raise UnsupportedError(
                f"aux has a {dtype} tensor of shape {tuple(leaves[0].shape)}, whose parts from several devices cannot "
                "be put together. Give it a row for each item of the batch."
            )
        return _weighted(leaves, factors) if "float" in dtype else sum(leaves[1:], leaves[0])

    auxes = [masks.packed(result.aux) for result in results]
    columns = zip(*map(trees.leaves, auxes), strict=True)
    return masks.unpacked(trees.with_leaves(auxes[0], itertools.starmap(one, columns)))
