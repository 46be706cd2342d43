"""One `mindspore.jit` graph of a forward and a backward pass, and the source code that it is compiled from.

MindSpore's compiler parses functions and never runs them, so it cannot be given a closure over the step. A small
script is written for each graph, and those of the user's functions that the parser would misread are rewritten.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import sys
import textwrap
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import mindspore
import numpy as np

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError, type_name
from unistep._utils.trees import TreeDef
from unistep.backends._interface.compilers import CompileRequest, CompilerError, PassResult, hides_tensors, nested_code
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore import internals
from unistep.backends._mindspore.tensors import MindSporeTensors

_TENSORS = MindSporeTensors()
_SOURCE = """\
def forward({inputs}):
    return {function}(*{args}, **{kwargs})

def scaled(scale, {inputs}):
    output = cast_forward({inputs})
    loss = {loss}
    return loss.astype(scale.dtype) * scale, loss, {aux}

def passes(scale, {inputs}):
    return differentiate(scale, {inputs})
"""


class Graph:
    """The compiled passes. `reference` is the result of an eager run, and `has_grad` selects among the weights."""

    def __init__(self, request: CompileRequest, reference: PassResult, has_grad: Sequence[bool], folder: Path) -> None:
        loss, aux, _ = reference
        self._has_grad = has_grad
        self._scale_type = "float64" if loss.dtype == mindspore.float64 else "float32"
        leaves, self._structure = trees.flatten(aux)
        self._examples = [_example(leaf) for leaf in leaves]
        script, inputs = _Script(folder), [f"input_{index}" for index in range(len(request.inputs))]
        with (
            request.setting() as (function, autocast),
            _made_parsable(request.functions, folder),
            script.loaded(self._source(request, function, script, inputs)) as module,
        ):
            live = list(itertools.compress(request.weights, has_grad))
            module.cast_forward = autocast(module.forward)
            module.differentiate = mindspore.value_and_grad(module.scaled, None, live, has_aux=True)
            varying = {
                name: mindspore.Tensor(shape=list(shape), dtype=tensor.dtype)
                for name, shape, tensor in zip(inputs, request.shapes, request.inputs, strict=True)
                if None in shape
            }
            passes = mindspore.enable_dynamic(**varying)(module.passes) if varying else module.passes
            self._jitted = mindspore.jit(passes)
            weakref.finalize(self, internals.release, module.__name__).atexit = False
            self._first_result = [self(request.inputs, 1.0)]
            _TENSORS.to_numpy(self._first_result[0][0])
            if internals.calls_python(module.__name__):
                raise CompilerError("it would leave part of the code to Python, where gradients are lost")
            self.branches = internals.branches(module.__name__)

    def take_first_result(self) -> PassResult:
        """The result of the call that compiled the graph. It can be taken once, so that its gradients are freed."""
        return self._first_result.pop()

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> PassResult:
        (_, loss, *outputs), grads = self._jitted(_scalar(loss_scale, self._scale_type), *inputs)
        found = iter(grads)
        aux = (
            trees.unflatten(self._structure, map(_aux_leaf, outputs, self._examples))
            if outputs or self._structure
            else None
        )
        return loss, aux, [next(found) if has_grad else None for has_grad in self._has_grad]

    def _source(self, request: CompileRequest, function: Any, script: _Script, inputs: list[str]) -> str:
        assert request.structure is not None
        rest, count = iter(inputs), len(inputs) + len(request.constants)
        leaves = (script.name(request.constants[i]) if i in request.constants else next(rest) for i in range(count))
        args, kwargs = (script.expression(part, leaves) for part in request.structure.children)
        # A graph can return only tensors without calling Python.
        aux, tensor, wide = [], script.name(mindspore.ops.scalar_to_tensor), script.name(mindspore.float64)
        for path, example in zip(trees.paths(self._structure), self._examples, strict=True):
            leaf = "output[1]" + "".join(f"[{script.key(key)}]" for key in path) if request.has_aux else "None"
            if hides_tensors(example, _TENSORS.owns):
                raise CompilerError(f"aux has tensors in a {type_name(example)}, not in a tuple, a list or a dict")
            if example is _TENSOR or example is _PARAMETER:
                aux.append(leaf)
            elif type(example) in (bool, int, float):
                aux.append(f"{tensor}({leaf}, {wide})")
            elif example is None or isinstance(example, str):
                aux.append(f"{tensor}({leaf} {'is' if example is None else '=='} {example!r}, {wide})")
            else:
                raise CompilerError(f"aux has a {type_name(example)}, which a graph cannot return")
        return _SOURCE.format(
            inputs=", ".join(inputs),
            function=script.name(function),
            args=args,
            kwargs=kwargs,
            loss="output[0]" if request.has_aux else "output",
            aux=", ".join(aux) if request.has_aux else "",
        )


# These stand for tensors in the example of aux, so that it keeps none alive.
_TENSOR, _PARAMETER = object(), object()


def _example(leaf: Any) -> Any:
    return _PARAMETER if isinstance(leaf, mindspore.Parameter) else _TENSOR if _TENSORS.owns(leaf) else leaf


def _aux_leaf(output: Tensor, example: Any) -> Any:
    if example is _TENSOR:
        return output
    if example is _PARAMETER:
        return _TENSORS.snapshot(output)  # It shares the buffer that the update is about to write.
    value = output.asnumpy().item()
    if type(example) in (bool, int, float):
        # A graph holds Python's floats in single precision.
        is_constant = value == example or (isinstance(example, float) and value == float(np.float32(example)))
        return example if is_constant else type(example)(value)
    if not value:
        raise UnsupportedError(f"aux had {example!r} where it now has something else. Pass compile=False.")
    return example


@functools.lru_cache(maxsize=4)
def _scalar(value: float, dtype: str) -> Tensor:
    return mindspore.Tensor(np.array(value, dtype))


class _Script:
    """A module that is written for one graph. It refers to values by the names that `name` gives them."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "passes.py"
        self.module = types.ModuleType(folder.name)

    def name(self, value: object) -> str:
        name = f"value_{len(vars(self.module))}"
        setattr(self.module, name, value)
        return name

    def expression(self, structure: TreeDef | None, leaves: Iterator[str]) -> str:
        if structure is None:
            return next(leaves)
        kind, items = structure.kind, [self.expression(child, leaves) for child in structure.children]
        if hasattr(kind, "_fields"):
            raise CompilerError(f"it cannot take the named tuple {kind.__name__} as an argument")
        if issubclass(kind, dict):
            items = [f"{self.key(key)}: {item}" for key, item in zip(structure.keys, items, strict=True)]
        listed = "".join(f"{item}, " for item in items)
        return f"({listed})" if kind is tuple else f"[{listed}]" if kind is list else f"{{{listed}}}"

    def key(self, key: object) -> str:
        return repr(key) if type(key) in (str, int) else self.name(key)

    @contextlib.contextmanager
    def loaded(self, source: str) -> Iterator[Any]:
        """The compiler finds globals by importing their module. Afterwards this one holds nothing."""
        self._path.write_text(source, encoding="utf-8")
        sys.modules[self.module.__name__] = self.module
        try:
            exec(compile(source, str(self._path), "exec"), vars(self.module))
            yield self.module
        finally:
            del sys.modules[self.module.__name__]
            linecache.cache.pop(str(self._path), None)
            for name in [name for name in vars(self.module) if not name.startswith("__")]:
                delattr(self.module, name)


