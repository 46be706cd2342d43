"""What torch, Paddle and MindSpore share: a model is a tree of layers, each with a `training` flag."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from unistep.backends._aliases import with_aliases
from unistep.backends._interface.backend import (
    EMPTY_SNAPSHOT,
    Backend,
    BufferSnapshot,
    CustomLoader,
    ExtraState,
    LazyMapping,
    Module,
    WeightInfo,
    normalizes,
)
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import state_dicts


class LayerTreeBackend(Backend):
    children: ClassVar[str]  # The private attribute in which a layer keeps the dict of those right below it.
    parameters: ClassVar[str] = "_parameters"  # Likewise for its weights.
    transient: ClassVar[str] = (
        "_non_persistent_buffers_set"  # Likewise for the names of the buffers that are not saved.
    )

    @abc.abstractmethod
    def layers(self, module: Module) -> list[tuple[str, Module]]:
        """The module and all below it, each once, parents first, by dotted name."""

    @abc.abstractmethod
    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        """A layer's weights, without its children's."""

    @abc.abstractmethod
    def own_mutable_buffers(self, layer: Module) -> dict[str, Tensor]:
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

    def structure(self, module: Module) -> object:
        return [
            (id(layer), *vars(layer)[self.children].keys(), *vars(layer)[self.parameters].keys())
            for layer in self.walk(module)
        ]

    def layers_with_buffers(self, module: Module) -> list[Module]:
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

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        found = {}
        for path, layer in self.layers(module):
            if all(state_dicts.overrides(layer, f"{verb}_extra_state") for verb in ("get", "set")):
                found[path] = ExtraState(layer, layer.get_extra_state, functools.partial(_set_extra_state, layer))
            for name, buffer in self._saved_buffers(layer):
                if buffer is None or _joined(path, name) in saved or self.as_data(buffer) is not None:
                    write = functools.partial(self._put_saved_buffer, layer, name)
                    found[_joined(path, name)] = ExtraState(layer, functools.partial(getattr, layer, name), write)
        return found

    def own_loaders(self, module: Module) -> dict[str, CustomLoader]:
        found: dict[str, CustomLoader] = {}
        inside: set[int] = set()
        for path, layer in self.layers(module):
            if id(layer) not in inside and self.has_load_code(layer, is_root=not path):
                found[path] = state_dicts.StateDictLoader(self, layer, is_root=not path)
                inside.update(map(id, self.walk(layer)))
        return found

    def has_load_code(self, layer: Module, *, is_root: bool) -> bool:
        return state_dicts.has_load_code(layer, is_root=is_root)

    def load_state_dict(self, layer: Module, state: Mapping[str, Any], *, is_root: bool) -> None:
        """The framework's own load, of as much as `state` has."""
        if is_root and state_dicts.overrides(layer, "load_state_dict"):
            layer.load_state_dict(state)
        else:
            base = next(kind for kind in reversed(type(layer).__mro__) if "load_state_dict" in vars(kind))
            vars(base)["load_state_dict"](layer, state, strict=False)

    @abc.abstractmethod
    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        """A function that gives this very object its present shape and values again."""

    def reshape_buffers(
        self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack
    ) -> None:
        """A buffer that is None or empty on either side is a placeholder, which a forward pass fills."""
        for path, layer in self.layers(module):
            for name, buffer in self._saved_buffers(layer):
                if (make := saved.get(_joined(path, name))) is not None:
                    new = make()
                    shapes = [] if buffer is None else [self.tensors.describe(buffer).shape, tuple(new.shape)]
                    if len(set(shapes)) < 2 or any(0 in shape for shape in shapes):
                        self._put_buffer(layer, name, new, undo)

    def _saved_buffers(self, layer: Module) -> list[tuple[str, Tensor | None]]:
        """With those that are None, but for a normalisation's: there that says not to keep statistics."""
        transient, keeps_unset = getattr(layer, self.transient), not normalizes(layer)
        found = vars(layer)["_buffers"].items()
        return [(name, each) for name, each in found if name not in transient and (each is not None or keeps_unset)]

    def _put_saved_buffer(self, layer: Module, name: str, new: Tensor | None, undo: contextlib.ExitStack) -> None:
        old = getattr(layer, name)
        if old is not None and new is not None:
            if tuple(old.shape) != tuple(new.shape) and 0 not in (*old.shape, *new.shape):
                raise ValueError(f"it has shape {tuple(new.shape)} there and {tuple(old.shape)} here")
            new = new.to(old.device)
        self._put_buffer(layer, name, new, undo)

    def _put_buffer(self, layer: Module, name: str, new: Tensor | None, undo: contextlib.ExitStack) -> None:
        table = vars(layer)["_buffers"]  # Assigning an attribute would, on Paddle, refuse or copy some of these.
        undo.callback(table.__setitem__, name, table[name])
        table[name] = new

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

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        layers = self.layers_with_buffers(module)
        return self.snapshot_layers(module, layers) if layers else EMPTY_SNAPSHOT

    def snapshot_layers(self, module: Module, layers: Sequence[Module]) -> BufferSnapshot:
        tensors = self.tensors
        saved = [
            (layer, name, tensor, tensors.snapshot(tensor))
            for layer in layers
            for name, tensor in self.own_mutable_buffers(layer).items()
            if not _is_mask(tensor)
        ]

        def undo() -> None:
            for layer, name, tensor, value in saved:
                if not hasattr(layer, name):
                    continue
                if self._was_converted(layer, tensor, getattr(layer, name)):
                    tensor = getattr(layer, name)
                info = tensors.describe(tensor)
                if info[1:3] != tensors.describe(value)[1:3]:
                    value = tensors.through_host(value, info.device, info.dtype)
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
            return {
                _joined(paths[id(layer)], name): value
                for layer, name, _, value in saved
                if id(layer) in paths and getattr(getattr(layer, name, None), "shape", None) == value.shape
            }

        return BufferSnapshot(LazyMapping(values), undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        layers = filter(normalizes, self.layers_with_buffers(module))
        found = (tensor for layer in layers for tensor in self.own_mutable_buffers(layer).values())
        return [tensor for tensor in found if "float" in str(tensor.dtype).lower()]

    def replace_buffer(self, layer: Module, name: str, tensor: Tensor) -> None:
        setattr(layer, name, tensor)

    def _was_converted(self, layer: Module, old: Tensor, new: object) -> bool:
        """Whether a buffer was replaced by moving, casting or resizing its layer, and not by a forward pass."""
        if new is old or not self.tensors.owns(new):
            return False
        before, after = self.tensors.describe(old), self.tensors.describe(new)
        weights = [self.tensors.describe(weight) for _, weight in self.own_weights(layer)]
        if before.shape != after.shape:
            return bool(before.size) and normalizes(layer)
        types = {info.dtype for info in weights}
        was_cast = after.dtype != before.dtype and (after.dtype in types or normalizes(layer))
        return before.device != after.device or was_cast


def _set_extra_state(layer: Module, state: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(layer.set_extra_state, state_dicts.copied(layer.get_extra_state()))
    layer.set_extra_state(state)


def _is_mask(buffer: Tensor) -> bool:
    """A large boolean buffer is a constant, not worth a copy on every step. A small one may be a flag."""
    return math.prod(buffer.shape) > 1024 and "bool" in str(buffer.dtype).lower()


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
