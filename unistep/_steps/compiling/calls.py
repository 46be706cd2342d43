"""Splits a call's arguments into a graph's inputs and the constants that it is made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._steps.compiling.guard import SCALARS
from unistep._utils import trees
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import GraphCompiler, Shape, hides_tensors
from unistep.backends._tensors import Tensor


class Call:
    """Calls with equal `key`s can share a graph, if it fits their `shapes`."""

    def __init__(self, compiler: GraphCompiler, args: Any, kwargs: Any, weight_penalties: bool, reads: bool) -> None:
        self.args, self.kwargs, self.weight_penalties, self.reads = args, kwargs, weight_penalties, reads
        leaves, self.structure = trees.flatten((tuple(args), dict(kwargs)))
        self.inputs: list[Tensor] = []
        self.shapes: list[Shape] = []
        self.constants: dict[int, Any] = {}
        kinds: list[object] = []
        for position, leaf in enumerate(leaves):
            if (element_type := compiler.input_type(leaf)) is not None:
                self.inputs.append(leaf)
                self.shapes.append(tuple(leaf.shape))
                kinds.append((element_type, len(self.shapes[-1])))
            else:
                self.constants[position] = leaf
                kinds.append(_constant_key(leaf))
        self.key = (self.structure, kinds, weight_penalties or not compiler.has_penalties, reads)

    def arguments(self, inputs: Sequence[Tensor]) -> Any:
        """`(args, kwargs)`, in new containers, with other tensors."""
        rest, constants = iter(inputs), self.constants
        count = len(inputs) + len(constants)
        return trees.unflatten(self.structure, [constants[i] if i in constants else next(rest) for i in range(count)])

    def obstacle(self, compiler: GraphCompiler, is_tensor: Callable[[object], bool]) -> str:
        """Why some of the data cannot be an input."""
        for leaf in self.constants.values():
            is_data = is_tensor(leaf) or isinstance(leaf, np.ndarray) or hides_tensors(leaf, is_tensor)
            if is_data and not compiler.is_variable(leaf):
                return (
                    f"an argument is a {type_name(leaf)} that a graph cannot take. Pass plain dense tensors, "
                    "alone or in tuples, lists and dicts"
                )
        return ""


def _constant_key(leaf: Any) -> object:
    """A trace keeps its constants alive, so no other object can get the id of one."""
    if isinstance(leaf, SCALARS):
        return type(leaf), repr(leaf)
    is_method = hasattr(type(leaf), "__func__")  # Each look-up makes another.
    return (id(leaf.__self__), id(leaf.__func__)) if is_method else id(leaf)


def fits(general: Sequence[Shape], shapes: Sequence[Shape]) -> bool:
    return general == shapes or covering([general, shapes]) == general


def covering(seen: Sequence[Sequence[Shape]]) -> list[Shape]:
    """Shapes with None for each size that has varied."""
    return [
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*seen, strict=True)
    ]
