"""Brings over state that was saved while its weight's layer was unknown, under another name and in its own layout."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from unistep._tracing.program import Program
from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends import _libraries, _registry
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array
from unistep.optimizers._roster import Member, Roster

if TYPE_CHECKING:
    from unistep.optimizers._saved import Saved

_ROWS, _COLUMNS, _WHOLE = "row_variance", "column_variance", "variance"  # Adafactor's.


def renamed(roster: Roster, loaded: Mapping[str, Saved]) -> dict[str, Saved]:
    """unistep 0.1 had other names for the weights of Keras on torch and of TensorLayerX on TensorFlow."""
    found, names = dict(loaded), {member.name for member in roster.members}
    if roster.backend is None or not (left := [name for name in loaded if name not in names]):
        return found
    by_ending: dict[str, list[Member]] = {}
    for member in (member for member in roster.members if member.from_layer and member.name not in loaded):
        for ending in _libraries.former_endings(roster.backend, member.weight, member.position):
            by_ending.setdefault(ending, []).append(member)
    for name in left:
        stem, _, twin = name.partition("#")
        candidates = by_ending.get(stem.rpartition(".")[2], ())
        if heirs := [
            each.name for each in candidates if each.name not in found and each.name.partition("#")[2] == twin
        ]:
            # Layers that the user has named can have one path in two parts of a model.
            found[max(heirs, key=lambda heir: len(os.path.commonprefix([heir, name])))] = found.pop(name)  # noqa: RUF071
    return found


def inexact(saved: Saved, program: Program, layout: Layout, backend: str) -> list[str]:
    """The entries that `with_layout` has to estimate or start again, since they were summed over other axes."""
    if not _lies_as_its_weight(saved, layout, backend):
        return []
    factors = [_ROWS, _COLUMNS] if _is_factored(saved, layout) else []
    others = [
        name
        for name, array in saved.arrays.items()
        if name not in factors and array.shape != () and (name in program.own_shaped or array.shape != layout.native)
    ]
    return others if _is_transposed_matrix(layout) else factors + others


def with_layout(saved: Saved, program: Program, layout: Layout, backend: str) -> Saved:
    if not _lies_as_its_weight(saved, layout, backend):
        return saved
    host, lost = _registry.load("numpy").tensors, inexact(saved, program, layout, backend)
    state: dict[str, Array | LazyArray | float | None] = {**saved.state, **dict.fromkeys(lost)}
    for name, array in saved.arrays.items():
        if name not in program.own_shaped and array.shape == layout.native:
            state[name] = host.to_torch_layout(fetched(array), layout)
    if _is_factored(saved, layout):
        del state[_ROWS], state[_COLUMNS]
        state |= _factors(fetched(saved.arrays[_ROWS]), fetched(saved.arrays[_COLUMNS]), layout)
    return saved._replace(state=state, axes=layout.axes)


def _lies_as_its_weight(saved: Saved, layout: Layout, backend: str) -> bool:
    if saved.backend != backend or saved.axes != tuple(range(len(layout.axes))):
        return False
    if saved.axes != layout.axes:
        return True
    shapes = [each.shape for each in saved.arrays.values()]
    return layout.shape != layout.native and (layout.native in shapes or _is_factored(saved, layout))


def _is_factored(saved: Saved, layout: Layout) -> bool:
    native, shapes = layout.native, {name: array.shape for name, array in saved.arrays.items()}
    wanted = (*native[:-1], 1), (*native[:-2], 1, *native[-1:])
    return len(native) > 1 and (shapes.get(_ROWS), shapes.get(_COLUMNS)) == wanted


def _is_transposed_matrix(layout: Layout) -> bool:
    return layout.axes == (1, 0) and layout.shape == layout.transposed


def _factors(rows: Array, columns: Array, layout: Layout) -> dict[str, Array]:
    """Those of the variance that the saved ones stand for."""
    if _is_transposed_matrix(layout):
        return {_ROWS: columns.T, _COLUMNS: rows.T}
    native = rows / np.maximum(rows.mean(-2, keepdims=True), np.finfo(rows.dtype).tiny) * columns
    variance = _registry.load("numpy").tensors.to_torch_layout(native, layout)
    if variance.ndim < 2:
        return {_WHOLE: variance}
    return {_ROWS: variance.mean(-1, keepdims=True), _COLUMNS: variance.mean(-2, keepdims=True)}
