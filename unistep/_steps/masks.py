"""Takes the Keras masks of aux through a graph, a detach and a join, each of which makes new tensors."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from unistep._utils import trees
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import mask_of, with_mask


class _Masked(NamedTuple):
    nest: Any
    masks: list[Tensor | None]  # Of its leaves, in order.


def packed(nest: Any) -> Any:
    """`nest` with its masks as leaves of their own, if it has any."""
    masks = list(map(mask_of, trees.leaves(nest))) if "keras" in sys.modules else []
    return _Masked(nest, masks) if any(mask is not None for mask in masks) else nest


def unpacked(nest: Any) -> Any:
    if type(nest) is not _Masked:
        return nest
    for leaf, mask in zip(trees.leaves(nest.nest), nest.masks, strict=True):
        if mask is not None:
            with_mask(leaf, mask)
    return nest.nest
