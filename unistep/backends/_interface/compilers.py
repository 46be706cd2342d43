"""What a step needs of a framework's compiler.

A `ForwardCompiler` (torch, Paddle) compiles the forward pass, and recompiles by itself when Python state changes. A
`GraphCompiler` (TensorFlow, JAX, MindSpore) compiles the forward and backward passes into one graph in which Python
state is frozen, so the step has to find that state and watch it.
"""

from __future__ import annotations

import abc
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from unistep._utils.trees import TreeDef
from unistep.backends._interface.tensors import Tensor

Shape: TypeAlias = tuple[int | None, ...]  # None stands for any size.
PassResult: TypeAlias = tuple[Tensor, Any, list[Tensor | None]]  # The loss, aux and the gradients.
# Takes the tensors among a call's arguments, and the loss scale.
CompiledPasses: TypeAlias = Callable[[Sequence[Tensor], float], PassResult]

_NUMBERS = itertools.count()


class ForwardCompiler(abc.ABC):
    """Compiles a forward pass, notices changes of Python state by itself, and leaves the rest to autograd."""

    name: ClassVar[str]

    @abc.abstractmethod
    def compile(self, function: Callable[..., Any], has_aux: bool, modules: Sequence[Any]) -> Callable[..., Any]:
        """The compiled function. Dropping it frees its graphs."""

    @abc.abstractmethod
    def may_have_raised(self, error: Exception) -> bool:
        """Whether `error` may be the compiler's, rather than the model's."""


