"""How a check is declared and how it fails, and the small regression problem that the checks train."""

from __future__ import annotations

import contextlib
import inspect
import textwrap
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unistep._steps.train_one_step import TrainOneStep
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnistepError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.optimizers import Optimizer
from unistep.testing import _formulas
from unistep.testing._adapter import CAPABILITIES, Adapter


class Subject:
    """The backend under test, with its adapter."""

    def __init__(self, adapter: Adapter) -> None:
        if not isinstance(adapter, Adapter):
            found = f"the class {adapter.__name__}" if isinstance(adapter, type) else type_name(adapter)
            raise InvalidTypeError(f"A check takes an instance of unistep.testing.Adapter, not {found}.")
        label, lacks = type(adapter).__name__, adapter.lacks
        if isinstance(lacks, str) or not set(lacks) <= set(CAPABILITIES):
            raise InvalidValueError(f"{label}.lacks is {lacks!r}. It must be a set of: {', '.join(CAPABILITIES)}.")
        name = getattr(adapter, "backend", None)
        if name not in (names := _registry.names()):
            raise InvalidValueError(
                f"{label}.backend is {name!r}, and the backends are: {', '.join(names)}. "
                f"Install the package that has its entry point in the group {_registry.GROUP!r}."
            )
        self.adapter, self.backend = adapter, _registry.load(adapter.backend)
        self.tensors = self.backend.tensors

    def has(self, capability: str) -> bool:
        assert capability in CAPABILITIES
        return capability not in self.adapter.lacks

    @property
    def engines(self) -> tuple[str, ...]:
        return ("ops", "fused") if self.has("fused_engine") else ("ops",)

    @property
    def device(self) -> str:
        return self.tensors.describe(self.weight([0.0])).device

    def tensor(self, values: Any, dtype: str = "float32") -> Tensor:
        return self.adapter.tensor(np.array(values), dtype)

    def weight(self, values: Any, dtype: str = "float32") -> Tensor:
        return self.adapter.weight(np.array(values), dtype)

    def expect(self, what: str, tensor: Tensor, expected: Any, tolerance: float = 0.0) -> None:
        """As `same`, for one of the backend's tensors."""
        require(self.tensors.owns(tensor), f"{what} is a {type_name(tensor)}, which Tensors.owns does not accept")
        same(what, self.adapter.array(tensor), expected, tolerance)


Body = Callable[[Subject], None]


class Check:
    """One requirement, which the docstring of `body` states. `suspects` are the methods that decide it."""

    def __init__(self, body: Body, suspects: str, without: dict[str, Body]) -> None:
        self.__name__, self.__doc__ = body.__name__, inspect.getdoc(body)
        self._body, self._suspects, self._without = body, suspects, without

    def __call__(self, adapter: Adapter) -> None:
        __tracebackhide__ = True
        subject, body, required = Subject(adapter), self._body, self.__doc__
        for capability, instead in self._without.items():
            if not subject.has(capability):
                body, required = instead, f"The adapter lacks {capability!r}. {inspect.getdoc(instead)}"
        try:
            body(subject)
        except Exception as error:
            found = str(error) if isinstance(error, _UnmetError) else f"{type(error).__name__}: {error}"
            lines = f"Required: {required}\nFound: {found}\nLook at: {self._suspects}"
            message = f"The {adapter.backend} backend fails {self.__name__}.\n{textwrap.indent(lines, '  ')}"
            raise AssertionError(message) from (None if isinstance(error, _UnmetError) else error)

    def __repr__(self) -> str:
        return f"<check {self.__name__}>"


def check(suspects: str, **without: Body) -> Callable[[Body], Check]:
    """Declares a check. A keyword names a capability that it needs, and what must hold instead without that."""
    return lambda body: Check(body, suspects, without)


def checks_in(*modules: types.ModuleType) -> tuple[Check, ...]:
    return tuple(each for module in modules for each in vars(module).values() if isinstance(each, Check))


