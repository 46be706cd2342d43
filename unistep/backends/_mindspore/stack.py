"""MindSpore's side of a layer-parallel stack. `unistep.backends._blocks` describes these names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from unistep.backends._capabilities.stack import TreeBlock
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore import autodiff, bridge, models

record = bridge.record
_SPATIAL_AXES = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}  # One draw serves all of these.


class _Blocks(nn.CellDict):  # type: ignore[misc]
    def _validate_cell_type(self, cell: Module) -> None:
        """A CellDict refuses a SequentialCell, for the sake of a compiler that never sees this one."""


class Spread(nn.Cell):  # type: ignore[misc]
    def __init__(self, blocks: Mapping[int, Module]) -> None:
        super().__init__()
        self.blocks = _Blocks({str(index): block for index, block in blocks.items()})

    def construct(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The compiler stops in this call and quotes its line, so the comment there is for the user.
        return self._run(state, self.training, args, kwargs)  # A LayerParallel runs eagerly, not under jit.


class Serial(nn.Cell):  # type: ignore[misc]
    def __init__(self, blocks: Sequence[Module], step_size: float) -> None:
        super().__init__()
        self.blocks, self.step_size = nn.CellList(list(blocks)), step_size

    def construct(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        total = state if state.dtype == mindspore.float64 else state.astype(mindspore.float32)
        for block in self.blocks:
            change = block(total.astype(state.dtype), *args, **kwargs)
            total = total + scaled(change.astype(total.dtype), self.step_size)
        return total.astype(state.dtype)


class Block(TreeBlock):
    def __init__(self, backend: Backend, module: Module) -> None:
        super().__init__(backend, module)
        for layer in self.layers:
            layer._self_check()  # A cell's first call does this, and would fail on what stands in for a parameter.

    def twin(self, weight: Tensor) -> Tensor | None:
        return mindspore.Parameter(constant(weight), weight.name) if weight.hooks() else None

    def uses_outside_weights(self, step: Callable[[], Tensor]) -> bool:
        leaves = autodiff.reachable_leaves(step())
        strangers = leaves.keys() - autodiff.node_ids(self.weights)
        # A block that takes a derivative itself makes new leaves in each call.
        return bool(strangers and strangers & autodiff.reachable_leaves(step()).keys())

    def tables(self, layer: Module) -> Sequence[MutableMapping[str, Any]]:
        return layer._params, layer._buffers, layer.__dict__

    @contextlib.contextmanager
    def seeded(self, number: int) -> Iterator[None]:
        """A dropout's kernel keeps its generator to itself, so for this call the masks come from NumPy."""
        dropouts = [layer for layer in self.layers if layer.training and models.has_hidden_generator(layer)]
        random, default = np.random.default_rng(number), mindspore.default_generator

        def first_draw(step: Tensor) -> Any:
            del default._step
            return default.manual_seed(number)._step(step)

        try:
            default._step = first_draw  # Seeding waits for all queued work, and few blocks use that generator.
            for layer in dropouts:
                vars(layer)["construct"] = functools.partial(_drop, layer, random)
            yield
        finally:
            vars(default).pop("_step", None)
            for layer in dropouts:
                vars(layer).pop("construct", None)


def _drop(layer: Module, random: np.random.Generator, tensor: Tensor) -> Tensor:
    keep = models.keep_probability(layer)
    shared = next(count for kind, count in _SPATIAL_AXES.items() if isinstance(layer, kind))
    shape = (*tensor.shape[: tensor.ndim - shared], *[1] * shared)
    return tensor * mindspore.Tensor((random.random(shape) < keep) / (keep or 1), tensor.dtype)


def draw() -> int:
    return int(np.random.randint(2**31 - 1))  # mindspore.set_seed sets NumPy's generator, and not its own.


def seed(number: int) -> None:
    """`Block.seeded` and `initializing` do it."""


def initializing(number: int) -> AbstractContextManager[None]:
    mindspore.manual_seed(number)
    return contextlib.nullcontext()


def unrecorded() -> AbstractContextManager[None]:
    return bridge.recording(False)


def constant(tensor: Tensor) -> Tensor:
    with unrecorded():  # stop_gradient would wait for all queued work.
        return tensor if tensor.dtype == mindspore.bool_ else tensor * 1


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor * mindspore.Tensor(factor, tensor.dtype)  # A Python number would be rounded to float32.


def overwrite(tensor: Tensor, value: Tensor) -> None:
    if tensor.dtype != value.dtype:
        tensor.set_dtype(value.dtype)
    tensor.copy_(value)


def set_trainable(weight: Tensor, trainable: bool) -> None:
    weight.requires_grad = trainable


def move(module: Module, device: str) -> None:
    """A weight stays where it was made."""
