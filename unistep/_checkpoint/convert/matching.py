"""Pairs the saved model's layers with this model's, and works out how each tensor is made from the saved ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from unistep._checkpoint.convert import feature_maps
from unistep._checkpoint.convert.feature_maps import Ambiguous, FeatureMap
from unistep._checkpoint.structure import Layer, ModelSpec
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._capabilities.layers import COUNTER
from unistep.backends._interface.tensors import Array


@dataclasses.dataclass
class MatchOptions:
    """The parsed `match` and `mapping` of a load. The keys of the dicts are names in the file."""

    by_order: bool = False
    skip: bool = False
    renames: dict[str, str | None] = dataclasses.field(default_factory=dict)
    feature_maps: dict[tuple[str, str], FeatureMap] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, mapping: object) -> MatchOptions:
        if not isinstance(mapping, Mapping | None):
            raise InvalidTypeError(
                f"mapping must be a dict from the file's names to this model's, not {type_name(mapping)}."
            )
        found = cls()
        for name, value in (mapping or {}).items():
            for item in value if isinstance(value, list | tuple) and value else [value]:
                if not (isinstance(name, str) and isinstance(item, str | FeatureMap | None)):
                    raise InvalidTypeError(
                        f"mapping has {name!r}: {value!r}. It takes a name in the file to a name here, to None, to a "
                        "FeatureMap or to a list of those."
                    )
                if (name, item.side) in found.feature_maps if isinstance(item, FeatureMap) else name in found.renames:
                    raise InvalidValueError(f"mapping says two things of {name!r}: {value!r}.")
                if isinstance(item, FeatureMap):
                    found.feature_maps[name, item.side] = item
                else:
                    found.renames[name] = item
        return found


def _tensors_under(model: ModelSpec, key: str) -> list[str]:
    return [name for name, path in model.owners.items() if _is_under(path, key) or name == key]


def _is_under(path: str, above: str) -> bool:
    return not above or path == above or path.startswith(above + ".")


class Chunk(NamedTuple):
    """One of the equal slices of a saved tensor's first axis."""

    name: str
    place: int = 0
    of: int = 1

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return whole if self.of == 1 else (whole[0] // self.of, *whole[1:])


class Conversion(NamedTuple):
    """How one tensor is made, in torch's layout: the chunks of each part are summed, and the parts are stacked."""

    parts: tuple[tuple[Chunk, ...], ...]
    permutations: tuple[tuple[int, Array], ...] = ()
    # For a bias that is two in one framework and one in the other: the parts of its gradient, which is that of each.
    gradient: tuple[tuple[Chunk, ...], ...] | None = None

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(chunk.name for chunks in self.gradient or self.parts for chunk in chunks))

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for chunks in (*self.parts, *(self.gradient or ())) for chunk in chunks]

    @property
    def is_whole(self) -> bool:
        """Whether it is one saved tensor, with nothing moved."""
        count, first = len(self.parts), self.sources[0]
        return not self.permutations and self.parts == tuple((Chunk(first, i, count),) for i in range(count))

    def for_gradients(self) -> Conversion:
        return Conversion(self.gradient or self.parts, self.permutations)

    def apply(self, read: Callable[[str], Array], shape: tuple[int, ...], dtype: str) -> Array:
        if self.is_whole:
            return read(self.sources[0]).reshape(shape)
        result = np.zeros(shape, "float32" if dtype == "bfloat16" else dtype)
        arrays = {name: read(name) for name in {chunk.name for chunks in self.parts for chunk in chunks}}
        for rows, chunks in zip(np.split(result, len(self.parts)), self.parts, strict=True):
            for chunk in chunks:
                rows += np.split(arrays[chunk.name], chunk.of)[chunk.place].reshape(rows.shape)
        for axis, indices in self.permutations:
            result = result.take(indices, axis)
        return result


