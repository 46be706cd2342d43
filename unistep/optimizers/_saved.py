"""One weight's state as plain data, in NumPy arrays in torch's layout, and its conversion from and to live state."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unistep._engines import bfloat16
from unistep._tracing.program import MASTER, Program
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, some, type_name, warn
from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends import _libraries, _registry
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array, Tensors
from unistep.optimizers._parameters import ParameterRegistry, RegisteredParameter

_ROWS, _COLUMNS, _WHOLE = "row_variance", "column_variance", "variance"  # Adafactor's entries.


class SavedState(NamedTuple):
    """An entry of `state_dict()["weights"]`, whose keys are these fields."""

    position: int
    step: int = 0
    # An entry is None if the rule has come to need it since the weight's last update.
    state: Mapping[str, Array | LazyArray | float | None] = {}
    backend: str = ""
    axes: tuple[int, ...] = ()  # How the backend's weight was transposed into torch's layout.

    @property
    def arrays(self) -> dict[str, Array | LazyArray]:
        return {name: value for name, value in self.state.items() if isinstance(value, np.ndarray | LazyArray)}

    def as_dict(self, deferred: bool) -> dict[str, Any]:
        copies = {} if deferred else {name: np.array(fetched(value), order="C") for name, value in self.arrays.items()}
        return self._asdict() | {"state": {**self.state, **copies}, "axes": list(self.axes)}

    def in_memory(self) -> SavedState:
        return self._replace(state={**self.state, **{name: fetched(value) for name, value in self.arrays.items()}})

    @classmethod
    def from_dict(cls, name: str, data: object) -> SavedState:
        label = f"The saved state of {name!r}"
        data = require_keys(label, data, cls._fields)
        state: dict[str, Array | LazyArray | float | None] = {}
        for key, value in require_keys(label, data["state"]).items():
            if not isinstance(value, np.ndarray | LazyArray):
                state[key] = value if value is None else checks.number(f"{label}: {key}", value, infinite=True)
            elif (isinstance(value, LazyArray) and value.dtype == "bfloat16") or np.dtype(value.dtype).kind == "f":
                state[key] = value if isinstance(value, LazyArray) else np.array(value)
            else:
                raise InvalidTypeError(f"{label}: {key} must hold floats, not {value.dtype}.")
        if not isinstance(data["axes"], list | tuple):
            raise InvalidTypeError(f"{label}: axes must be a list, not {type_name(data['axes'])}.")
        position, step = (checks.integer(f"{label}: {key}", data[key]) for key in ("position", "step"))
        return cls(position, step, state, str(data["backend"]), tuple(data["axes"]))


def require_keys(label: str, data: object, keys: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    """`data`, if it is a mapping, with exactly `keys` if those are given."""
    if not isinstance(data, Mapping):
        raise InvalidTypeError(f"{label} must be a dict from unistep's state_dict(), not {type_name(data)}.")
    if keys is not None and set(data) != set(keys):
        raise InvalidValueError(
            f"{label} has the keys {sorted(map(str, data))}, where unistep's state_dict() gives {sorted(keys)}."
        )
    return data


def local_arrays(tensors: Tensors, parameter: RegisteredParameter) -> dict[str, LazyArray]:
    """The tensors of a state that is all on this rank. What is read of them may be a view."""
    return {
        name: LazyArray(tuple(entry.shape), parameter.dtype_of(name), functools.partial(parameter.array, tensors, name))
        for name, entry in parameter.state.items()
    }


def to_saved(
    parameter: RegisteredParameter, arrays: Mapping[str, LazyArray], program: Program, layout: Layout, backend: str
) -> SavedState:
    """The state that the next update, by `program`, would use. `arrays` are the parameter's whole tensors."""
    state: dict[str, Any] = dict.fromkeys(_entries(program))
    state.update((name, value) for name, value in parameter.clock.scalars.items() if _may_be_saved(name, program))
    for name in (name for name in arrays if _may_be_saved(name, program)):
        state[name] = arrays[name] if name in parameter.own_shaped else _in_torch_layout(arrays[name], layout)
    return SavedState(parameter.position, parameter.clock.step, state, backend, layout.axes)


