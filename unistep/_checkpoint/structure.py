"""Describes a model's layers in terms that are the same in every framework. A checkpoint records them."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from unistep.backends._capabilities.layers import (
    LAYERS,
    LayerInfo,
    LayerInspector,
    Link,
    TensorRole,
    stock_name,
    torch_spelling,
)
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._shared.weights import BridgedModule, bridged, registration


class FeatureOrder(NamedTuple):
    """The order of features that come from a flattened feature map. With one channel, or no map, there is only one."""

    channels: int = 1  # 0 if the model shows only where a map would have them.
    last: bool = False


@dataclasses.dataclass
class Layer:
    """One layer. A part is a tensor's role in it, such as "weight", or one gate of an RNN's stacked matrix."""

    kind: str = ""  # Empty for a custom layer.
    parts: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By the name of each tensor.
    unknown: list[str] = dataclasses.field(default_factory=list)  # The tensors whose layout is unknown.
    registered: list[str] = dataclasses.field(default_factory=list)  # Those whose layout the user declared.
    epsilon: float | None = None
    convolution: tuple[int, int, bool] | None = None  # Its channels in and out, and whether they come last.
    input: FeatureOrder | None = None  # None if the model does not show it.
    output: FeatureOrder | None = None
    is_keras: bool = False  # If so, its layouts are the same on every framework that Keras runs on.

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Layer:
        layer = cls(**{field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data})
        layer.input, layer.output = (side and FeatureOrder(*side) for side in (layer.input, layer.output))
        return layer


@dataclasses.dataclass
class ModelSpec:
    """A model's layers and the layouts of its tensors, as read from a manifest."""

    backend: str
    layers: dict[str, Layer]
    layouts: dict[str, Layout]  # Of every tensor, as it is stored.

    @classmethod
    def of(cls, manifest: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> ModelSpec:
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

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        """The path of the layer that holds each tensor."""
        return {name: path for path, layer in self.layers.items() for name in layer.parts}

    def without(self, names: Iterable[str]) -> dict[str, Layer]:
        """The layers that have something left once these tensors are taken out."""
        gone = set(names)
        left = {path: {n: p for n, p in layer.parts.items() if n not in gone} for path, layer in self.layers.items()}
        return {path: dataclasses.replace(self.layers[path], parts=parts) for path, parts in left.items() if parts}


def describe(
    backend: Backend, modules: Mapping[str, Module], infos: Iterable[WeightInfo], *, is_whole: bool = True
) -> dict[str, Layer]:
    """By path, in the model's order. A weight that no layer holds counts as being in torch's layout."""
    inspector, infos = backend.get(LAYERS), list(infos)
    owners: dict[str, Module] = {}
    graph = None
    if inspector is not None:
        for prefix, module in modules.items():
            named = inspector.named_layers(module)
            owners |= {(prefix + path).removesuffix("."): layer for path, layer in named.items()}
        is_alone = is_whole and not any(info.name.startswith(prefix) for prefix in modules if prefix for info in infos)
        links = [link for module in modules.values() for link in inspector.links(module)]
        graph = _LayerGraph(inspector, links, owners.values(), is_alone)
    layers: dict[str, Layer] = {}
    places = {path: place for place, path in enumerate(owners)}
    ranks: dict[str, int] = {}
    foreign: dict[str, dict[str, Layer]] = {}
    for info in infos:
        path, _, attribute = info.name.rpartition(".")
        if path not in foreign and (source := bridged(owners.get(path), attribute)):
            foreign[path] = _bridged_layers(source, path + "." * bool(path))
            layers |= foreign[path]
            ranks |= dict.fromkeys(foreign[path], places[path])
        if any(info.name in layer.parts for layer in foreign.get(path, {}).values()):
            continue
        declared = registration(owners.get(path), attribute)
        claims = [] if declared or inspector is None else _claims(inspector, owners, info.name)
        custom = TensorRole("", (torch_spelling(declared.name if declared else attribute),))
        path, role = next(iter(claims), (path, custom))
        if not (role.kind or info.from_layer or path):
            path = info.name  # A weight that nothing holds is a layer by itself, so that it has a place in the order.
        layer = layers.setdefault(key := (path + role.suffix).removeprefix("."), Layer())
        ranks[key] = places.get(_nearest(places, path), len(places)) if info.from_layer else len(places)
        layer.parts[info.name] = list(role.parts)
        layer.is_keras = info.from_layer and bool(stock_name(owners.get(_nearest(owners, path)), "keras"))
        if not role.kind:
            is_known = declared or not info.from_layer
            (layer.registered if is_known else layer.unknown).append(info.name)
        elif graph and not layer.kind:
            described, layer.kind = graph.layer_info(owners[path]), role.kind
            layer.epsilon, (layer.input, layer.output) = described.epsilon, graph.orders(owners[path])
            if described.action == "convolves":
                layer.convolution = int(described.inputs), int(described.outputs), described.channels_last
            if role.suffix.startswith(".l"):  # The upper layers of an RNN read the one below.
                layer.input = FeatureOrder()
    return {key: layers[key] for key in sorted(layers, key=ranks.__getitem__)}


def _bridged_layers(source: BridgedModule, prefix: str) -> dict[str, Layer]:
    """A bridged module's layers of known kinds, under the names that they would have if they were ported."""
    twins = {info.name: prefix + attribute for attribute, info in source.originals.items()}
    layers = describe(source.backend, {"": source.module}, source.originals.values(), is_whole=False)
    return {
        (prefix + path).removesuffix("."): dataclasses.replace(
            layer, parts={twins[n]: p for n, p in layer.parts.items()}
        )
        for path, layer in layers.items()
        if layer.kind and not (layer.unknown or layer.registered)
    }


def _nearest(layers: Container[str], path: str) -> str:
    """The path of the nearest layer, since Keras lets a plain list or dict hold weights."""
    while path and path not in layers:
        path = path.rpartition(".")[0]
    return path


def _claims(inspector: LayerInspector, owners: Mapping[str, Module], name: str) -> Iterator[tuple[str, TensorRole]]:
    """The layers above a tensor that know its place, the outermost first."""
    words = name.split(".")
    for depth in range(len(words)):
        path = ".".join(words[:depth])
        if path in owners and (role := inspector.tensor_role(owners[path], ".".join(words[depth:]))):
            yield path, role


_END, _UNSEEN = LayerInfo("vector"), LayerInfo()


class _LayerGraph:
    """Follows the links between layers, to find the features that are a flattened map."""

    def __init__(
        self, inspector: LayerInspector, links: Iterable[Link], layers: Iterable[Module], is_alone: bool
    ) -> None:
        """`is_alone` is False if there are several networks, so that one's input may be another's output."""
        self.layer_info, self._is_alone = inspector.layer_info, is_alone
        self._moves_channels = any(
            each.action == "flattens" and each.channels_last for each in map(self.layer_info, layers)
        )
        self._before: dict[int, list[Module]] = defaultdict(list)
        self._after: dict[int, list[Module]] = defaultdict(list)
        for first, second in links:
            self._before[id(second)].append(first)
            self._after[id(first)].append(second)

    def orders(self, layer: Module) -> tuple[FeatureOrder | None, FeatureOrder | None]:
        unseen = FeatureOrder(0, True) if self._moves_channels else None
        return self._order(layer, self._before, "flattens") or unseen, self._order(layer, self._after, "unflattens")

    def _order(self, layer: Module, neighbours: Mapping[int, list[Module]], change: str) -> FeatureOrder | None:
        layer, reshaping = self._next(layer, neighbours)
        if reshaping.action != change:
            # The other reshaping may join some axes of a map, as where its rows become a sequence.
            is_plain = self._is_alone if reshaping is _END else reshaping.action not in ("unknown", "unflattens")
            return FeatureOrder() if is_plain else None
        _, beyond = self._next(layer, neighbours)
        if beyond.action == "convolves":
            channels = beyond.outputs if change == "flattens" else beyond.inputs
            return FeatureOrder(int(channels), beyond.channels_last or reshaping.channels_last)
        if beyond is _END:  # The data may be images, which come in the framework's own order.
            return FeatureOrder(reshaping.inputs, reshaping.inputs > 1) if reshaping.inputs else None
        # A dense layer can act on each point of a map, or be broadcast over one.
        return FeatureOrder() if beyond.action == "vector" and reshaping.inputs < 2 else None

    def _next(self, layer: Module, neighbours: Mapping[int, list[Module]]) -> tuple[Module, LayerInfo]:
        """The nearest layer that does more than keep the order. One that is used twice has no one neighbour."""
        for _ in range(len(neighbours) + 1):
            found = neighbours.get(id(layer), [])
            if len(found) != 1:
                break
            layer = found[0]
            if layer is None:
                return None, _END
            if (described := self.layer_info(layer)).action != "keeps":
                return layer, described
        return layer, _UNSEEN
