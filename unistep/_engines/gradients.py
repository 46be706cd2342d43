"""Brings gradients into the form that their engine reads, without ever writing to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._engines import memory
from unistep._engines.aliases import AliasCheck
from unistep._engines.slots import Task
from unistep._utils.errors import InvalidTypeError, UnsupportedError
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo, Tensors

_NO_ADDRESSES = np.zeros(0, np.int64)


class GradientReader:
    """Made for gradients described by `infos`. `orders` has the axis order that a fused weight needs."""

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        infos: Sequence[TensorInfo],
        orders: Sequence[tuple[int, ...] | None],
    ) -> None:
        self._tensors, self._orders, self._devices = tensors, orders, [task.info.device for task in tasks]
        self._conversions: dict[int, Callable[[Tensor], Any]] = {}
        self._addressed: list[int] = []
        spans = []
        for index, (task, info, order) in enumerate(zip(tasks, infos, orders, strict=True)):
            if task.slot.by_rows:
                self._conversions[index] = (
                    functools.partial(_rows_in, tensors, task) if task.block else tensors.sparse.rows
                )
            elif order is not None and (info.obstacle or memory.axis_order(info) != order):
                self._conversions[index] = functools.partial(_arranged, tensors, order)
            elif info.sparse:
                self._conversions[index] = tensors.sparse.to_dense
            elif order is None and info.strides is None and task.slot.address is not None:
                self._conversions[index] = tensors.copy  # Nothing says that it is not a view of a weight.
            converted = index in self._conversions
            if order is not None or not (converted or info.strides is None):
                self._addressed.append(index)
                spans.append(memory.Span(0, 0) if converted else memory.Span.of(info))
        weights = [memory.Span.of(t.info, t.slot.address) for t in tasks if t.slot.address is not None]
        self._aliases = AliasCheck(weights, spans, may_compile=any(order is not None for order in orders))
        self._all_addressed = len(self._addressed) == len(tasks)
        self._are_ready = self._all_addressed and not self._conversions

    def read(self, grads: Sequence[Tensor], known: Array | None) -> tuple[Sequence[Any], Array]:
        """The gradients to use, and the addresses of those that have one. Keep the first to use the second.

        `known` are the addresses of `grads`, if those have been read.
        """
        if self._are_ready:
            known = np.array(self._tensors.addresses(grads), np.int64) if known is None else known
            if not self._aliases(known):
                return grads, known
        tensors, ready = self._tensors, list(grads)
        for index, convert in self._conversions.items():
            with tensors.evaluating(self._devices[index]):
                ready[index] = convert(ready[index])
        if not self._addressed:
            return ready, _NO_ADDRESSES
        addressed = ready if self._all_addressed else [ready[index] for index in self._addressed]
        addresses = np.array(tensors.addresses(addressed), np.int64)
        for place in self._aliases(addresses):
            index = self._addressed[place]
            order = self._orders[index]
            with tensors.evaluating(self._devices[index]):
                ready[index] = tensors.copy(ready[index]) if order is None else _arranged(tensors, order, ready[index])
            addresses[place] = tensors.addresses([ready[index]])[0]
        if self._all_addressed:
            return ready, addresses
        of_all = np.zeros(len(ready), np.int64)
        of_all[self._addressed] = addresses
        return ready, of_all


def _rows_in(tensors: Tensors, task: Task, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of a sparse gradient that lie in the task's block, and their values."""
    (block,), (rows, values) = task.block, tensors.sparse.rows(grad)
    inside = (rows >= block.start) & (rows < block.stop)
    return rows[inside], values[inside]


def _arranged(tensors: Tensors, order: tuple[int, ...], grad: Tensor) -> Tensor:
    """A copy of `grad` in one block of plain memory, with its axes there in `order`."""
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
    if not (given.sparse and memory.axis_order(tensors.describe(grad)) == identity):
        grad = tensors.snapshot(grad)
    info = tensors.describe(grad)
    # The kernel trusts this layout, so it is checked rather than assumed of the framework.
    if info.obstacle or memory.axis_order(info) != identity or (info.size, info.dtype) != (given.size, given.dtype):
        raise UnsupportedError(f"A gradient could not be copied into plain memory ({info}). Use engine='ops'.")
    return grad
