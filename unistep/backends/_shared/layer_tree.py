"""What the torch, Paddle and MindSpore backends share.

In these frameworks a model is a tree of layers. Each layer has a `training` flag, and dicts of its sublayers, weights
and buffers.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from unistep.backends._capabilities.layers import LAYERS, LayerInfo, LayerInspector, TorchLikeInspector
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
from unistep.backends._shared.reach import FRAMEWORKS
from unistep.backends._shared.weights import with_aliases

_EXTRA_STATE = "_extra_state"
_MODE_SWITCHES = frozenset({"train", "eval", "set_train", "set_eval"})
# The load code of these modules only reads old releases' files, or moves shards. A checkpoint needs neither.
_IGNORED_LOAD_CODE = (
    *("torch.nn.utils.", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch._dynamo."),
    *("torch.distributed.", "paddle.distributed.", "tensorlayerx."),
)


class LayerTreeBackend(Backend):
    """A subclass describes one layer, in the abstract methods. This class extends that to the whole tree."""

    layer_class: ClassVar[Any]
    sequential: ClassVar[type]
    forward_method: ClassVar[str] = "forward"
    trainable_flag: ClassVar[str] = "requires_grad"  # The attribute that freezes a weight.
    statistics_are_weights: ClassVar[bool] = False  # Whether BatchNorm keeps its running statistics as frozen weights.
    # The names of the private attributes that hold a layer's sublayers, its weights and its non-persistent buffers.
    children: ClassVar[str]
    parameters: ClassVar[str] = "_parameters"
    transient: ClassVar[str] = "_non_persistent_buffers_set"

    @abc.abstractmethod
    def layers(self, module: Module) -> list[tuple[str, Module]]:
        """The module and its sublayers, each once, parents first, by dotted name."""

    @abc.abstractmethod
    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        """A layer's weights, without its sublayers'."""

    @abc.abstractmethod
    def dense_buffers(self, layer: Module) -> dict[str, Tensor]:
        """Those of a layer's own buffers that can be copied and written, by attribute."""

    @abc.abstractmethod
    def convolution_info(self, layer: Module) -> LayerInfo: ...

    @abc.abstractmethod
    def set_mode(self, module: Module, training: bool) -> None:
        """Set the mode of a module and of its sublayers."""

    def no_gradients(self) -> AbstractContextManager[object]:
        """By default it does nothing, for a framework that records a graph only on request."""
        return contextlib.nullcontext()

    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        """A function that restores this tensor object to its current shape and values."""
        return functools.partial(self.tensors.assign, tensor, self.tensors.snapshot(tensor))

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        """How one of a layer's weights maps onto torch's, or None if it is stored the same way."""
        return None

    def is_module(self, thing: object) -> bool:
        return isinstance(thing, self.layer_class)

    def own_buffers(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        """The buffers of a layer that the framework itself would save."""
        transient = getattr(layer, self.transient)
        return [(name, buffer) for name, buffer in self.dense_buffers(layer).items() if name not in transient]

    def own_mutable_buffers(self, layer: Module) -> dict[str, Tensor]:
        """The tensors of a layer that its forward pass can change, by attribute."""
        found = self.dense_buffers(layer)
        if self.statistics_are_weights and normalizes(layer):
            found.update((name, weight) for name, weight in self.own_weights(layer) if not self.is_trainable(weight))
        return found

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
        """The layers that may have mutable buffers. It runs on every step: override it for speed."""
        return self.walk(module)

    def weights(self, module: Module) -> list[WeightInfo]:
        found: dict[int, WeightInfo] = {}
        layers = self.layers(module)
        for path, layer in layers:
            for name, weight in self.own_weights(layer):
                layout = self.layout(layer, name, tuple(weight.shape))
                full_name, trainable = _join_path(path, name), self.is_trainable(weight)
                info = WeightInfo(full_name, weight, layout, normalizes(layer), trainable, from_layer=True)
                first = found.setdefault(id(weight), info)
                if layout is None and first.layout is not None:
                    # Tied between an embedding and a dense layer. The embedding's layout is torch's.
                    found[id(weight)] = first._replace(layout=None)
        paths = {id(layer): path for path, layer in layers}

        def members(layer: Module) -> Iterator[tuple[str, Any]]:
            yield from self.own_weights(layer)
            for name, child in vars(layer)[self.children].items():
                if id(child) in paths:  # A wrapper such as DDP adds nothing to the path.
                    yield "" if paths[id(child)] == paths[id(layer)] else name, child

        return with_aliases(found.values(), module, members)

    def trainable(self, module: Module) -> list[Tensor]:
        found = {id(w): w for layer in self.walk(module) for _, w in self.own_weights(layer)}
        return list(filter(self.is_trainable, found.values()))

    def buffers(self, module: Module) -> dict[str, Tensor]:
        layers = self.layers(module)
        return {_join_path(path, name): buffer for path, layer in layers for name, buffer in self.own_buffers(layer)}

    # Checkpoints

    @LAYERS.provider
    def _load_layers(self) -> LayerInspector:
        return TorchLikeInspector(self.name, self.layers, self.convolution_info, self.sequential, self.forward_method)

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        found = {}
        for path, layer in self.layers(module):
            if all(overrides(layer, f"{verb}_extra_state") for verb in ("get", "set")):
                found[path] = ExtraState(layer, layer.get_extra_state, functools.partial(_set_extra_state, layer))
            for name, buffer in self._saved_buffers(layer):
                if buffer is None or _join_path(path, name) in saved or self.as_data(buffer) is not None:
                    write = functools.partial(_put_saved_buffer, layer, name)
                    found[_join_path(path, name)] = ExtraState(layer, functools.partial(getattr, layer, name), write)
        return found

    def custom_loaders(self, module: Module) -> dict[str, CustomLoader]:
        found: dict[str, CustomLoader] = {}
        inside: set[int] = set()
        for path, layer in self.layers(module):
            if id(layer) not in inside and self.has_load_code(layer, is_root=not path):
                found[path] = _StateDictLoader(self, layer, is_root=not path)
                inside.update(map(id, self.walk(layer)))
        return found

    def has_load_code(self, layer: Module, *, is_root: bool) -> bool:
        """Whether the layer loads its state with custom code. Only the root's `load_state_dict` is ever called."""
        tables = (getattr(layer, f"_load_state_dict_{when}_hooks") for when in ("pre", "post"))
        hooks = (getattr(hook, "hook", hook) for table in tables for hook in table.values())
        return (
            overrides(layer, "_load_from_state_dict")
            or (is_root and overrides(layer, "load_state_dict"))
            or any(not str(getattr(hook, "__module__", "")).startswith(_IGNORED_LOAD_CODE) for hook in hooks)
        )

    def load_state_dict(self, layer: Module, state: Mapping[str, Any], *, is_root: bool) -> None:
        """Call the framework's own `load_state_dict`. Keys may be missing from `state`."""
        if is_root and overrides(layer, "load_state_dict"):
            layer.load_state_dict(state)
        else:
            base = next(kind for kind in reversed(type(layer).__mro__) if "load_state_dict" in vars(kind))
            vars(base)["load_state_dict"](layer, state, strict=False)

    def reshape_buffers(
        self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack
    ) -> None:
        """A buffer that is None or empty on either side is a placeholder, which a forward pass fills."""
        for path, layer in self.layers(module):
            for name, buffer in self._saved_buffers(layer):
                if (make := saved.get(_join_path(path, name))) is not None:
                    new = make()
                    shapes = [] if buffer is None else [self.tensors.describe(buffer).shape, tuple(new.shape)]
                    if len(set(shapes)) < 2 or any(0 in shape for shape in shapes):
                        _put_buffer(layer, name, new, undo)

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        for weight, flag in flags:
            # The two differ for a weight that is not a leaf, whose flag cannot be set.
            if self.is_trainable(weight) != flag and getattr(weight, self.trainable_flag) != flag:
                setattr(weight, self.trainable_flag, flag)

    def _saved_buffers(self, layer: Module) -> list[tuple[str, Tensor | None]]:
        """The persistent buffers, None ones too. In a normalisation None means that it keeps no statistics."""
        transient, keeps_unset = getattr(layer, self.transient), not normalizes(layer)
        found = vars(layer)["_buffers"].items()
        return [(name, each) for name, each in found if name not in transient and (each is not None or keeps_unset)]

    # Modes

    def is_training(self, thing: Any) -> bool:
        return isinstance(thing, self.layer_class) and bool(thing.training)

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return contextlib.nullcontext(module) if module.training else self._in_mode(module, True)

    @contextlib.contextmanager
    def predicting(self, module: Module) -> Iterator[Module]:
        with self.no_gradients(), self._in_mode(module, False):
            yield module

    def may_merge_adapters(self, thing: object) -> bool:
        layers = self.walk(thing) if self.is_module(thing) else ()
        return any(_overrides_mode_switch(each.__class__) or vars(each).keys() & _MODE_SWITCHES for each in layers)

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

    # Snapshots of buffers

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        layers = self.layers_with_buffers(module)
        return self.snapshot_layers(module, layers) if layers else EMPTY_SNAPSHOT

    def snapshot_layers(self, module: Module, layers: Sequence[Module]) -> BufferSnapshot:
        """`snapshot_buffers`, given those of the module's layers that have any."""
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
                _join_path(paths[id(layer)], name): value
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
        if before.shape != after.shape:
            return bool(before.size) and normalizes(layer)
        types = {self.tensors.describe(weight).dtype for _, weight in self.own_weights(layer)}
        was_cast = after.dtype != before.dtype and (after.dtype in types or normalizes(layer))
        return before.device != after.device or was_cast


class _StateDictLoader(CustomLoader):
    """A layer with a `load_state_dict` hook or override.

    Such code may resize a buffer, materialise a lazy weight, keep entries that are not tensors, or compute something
    from the weights. It is given the layer's live tensors wherever those fit, so the model is never copied.
    """

    def __init__(self, backend: LayerTreeBackend, layer: Module, *, is_root: bool) -> None:
        self._backend, self.layer, self._is_root = backend, layer, is_root

    def entries(self) -> dict[str, Any]:
        registered = dict(self._registered())
        places = set(map(self._memory_key, registered.values())) - {None}
        return {
            key: value
            for key, value in self.layer.state_dict().items()
            if not (key in registered or key.endswith(_EXTRA_STATE) or self._memory_key(value) in places)
        }

    def load(
        self, entries: Mapping[str, Any] | None, tensors: Mapping[str, Tensor], undo: contextlib.ExitStack
    ) -> None:
        state, registered = self._live_state(), dict(self._registered())
        if entries is not None:
            for key in (present := self.entries()):
                del state[key]
            state.update(entries)
            undo.callback(self._load_entries, _copy_if_possible(present))
        for layer in self._backend.walk(self.layer):
            attributes = {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(layer).items()}
            undo.callback(_restore_attributes, layer, attributes)
        renamed = {self._memory_key(value): key for key, value in state.items() if key not in registered}
        for name, key in self._keys(tensors).items():
            if key in registered:
                undo.callback(self._backend.snapshot_tensor(registered[key]))
                place = None if key in state else self._memory_key(registered[key])
                key = renamed.get(place, key) if place else key
            state[key] = tensors[name]
        self._backend.load_state_dict(self.layer, state, is_root=self._is_root)

    def replay(self) -> None:
        backend = self._backend
        held = [
            (layer, name, tensor)
            for layer in backend.walk(self.layer)
            for name, tensor in (*backend.own_weights(layer), *backend.own_buffers(layer))
        ]
        try:
            self._load_entries(_copy_if_possible(self.entries()))
        finally:  # The optimizer's state belongs to these very tensors.
            for layer, name, tensor in held:
                if getattr(layer, name, tensor) is not tensor:
                    backend.replace_buffer(layer, name, tensor)

    def _load_entries(self, entries: Mapping[str, Any]) -> None:
        state = self._live_state()
        state.update(entries)
        self._backend.load_state_dict(self.layer, state, is_root=self._is_root)

    def _live_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.layer.state_dict()  # A plain dict would lose its metadata.
        tensors = self._backend.tensors
        for key, value in list(state.items()):
            if key.endswith(_EXTRA_STATE):
                state[key] = _copy_if_possible(value)
            elif tensors.owns(value) and tensors.describe(value).defect:
                del state[key]
        return state

    def _sublayers(self, layer: Module, prefix: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """The layer and its sublayers. A shared one comes once for each prefix that it has in the state dict."""
        yield prefix, layer
        for name, child in vars(layer)[self._backend.children].items():
            if child is not None and id(child) not in above:
                yield from self._sublayers(child, f"{prefix}{name}.", (*above, id(layer)))

    def _registered(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, layer in self._sublayers(self.layer, ""):
            for table in (self._backend.parameters, "_buffers"):
                yield from ((prefix + name, each) for name, each in vars(layer)[table].items() if each is not None)

    def _keys(self, names: Mapping[str, object]) -> dict[str, str]:
        """The state dict's key for each of unistep's names, which leave out wrappers such as torch.compile's."""
        prefixes = {id(layer): prefix for prefix, layer in reversed(list(self._sublayers(self.layer, "")))}
        known = {path: prefixes.get(id(layer), f"{path}.") for path, layer in self._backend.layers(self.layer)}
        split = {name: name.rpartition(".") for name in names}
        return {name: known[path] + last if path in known else name for name, (path, _, last) in split.items()}

    def _memory_key(self, value: object) -> object:
        """Equal for a tensor and the view of it that a state dict has."""
        tensors = self._backend.tensors
        info = tensors.describe(value) if tensors.owns(value) else None
        if info is None or info.strides is None or info.defect or not info.size:
            return None
        return tensors.addresses([value])[0], info.shape, info.strides, info.dtype


def _restore_attributes(layer: Module, attributes: dict[str, Any]) -> None:
    """Dicts are refilled and not replaced, because a hook's handle refers to its dict."""
    own: Any = vars(layer)
    for name in own.keys() - attributes.keys():
        del own[name]
    for name, value in attributes.items():
        if isinstance(value, dict) and isinstance(own.get(name), dict):
            own[name].clear()
            own[name].update(value)
        else:
            own[name] = value


def without_wrappers(layers: list[tuple[str, Module]], kind: type, attribute: str) -> list[tuple[str, Module]]:
    """Rename layers as if each wrapper of class `kind` were the layer that it holds in `attribute`."""
    for prefix in reversed([path for path, layer in layers if isinstance(layer, kind)]):
        inner = f"{_join_path(prefix, attribute)}."
        layers = [
            (_join_path(prefix, path[len(inner) :]).rstrip(".") if f"{path}.".startswith(inner) else path, layer)
            for path, layer in layers
        ]
    return layers


def overrides(layer: Module, method: str) -> bool:
    """Whether a class of the layer's overrides this method of the framework's base class."""
    owners = [kind for kind in type(layer).__mro__ if method in vars(kind)]
    return any(not kind.__module__.startswith(_IGNORED_LOAD_CODE) for kind in owners[:-1])


@functools.lru_cache(maxsize=1024)
def _overrides_mode_switch(kind: Any) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in FRAMEWORKS)
    return any(vars(base).keys() & _MODE_SWITCHES for base in bases)


def _copy_if_possible(state: Any) -> Any:
    """A layer's state can be the very objects that a load then overwrites."""
    try:
        return copy.deepcopy(state)
    except (RuntimeError, TypeError):
        return state


def _set_extra_state(layer: Module, state: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(layer.set_extra_state, _copy_if_possible(layer.get_extra_state()))
    layer.set_extra_state(state)


def _put_saved_buffer(layer: Module, name: str, new: Tensor | None, undo: contextlib.ExitStack) -> None:
    old = getattr(layer, name)
    if old is not None and new is not None:
        if tuple(old.shape) != tuple(new.shape) and 0 not in (*old.shape, *new.shape):
            raise ValueError(f"it has shape {tuple(new.shape)} there and {tuple(old.shape)} here")
        new = new.to(old.device)
    _put_buffer(layer, name, new, undo)


def _put_buffer(layer: Module, name: str, new: Tensor | None, undo: contextlib.ExitStack) -> None:
    table = vars(layer)["_buffers"]  # Assigning an attribute would, on Paddle, refuse or copy some of these.
    undo.callback(table.__setitem__, name, table[name])
    table[name] = new


def _is_mask(buffer: Tensor) -> bool:
    """A large boolean buffer is a constant, not worth a copy on every step. A small one may be a flag."""
    return math.prod(buffer.shape) > 1024 and "bool" in str(buffer.dtype).lower()


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
