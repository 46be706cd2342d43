"""What a checkpoint needs of Keras besides weights: random generators, vocabularies, bins and custom layer state."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import ExtraState, Module
from unistep.backends._interface.tensors import Array
from unistep.backends._keras import internals
from unistep.backends._keras.variables import LayerWalker
from unistep.backends._shared.patching import undoable_state


def random_sources(
    walker: LayerWalker, modules: Mapping[str, Module], kinds: tuple[type, ...] = (keras.random.SeedGenerator,)
) -> dict[str, RandomSource]:
    """Keras's global generator, and the layers' own of these `kinds`."""
    found = {"keras": generator_source(internals.keras_global_generator)}
    for name, generator in layer_generators(walker, modules, kinds).items():
        found[name] = generator_source(lambda make, generator=generator: generator)
    return found


def layer_generators(walker: LayerWalker, modules: Mapping[str, Module], kinds: tuple[type, ...]) -> dict[str, Any]:
    return {
        f"layers.{prefix}{path}{name}": generator
        for prefix, module in modules.items()
        for path, layer in walker.layers(module)
        for name, generator in walker.members(layer, kinds)
    }


def generator_source(generator: Callable[..., Any]) -> RandomSource:
    """For a generator that keeps its state in a variable. `generator(make)` returns it, creating it if told to."""

    def read() -> Array | None:
        found = generator(make=False)
        return None if found is None else np.array(found.state.numpy())

    return RandomSource(read, lambda state: generator(make=True).state.assign(np.array(state)))


def extra_states(walker: LayerWalker, module: Module) -> dict[str, ExtraState]:
    found = {}
    for prefix, layer in walker.layers(module):
        path = prefix.removesuffix(".")
        if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
            found[path] = undoable_state(layer, layer, _vocabulary, _set_vocabulary, portable=True)
        elif isinstance(layer, keras.layers.Discretization):
            found[path] = undoable_state(layer, layer, _bins, _set_bins, portable=True)
        if _overrides(layer, "load_own_variables") or _overrides(layer, "load_assets"):
            read, write = functools.partial(_custom_state, layer), functools.partial(_set_custom_state, layer)
            found[f"{prefix}save_own_variables()"] = ExtraState(layer, read, write, is_portable=True)
    return found


def _bins(layer: Module) -> dict[str, Any]:
    boundaries, summary = layer.bin_boundaries, layer.summary
    return {
        "boundaries": None if boundaries is None else np.array(boundaries, np.float64),
        "summary": None if summary is None else np.array(summary),
    }


def _set_bins(layer: Module, state: Mapping[str, Any]) -> None:
    layer.bin_boundaries = None if state["boundaries"] is None else state["boundaries"].tolist()
    layer.summary = state["summary"]


def _vocabulary(layer: Module) -> dict[str, Any]:
    """As arrays, since a large one would not fit in a file's header. `get_vocabulary` decodes, which loses bytes."""
    tokens = np.empty(0, object if layer.vocabulary_dtype == "string" else np.int64)
    if layer.lookup_table.size():
        keys, values = (each.numpy() for each in layer.lookup_table.export())
        tokens, indices = (values, keys) if layer.invert else (keys, values)
        tokens = tokens[np.argsort(indices)]
    idf = layer.idf_weights_const.numpy() if hasattr(layer, "idf_weights_const") else None
    if tokens.dtype != object:
        return {"tokens": tokens, "lengths": None, "idf": idf}
    return {"tokens": b"".join(tokens), "lengths": np.array(list(map(len, tokens)), np.int64), "idf": idf}


def _set_vocabulary(layer: Module, state: Mapping[str, Any]) -> None:
    import tensorflow as tf  # These layers use it on every backend.

    present, tokens = _vocabulary(layer), state["tokens"]
    if (present["lengths"] is None) != (state["lengths"] is None):
        raise ValueError("it has another type of token")
    if len(tokens) and (state["idf"] is not None) != (layer.output_mode == "tf_idf"):
        raise ValueError("it has another output_mode")
    if all(present[k] == v if isinstance(v, bytes) else np.array_equal(present[k], v) for k, v in state.items()):
        return
    if state["lengths"] is not None:
        ends = [0, *itertools.accumulate(state["lengths"].tolist())]
        tokens = [tokens[start:end] for start, end in itertools.pairwise(ends)]
    internals.set_tokens(layer, tf.constant(tokens, layer.vocabulary_dtype))
    if state["idf"] is not None:
        layer.idf_weights = tf.Variable(state["idf"], trainable=False)
        layer.idf_weights_const = layer.idf_weights.value()
    elif present["idf"] is not None:
        del layer.idf_weights, layer.idf_weights_const


def _overrides(layer: Module, name: str) -> bool:
    """Whether it is a Keras layer with the user's own version of this method."""
    method = getattr(layer, name, None) if isinstance(layer, keras.Layer) else None
    return method is not None and not method.__module__.startswith("keras.")


def _custom_state(layer: Module) -> dict[str, Any]:
    """What a user's layer saves through `save_own_variables` and `save_assets`."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    assets = {}
    if _overrides(layer, "load_assets"):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            files = filter(Path.is_file, sorted(Path(folder).rglob("*")))
            assets = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    return {"store": {key: _on_host(value) for key, value in store.items()}, "assets": assets}


def _on_host(value: Any) -> Any:
    """The value in the form in which Keras's own file format would hand it back."""
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
        return value.astype(np.float32) if value.dtype.name == "bfloat16" else np.array(value)
    return value if isinstance(value, str | bytes) else np.array(value)


def _set_custom_state(layer: Module, state: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    for variable in layer.weights:  # What the layer stores of them need not be exact.
        undo.callback(variable.assign, keras.ops.copy(variable))
    undo.callback(_load_custom_state, layer, _custom_state(layer))
    _load_custom_state(layer, state)


def _load_custom_state(layer: Module, state: Mapping[str, Any]) -> None:
    layer.load_own_variables(dict(state["store"]))
    if _overrides(layer, "load_assets"):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["assets"].items():
                if not (file := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
                    raise ValueError(f"the asset {name!r} lies outside its folder")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            layer.load_assets(folder)
