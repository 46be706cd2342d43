"""A model as neutral layers, which are the same in every framework. A checkpoint records them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from unistep.backends._backend import Backend, Module, WeightInfo
from unistep.backends._layers import Facts, Link, Piece, torch_spelling
from unistep.backends._registered import registration


class Order(NamedTuple):
    """How some features came from a feature map. With one channel, or no map at all, there is only one order."""

    channels: int = 1
    last: bool = False


@dataclasses.dataclass
class Layer:
    kind: str = ""  # Empty for the user's own.
    parts: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Each tensor's, by its name.
    unknown: list[str] = dataclasses.field(default_factory=list)  # The tensors of whose layout nothing says.
    registered: list[str] = dataclasses.field(default_factory=list)  # Those for which the user has said.
    epsilon: float | None = None
    convolution: tuple[int, int, bool] | None = None  # Its channels in and out, and whether they come last.
    input: Order | None = None  # None if the model does not show it.
    output: Order | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Layer:
        layer = cls(**{field.name: data[field.name] for field in dataclasses.fields(cls)})
        layer.input, layer.output = (side and Order(*side) for side in (layer.input, layer.output))
        return layer


def describe(backend: Backend, modules: Mapping[str, Module], infos: Iterable[WeightInfo]) -> dict[str, Layer]:
    """By path, in the order of their first tensors. A weight that no layer holds counts as being in torch's layout."""
    part: Any = backend.part("layers", "describe its layers") if backend.has_part("layers") else None
    modules = modules if part else {}
    owners = {
        (prefix + path).removesuffix("."): layer
        for prefix, module in modules.items()
        for path, layer in part.named(module).items()
    }
    graph = _Graph(part, [link for module in modules.values() for link in part.links(module)]) if part else None
    layers: dict[str, Layer] = {}
    for info in infos:
        path, _, attribute = info.name.rpartition(".")
        declared = registration(owners.get(path), attribute)
        claims = [] if declared or part is None else _claims(part, owners, info.name)
        path, piece = next(iter(claims), (path, Piece("", (torch_spelling(declared.name if declared else attribute),))))
        if not (piece.kind or info.from_layer or path):
            path = info.name  # A weight that nothing holds is a layer by itself, so that it has a place in the order.
        layer = layers.setdefault((path + piece.suffix).removeprefix("."), Layer())
        layer.parts[info.name] = list(piece.parts)
        if not piece.kind:
            is_known = declared or not info.from_layer
            (layer.registered if is_known else layer.unknown).append(info.name)
        elif graph and not layer.kind:
            facts, layer.kind = graph.facts(owners[path]), piece.kind
            layer.epsilon, (layer.input, layer.output) = facts.epsilon, graph.orders(owners[path])
            if facts.action == "convolves":
                layer.convolution = facts.inputs, facts.outputs, facts.channels_last
            if piece.suffix.startswith(".l"):  # The upper layers of an RNN read the one below.
                layer.input = Order()
    return layers


def _claims(part: Any, owners: Mapping[str, Module], name: str) -> Iterator[tuple[str, Piece]]:
    """The layers above a tensor that know its place, the outermost first."""
    words = name.split(".")
    for depth in range(len(words)):
        path = ".".join(words[:depth])
        if path in owners and (piece := part.piece(owners[path], ".".join(words[depth:]))):
            yield path, piece


_END, _UNSEEN = Facts("vector"), Facts()


class _Graph:
    """Follows the links between layers, to find the features that are a flattened map."""

    def __init__(self, part: Any, links: Iterable[Link]) -> None:
        self.facts = part.facts
        self._before: dict[int, list[Module]] = defaultdict(list)
        self._after: dict[int, list[Module]] = defaultdict(list)
        for first, second in links:
            self._before[id(second)].append(first)
            self._after[id(first)].append(second)

    def orders(self, layer: Module) -> tuple[Order | None, Order | None]:
        return self._order(layer, self._before, "flattens"), self._order(layer, self._after, "unflattens")

    def _order(self, layer: Module, neighbours: Mapping[int, list[Module]], change: str) -> Order | None:
        layer, reshaping = self._next(layer, neighbours)
        if reshaping.action != change:
            return None if reshaping.action == "unknown" else Order()
        _, beyond = self._next(layer, neighbours)
        if beyond.action == "convolves":
            channels = beyond.outputs if change == "flattens" else beyond.inputs
            return Order(channels, beyond.channels_last or reshaping.channels_last)
        return Order() if beyond.action == "vector" else None

    def _next(self, layer: Module, neighbours: Mapping[int, list[Module]]) -> tuple[Module, Facts]:
        """The nearest layer that does more than keep the order. One that is used twice has no one neighbour."""
        for _ in range(len(neighbours) + 1):
            found = neighbours.get(id(layer), [])
            if len(found) != 1:
                break
            layer = found[0]
            if layer is None:
                return None, _END
            if (facts := self.facts(layer)).action != "keeps":
                return layer, facts
        return layer, _UNSEEN
