"""What is known, without reading it, of Python's and NumPy's own functions and objects."""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import math
import operator
import sys
import types
from typing import Any

import numpy as np

from unistep._steps.compiling.guard import SCALARS

IMMUTABLE = (*SCALARS, range, slice, type(...), type(NotImplemented), np.dtype)
# These leave a graph, or reach state by a way that a reading cannot follow.
IMPURE_ATTRIBUTES = frozenset(
    "numpy item tolist __dict__ __setattr__ __delattr__ __setitem__ __getattribute__ __globals__ __class__".split()  # noqa: SIM905
)
# Python calls these by itself, so no code need name them.
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
IMPLICIT_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(
        f"__{name}__"
        for name in ["call", "getattr", "getattribute", "get", "getitem", "missing", "iter", "next", "len"]
    ),
    *(f"__{name}__" for name in ["enter", "exit", "bool", "int", "float", "index", "neg", "array", "lt", "gt", "le"]),
    *(f"__{name}__" for name in ["ge", "contains", "reversed", "abs", "pos", "invert", "round"]),
)

_PURE_NAMES = {
    builtins: "abs all any bool callable dict divmod enumerate filter float frozenset int isinstance len list map max "
    "min pow range reversed round set slice sorted str sum super tuple zip",
    np: "arange array asarray ceil clip concatenate cumprod cumsum expand_dims eye full linspace max mean min ndarray "
    "ones outer prod repeat reshape stack sum tile transpose tril triu where zeros",
    functools: "partial reduce",
    itertools: "accumulate chain combinations islice pairwise product zip_longest",
    operator: "add itemgetter matmul mul neg sub truediv",
    math: " ".join(name for name in vars(math) if not name.startswith("_")),
}
_PURE = {id(getattr(module, name)) for module, names in _PURE_NAMES.items() for name in names.split()}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_pure(thing: object) -> bool:
    """Whether a function or a class gives a result that depends on its arguments alone, and changes nothing."""
    if isinstance(thing, type) and issubclass(thing, BaseException | np.generic | enum.Enum):
        return True
    return id(thing) in _PURE or isinstance(thing, np.ufunc)


def is_named_tuple(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, tuple) and hasattr(thing, "_fields")


def behind_member(member: enum.Enum) -> list[object]:
    """The value of an enum's member, and the methods that were written for it."""
    written = (kind for kind in type(member).__mro__ if not is_standard(kind.__module__))
    methods = (each for kind in written for name, each in vars(kind).items() if name[0] != "_" or name == "__call__")
    return [member._value_, *(each for each in methods if isinstance(each, types.FunctionType | property))]


def is_standard(module: object) -> bool:
    """Whether a module, by name, is Python's or NumPy's. What they have that is not `is_pure` is taken to be impure."""
    return isinstance(module, str) and module.partition(".")[0] in (*sys.stdlib_module_names, "numpy")


def shows_its_state(thing: object) -> bool:
    """False for what keeps state outside its attributes and items, such as an iterator, a file or a generator."""
    plain = (object, types.ModuleType, types.SimpleNamespace, tuple, list, dict)
    return all(
        kind in plain or kind.__module__ == "typing" or kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        for kind in type(thing).__mro__
    )


def name_of(thing: Any) -> str:
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or type(thing).__name__
    return str(name).rpartition("<locals>.")[2]