def fresh_forward(function: Callable[..., Any], has_aux: bool, tensor_class: type) -> Callable[..., Any]:
    """Wrap `function` for a `ForwardCompiler`, as a function of `(args, kwargs)`.

    The wrapper has a new code object, because compilers cache their graphs, and count recompilations, by code object.
    It also detaches aux: a graph would give zeros, not None, to a weight that only aux depends on.
    """

    def forward(args: Any, kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        if has_aux and isinstance(output, (tuple, list)) and len(output) == 2:
            return output[0], _detached(output[1], tensor_class)
        return output

    forward.__code__ = forward.__code__.replace(co_name=f"forward_{next(_NUMBERS)}")
    return forward


def _detached(nest: Any, tensor_class: Any) -> Any:
    """The compiler traces this code, so it keeps to plain Python and does not use `trees`."""
    if isinstance(nest, tensor_class):
        detached = nest.detach()
        if hasattr(nest, "_keras_mask"):
            detached._keras_mask = nest._keras_mask  # noqa: SLF001
        return detached
    if type(nest) is dict:
        return {key: _detached(item, tensor_class) for key, item in nest.items()}
    if type(nest) is list:
        return [_detached(item, tensor_class) for item in nest]
    if isinstance(nest, tuple):
        items = [_detached(item, tensor_class) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    return nest


class CompileRequest(NamedTuple):
    """A forward and a backward pass, to be compiled for arguments like those of one call."""

    run: Callable[[Sequence[Tensor], Any], PassResult]  # Runs them eagerly. The loss scale may be a tensor.
    inputs: Sequence[Tensor]
    shapes: Sequence[Shape]  # Of the inputs.
    weights: Sequence[Tensor]
    objects: Sequence[Any]  # The layers and other objects that the passes can reach.
    # The other fields are for a compiler that parses source code, and so cannot be given `run`.
    # A context that sets the mode. It yields the user's function, and the wrapper that applies mixed precision.
    setting: Callable[[], AbstractContextManager[tuple[Callable[..., Any], Callable[..., Any]]]]
    has_aux: bool
    structure: TreeDef | None  # Of `(args, kwargs)`.
    constants: Mapping[int, Any]  # The leaves that are not `inputs`, by position.
    functions: Sequence[types.FunctionType]  # The user's functions that the passes can reach.
    tensors: Sequence[Tensor]  # The variables and constant tensors that they can reach.
    names: Set[str]  # The attribute names that those functions use.
    is_strict: bool  # Whether to refuse a graph that follows the framework's rules but may differ from an eager pass.
    watch: Callable[[str, Callable[[], object]], object]  # Registers a frozen value, by a label and a getter.


class CompilerError(Exception):
    """Nothing was compiled. The model may be at fault, which running it eagerly will show."""


class NotBuiltError(CompilerError):
    """A layer has yet to create its weights, and must do so eagerly."""


class GraphCompiler(abc.ABC):
    """Compiles both passes into one graph. Its other members tell the step's purity analysis about the framework."""

    name: ClassVar[str]
    advice: ClassVar[str]  # Added to the error for code that it cannot compile.
    packages: ClassVar[tuple[str, ...]]  # The framework's own packages, whose code is not analysed.
    pure_modules: ClassVar[tuple[str, ...]]  # Prefixes of the modules that only build operations.
    impure_names: ClassVar[frozenset[str]]  # Functions and methods with side effects, in any module.
    static_shape_names: ClassVar[frozenset[str]] = frozenset()  # Functions that fail on a dynamic size.
    has_penalties: ClassVar[bool] = False

    @abc.abstractmethod
    def compile(self, request: CompileRequest, /) -> CompiledPasses:
        """Leaves the variables and the generators as they were. Raises `CompilerError`, or the model's own error."""

    @abc.abstractmethod
    def input_type(self, thing: object) -> object | None:
        """The element type, if `thing` is a tensor that a graph can take as an input."""

    @abc.abstractmethod
    def is_variable(self, thing: object) -> bool: ...

    @abc.abstractmethod
    def attributes(self, thing: object) -> Iterable[str] | None:
        """The attributes that the framework's code uses on one of its own layers or losses. None for other objects."""

    def wrapped(self, thing: object) -> Iterable[object]:
        """The functions that one of the framework's callable objects calls."""
        return ()

    def state_reader(self, tensor: Tensor) -> Callable[[], object] | None:
        """A getter of what a graph freezes about a tensor, besides its identity and its attributes."""
        return None

    def is_impure(self, name: str) -> bool:
        return name in self.impure_names

    def makes_state(self, kind: type) -> bool:
        """Whether calling this class from `pure_modules` creates a variable or a random generator."""
        return False

    def obstacle(self, thing: object) -> str:
        """Why this layer or tensor would behave differently in a graph. Empty if it would not."""
        return ""

    def why_disabled(self) -> str:
        """The framework's switch that turns compiling off, if it is set."""
        return ""

    def owns_module(self, name: object) -> bool:
        return isinstance(name, str) and name.partition(".")[0] in (*self.packages, "unistep")


def hides_tensors(leaf: object, is_tensor: Callable[[object], bool], depth: int = 3) -> bool:
    """Whether an object that `flatten` does not take apart has tensors or arrays inside."""
    if callable(leaf) or not depth:
        return False
    members: Iterable[object]
    if isinstance(leaf, Mapping | list | tuple):
        members = leaf.values() if isinstance(leaf, Mapping) else leaf
    else:
        slots = [getattr(leaf, name, None) for name in getattr(type(leaf), "__slots__", ())]
        members = [*getattr(leaf, "__dict__", {}).values(), *slots]
    return any(
        is_tensor(member) or isinstance(member, np.ndarray) or hides_tensors(member, is_tensor, depth - 1)
        for member in members
    )


def names_behind(kind: type, entries: tuple[str, ...], packages: tuple[str, ...], base: type) -> frozenset[str]:
    """The names that the methods `entries` use, directly or not, in the framework's classes from `kind` to `base`."""
    stock = [each for each in kind.__mro__ if each.__module__.partition(".")[0] in packages]
    return _names_behind(tuple(each for each in stock if each not in base.__mro__), entries)


@functools.cache
def _names_behind(classes: tuple[type, ...], entries: tuple[str, ...]) -> frozenset[str]:
    names, pending = set(entries), list(entries)
    while pending:
        name = pending.pop()
        for kind in classes:
            method = vars(kind).get(name)
            for attribute in ("fget", "__func__", "__wrapped__"):
                method = getattr(method, attribute, method)
            codes = nested_code(method.__code__) if isinstance(method, types.FunctionType) else ()
            new = {name for code in codes for name in code.co_names} - names - {"build", "__init__", "__class__"}
            names |= new
            pending.extend(new)
    return frozenset(names)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def summary(error: BaseException) -> str:
    """The type and the first sentence of a compiler's error, whose message can run to pages."""
    first = next((line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))), "")
    return f"{type(error).__name__}: {first.partition('. ')[0].rstrip('.:')[:200]}"
