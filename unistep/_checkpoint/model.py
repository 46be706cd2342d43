"""A model's weights and buffers in a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from unistep import _networks
from unistep._checkpoint import structure, tensor_io
from unistep._checkpoint.file import FROZEN_LAYERS, MODELS, Contents
from unistep._checkpoint.tensor_io import Source
from unistep._utils.errors import CheckpointError, InvalidValueError, some
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.weights import with_layouts

# With a number, the prefixes of the models that only the loss function refers to: trained ones, and the others.
TRAINED, OTHER = "model#", "other#"
_UNBUILT = "The model has not made its weights yet. Call it once on a batch first."
_PERHAPS_UNBUILT = "It is for another model, or this one has yet to make them. If so, call it once on a batch first."


class ModelTensors(NamedTuple):
    """What a checkpoint holds of a model, by name."""

    backend: Backend
    modules: dict[str, Module]
    weights: dict[str, WeightInfo]
    buffers: dict[str, WeightInfo]
    is_built: bool

    @classmethod
    def of(
        cls,
        backend: Backend,
        net: object,
        others: Iterable[WeightInfo] = (),
        reached: Mapping[str, Module] | None = None,
    ) -> ModelTensors:
        """`net` need not hold the trained weights in `others`, or the models in `reached` that the loss uses."""
        reached = {p: m for p, m in (reached or {}).items() if not p.startswith(OTHER) or _can_be_saved(backend, m)}
        modules, identity = _networks.modules_of(backend, net) | reached, backend.tensors.identity
        weights = {
            identity(info.weight): info
            for info in _networks.all_weights(backend, net, reached)
            if info.trainable or backend.tensors.describe(info.weight).dtype != "string"  # That is extra state.
        }
        for index, info in enumerate(others):
            weights.setdefault(identity(info.weight), info._replace(name=info.name or f"weight_{index}"))
        buffers: dict[int, WeightInfo] = {}
        for prefix, module in modules.items():
            found = [WeightInfo(*each, trainable=False, from_layer=True) for each in backend.buffers(module).items()]
            for info in with_layouts(backend, module, found):
                if identity(info.weight) not in weights:
                    buffers.setdefault(identity(info.weight), info._replace(name=prefix + info.name))
        is_built = bool(weights) and all(map(backend.is_built, modules.values()))
        return cls(backend, modules, _by_name(weights.values()), _by_name(buffers.values()), is_built)

    @property
    def sections(self) -> dict[str, dict[str, WeightInfo]]:
        return {"weights": self.weights, "buffers": self.buffers}

    def only(self, is_kept: Callable[[str, WeightInfo], bool]) -> ModelTensors:
        weights, buffers = ({n: i for n, i in each.items() if is_kept(n, i)} for each in (self.weights, self.buffers))
        return self._replace(weights=weights, buffers=buffers)

    def without(self, prefixes: tuple[str, ...]) -> ModelTensors:
        modules = {prefix: module for prefix, module in self.modules.items() if not prefix.startswith(prefixes)}
        return self._replace(modules=modules).only(lambda name, _: not name.startswith(prefixes))

    def require_built(self) -> None:
        if not self.weights:
            raise InvalidValueError(_UNBUILT)

    def manifest(self) -> dict[str, Any]:
        self.require_built()
        infos = [info._replace(name=name) for name, info in (self.weights | self.buffers).items()]
        layers = structure.describe(self.backend, self.modules, infos)
        return {
            "backend": self.backend.name,
            MODELS: list(self.modules),
            **{title: {n: self._describe(i) for n, i in section.items()} for title, section in self.sections.items()},
            FROZEN_LAYERS: {
                (prefix + path).removesuffix("."): True
                for prefix, module in self.modules.items()
                for path in self.backend.frozen_layers(module)
            },
            "layers": {path: dataclasses.asdict(layer) for path, layer in layers.items()},
        }

    def sources(self) -> dict[str, Source]:
        return {
            f"{section}/{name}": tensor_io.source(self.backend.tensors, name, info.weight)
            for section, infos in self.sections.items()
            for name, info in infos.items()
        }

    def check(self, contents: Contents) -> None:
        """Raise unless the file has exactly this model's tensors, and `fill` can write each of them."""
        tensors = self.backend.tensors
        for section, infos in self.sections.items():
            stored = contents.section(section)
            extra, missing = [n for n in stored if n not in infos], [n for n in infos if n not in stored]
            if extra and not self.is_built:
                # A tf.Module cannot say whether it is built, and a layer that is never called stays unbuilt.
                cause = _PERHAPS_UNBUILT if self.weights else _UNBUILT
                raise CheckpointError(f"It has {some(extra)}, which this model lacks. {cause}")
            if extra or missing:
                sides = [f"it has {some(extra)}, which this one lacks"] * bool(extra)
                sides += [f"it lacks {some(missing)}"] * bool(missing)
                raise CheckpointError(f"It is for another model: among its {section}, {', and '.join(sides)}.")
            for name, info in infos.items():
                described, saved = tensors.describe(info.weight), contents.manifest[section].get(name, {})
                tensor_io.check_fit(name, stored[name], described, saved.get("dtype"))
                if problem := described.defect or tensors.why_not_writable(info.weight, described):
                    raise CheckpointError(f"{name!r} {problem}.")

    def fill(self, contents: Contents, only: Container[str] | None = None) -> None:
        for section, infos in self.sections.items():
            for name, info in infos.items():
                if only is None or name in only:
                    tensor_io.fill(self.backend.tensors, info.weight, contents.tensors[f"{section}/{name}"])
        self.after_write()

    def after_write(self) -> None:
        self.backend.tensors.after_write([info.weight for info in self.weights.values()])
        for module in self.modules.values():
            self.backend.after_load(module)

    def named(self) -> dict[str, Tensor]:
        return {name: info.weight for name, info in (self.buffers | self.weights).items()}

    def _describe(self, info: WeightInfo) -> dict[str, Any]:
        layout = info.layout and {"axes": info.layout.axes, "shape": info.layout.shape}
        dtype = self.backend.tensors.describe(info.weight).dtype
        return {"dtype": dtype, "trainable": info.trainable, "layout": layout}


