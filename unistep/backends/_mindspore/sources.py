"""Source code for MindSpore's compiler, which parses functions rather than running them."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import linecache
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from unistep._utils.trees import TreeDef
from unistep.backends._interface.compilers import CompilerError, nested_code


class Script:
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
def made_parsable(functions: Iterable[types.FunctionType], folder: Path) -> Iterator[None]:
    """For a while, point functions that the compiler would misread at source code that it reads rightly.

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


class _SpeltOut(ast.NodeTransformer):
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
    path.write_text(ast.unparse(_SpeltOut().visit(node)) + "\n", encoding="utf-8")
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