class Matching:
    """The conversions of all of this model's tensors, and every problem that stands in their way."""

    def __init__(self, saved: ModelSpec, here: ModelSpec, options: MatchOptions) -> None:
        self.saved, self.here, self._options = saved, here, options
        self.conversions: dict[str, Conversion] = {}  # By this model's names. A tensor without one stays as it is.
        self.problems: list[str] = []
        self.not_carried: list[str] = []
        self.differences: list[str] = []
        self._unused = set(options.feature_maps)
        for paths, (source, target) in self._pair_layers(*self._follow_tensor_renames()).items():
            self._match_layer(paths, source, target)
        for path, side in sorted(self._unused):
            self.problems.append(
                f"mapping has a FeatureMap for the {side} of {path!r}, which is not a layer with such features."
            )

    def _follow_tensor_renames(self) -> tuple[dict[str, Layer], dict[str, Layer]]:
        """Match the tensors that `mapping` names, and drop those that it maps to None. Returns the remaining layers."""
        saved, here, renames = self.saved, self.here, self._options.renames
        theirs, ours = set(), set()
        for key, value in renames.items():
            below = _tensors_under(saved, key)
            if value is None:
                same = _tensors_under(here, key)
                theirs.update(below)
                ours.update(same)
                below += same
            elif key in saved.layouts:
                if value not in here.layouts or value in self.conversions:
                    self.problems.append(
                        f"mapping sends {key!r} to {value!r}, but this model has no unmatched tensor of that name."
                    )
                else:
                    self._match_tensor(key, value)
                theirs.add(key)
                ours.add(value)
            if not below:
                self.problems.append(f"mapping names {key!r}, which the file lacks.")
        return saved.without(theirs), here.without(ours)

    def _match_tensor(self, theirs: str, ours: str) -> None:
        """The user says which tensors belong together. Their layers still say how gates and features lie."""
        paths = self.saved.owners[theirs], self.here.owners[ours]
        source, target = self.saved.layers[paths[0]], self.here.layers[paths[1]]
        held, wanted = source.parts[theirs], target.parts[ours]
        conversion = Conversion(((Chunk(theirs),),))
        if len(held) > 1 and len(wanted) > 1:
            if set(held) != set(wanted):
                self.problems.append(
                    f"mapping sends {theirs!r} to {ours!r}, but they hold other things: {', '.join(held)} and "
                    f"{', '.join(wanted)}. Map their layers instead, {paths[0]!r} to {paths[1]!r}."
                )
                return
            conversion = Conversion(tuple((Chunk(theirs, held.index(part), len(held)),) for part in wanted))
        self._compare_settings(paths, source, target)
        changes = self._feature_changes(paths) if source.kind and target.kind else {}
        self._add_conversion(ours, self._permuted(conversion, target, ours, changes))

    def _pair_layers(
        self, sources: dict[str, Layer], targets: dict[str, Layer]
    ) -> dict[tuple[str, str], tuple[Layer, Layer]]:
        pairs: dict[str, str] = {}  # The saved path by ours.
        rest, by_order = [], self._options.by_order
        for path in sources:
            above = [key for key in self._options.renames if key not in self.saved.layouts and _is_under(path, key)]
            if not above:
                rest.append(path)
                continue
            key = max(above, key=len)
            wanted = f"{self._options.renames[key]}.{path.removeprefix(key).lstrip('.')}".strip(".")
            if wanted in targets and wanted not in pairs:
                pairs[wanted] = path
            else:
                self.problems.append(
                    f"mapping sends {path!r} to {wanted!r}, but this model has no unmatched layer of that name."
                )
        free = [path for path in targets if path not in pairs]
        found = dict(zip(free, rest, strict=False)) if by_order else {path: path for path in free if path in rest}
        advice = "" if by_order else " Pass match='order', or name it in mapping."
        for path in (path for path in rest if path not in found.values()):
            layer = sources[path]
            self._lacks(f"The saved {_label(path, layer)} has no counterpart here.{advice}", layer.parts)
        for path in (path for path in free if path not in found):
            layer = targets[path]
            self._lacks(f"This model's {_label(path, layer)} has no counterpart in the file.", layer.parts)
        return {(theirs, ours): (sources[theirs], targets[ours]) for ours, theirs in (pairs | found).items()}

    def _match_layer(self, paths: tuple[str, str], source: Layer, target: Layer) -> None:
        if source.kind and target.kind and source.kind != target.kind:
            self.problems.append(f"The saved {_label(paths[0], source)} is not the same as {_label(paths[1], target)}.")
            return
        self._compare_settings(paths, source, target)
        chunks = {
            part: Chunk(name, i, len(parts)) for name, parts in source.parts.items() for i, part in enumerate(parts)
        }
        if self._options.by_order and len(chunks) == len(target.parts) == 1 and not (source.kind or target.kind):
            chunks = dict(zip(*target.parts.values(), chunks.values(), strict=False))  # Whatever each calls it.
        changes = self._feature_changes(paths)
        used: set[Chunk] = set()
        for name, parts in target.parts.items():
            conversion = _conversion(parts, chunks)
            if conversion is None:
                self._lacks(f"This model's {name!r} has no counterpart in the file.", {name: parts})
                continue
            used.update(conversion.chunks)
            if self._layouts_are_known(source, target, conversion.sources[0], name):
                self._add_conversion(name, self._permuted(conversion, target, name, changes))
        for name in dict.fromkeys(chunk.name for chunk in chunks.values() if chunk not in used):
            self._lacks(f"The saved {name!r} has no counterpart here.", {name: source.parts[name]})

    def _compare_settings(self, paths: tuple[str, str], source: Layer, target: Layer) -> None:
        if source.epsilon and target.epsilon and not math.isclose(source.epsilon, target.epsilon, rel_tol=1e-6):
            self.differences.append(f"epsilon of {paths[1]!r} ({source.epsilon:g} there, {target.epsilon:g} here)")

    def _permuted(self, conversion: Conversion, layer: Layer, name: str, changes: dict[str, FeatureMap]) -> Conversion:
        """By axis, since a normalisation between two maps has one for both of its sides."""
        shape = self.here.layouts[name].shape
        axes = {feature_maps.axis_of(layer, name, side, shape): change for side, change in changes.items()}
        moves = tuple(
            (axis, feature_maps.permutation(shape[axis], change))
            for axis, change in axes.items()
            if axis is not None and feature_maps.fits(shape[axis], change)
        )
        return conversion._replace(permutations=moves)

    def _lacks(self, problem: str, tensors: dict[str, list[str]]) -> None:
        if self._options.skip or list(tensors.values()) == [[COUNTER]]:
            self.not_carried.extend(tensors)
        else:
            self.problems.append(problem)

    def _feature_changes(self, paths: tuple[str, str]) -> dict[str, FeatureMap]:
        changes = {}
        for side in ("input", "output"):
            key, features = (paths[0].removesuffix(".reverse"), side), feature_maps.width(self.saved, paths[0], side)
            given = self._options.feature_maps.get(key) if features else None
            self._unused -= {key} if given else set()
            change = given or feature_maps.infer(self.saved, self.here, paths, side)
            if isinstance(change, Ambiguous):
                plain = FeatureMap(1, side=change.guess.side)
                self.problems.append(
                    f"The {side} of {paths[0]!r} may be a flattened feature map, whose order differs between the "
                    f"models, and they do not both show it. If so, pass mapping={{{key[0]!r}: {change.guess}}}, with "
                    f"the map's true channels (and span, if it is joined to other features); if not, {plain}."
                )
            elif change and not feature_maps.fits(features, change):
                self.problems.append(
                    f"The {features} features of {paths[0]!r} are not a map of {change.channels} channels"
                    + (f" from {change.span[0]} to {change.span[1]}." if change.span else ".")
                )
            elif change and change.channels > 1:
                changes[side] = change
        return changes

    def _layouts_are_known(self, source: Layer, target: Layer, theirs: str, ours: str) -> bool:
        """A vector has only one layout, but a custom layer may hold a matrix transposed or not."""
        shape = self.here.layouts[ours].shape
        if self.saved.backend == self.here.backend or (source.is_keras and target.is_keras) or _is_vector(shape):
            return True
        is_registered = theirs in source.registered or ours in target.registered
        unknown = [
            f"{name!r} on {side.backend}"
            for name, layer, side in ((theirs, source, self.saved), (ours, target, self.here))
            if name in layer.unknown and not (is_registered and side.backend == "torch")  # Which is the standard.
        ]
        moves_channels = self.saved.channel_orders != self.here.channel_orders
        if not unknown and target.kind == feature_maps.NORMALISATION and moves_channels:
            unknown = [f"{ours!r}, which spans several axes of a map,"]
        if unknown:
            alike = "both lie alike" if source.kind == target.kind else "it lies as torch's layer would hold it"
            self.problems.append(
                f"The layout of {' and of '.join(unknown)} is not known. Declare it with "
                f"unistep.porting.register_layout; or, if {alike}, pass mapping={{{theirs!r}: {ours!r}}}."
            )
        return not unknown

    def _add_conversion(self, name: str, conversion: Conversion) -> None:
        wanted = Chunk(name, 0, len(conversion.parts)).shape(self.here.layouts[name].shape)
        # A slope or a scale for each channel is shaped to broadcast, so its axes of size 1 differ.
        may_reshape = self.here.layers[self.here.owners[name]].kind in (*feature_maps.PER_FEATURE, "")
        for chunk in (chunk for chunks in conversion.gradient or conversion.parts for chunk in chunks):
            found = chunk.shape(self.saved.layouts[chunk.name].shape)
            is_same_vector = _is_vector(found) and _is_vector(wanted) and math.prod(found) == math.prod(wanted)
            if found != wanted and not (may_reshape and is_same_vector):
                self.problems.append(
                    f"{name!r} needs {wanted}, in torch's layout, and the saved {chunk.name!r} gives {found}."
                )
                return
        self.conversions[name] = conversion


def _conversion(parts: list[str], chunks: dict[str, Chunk]) -> Conversion | None:
    if all(part in chunks for part in parts):
        return Conversion(tuple((chunks[part],) for part in parts))
    # Keras's LSTM has one bias where the others have two, which are only ever added.
    role, gates = parts[0].partition(".")[0], [part.partition(".")[2] for part in parts]
    addends = {"bias": ["input_bias", "hidden_bias"], "input_bias": ["bias"], "hidden_bias": ["bias"]}.get(role, [])
    if not (addends and all(f"{addend}.{gate}" in chunks for addend in addends for gate in gates)):
        return None
    sums = tuple(tuple(chunks[f"{addend}.{gate}"] for addend in addends) for gate in gates)
    return Conversion(((),) * len(gates) if role == "hidden_bias" else sums, gradient=tuple(each[:1] for each in sums))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) < 2


def _label(path: str, layer: Layer) -> str:
    return f"layer {path!r} ({layer.kind or ', '.join(layer.parts)})"
