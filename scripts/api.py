"""Writes docs/api.md from the code: `python scripts/api.py`. It needs unistep's `jax` extra."""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/api.md"

# Each public module, and the pages that explain it. A name links to the first of them that mentions it.
MODULES = {
    "unistep": ("steps", "model", "checkpoints", "compiling", "backends"),
    "unistep.optimizers": ("groups", "optimizers", "custom", "engines"),
    "unistep.schedules": ("schedules",),
    "unistep.clipping": ("clipping",),
    "unistep.transforms": ("clipping",),
    "unistep.maths": ("custom",),
    "unistep.metrics": ("model",),
    "unistep.callbacks": ("model",),
    "unistep.parallel": ("launching", "layer-parallel"),
    "unistep.inverse": ("inverse",),
    "unistep.porting": ("native", "carrying", "comparing", "bridge"),
    "unistep.backends.jax": ("jax",),
    "unistep.backends": ("writing-a-backend",),
    "unistep.testing": ("writing-a-backend",),
}
# For the names that an earlier page mentions in passing.
EXPLAINED_IN = {
    "Model": "model",
    "Optimizer": "optimizers",
    "bridge": "bridge",
    "compare": "comparing",
    "hyperparameter": "custom",
}
# Users are handed these, and do not make them, so their constructors are private.
HANDED_OUT = {
    *("CompileChoice", "History", "LoadReport", "StepReport", "EngineChoice", "UpdateReport", "State", "Value", "Run"),
    *("Communicator", "Traffic", "Iterate", "Result", "Bridge", "OptaxState", "OptaxTransformation"),
    *("Comparison", "Difference", "StepComparison", "Solve", "Solves"),
}
WITHOUT_MEMBERS = ("unistep.backends",)  # Its page says which of their members are public.

INTRODUCTION = """\
# API reference

<!-- Written by scripts/api.py. Change the docstrings, and run it again. -->

These are all the public names. Each links to the page that explains it, and `help()` has its whole docstring.
Any name that starts with an underscore, or lies under one, is private.

- A class lists the members that it adds to its base, without those that only give back an argument.
- A class without a signature is one that unistep makes or raises for you.
- In an optimizer's signature, `*, ...` stands for the keywords of `Optimizer`.
"""


class UndocumentedError(Exception):
    """A public name has no summary, or no page."""


def reference() -> str:
    contents = " · ".join(f"[{name}](#{name.replace('.', '')})" for name in MODULES)
    return "\n".join([INTRODUCTION, contents, *(line for name in MODULES for line in section(name))]) + "\n"


def section(name: str) -> Iterator[str]:
    module = importlib.import_module(name)
    yield from ("", f"## {name}", "", first_paragraph(module.__doc__), "", "| Name | |", "|---|---|")
    found = {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}
    for name in sorted(found, key=lambda name: (is_exception(found[name]), name.lower())):
        value = found[name]
        yield row(f"[`{name}`]({link(module, name)})" + code(arguments(value)), summary(module, name))
        if inspect.isclass(value) and module.__name__ not in WITHOUT_MEMBERS:
            yield from members(value, found)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def code(text: str) -> str:
    return f" `{text}`" if text else ""


def is_exception(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def summary(module: ModuleType, name: str) -> str:
    value = getattr(module, name)
    if inspect.isclass(value) or inspect.isfunction(value):
        text = value.__doc__ or ""
        text = "" if text.startswith(f"{name}(") else text  # A dataclass or a named tuple has made that up.
    else:
        text = string_after_assignment(module, name)
    if not text.strip():
        raise UndocumentedError(f"{module.__name__}.{name} has no docstring.")
    return first_paragraph(text)


def string_after_assignment(module: ModuleType, name: str) -> str:
    for statement, following in itertools.pairwise(ast.parse(inspect.getsource(module)).body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=target)), ast.Expr(value=ast.Constant(value=str(text))):
                if target == name:
                    return text
    return ""


def first_paragraph(text: str | None) -> str:
    paragraph = " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())
    return paragraph.replace("](", r"]\(")  # A formula is not a link.


def link(module: ModuleType, name: str) -> str:
    pages = (EXPLAINED_IN[name],) if name in EXPLAINED_IN else MODULES[module.__name__]
    for page in pages:
        if re.search(rf"^##+ {name}$", text_of(page), re.MULTILINE):
            return f"{page}.md#{name.lower()}"
    for page in pages:
        if re.search(rf"\b{name}\b", text_of(page)):
            return f"{page}.md"
    raise UndocumentedError(f"{module.__name__}.{name} is on none of these pages: {', '.join(pages)}.")


@functools.cache
def text_of(page: str) -> str:
    return (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")


def arguments(value: Any, is_method: bool = False) -> str:
    """The signature, without its types."""
    if is_exception(value) or not callable(value) or value.__name__ in HANDED_OUT:
        return ""
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    base = importlib.import_module("unistep.optimizers").Optimizer
    is_rule = inspect.isclass(value) and issubclass(value, base) and value is not base
    shared = [p for p in inspect.signature(base).parameters.values() if is_rule and p.kind is p.KEYWORD_ONLY]
    own = inspect.Signature([plain(parameter) for parameter in parameters if parameter not in shared])
    text = str(own)[1:-1]
    if is_rule:
        text = ", ".join(filter(None, [text, "..." if "*" in text else "*, ..."]))
    return f"({text})"


def plain(parameter: inspect.Parameter) -> inspect.Parameter:
    default = parameter.default
    return parameter.replace(
        annotation=parameter.empty, default=Absent() if default is dataclasses.MISSING else default
    )


class Absent:
    def __repr__(self) -> str:
        return "..."


def members(cls: type, public: dict[str, Any]) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("unistep")]
    inherited = {name for base in ours[1:] if base in public.values() for name in dir(base)}
    given = inspect.signature(cls).parameters if arguments(cls) else ()
    if cls.__name__ in HANDED_OUT and (issubclass(cls, tuple) or dataclasses.is_dataclass(cls)):
        names = dict.fromkeys([*inspect.signature(cls).parameters, *inspect.get_annotations(cls)])
        fields = [f"`.{name}`" for name in names if not name.startswith("_")]
        yield row("&emsp;" + ", ".join(fields), "Its fields.")
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") or name in inherited:
            continue
        text = first_paragraph(inspect.getdoc(getattr(cls, name)))
        if isinstance(member, property | functools.cached_property) and (text or name not in given):
            yield row(f"&emsp;`.{name}`", text)
        elif inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            yield row(f"&emsp;`.{name}{arguments(getattr(cls, name), inspect.isfunction(member))}`", text)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    PAGE.write_text(reference(), encoding="utf-8")
