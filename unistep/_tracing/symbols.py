"""Swaps an object's hyperparameters for symbols, so that its methods can be traced."""

from __future__ import annotations

from typing import Any

from unistep._configurable import Configurable
from unistep._tracing.program import Part
from unistep._tracing.value import Level, Value


def hyperparameters_of(owner: Configurable, prefix: str) -> dict[str, float]:
    return {prefix + name: value for name, value in owner._numbers().items()}


def part_of(owner: Configurable, method: str, prefix: str) -> Part:
    """`owner.init` and the named method, bound to a stand-in whose numbers are symbols."""
    symbols = {name: Value("hyperparameter", (), Level.FIXED, attribute=prefix + name) for name in owner._numbers()}
    if not prefix:
        symbols["lr"] = Value("lr", (), Level.HOST)
    stand_in: Any = owner._with(symbols | {"_traced": True})
    return Part(f"{type(owner).__name__}.{method}", prefix, stand_in.init, getattr(stand_in, method))
