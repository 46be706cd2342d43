"""Pairs the saved model's layers with this one's, and finds a route for every tensor or says why there is none."""

from __future__ import annotations

import math

from unistep._checkpoint.carrying import feature_maps
from unistep._checkpoint.carrying.feature_maps import Unclear
from unistep._checkpoint.carrying.mapping import FeatureMap, Instructions, is_under
from unistep._checkpoint.carrying.routes import Block, Route
from unistep._checkpoint.carrying.sides import Side
from unistep._checkpoint.structure import Layer
from unistep.backends._capabilities.layers import COUNTER


class Matching:
    def __init__(self, saved: Side, here: Side, instructions: Instructions) -> None:
        self.saved, self.here, self._instructions = saved, here, instructions
        self.routes: dict[str, Route] = {}  # By this model's names. A tensor without one stays as it is.
        self.problems: list[str] = []
        self.not_carried: list[str] = []
        self.differences: list[str] = []
        self._unused = set(instructions.feature_maps)
        for paths, (source, target) in self._pair_layers(*self._follow_tensor_renames()).items():
            self._match_layer(paths, source, target)
        for path, side in sorted(self._unused):
            self.problems.append(
                f"mapping has a FeatureMap for the {side} of {path!r}, which is no layer with such features."
            )

    def _follow_tensor_renames(self) -> tuple[dict[str, Layer], dict[str, Layer]]:
        """Route the tensors that `mapping` names one by one, and drop what it leaves out. Gives the layers left."""
        saved, here, renames = self.saved, self.here, self._instructions.renames
        theirs, ours = set(), set()
        for key, value in renames.items():
            below = [n for path, layer in saved.layers.items() for n in layer.parts if is_under(path, key) or n == key]
            if value is None:
                same = [
                    n for path, layer in here.layers.items() for n in layer.parts if is_under(path, key) or n == key
                ]
                theirs.update(below)
                ours.update(same)
                below += same
            elif key in saved.layouts:
                if value not in here.layouts or value in self.routes:
                    self.problems.append(f"mapping sends {key!r} to {value!r}, which is no free tensor of this model.")
                else:
                    self._match_tensor(key, value)
                theirs.add(key)
                ours.add(value)
            if not below:
                self.problems.append(f"mapping names {key!r}, which the file lacks.")
        return saved.without(theirs), here.without(ours)

    def _match_tensor(self, theirs: str, ours: str) -> None:
        """The user says which tensors belong together. Their layers still say how gates and features lie."""
        paths = self.saved.owner(theirs), self.here.owner(ours)
        source, target = self.saved.layers[paths[0]], self.here.layers[paths[1]]
        held, wanted = source.parts[theirs], target.parts[ours]
        route = Route(((Block(theirs),),))
        if len(held) > 1 and len(wanted) > 1:
            if set(held) != set(wanted):
                self.problems.append(
                    f"mapping sends {theirs!r} to {ours!r}, but they hold other things: {', '.join(held)} and "
                    f"{', '.join(wanted)}. Map their layers instead, {paths[0]!r} to {paths[1]!r}."
                )
                return
            route = Route(tuple((Block(theirs, held.index(part), len(held)),) for part in wanted))
        self._compare_settings(paths, source, target)
        changes = self._feature_changes(paths) if source.kind and target.kind else {}
        self._add_route(ours, self._permuted(route, target, ours, changes))

    def _pair_layers(
        self, sources: dict[str, Layer], targets: dict[str, Layer]
    ) -> dict[tuple[str, str], tuple[Layer, Layer]]:
        pairs: dict[str, str] = {}  # The saved path by ours.
        rest, by_order = [], self._instructions.by_order
        for path in sources:
            key = self._instructions.covering(path, exact=self.saved.layouts)
            if key is None:
                rest.append(path)
                continue
            wanted = f"{self._instructions.renames[key]}.{path.removeprefix(key).lstrip('.')}".strip(".")
            if wanted in targets and wanted not in pairs:
                pairs[wanted] = path
            else:
                self.problems.append(f"mapping sends {path!r} to {wanted!r}, which is no free layer of this model.")
        free = [path for path in targets if path not in pairs]
        found = dict(zip(free, rest, strict=False)) if by_order else {path: path for path in free if path in rest}
        advice = "" if by_order else " Pass match='order', or name it in mapping."
        for path in (path for path in rest if path not in found.values()):
            self._lacks(
                f"The saved {_label(path, sources[path])} has no counterpart here.{advice}", sources[path].parts
            )
        for path in (path for path in free if path not in found):
            self._lacks(
                f"This model's {_label(path, targets[path])} has no counterpart in the file.", targets[path].parts
            )
        return {(theirs, ours): (sources[theirs], targets[ours]) for ours, theirs in (pairs | found).items()}

    def _match_layer(self, paths: tuple[str, str], source: Layer, target: Layer) -> None:
        if source.kind and target.kind and source.kind != target.kind:
            self.problems.append(f"The saved {_label(paths[0], source)} is not the same as {_label(paths[1], target)}.")
            return
        self._compare_settings(paths, source, target)
        blocks = {
            part: Block(name, i, len(parts)) for name, parts in source.parts.items() for i, part in enumerate(parts)
        }
        if self._instructions.by_order and len(blocks) == len(target.parts) == 1 and not (source.kind or target.kind):
            blocks = dict(zip(*target.parts.values(), blocks.values(), strict=False))  # Whatever each calls it.
        changes = self._feature_changes(paths)
        used: set[Block] = set()
        for name, parts in target.parts.items():
            route = _route(parts, blocks)
            if route is None:
                self._lacks(f"This model's {name!r} has no counterpart in the file.", {name: parts})
                continue
            used.update(block for each in (*route.parts, *(route.gradient or ())) for block in each)
            if self._layouts_are_known(source, target, route.sources[0], name):
                self._add_route(name, self._permuted(route, target, name, changes))
        for name in dict.fromkeys(block.name for block in blocks.values() if block not in used):
            self._lacks(f"The saved {name!r} has no counterpart here.", {name: source.parts[name]})

    def _compare_settings(self, paths: tuple[str, str], source: Layer, target: Layer) -> None:
        if source.epsilon and target.epsilon and not math.isclose(source.epsilon, target.epsilon, rel_tol=1e-6):
            self.differences.append(f"epsilon of {paths[1]!r} ({source.epsilon:g} there, {target.epsilon:g} here)")

    def _permuted(self, route: Route, layer: Layer, name: str, changes: dict[str, FeatureMap]) -> Route:
        """By axis, since a normalisation between two maps has one for both of its sides."""
        shape = self.here.layouts[name].shape
        axes = {feature_maps.axis_of(layer, name, side, shape): change for side, change in changes.items()}
        moves = tuple(
            (axis, feature_maps.permutation(shape[axis], change))
            for axis, change in axes.items()
            if axis is not None and feature_maps.fits(shape[axis], change)
        )
        return route._replace(permutations=moves)

    def _lacks(self, problem: str, tensors: dict[str, list[str]]) -> None:
        if self._instructions.skip or list(tensors.values()) == [[COUNTER]]:
            self.not_carried.extend(tensors)
        else:
            self.problems.append(problem)

    def _feature_changes(self, paths: tuple[str, str]) -> dict[str, FeatureMap]:
        changes = {}
        for side in ("input", "output"):
            key, features = (paths[0].removesuffix(".reverse"), side), feature_maps.width(self.saved, paths[0], side)
            given = self._instructions.feature_maps.get(key) if features else None
            self._unused -= {key} if given else set()
            change = given or feature_maps.needed(self.saved, self.here, paths, side)
            if isinstance(change, Unclear):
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
        """A vector has only one. A layer of the user's own may hold a matrix either way round."""
        shape = self.here.layouts[ours].shape
        if self.saved.backend == self.here.backend or (source.is_keras and target.is_keras) or _is_vector(shape):
            return True
        is_registered = theirs in source.registered or ours in target.registered
        unknown = [
            f"{name!r} on {side.backend}"
            for name, layer, side in ((theirs, source, self.saved), (ours, target, self.here))
            if name in layer.unknown and not (is_registered and side.backend == "torch")  # Which is the standard.
        ]
        if (
            not unknown
            and target.kind == feature_maps.NORMALISATION
            and self.saved.channel_orders != self.here.channel_orders
        ):
            unknown = [f"{ours!r}, which spans several axes of a map,"]
        if unknown:
            alike = "both lie alike" if source.kind == target.kind else "it lies as torch's layer would hold it"
            self.problems.append(
                f"The layout of {' and of '.join(unknown)} is not known. Declare it with "
                f"unistep.porting.register_layout; or, if {alike}, pass mapping={{{theirs!r}: {ours!r}}}."
            )
        return not unknown

    def _add_route(self, name: str, route: Route) -> None:
        wanted = Block(name, 0, len(route.parts)).shape(self.here.layouts[name].shape)
        # A slope or a scale for each channel is shaped to broadcast, so its axes of size 1 differ.
        may_reshape = self.here.layers[self.here.owner(name)].kind in (*feature_maps.PER_FEATURE, "")
        for block in (block for blocks in route.gradient or route.parts for block in blocks):
            found = block.shape(self.saved.layouts[block.name].shape)
            is_same_vector = _is_vector(found) and _is_vector(wanted) and math.prod(found) == math.prod(wanted)
            if found != wanted and not (may_reshape and is_same_vector):
                self.problems.append(
                    f"{name!r} needs {wanted}, in torch's layout, and the saved {block.name!r} gives {found}."
                )
                return
        self.routes[name] = route


def _route(parts: list[str], blocks: dict[str, Block]) -> Route | None:
    if all(part in blocks for part in parts):
        return Route(tuple((blocks[part],) for part in parts))
    # Keras's LSTM has one bias where the others have two, which are only ever added.
    role, gates = parts[0].partition(".")[0], [part.partition(".")[2] for part in parts]
    addends = {"bias": ["input_bias", "hidden_bias"], "input_bias": ["bias"], "hidden_bias": ["bias"]}.get(role, [])
    if not (addends and all(f"{addend}.{gate}" in blocks for addend in addends for gate in gates)):
        return None
    sums = tuple(tuple(blocks[f"{addend}.{gate}"] for addend in addends) for gate in gates)
    return Route(((),) * len(gates) if role == "hidden_bias" else sums, gradient=tuple(each[:1] for each in sums))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) < 2


def _label(path: str, layer: Layer) -> str:
    return f"layer {path!r} ({layer.kind or ', '.join(layer.parts)})"
