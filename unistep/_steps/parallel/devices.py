"""The passes of a model that has a copy on each of this process's devices, as under MirroredStrategy.

Each device gets some of the batch's rows. What the rest of the step sees is one batch and the first device's weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from unistep import _nests
from unistep._errors import UnsupportedError
from unistep._steps.inputs import batch_size, map_leaves
from unistep._steps.objective import Differentiated, Objective
from unistep._steps.passes import Passes
from unistep._steps.window import Window
from unistep.backends._tensors import Tensor, Tensors
from unistep.backends._wrapping import Wrapping


class PassesOnDevices(Passes):
    def __init__(self, objective: Objective, setting: object, window: Window, wrapping: Wrapping) -> None:
        super().__init__(objective, setting)
        self._window, self._wrapping = window, wrapping
        self._others = [Passes(objective, setting) for _ in wrapping.devices[1:]]  # A graph holds one copy's weights.

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A step that trains on several devices cannot be copied. Save and load it.")

    def whole_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        concat = self._objective.backend.tensors.library.concat

        def joined(leaf: Any) -> Any:
            parts = self._wrapping.parts_of(leaf)
            return leaf if parts is None else concat(list(parts), 0)

        result: tuple[Any, Any] = map_leaves(joined, (args, kwargs))
        return result

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool
    ) -> Differentiated:
        objective, is_mean = self._objective, self._window.reduction == "mean"
        backend, tensors = objective.backend, objective.backend.tensors
        sizes, calls = _split(tensors, (args, kwargs), len(self._wrapping.devices))
        shares = [self._window.weigh(*call) if is_mean and len(calls) > 1 else 1.0 for call in calls]
        if not any(shares):
            return super().differentiate(args, kwargs, loss_scale, weight_penalties)
        counts = shares if is_mean else [max(size, 1) for size in sizes]
        fractions = [count / sum(counts) for count in counts]
        factors = fractions if is_mean else shares
        statistics = [
            each for module in objective.used_modules().values() for each in backend.running_statistics(module)
        ]
        before, moved, results = list(map(tensors.snapshot, statistics)), [], []
        runs = [super().differentiate, *(each.differentiate for each in self._others)]
        for index, (own_args, own_kwargs) in enumerate(calls):
            penalties = weight_penalties and (is_mean or not index)
            with self._wrapping.on_device(index):
                results.append(runs[index](own_args, own_kwargs, loss_scale * factors[index], penalties))
            # Each device starts from the same statistics, as each rank does.
            moved.append(list(map(tensors.snapshot, statistics)))
            for target, value in zip(statistics, before, strict=True):
                tensors.assign(target, value)
        with tensors.evaluating(self._wrapping.devices[0]):
            for target, old, values in zip(statistics, before, zip(*moved, strict=True), strict=True):
                tensors.assign(target, old + _weighted([value - old for value in values], fractions))
            # A part that counts for nothing may have a loss and gradients that are not finite.
            counted = [result.grads for result, factor in zip(results, factors, strict=True) if factor]
            return Differentiated(
                _weighted([result.loss for result in results], factors),
                _joined_aux(tensors, [result.aux for result in results], sizes, factors),
                [_total(tensors, grads) for grads in zip(*counted, strict=True)],
                results[0].weights,
            )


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
    if tensors.is_sparse(leaf):
        raise UnsupportedError("A sparse argument cannot be shared out among devices. Pass it dense.")
    return leaf[start:stop]


def _length(tensors: Tensors, leaf: Any) -> int | None:
    """Ragged tensors are no tensors to a backend, but have rows too."""
    is_array = isinstance(leaf, np.ndarray) or tensors.owns(leaf) or hasattr(leaf, "nrows")
    return int(leaf.shape[0]) if is_array and len(leaf.shape) else None


def _weighted(values: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
    first, *rest = (value * factor for value, factor in zip(values, factors, strict=True) if factor)
    return sum(rest, first)


def _total(tensors: Tensors, grads: Sequence[Tensor | None]) -> Tensor | None:
    given = [grad for grad in grads if grad is not None]
    if len(given) < 2:
        return given[0] if given else None
    if all(map(tensors.is_sparse, given)):
        return tensors.from_rows(list(map(tensors.rows, given)), tensors.describe(given[0]).shape)
    first, *rest = (tensors.dense(grad) if tensors.is_sparse(grad) else grad for grad in given)
    return sum(rest, first)


def _joined_aux(tensors: Tensors, auxes: Sequence[Any], sizes: Sequence[int], factors: Sequence[float]) -> Any:
    """Rows are joined, other floats are combined as the loss is, and other integers are added."""

    def joined(*leaves: Any) -> Any:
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

    flat = [_nests.flatten(aux) for aux in auxes]
    return _nests.unflatten(flat[0][1], itertools.starmap(joined, zip(*(leaves for leaves, _ in flat), strict=True)))