def _in_torch_layout(native: LazyArray, layout: Layout) -> LazyArray:
    if native.shape != layout.native:
        return native
    host = _registry.load("numpy").tensors
    return dataclasses.replace(native, shape=layout.shape, read=lambda: host.to_torch_layout(native.read(), layout))


def to_native_arrays(saved: SavedState, program: Program, layout: Layout) -> dict[str, Array]:
    """The saved tensors as a parameter holds them, in the layout of its weight."""
    host, arrays = _registry.load("numpy").tensors, {}
    for name, array in saved.state.items():
        if isinstance(array, np.ndarray):
            like_weight = name not in program.own_shaped and array.shape == layout.shape
            array = bfloat16.nearest(array) if name in program.rounded else array
            arrays[name] = host.from_torch_layout(array, layout) if like_weight else array
    return arrays


def check_names(registry: ParameterRegistry, loaded: Mapping[str, SavedState]) -> None:
    """Raise if some state has no weight and some weight has no state: then it is for another model."""
    names, loaded = {parameter.name for parameter in registry.parameters}, with_current_names(registry, loaded)
    left = [name for name, saved in loaded.items() if saved.step and name not in names]
    stateless = [each.name for each in registry.parameters if each.trainable and each.name not in loaded]
    if left and stateless:
        raise InvalidValueError(
            f"The loaded state is for other weights: it has {some(left)}, which this optimizer lacks, and "
            f"nothing for {some(stateless)}. Bind the same model, or the same names, as when it was saved."
        )
    if duplicates := [name for name in left if name.rpartition("#")[0] in names]:
        warn(
            f"The loaded state was saved from several models with equal names. This model gets the first one's, and "
            f"{some(duplicates)} will wait for the next. Bind the models in the order in which they were bound then."
        )


def has_entries(saved: SavedState, program: Program) -> bool:
    """Whether the saved entries are those that the program keeps."""
    misplaced = [e for e in program.tensors if isinstance(saved.state.get(e.name), float)]
    misplaced += [e for e in program.scalars if e.name in saved.arrays]
    is_complete = saved.state.keys() >= set(_entries(program))
    return is_complete and not misplaced and all(_may_be_saved(key, program) for key in saved.state)


def check_fit(name: str, saved: SavedState, program: Program, layout: Layout, backend: str) -> None:
    """Raise unless the saved entries, their axes and their shapes are those that the program needs."""
    arrays, wanted = saved.arrays, _entries(program)
    if not has_entries(saved, program):
        raise InvalidValueError(
            f"The saved state of {name!r} has {sorted(saved.state.keys() - {MASTER})}, but this optimizer keeps "
            f"{sorted(wanted)}. Build it with the arguments that it had when it was saved."
        )
    if arrays and saved.backend == backend and len(saved.axes) == len(layout.axes) and saved.axes != layout.axes:
        raise InvalidValueError(
            f"The state of {name!r} was saved with its axes in the order {saved.axes}, and they are now taken as "
            f"{layout.axes}. Its layer is known on one side only: bind the model, or named_weights(model), on both."
        )
    for entry in program.tensors:
        shape = layout.shape if entry.shape is None else entry.shape
        if entry.name in arrays and arrays[entry.name].shape != shape:
            raise InvalidValueError(
                f"The saved {entry.name!r} of {name!r} has shape {arrays[entry.name].shape}, but {shape} is needed."
            )


def _entries(program: Program) -> list[str]:
    return [entry.name for entry in (*program.tensors, *program.scalars) if entry.name != MASTER]


def _may_be_saved(name: str, program: Program) -> bool:
    # A weight may be cast between saving and loading, and a step's own clip is known only once that step runs.
    return name == MASTER or name.startswith("grad_clip.") or name in _entries(program)


# State from older files: under other names, or saved while its weight's layer was unknown, and so in native layout.


