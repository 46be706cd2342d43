"""Presents a checkpoint as if this model had saved it, although it has another framework's names or layouts.

Loading then goes on as usual, with all of its checks. Each tensor is converted only when it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from unistep._checkpoint import tensor_io
from unistep._checkpoint.convert.matching import Conversion, Matching, MatchOptions
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.structure import ModelSpec
from unistep._checkpoint.tensor_io import Stored
from unistep._utils import checks
from unistep._utils.errors import CheckpointError, some
from unistep.backends import _registry
from unistep.backends._capabilities.layers import COUNTER
from unistep.backends._interface.tensors import Array


class Converted(NamedTuple):
    contents: Contents
    model: ModelTensors  # Without the tensors that stay as they are.
    not_carried: list[str]
    differences: list[str]  # The settings that make this model compute something else.


class Converter:
    """The arguments `match` and `mapping` of a load. With `skip`, what only one side has is left out."""

    def __init__(self, match: object, mapping: object, *, skip: bool = False) -> None:
        self._options = MatchOptions.of(mapping)
        self._options.by_order = checks.one_of("match", match, ("name", "order")) == "order"
        self._options.skip = skip

    @property
    def goes_by_name(self) -> bool:
        """Whether a name in the file means what it does in the model."""
        return self._options == MatchOptions(skip=self._options.skip)

    def __call__(self, contents: Contents, model: ModelTensors, names: Mapping[str, str] | None = None) -> Converted:
        """With `names`, the optimizer's name for each weight, it converts the rest of the training state too."""
        manifest, backend = contents.manifest, model.backend
        is_plain = manifest["backend"] == backend.name and self._options == MatchOptions()
        if is_plain and not _is_spelled_otherwise(manifest, model):
            return Converted(contents, model, [], [])
        model.require_built()
        saved_shapes = {name: each.shape for name, each in contents.model_tensors().items()}
        shapes = {name: tensor_io.as_stored(backend.tensors.describe(each))[1] for name, each in model.named().items()}
        specs = ModelSpec.of(manifest, saved_shapes), ModelSpec.of(model.manifest(), shapes)
        matching = Matching(*specs, self._options)
        converted = _ConvertedFile(contents, matching)
        converted.model({name: title for title, infos in model.sections.items() for name in infos})
        step = names is not None and converted.run(manifest["step"], names, backend.tensors.sparse.is_supported)
        if not (matching.problems or matching.conversions):
            raise CheckpointError(f"It has none of this model's weights, but {some(list(saved_shapes))}.")
        if matching.problems:
            listed = "".join(f"\n- {problem}" for problem in dict.fromkeys(matching.problems))
            raise CheckpointError(f"Its {manifest['backend']} model cannot be mapped exactly onto this one:{listed}")
        manifest = manifest | {"step": step, **_types(converted.tensors, manifest, matching)}
        contents, model = Contents(manifest, converted.tensors), model.only(lambda n, _: n in matching.conversions)
        return Converted(contents, model, sorted(matching.not_carried), list(dict.fromkeys(matching.differences)))


def _types(keys: Iterable[str], manifest: Mapping[str, Any], matching: Matching) -> dict[str, Any]:
    """The saved types under this model's names, as a manifest's `weights` and `buffers`."""
    saved = manifest["weights"] | manifest["buffers"]
    found: dict[str, Any] = {"weights": {}, "buffers": {}}
    for title, _, name in (key.partition("/") for key in keys):
        if title in found:
            found[title][name] = {"dtype": saved[matching.conversions[name].sources[0]]["dtype"]}
    return found


def _is_spelled_otherwise(manifest: Mapping[str, Any], model: ModelTensors) -> bool:
    """Whether the file has this model's layers as another library on the same framework names their weights."""
    if not model.weights or model.weights.keys() <= manifest["weights"].keys():
        return False
    ours = _parts(model.manifest())
    return _parts(manifest) == ours and all(kind for _, kind, _ in ours)


def _parts(manifest: Mapping[str, Any]) -> set[tuple[str, str, str]]:
    return {
        (path, layer["kind"], part)
        for path, layer in manifest["layers"].items()
        for parts in layer["parts"].values()
        for part in parts
        if part != COUNTER
    }


