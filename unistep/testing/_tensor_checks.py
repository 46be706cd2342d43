"""Checks of a backend's tensors: descriptions, copies, writes, casts, and every operation that a rule can use."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import maths
from unistep._networks import to_numpy
from unistep.backends import _registry
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array
from unistep.maths import State, Value
from unistep.optimizers import SGD, Optimizer
from unistep.testing._check import Subject, check, equal, numbers, refusal, require, same

_SHAPES = ((), (3,), (2, 3), (2, 1, 4))


def _types(subject: Subject) -> list[str]:
    return ["float32", *filter(subject.has, ("float64", "float16", "bfloat16"))]


@check("Tensors.owns, Backend.name")
def tensors_are_recognised(subject: Subject) -> None:
    """Tensors and weights are the backend's, and nothing else is."""
    for kind, thing in {"tensor": subject.tensor([1.0]), "weight": subject.weight([1.0])}.items():
        require(subject.tensors.owns(thing), f"owns() rejects a {kind}")
        equal(f"the backend found for a {kind}", _registry.name_of(thing), subject.backend.name)
    for other in (None, 1, [1.0], "text", object(), len):
        require(not subject.tensors.owns(other), f"owns() accepts {other!r}")


@check("Tensors.describe")
def tensors_are_described(subject: Subject) -> None:
    """A description has the shape as a tuple and the type by NumPy's name. Dense tensors have no defect."""
    for make, shape, dtype in itertools.product((subject.tensor, subject.weight), _SHAPES, _types(subject)):
        tensor = make(numbers(0, *shape), dtype)
        info = subject.tensors.describe(tensor)
        equal("(shape, dtype, sparse, defect)", (*info[:2], info.sparse, info.defect), (shape, dtype, False, ""))
        equal("tuple(tensor.shape)", tuple(tensor.shape), shape)
        require(isinstance(info.device, str), f"the device is {info.device!r}, which is not a string")
        hash(info)
    equal("the type of integers", subject.tensors.describe(subject.tensor([1], "int32")).dtype, "int32")


def _the_fused_engine_is_refused(subject: Subject) -> None:
    """Asking for that engine must raise, and the weight must stay as it is."""
    weight = subject.weight([1.0])
    with refusal("engine='fused'", naming="engine='fused'"):
        SGD(engine="fused").apply_gradients([(subject.tensor([1.0]), weight)])
    subject.expect("the weight", weight, [1.0])


@check("Tensors.describe, Tensors.addresses", fused_engine=_the_fused_engine_is_refused)
def memory_is_where_it_is_described(subject: Subject) -> None:
    """The fused engine finds each element from the tensor's address and its strides, which count elements."""
    tensors, values = subject.tensors, numbers(0, 2, 3, 4)
    weight = subject.weight(values)
    turned = tensors.transpose(subject.tensor(values), (2, 0, 1))
    for what, tensor, expected in (("a weight", weight, values), ("a transpose", turned, values.transpose(2, 0, 1))):
        info = tensors.describe(tensor)
        equal(f"(device, obstacle) of {what}", (info.device, info.obstacle), ("cpu", ""))
        # Before anything is read, so that wrong strides are a failure and not a crash.
        equal(f"the range of elements that the strides {info.strides} of {what} reach", info.extent, (0, values.size))
        memory = np.frombuffer(ctypes.string_at(tensors.addresses([tensor])[0], 4 * values.size), "float32")
        places = np.tensordot(np.array(info.strides), np.indices(info.shape), 1)
        same(f"the memory of {what}", memory[places], expected)


@check("Tensors.to_numpy")
def to_numpy_copies(subject: Subject) -> None:
    """It gives a NumPy array that shares no memory with the tensor, and has its type; bfloat16 becomes float32."""
    for shape, dtype in itertools.product(_SHAPES, _types(subject)):
        values = numbers(0, *shape)
        weight = subject.weight(values, dtype)
        array = subject.tensors.to_numpy(weight)
        equal("the result's class", type(array), np.ndarray)
        equal(f"the type of the result for {dtype}", array.dtype.name, dtype.replace("bfloat16", "float32"))
        same("the result", array, values)
        array[...] = 7
        subject.expect("a weight after a write to its copy", weight, values)
        same("unistep.to_numpy", to_numpy(weight), values)


@check("Tensors.from_numpy")
def from_numpy_copies(subject: Subject) -> None:
    """It gives a tensor of the array's type on the device, whatever the strides, and shares no memory with it."""
    tensors, device = subject.tensors, subject.device
    for dtype in {*_types(subject), "int32"} - {"bfloat16"}:
        whole = np.arange(12).reshape(3, 4).astype(dtype)
        for array in (whole.copy(), whole.copy().T, whole.copy()[::-1, ::2], np.array(3, dtype)):
            expected, tensor = array.copy(), tensors.from_numpy(array, device)
            array[...] = 77
            subject.expect("a tensor after a write to the array that it came from", tensor, expected)
            equal("its type", tensors.describe(tensor).dtype, dtype)
            require(tensors.describe(tensor).device in ("", device), f"it is not on {device!r}")


