"""Makes a file read as if this model had saved it. Loading then goes as it always does, checks and all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from unistep._checkpoint.carrying.matching import Matching
from unistep._checkpoint.carrying.routes import Route
from unistep._checkpoint.file import Contents, Stored
from unistep.backends import _registry
from unistep.backends._tensors import Array


class Translation:
    def __init__(self, contents: Contents, matching: Matching) -> None:
        self._contents, self._matching = contents, matching
        self.tensors: dict[str, Stored] = {}
        self._recent: list[Any] = [None, None]  # The last tensor made, which is then read block by block.

    def model(self, sections: Mapping[str, str]) -> None:
        """`sections` says of each of this model's tensors whether it is among the weights or the buffers."""
        stored = self._contents.section("weights") | self._contents.section("buffers")
        for name, route in self._matching.routes.items():
            self.tensors[f"{sections[name]}/{name}"] = self._like_weight(name, route, stored)

    def run(self, saved: Mapping[str, Any], names: Mapping[str, str], takes_sparse: bool) -> dict[str, Any]:
        """The manifest's `step`. `names` has the optimizer's name for each of this model's weights."""
        matching, section = self._matching, self._contents.section
        stored = self._contents.tensors
        self.tensors |= {name: each for name, each in stored.items() if name.startswith(("random/", "ranks/"))}
        for title in ("ema", "averaged", "window/statistics", "window/sums"):
            stored = section(title)
            for name, route in matching.routes.items():
                route = route.for_gradients() if title == "window/sums" else route
                if self._has_all(title, name, route, stored):
                    self.tensors[f"{title}/{name}"] = self._like_weight(name, route, stored)
        for name, route in matching.routes.items():
            if route.sources[0] in section("window/rows"):
                self._sparse_sum(name, route, takes_sparse)
        optimizer = {**saved["optimizer"], "weights": self._state(saved["optimizer"]["weights"], saved["names"], names)}
        return {**saved, "optimizer": optimizer}

    def _has_all(self, title: str, name: str, route: Route, stored: Mapping[str, Stored]) -> bool:
        present = [block.name in stored for blocks in (*route.parts, *(route.gradient or ())) for block in blocks]
        if any(present) and not all(present):
            self._matching.problems.append(f"The file has {title} for only a part of {name!r}.")
        return all(present)

    def _sparse_sum(self, name: str, route: Route, takes_sparse: bool) -> None:
        (source,), matching = route.sources[:1], self._matching
        layouts = matching.saved.layouts[source], matching.here.layouts[name]
        if not (takes_sparse and route.is_whole and layouts[0] == layouts[1]):
            matching.problems.append(f"The open window has a sparse sum for {source!r}. Flush before saving.")
        for title in ("window/rows", "window/values"):
            self.tensors[f"{title}/{name}"] = self._contents.tensors[f"{title}/{source}"]

    def _state(self, saved: Mapping[str, Any], their_names: Mapping[str, str], our_names: Mapping[str, str]) -> Any:
        matching, found = self._matching, {}
        for stranger in (key for key, each in saved.items() if each["step"] and key not in their_names.values()):
            matching.problems.append(f"The optimizer has state for {stranger!r}, which is not in the saved model.")
        for name, route in matching.routes.items():
            states = {source: saved.get(their_names.get(source, "")) for source in route.sources}
            if not any(state and state["step"] for state in states.values()):
                continue
            if route.gradient or name not in our_names:
                matching.not_carried.append(f"optimizer state of {name}")
            elif not all(states.values()) or len({_alike(state) for state in states.values()}) > 1:
                matching.problems.append(f"The parts of {name!r} were not updated alike, so they have no one state.")
            else:
                first = states[route.sources[0]]
                assert first is not None
                entries = {key: self._entry(name, key, route, states) for key in first["state"]}
                # State that was saved without its layer is known by its backend and its axes.
                is_same = route.is_whole and matching.saved.layouts[route.sources[0]] == matching.here.layouts[name]
                found[our_names[name]] = {**first, "state": entries, "backend": first["backend"] if is_same else ""}
        return found

    def _entry(self, name: str, key: str, route: Route, states: Mapping[str, Any]) -> Any:
        """State is stored in torch's layout, so it needs only its route."""
        first = states[route.sources[0]]["state"][key]
        is_alike = self._matching.saved.layouts[route.sources[0]].shape == self._matching.here.layouts[name].shape
        if (route.is_whole and is_alike) or not isinstance(first, dict):
            if isinstance(first, dict):
                self.tensors[first["tensor"]] = self._contents.tensors[first["tensor"]]
            return first
        stored = {source: self._contents.tensors[state["state"][key]["tensor"]] for source, state in states.items()}
        if any(each.shape != self._matching.saved.layouts[source].shape for source, each in stored.items()):
            self._matching.problems.append(f"The state {key!r} of {name!r} cannot be split, joined or permuted.")
        shape, dtype = self._matching.here.layouts[name].shape, stored[route.sources[0]].dtype
        title = f"carried/{name}/{key}"
        self.tensors[title] = Stored(
            dtype, shape, self._reader(lambda: route.follow(lambda n: stored[n].read(), shape, dtype))
        )
        return {"tensor": title}

    def _like_weight(self, name: str, route: Route, stored: Mapping[str, Stored]) -> Stored:
        theirs, ours, host = (
            self._matching.saved.layouts,
            self._matching.here.layouts[name],
            _registry.load("numpy").tensors,
        )
        first = stored[route.sources[0]]
        for source in route.sources:
            if (stored[source].shape, stored[source].dtype) != (theirs[source].native, first.dtype):
                self._matching.problems.append(f"The parts of {name!r} differ in shape or type.")
        if route.is_whole and theirs[route.sources[0]] == ours:
            return first

        def make() -> Array:
            whole = route.follow(lambda n: host.to_torch_layout(stored[n].read(), theirs[n]), ours.shape, first.dtype)
            native: Array = host.from_torch_layout(whole, ours)
            return native

        return Stored(first.dtype, ours.native, self._reader(make))

    def _reader(self, make: Callable[[], Array]) -> Callable[[slice | None], Array]:
        recent = self._recent

        def read(rows: slice | None) -> Array:
            if rows is None:
                return make()
            if recent[0] is not make:
                recent[:] = None, None
                recent[:] = make, make()
            block: Array = recent[1][rows]
            return block

        return read


def _alike(state: Any) -> str:
    return repr([state["step"], {key: "tensor" if isinstance(v, dict) else v for key, v in state["state"].items()}])