def with_current_names(registry: ParameterRegistry, loaded: Mapping[str, SavedState]) -> dict[str, SavedState]:
    """unistep 0.1 had other names for the weights of Keras on torch and of TensorLayerX on TensorFlow."""
    found, names = dict(loaded), {parameter.name for parameter in registry.parameters}
    if not names or not (left := [name for name in loaded if name not in names]):
        return found
    by_ending: dict[str, list[RegisteredParameter]] = {}
    for parameter in (each for each in registry.parameters if each.from_layer and each.name not in loaded):
        for ending in _libraries.former_endings(registry.backend, parameter.weight, parameter.position):
            by_ending.setdefault(ending, []).append(parameter)
    for name in left:
        stem, _, suffix = name.partition("#")
        candidates = by_ending.get(stem.rpartition(".")[2], ())
        if matches := [p.name for p in candidates if p.name not in found and p.name.partition("#")[2] == suffix]:
            # Two parts of a model can have layers that the user named alike. The closer name wins.
            found[max(matches, key=lambda match: len(os.path.commonprefix([match, name])))] = found.pop(name)  # noqa: RUF071
    return found


def inexact_entries(saved: SavedState, program: Program, layout: Layout, backend: str) -> list[str]:
    """The entries that `with_torch_layout` has to estimate or start again, since they were summed over other axes."""
    if not _is_in_native_layout(saved, layout, backend):
        return []
    factors = [_ROWS, _COLUMNS] if _is_factored(saved, layout) else []
    others = [
        name
        for name, array in saved.arrays.items()
        if name not in factors and array.shape != () and (name in program.own_shaped or array.shape != layout.native)
    ]
    return others if _is_transposed_matrix(layout) else factors + others


def with_torch_layout(saved: SavedState, program: Program, layout: Layout, backend: str) -> SavedState:
    """`saved` in torch's layout, if it is in its weight's own."""
    if not _is_in_native_layout(saved, layout, backend):
        return saved
    host, lost = _registry.load("numpy").tensors, inexact_entries(saved, program, layout, backend)
    state: dict[str, Array | LazyArray | float | None] = {**saved.state, **dict.fromkeys(lost)}
    for name, array in saved.arrays.items():
        if name not in program.own_shaped and array.shape == layout.native:
            state[name] = host.to_torch_layout(fetched(array), layout)
    if _is_factored(saved, layout):
        del state[_ROWS], state[_COLUMNS]
        state |= _factors(fetched(saved.arrays[_ROWS]), fetched(saved.arrays[_COLUMNS]), layout)
    return saved._replace(state=state, axes=layout.axes)


def _is_in_native_layout(saved: SavedState, layout: Layout, backend: str) -> bool:
    if saved.backend != backend or saved.axes != tuple(range(len(layout.axes))):
        return False
    if saved.axes != layout.axes:
        return True
    shapes = [each.shape for each in saved.arrays.values()]
    return layout.shape != layout.native and (layout.native in shapes or _is_factored(saved, layout))


def _is_factored(saved: SavedState, layout: Layout) -> bool:
    native, shapes = layout.native, {name: array.shape for name, array in saved.arrays.items()}
    wanted = (*native[:-1], 1), (*native[:-2], 1, *native[-1:])
    return len(native) > 1 and (shapes.get(_ROWS), shapes.get(_COLUMNS)) == wanted


def _is_transposed_matrix(layout: Layout) -> bool:
    return layout.axes == (1, 0) and layout.shape == layout.transposed


def _factors(rows: Array, columns: Array, layout: Layout) -> dict[str, Array]:
    """Adafactor's factors in torch's layout, of the variance that the saved factors stand for."""
    if _is_transposed_matrix(layout):
        return {_ROWS: columns.T, _COLUMNS: rows.T}
    native = rows / np.maximum(rows.mean(-2, keepdims=True), np.finfo(rows.dtype).tiny) * columns
    variance = _registry.load("numpy").tensors.to_torch_layout(native, layout)
    if variance.ndim < 2:
        return {_WHOLE: variance}
    return {_ROWS: variance.mean(-1, keepdims=True), _COLUMNS: variance.mean(-2, keepdims=True)}