@check("Tensors.assign")
def assign_overwrites(subject: Subject) -> None:
    """A weight, or a tensor of state, takes the values in place. It does not come to share the source's memory."""
    tensors, device = subject.tensors, subject.device
    for shape in _SHAPES:
        old, new = numbers(0, *shape), numbers(1, *shape)
        weight, source = subject.weight(old), subject.tensor(new)
        with tensors.evaluating(device):
            state = tensors.variable(subject.tensor(old), device)
            tensors.assign(state, source)
            tensors.assign(weight, tensors.detach(state))
            subject.expect("state after assign", state, new)
            # If assign shares memory, another assign would hide that. A write to a block is in place.
            tensors.put(state, tuple(slice(0, size) for size in shape), subject.tensor(old))
        subject.expect("a weight after assign, and a write to its source", weight, new)
        subject.expect("the source of assign, after another write to its target", source, new)


@check("Tensors.assign, and indexing by slices")
def blocks_are_read_and_written(subject: Subject) -> None:
    """Large tensors go to and from checkpoints in blocks, by `tensor[slices]` and `tensor[slices] = value`."""
    tensors, values, block = subject.tensors, numbers(0, 4, 3), (slice(1, 3), slice(0, 2))
    weight = subject.weight(values)
    with tensors.evaluating(subject.device):
        subject.expect("a block", tensors.read_block(weight, block), values[block])
        tensors.assign_block(weight, block, subject.tensor(np.zeros((2, 2))))
    values[block] = 0
    subject.expect("a weight after a write to a block", weight, values)


@check("Tensors.copy, Tensors.detach")
def copies_are_not_views(subject: Subject) -> None:
    """A copy keeps its values when the original is overwritten."""
    tensors, device, values = subject.tensors, subject.device, numbers(0, 2, 3)
    weight = subject.weight(values)
    with tensors.evaluating(device):
        copies = {
            "a copy": tensors.copy(tensors.detach(weight)),
            "a snapshot": tensors.snapshot(weight),
            "state that started from a weight": tensors.variable(tensors.detach(weight), device),
            "a new weight that started from another": tensors.new_weight(tensors.detach(weight), device),
        }
        tensors.assign(weight, subject.tensor(-values))
    for what, copy in copies.items():
        subject.expect(f"{what}, after a write to the original,", copy, values)


@check("Tensors.cast")
def casts_round_to_nearest(subject: Subject) -> None:
    """A cast gives the type asked for, and rounds to the nearest number of that type."""
    tensors = subject.tensors
    for source, target in itertools.product(_types(subject), repeat=2):
        result = tensors.cast(subject.tensor([-1.5, 0.25, np.inf, np.nan], source), target)
        equal(f"the type of {source} cast to {target}", tensors.describe(result).dtype, target)
        subject.expect(f"{source} cast to {target}", result, [-1.5, 0.25, np.inf, np.nan])
    for half, gap in (("float16", 2.0**-10), ("bfloat16", 2.0**-7)):
        if subject.has(half):
            result = tensors.cast(subject.tensor([1 + gap / 4, 1 + 3 * gap / 4]), half)
            subject.expect(f"float32 rounded to {half}", result, [1, 1 + gap])


@check("Tensors.library.transpose and reshape")
def layouts_are_applied(subject: Subject) -> None:
    """A transposition takes NumPy's axes, and a reshape reads the elements in row-major order."""
    tensors, values, layout = subject.tensors, numbers(0, 2, 3, 4), Layout.of((2, 3, 4), (2, 0, 1), (4, 6))
    moved = tensors.to_torch_layout(subject.tensor(values), layout)
    subject.expect("a tensor in torch's layout", moved, values.transpose(2, 0, 1).reshape(4, 6))
    subject.expect("a tensor back in its own layout", tensors.from_torch_layout(moved, layout), values)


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


def _operands(nan_at: tuple[int, int] | None = None) -> tuple[Array, Array]:
    a, b = numbers(0, 3, 4), numbers(1, 3, 4)
    b[0, 0] = a[0, 0]
    if nan_at is not None:
        b[nan_at] = np.nan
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
        _compare(subject, _ELEMENTWISE, [_operands()], subject.engines, dtype)


@check("Tensors.library, Tensors.loses_nan")
def nans_and_infinities_survive(subject: Subject) -> None:
    """No operation turns a NaN into a number, or the guard would miss it. Name any that does in `loses_nan`."""
    nan, inf = np.nan, np.inf
    a, b = np.array([nan, 0.5, nan, 2, -2, 0, 3, 0, inf]), np.array([0.5, nan, nan, inf, -inf, nan, 0, 0, 2])
    _compare(subject, _ELEMENTWISE, [(a, b)], subject.engines)


@check("Tensors.sum, Tensors.max, Tensors.loses_nan, Tensors.widest_type")
def reductions_match_numpy(subject: Subject) -> None:
    """Reductions to a scalar give NumPy's results, keep a NaN wherever it is, and square without overflow."""
    a, b = _operands()
    cases = [(a, b), (a, -abs(b)), (a, b * 2.0**80), *map(_operands, [(0, 0), (1, 2), (2, 3)])]
    _compare(subject, _REDUCTIONS, cases, subject.engines)


@check("Tensors.sum, Tensors.max, Tensors.library.matmul, transpose, reshape and broadcast_to")
def operations_on_axes_match_numpy(subject: Subject) -> None:
    """A reduction along an axis keeps it, with a length of one. Matrix operations give NumPy's results."""
    _compare(subject, _SHAPED, [_operands(), _operands((1, 2))], ["ops"])