class _ConvertedFile:
    def __init__(self, contents: Contents, matching: Matching) -> None:
        self._contents, self._matching = contents, matching
        self._theirs, self._ours = matching.saved.layouts, matching.here.layouts
        self.tensors: dict[str, Stored] = {}
        self._recent: list[Any] = [None, None]  # The last tensor made, which is then read block by block.

    def model(self, sections: Mapping[str, str]) -> None:
        """`sections` says of each of this model's tensors whether it is among the weights or the buffers."""
        stored = self._contents.model_tensors()
        for name, conversion in self._matching.conversions.items():
            self.tensors[f"{sections[name]}/{name}"] = self._like_weight(name, conversion, stored)

    def run(self, saved: Mapping[str, Any], names: Mapping[str, str], takes_sparse: bool) -> dict[str, Any]:
        """The manifest's `step`. `names` has the optimizer's name for each of this model's weights."""
        matching, section = self._matching, self._contents.section
        stored = self._contents.tensors
        self.tensors |= {name: each for name, each in stored.items() if name.startswith(("random/", "ranks/"))}
        for title in ("ema", "averaged", "window/statistics", "window/sums"):
            stored = section(title)
            for name, conversion in matching.conversions.items():
                conversion = conversion.for_gradients() if title == "window/sums" else conversion
                if self._has_all(title, name, conversion, stored):
                    self.tensors[f"{title}/{name}"] = self._like_weight(name, conversion, stored)
        for name, conversion in matching.conversions.items():
            if conversion.sources[0] in section("window/rows"):
                self._sparse_sum(name, conversion, takes_sparse)
        optimizer = {**saved["optimizer"], "weights": self._state(saved["optimizer"]["weights"], saved["names"], names)}
        return {**saved, "optimizer": optimizer}

    def _has_all(self, title: str, name: str, conversion: Conversion, stored: Mapping[str, Stored]) -> bool:
        present = [chunk.name in stored for chunk in conversion.chunks]
        if any(present) and not all(present):
            self._matching.problems.append(f"The file has {title} for only a part of {name!r}.")
        return all(present)

    def _is_unchanged(self, name: str, conversion: Conversion) -> bool:
        return conversion.is_whole and self._theirs[conversion.sources[0]] == self._ours[name]

    def _sparse_sum(self, name: str, conversion: Conversion, takes_sparse: bool) -> None:
        source = conversion.sources[0]
        if not (takes_sparse and self._is_unchanged(name, conversion)):
            self._matching.problems.append(f"The open window has a sparse sum for {source!r}. Flush before saving.")
        for title in ("window/rows", "window/values"):
            self.tensors[f"{title}/{name}"] = self._contents.tensors[f"{title}/{source}"]

    def _state(self, saved: Mapping[str, Any], their_names: Mapping[str, str], our_names: Mapping[str, str]) -> Any:
        matching, found = self._matching, {}
        for unknown in (key for key, each in saved.items() if each["step"] and key not in their_names.values()):
            matching.problems.append(f"The optimizer has state for {unknown!r}, which is not in the saved model.")
        for name, conversion in matching.conversions.items():
            states = {source: saved.get(their_names.get(source, "")) for source in conversion.sources}
            if not any(state and state["step"] for state in states.values()):
                continue
            if conversion.gradient or name not in our_names:
                matching.not_carried.append(f"optimizer state of {name}")
            elif not all(states.values()) or len({_alike(state) for state in states.values()}) > 1:
                matching.problems.append(f"The parts of {name!r} were not updated alike, so they have no one state.")
            else:
                first = states[conversion.sources[0]]
                assert first is not None
                entries = {key: self._entry(name, key, conversion, states) for key in first["state"]}
                # State that was saved without its layer is known by its backend and its axes.
                backend = first["backend"] if self._is_unchanged(name, conversion) else ""
                found[our_names[name]] = {**first, "state": entries, "backend": backend}
        return found

    def _entry(self, name: str, key: str, conversion: Conversion, states: Mapping[str, Any]) -> Any:
        """State is stored in torch's layout, so it needs only its conversion."""
        first, shape = states[conversion.sources[0]]["state"][key], self._ours[name].shape
        if not isinstance(first, dict):
            return first
        if conversion.is_whole and self._theirs[conversion.sources[0]].shape == shape:
            self.tensors[first["tensor"]] = self._contents.tensors[first["tensor"]]
            return first
        stored = {source: self._contents.tensors[state["state"][key]["tensor"]] for source, state in states.items()}
        if any(each.shape != self._theirs[source].shape for source, each in stored.items()):
            self._matching.problems.append(f"The state {key!r} of {name!r} cannot be split, joined or permuted.")
        title, dtype = f"carried/{name}/{key}", stored[conversion.sources[0]].dtype
        read = self._reader(lambda: conversion.apply(lambda n: stored[n].read(), shape, dtype))
        self.tensors[title] = Stored(dtype, shape, read)
        return {"tensor": title}

    def _like_weight(self, name: str, conversion: Conversion, stored: Mapping[str, Stored]) -> Stored:
        theirs, ours, host = self._theirs, self._ours[name], _registry.load("numpy").tensors
        dtype = stored[conversion.sources[0]].dtype
        for source in conversion.sources:
            if (stored[source].shape, stored[source].dtype) != (theirs[source].native, dtype):
                self._matching.problems.append(f"The parts of {name!r} differ in shape or type.")
        if self._is_unchanged(name, conversion):
            return stored[conversion.sources[0]]

        def make() -> Any:
            whole = conversion.apply(lambda n: host.to_torch_layout(stored[n].read(), theirs[n]), ours.shape, dtype)
            return host.from_torch_layout(whole, ours)

        return Stored(dtype, ours.native, self._reader(make))

    def _reader(self, make: Callable[[], Array]) -> Callable[[slice | None], Array]:
        recent = self._recent

        def read(rows: slice | None) -> Array:
            if rows is None:
                return make()
            if recent[0] is not make:
                recent[:] = None, None
                recent[:] = make, make()
            chunk: Array = recent[1][rows]
            return chunk

        return read


def _alike(state: Any) -> str:
    return repr([state["step"], {key: "tensor" if isinstance(v, dict) else v for key, v in state["state"].items()}])
