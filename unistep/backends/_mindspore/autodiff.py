"""MindSpore's autodiff.

MindSpore gives zeros to a weight that the loss does not use, where the other frameworks give None. An optimizer would
then decay that weight. `GradientUsage` tells the two apart, from the graph that the forward pass has recorded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import mindspore

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore.internals import CustomFunction, RecomputeCell, grad_node, node_id, output_dtype
from unistep.backends._mindspore.tensors import MindSporeTensors
from unistep.backends._shared.patching import patched

_TENSORS = MindSporeTensors()
_INTEGER_TYPES = frozenset({mindspore.bool_, *mindspore.common.dtype.int_type, *mindspore.common.dtype.uint_type})
_SHAPE_ONLY_OPS = frozenset(
    {"ZerosLike", "ZerosLikeExt", "OnesLike", "OnesLikeExt", "FullLike", "NewZeros", "NewOnes", "NewFull", "NewEmpty"}
)
_CUSTOM = "CellCustomBackward"  # A cell with a `bprop`, or a recomputed one. It lists all its weights as inputs.


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
        raise UnsupportedError(
            "A step needs MindSpore's PYNATIVE_MODE. To compile the model, put @mindspore.jit on its construct."
        )
    targets = list(problem.inputs) or problem.weights()
    if problem.inputs:
        live = targets = [_TENSORS.snapshot(tensor) for tensor in targets]
    else:
        live = [w for w in targets if isinstance(w, mindspore.Parameter) and w.requires_grad]
    usage = GradientUsage(live)
    # MindSpore's has_aux rejects None, floats and objects, so aux is passed out through a list.
    auxes: list[Any] = []
    failure: list[BaseException] = []

    def loss_alone(*inputs: Tensor) -> Tensor:
        try:
            leaves = _nodes_of(inputs)  # Now, since an operation in place gives an input another node.
            loss, aux = problem.split(problem.forward(*inputs))
            usage.follow([loss], leaves or _nodes_of(live))
            auxes.append(aux)
        except BaseException as error:
            # An error that passes through value_and_grad leaves MindSpore recording for good, and later
            # even indexing fails. So the call ends normally, and the error is raised after it.
            failure.append(error)
            return mindspore.Tensor(0.0)
        return loss

    if problem.inputs:
        loss, grads = mindspore.value_and_grad(loss_alone, tuple(range(len(targets))))(*targets)
        grads = grads if isinstance(grads, tuple) else (grads,)
    elif live:
        with usage.watching_recomputation():
            loss, grads = mindspore.value_and_grad(loss_alone, None, live)()
    else:
        loss, grads = loss_alone(), ()
    if failure:
        raise failure.pop()
    found = dict(zip(map(id, live), usage.drop_unused(grads), strict=True))
    return loss, auxes.pop(), [found.get(id(target)) for target in targets]


class GradientUsage:
    """Finds which of some targets a loss depends on, during one forward and one backward pass."""

    def __init__(self, targets: Sequence[Tensor]) -> None:
        self._targets = targets
        self._used: set[int] = set()  # Like the other sets, it has indices into `targets`.
        self._listed: set[int] = set()  # The inputs of cells with a custom backward pass, used or not.
        self._recomputed: set[int] = set()  # The weights of recomputed cells whose graph has been followed.

    def follow(self, outputs: Iterable[Tensor], leaves: Sequence[Any]) -> None:
        """Record the targets to which a gradient can flow from `outputs`. `leaves` are the targets' graph nodes."""
        places = {node_id(leaf): place for place, leaf in enumerate(leaves) if leaf is not None}
        pending, seen = [node for each in outputs if (node := grad_node(each)) is not None], set()
        self._used.update(places[key] for node in pending if (key := node_id(node)) in places)
        while pending:
            node, inputs = pending.pop(), {}
            is_function = isinstance(node, CustomFunction)
            if (name := "" if is_function else node.name()) in _SHAPE_ONLY_OPS:
                continue
            for index, (child, output) in enumerate(node.next_functions):
                if child is None or (key := node_id(child)) in seen:
                    continue
                if key in places:
                    inputs[index] = places[key]
                elif isinstance(child, CustomFunction) or output_dtype(child, output) not in _INTEGER_TYPES:
                    seen.add(key)
                    pending.append(child)
            if is_function:  # Such as a bridge or a layer-parallel stack, whose backward pass gives None itself.
                node.register_hook(functools.partial(self._note_given, inputs))
            else:
                (self._listed if name == _CUSTOM else self._used).update(inputs.values())

    def _note_given(self, inputs: Mapping[int, int], given: Gradients, _: object) -> None:
        self._used.update(place for index, place in inputs.items() if given[index] is not None)

    def drop_unused(self, grads: Sequence[Tensor]) -> Gradients:
        """The targets' gradients, with None for those that are not in use."""
        used = self._used | self._listed - self._recomputed
        # A recomputed cell can also get its own weight as an argument, and then works on a detached copy of it.
        used |= {place for place in self._listed - used if not is_zero(grads[place])}
        return [grad if place in used else None for place, grad in enumerate(grads)]

    @contextlib.contextmanager
    def watching_recomputation(self) -> Iterator[None]:
        """A recomputed cell records its graph only when it runs again, within the backward pass."""
        bprop = RecomputeCell.bprop

        def watched_bprop(cell: Any, *args: Any) -> Any:
            differentiate, own = cell.grad, set(map(id, cell.internal_params))
            self._recomputed.update(place for place, target in enumerate(self._targets) if id(target) in own)

            def watched(function: Any, weights: Any) -> Any:
                def forward(*args: Any, **kwargs: Any) -> Any:
                    output = function(*args, **kwargs)
                    self.follow(filter(_TENSORS.owns, trees.flatten(output)[0]), _nodes_of(self._targets))
                    return output

                return differentiate(forward, weights)

            with patched([(cell, "grad", watched)]):
                return bprop(cell, *args)

        RecomputeCell.bprop = watched_bprop
        try:
            yield
        finally:
            RecomputeCell.bprop = bprop


def _nodes_of(tensors: Sequence[Tensor]) -> list[Any]:
    return list(map(grad_node, tensors))


def node_ids(tensors: Sequence[Tensor]) -> set[int]:
    return {node_id(leaf) for leaf in _nodes_of(tensors) if leaf is not None}


def reachable_leaves(result: Tensor) -> dict[int, Any]:
    """By id, the nodes at which a backward pass from here would end."""
    seen, waiting = {}, [grad_node(result)]
    while waiting:
        if (node := waiting.pop()) is not None and node_id(node) not in seen:
            seen[node_id(node)] = node
            waiting += [child for child, _ in node.next_functions]
    return {key: node for key, node in seen.items() if node.is_leaf()}


def is_zero(grad: Tensor) -> bool:
    """A gradient of zeros means that its weight may be unused. It is no proof of that."""
    return not _TENSORS.read_on_host(grad).any()
