"""Describes a model's layers in terms that all frameworks share, so that its weights can be loaded into another.

The functions here serve the implementations of `LayerInspector`. They recognise layers by their classes' names.
"""

from __future__ import annotations

import abc
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, Protocol, TypeAlias

from unistep.backends._interface.backend import Capability, Module, normalizes

Link: TypeAlias = tuple[Module | None, Module | None]


class TensorRole(NamedTuple):
    """What a tensor is to its layer, such as the bias of a dense layer.

    Attributes:
        kind: The kind of layer: `"dense"`, `"convolution"`, `"embedding"`, `"normalisation"` and so on. Layers of one
            kind compute the same function from the same parts.
        parts: torch's name for the tensor, such as `("weight",)`. If it stacks equal blocks along its first axis in
            torch's layout, as an LSTM's gates are stacked, one name for each block.
        suffix: Added to the layer's path if the layer holds several of that kind, as a bidirectional LSTM does.
    """

    kind: str
    parts: tuple[str, ...]
    suffix: str = ""


class LayerInfo(NamedTuple):
    """What a layer does to the order of its features.

    A dense layer after a flattened feature map needs its inputs permuted between channels-first and channels-last.

    Attributes:
        action: `"keeps"` leaves the channels where they are, and `"vector"` returns features that are not a map.
        channels_last: Of a convolution, or of a flatten that moves the channels last wherever they were.
        inputs: A convolution's input channels. For a reshape, the channels that its map would have as an image.
        outputs: A convolution's output channels.
        epsilon: A normalisation's epsilon.
    """

    action: Literal["convolves", "flattens", "unflattens", "keeps", "vector", "unknown"] = "unknown"
    channels_last: bool = False
    inputs: int = 0
    outputs: int = 0
    epsilon: float | None = None


class LayerInspector(Protocol):
    """Describes a framework's layers in terms that all frameworks share. A backend provides one as `LAYERS`.

    With it, a checkpoint records what kind each layer is, and so loads into another framework's model without a
    `mapping`. A subclass must define `named_layers` and `tensor_role`.
    """

    @abc.abstractmethod
    def named_layers(self, module: Module) -> dict[str, Module]:
        """The module and all of its sublayers, by dotted path, parents first. The module's own path is empty."""

    @abc.abstractmethod
    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        """The role of the tensor with this name below a layer, or None if the layer does not know it."""

    def layer_info(self, layer: Module) -> LayerInfo:
        """What a layer does to the order of its features. By default that is unknown."""
        return LayerInfo()

    def links(self, module: Module) -> Iterable[Link]:
        """The pairs of layers of which the first is known to feed the second. None is the model's input or output."""
        return ()


LAYERS = Capability[LayerInspector]("describe its layers")
"""The capability whose provider returns a `LayerInspector`."""

_TORCH_NAMES = {
    "weight": ("kernel", "gamma", "scale", "embeddings", "embedding_table", "depthwise_kernel"),
    "bias": ("beta",),
    "running_mean": ("moving_mean", "_mean"),
    "running_var": ("moving_variance", "_variance"),
}
_SPELLINGS = {spelling: name for name, spellings in _TORCH_NAMES.items() for spelling in spellings}
COUNTER = "num_batches_tracked"
GATES = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}

_KINDS = {
    r"(Lazy)?Linear|Dense|EinsumDense|NonDynamicallyQuantizableLinear": "dense",
    r"(Lazy|Depthwise)?Conv\d[dD]": "convolution",
    r"(Lazy)?ConvTranspose\d[dD]|Conv\d[dD]Transpose": "transposed convolution",
    r"Embedding(Ext|Bag|Lookup)?": "embedding",
    r"Bilinear|BiDense": "bilinear",
    r"PReLU(Ext)?": "PReLU",
}
_KEEPS = re.compile(
    r"(Adaptive|Fractional|LP)?(Avg|Average|Max)?Pool\w*|\w*Dropout\w*|\w*Pad(ding)?(\d[dD])?|Cropping\dD|Up[sS]ampl\w+"
    r"|Identity|Activation|Gaussian\w+|[RP]?ReLU6?|LeakyReLU|[CSG]?e?E?LU|Si?LU|Swish|Mish|Tanh|Sigmoid|Softplus"
    r"|Softsign|H(ard)?(swish|Swish|sigmoid|Sigmoid|tanh)|Silu|SeLU|(Log)?Softmax"
)
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(?:_l(\d+))?(_reverse)?")
_PROJECTION = re.compile(r"(in|q|k|v|out)_proj[._](weight|bias)")
_ATTENTION = {"q": "query", "k": "key", "v": "value", "out": "output"}


