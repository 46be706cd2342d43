"""Layers that load their state dict by code of their own: a hook, or a method that they override.

Such code may resize a buffer, make a lazy weight, keep entries that are no tensor of the layer's, or work something out
from the weights. It is given the layer's live tensors wherever those fit, so that no copy of the model is needed.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from unistep.backends._interface.backend import CustomLoader, Module
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep.backends._shared.layer_tree import LayerTreeBackend

_EXTRA_STATE = "_extra_state"
# Their code reads the files of old releases, or moves shards about. A checkpoint needs neither.
_NEEDLESS = (
    *("torch.nn.utils.", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch._dynamo."),
    *("torch.distributed.", "paddle.distributed.", "tensorlayerx."),
)


def overrides(layer: Module, method: str) -> bool:
    """Whether the framework's base class does not have the last word."""
    owners = [kind for kind in type(layer).__mro__ if method in vars(kind)]
    return any(not kind.__module__.startswith(_NEEDLESS) for kind in owners[:-1])


def has_load_code(layer: Module, *, is_root: bool) -> bool:
    """On torch and MindSpore, where only the outermost `load_state_dict` is called."""
    tables = (getattr(layer, f"_load_state_dict_{when}_hooks") for when in ("pre", "post"))
    hooks = (getattr(hook, "hook", hook) for table in tables for hook in table.values())
    return (
        overrides(layer, "_load_from_state_dict")
        or (is_root and overrides(layer, "load_state_dict"))
        or any(not str(getattr(hook, "__module__", "")).startswith(_NEEDLESS) for hook in hooks)
    )


def copied(state: Any) -> Any:
    """A layer may hand out the very objects that it then overwrites."""
    try:
        return copy.deepcopy(state)
    except (RuntimeError, TypeError):
        return state


class StateDictLoader(CustomLoader):
    def __init__(self, backend: LayerTreeBackend, layer: Module, *, is_root: bool) -> None:
        self._backend, self.layer, self._is_root = backend, layer, is_root

    def entries(self) -> dict[str, Any]:
        registered = dict(self._registered())
        places = set(map(self._place, registered.values())) - {None}
        return {
            key: value
            for key, value in self.layer.state_dict().items()
            if not (key in registered or key.endswith(_EXTRA_STATE) or self._place(value) in places)
        }

    def load(
        self, entries: Mapping[str, Any] | None, tensors: Mapping[str, Tensor], undo: contextlib.ExitStack
    ) -> None:
        state, registered = self._live_state(), dict(self._registered())
        if entries is not None:
            for key in (present := self.entries()):
                del state[key]
            state.update(entries)
            undo.callback(self._load_entries, copied(present))
        for layer in self._backend.walk(self.layer):
            undo.callback(
                _put_back, layer, {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(layer).items()}
            )
        renamed = {self._place(value): key for key, value in state.items() if key not in registered}
        for name, key in self._keys(tensors).items():
            if key in registered:
                undo.callback(self._backend.snapshot_tensor(registered[key]))
                place = None if key in state else self._place(registered[key])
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
            self._load_entries(copied(self.entries()))
        finally:  # The optimizer's state belongs to these very tensors.
            for layer, name, tensor in held:
                if getattr(layer, name, tensor) is not tensor:
                    backend.replace_buffer(layer, name, tensor)

    def _load_entries(self, entries: Mapping[str, Any]) -> None:
        state = self._live_state()
        state.update(entries)
        self._backend.load_state_dict(self.layer, state, is_root=self._is_root)

    def _live_state(self) -> dict[str, Any]:
        state: dict[str, Any] = (
            self.layer.state_dict()
        )  # It carries the layers' versions, which a plain dict would lose.
        tensors = self._backend.tensors
        for key, value in list(state.items()):
            if key.endswith(_EXTRA_STATE):
                state[key] = copied(value)
            elif tensors.owns(value) and tensors.describe(value).defect:
                del state[key]
        return state

    def _below(self, layer: Module, prefix: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Under every prefix that the framework gives them."""
        yield prefix, layer
        for name, child in vars(layer)[self._backend.children].items():
            if child is not None and id(child) not in above:
                yield from self._below(child, f"{prefix}{name}.", (*above, id(layer)))

    def _registered(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, layer in self._below(self.layer, ""):
            for table in (self._backend.parameters, "_buffers"):
                yield from ((prefix + name, each) for name, each in vars(layer)[table].items() if each is not None)

    def _keys(self, names: Mapping[str, object]) -> dict[str, str]:
        """Our names leave out wrappers, such as torch.compile's."""
        prefixes = {id(layer): prefix for prefix, layer in reversed(list(self._below(self.layer, "")))}
        known = {path: prefixes.get(id(layer), f"{path}.") for path, layer in self._backend.layers(self.layer)}
        split = {name: name.rpartition(".") for name in names}
        return {name: known[path] + last if path in known else name for name, (path, _, last) in split.items()}

    def _place(self, value: object) -> object:
        """Equal for a tensor and the view of it that a state dict has."""
        tensors = self._backend.tensors
        info = tensors.describe(value) if tensors.owns(value) else None
        if info is None or info.strides is None or info.defect or not info.size:
            return None
        return tensors.addresses([value])[0], info.shape, info.strides, info.dtype


def _put_back(layer: Module, attributes: dict[str, Any]) -> None:
    """The tables stay the same objects, for a hook's handle refers to them."""
    own: Any = vars(layer)
    for name in own.keys() - attributes.keys():
        del own[name]
    for name, value in attributes.items():
        if isinstance(value, dict) and isinstance(own.get(name), dict):
            own[name].clear()
            own[name].update(value)
        else:
            own[name] = value
