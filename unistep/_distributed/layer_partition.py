"""How a model's `LayerParallel` stacks partition it among the ranks.

Each rank holds some blocks of each stack, and a replica of everything else. Rank 0's replica is the authoritative one.
A *pipeline* is a set of ranks that hold one whole model between them.
"""

from __future__ import annotations

import functools
import itertools
import re
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar, cast

from unistep._distributed.communicator import Communicator, group_of, single_process
from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._capabilities.stack import STACK, StackLayer
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensor_info import Tensor

_Value = TypeVar("_Value")


class Stack(Protocol):
    """What code below `unistep.parallel` needs of a `LayerParallel`."""

    @property
    def comm(self) -> Communicator: ...

    @property
    def steps(self) -> int: ...

    @property
    def local_layers(self) -> range: ...


# The stacks that have other ranks, by id. An optimizer is given only weights, and has no other way to find them.
_distributed_stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
_any_stack_made = False  # Until then, no model needs to be searched for one.


def register_stack(stack: Stack) -> None:
    global _any_stack_made
    _any_stack_made = True
    if stack.comm.size > 1:
        _distributed_stacks[id(stack)] = stack


def stacks_in(backend: Backend, modules: Mapping[str, Module]) -> dict[str, Stack]:
    """The stacks in these modules, by the prefix of their blocks' names."""
    if not _any_stack_made or backend.get(STACK) is None:
        return {}
    return {
        f"{prefix}{path}{'.' * bool(path)}blocks.": cast(Stack, layer)
        for prefix, module in modules.items()
        for path, layer in backend.require(LAYERS).named_layers(module).items()
        if isinstance(layer, StackLayer)
    }


def stacks_holding(backend: Backend, weights: Iterable[Tensor]) -> list[Stack]:
    """The stacks with other ranks that hold any of these weights."""
    stacks = [stack for stack in _distributed_stacks.values() if backend.is_module(stack)]
    wanted = set(map(backend.tensors.identity, weights)) if stacks else set()
    return [stack for stack in stacks if wanted & local_weight_ids(backend, stack)]


def local_weight_ids(backend: Backend, stack: Stack) -> set[int]:
    """The identities of the weights in this rank's blocks of a stack."""
    return {backend.tensors.identity(info.weight) for info in backend.weights(stack)}


def common_comm(stacks: Iterable[Stack]) -> Communicator:
    first, *others = (stack.comm for stack in stacks)
    if any(other is not first for other in others):
        raise InvalidValueError("The LayerParallel stacks of one model must all be given the same comm.")
    return first


class LayerPartition:
    """Tells from the name of a tensor or a layer which ranks hold it. `stacks` is as `stacks_in` returns them."""

    def __init__(self, stacks: Mapping[str, Stack]) -> None:
        self.comm, self.stacks = common_comm(stacks.values()), dict(stacks)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, stacks))})([0-9]+)(?:[.]|$)")

    @classmethod
    def of(cls, backend: Backend, modules: Mapping[str, Module]) -> LayerPartition | None:
        """None if this rank holds the whole model."""
        stacks = {prefix: each for prefix, each in stacks_in(backend, modules).items() if each.comm.size > 1}
        return cls(stacks) if stacks else None

    def is_in_stack(self, name: str) -> bool:
        """Whether it belongs to a block, and so is on one rank only."""
        return self._pattern.match(name) is not None

    def is_elsewhere(self, name: str) -> bool:
        """Whether it belongs to another rank's block."""
        if (found := self._pattern.match(name)) is None:
            return False
        stack, index = self.stacks[found[1]], int(found[2])
        return index < stack.steps and index not in stack.local_layers

    def here(self, by_name: Mapping[str, _Value]) -> dict[str, _Value]:
        """The entries that this rank holds."""
        return {name: value for name, value in by_name.items() if not self.is_elsewhere(name)}

    def merged(self, by_rank: Sequence[Mapping[str, _Value]]) -> dict[str, _Value]:
        """Rank 0's entries and those of the other ranks' blocks, in the order that a single process would have."""
        entries = list(by_rank[0].items())
        for prefix in self.stacks:
            ends = (index + 1 for index, (name, _) in enumerate(entries) if name.startswith(prefix))
            end = max(ends, default=len(entries))
            entries[end:end] = [entry for each in by_rank[1:] for entry in each.items() if entry[0].startswith(prefix)]
        return dict(entries)


@functools.cache
def pipeline_mesh(layers: Communicator, given: Communicator | None) -> tuple[Communicator, Communicator]:
    """Arrange the ranks in a grid, with a row for each pipeline and a column for each set of layers.

    `layers` is this rank's row. `given` is the user's `comm`: the whole grid, this rank's column, or None for a
    single pipeline. Returns the whole grid, row by row, and this rank's column, which is its data-parallel group.
    """
    token, label = uuid.uuid4().int, "a check of the communicators"  # The token identifies this process.
    pipeline = group_of(layers).all_gather_object(label, token)
    members = pipeline if given is None or given.size == 1 else group_of(given).all_gather_object(label, token)
    if given is None or set(members) == set(pipeline):
        return layers, single_process()
    is_whole = set(pipeline) < set(members)
    if (world := group_of(given) if is_whole else group_of(given).parent) is not None:
        # A row or a column is known by the token of its first rank.
        row_ids = list(dict.fromkeys(world.all_gather_object(label, pipeline[0])))
        row = row_ids.index(pipeline[0]) if is_whole else given.rank
        cells = world.all_gather_object(label, (row, layers.rank, pipeline[0], 0 if is_whole else members[0]))
        is_full = sorted(cell[:2] for cell in cells) == list(itertools.product(range(len(row_ids)), range(layers.size)))
        rows, columns = {cell[0::2] for cell in cells}, {cell[1::2] for cell in cells}
        if is_full and len(rows) == len(row_ids) and len(columns) == layers.size:
            ordered = Communicator(world.split(label, 0, row * layers.size + layers.rank))
            return ordered, Communicator(world.split(label, layers.rank, row)) if is_whole else given
    raise InvalidValueError(
        "comm does not fit the ranks of the LayerParallel. Split one communicator into pipelines of equal size, and "
        "pass that whole communicator as comm."
    )