class _UnmetError(AssertionError):
    """What a check found instead."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _UnmetError(f"{otherwise}.")


def equal(what: str, found: object, expected: object) -> None:
    require(found == expected, f"{what} is {found!r}, where {expected!r} is right")


def same(what: str, found: Any, expected: Any, tolerance: float = 0.0) -> None:
    """Shapes are equal, NaNs and infinities agree, and the rest is within `tolerance` of max(1, its size)."""
    found, expected = np.asarray(found), np.asarray(expected)
    equal(f"the shape of {what}", found.shape, expected.shape)
    with np.errstate(all="ignore"):
        is_near = np.isfinite(expected) & (np.abs(found - expected) <= tolerance * np.maximum(np.abs(expected), 1))
    wrong = ~(is_near | (found == expected) | (np.isnan(found) & np.isnan(expected)))
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        where = f" at {list(place)} ({wrong.sum()} of {wrong.size} elements differ)" if place else ""
        raise _UnmetError(f"{what} is {found[place]}{where}, where {expected[place]} is right.")


@contextlib.contextmanager
def refusal(what: str, naming: str) -> Iterator[None]:
    """The block must raise one of unistep's errors, with `naming` in its message."""
    try:
        yield
    except UnistepError as error:
        require(naming in str(error), f"{what} raised {error!r}, which does not mention {naming!r}")
    else:
        raise _UnmetError(f"{what} raised nothing.")


def numbers(seed: int, *shape: int) -> Array:
    """Numbers between -2 and 2, none of them zero, that every floating-point type holds exactly."""
    random = np.random.RandomState(seed)
    return np.asarray(random.randint(1, 64, shape) / 32 * random.choice([-1, 1], shape))


# The matrix, in torch's layout, and the bias.
START = (numbers(1, 4, 3), numbers(2, 4))
# A few float32 roundings in each of a few updates.
TOLERANCE = 1e-5


def batch(seed: int, rows: int = 4) -> tuple[Array, Array]:
    return numbers(100 + seed, rows, 3), numbers(200 + seed, rows, 4)


class Regression:
    """A dense layer under a squared error. `model(data, label)` gives the loss."""

    def __init__(self, subject: Subject, start: Sequence[Array] = START, **before: Module) -> None:
        """The data first passes through the layers `before`."""
        self._subject, adapter, names = subject, subject.adapter, tuple(before)
        total = adapter.sum

        def loss(model: Module, data: Tensor, label: Tensor) -> Tensor:
            for name in names:
                data = getattr(model, name)(data)
            error = model.layer(data) - label
            return total(error * error) / data.shape[0]

        def loss_and_gradients(model: Module, data: Tensor, label: Tensor) -> Any:
            arrays = [adapter.array(each) for each in (model.weight, model.bias, data, label)]
            with np.errstate(all="ignore"):
                value, grads = _formulas.regression(arrays[:2], *arrays[2:])
            return subject.tensor(value), [subject.tensor(grad) for grad in grads]

        if subject.has("autodiff"):
            self.model = adapter.model(loss, **before, layer=adapter.dense(*start))
        else:
            weight, bias = map(subject.weight, start)
            self.model = adapter.model(loss_and_gradients, weight=weight, bias=bias)

    def step(self, optimizer: Optimizer, **options: Any) -> TrainOneStep:
        options.setdefault("compile", False)
        return TrainOneStep(self.model, optimizer, **options)

    def arrays(self) -> list[Array]:
        """The weights in torch's layout. They are read from what the layer computes, so no `Layout` is trusted."""
        subject, model = self._subject, self.model
        if not subject.has("autodiff"):
            return [subject.adapter.array(model.weight), subject.adapter.array(model.bias)]
        outputs = subject.adapter.array(model.layer(subject.tensor(np.eye(4, 3))))
        return [(outputs[:3] - outputs[3]).T, outputs[3]]

    def expect(self, when: str, expected: Sequence[Array], tolerance: float = TOLERANCE) -> None:
        for name, found, wanted in zip(("matrix", "bias"), self.arrays(), expected, strict=True):
            same(f"the {name} {when}", found, wanted, tolerance)
