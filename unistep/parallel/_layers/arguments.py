"""The further arguments of a stack's call. Like its input, they are rank 0's.

The layers before the stack may have drawn them at random, and each rank has generators of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep._utils import trees
from unistep.backends._interface.tensors import Tensors


def described(tensors: Tensors, nest: Any) -> str:
    """What must be equal on all ranks, as the end of a sentence."""
    leaves, structure = trees.flatten(nest)
    paths = (path[1:] for path, leaf in zip(trees.paths(structure), leaves, strict=True) if _travels(tensors, leaf))
    names = ", ".join(".".join(map(str, path)) for path in paths)
    return names and f" and the further arguments {names}"


def of_first_rank(tensors: Tensors, wire: ProcessGroup, nest: Any) -> Any:
    leaves, structure = trees.flatten(nest)
    own = {place: leaf for place, leaf in enumerate(leaves) if _travels(tensors, leaf)}
    if wire.size == 1 or not own:
        return nest
    for place, value in wire.broadcast("a LayerParallel's arguments", own).items():
        if tensors.owns(value) and tensors.owns(own[place]):
            info, device = tensors.describe(value), tensors.describe(own[place]).device
            leaves[place] = value if info.device == device else tensors.through_host(value, device, info.dtype)
        else:
            leaves[place] = value
    return trees.unflatten(structure, leaves)


def _travels(tensors: Tensors, leaf: object) -> bool:
    if isinstance(leaf, int | float | np.ndarray | np.generic):
        return True
    return tensors.owns(leaf) and not tensors.sparse.is_sparse(leaf)  # A sparse one would arrive dense.
