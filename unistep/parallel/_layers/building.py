"""Makes blocks: a rank's own, and all of them for `to_serial`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._distributed.communicator import Communicator
from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends import _libraries, _registry
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.parallel._layers import seeds
from unistep.parallel._layers.grid import Grid


class Maker:
    """Block i starts with the same weights on whichever rank it is made."""

    backend: Backend  # Known from the first block.

    def __init__(self, make_block: Callable[[int], Module], drawn: dict[str, int]) -> None:
        self._make_block, self._drawn = make_block, drawn
        self._sample: Any = None  # Arguments for a first call.

    def make(self, indices: Iterable[int]) -> dict[int, Module]:
        modules: dict[int, Module] = {}
        holders: dict[int, int] = {}
        for index in indices:
            with seeds.making_weights(self._drawn, index):
                module = modules[index] = self._make_block(index)
                backend = _registry.resolve([(f"Block {i}", modules[i]) for i in (next(iter(modules)), index)])
                if backend is None or not backend.is_module(module):
                    raise InvalidTypeError(f"make_block({index}) must give a module, not {type_name(module)}.")
                if _libraries.serving(backend, module) is not backend:
                    raise UnsupportedError(
                        f"make_block({index}) gave a {type_name(module)}. A block runs several times in a step, and "
                        f"only {backend.name}'s own modules can do so exactly. Build it from those."
                    )
                seeds.stack_part(backend)
                self.backend = backend
                for info in backend.weights(module):
                    backend.tensors.describe(info.weight)  # MindSpore draws a weight when it is first needed.
                    if (other := holders.setdefault(backend.tensors.identity(info.weight), index)) != index:
                        raise InvalidValueError(
                            f"Blocks {other} and {index} share the weight {info.name!r}, which blocks on two ranks "
                            "could not. make_block must make a new module each time."
                        )
        return modules

    def finish(self, modules: Mapping[int, Module], state: Tensor, args: Sequence[Any], kwargs: Any) -> None:
        """Call the blocks that make their weights in their first call."""
        backend, part = self.backend, seeds.stack_part(self.backend)
        leaves, structure = trees.flatten((state, args, kwargs))
        self._sample = [part.constant(leaf) if backend.tensors.owns(leaf) else leaf for leaf in leaves], structure
        for index, module in modules.items():
            if not backend.is_built(module):
                with seeds.making_weights(self._drawn, index, 1), backend.predicting(module), part.unrecorded():
                    part.Block(backend, module).call(state, False, args, kwargs)

    def gathered(self, own: Mapping[int, Module], comm: Communicator, grid: Grid) -> list[Module]:
        """New blocks with the values of every rank's. One block's go at a time."""
        backend, wire, label = self.backend, comm._wire, "to_serial()"
        with wire.together(label):
            modules = self.make(range(grid.size))
            if self._sample is not None:
                self.finish(modules, *trees.unflatten(self._sample[1], self._sample[0]))
        tensors = (tensor for module in own.values() for tensor in _named(backend, module).values())
        device = next((backend.tensors.describe(tensor).device for tensor in tensors), None)
        for index, module in modules.items():
            values = _values(backend, own[index]) if index in own else None
            received = wire.broadcast(label, values, grid.owner(index))
            with wire.together(label):
                if device is not None:
                    seeds.stack_part(backend).move(module, device)
                _fill(backend, index, module, *received)
        return list(modules.values())


def _named(backend: Backend, module: Module) -> dict[str, Tensor]:
    return backend.buffers(module) | {info.name: info.weight for info in backend.weights(module)}


def _values(backend: Backend, module: Module) -> tuple[dict[str, Any], set[str], list[bool]]:
    """A block's tensors, which of them are frozen, and its layers' modes."""
    tensors = backend.tensors
    arrays = {name: (tensors.to_numpy(t), tensors.describe(t).dtype) for name, t in _named(backend, module).items()}
    frozen = {info.name for info in backend.weights(module) if not info.trainable}
    modes = [layer.training for _, layer in backend.layers(module)] if isinstance(backend, LayerTreeBackend) else []
    return arrays, frozen, modes


def _fill(
    backend: Backend, index: int, module: Module, arrays: Mapping[str, Any], frozen: set[str], modes: Sequence[bool]
) -> None:
    tensors, part, named = backend.tensors, seeds.stack_part(backend), _named(backend, module)
    if {name: tuple(t.shape) for name, t in named.items()} != {name: np.shape(a) for name, (a, _) in arrays.items()}:
        raise InvalidValueError(f"make_block({index}) has given another structure than it did the first time.")
    for name, (array, dtype) in arrays.items():
        device = tensors.describe(named[name]).device
        with tensors.evaluating(device):
            part.overwrite(named[name], tensors.restored(array, device, dtype))
    for info in backend.weights(module):
        if info.trainable == (info.name in frozen):
            part.set_trainable(info.weight, not info.trainable)
    if isinstance(backend, LayerTreeBackend):
        for (_, layer), mode in zip(backend.layers(module), modes, strict=False):
            if layer.training != mode:
                backend.set_mode(layer, mode)
    if backend.has_part("derived"):
        backend.part("derived", "").refresh([module])
