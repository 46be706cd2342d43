"""What torch, Paddle and MindSpore share: a model is a tree of layers, each with a `training` flag."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from unistep.backends._aliases import with_aliases
from unistep.backends._backend import NOTHING_MOVED, Backend, LateNames, Module, Statistics, WeightInfo, normalizes
from unistep.backends._layout import Layout
from unistep.backends._tensors import Tensor


class LayerTreeBackend(Backend):
    children: ClassVar[str]  # The private attribute in which a layer keeps the dict of those right below it.

    @abc.abstractmethod
    def layers(self, module: Module) -> list[tuple[str, Module]]:
        """The module and all below it, each once, parents first, by dotted name."""

    @abc.abstractmethod
    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        """A layer's weights, without its children's."""

    @abc.abstractmethod
    def own_statistics(self, layer: Module) -> dict[str, Tensor]:
        """The tensors of a layer that its forward pass can change, by attribute."""

    @abc.abstractmethod
    def own_buffers(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        """The buffers of a layer that the framework itself would save."""

    @abc.abstractmethod
    def no_gradients(self) -> AbstractContextManager[object]: ...

    @abc.abstractmethod
    def set_mode(self, module: Module, training: bool) -> None:
        """Set the mode of a module and of all below it."""

    def without_wrappers(
        self, layers: list[tuple[str, Module]], kind: type, attribute: str
    ) -> list[tuple[str, Module]]:
        """Named as if each layer of `kind` were the one that it holds in `attribute`."""
        for prefix in reversed([path for path, layer in layers if isinstance(layer, kind)]):
            inner = f"{_joined(prefix, attribute)}."
            layers = [
                (_joined(prefix, path[len(inner) :]).rstrip(".") if f"{path}.".startswith(inner) else path, layer)
                for path, layer in layers
            ]
        return layers

    def walk(self, module: Module) -> list[Module]:
        """What `layers` gives, without the names, which cost several times as much. It runs on every step."""
        found, pending, table = {}, [module], self.children
        while pending:
            layer = pending.pop()
            if layer is not None and id(layer) not in found:
                found[id(layer)] = layer
                if len(children := vars(layer)[table]):
                    pending += reversed(children.values())
        return list(found.values())

    def layers_with_statistics(self, module: Module) -> list[Module]:
        """The layers that may have any. It runs on every step: override it for speed."""
        return self.walk(module)

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        return None

    def weights(self, module: Module) -> list[WeightInfo]:
        found: dict[int, WeightInfo] = {}
        layers = self.layers(module)
        for path, layer in layers:
            for name, weight in self.own_weights(layer):
                layout = self.layout(layer, name, tuple(weight.shape))
                full_name, trainable = _joined(path, name), self.is_trainable(weight)
                info = WeightInfo(full_name, weight, layout, normalizes(layer), trainable, from_layer=True)
                first = found.setdefault(id(weight), info)
                if layout is None and first.layout is not None:
                    # Tied between an embedding and a dense layer: torch has it as the embedding does.
                    found[id(weight)] = first._replace(layout=None)
        paths = {id(layer): path for path, layer in layers}

        def members(layer: Module) -> Iterator[tuple[str, Any]]:
            yield from self.own_weights(layer)
            for name, child in vars(layer)[self.children].items():
                if id(child) in paths:  # What a wrapper holds has the wrapper's own path.
                    yield "" if paths[id(child)] == paths[id(layer)] else name, child

        return with_aliases(found.values(), module, members)

    def trainable(self, module: Module) -> list[Tensor]:
        found = {id(w): w for layer in self.walk(module) for _, w in self.own_weights(layer)}
        return list(filter(self.is_trainable, found.values()))

    def buffers(self, module: Module) -> dict[str, Tensor]:
        layers = self.layers(module)
        return {_joined(path, name): buffer for path, layer in layers for name, buffer in self.own_buffers(layer)}

    def is_training(self, thing: Any) -> bool:
        return self.is_module(thing) and bool(thing.training)

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return contextlib.nullcontext(module) if module.training else self._in_mode(module, True)

    @contextlib.contextmanager
    def predicting(self, module: Module) -> Iterator[Module]:
        with self.no_gradients(), self._in_mode(module, False):
            yield module

    @contextlib.contextmanager
    def _in_mode(self, module: Module, training: bool) -> Iterator[Module]:
        modes = [(layer, layer.training) for _, layer in self.layers(module)]
        self.set_mode(module, training)
        try:
            yield module
        finally:
            for layer, mode in modes:
                if layer.training != mode:
                    self.set_mode(layer, mode)

    def remember_statistics(self, module: Module) -> Statistics:
        layers = self.layers_with_statistics(module)
        return self.statistics_of(module, layers) if layers else NOTHING_MOVED

    def statistics_of(self, module: Module, layers: Sequence[Module]) -> Statistics:
        tensors = self.tensors
        saved = [
            (layer, name, tensor, tensors.snapshot(tensor))
            for layer in layers
            for name, tensor in self.own_statistics(layer).items()
            if not _is_mask(tensor)
        ]

        def undo() -> None:
            for layer, name, tensor, value in saved:
                if self._was_converted(layer, tensor, getattr(layer, name)):
                    tensor = getattr(layer, name)
                    info = tensors.describe(tensor)
                    value = tensors.through_host(value, info.device, info.dtype)
                info = tensors.describe(tensor)
                with tensors.evaluating(info.device):
                    if info.shape == tuple(value.shape) and not tensors.why_not_writable(tensor, info):
                        tensors.assign(tensor, value)
                if getattr(layer, name) is not tensor:
                    self.replace_buffer(layer, name, tensor)

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            found = []
            for layer, name, tensor, value in saved:
                if (now := getattr(layer, name)) is not tensor:
                    if not tensors.owns(now) or tensors.describe(now)[:3] != tensors.describe(value)[:3]:
                        return None
                    # What has replaced the buffer may be the caller's tensor, which must not be written.
                    self.replace_buffer(layer, name, tensors.snapshot(now))
                    now = getattr(layer, name)
                elif now.shape != value.shape:
                    return None
                found.append((now, value))
            return found

        def values() -> dict[str, Tensor]:
            paths = {id(layer): path for path, layer in self.layers(module)}
            return {_joined(paths[id(layer)], name): value for layer, name, _, value in saved if id(layer) in paths}

        return Statistics(LateNames(values), undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        layers = filter(normalizes, self.layers_with_statistics(module))
        found = (tensor for layer in layers for tensor in self.own_statistics(layer).values())
        return [tensor for tensor in found if "float" in str(tensor.dtype).lower()]

    def replace_buffer(self, layer: Module, name: str, tensor: Tensor) -> None:
        setattr(layer, name, tensor)

    def _was_converted(self, layer: Module, old: Tensor, new: object) -> bool:
        """Whether a buffer was replaced by moving or casting its layer, and not by a forward pass."""
        if new is old or not self.tensors.owns(new):
            return False
        before, after = self.tensors.describe(old), self.tensors.describe(new)
        types = {self.tensors.describe(weight).dtype for _, weight in self.own_weights(layer)}
        was_cast = after.dtype != before.dtype and after.dtype in types
        return before.shape == after.shape and (before.device != after.device or was_cast)


def _is_mask(buffer: Tensor) -> bool:
    """A large boolean buffer is a constant, not worth a copy on every step. A small one may be a flag."""
    return math.prod(buffer.shape) > 1024 and "bool" in str(buffer.dtype).lower()


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
