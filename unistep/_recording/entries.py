"""What a log says of one step, and its form in JSON."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._recording.sketch import LENGTH, Summary
from unistep.backends._tensors import Array


class Input(NamedTuple):
    """One array among a call's arguments, joined over the micro-batches."""

    shape: tuple[int, ...]
    dtype: str
    size: int
    values: Summary


class Weight(NamedTuple):
    """A weight in torch's layout, or a block of one that frameworks pack in different ways, such as a gate's."""

    name: str
    place: str  # Its name in any framework: a neutral layer's path, and a part of that layer.
    shape: tuple[int, ...]
    dtype: str
    frozen: bool
    start: Summary
    gradient: Summary | None
    update: Summary | None  # None if it is frozen.
    by_strength: tuple[float, ...]  # See `strength`.


class Step(NamedTuple):
    """One attempt at an update."""

    count: int  # type: ignore[assignment]  # The optimizer's, before it.
    loss: float | None  # None if some of its micro-batches came before the recording, and then it has no inputs.
    lr: float
    updated: bool
    loss_scale: float
    precision: str | None
    optimizer: Mapping[str, str]  # Its class under "rule", and its settings.
    inputs: list[Input]
    weights: list[Weight]


def encoded(thing: Any) -> Any:
    """As strict JSON, which has no NaN."""
    if isinstance(thing, Summary):
        sketches = {name: _packed(each, thing.norm) for name, each in {"sketch": thing.sketch, **thing.views}.items()}
        return {"norm": thing.norm, "total": thing.total, "nonfinite": thing.nonfinite, **sketches}
    if isinstance(thing, Step | Weight | Input):
        return {name: encoded(value) for name, value in thing._asdict().items()}
    if isinstance(thing, list):
        return list(map(encoded, thing))
    return str(thing) if isinstance(thing, float) and not math.isfinite(thing) else thing


def decoded_step(fields: Mapping[str, Any]) -> Step:
    """Fields that it does not know are passed over, so that later releases can add some."""
    return Step(
        int(fields["count"]),
        None if fields["loss"] is None else float(fields["loss"]),
        float(fields["lr"]),
        bool(fields["updated"]),
        float(fields["loss_scale"]),
        fields["precision"] and str(fields["precision"]),
        {str(name): str(value) for name, value in fields["optimizer"].items()},
        list(map(_input, fields["inputs"])),
        list(map(_weight, fields["weights"])),
    )


def _input(fields: Mapping[str, Any]) -> Input:
    examples, *rest = map(int, fields["shape"])
    values = _summary(fields["values"], ["channels_first"] * (len(rest) > 1))
    return Input((examples, *rest), str(fields["dtype"]), int(fields["size"]), values)


def _weight(fields: Mapping[str, Any]) -> Weight:
    shape = tuple(map(int, fields["shape"]))
    views = ["rows"] * (len(shape) == 2)
    return Weight(
        str(fields["name"]),
        str(fields["place"]),
        shape,
        str(fields["dtype"]),
        bool(fields["frozen"]),
        _summary(fields["start"], views + ["columns"] * is_square(shape)),
        None if fields["gradient"] is None else _summary(fields["gradient"], views),
        None if fields["update"] is None else _summary(fields["update"], views),
        tuple(map(float, fields["by_strength"])),
    )


def is_square(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]


def _summary(fields: Mapping[str, Any], views: Sequence[str]) -> Summary:
    norm = float(fields["norm"])
    sketch, others = _unpacked(fields["sketch"], norm), {name: _unpacked(fields[name], norm) for name in views}
    return Summary(norm, float(fields["total"]), int(fields["nonfinite"]), sketch, others)


def _packed(sketch: Array, norm: float) -> str:
    """In units of the norm, so that float32 holds it whatever the tensor's range."""
    return base64.b64encode((sketch / (norm or 1)).astype("<f4").tobytes()).decode()


def _unpacked(text: str, norm: float) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(LENGTH).astype(np.float64) * norm
