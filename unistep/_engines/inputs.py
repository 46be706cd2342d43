"""What a plan does with its tensors before each update: validate them, and prepare the gradients for the engines."""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from unistep._engines.tasks import Order, Task, weight_ranges
from unistep._utils.errors import InvalidTypeError, UnsupportedError
from unistep.backends._interface.tensor_info import Array, Axes, ByteRange, Tensor, TensorInfo, axis_order
from unistep.backends._interface.tensor_parts import Validator
from unistep.backends._interface.tensors import Tensors

_NO_ADDRESSES = np.zeros(0, np.int64)
_FEW_GRADIENTS = 16  # Up to here, a search in Python ends before NumPy's would have started.


def weight_validator(tensors: Tensors, tasks: Sequence[Task]) -> Callable[[], bool]:
    """Checks that the tasks' weights still have their shapes, types, layouts and addresses."""
    weights, infos = [task.parameter.weight for task in tasks], [task.info for task in tasks]
    addressed = [task.parameter.weight for task in tasks if task.parameter.address is not None]
    addresses = [task.parameter.address for task in tasks if task.parameter.address is not None]
    if (native := tensors.validators.native(weights, infos)) and native.addresses.tolist() == addresses:
        native.pin_addresses()
        return functools.partial(native, weights)
    same = tensors.validators.for_weights(weights, infos)
    return lambda: same() and (not addressed or tensors.addresses(addressed) == addresses)


class GradientReader:
    """Validates gradients against the first ones, `grads`, and brings them into the form that their engines read.

    A kernel needs a gradient that is contiguous in its weight's `Order`. Any gradient that aliases a weight is copied.
    No gradient is ever written to.
    """

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        grads: Sequence[Tensor],
        infos: Sequence[TensorInfo],
        orders: Sequence[Order],
    ) -> None:
        self._tensors, self._orders, self._devices = tensors, orders, [task.info.device for task in tasks]
        self._native = tensors.validators.native(grads, infos)
        self._validator = self._native or _gradient_validator(tensors, grads, infos)
        self._validated: object = None  # The list that `matches` last accepted, until it is read.
        self._conversions: dict[int, Callable[[Tensor], Any]] = {}
        self._addressed: list[int] = []
        ranges = []
        for index, (task, info, order) in enumerate(zip(tasks, infos, orders, strict=True)):
            if task.parameter.by_rows:
                self._conversions[index] = functools.partial(_rows_in, tensors, task)
            elif order is not None and (info.obstacle or axis_order(info) != order):
                self._conversions[index] = functools.partial(_contiguous, tensors, order)
            elif info.sparse:
                self._conversions[index] = tensors.sparse.to_dense
            elif order is None and info.strides is None and task.parameter.address is not None:
                self._conversions[index] = tensors.copy  # It has no address, so it could alias a weight.
            converted = index in self._conversions
            if order is not None or not (converted or info.strides is None):
                self._addressed.append(index)
                ranges.append(ByteRange(0, 0) if converted else ByteRange.of(info))
        self._aliases = AliasCheck(list(weight_ranges(tasks).values()), ranges)
        self._all_addressed = len(self._addressed) == len(tasks)
        self._are_ready = self._all_addressed and not self._conversions

    def matches(self, grads: Sequence[Tensor]) -> bool:
        """Whether they have the first ones' shapes, types and layouts. Their addresses may differ."""
        matches = self._validator(grads)
        self._validated = grads if matches else None
        return matches

    def read(self, grads: Sequence[Tensor]) -> tuple[Sequence[Any], Array]:
        """Returns the gradients to use, and their addresses. The addresses are valid while those gradients live."""
        validated, self._validated = self._validated, None
        if self._are_ready:
            if self._native is not None and validated is grads:
                addresses = self._native.addresses  # Validating them has read these too.
            else:
                addresses = np.array(self._tensors.addresses(grads), np.int64)
            if not self._aliases.find(addresses):
                return grads, addresses
        tensors, ready = self._tensors, list(grads)
        for index, convert in self._conversions.items():
            with tensors.evaluating(self._devices[index]):
                ready[index] = convert(ready[index])
        if not self._addressed:
            return ready, _NO_ADDRESSES
        addressed = ready if self._all_addressed else [ready[index] for index in self._addressed]
        addresses = np.array(tensors.addresses(addressed), np.int64)
        for position in self._aliases.find(addresses):
            index = self._addressed[position]
            order, grad = self._orders[index], ready[index]
            with tensors.evaluating(self._devices[index]):
                ready[index] = tensors.copy(grad) if order is None else _contiguous(tensors, order, grad)
            addresses[position] = tensors.addresses([ready[index]])[0]
        if self._all_addressed:
            return ready, addresses
        of_all = np.zeros(len(ready), np.int64)
        of_all[self._addressed] = addresses
        return ready, of_all


