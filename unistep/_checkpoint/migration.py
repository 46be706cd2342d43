"""Migrates a checkpoint of unistep 0.1 that holds a model of TensorLayerX, or of Keras on torch.

Version 0.1 saw such a model only as the underlying framework does: with other names or none, and with no layouts. A
backend without library support still sees just that. So each tensor is looked up under both names, and the file is
presented under the current ones.
"""

from __future__ import annotations

import collections
import copy
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from unistep._checkpoint.alignment import Aligned
from unistep._checkpoint.file import MODELS, Contents, owner_of
from unistep._checkpoint.model import ModelTensors
from unistep.backends import _libraries
from unistep.backends._interface.backend import Backend

_NUMBERED = re.compile(r"([^/]+?)(?:_(\d+))?(?=/|$)")  # A step of a Keras path, such as "dense_7".
View = Mapping[str, int]  # The identities of tensors, by the names that 0.1 may have given them.


def is_needed(contents: Contents, model: ModelTensors) -> bool:
    manifest, backend = contents.manifest, model.backend
    return MODELS not in manifest and manifest["backend"] == backend.name and bool(_libraries_of(model))


def without_libraries(model: ModelTensors) -> Backend:
    if not _libraries_of(model):
        return model.backend
    backend = type(model.backend)()
    for module in filter(backend.is_module, model.modules.values()):
        backend.is_built(module)  # Keras shows torch its variables only once torch has asked for parameters.
    return backend


def aligned(contents: Contents, model: ModelTensors, views: Iterable[View]) -> Aligned | None:
    """None if the file has nothing of this model."""
    stored = contents.model_tensors()
    view, identities = _best(stored, views)
    if not (names := _present(identities, model)):
        return None
    generators: dict[int, str] = {}
    for prefix, models in _libraries_of(model).items():
        generators |= models.former_generators({prefix: model.modules[prefix]})
    states = {f"random/{generators[key]}": stored[name] for name, key in identities.items() if key in generators}
    spare = [name for name, key in identities.items() if name not in names and key not in generators]
    contents = contents.without((identities.keys() - names.keys()).__contains__)

    identity, known = model.backend.tensors.identity, set(view.values())
    whole, model = model, model.only(lambda _, info: identity(info.weight) in known)
    kept = model.named()
    lacking = [name for name in whole.weights | whole.buffers if name not in kept]
    tensors = {_renamed_key(key, names): each for key, each in contents.tensors.items()}
    manifest = _manifest(contents, model, names)
    return Aligned(contents._replace(manifest=manifest, tensors=tensors | states), model, True, lacking, spare)


def present_names(saved: Collection[str], model: ModelTensors, views: Iterable[View]) -> dict[str, str]:
    """The current name for each of `saved` that has one."""
    return _present(_best(saved, views)[1], model)


def _libraries_of(model: ModelTensors) -> dict[str, _libraries.LibraryBackend]:
    serving = {prefix: _libraries.serving(model.backend, module) for prefix, module in model.modules.items()}
    return {prefix: models for prefix, models in serving.items() if isinstance(models, _libraries.LibraryBackend)}


def _present(identities: View, model: ModelTensors) -> dict[str, str]:
    names = {model.backend.tensors.identity(tensor): name for name, tensor in model.named().items()}
    return {former: names[key] for former, key in identities.items() if key in names}


def _best(saved: Collection[str], views: Iterable[View]) -> tuple[View, View]:
    """The first view that has most of these names, and their identities in it."""
    return max(((view, _identities(saved, view)) for view in views), key=lambda found: len(found[1]))


def _identities(saved: Collection[str], view: View) -> View:
    # The layer under which torch met a Keras variable depends on which had been asked for its parameters.
    for with_holder in (True, False):
        theirs, ours = _renumbered(saved, with_holder), _renumbered(view, with_holder)
        if theirs.keys() == ours.keys() and len(theirs) == len(saved) == len(view):
            return {name: view[ours[key]] for key, name in theirs.items()}
    return {name: view[name] for name in saved if name in view}


def _renumbered(names: Iterable[str], with_holder: bool) -> dict[object, str]:
    """Keras numbers its layers through the whole process. Only their order says anything of one model."""
    split = {name: name.partition("_torch_params.") for name in names}
    steps = {name: [(stem, int(n or 0)) for stem, n in _NUMBERED.findall(path)] for name, (*_, path) in split.items()}
    numbers = collections.defaultdict(list)
    for stem, number in sorted({step for path in steps.values() for step in path}):
        numbers[stem].append(number)
    holders = {name: holder if with_holder or not path else "" for name, (holder, _, path) in split.items()}
    return {(holders[name], *((s, numbers[s].index(n)) for s, n in path)): name for name, path in steps.items()}


def _renamed_key(key: str, names: Mapping[str, str]) -> str:
    """The optimizer's tensors are found through the manifest, and keep their keys."""
    name = owner_of(key)
    return key.removesuffix(name) + names[name] if name in names and not key.startswith("optimizer/") else key


def _manifest(contents: Contents, model: ModelTensors, names: Mapping[str, str]) -> dict[str, Any]:
    """What the model's layers say of a tensor holds for the saved one, which may yet differ in size."""
    manifest, own, live = copy.deepcopy(contents.manifest), model.manifest(), model.named()
    for title in model.sections:
        for name in manifest[title].keys() & names.keys():
            layout, shape = own[title][names[name]]["layout"], contents.tensors[f"{title}/{name}"].shape
            if layout and shape != tuple(live[names[name]].shape):
                layout = {"axes": layout["axes"]} if len(shape) == len(layout["axes"]) else None
            manifest[title][name]["layout"] = layout
        manifest[title] = {names.get(name, name): each for name, each in manifest[title].items()}
    unmatched = (manifest["weights"] | manifest["buffers"]).keys() - set(names.values())
    layers = _only(own["layers"], set(names.values()))
    for path, layer in _only(manifest["layers"], unmatched).items():
        if (ours := layers.setdefault(path, layer)) is not layer:
            ours["parts"] |= layer["parts"]
    manifest["layers"] = layers
    if step := manifest["step"]:
        step["names"] = {names.get(name, name): theirs for name, theirs in step["names"].items()}
    return manifest


def _only(layers: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    parts = {path: {n: each for n, each in layer["parts"].items() if n in names} for path, layer in layers.items()}
    return {path: layers[path] | {"parts": kept} for path, kept in parts.items() if kept}
