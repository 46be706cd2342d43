"""The saved model and this one, in equal terms."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from unistep._checkpoint.structure import Layer
from unistep.backends._interface.layout import Layout


@dataclasses.dataclass
class Side:
    backend: str
    layers: dict[str, Layer]
    layouts: dict[str, Layout]  # Of every tensor, as it is stored.

    @classmethod
    def of(cls, manifest: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Side:
        layouts = {}
        for name, described in (manifest["weights"] | manifest["buffers"]).items():
            is_complex, layout = described["dtype"].startswith("complex"), described["layout"] or {}
            own = Layout.of(shapes[name][: -1 if is_complex else None], layout.get("axes"), layout.get("shape"))
            axes = (*own.axes, len(own.axes))
            layouts[name] = Layout(shapes[name], axes, (*own.shape, 2)) if is_complex else own
        layers = {path: Layer.from_json(layer) for path, layer in manifest["layers"].items()}
        return cls(manifest["backend"], layers, layouts)

    @functools.cached_property
    def convolutions(self) -> list[tuple[int, int, bool]]:
        return [layer.convolution for layer in self.layers.values() if layer.convolution]

    @property
    def channel_orders(self) -> set[bool]:
        return {last for _, _, last in self.convolutions}

    def owner(self, name: str) -> str:
        """The path of the layer that holds a tensor."""
        return self._owners[name]

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        return {name: path for path, layer in self.layers.items() for name in layer.parts}

    def without(self, names: Iterable[str]) -> dict[str, Layer]:
        """The layers that have something left once these tensors are taken out."""
        gone = set(names)
        left = {path: {n: p for n, p in layer.parts.items() if n not in gone} for path, layer in self.layers.items()}
        return {path: dataclasses.replace(self.layers[path], parts=parts) for path, parts in left.items() if parts}