@contextlib.contextmanager
def _made_parsable(functions: Iterable[types.FunctionType], folder: Path) -> Iterator[None]:
    """In this block, functions that the compiler would misread point to rewritten source code.

    It cannot find a lambda that shares its line. And it evaluates a default's expression anew, so in
    `def loss(x, k=k)` it would take whatever `k` has become. And its `x += y` writes to `x`, which may be the
    caller's batch or a weight, where an eager pass makes a new tensor.
    """
    with contextlib.ExitStack() as undo:
        for index, function in enumerate(functions):
            home = getattr(sys.modules.get(function.__module__), "__dict__", None)
            if hasattr(function, "__wrapped__"):
                raise CompilerError(f"it would ignore the decorator on {function.__name__}")
            if home is not function.__globals__:
                raise CompilerError(f"{function.__name__} is not defined in a module that it can import")
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if function.__code__.co_name == "<lambda>" or defaults or _augments(function.__code__):
                _rewrite(function, folder / f"function_{index}.py", undo)
        yield


def _augments(code: types.CodeType) -> bool:
    return any(
        each.opname.startswith("INPLACE_") or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        for inner in nested_code(code)
        for each in dis.get_instructions(inner)
    )


class _ExpandAugmentedAssignments(ast.NodeTransformer):
    """Turns `x += y` into `x = x + y`, unless `x` is plainly a list or a tuple."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not isinstance(node.target, ast.Name) or isinstance(node.value, ast.List | ast.ListComp | ast.Tuple):
            return node
        value = ast.BinOp(ast.Name(node.target.id), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)


def _rewrite(function: types.FunctionType, path: Path, undo: contextlib.ExitStack) -> None:
    code = function.__code__
    try:
        node = _definition(function)
    except (OSError, SyntaxError):
        return  # If it is ever called, the compiler will say that it has no source.

    def fixed(expression: ast.expr, value: object) -> ast.expr:
        if type(value) in (bool, int, float, str, type(None)):
            return ast.Constant(cast(Any, value))
        name = f"_unistep_default_{path.stem}_{expression.lineno}_{expression.col_offset}"
        function.__globals__[name] = value
        undo.callback(function.__globals__.pop, name)
        return ast.Name(name)

    arguments, by_name = node.args, function.__kwdefaults__ or {}
    arguments.defaults = [fixed(*pair) for pair in zip(arguments.defaults, function.__defaults__ or (), strict=True)]
    arguments.kw_defaults = [
        default and fixed(default, by_name[each.arg])
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    path.write_text(ast.unparse(_ExpandAugmentedAssignments().visit(node)) + "\n", encoding="utf-8")
    undo.callback(linecache.cache.pop, str(path), None)
    undo.callback(setattr, function, "__code__", code)
    undo.callback(setattr, function, "__qualname__", function.__qualname__)
    function.__code__ = code.replace(co_filename=str(path), co_firstlineno=1, co_name=node.name)
    function.__qualname__ = function.__qualname__.replace("<lambda>", node.name)


def _definition(function: types.FunctionType) -> ast.FunctionDef:
    if function.__code__.co_name == "<lambda>":
        found = _find_lambda(function)
        node = cast(ast.FunctionDef, ast.parse("def anonymous(): pass").body[0])
        node.args, node.body = found.args, [ast.Return(found.body)]
    else:
        node = cast(ast.FunctionDef, ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0])
    return node


def _find_lambda(function: types.FunctionType) -> ast.Lambda:
    code = function.__code__
    lines, _ = inspect.findsource(code)
    parameters = list(code.co_varnames[: code.co_argcount])
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and [each.arg for each in (*node.args.posonlyargs, *node.args.args)] == parameters
    ]
    if len(found) > 1 and hasattr(code, "co_positions"):
        spans = {(line, start, end) for line, _, start, end in code.co_positions()}
        found = [node for node in found if (node.body.lineno, node.body.col_offset, node.body.end_col_offset) in spans]
    if len(found) != 1:
        raise OSError(f"the source of the lambda on line {code.co_firstlineno} cannot be told from its neighbours'")
    return found[0]
