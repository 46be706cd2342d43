"""Which tensors a loss depends on. The gradients cannot tell: MindSpore gives zeros to all the others.

This reads the graph that an eager pass records, whose interface is private.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import mindspore
from mindspore.common._grad_function import _Function
from mindspore.common.recompute import _RecomputeCell

from unistep._utils import trees
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore.tensors import MindSporeTensors

_TENSORS = MindSporeTensors()
_WHOLE_NUMBERS = frozenset({mindspore.bool_, *mindspore.common.dtype.int_type, *mindspore.common.dtype.uint_type})
_OF_SHAPE_ALONE = frozenset(
    {"ZerosLike", "ZerosLikeExt", "OnesLike", "OnesLikeExt", "FullLike", "NewZeros", "NewOnes", "NewFull", "NewEmpty"}
)
_CUSTOM = "CellCustomBackward"  # A cell with a `bprop`, or a recomputed one. It lists all its weights as inputs.


class Usage:
    """What one forward and one backward pass show of some targets. They are known by their places in the list."""

    def __init__(self, targets: Sequence[Tensor]) -> None:
        self._targets = targets
        self._used: set[int] = set()
        self._listed: set[int] = set()  # By a cell with a backward pass of its own.
        self._recomputed: set[int] = set()  # The weights of cells whose recomputation has been looked into.

    def follow(self, outputs: Iterable[Tensor], leaves: Sequence[Any]) -> None:
        """Notes those of the targets' `leaves` to which a gradient can flow from `outputs`."""
        places = {leaf._unique_id(): place for place, leaf in enumerate(leaves) if leaf is not None}
        pending, seen = [node for each in outputs if (node := each._grad_node) is not None], set()
        self._used.update(places[key] for node in pending if (key := node._unique_id()) in places)
        while pending:
            node, inputs = pending.pop(), {}
            is_function = isinstance(node, _Function)
            if (name := "" if is_function else node.name()) in _OF_SHAPE_ALONE:
                continue
            for index, (child, output) in enumerate(node.next_functions):
                if child is None or (key := child._unique_id()) in seen:
                    continue
                if key in places:
                    inputs[index] = places[key]
                elif isinstance(child, _Function) or child._input_metadata[output].dtype not in _WHOLE_NUMBERS:
                    seen.add(key)
                    pending.append(child)
            if is_function:  # Such as a bridge or a layer-parallel stack, whose backward pass gives None itself.
                node.register_hook(functools.partial(self._note_given, inputs))
            else:
                (self._listed if name == _CUSTOM else self._used).update(inputs.values())

    def _note_given(self, inputs: Mapping[int, int], given: Gradients, _: object) -> None:
        self._used.update(place for index, place in inputs.items() if given[index] is not None)

    def of(self, grads: Sequence[Tensor]) -> Gradients:
        """The targets' gradients, with None for those that are not in use."""
        used = self._used | self._listed - self._recomputed
        # A recomputed cell can also get its own weight as an argument, and then works on a detached copy of it.
        used |= {place for place in self._listed - used if not is_zero(grads[place])}
        return [grad if place in used else None for place, grad in enumerate(grads)]

    @contextlib.contextmanager
    def watching_recomputation(self) -> Iterator[None]:
        """A recomputed cell records its graph only when it runs again, within the backward pass."""
        bprop = _RecomputeCell.bprop

        def watched_bprop(cell: Any, *args: Any) -> Any:
            differentiate, own = cell.grad, set(map(id, cell.internal_params))
            self._recomputed.update(place for place, target in enumerate(self._targets) if id(target) in own)

            def watched(function: Any, weights: Any) -> Any:
                def forward(*args: Any, **kwargs: Any) -> Any:
                    output = function(*args, **kwargs)
                    self.follow(filter(_TENSORS.owns, trees.flatten(output)[0]), leaves_of(self._targets))
                    return output

                return differentiate(forward, weights)

            vars(cell)["grad"] = watched
            try:
                return bprop(cell, *args)
            finally:
                vars(cell)["grad"] = differentiate

        _RecomputeCell.bprop = watched_bprop
        try:
            yield
        finally:
            _RecomputeCell.bprop = bprop


def leaves_of(tensors: Sequence[Tensor]) -> list[Any]:
    """Their nodes in the graph that is being recorded."""
    return [tensor._grad_node for tensor in tensors]


def keys_of(tensors: Sequence[Tensor]) -> set[int]:
    return {leaf._unique_id() for leaf in leaves_of(tensors) if leaf is not None}


def leaves_behind(result: Tensor) -> dict[int, Any]:
    """By their keys, the nodes at which a backward pass from here would end."""
    seen, waiting = {}, [result._grad_node]
    while waiting:
        if (node := waiting.pop()) is not None and node._unique_id() not in seen:
            seen[node._unique_id()] = node
            waiting += [child for child, _ in node.next_functions]
    return {key: node for key, node in seen.items() if node.is_leaf()}


def is_zero(grad: Tensor) -> bool:
    """It shows that a weight may be unused, and never that it is."""
    return not _TENSORS.read_on_host(grad).any()
