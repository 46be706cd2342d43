"""Which weights a log holds, in what order and under which names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unistep._checkpoint import structure
from unistep._recording.measure import Block
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._tensors import ITEM_SIZE

# BatchNorm's averages are weights in some frameworks only, and Keras estimates the variance in another way.
_STATISTICS = (["running_mean"], ["running_var"])


class Listing(NamedTuple):
    blocks: dict[str, list[Block]]  # By the name of their weight.
    order: list[str]  # The blocks' names.

    @classmethod
    def of(cls, backend: Backend, modules: Mapping[str, Module], infos: Sequence[WeightInfo]) -> Listing:
        by_name, listing = {info.name: info for info in infos}, cls({}, [])
        for path, layer in structure.describe(backend, modules, infos).items():
            found = []
            for name, parts in layer.parts.items():
                is_statistic = parts in _STATISTICS and not by_name[name].trainable
                if not is_statistic and backend.tensors.describe(by_name[name].weight).dtype in ITEM_SIZE:
                    listing.blocks[name] = [
                        Block(f"{name}:{part}" if len(parts) > 1 else name, f"{path}.{part}".removeprefix("."))
                        for part in parts
                    ]
                    found += listing.blocks[name]
            # Each framework has its own order of gates and projections, and pairing by order needs one.
            is_packed = any("." in part for parts in layer.parts.values() for part in parts)
            listing.order.extend(block.name for block in (sorted(found, key=lambda b: b.place) if is_packed else found))
        return listing