def restore_frozen(model: ModelTensors, manifest: Mapping[str, Any], undo: contextlib.ExitStack) -> bool:
    """Freeze and unfreeze the weights as in a file, with the reverse pushed on `undo`. Returns whether any changed."""
    backend, saved, layers = model.backend, manifest["weights"], manifest.get(FROZEN_LAYERS)
    differs = False
    for prefix, module in model.modules.items():
        own = {backend.tensors.identity(info.weight) for info in backend.weights(module)}
        infos = {name: info for name, info in model.weights.items() if backend.tensors.identity(info.weight) in own}
        before = [(info.weight, info.trainable) for info in infos.values()], backend.frozen_layers(module)
        flags = [(info.weight, bool(saved[name]["trainable"])) for name, info in infos.items()]
        inside = {f"{n}.".removeprefix(prefix)[:-1] for n in layers or () if f"{n}.".startswith(prefix)}
        frozen = None if layers is None else inside
        is_alike = frozen in (None, set(before[1])) and all(a[1] == b[1] for a, b in zip(flags, before[0], strict=True))
        if not is_alike:
            differs = True
            undo.callback(backend.set_trainable, module, *before)
            backend.set_trainable(module, flags, frozen)
    return differs


def frozen_otherwise(model: ModelTensors, manifest: Mapping[str, Any]) -> list[str]:
    """The weights that still differ from the file's, since their flag is read-only, as a `tf.Variable`'s is."""
    saved = manifest["weights"]
    return [
        f"{'freezing' if info.trainable else 'thawing'} of {name}"
        for name, info in model.weights.items()
        if name in saved and saved[name]["trainable"] != info.trainable
    ]


def _can_be_saved(backend: Backend, module: Module) -> bool:
    """An untrained model that a file cannot hold, such as a quantized or sharded teacher, is left out."""
    tensors = backend.tensors
    for tensor in (*(info.weight for info in backend.weights(module)), *backend.buffers(module).values()):
        info = tensors.describe(tensor)
        is_plain = tensor_io.as_stored(info)[0] in tensor_io.TYPES and not (info.sparse or info.defect)
        if not is_plain or tensors.why_not_writable(tensor, info) or tensors.sharding.shard(tensor) is not None:
            return False
    return True


def _by_name(infos: Iterable[WeightInfo]) -> dict[str, WeightInfo]:
    found: dict[str, WeightInfo] = {}
    for info in infos:
        found[_networks.free_name(info.name, found)] = info
    return found
