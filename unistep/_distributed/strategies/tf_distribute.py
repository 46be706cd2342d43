"""A model with a copy on each of this process's devices, as under `tf.distribute.MirroredStrategy`.

Each device gets some of the batch's rows. The rest of the step sees one batch, and the first device's weights.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unistep._batch_weight import BatchWeight, Call
from unistep._batches import batch_size, pack_masks, unpack_masks
from unistep._distributed.strategies.base import LocalResult, Passes, Replica, StepStatus, Strategy, StrategyWrapper
from unistep._utils import trees
from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.wrappers import Wrapping
from unistep.backends._interface.tensors import Tensor, Tensors


class TFDistribute(StrategyWrapper):
    """Runs the passes once on each device. `inner` combines the workers, if there are several."""

    trains_how = "on several devices"

    def __init__(self, inner: Strategy, wrapping: Wrapping) -> None:
        super().__init__(inner)
        self._wrapping, self.splits_batches = wrapping, True

    def setup(self, replica: Replica) -> None:
        super().setup(replica)
        self._tensors, self._passes = replica.model.backend.tensors, _MirroredPasses(replica, self._wrapping)

    def whole_batch(self, call: Call) -> Call:
        def whole(leaf: Any) -> Any:
            parts = self._wrapping.per_device_values(leaf)
            return leaf if parts is None else self._tensors.library.concat(list(parts), 0)

        return Call(*trees.map_leaves(whole, tuple(call)))

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        return super().forward_backward(self._passes, call, status)


class _MirroredPasses:
    def __init__(self, replica: Replica, wrapping: Wrapping) -> None:
        self._model, self._wrapping = replica.model, wrapping
        # A graph holds the variables of one device.
        self._by_device = [replica.passes, *(copy.copy(replica.passes) for _ in wrapping.devices[1:])]

    def run(self, call: Call, weight: BatchWeight | None, loss_scale: float, penalties: bool) -> LocalResult:
        tensors, statistics = self._model.backend.tensors, self._model.running_statistics()
        sizes, calls = _split(tensors, call, len(self._by_device))
        before, after = list(map(tensors.snapshot, statistics)), []
        results: list[LocalResult] = []
        for index, part in enumerate(calls):
            adds_penalties = penalties and not any(result.batch_weight.is_sum for result in results)
            with self._wrapping.on_device(index):
                results.append(self._by_device[index].run(part, None, loss_scale, adds_penalties))
            # Each device starts from the same statistics, as each rank does.
            after.append(list(map(tensors.snapshot, statistics)))
            for target, value in zip(statistics, before, strict=True):
                tensors.assign(target, value)
        whole = functools.reduce(BatchWeight.combined, (result.batch_weight for result in results))
        if not whole.share:
            aux = _join_aux(tensors, results, sizes, [1.0] + [0.0] * len(calls[1:]))
            return results[0]._replace(aux=aux, batch_weight=weight or whole)
        counts = [max(size, 1) for size in sizes] if whole.is_sum else [each.batch_weight.share for each in results]
        fractions = [count / sum(counts) for count in counts]
        factors = [1.0] * len(calls) if whole.is_sum else fractions
        with tensors.evaluating(self._wrapping.devices[0]):
            for target, old, values in zip(statistics, before, zip(*after, strict=True), strict=True):
                tensors.assign(target, old + _weighted_sum([value - old for value in values], fractions))
            by_weight = zip(*(result.grads for result in results), strict=True)
            return results[0]._replace(
                loss=_weighted_sum([result.loss for result in results], factors),
                aux=_join_aux(tensors, results, sizes, factors),
                grads=[_sum_gradients(tensors, grads, factors) for grads in by_weight],
                batch_weight=weight or (whole._replace(share=1.0) if whole.is_sum else whole),
            )


def _split(tensors: Tensors, call: Call, devices: int) -> tuple[list[int], list[Call]]:
    """The number of rows and the arguments of each device that gets any. Arrays of another length go to all."""
    size = batch_size(tensors, tuple(call))
    count = max(1, min(devices, size))
    ranges = list(itertools.pairwise(-(-size * index // count) for index in range(count + 1)))

    def part(start: int, stop: int) -> Call:
        def rows(leaf: Any) -> Any:
            if _length(tensors, leaf) != size:
                return leaf
            if tensors.sparse.is_sparse(leaf):
                raise UnsupportedError("A sparse argument cannot be shared out among devices. Pass it dense.")
            return leaf[start:stop]

        return Call(*trees.map_leaves(rows, tuple(call)))

    return [stop - start for start, stop in ranges], [call] if count == 1 else list(itertools.starmap(part, ranges))


def _length(tensors: Tensors, leaf: Any) -> int | None:
    """A ragged tensor has rows too, although the backend does not count it as a tensor."""
    is_array = isinstance(leaf, np.ndarray) or tensors.owns(leaf) or hasattr(leaf, "nrows")
    return int(leaf.shape[0]) if is_array and len(leaf.shape) else None


def _weighted_sum(values: Sequence[Tensor], factors: Sequence[float]) -> Tensor:
    first, *rest = (value * factor for value, factor in zip(values, factors, strict=True) if factor)
    return sum(rest, first)


def _sum_gradients(tensors: Tensors, grads: Sequence[Tensor | None], factors: Sequence[float]) -> Tensor | None:
    # A part of weight 0 may have gradients that are not finite.
    given = [(grad, factor) for grad, factor in zip(grads, factors, strict=True) if grad is not None and factor]
    if not given:
        return None
    if all(tensors.sparse.is_sparse(grad) for grad, _ in given):
        parts = [(rows, values * factor) for grad, factor in given for rows, values in [tensors.sparse.rows(grad)]]
        return tensors.sparse.from_rows(parts, tensors.describe(given[0][0]).shape)
    dense = [tensors.sparse.to_dense(grad) if tensors.sparse.is_sparse(grad) else grad for grad, _ in given]
    return _weighted_sum(dense, [factor for _, factor in given])


def _join_aux(tensors: Tensors, results: Sequence[LocalResult], sizes: Sequence[int], factors: Sequence[float]) -> Any:
    """Rows are concatenated, other floats are combined as the loss is, and other integers are added."""

    def join(*leaves: Any) -> Any:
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
        return _weighted_sum(leaves, factors) if "float" in dtype else sum(leaves[1:], leaves[0])

    auxes = [pack_masks(result.aux) for result in results]
    columns = zip(*map(trees.leaves, auxes), strict=True)
    return unpack_masks(trees.with_leaves(auxes[0], itertools.starmap(join, columns)))
