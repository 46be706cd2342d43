"""Aligns a file with a step when the two do not know the same models.

A step can find a model through its loss function: in a closure, a global or an argument. The program that wrote the
file may have found other ones, or none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from unistep._checkpoint import tensor_io
from unistep._checkpoint.file import MODELS, Contents
from unistep._checkpoint.model import OTHER, ModelTensors
from unistep._unbound import live_layers
from unistep.backends._interface.backend import Backend, Module


class Aligned(NamedTuple):
    contents: Contents
    model: ModelTensors  # What the file can fill, under the file's names.
    is_renamed: bool  # Whether those differ from the model's own.
    lacking: list[str]  # What the file has no values for.
    spare: list[str]  # What the file has of models that only its own loss used.


def aligned(contents: Contents, model: ModelTensors, narrower: Callable[[], Iterable[ModelTensors]]) -> Aligned:
    """`narrower` yields the step's tensors under the names that they have when fewer of its models are known."""
    tensors, saved = model.backend.tensors, _shapes_in_file(contents)
    live = {n: tensor_io.as_stored(tensors.describe(each)) for n, each in model.named().items() if n.startswith(OTHER)}
    theirs, ours = _others(saved), _others(live)
    unmatched = tuple(prefix for prefix in theirs | ours if theirs.get(prefix) != ours.get(prefix))
    spare = [name for name in saved if name.startswith(unmatched)]
    if any(prefix in theirs for prefix in unmatched):
        contents = contents.without(lambda name: name.startswith(unmatched))
    view = model.without(unmatched)
    renamed = None if _has_same_names(contents, view) else _saved_view(contents, view, narrower)
    view, identity = renamed or view, tensors.identity
    covered = set(map(identity, view.named().values()))
    lacking = [name for name, info in (model.weights | model.buffers).items() if identity(info.weight) not in covered]
    return Aligned(contents, view, renamed is not None, lacking, [name for name in spare if name not in lacking])


def live_holders(contents: Contents, backend: Backend, known: Iterable[str], unowned: set[int]) -> list[Module]:
    """Search the process for saved models that hold the `unowned` weights, such as one passed only as an argument."""
    prefixes = [prefix for prefix in contents.manifest.get(MODELS, ()) if not prefix.startswith(OTHER)]
    if not (unowned and set(prefixes).difference(known)):
        return []
    saved, holders = _shapes_in_file(contents), []
    for module in filter(backend.is_module, live_layers()):
        try:
            weights, buffers = backend.weights(module), backend.buffers(module)
        except Exception:  # It may be half made, or no model of this program's.
            continue
        if any(backend.tensors.identity(info.weight) in unowned for info in weights):
            names = [*(info.name for info in weights), *buffers]
            holders += [module] if any(all(p + name in saved for name in names) for p in prefixes) else []
    return holders


def with_optimizer_names(saved: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A manifest's `step`, with the state under `names`, which has the optimizer's name for each saved weight."""
    new = {theirs: names[name] for name, theirs in saved["names"].items() if name in names}
    if set(new.values()) & (saved["optimizer"]["weights"].keys() - new.keys()):
        return dict(saved)  # Another model under the same optimizer had these names.
    weights = {new.get(name, name): state for name, state in saved["optimizer"]["weights"].items()}
    return {**saved, "names": {**saved["names"], **names}, "optimizer": {**saved["optimizer"], "weights": weights}}


def _saved_view(
    contents: Contents, model: ModelTensors, narrower: Callable[[], Iterable[ModelTensors]]
) -> ModelTensors | None:
    """The view that the saved run had, if it knew fewer models. A mapping may be what pairs their names."""
    manifest = contents.manifest
    if any(not prefix.startswith(OTHER) for prefix in manifest.get(MODELS, ())):
        return None
    saw_layers = any(layer["kind"] for layer in manifest["layers"].values()) or bool(manifest["buffers"])
    views = [view for view in narrower() if view.modules.keys() != model.modules.keys()]
    exact = (view for view in views if _has_same_names(contents, view) and (view.modules or not saw_layers))
    loosely = None if saw_layers or not views or views[0].modules else views[0]
    return next(exact, loosely)


def _shapes_in_file(contents: Contents) -> dict[str, object]:
    return {name: (each.dtype, each.shape) for name, each in contents.model_tensors().items()}


def _has_same_names(contents: Contents, model: ModelTensors) -> bool:
    return _shapes_in_file(contents).keys() == model.named().keys()


def _others(shapes: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """By prefix, the models that a loss uses and does not train."""
    found: dict[str, dict[str, object]] = {}
    for name in (name for name in shapes if name.startswith(OTHER)):
        found.setdefault(f"{name.partition('.')[0]}.", {})[name] = shapes[name]
    return found
