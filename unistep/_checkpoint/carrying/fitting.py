"""Fits a checkpoint to a model, or lists all that stands in the way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from unistep._checkpoint import transfer
from unistep._checkpoint.carrying.mapping import Instructions
from unistep._checkpoint.carrying.matching import Matching
from unistep._checkpoint.carrying.sides import Side
from unistep._checkpoint.carrying.translation import Translation
from unistep._checkpoint.file import Contents
from unistep._utils import checks
from unistep._utils.errors import CheckpointError, some
from unistep.backends._capabilities.layers import COUNTER

if TYPE_CHECKING:
    from unistep._checkpoint.model import ModelTensors


class Fitted(NamedTuple):
    contents: Contents
    model: ModelTensors  # Without the tensors that stay as they are.
    not_carried: list[str]
    differences: list[str]  # The settings that make this model compute something else.


class Fit:
    """The arguments `match` and `mapping` of a load. With `skip`, what only one side has is left out."""

    def __init__(self, match: object, mapping: object, *, skip: bool = False) -> None:
        self._instructions = Instructions.of(mapping)
        self._instructions.by_order = checks.one_of("match", match, ("name", "order")) == "order"
        self._instructions.skip = skip

    @property
    def goes_by_name(self) -> bool:
        """Whether a name in the file means what it does in the model."""
        return self._instructions == Instructions(skip=self._instructions.skip)

    def __call__(self, contents: Contents, model: ModelTensors, names: Mapping[str, str] | None = None) -> Fitted:
        """With `names`, the optimizer's for the model's weights, it fits the rest of the run too."""
        manifest, backend = contents.manifest, model.backend
        is_plain = manifest["backend"] == backend.name and self._instructions == Instructions()
        if is_plain and not _is_spelled_otherwise(manifest, model):
            return Fitted(contents, model, [], [])
        model.require_built()
        saved_shapes = {name: each.shape for title in model.sections for name, each in contents.section(title).items()}
        shapes = {name: transfer.as_stored(backend.tensors.describe(each))[1] for name, each in model.named().items()}
        sides = Side.of(manifest, saved_shapes), Side.of(model.manifest(), shapes)
        matching = Matching(*sides, self._instructions)
        translation = Translation(contents, matching)
        translation.model({name: title for title, infos in model.sections.items() for name in infos})
        step = names is not None and translation.run(manifest["step"], names, backend.tensors.has_sparse_gradients)
        if not (matching.problems or matching.routes):
            raise CheckpointError(f"It has none of this model's weights, but {some(list(saved_shapes))}.")
        if matching.problems:
            listed = "".join(f"\n- {problem}" for problem in dict.fromkeys(matching.problems))
            raise CheckpointError(f"Its {manifest['backend']} model cannot be mapped exactly onto this one:{listed}")
        kept = {
            title: {n: i for n, i in infos.items() if n in matching.routes} for title, infos in model.sections.items()
        }
        translated = Contents(
            manifest | {"step": step, **_types(translation.tensors, manifest, matching)}, translation.tensors
        )
        model = model._replace(weights=kept["weights"], buffers=kept["buffers"])
        return Fitted(translated, model, sorted(matching.not_carried), list(dict.fromkeys(matching.differences)))


def _types(keys: Iterable[str], manifest: Mapping[str, Any], matching: Matching) -> dict[str, Any]:
    """The saved types under this model's names, as a manifest's `weights` and `buffers`."""
    saved = manifest["weights"] | manifest["buffers"]
    found: dict[str, Any] = {"weights": {}, "buffers": {}}
    for title, _, name in (key.partition("/") for key in keys):
        if title in found:
            found[title][name] = {"dtype": saved[matching.routes[name].sources[0]]["dtype"]}
    return found


def _is_spelled_otherwise(manifest: Mapping[str, Any], model: ModelTensors) -> bool:
    """Whether the file has this model's layers as another library on the same framework names their weights."""
    if not model.weights or model.weights.keys() <= manifest["weights"].keys():
        return False
    theirs, ours = (
        {
            (path, layer["kind"], part)
            for path, layer in each["layers"].items()
            for parts in layer["parts"].values()
            for part in parts
            if part != COUNTER
        }
        for each in (manifest, model.manifest())
    )
    return theirs == ours and all(kind for _, kind, _ in ours)
