"""Checks of every operation that a traced rule can hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import maths
from unistep.backends._tensors import Array
from unistep.maths import State, Value
from unistep.optimizers import Optimizer
from unistep.testing._check import Subject, check, numbers, require, same

_LIBRARY = "sqrt exp log tanh floor abs maximum minimum where matmul reshape broadcast_to concat stack"


class _Operation(NamedTuple):
    traced: Callable[[Value, Value], Any]
    expected: Callable[[Array, Array], Any]


def _operator(function: Callable[[Any, Any], Any]) -> _Operation:
    return _Operation(function, function)


_ELEMENTWISE = {
    "a + b": _operator(lambda a, b: a + b),
    "a - b": _operator(lambda a, b: a - b),
    "a * b": _operator(lambda a, b: a * b),
    "a / b": _operator(lambda a, b: a / b),
    "abs(a) ** b": _operator(lambda a, b: abs(a) ** b),
    "0.1 * -b": _operator(lambda a, b: 0.1 * -b),
    "a < b": _operator(lambda a, b: a < b),
    "a <= b": _operator(lambda a, b: a <= b),
    "a == b": _operator(lambda a, b: a == b),
    "sqrt(b)": _Operation(lambda a, b: maths.sqrt(b), lambda a, b: np.sqrt(b)),
    "exp(b)": _Operation(lambda a, b: maths.exp(b), lambda a, b: np.exp(b)),
    "log(b)": _Operation(lambda a, b: maths.log(b), lambda a, b: np.log(b)),
    "tanh(b)": _Operation(lambda a, b: maths.tanh(b), lambda a, b: np.tanh(b)),
    "floor(b)": _Operation(lambda a, b: maths.floor(b), lambda a, b: np.floor(b)),
    "maximum(a, b)": _Operation(maths.maximum, np.maximum),
    "minimum(a, b)": _Operation(maths.minimum, np.minimum),
    "where(a < 0, a, b)": _Operation(lambda a, b: maths.where(a < 0, a, b), lambda a, b: np.where(a < 0, a, b)),
}
_REDUCTIONS = {
    "sum(b)": _Operation(lambda a, b: maths.sum(b), lambda a, b: b.sum()),
    "max(b)": _Operation(lambda a, b: maths.max(b), lambda a, b: b.max()),
    "min(b)": _Operation(lambda a, b: maths.min(b), lambda a, b: b.min()),
    "norm(b)": _Operation(lambda a, b: maths.norm(b), lambda a, b: math.hypot(*b.flat)),
    "global_sum(b)": _Operation(lambda a, b: maths.global_sum(b), lambda a, b: b.sum()),
    "global_max(b)": _Operation(lambda a, b: maths.global_max(b), lambda a, b: b.max()),
}
_SHAPED = {
    "sum(b, 0)": _Operation(lambda a, b: maths.sum(b, 0), lambda a, b: b.sum(0, keepdims=True)),
    "max(b, 1)": _Operation(lambda a, b: maths.max(b, 1), lambda a, b: b.max(1, keepdims=True)),
    "norm(b, 1)": _Operation(lambda a, b: maths.norm(b, 1), lambda a, b: np.linalg.norm(b, axis=1, keepdims=True)),
    "b.T.reshape(3, 4)": _operator(lambda a, b: b.T.reshape(3, 4)),
    "a @ b.T @ a": _operator(lambda a, b: a @ b.T @ a),
}


def _compare(
    subject: Subject,
    operations: Mapping[str, _Operation],
    cases: Sequence[tuple[Array, Array]],
    engines: Sequence[str],
    dtype: str = "float32",
) -> None:
    """All run in one rule, each into an entry of its state, so they are compiled as a real update is."""

    class Probe(Optimizer):
        def init(self, weight: Value, state: State) -> None:
            for index in range(len(operations)):
                setattr(state, f"result_{index}", maths.zeros_like(weight))

        def update(self, weight: Value, grad: Value, state: State) -> Value:
            for index, operation in enumerate(operations.values()):
                setattr(state, f"result_{index}", maths.full_like(weight, operation.traced(weight, grad)))
            return weight

    for engine in engines:
        optimizer, weight = Probe(engine=engine, on_nonfinite="ignore"), subject.weight(cases[0][0], dtype)
        device = subject.device
        for a, b in cases:
            with subject.tensors.evaluating(device):
                subject.tensors.assign(weight, subject.tensor(a, dtype))
            optimizer.apply_gradients([(subject.tensor(b, dtype), weight)])
            state = optimizer.state_dict()["weights"]["weight_0"]["state"]
            for index, (name, operation) in enumerate(operations.items()):
                with np.errstate(all="ignore"):
                    expected = np.broadcast_to(np.asarray(operation.expected(a, b), float), a.shape)
                what = f"on the {engine} engine, with the {dtype} tensors a={a.tolist()} and b={b.tolist()}, {name}"
                same(what, state[f"result_{index}"], expected, 2e-6 if dtype == "float32" else 1e-14)


def _ordinary() -> tuple[Array, Array]:
    a, b = numbers(0, 3, 4), numbers(1, 3, 4)
    b[0, 0] = a[0, 0]
    return a, b


def _with_a_nan(place: tuple[int, int]) -> tuple[Array, Array]:
    a, b = _ordinary()
    b[place] = np.nan
    return a, b


@check("Tensors.library")
def the_library_is_complete(subject: Subject) -> None:
    """It has the functions that graphs use, under NumPy's names."""
    library, values = subject.tensors.library, numbers(0, 2, 3)
    missing = [name for name in _LIBRARY.split() if not callable(getattr(library, name, None))]
    require(not missing, f"it lacks {', '.join(missing)}")
    parts = [subject.tensor(row) for row in values]
    subject.expect("stack", library.stack(parts), values)
    subject.expect("concat", library.concat(parts, 0), values.ravel())


@check("Tensors.library, Tensors.cast, and the tensors' operators")
def elementwise_operations_match_numpy(subject: Subject) -> None:
    """Each elementwise operation gives NumPy's result, in the weight's precision."""
    for dtype in ("float32", *filter(subject.has, ["float64"])):
        _compare(subject, _ELEMENTWISE, [_ordinary()], subject.engines, dtype)


@check("Tensors.library, Tensors.loses_nan")
def nans_and_infinities_survive(subject: Subject) -> None:
    """No operation turns a NaN into a number, or the guard would miss it. Name any that does in `loses_nan`."""
    nan, inf = np.nan, np.inf
    a, b = np.array([nan, 0.5, nan, 2, -2, 0, 3, 0, inf]), np.array([0.5, nan, nan, inf, -inf, nan, 0, 0, 2])
    _compare(subject, _ELEMENTWISE, [(a, b)], subject.engines)


@check("Tensors.sum, Tensors.max, Tensors.loses_nan, Tensors.widest_type")
def reductions_match_numpy(subject: Subject) -> None:
    """Reductions to a scalar give NumPy's results, keep a NaN wherever it is, and square without overflow."""
    a, b = _ordinary()
    cases = [(a, b), (a, -abs(b)), (a, b * 2.0**80), *map(_with_a_nan, [(0, 0), (1, 2), (2, 3)])]
    _compare(subject, _REDUCTIONS, cases, subject.engines)


@check("Tensors.sum, Tensors.max, Tensors.library.matmul, transpose, reshape and broadcast_to")
def operations_on_axes_match_numpy(subject: Subject) -> None:
    """A reduction along an axis keeps it, with a length of one. Matrix operations give NumPy's results."""
    _compare(subject, _SHAPED, [_ordinary(), _with_a_nan((1, 2))], ["ops"])
