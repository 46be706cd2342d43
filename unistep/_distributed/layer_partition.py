"""How a model is divided among ranks by its layer-parallel stacks.

Each rank has some of the stacks' blocks, and a copy of all the rest. Rank 0's copy is the one that counts.
"""

from __future__ import annotations

import functools
import itertools
import re
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from unistep._distributed.communicator import Communicator, group_of, single_process
from unistep._utils.errors import InvalidValueError
from unistep.backends._blocks import SpreadLayer
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor

_Value = TypeVar("_Value")
# The stacks that have other ranks. An optimizer is given weights alone, and has no other way to find them.
LIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def stacks_in(backend: Backend, modules: Mapping[str, Module]) -> dict[str, Any]:
    """By the prefix of their blocks' names."""
    if not (SpreadLayer._any_made and backend.has_part("stack")):
        return {}
    named = backend.part("layers", "describe its layers").named
    return {
        f"{prefix}{path}{'.' * bool(path)}blocks.": layer
        for prefix, module in modules.items()
        for path, layer in named(module).items()
        if isinstance(layer, SpreadLayer)
    }


def held_by(backend: Backend, stack: Any) -> set[int]:
    """The identities of this rank's weights in a stack."""
    return {backend.tensors.identity(info.weight) for info in backend.weights(stack)}


def stacks_holding(backend: Backend, weights: Iterable[Tensor]) -> list[Any]:
    stacks = [stack for stack in LIVE.values() if backend.is_module(stack)]
    wanted = set(map(backend.tensors.identity, weights)) if stacks else set()
    return [stack for stack in stacks if wanted & held_by(backend, stack)]


def common_comm(stacks: Iterable[Any]) -> Communicator:
    first, *others = (stack.comm for stack in stacks)
    if any(other is not first for other in others):
        raise InvalidValueError("The LayerParallel stacks of one model must all be given the same comm.")
    comm: Communicator = first
    return comm


class Division:
    def __init__(self, stacks: Mapping[str, Any]) -> None:
        self.comm, self.stacks = common_comm(stacks.values()), dict(stacks)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, stacks))})([0-9]+)(?:[.]|$)")

    @classmethod
    def of(cls, backend: Backend, modules: Mapping[str, Module]) -> Division | None:
        stacks = {prefix: each for prefix, each in stacks_in(backend, modules).items() if each.comm.size > 1}
        return cls(stacks) if stacks else None

    def is_in_stack(self, name: str) -> bool:
        """Whether a tensor or a layer of this name is on one rank alone."""
        return self._pattern.match(name) is not None

    def is_elsewhere(self, name: str) -> bool:
        if (found := self._pattern.match(name)) is None:
            return False
        stack, index = self.stacks[found[1]], int(found[2])
        return index < stack.steps and index not in stack.local_layers

    def here(self, by_name: Mapping[str, _Value]) -> dict[str, _Value]:
        return {name: value for name, value in by_name.items() if not self.is_elsewhere(name)}

    def merged(self, by_rank: Sequence[Mapping[str, _Value]]) -> dict[str, _Value]:
        """Rank 0's entries and the others' of their blocks, in the order that one process would have them in."""
        entries = list(by_rank[0].items())
        for prefix in self.stacks:
            ends = (place + 1 for place, (name, _) in enumerate(entries) if name.startswith(prefix))
            end = max(ends, default=len(entries))
            entries[end:end] = [entry for each in by_rank[1:] for entry in each.items() if entry[0].startswith(prefix)]
        return dict(entries)


@functools.cache
def joined(layers: Communicator, given: Communicator | None) -> tuple[Communicator, Communicator]:
    """All the ranks, pipeline by pipeline; and those that hold the same layers as this one.

    `layers` has the ranks of this pipeline. `given` is either of the two results, or None for a single pipeline.
    """
    name, label = uuid.uuid4().int, "a check of the communicators"
    pipeline = group_of(layers).all_gather_object(label, name)
    if (
        given is None
        or given.size == 1
        or set(group := group_of(given).all_gather_object(label, name)) == set(pipeline)
    ):
        return layers, single_process()
    is_whole = set(pipeline) < set(group)
    if (everyone := group_of(given) if is_whole else group_of(given).parent) is not None:
        firsts = list(dict.fromkeys(everyone.all_gather_object(label, pipeline[0])))
        row = firsts.index(pipeline[0]) if is_whole else given.rank
        places = everyone.all_gather_object(label, (row, layers.rank, pipeline[0], 0 if is_whole else group[0]))
        grid = sorted(place[:2] for place in places) == list(itertools.product(range(len(firsts)), range(layers.size)))
        rows, columns = {(row, first) for row, _, first, _ in places}, {(column, g) for _, column, _, g in places}
        if grid and len(rows) == len(firsts) and len(columns) == layers.size:
            ordered = Communicator(everyone.split(label, 0, row * layers.size + layers.rank))
            return ordered, Communicator(everyone.split(label, layers.rank, row)) if is_whole else given
    raise InvalidValueError(
        "comm does not fit the ranks of the LayerParallel. Split one communicator into pipelines of equal size, and "
        "pass that whole communicator as comm."
    )