class AliasCheck:
    """Finds gradients that lie in a weight's memory, and so would change while the update reads them.

    A gradient overlaps some weight if more weights start before its end than end at or before its start.
    """

    def __init__(self, weights: Sequence[ByteRange], gradients: Sequence[ByteRange]) -> None:
        """Each of `gradients` is relative to that gradient's own address."""
        occupied = [each for each in weights if each.end > each.start]
        self._starts, self._ends = sorted(each.start for each in occupied), sorted(each.end for each in occupied)
        self._gradients = gradients
        columns = self._starts, self._ends, [each.start for each in gradients], [each.end for each in gradients]
        self._arrays = [np.array(column, np.int64) for column in columns]

    def find(self, addresses: Array) -> list[int]:
        """The positions of such gradients, given the addresses of all as int64."""
        if len(addresses) > _FEW_GRADIENTS:
            starts, ends, lows, highs = self._arrays
            overlaps = starts.searchsorted(addresses + highs) > ends.searchsorted(addresses + lows, "right")
            return list(map(int, overlaps.nonzero()[0]))
        found = []
        for position, address in enumerate(addresses.tolist()):
            low, high = self._gradients[position]
            if bisect_left(self._starts, address + high) > bisect_right(self._ends, address + low):
                found.append(position)
        return found


def _gradient_validator(tensors: Tensors, grads: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
    """Checks sparse and dense gradients separately, because one sparse gradient disables a backend's fast path."""
    are_sparse, make = [info.sparse for info in infos], tensors.validators.for_gradients
    if len(set(are_sparse)) < 2:
        return make(grads, infos)
    parts = [
        (mask, make(list(compress(grads, mask)), list(compress(infos, mask))))
        for mask in (are_sparse, [not each for each in are_sparse])
    ]
    return lambda others: len(others) == len(infos) and all(same(list(compress(others, mask))) for mask, same in parts)


def _rows_in(tensors: Tensors, task: Task, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of a sparse gradient that lie in the task's block, and their values."""
    rows, values = tensors.sparse.rows(grad)
    if not task.block:
        return rows, values
    (block,) = task.block
    inside = (rows >= block.start) & (rows < block.stop)
    return rows[inside], values[inside]


def _contiguous(tensors: Tensors, order: Axes, grad: Tensor) -> Tensor:
    """A contiguous copy of `grad` in plain memory, with its axes there in `order`."""
    given = tensors.describe(grad)
    if given.sparse:
        grad = tensors.sparse.to_dense(grad)
    elif given.obstacle:
        try:
            grad = tensors.through_host(grad, given.device or "cpu", given.dtype)
        except RuntimeError as error:
            raise InvalidTypeError(
                f"A gradient cannot be copied into plain memory: {given.obstacle}. Pass a plain tensor."
            ) from error
    identity = tuple(range(len(order)))
    if order != identity:
        grad = tensors.transpose(tensors.detach(grad), order)
    if not (given.sparse and axis_order(tensors.describe(grad)) == identity):
        grad = tensors.snapshot(grad)
    info = tensors.describe(grad)
    # The kernel trusts this layout, so it is checked and not assumed.
    if info.obstacle or axis_order(info) != identity or (info.size, info.dtype) != (given.size, given.dtype):
        raise UnsupportedError(f"A gradient could not be copied into plain memory ({info}). Use engine='ops'.")
    return grad
