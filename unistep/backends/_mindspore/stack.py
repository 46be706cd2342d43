"""MindSpore's support for `LayerParallel`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from unistep.backends._capabilities.stack import StackOps, TreeBlock, has_outside_leaves
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore import autodiff, bridge, models

_SPATIAL_AXES = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}  # One draw serves all of these.


class _CellDict(nn.CellDict):  # type: ignore[misc]
    def _validate_cell_type(self, cell: Module) -> None:
        """A CellDict refuses a SequentialCell, for the sake of the compiler, which never sees this dict."""


class MindSporeBlockHolder(nn.Cell):  # type: ignore[misc]
    def __init__(self, blocks: Mapping[int, Module]) -> None:
        super().__init__()
        self.blocks = _CellDict({str(index): block for index, block in blocks.items()})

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
            total = total + _scale(change.astype(total.dtype), self.step_size)
        return total.astype(state.dtype)


class MindSporeBlock(TreeBlock):
    def __init__(self, backend: Backend, module: Module) -> None:
        super().__init__(backend, module)
        for layer in self.layers:
            # A cell's first call runs this check, which would fail on the substitute for a parameter.
            layer._self_check()  # noqa: SLF001

    def hook_free(self, weight: Tensor) -> Tensor | None:
        return mindspore.Parameter(_detach(weight), weight.name) if weight.hooks() else None

    def uses_outside_weights(self, forward: Callable[[], Tensor]) -> bool:
        return has_outside_leaves(lambda: autodiff.reachable_leaves(forward()), autodiff.node_ids(self.weights))

    def tables(self, layer: Module) -> Sequence[MutableMapping[str, Any]]:
        return layer._params, layer._buffers, layer.__dict__  # noqa: SLF001

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """A dropout kernel's generator cannot be seeded, so for this call the masks come from NumPy."""
        dropouts = [layer for layer in self.layers if layer.training and models.has_hidden_generator(layer)]
        random, default = np.random.default_rng(seed), mindspore.default_generator

        def first_draw(step: Tensor) -> Any:
            del vars(default)["_step"]
            return default.manual_seed(seed)._step(step)  # noqa: SLF001

        try:
            # Seeding waits for all queued work, so it is put off until a block uses that generator, as few do.
            vars(default)["_step"] = first_draw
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


def _detach(tensor: Tensor) -> Tensor:
    with bridge.recording(False):  # stop_gradient would wait for all queued work.
        return tensor if tensor.dtype == mindspore.bool_ else tensor * 1


def _scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor * mindspore.Tensor(factor, tensor.dtype)  # A Python number would be rounded to float32.


class MindSporeStackOps(StackOps):
    block, holder, serial = MindSporeBlock, MindSporeBlockHolder, Serial
    detach, scale, record = staticmethod(_detach), staticmethod(_scale), staticmethod(bridge.record)

    def draw_seed(self) -> int:
        return int(np.random.randint(2**31 - 1))  # mindspore.set_seed seeds NumPy's generator, and not its own.

    def seed(self, seed: int) -> None:
        """`MindSporeBlock.seeded` and `initializing` do it."""

    def initializing(self, seed: int) -> AbstractContextManager[None]:
        mindspore.manual_seed(seed)
        return contextlib.nullcontext()

    def no_grad(self) -> AbstractContextManager[None]:
        return bridge.recording(False)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.dtype != value.dtype:
            tensor.set_dtype(value.dtype)
        tensor.copy_(value)

    def set_trainable(self, weight: Tensor, trainable: bool) -> None:
        weight.requires_grad = trainable
