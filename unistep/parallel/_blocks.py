"""Makes a stack's blocks, each from a seed of its own, so that a block is the same on whichever rank it is made."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._utils.random_state import RandomGenerators, seed_globals
from unistep.backends import _libraries, _registry
from unistep.backends._capabilities.stack import STACK
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.parallel._mgrit import Grid


def derive_seed(*numbers: int) -> int:
    """A 31-bit seed that is unrelated to that of any other numbers."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=4).digest(), "little") >> 1


def fork_generators(backends: Iterable[Backend]) -> AbstractContextManager[None]:
    """A context that restores the global generators. Otherwise their states would depend on this rank's layers."""
    sources = {f"{each.name}/{name}": source for each in backends for name, source in each.random_sources({}).items()}
    return RandomGenerators(sources).fork()


def draw_seeds() -> dict[str, int]:
    """A seed from each global generator, by name. Which framework makes the blocks is not known until one is made."""
    seeds = {"python": random.getrandbits(31), "numpy": int(np.random.randint(2**31 - 1))}
    with fork_generators(()):
        return seeds | {each.name: ops.draw_seed() for each in _registry.imported() if (ops := each.get(STACK))}


class BlockFactory:
    """Calls the user's `make_block`. `seeds` is rank 0's result of `draw_seeds`."""

    backend: Backend  # Known once a block has been made.

    def __init__(self, make_block: Callable[[int], Module], seeds: dict[str, int]) -> None:
        self._make_block, self._seeds = make_block, seeds
        self._first_call: Any = None  # The stack's first `(state, args, kwargs)`, detached.

    def make(self, indices: Iterable[int]) -> dict[int, Module]:
        modules: dict[int, Module] = {}
        owners: dict[int, int] = {}  # By a weight's identity, the index of its block.
        for index in indices:
            with self._seeded(index):
                module = modules[index] = self._make_block(index)
                backend = _registry.resolve([(f"Block {i}", modules[i]) for i in (next(iter(modules)), index)])
                if backend is None or not backend.is_module(module):
                    raise InvalidTypeError(f"make_block({index}) must give a module, not {type_name(module)}.")
                if _libraries.serving(backend, module) is not backend:
                    raise UnsupportedError(
                        f"make_block({index}) gave a {type_name(module)}. A block runs several times in a step, and "
                        f"only {backend.name}'s own modules can do so exactly. Build it from those."
                    )
                backend.require(STACK)
                self.backend = backend
                for info in backend.weights(module):
                    backend.tensors.describe(info.weight)  # MindSpore draws a weight when it is first needed.
                    if (other := owners.setdefault(backend.tensors.identity(info.weight), index)) != index:
                        raise InvalidValueError(
                            f"Blocks {other} and {index} share the weight {info.name!r}, which blocks on two ranks "
                            "could not. make_block must make a new module each time."
                        )
        return modules

    def build(self, modules: Mapping[int, Module], state: Tensor, args: Sequence[Any], kwargs: Any) -> None:
        """Call the blocks that make their weights in their first call."""
        backend, ops = self.backend, self.backend.require(STACK)
        call = state, args, kwargs
        self._first_call = trees.map_leaves(lambda leaf: ops.detach(leaf) if backend.tensors.owns(leaf) else leaf, call)
        for index, module in modules.items():
            if not backend.is_built(module):
                with self._seeded(index, 1), backend.predicting(module), ops.no_grad():
                    ops.block(backend, module).call(state, False, args, kwargs)

    def all_gather(self, own: Mapping[int, Module], group: ProcessGroup, grid: Grid) -> list[Module]:
        """New blocks with the values of every rank's. They are sent one block at a time."""
        backend, label = self.backend, "to_serial()"
        with group.together(label):
            modules = self.make(range(grid.size))
            if self._first_call is not None:
                self.build(modules, *self._first_call)
        tensors = (tensor for module in own.values() for tensor in _named_tensors(backend, module).values())
        device = next((backend.tensors.describe(tensor).device for tensor in tensors), None)
        for index, module in modules.items():
            state = _read_state(backend, own[index]) if index in own else None
            received = group.broadcast_object(label, state, grid.owner(index), copy=True)
            with group.together(label):
                if device is not None:
                    backend.require(STACK).move(module, device)
                _write_state(backend, index, module, received)
        return list(modules.values())

    @contextlib.contextmanager
    def _seeded(self, *key: int) -> Iterator[None]:
        seeds = {name: derive_seed(seed, *key) for name, seed in self._seeds.items()}
        backends = [each for each in _registry.imported() if each.name in seeds and each.get(STACK) is not None]
        with fork_generators(backends), contextlib.ExitStack() as contexts:
            for backend in backends:
                backend.require(STACK).seed(seeds[backend.name])
                contexts.enter_context(backend.require(STACK).initializing(seeds[backend.name]))
            seed_globals(python=seeds["python"], numpy=seeds["numpy"])
            yield


class _BlockState(NamedTuple):
    arrays: dict[str, tuple[Array, str]]  # Each tensor's values and its type in the framework.
    frozen: set[str]
    modes: list[bool]  # Whether each layer is in training mode.


def _named_tensors(backend: Backend, module: Module) -> dict[str, Tensor]:
    return backend.buffers(module) | {info.name: info.weight for info in backend.weights(module)}


def _read_state(backend: Backend, module: Module) -> _BlockState:
    tensors, named = backend.tensors, _named_tensors(backend, module)
    return _BlockState(
        {name: (tensors.to_numpy(tensor), tensors.describe(tensor).dtype) for name, tensor in named.items()},
        {info.name for info in backend.weights(module) if not info.trainable},
        [layer.training for _, layer in backend.layers(module)] if isinstance(backend, LayerTreeBackend) else [],
    )


def _write_state(backend: Backend, index: int, module: Module, state: _BlockState) -> None:
    tensors, ops, named = backend.tensors, backend.require(STACK), _named_tensors(backend, module)
    shapes = {name: np.shape(array) for name, (array, _) in state.arrays.items()}
    if {name: tuple(tensor.shape) for name, tensor in named.items()} != shapes:
        raise InvalidValueError(f"make_block({index}) has given another structure than it did the first time.")
    for name, (array, dtype) in state.arrays.items():
        device = tensors.describe(named[name]).device
        with tensors.evaluating(device):
            ops.overwrite(named[name], tensors.restored(array, device, dtype))
    for info in backend.weights(module):
        if info.trainable == (info.name in state.frozen):
            ops.set_trainable(info.weight, not info.trainable)
    if isinstance(backend, LayerTreeBackend):
        for (_, layer), mode in zip(backend.layers(module), state.modes, strict=False):
            if layer.training != mode:
                backend.set_mode(layer, mode)
    backend.after_load(module)