def torch_spelling(attribute: str) -> str:
    return _SPELLINGS.get(attribute, attribute)


def stock_name(layer: Module, package: str) -> str:
    """The name of the framework's own class that a layer is, or derives from."""
    return next((kind.__name__ for kind in type(layer).__mro__ if kind.__module__.partition(".")[0] == package), "")


def is_stock(layer: Module, package: str) -> bool:
    """Whether the layer's own class is the framework's."""
    return type(layer).__module__.partition(".")[0] == package


def simple_kind(layer: Module, package: str) -> str:
    """The kind of a layer whose tensors are not stacks of blocks, or "" if it is not known."""
    if normalizes(layer):
        return "normalisation"
    stock = stock_name(layer, package)
    return next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, stock)), "")


def simple_role(layer: Module, name: str, package: str) -> TensorRole | None:
    kind, part = simple_kind(layer, package), torch_spelling(name)
    if kind == "PReLU" and name in ("_weight", "w", "alpha"):
        part = "weight"
    return TensorRole(kind, (part,)) if kind and part in (*_TORCH_NAMES, COUNTER) else None


def gate_parts(role: str, gates: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{role}.{gate}" for gate in gates)


def attention_kind(heads: int) -> str:
    return f"attention with {heads} heads"


def common_layer_info(layer: Module, package: str) -> LayerInfo:
    """For any layer but a convolution. A user's subclass is unknown, since it may override the forward pass."""
    if normalizes(layer):
        values = (getattr(layer, name, None) for name in ("eps", "epsilon", "_epsilon"))
        epsilon = next((value for value in values if isinstance(value, float)), None)
        return LayerInfo("keeps" if is_stock(layer, package) else "unknown", epsilon=epsilon)
    name = type(layer).__name__ if is_stock(layer, package) else ""
    if _KEEPS.fullmatch(name):
        return LayerInfo("keeps")
    if name.startswith("Global") or (name and simple_kind(layer, package) in ("dense", "embedding")):
        return LayerInfo("vector")
    return LayerInfo("flattens" if name == "Flatten" else "unflattens" if name == "Unflatten" else "unknown")


def sequence_links(layers: Iterable[Module], members: Callable[[Module], list[Module] | None]) -> Iterator[Link]:
    """The links inside sequential containers.

    `layers` starts with the model itself. `members` returns a container's layers, and None for any other layer.
    """
    inner: set[int] = set()

    def unrolled(layer: Module) -> list[Module]:
        if (children := members(layer)) is None:
            return [layer]
        inner.add(id(layer))
        return [leaf for child in children for leaf in unrolled(child)]

    for index, layer in enumerate(layers):
        if id(layer) not in inner and members(layer) is not None:
            yield from itertools.pairwise(unrolled(layer) if index else [None, *unrolled(layer), None])


@dataclasses.dataclass
class TorchLikeInspector(LayerInspector):
    """For torch, Paddle and MindSpore, whose layers and weights have much the same names."""

    package: str
    layers: Callable[[Module], Iterable[tuple[str, Module]]]
    convolution_info: Callable[[Module], LayerInfo]
    sequential: type
    forward: str  # The name of the method that computes a layer's output.

    def named_layers(self, module: Module) -> dict[str, Module]:
        return dict(self.layers(module))

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        stock = stock_name(layer, self.package)
        cell = stock.removeprefix("Simple").removesuffix("Cell")
        if cell in GATES and (found := _RECURRENT.fullmatch(name)):
            kind, side, depth, reverse = found.groups()
            suffix = (f".l{depth}" if depth not in (None, "0") else "") + (".reverse" if reverse else "")
            return TensorRole(cell, gate_parts(f"{'input' if side == 'ih' else 'hidden'}_{kind}", GATES[cell]), suffix)
        if stock.lower() == "multiheadattention" and (found := _PROJECTION.fullmatch(name)):
            roles = ("query", "key", "value") if found[1] == "in" else (_ATTENTION[found[1]],)
            return TensorRole(attention_kind(layer.num_heads), tuple(f"{role}.{found[2]}" for role in roles))
        return simple_role(layer, name, self.package)

    def layer_info(self, layer: Module) -> LayerInfo:
        convolves = simple_kind(layer, self.package).endswith("convolution")
        return self.convolution_info(layer) if convolves else common_layer_info(layer, self.package)

    def links(self, module: Module) -> Iterator[Link]:
        def members(layer: Module) -> list[Module] | None:
            cls, stock, forward = type(layer), self.sequential, self.forward
            return list(layer) if issubclass(cls, stock) and getattr(cls, forward) is getattr(stock, forward) else None

        return sequence_links(self.named_layers(module).values(), members)
